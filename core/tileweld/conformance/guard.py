"""Wraps a backend so that every buffer starts out poisoned, and ends in a guard zone that no run may touch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tileweld.blueprint.ir import Blueprint, Signature
from tileweld.conformance.result import Failure
from tileweld.errors import DeviceError
from tileweld.plugin.backend import Backend, Bytes, DeviceInfo, Launch, Recording, Runtime, Transfer

GUARD_BYTES = 1024
#: A NaN as a float32 and in both halves as a float16, so that it spoils any sum that it strays into.
POISON = 0xFFD3FDA5


def poison(size: int) -> Bytes:
    return np.full(-(-size // 4), POISON, "<u4").view(np.uint8)[:size]


def _padded(data: Bytes) -> Bytes:
    """The rest of the last block may hold anything, so it gets the worst."""
    return np.concatenate([data, poison(16)[len(data) % 16 :]]) if len(data) % 16 else data


@dataclass(eq=False)
class _GuardedBuffer:
    inner: Any
    size: int
    #: Whether the core has given it contents, which runs may add to.
    filled: bool = False


@dataclass(frozen=True, eq=False)
class _GuardedKernel:
    inner: Any
    code: bytes


class GuardedBackend(Backend):
    def __init__(self, inner: Backend, zone: int) -> None:
        self.inner, self.zone = inner, zone
        self.name, self.version = inner.name, inner.version

    def devices(self) -> Sequence[DeviceInfo]:
        return self.inner.devices()

    def lower(self, blueprint: Blueprint, device: DeviceInfo) -> bytes:
        return self.inner.lower(blueprint, device)

    def open(self, index: int) -> GuardedRuntime:
        return GuardedRuntime(self.inner, self.inner.open(index), self.zone)

    def source(self, code: bytes) -> str:
        return self.inner.source(code)


class GuardedRuntime(Runtime):
    def __init__(self, backend: Backend, inner: Runtime, zone: int) -> None:
        self.backend, self.inner, self.zone = backend, inner, zone
        # No zone means that a memory checker is watching, and Oclgrind crashes if two builds overlap.
        self.parallel_builds = inner.parallel_builds and zone > 0

    def allocate(self, size: int) -> _GuardedBuffer:
        buffer = _GuardedBuffer(self.inner.allocate(size + self.zone), size)
        self.inner.write(buffer.inner, poison(size + self.zone))
        return buffer

    def write(self, buffer: _GuardedBuffer, data: Bytes) -> None:
        buffer.filled = True
        self.inner.write(buffer.inner, _padded(data))

    def read(self, buffer: _GuardedBuffer, out: Bytes) -> None:
        self.inner.read(buffer.inner, out)

    def start_reading(self, downloads: Sequence[Transfer]) -> Callable[[], Sequence[Bytes]]:
        return self.inner.start_reading([Transfer(download.buffer.inner, download.size) for download in downloads])

    def build(self, code: bytes, signature: Signature, binary: bytes | None) -> _GuardedKernel:
        try:
            return _GuardedKernel(self.inner.build(code, signature, binary), code)
        except DeviceError as error:
            raise Failure(f"The kernel didn't build: {error}", self.backend.source(code)) from error

    def spills(self, kernel: _GuardedKernel) -> int:
        return self.inner.spills(kernel.inner)

    def record(
        self, launches: Sequence[Launch], uploads: Sequence[Transfer], downloads: Sequence[Transfer]
    ) -> Recording:
        return _GuardedRecording(self, launches, uploads, downloads)

    def synchronize(self) -> None:
        self.inner.synchronize()

    def close(self) -> None:
        self.inner.close()


class _GuardedRecording(Recording):
    runtime: GuardedRuntime

    def __init__(
        self,
        runtime: GuardedRuntime,
        launches: Sequence[Launch],
        uploads: Sequence[Transfer],
        downloads: Sequence[Transfer],
    ) -> None:
        super().__init__(runtime, launches, uploads, downloads)
        self.inner = runtime.inner.record(
            [
                replace(launch, kernel=launch.kernel.inner, buffers=tuple(buffer.inner for buffer in launch.buffers))
                for launch in launches
            ],
            [Transfer(upload.buffer.inner, upload.size + -upload.size % 16) for upload in uploads],
            [Transfer(download.buffer.inner, download.size) for download in downloads],
        )

    def run(self, sources: Sequence[Bytes], targets: Sequence[Bytes]) -> None:
        for download in self.downloads:
            if not download.buffer.filled:
                self.runtime.inner.write(download.buffer.inner, poison(download.buffer.size))
        self.inner.run([_padded(source) for source in sources], targets)
        ends = {buffer: buffer.size for launch in self.launches for buffer in launch.buffers}
        # An output's size is known to the byte, so there the guard starts within the buffer's padding.
        ends.update((download.buffer, download.size) for download in self.downloads)
        for buffer, end in ends.items():
            self._check(buffer, end)

    def _check(self, buffer: _GuardedBuffer, end: int) -> None:
        content = np.empty(buffer.size + self.runtime.zone, np.uint8)
        self.runtime.read(buffer, content)
        touched = np.flatnonzero(content[end:] != poison(len(content) - end + end % 4)[end % 4 :])
        if touched.size:
            launch = next(launch for launch in self.launches if buffer in launch.buffers)
            raise Failure(
                f"Write out of bounds: the buffer at slot {launch.buffers.index(buffer)} holds {end:,} bytes, and "
                f"{touched.size:,} beyond them changed, from byte {end + touched[0]:,} to {end + touched[-1]:,}",
                self.runtime.backend.source(launch.kernel.code),
            )
