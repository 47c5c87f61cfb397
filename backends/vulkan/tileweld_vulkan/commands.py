"""What the shared runtime asks of a driver: memory, pipelines, and batches of commands."""

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple, Protocol

from tileweld.plugin import Bytes, Signature

#: Submissions that may be unfinished at once.
IN_FLIGHT = 4

_COMPUTE, _TRANSFER, _HOST = 0x800, 0x1000, 0x4000
_SHADER_READ, _SHADER_WRITE, _TRANSFER_READ, _TRANSFER_WRITE, _HOST_READ = 0x20, 0x40, 0x800, 0x1000, 0x2000


class MemoryBarrier(Enum):
    """A global memory barrier, as Vulkan's source stages, source accesses, target stages and target accesses.

    The execution dependency orders a write after reads, and the accesses order a read or a write after writes.
    """

    KERNELS = (_COMPUTE, _SHADER_WRITE, _COMPUTE, _SHADER_READ | _SHADER_WRITE)
    DEVICE = (
        _COMPUTE | _TRANSFER,
        _SHADER_WRITE | _TRANSFER_WRITE,
        _COMPUTE | _TRANSFER,
        _SHADER_READ | _SHADER_WRITE | _TRANSFER_READ | _TRANSFER_WRITE,
    )
    #: A fence alone doesn't make the device's writes visible to the host.
    HOST = (_TRANSFER, _TRANSFER_WRITE, _HOST, _HOST_READ)
    #: The same, where the host reads a kernel's own buffer.
    UNIFIED = (_COMPUTE | _TRANSFER, _SHADER_WRITE | _TRANSFER_WRITE, _HOST, _HOST_READ)


class Resource(Protocol):
    def destroy(self) -> None:
        """Called once, when the device no longer uses it."""


class MemoryBlock(Resource, Protocol):
    #: Whether the host can write it in place, and whether it can read it at speed.
    host_writes: bool
    host_reads: bool

    def view(self) -> Bytes:
        """The bytes of memory that the host can write, valid until it is destroyed."""


class Statistics(NamedTuple):
    """Zeros where the driver doesn't tell."""

    instructions: int = 0
    spills: int = 0


class Pipeline(Resource, Protocol):
    statistics: Statistics
    #: The driver's pipeline cache, holding this pipeline alone.
    binary: bytes


class Batch(Resource, Protocol):
    def timestamps(self) -> list[int]:
        """The clock's ticks at each `Timestamp`, after a finished submission."""


class CopyCommand(NamedTuple):
    source: Any
    source_offset: int
    target: Any
    target_offset: int
    size: int


class DispatchCommand(NamedTuple):
    pipeline: Any
    buffers: tuple[Any, ...]
    grid: tuple[int, int]


class Timestamp(NamedTuple):
    """Reads the device's clock once all earlier commands are done."""


Command = MemoryBarrier | CopyCommand | DispatchCommand | Timestamp


class Driver(Protocol):
    """An open device. Only `compile` may overlap other calls. Failures are raised as `DeviceError`."""

    def allocate(self, size: int, host: bool) -> MemoryBlock:
        """Makes a buffer in device memory, or one in mapped host memory that the CPU caches."""

    def compile(self, code: bytes, signature: Signature, binary: bytes) -> Pipeline:
        """Notes in the module all else that it creates the pipeline with, through `with_settings`."""

    def encode(self, commands: Sequence[Command]) -> Batch: ...

    def submit(self, batch: Any, slot: int) -> Any:
        """Queues a batch, which may be in flight already, and gives a ticket.

        `slot` is below `IN_FLIGHT`, and the last submission that had it is finished.
        """

    def finished(self, ticket: Any, nanoseconds: int) -> bool:
        """Waits at most that long for a submission."""

    def wait_idle(self) -> None:
        """Waits for all submissions, even one whose ticket was lost."""

    def close(self) -> None:
        """Called last, when every resource has been destroyed."""
