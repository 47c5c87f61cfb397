"""Repeats a function's runs on the device without calling it, as a CUDA graph does. PyTorch then costs nothing.

The function runs as usual until two calls in a row have made the same runs. One that reads a value on the host, or
that keeps a result anywhere but in its stated state, is never replayed. The caller vouches for the rest: no weight
changes, and nothing in Python makes a later call differ.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np
from torch import Tensor

from tileweld.model.variants import Call, Variants
from tileweld.runtime import DeviceArray, Program
from tileweld.runtime.partial import Partial
from tileweld.torch import failures
from tileweld.torch.programs import hold, listeners, run_variants, settled_program
from tileweld.torch.recipes import Result
from tileweld.torch.record import record
from tileweld.torch.settings import counts, lock
from tileweld.torch.storage import Cell, Layout, Value, cell_of, new_tensor, unshared
from tileweld.torch.turns import turns

#: It gives up after so many calls that weren't like the one before.
_MOST_CAPTURES = 6
#: Each call may upload its own copy of a constant with up to so many elements.
_SMALL = 256


class _Run(NamedTuple):
    """Arrays are numbered: first the function's argument and its state, and then each run's results."""

    variants: Variants
    #: Its arrays are only the constants.
    call: Call
    donated: frozenset[str]
    reads: Mapping[str, int]
    makes: Mapping[str, int]
    #: As `settled_program` gives it.
    program: Program | None

    def is_like(self, other: "_Run") -> bool:
        if (self.variants, self.call.exact, *self[2:5]) != (other.variants, other.call.exact, *other[2:5]):
            return False
        return all(_are_equal(array, other.call.arrays[name]) for name, array in self.call.arrays.items())


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or a.size > _SMALL:
        return a is b
    a, b = (x.numpy() if type(x) is DeviceArray else np.asarray(x) for x in (a, b))
    return bool(a.dtype == b.dtype and a.tobytes() == b.tobytes())


class _Capture(NamedTuple):
    runs: Sequence[_Run]
    #: For the argument and the state after the call, and then for its result: the array's number, and its layout.
    ends: Sequence[tuple[int, Layout]]
    result: Result

    def is_like(self, other: "_Capture") -> bool:
        same_ends = (self.ends, self.result) == (other.ends, other.result)
        return same_ends and len(self.runs) == len(other.runs) and all(map(_Run.is_like, self.runs, other.runs))


class _Listener:
    """It keeps no array alive but constants, so that the same ones are donated as without it."""

    def __init__(self, given: Sequence[Value]) -> None:
        self.numbers = WeakKeyDictionary[DeviceArray, int]({value.data: at for at, value in enumerate(given)})
        self.runs: list[_Run] = []
        self._next = itertools.count(len(given))

    def __call__(
        self, variants: Variants, call: Call, donated: frozenset[str], found: Any, results: Mapping[str, DeviceArray]
    ) -> None:
        resident = {name: x for name, x in call.arrays.items() if type(x) is DeviceArray}
        reads = {name: self.numbers[x] for name, x in resident.items() if x in self.numbers}
        constants = {name: x for name, x in call.arrays.items() if name not in reads}
        makes = dict(zip(results, self._next, strict=False))
        self.numbers.update({results[name]: number for name, number in makes.items()})
        self.runs.append(_Run(variants, call._replace(arrays=constants), donated, reads, makes, settled_program(found)))

    def capture(self, cells: Sequence[Cell], result: Tensor) -> _Capture | None:
        """After the call. None unless those hold all that is left of the runs' results, and nothing else."""
        values = [cell.value for cell in (*cells, cell_of(result))]
        if result.storage_offset() or not all(type(x.data) is DeviceArray and x.data in self.numbers for x in values):
            return None
        ends = [(self.numbers[value.data], value.layout) for value in values]
        alive = {number for number in self.numbers.values() if number >= len(cells)}
        if not alive <= dict(ends).keys():
            return None
        return _Capture(self.runs, ends, Result(values[-1].layout, *_shown(result)))


