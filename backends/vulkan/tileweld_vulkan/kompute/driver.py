"""Drives a Kompute that has kompute.patch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from tileweld.plugin import BackendUnavailable, Bytes, Signature
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.allocator import Allocator, Range
from tileweld_vulkan.api import NULL, address, failure
from tileweld_vulkan.commands import Command, CopyCommand, DispatchCommand, MemoryBarrier, Statistics, Timestamp
from tileweld_vulkan.heaps import LOCAL
from tileweld_vulkan.remedies import BUILD_KOMPUTE
from tileweld_vulkan.spirv import with_settings

#: The `kp.tileweld_patch` of kompute.patch.
PATCH_REVISION = 2
#: Kompute's manager lists every object that it ever made, until it is told to drop the dead ones.
_SWEEP_EVERY = 256


def is_patched(kp: ModuleType) -> bool:
    """A build with another revision of the patch counts as unpatched."""
    return getattr(kp, "tileweld_patch", None) == PATCH_REVISION


@contextmanager
def translated(action: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise failure(str(error), action) from error
    except MemoryError as error:
        raise failure("VK_ERROR_OUT_OF_HOST_MEMORY", action) from error


@contextmanager
def allocating(size: int) -> Iterator[None]:
    action = f"allocating {size:,} bytes"
    if size >= 1 << 32:  # Kompute's count of bytes would wrap.
        raise failure("VK_ERROR_OUT_OF_DEVICE_MEMORY", action)
    with translated(action):
        yield


def host_bytes(tensor: Any) -> Bytes:
    words = tensor.data()
    if not words.flags.c_contiguous:
        reason = "This build of Kompute has a pybind11 too old for NumPy 2, and returns wrong data"
        raise BackendUnavailable(reason, f"Build it anew: {BUILD_KOMPUTE}")
    return words.view(np.uint8)


class _Tensor:
    """It counts the bytes that it has `taken` in `used`, by heap."""

    #: Kompute maps no storage tensor, so every transfer goes through staging memory.
    host_writes = host_reads = False

    def __init__(self, tensor: Any, used: Counter[int], taken: dict[int, int]) -> None:
        self.tensor, self._used, self._taken = tensor, used, taken
        used.update(taken)

    def view(self) -> Bytes:
        return host_bytes(self.tensor)

    def destroy(self) -> None:
        self._used.subtract(self._taken)
        self.tensor.destroy()


class _Algorithm:
    statistics = Statistics()

    def __init__(self, algorithm: Any, binary: bytes) -> None:
        self.algorithm, self.binary = algorithm, binary

    def destroy(self) -> None:
        self.algorithm.destroy()


class _Sequences:
    """A sequence can't be queued while it is in flight, so a batch makes as many equal ones as it needs."""

    def __init__(self, kp: ModuleType, manager: Any, commands: Sequence[Command]) -> None:
        self._manager = manager
        self._stamps = sum(isinstance(command, Timestamp) for command in commands)
        self._sequences: list[Any] = []
        # Kompute takes a timestamp after each operation, so an operation is all that lies between two timestamps.
        self._operations = [kp.OpCommands() for _ in range(max(self._stamps, 1))]
        self._bound: _Algorithm | None = None
        try:
            self._fill(commands)
        except BaseException:
            self.destroy()
            raise

    def _fill(self, commands: Sequence[Command]) -> None:
        parts: list[list[Command]] = [[]]
        for command in commands:
            if isinstance(command, Timestamp):
                parts.append([])
            else:
                parts[-1].append(command)
        if first := next((each for each in commands if isinstance(each, DispatchCommand)), None):
            # Binding may cost the device time, which is then spent before the first timestamp.
            self._bind(0, first.pipeline)
        for number, part in enumerate(parts):
            if dispatches := [each for each in part if isinstance(each, DispatchCommand)]:
                buffers = sum(max(len(dispatch.buffers), 1) for dispatch in dispatches)
                self._operations[number].reserve(dispatches[0].pipeline.algorithm, len(dispatches), buffers)
            for command in part:
                self._add(number, command)

    def _bind(self, number: int, pipeline: _Algorithm) -> None:
        if pipeline is not self._bound:
            self._bound = pipeline
            self._operations[number].bind(pipeline.algorithm)

    def _add(self, number: int, command: Command) -> None:
        match command:
            case DispatchCommand(pipeline, buffers, grid):
                self._bind(number, pipeline)
                ranges = [(buffer.block.tensor, buffer.offset, buffer.size) for buffer in buffers]
                self._operations[number].dispatch(pipeline.algorithm, ranges, *grid)
            case MemoryBarrier():
                self._operations[number].barrier(*command.value)
            case CopyCommand(source, source_offset, target, target_offset, size):
                read_at, write_at = source.offset + source_offset, target.offset + target_offset
                self._operations[number].copy(source.block.tensor, read_at, target.block.tensor, write_at, size)

    def idle_sequence(self) -> Any:
        for sequence in self._sequences:
            if not sequence.is_running():
                self._latest = sequence
                return sequence
        sequence = self._manager.sequence(0, self._stamps)
        for number in range(len(self._operations)):
            sequence.record(self._operations[number])
        self._sequences.append(sequence)
        self._latest = sequence
        return sequence

    def timestamps(self) -> list[int]:
        with translated("timing a run"):
            return self._latest.get_timestamps()[1:]

    def destroy(self) -> None:
        # An operation frees its descriptors with its last reference, which must go before the device does.
        self._operations.clear()
        for sequence in self._sequences:
            sequence.destroy()


