"""A compiled graph. A run is one look-up of a recording, and one call to it."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, overload

import numpy as np

from tileweld.errors import DeviceError, InputError, TileweldError
from tileweld.executable import Port, Slot
from tileweld.graph.tensor import Array, Shape
from tileweld.plugin.backend import Recording, Transfer
from tileweld.runtime.device import Device, DeviceArray, Pending
from tileweld.runtime.feeds import check_names, check_shape, convert
from tileweld.runtime.loading import Loaded
from tileweld.runtime.report import Profile, Row
from tileweld.runtime.session import Block, Session
from tileweld.runtime.timing import raise_clock

Feeds = Mapping[str, Any]
#: Whether results go to the host, then each input's block: None if it comes from the host or isn't read.
Key = tuple[Any, ...]

_BYTE = np.dtype(np.uint8)
#: Unread checks that an array may inherit through a chain of runs, before a run waits for them.
_MAX_PENDING = 16


class Spec(NamedTuple):
    """The shape and type of an input or an output."""

    shape: Shape
    dtype: np.dtype


@dataclass(slots=True, eq=False)
class _Binding:
    recording: Recording
    #: The results' blocks, where they stay on the device.
    results: tuple[Block, ...]
    #: When it last ran, counted in runs.
    used: int


class Program:
    """A graph compiled for one device, by `tileweld.compile`. Any number of threads may run it."""

    def __init__(self, device: Device, session: Session, loaded: Loaded, compilation: Any = None) -> None:
        executable = loaded.executable
        self.device = device
        #: What a run launches, in order.
        self.kernels = loaded.kernels
        self.memory = executable.memory
        self._inputs, self._outputs, self._checks = executable.inputs, executable.outputs, executable.checks
        self._results = self._outputs + self._checks
        self._widened = tuple(port for port in self._outputs if port.shown != port.stored)
        self._compilation = compilation
        self._session = session
        self._loaded: Loaded | None = loaded
        #: Buffers for inputs that come from the host and results that go there, made on first use.
        self._staging: dict[Slot, Any] = {}
        self._bindings: dict[Key, list[_Binding]] = {}
        self._capacity = max(8, min(256, 16384 // max(1, len(executable.dispatches))))
        self._runs = 0
        with session.lock:
            session.open()
            session.programs.add(self)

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
            if to_host:
                return self._run_to_host((True, *blocks), sources, held)
            return self._run_on_device((False, *blocks), sources, held)
        except MemoryError as error:
            raise DeviceError("The host ran out of memory during a run. Free some, or use smaller inputs") from error

    def _gather(self, feeds: Feeds | None) -> tuple[list[Block | None], list[Array], list[DeviceArray]]:
        """Gives each input's block or its bytes, and the device arrays, which must outlive the run's call."""
        if type(feeds) is not dict or len(feeds) != len(self._inputs):
            feeds = {} if feeds is None else feeds
            check_names(feeds, self.inputs)
        blocks: list[Block | None] = []
        sources, held = [], []
        for name, shape, dtype, _, size in self._inputs:
            try:
                value = feeds[name]
            except KeyError:
                check_names(feeds, self.inputs)
                raise
            if type(value) is DeviceArray:
                if value._session is not self._session or value.shape != shape or value._stored != dtype:
                    self._refuse(name, value)
                blocks.append(value._block if size else None)
                held.append(value)
                continue
            if type(value) is not np.ndarray or value.dtype != dtype or value.shape != shape:
                value = convert(value, shape, dtype, name)
            blocks.append(None)
            if size:
                sources.append(value.ravel().view(_BYTE))  # ravel copies whatever isn't dense and row-major.
        return blocks, sources, held

    def _run_to_host(self, key: Key, sources: list[Array], held: list[DeviceArray]) -> dict[str, Array]:
        for array in held:
            if array._pending:
                array._settle()
        outputs, targets = {}, []
        for name, shape, dtype, _, size in self._outputs:
            out = outputs[name] = np.empty(shape, dtype)
            if size:
                targets.append(out.ravel().view(_BYTE))
        flags = [np.empty(1, _BYTE) for _ in self._checks] if self._checks else []
        with self._session.lock:
            self._binding(key).recording.run(sources, targets + flags)
        if flags:
            for flag, check in zip(flags, self._checks, strict=True):
                if flag[0]:
                    raise InputError(check.name)
        for port in self._widened:
            outputs[port.name] = outputs[port.name].astype(port.shown)
        return outputs

    def _run_on_device(self, key: Key, sources: list[Array], held: list[DeviceArray]) -> dict[str, DeviceArray]:
        pending: tuple[Pending, ...] = ()
        for array in held:
            if array._pending:
                if len(pending) + len(array._pending) > _MAX_PENDING + len(self._checks):
                    array._settle()
                pending += array._pending
        device, session = self.device, self._session
        outputs = {}
        with session.lock:
            binding = self._binding(key)
            blocks = iter(binding.results)
            for name, shape, stored, shown, _ in self._outputs:
                outputs[name] = DeviceArray(device, session, next(blocks), shape, shown, stored)
            for message, shape, stored, shown, _ in self._checks:
                pending += ((DeviceArray(device, session, next(blocks), shape, shown, stored), message),)
            binding.recording.run(sources, ())
        if pending:
            for array in outputs.values():
                array._pending = pending
        return outputs

    def _open(self) -> Loaded:
        if self._loaded is None or self._session.ended:
            raise TileweldError(self._session.ended or "This Program was closed. Compile it again")
        return self._loaded

    def _binding(self, key: Key) -> _Binding:
        """Finds a recording for these inputs whose results nobody holds any more, or makes one."""
        loaded = self._open()
        self._runs += 1
        for binding in self._bindings.get(key, ()):
            for block in binding.results:
                if block.owner() is not None:
                    break
            else:
                binding.used = self._runs
                return binding
        bindings = [(binding, other) for other, some in self._bindings.items() for binding in some]
        if len(bindings) >= self._capacity:
            oldest, other = min(bindings, key=lambda entry: entry[0].used)
            self._bindings[other].remove(oldest)
            if not self._bindings[other]:
                del self._bindings[other]
        del bindings
        binding = self._record(key, loaded)
        self._bindings.setdefault(key, []).append(binding)
        return binding

    def _record(self, key: Key, loaded: Loaded) -> _Binding:
        to_host, *blocks = key
        bound: dict[Slot, Any] = {}
        uploads, downloads, results = [], [], []
        for number, (port, block) in enumerate(zip(self._inputs, blocks, strict=True)):
            bound[Slot("input", number)] = self._stage(Slot("input", number), port) if block is None else block.buffer
            if block is None and port.size:
                uploads.append(Transfer(bound[Slot("input", number)], port.size))
        for number, port in enumerate(self._results):
            if to_host:
                bound[Slot("result", number)] = self._stage(Slot("result", number), port)
                if port.size:
                    downloads.append(Transfer(bound[Slot("result", number)], port.size))
            else:
                results.append(self._session.block(port.size))
                bound[Slot("result", number)] = results[-1].buffer
        recording = self._session.open().record(loaded.launches(bound), uploads, downloads)
        for block in results:
            block.release()  # A run claims them before it lets go of the lock, and a profile never does.
        return _Binding(recording, tuple(results), self._runs)

    def _stage(self, slot: Slot, port: Port) -> Any:
        if slot not in self._staging:
            self._staging[slot] = self._session.allocate(port.size)
        return self._staging[slot]

    def _refuse(self, name: str, array: DeviceArray) -> NoReturn:
        what, (shape, dtype) = f"Input {name!r}", self.inputs[name]
        if ended := self._session.ended or array._session.ended:
            raise TileweldError(ended)
        if array._session is not self._session:
            raise InputError(f"{what} is on {array.device}, and the Program on {self.device}. Pass its .numpy()")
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
            else self.device.upload(convert(value, shape, dtype, name))
            for name, shape, dtype, _, _ in self._inputs
        }
        blocks, _, _ = self._gather(resident)
        with self._session.lock:
            warm = list(self._bindings.get((False, *blocks), ()))
            binding = self._binding((False, *blocks))
            if not (dispatches := self._open().executable.dispatches):
                return Profile(0.0, ())
            if binding not in warm:
                binding.recording.time()  # Drivers finish compiling, and page memory in, on a first launch.
            if not self.device.software:
                raise_clock(self._session, binding.recording)
            timings = [binding.recording.time() for _ in range(repeats)]
        columns = zip(*(timing.launches for timing in timings), strict=True)
        rows = tuple(
            Row(each.name, each.ops, statistics.median(seconds), each.bytes, each.flops)
            for each, seconds in zip(dispatches, columns, strict=True)
        )
        return Profile(statistics.median(timing.seconds for timing in timings), rows)

    def close(self) -> None:
        """Frees the Program's device memory. Arrays that it returned stay valid."""
        with self._session.lock:
            self._loaded = None
            self._bindings = {}
            self._staging = {}

    def _drop_recordings(self) -> None:
        self._bindings = {}

    def __enter__(self) -> Program:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TileweldError("A Program can't be pickled or copied. Compile again: the program cache makes that quick")

    def __repr__(self) -> str:
        return f"<Program of {len(self.kernels)} kernels on {self.device}>"
