"""What a backend implements: one lowering and one runtime."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.ir import Blueprint, Signature

#: Contiguous, one-dimensional host memory. It may be read-only where it is a source.
Bytes = NDArray[np.uint8]


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    name: str
    #: Changes whenever the driver does: it is part of every cache key.
    driver: str
    capabilities: Capabilities
    #: Bytes of device memory; 0 if unknown.
    memory: int = 0
    #: A GPU that shares the CPU's memory. `auto` prefers one that doesn't.
    integrated: bool = False


@dataclass(frozen=True)
class Launch:
    #: What `Runtime.build` returned.
    kernel: Any
    signature: Signature
    #: What `Runtime.allocate` returned, by slot.
    buffers: tuple[Any, ...]
    #: False if it may overlap the launches since the last one for which this was true.
    waits: bool = True
    #: If its loops depend on the run's lengths: about how many passes through them an invocation makes.
    passes: int = 1


@dataclass(frozen=True)
class Transfer:
    """The first `size` bytes of a buffer, copied on every run. `size` is above 0, and any number."""

    buffer: Any
    size: int


@dataclass(frozen=True)
class Timing:
    #: Device time from the first launch's start to the last one's end.
    seconds: float
    #: Device time of each launch.
    launches: tuple[float, ...]


class Backend(ABC):
    """Making one must be cheap and must not fail: import libraries and load drivers in `devices`."""

    #: What users pass as `backend=`.
    name: str
    version: str = "0"
    #: Among equally real devices, `auto` takes the backend with the highest priority.
    priority: int = 0

    @abstractmethod
    def devices(self) -> Sequence[DeviceInfo]:
        """Lists at least one device, in a stable order, or raises `BackendUnavailable`."""

    @abstractmethod
    def lower(self, blueprint: Blueprint, device: DeviceInfo) -> bytes:
        """Translates a blueprint that needs only the device's capabilities. The same arguments give the same code."""

    @abstractmethod
    def open(self, index: int) -> Runtime:
        """Opens `devices()[index]`."""

    def source(self, code: bytes) -> str:
        """Shows lowered code to a reader."""
        return code.decode()


class Runtime(ABC):
    """An open device with one queue: writes, reads and runs take effect in the order of their calls.

    The core makes one call at a time, from any thread; only `build`, `binary` and `spills` may overlap other calls, and
    only if `parallel_builds` is set. It frees a buffer, kernel or recording by dropping its last reference, on any
    thread, at any time, even while queued work still uses it or after `close`. Driver failures are raised as
    `DeviceError`.
    """

    parallel_builds: bool = False
    #: Whether the driver's compiler takes one program at a time in a process all the same, though `build` is quick
    #: with a `binary`. The core may then compile in other processes too.
    compiles_in_turn: bool = False

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """Makes a buffer with undefined contents. `size` is a positive multiple of 16 bytes."""

    @abstractmethod
    def write(self, buffer: Any, data: Bytes) -> None:
        """Copies `data` to a buffer's start. The caller may change `data` as soon as this returns.

        Bytes past `data` keep their values, except that the rest of its last 16-byte block becomes undefined.
        """

    @abstractmethod
    def read(self, buffer: Any, out: Bytes) -> None:
        """Waits for earlier work, and fills `out` from a buffer's start."""

    @abstractmethod
    def build(self, code: bytes, signature: Signature, binary: bytes | None) -> Any:
        """Compiles lowered code into a kernel. `binary` is from an earlier `binary` call; ignore it if it is stale."""

    def binary(self, kernel: Any) -> bytes | None:
        """Gives the driver's compiled form of a kernel, for the program cache."""
        return None

    def spills(self, kernel: Any) -> int:
        """How much of a kernel the compiler moved from registers to memory, in any unit; 0 if none, or if unknown."""
        return 0

    def launch(self, launch: Launch) -> None:
        """Queues one kernel. A runtime overrides either this or `record`."""
        raise NotImplementedError(f"{type(self).__name__} must override launch or record")

    def record(
        self, launches: Sequence[Launch], uploads: Sequence[Transfer], downloads: Sequence[Transfer]
    ) -> Recording:
        """Prepares a run that will be repeated. Any of the three may be empty."""
        return Recording(self, launches, uploads, downloads)

    def start_reading(self, downloads: Sequence[Transfer]) -> Callable[[], Sequence[Bytes]]:
        """Queues copies to the host. The function gives their bytes, and should wait for no later work.

        It is called at most once. This one waits at once instead.
        """
        targets = [np.empty(download.size, np.uint8) for download in downloads]
        for download, target in zip(downloads, targets, strict=True):
            self.read(download.buffer, target)
        return lambda: targets

    def synchronize(self) -> None:  # noqa: B027 (a runtime that never queues has nothing to do)
        """Waits for all queued work."""

    def close(self) -> None:  # noqa: B027
        """Waits for all queued work and releases the device."""


class Recording:
    """One run: uploads, launches, downloads. This class replays it call by call; a subclass can do better."""

    def __init__(
        self, runtime: Runtime, launches: Sequence[Launch], uploads: Sequence[Transfer], downloads: Sequence[Transfer]
    ) -> None:
        self.runtime = runtime
        self.launches = tuple(launches)
        self.uploads = tuple(uploads)
        self.downloads = tuple(downloads)

    def run(self, sources: Sequence[Bytes], targets: Sequence[Bytes]) -> None:
        """Uploads `sources`, launches, and downloads into `targets`.

        With no downloads it may return before the device is done, and may be called again at once; the runtime keeps
        at most 64 runs in flight.
        """
        for upload, source in zip(self.uploads, sources, strict=True):
            self.runtime.write(upload.buffer, source)
        for launch in self.launches:
            self.runtime.launch(launch)
        for download, target in zip(self.downloads, targets, strict=True):
            self.runtime.read(download.buffer, target)

    def time(self) -> Timing:
        """Runs the launches once, without the transfers, and times them, by device timestamps if there are any."""
        self.runtime.synchronize()
        seconds = []
        for launch in self.launches:
            start = time.perf_counter()
            self.runtime.launch(launch)
            self.runtime.synchronize()
            seconds.append(time.perf_counter() - start)
        return Timing(sum(seconds), tuple(seconds))
