"""A compiled graph. A run is one look-up of a recording, and one call to it."""

from __future__ import annotations

import functools
import itertools
import logging
import secrets
import statistics
import threading
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, NoReturn, overload

import numpy as np

from tileweld.errors import DeviceError, InputError, TileweldError
from tileweld.executable import Watch
from tileweld.graph.tensor import LENGTHS, RUN_STATE, Array, Shape
from tileweld.runtime.bindings import Bindings, Key
from tileweld.runtime.device import Device, DeviceArray, Pending
from tileweld.runtime.feeds import check_names, check_shape, convert
from tileweld.runtime.loading import Loaded
from tileweld.runtime.ranges import Faults, Reader, Widener, describe
from tileweld.runtime.report import Profile, Row
from tileweld.runtime.restride import restride
from tileweld.runtime.session import Block, Session
from tileweld.runtime.timing import raise_clock

Feeds = Mapping[str, Any]

log = logging.getLogger("tileweld")

_BYTE = np.dtype(np.uint8)
#: Unread checks that an array may inherit through a chain of runs, before a run waits for them.
_MAX_PENDING = 16


class Spec(NamedTuple):
    """The shape and type of an input or an output."""

    shape: Shape
    dtype: np.dtype


class Program:
    """A graph compiled for one device, by `tileweld.compile`. Any number of threads may run it."""

    def __init__(self, device: Device, session: Session, loaded: Loaded, compilation: Widener) -> None:
        executable = loaded.executable
        self.device = device
        self._inputs, self._outputs, self._checks = executable.inputs, executable.outputs, executable.checks
        self._states = None
        #: Whether its shapes are capacities, which `Padded` has fitted the arrays to.
        self._padded = bool(self._inputs) and self._inputs[0].name == LENGTHS
        #: By output, the number of the input that it extends.
        self._appends = {self._outputs[output].name: past for output, past in executable.appends}
        if self._inputs and self._inputs[-1].name == RUN_STATE:
            self._states = zip(itertools.repeat(secrets.randbits(31)), itertools.count())
            self._inputs, self._state = self._inputs[:-1], self._inputs[-1]
        self._widened = tuple(port for port in self._outputs if port.shown != port.stored)
        self._judges = tuple(functools.partial(_raise_if_set, check.name) for check in self._checks)
        self._compilation, self._revision = compilation, compilation.revision
        self._session = session
        self._compiling = threading.Lock()
        with session.lock:
            session.open()
            self._adopt(loaded)
            session.programs.add(self)

    def _adopt(self, loaded: Loaded) -> None:
        #: What a run launches, in order.
        self.kernels = loaded.kernels
        self.memory = loaded.executable.memory
        self._bindings: Bindings | None = Bindings(self._session, loaded)
        self._report, self._reader = loaded.executable.report, Reader(loaded.executable.watches)
        #: Until one run has stayed within float16's range, even those that leave their results on the device wait.
        self._proven = not self._report

    @property
    def inputs(self) -> dict[str, Spec]:
        return {port.name: Spec(port.shape, port.shown) for port in self._inputs}

    @property
    def outputs(self) -> dict[str, Spec]:
        return {port.name: Spec(port.shape, port.shown) for port in self._outputs}

    @overload
    def run(self, feeds: Feeds | None = None, *, to_host: Literal[True] = True) -> dict[str, Array]: ...
    @overload
    def run(self, feeds: Feeds | None = None, *, to_host: Literal[False]) -> dict[str, DeviceArray]: ...
    @overload
    def run(self, feeds: Feeds | None = None, *, to_host: bool) -> dict[str, Any]: ...

    def run(self, feeds: Feeds | None = None, *, to_host: bool = True) -> dict[str, Any]:
        """Computes the outputs, by name. With `to_host=False` they are device arrays, and the call doesn't wait."""
        try:
            blocks, sources, held = self._gather(feeds)
            key, run = (bool(to_host), *blocks), self._run_to_host if to_host else self._run_on_device
            outputs, faults = run(key, sources, held)
            mended: dict[Watch, float] = {}
            while faults:
                del outputs
                mended.update(faults if self._compilation.learn(faults) else {})
                outputs, faults = run(key, sources, held)
            if mended:
                log.warning("%s. The run was repeated with that in float32, as later ones will be", describe(mended))
            return outputs
        except MemoryError as error:
            raise DeviceError("The host ran out of memory during a run. Free some, or use smaller inputs") from error

    def _gather(self, feeds: Feeds | None) -> tuple[list[Block | None], list[Array], list[DeviceArray]]:
        """Gives each input's block or its bytes, and the device arrays, which must outlive the run's call."""
        if type(feeds) is not dict or len(feeds) != len(self._inputs):
            feeds = {} if feeds is None else feeds
            check_names(feeds, self.inputs)
        blocks: list[Block | None] = []
        sources, held = [], []
        for name, shape, dtype, shown, size in self._inputs:
            try:
                value = feeds[name]
            except KeyError:
                check_names(feeds, self.inputs)
                raise
            if type(value) is DeviceArray:
                fits = value.shape == shape or self._padded
                if value._session is not self._session or not fits or value._stored != dtype:
                    self._refuse(name, value)
                if value._capacity != shape and size:
                    value = restride(value, shape)
                blocks.append(value._block if size else None)
                held.append(value)
                continue
            if type(value) is not np.ndarray or value.dtype != dtype or value.shape != shape:
                value = convert(value, shape, shown, name).astype(dtype, copy=False)
            blocks.append(None)
            if size:
                sources.append(value.ravel().view(_BYTE))  # ravel copies whatever isn't dense and row-major.
        if self._states is not None:
            blocks.append(None)
            sources += [np.array(next(self._states)).astype(np.int32).view(_BYTE)] * bool(self._state.size)
        return blocks, sources, held

    def _run_to_host(self, key: Key, sources: list[Array], held: list[DeviceArray]) -> tuple[dict[str, Any], Faults]:
        for array in held:
            if array._pending:
                array._settle()
        if self._compilation.revision != self._revision:
            self._compile_again()
        outputs, targets = {}, []
        for name, shape, dtype, _, size in self._outputs:
            out = outputs[name] = np.empty(shape, dtype)
            if size:
                targets.append(out.ravel().view(_BYTE))
        flags = [np.empty(1, _BYTE) for _ in self._checks] if self._checks else []
        with self._session.lock:
            reader, report = self._reader, [np.empty(self._report[0].size, _BYTE)] if self._report else []
            self._open().find(key).recording.run(sources, targets + flags + report)
        # An overflow may be why a check failed.
        if report and (faults := reader.faults(report[0])):
            return outputs, faults
        if flags:
            for judge, flag in zip(self._judges, flags, strict=True):
                judge(flag)
        for port in self._widened:
            outputs[port.name] = outputs[port.name].astype(port.shown)
        return outputs, {}

    def _run_on_device(self, key: Key, sources: list[Array], held: list[DeviceArray]) -> tuple[dict[str, Any], Faults]:
        pending: dict[Pending, None] = {}
        seen: object = ()
        for array in held:
            if array._pending and array._pending is not seen:
                unread, seen = [each for each in array._pending if each.report is not None], array._pending
                # Each one keeps a recording from being used again.
                if len(pending.keys() | unread) > min(_MAX_PENDING, self._open().capacity // 2) + len(self._checks):
                    array._settle()
                else:
                    pending |= dict.fromkeys(unread)
        if self._compilation.revision != self._revision:
            self._compile_again()
        device, session = self.device, self._session
        outputs, own = {}, []
        with session.lock:
            binding = self._open().find(key)
            binding.recording.run(sources, ())
            blocks = iter(binding.results)
            by_block = {array._block: array for array in held} if self._appends else {}
            for name, shape, stored, shown, _ in self._outputs:
                if name in self._appends:
                    outputs[name] = by_block[key[1 + self._appends[name]]]
                else:
                    outputs[name] = DeviceArray(device, session, next(blocks), shape, shown, stored)
            for _, shape, stored, shown, _ in self._checks + self._report:
                own.append(DeviceArray(device, session, next(blocks), shape, shown, stored))
            if not self._proven:
                if faults := self._reader.faults(own.pop().numpy()):
                    return outputs, faults
                self._proven = True
            elif self._report:
                judge = functools.partial(_raise_if_out_of_range, self._reader, self._compilation)
                pending[Pending(own.pop(), judge)] = None
        if pending or own:
            inherited = (*pending, *map(Pending, own, self._judges))
            for array in outputs.values():
                array._pending = inherited
        return outputs, {}

    def _open(self) -> Bindings:
        if self._bindings is None or self._session.ended:
            raise TileweldError(self._session.ended or "This Program was closed. Compile it again")
        return self._bindings

    def _compile_again(self) -> None:
        """Other threads build the kernels, and need the session's lock, so this has a lock of its own."""
        with self._compiling:
            if (revision := self._compilation.revision) != self._revision:
                loaded = self._compilation.compile_again(self._open().loaded)
                with self._session.lock:
                    self._open()
                    self._adopt(loaded)
                self._revision = revision

    def _refuse(self, name: str, array: DeviceArray) -> NoReturn:
        what, (shape, dtype) = f"Input {name!r}", self.inputs[name]
        if ended := self._session.ended or array._session.ended:
            raise TileweldError(ended)
        if array._session is not self._session:
            raise InputError(f"{what} is on {array.device}, and the Program on {self.device}. Pass its .numpy()")
        if not self._padded:
            check_shape(array.shape, shape, what)
        raise InputError(f"{what} is a device array of {array.dtype}, not {dtype}. Upload it with dtype='{dtype}'")

    def profile(self, feeds: Feeds | None = None, *, repeats: int = 5) -> Profile:
        """Times the run and each kernel on the device, without transfers. Each figure is a median of `repeats`."""
        if not isinstance(repeats, int | np.integer) or repeats < 1:
            raise TileweldError(f"repeats must be a whole number of at least 1, not {repeats!r}")
        feeds = {} if feeds is None else feeds
        check_names(feeds, self.inputs)
        resident = {
            name: value
            if type(value := feeds[name]) is DeviceArray
            else self.device.upload(convert(value, shape, shown, name).astype(dtype, copy=False))
            for name, shape, dtype, shown, _ in self._inputs
        }
        blocks, _, held = self._gather(resident)
        if not self._proven or self._compilation.revision != self._revision:
            self.run(resident, to_host=False)  # So that the kernels are those that later runs will launch.
        with self._session.lock:
            bindings = self._open()
            warm = list(bindings.by_key.get((False, *blocks), ()))
            binding = bindings.find((False, *blocks))
            if not (dispatches := bindings.loaded.executable.dispatches):
                return Profile(0.0, ())
            if binding not in warm:
                binding.recording.time()  # Drivers finish compiling, and page memory in, on a first launch.
            if not self.device.software:
                raise_clock(self._session, binding.recording)
            timings = [binding.recording.time() for _ in range(repeats)]
        del held
        columns = zip(*(timing.launches for timing in timings), strict=True)
        rows = tuple(
            Row(each.name, each.ops, statistics.median(seconds), each.bytes, each.flops)
            for each, seconds in zip(dispatches, columns, strict=True)
        )
        return Profile(statistics.median(timing.seconds for timing in timings), rows)

    def close(self) -> None:
        """Frees the Program's device memory. Arrays that it returned stay valid."""
        with self._session.lock:
            self._bindings = None

    def _drop_recordings(self) -> None:
        if self._bindings is not None:
            self._bindings.by_key = {}

    def __enter__(self) -> Program:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TileweldError("A Program can't be pickled or copied. Compile again: the program cache makes that quick")

    def __repr__(self) -> str:
        return f"<Program of {len(self.kernels)} kernels on {self.device}>"


def _raise_if_set(message: str, flag: Array) -> None:
    if flag.any():
        raise InputError(message)


def _raise_if_out_of_range(reader: Reader, compilation: Widener, report: Array) -> None:
    if faults := reader.faults(report):
        compilation.learn(faults)
        raise InputError(
            f"{describe(faults)}, in a run that left its results on the device. "
            "Run it again: from now on, that stays in float32"
        )
