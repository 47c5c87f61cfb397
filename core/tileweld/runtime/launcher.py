"""Launches a loaded Executable. A run is one look-up of a recording, and one call to it."""

import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tileweld.errors import InputError, TileweldError
from tileweld.graph.tensor import FLAG_SEPARATOR, Array
from tileweld.runtime.bindings import Bindings
from tileweld.runtime.device import Device, DeviceArray, Pending
from tileweld.runtime.loading import Loaded
from tileweld.runtime.ranges import Faults, faults_in
from tileweld.runtime.report import Profile, Row
from tileweld.runtime.session import Block
from tileweld.runtime.timing import raise_clock

_BYTE = np.dtype(np.uint8)
#: Unread checks that an array may inherit through a chain of runs, before a run waits for them.
_MAX_PENDING = 16


class Arguments(NamedTuple):
    #: For each input, its block. None if it comes from the host, or if no kernel reads it.
    blocks: list[Block | None]
    #: The bytes of those that come from the host.
    sources: list[Array]
    #: The arrays that own the blocks.
    resident: list[DeviceArray]


class Launcher:
    """A run gives the outputs, and the tensors that left float16's range. With any of those, it has failed."""

    def __init__(self, device: Device, loaded: Loaded, judge_report: Callable[[Array], None] | None = None) -> None:
        """`judge_report` gets the float16 report of a run that didn't wait, when one of its outputs is read."""
        self._device, self._session, self._judge_report = device, loaded.session, judge_report
        self.executable = executable = loaded.executable
        self._outputs, self._checks, self._report = executable.outputs, executable.checks, executable.report
        self._widened = [port for port in self._outputs if port.shown != port.stored]
        self._judges = [functools.partial(_raise_if_set, check.name) for check in self._checks]
        #: By output, the number of the input whose memory it extends.
        self.appends = {self._outputs[output].name: past for output, past in executable.appends}
        #: Until one run has stayed within float16's range, even those that leave their results on the device wait.
        self.proven = not self._report
        with self._session.lock:
            self._session.open()
            self._bindings: Bindings | None = Bindings(self._session, loaded, device.capabilities.max_launches)
            self._session.programs.add(self)

    def to_host(self, arguments: Arguments) -> tuple[dict[str, Any], Faults]:
        blocks, sources, resident = arguments
        for array in resident:
            if array._pending:
                array._settle()
        outputs, targets = {}, []
        for name, shape, dtype, _, size in self._outputs:
            out = outputs[name] = np.empty(shape, dtype)
            if size:
                targets.append(out.ravel().view(_BYTE))
        flags = [np.empty(check.size, _BYTE) for check in self._checks] if self._checks else []
        report = [np.empty(self._report[0].size, _BYTE)] if self._report else []
        with self._session.lock:
            self.open().find((True, *blocks)).recording.run(sources, targets + flags + report)
        # An overflow may be why a check failed.
        if report and (faults := faults_in(report[0], self.executable.watches)):
            return outputs, faults
        if flags:
            for judge, flag in zip(self._judges, flags, strict=True):
                judge(flag)
        for port in self._widened:
            outputs[port.name] = outputs[port.name].astype(port.shown)
        return outputs, {}

    def on_device(self, arguments: Arguments) -> tuple[dict[str, Any], Faults]:
        blocks, sources, resident = arguments
        pending = self._inherited(resident)
        device, session = self._device, self._session
        outputs, own = {}, []
        with session.lock:
            binding = self.open().find((False, *blocks))
            session.runs += 1
            binding.recording.run(sources, ())
            results = iter(binding.results)
            by_block = {array._block: array for array in resident} if self.appends else {}
            for name, shape, stored, shown, _ in self._outputs:
                if name in self.appends:
                    outputs[name] = by_block[blocks[self.appends[name]]]  # type: ignore[index]
                    outputs[name]._arriving = None
                else:
                    outputs[name] = DeviceArray(device, session, next(results), shape, shown, stored)
            for _, shape, stored, shown, _ in self._checks + self._report:
                own.append(DeviceArray(device, session, next(results), shape, shown, stored))
            if not self.proven:
                if faults := faults_in(own.pop().numpy(), self.executable.watches):
                    return outputs, faults
                self.proven = True
            elif self._report and self._judge_report:
                pending[Pending(own.pop(), self._judge_report)] = None
        if pending or own:
            unread = (*pending, *map(Pending, own, self._judges))
            for array in outputs.values():
                array._pending = unread
        return outputs, {}

    def _inherited(self, arrays: list[DeviceArray]) -> dict[Pending, None]:
        """The checks of earlier runs that nobody has read yet. Each keeps a recording from being used again."""
        pending: dict[Pending, None] = {}
        seen: object = ()
        for array in arrays:
            if array._pending and array._pending is not seen:
                unread, seen = [each for each in array._pending if each.report is not None], array._pending
                most = min(_MAX_PENDING, self.open().capacity // 2) + len(self._checks)
                if len(pending.keys() | unread) > most:
                    array._settle()
                else:
                    pending |= dict.fromkeys(unread)
        return pending

    def profile(self, arguments: Arguments, repeats: int) -> Profile:
        with self._session.lock:
            bindings, key = self.open(), (False, *arguments.blocks)
            warm = list(bindings.by_key.get(key, ()))
            binding = bindings.find(key)
            if not (dispatches := self.executable.dispatches):
                return Profile(0.0, ())
            if binding not in warm:
                binding.recording.time()  # Drivers finish compiling, and page memory in, on a first launch.
            if not self._device.software:
                raise_clock(self._session, binding.recording)
            timings = [binding.recording.time() for _ in range(repeats)]
        spans = [*itertools.pairwise(itertools.accumulate((each.launches for each in dispatches), initial=0))]
        columns = ([sum(timing.launches[first:end]) for timing in timings] for first, end in spans)
        rows = tuple(
            Row(each.name, each.ops, statistics.median(seconds), each.bytes, each.flops)
            for each, seconds in zip(dispatches, columns, strict=True)
        )
        return Profile(statistics.median(timing.seconds for timing in timings), rows)

    def open(self) -> Bindings:
        if self._bindings is None or self._session.ended:
            raise TileweldError(self._session.ended or "This Program was closed. Compile it again")
        return self._bindings

    def close(self) -> None:
        with self._session.lock:
            self._bindings = None

    def drop_recordings(self) -> None:
        if self._bindings is not None:
            self._bindings.drop_recordings()


def _raise_if_set(message: str, flags: Array) -> None:
    if any(flags.tobytes()):
        raise InputError("\n".join(itertools.compress(message.split(FLAG_SEPARATOR), flags.ravel())))