class KomputeDriver:
    def __init__(self, kp: ModuleType, manager: Any, adapter: Adapter, features: bool) -> None:
        self._kp, self._manager, self._adapter, self._features = kp, manager, adapter, features
        self._made = 0
        self._latest: Any = None
        self._used = Counter[int]()
        self._allocator = Allocator(adapter, self._tensor)
        # An algorithm takes the number of its bindings from a list of tensors.
        self._placeholder = self._tensor(16, host=False).tensor

    def _count(self) -> None:
        self._made += 1
        if self._made % _SWEEP_EVERY == 0:
            self._manager.clear()

    def allocate(self, size: int, host: bool) -> Range:
        return self._allocator.allocate(size, host)

    def _tensor(self, size: int, host: bool) -> _Tensor:
        self._count()
        choices = self._adapter.heaps.choices(size, host, -1, self._used)
        if not choices:
            raise failure("VK_ERROR_OUT_OF_DEVICE_MEMORY", f"allocating {size:,} bytes")
        # Kompute's third kind of tensor, `device`, would pair every buffer with as much host memory.
        kind = self._kp.TensorTypes.storage if choices[0].has(LOCAL) and not host else self._kp.TensorTypes.host
        with allocating(size):
            return _Tensor(self._manager.empty_tensor(size // 4, kind), self._used, {choices[0].heap: size})

    def compile(self, code: bytes, signature: Signature, binary: bytes) -> _Algorithm:
        self._count()
        code = with_settings(code, driver="kompute", **self._adapter.settings(signature, self._features))
        flags, pinned = self._adapter.stage(signature.subgroup_size) if self._features else (0, NULL)
        with translated("compiling a kernel"):
            algorithm, tensors = self._manager.algorithm([], b""), [self._placeholder] * max(signature.buffers, 1)
            binary = self._kp.OpCommands.compile(algorithm, tensors, code, binary, flags, address(pinned))
            return _Algorithm(algorithm, binary)

    def encode(self, commands: Sequence[Command]) -> _Sequences:
        self._count()
        with translated("recording a run"):
            return _Sequences(self._kp, self._manager, commands)

    def submit(self, batch: _Sequences, slot: int) -> Any:
        try:
            self._latest = batch.idle_sequence()
            return self._latest.eval_async()
        except RuntimeError as error:
            raise failure(str(error), "starting a run") from error

    def finished(self, ticket: Any, nanoseconds: int) -> bool:
        try:
            return not ticket.eval_await(nanoseconds).is_running()
        except RuntimeError as error:
            raise failure(str(error), "waiting for a run") from error

    def wait_idle(self) -> None:
        if self._latest is not None:
            with translated("waiting for a run"):
                self._latest.eval_await()

    def close(self) -> None:
        self._allocator.close()
        self._manager.destroy()