def _repeater(run: _Run) -> Callable[[dict[str, DeviceArray]], dict[str, DeviceArray]]:
    """It takes the inputs that aren't constants."""
    partial = None if run.program is None else Partial(run.program, run.call.arrays, run.reads)

    def repeat(feeds: dict[str, DeviceArray]) -> dict[str, DeviceArray]:
        if results := partial and partial.run(feeds):
            return results
        call = run.call._replace(arrays={**run.call.arrays, **feeds})
        return run_variants(run.variants, call, donated=run.donated)[0]

    return repeat


class _Replay:
    def __init__(self, capture: _Capture) -> None:
        runs, self._ends, self._result = capture
        last_uses = {number: at for at, run in enumerate(runs) for number in (*run.reads.values(), *run.makes.values())}
        kept = dict(capture.ends)
        #: For each run, the arrays that nothing needs after it.
        spent = [[n for n, last in last_uses.items() if last == at and n not in kept] for at in range(len(runs))]
        self._steps = [(_repeater(run), run.reads, run.makes, own) for run, own in zip(runs, spent, strict=True)]
        given = len(capture.ends) - 1
        self._made = {number: layout for number, layout in kept.items() if number >= given}
        self._overwritten = [number for run in runs for name in run.donated if (number := run.reads[name]) < given]

    def may_overwrite(self, values: Sequence[Value]) -> bool:
        return unshared(values, self._overwritten, holders=2) == self._overwritten

    def __call__(self, cells: Sequence[Cell], values: Sequence[Value]) -> Tensor:
        arrays, checks = {at: value.data for at, value in enumerate(values)}, list[Any]()
        for repeat, reads, makes, spent in self._steps:
            results = repeat({name: arrays[number] for name, number in reads.items()})
            checks += next(iter(results.values()))._pending
            for name, number in makes.items():
                arrays[number] = results[name]
                arrays[number]._pending = ()
            for number in spent:
                del arrays[number]
        final = dict(enumerate(values)) | {n: Value(layout, hold(arrays[n])) for n, layout in self._made.items()}
        *state, result = (final[number] for number, _ in self._ends)
        for cell, value in zip(cells, state, strict=True):
            cell.value = value
        result.data._pending = tuple(checks)
        spread = functools.partial(failures.spread_to_all, self._made)
        failures.note([result.data], [*final], map(ref, final.values()), spread, {})
        return new_tensor(result, *self._result[1:])


class Replayer:
    """For one function, or for several that do the same to different tensors."""

    def __init__(self) -> None:
        self._forms: Sequence[Any] = ()
        self._latest: _Capture | None = None
        self._replay: _Replay | None = None
        self._attempts = _MOST_CAPTURES

    @property
    def replays(self) -> bool:
        return self._replay is not None

    def __call__(self, function: Callable[[Tensor], Tensor], x: Tensor, state: Sequence[Cell]) -> Tensor:
        """Gives `function(x)`, which may also read and write the storages of `state`."""
        cells = [cell_of(x), *state]
        turns.take()
        with lock:
            record.flush()
            values = [cell.value for cell in cells]
            if (forms := [_shown(x), x.storage_offset(), *(value.layout for value in values)]) != self._forms:
                self._forms, self._latest, self._replay, self._attempts = forms, None, None, _MOST_CAPTURES
            are_ready = all(type(value.data) is DeviceArray and value.error is None for value in values)
            if are_ready and self._replay is not None and self._replay.may_overwrite(values):
                return self._replay(cells, values)
            listener = _Listener(values) if are_ready and self._replay is None and self._attempts else None
            del values
            return function(x) if listener is None else self._captured(lambda: function(x), cells, listener)

    def _captured(self, function: Callable[[], Tensor], cells: Sequence[Cell], listener: _Listener) -> Tensor:
        read_before, self._attempts = counts.bytes_to_host, self._attempts - 1
        listeners.append(listener)
        try:
            result = function()
            record.flush()
        finally:
            listeners.remove(listener)
        earlier = self._latest
        self._latest = listener.capture(cells, result) if counts.bytes_to_host == read_before else None
        if earlier is not None and self._latest is not None and self._latest.is_like(earlier):
            self._replay = _Replay(self._latest)
        return result


def _shown(x: Tensor) -> tuple[Any, ...]:
    return x.untyped_storage().nbytes(), x.dtype, tuple(x.shape), x.stride()
