"""The runtime of both backends, over a `Driver`.

Every submission begins with a barrier, since the order of submissions alone orders no access to memory.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, cycle, pairwise

from tileweld.plugin import Bytes, DeviceError, Launch, Recording, Runtime, Signature, Timing, Transfer
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.api import OutOfMemory
from tileweld_vulkan.commands import Barrier, Batch, Command, Copy, Dispatch, Driver, Pipeline, Timestamp
from tileweld_vulkan.queue import Handle, Queue
from tileweld_vulkan.spirv import without_names
from tileweld_vulkan.transfers import Buffer, Staging, Stream, aligned, copy_bytes

#: A run that transfers more streams its data instead. That overlaps the host's copying with the device's, and bounds
#: the memory that is pinned.
MAX_STAGING = 32 << 20
_MIN_STAGING = 1 << 20
_TINY_STAGING = 1 << 12
#: How long an exiting interpreter waits for another thread to leave the device.
_EXIT_SECONDS = 5


def closed_error() -> DeviceError:
    return DeviceError("This Vulkan device is closed. Open it again, and compile the program anew.")


class _Gate:
    """Lets builds overlap other calls, but not the device's destruction."""

    def __init__(self) -> None:
        self.is_open = True
        self._builds = 0
        self._changed = threading.Condition()

    @contextmanager
    def building(self) -> Iterator[None]:
        with self._changed:
            if not self.is_open:
                raise closed_error()
            self._builds += 1
        try:
            yield
        finally:
            with self._changed:
                self._builds -= 1
                self._changed.notify_all()

    def shut(self) -> None:
        with self._changed:
            self.is_open = False
            self._changed.wait_for(lambda: not self._builds)


def _close(queue: Queue, gate: _Gate, timeout: float = -1) -> None:
    gate.shut()
    if queue.lock.acquire(timeout=timeout):
        try:
            queue.close()
        finally:
            queue.lock.release()


def _allocate(queue: Queue, size: int, host: bool) -> Buffer:
    queue.collect()
    try:
        return Handle(queue, queue.driver.allocate(size, host))
    except OutOfMemory:
        queue.wait(queue.submitted)  # This frees what was dropped while in use.
        return Handle(queue, queue.driver.allocate(size, host))


def _offsets(transfers: Sequence[Transfer]) -> Iterator[int]:
    """Where each starts in staging memory, and then where the last one ends."""
    return accumulate((aligned(transfer.size) for transfer in transfers), initial=0)


class QueuedRuntime(Runtime):
    parallel_builds = True

    def __init__(self, driver: Driver, adapter: Adapter) -> None:
        self.adapter = adapter
        # Polling would take a core from a software device.
        self.queue = queue = Queue(driver, polls=not adapter.is_cpu)
        self.stream = Stream(queue, lambda size: Staging(_allocate(queue, size, host=True)))
        self.gate = _Gate()
        self._stagings: dict[int, Staging] = {}
        self._turns = cycle(range(1, 5))
        #: What `start_reading` has done with.
        self._idle: deque[Staging] = deque(maxlen=2)
        # This also runs at exit, before the driver's library tears itself down under a busy device.
        weakref.finalize(self, _close, queue, self.gate, _EXIT_SECONDS)

    @contextmanager
    def using(self) -> Iterator[Queue]:
        with self.queue.lock:
            if not self.gate.is_open:
                raise closed_error()
            yield self.queue

    def allocate(self, size: int) -> Buffer:
        with self.using() as queue:
            return _allocate(queue, size, host=False)

    def write(self, buffer: Buffer, data: Bytes) -> None:
        with self.using():
            self.stream.write(buffer, data)

    def read(self, buffer: Buffer, out: Bytes) -> None:
        with self.using():
            self.stream.read(buffer, out)

    def start_reading(self, downloads: Sequence[Transfer]) -> Callable[[], Sequence[Bytes]]:
        *offsets, size = _offsets(downloads)
        if size > MAX_STAGING:
            return super().start_reading(downloads)
        parts = list(zip(downloads, offsets, strict=True))
        with self.using() as queue:
            staging = self._idle.pop() if self._idle else None
            if staging is None or len(staging.bytes) < size:
                staging = self._new_staging(size)
            self.stream.flush()
            copies = [Copy(each.buffer.resource, 0, staging.memory, at, each.size) for each, at in parts]
            batch = Handle(queue, queue.driver.encode([Barrier.DEVICE, *copies, Barrier.HOST]))
            number = queue.submit(batch.resource)

        def finish() -> Sequence[Bytes]:
            with self.using() as queue:
                queue.wait(number)
                targets = [staging.bytes[at : at + each.size].copy() for each, at in parts]
                self._idle.append(staging)
            return targets

        return finish

    def build(self, code: bytes, signature: Signature, binary: bytes | None) -> Handle[Pipeline]:
        if not binary or not self.adapter.is_own_cache(binary):
            binary = b""
        with self.gate.building():
            return Handle(self.queue, self.queue.driver.compile(without_names(code), signature, binary))

    def binary(self, kernel: Handle[Pipeline]) -> bytes | None:
        return kernel.resource.binary or None

    def launch(self, launch: Launch) -> None:
        self.record([launch], (), ()).run((), ())

    def record(
        self, launches: Sequence[Launch], uploads: Sequence[Transfer], downloads: Sequence[Transfer]
    ) -> Recording:
        with self.using() as queue:
            queue.collect()
            return _Recording(self, launches, uploads, downloads)

    def staging(self, size: int) -> Staging:
        """Recordings share their staging memory, since a program makes one for each set of buffers.

        Tiny ones take turns among a few, so that a run's upload needn't wait for the run before it.
        """
        turn = next(self._turns) if size <= _TINY_STAGING else 0
        if turn not in self._stagings or len(self._stagings[turn].bytes) < size:
            self._stagings[turn] = self._new_staging(size, _TINY_STAGING if turn else _MIN_STAGING)
        return self._stagings[turn]

    def _new_staging(self, size: int, least: int = _MIN_STAGING) -> Staging:
        return Staging(_allocate(self.queue, max(1 << (size - 1).bit_length(), least), host=True))

    def synchronize(self) -> None:
        with self.queue.lock:
            if self.gate.is_open:
                self.stream.flush()
                self.queue.wait(self.queue.submitted)

    def close(self) -> None:
        _close(self.queue, self.gate)


def _dispatch(launch: Launch) -> Dispatch:
    return Dispatch(launch.kernel.resource, tuple(buffer.resource for buffer in launch.buffers), launch.signature.grid)


class _Recording(Recording):
    """One batch that holds the uploads, the launches and the downloads."""

    runtime: QueuedRuntime

    def __init__(
        self,
        runtime: QueuedRuntime,
        launches: Sequence[Launch],
        uploads: Sequence[Transfer],
        downloads: Sequence[Transfer],
    ) -> None:
        super().__init__(runtime, launches, uploads, downloads)
        transfers = (*uploads, *downloads)
        *offsets, size = _offsets(transfers)
        self._streams = size > MAX_STAGING
        self._staging = runtime.staging(size) if 0 < size <= MAX_STAGING else None
        self._inputs: list[Bytes] = []
        self._outputs: list[Bytes] = []
        copies_in: list[Command] = []
        copies_out: list[Command] = []
        if staging := self._staging:
            for number, (transfer, offset) in enumerate(zip(transfers, offsets, strict=True)):
                view = staging.bytes[offset : offset + transfer.size]
                if number < len(uploads):
                    self._inputs.append(view)
                    copies_in.append(Copy(staging.memory, offset, transfer.buffer.resource, 0, transfer.size))
                else:
                    self._outputs.append(view)
                    copies_out.append(Copy(transfer.buffer.resource, 0, staging.memory, offset, transfer.size))

        commands: list[Command] = []
        for phase in (copies_in, self._kernels(), copies_out):
            if phase:
                commands += (Barrier.DEVICE, *phase)
        if copies_out:
            commands.append(Barrier.HOST)
        self._batch = Handle(runtime.queue, runtime.queue.driver.encode(commands))
        self._timed: Handle[Batch] | None = None

    def _kernels(self) -> list[Command]:
        commands: list[Command] = []
        for launch in self.launches:
            if launch.waits and commands:
                commands.append(Barrier.KERNELS)
            commands.append(_dispatch(launch))
        return commands

    def run(self, sources: Sequence[Bytes], targets: Sequence[Bytes]) -> None:
        runtime, staging = self.runtime, self._staging
        queue, stream = runtime.queue, runtime.stream
        with queue.lock:  # `using` would cost a microsecond.
            if not runtime.gate.is_open:
                raise closed_error()
            if self._streams:
                for upload, source in zip(self.uploads, sources, strict=True):
                    stream.write(upload.buffer, source)
            if stream.pending:
                stream.flush()
            if staging:
                if self._inputs:
                    queue.wait(staging.last_use)
                    for view, source in zip(self._inputs, sources, strict=True):
                        copy_bytes(view, source)
                staging.last_use = queue.submitted + 1
            number = queue.submit(self._batch.resource)
            if self._outputs:
                queue.wait(number)
                for view, target in zip(self._outputs, targets, strict=True):
                    copy_bytes(target, view)
            elif self._streams:
                for download, target in zip(self.downloads, targets, strict=True):
                    stream.read(download.buffer, target)

    def time(self) -> Timing:
        adapter = self.runtime.adapter
        if not adapter.timestamp_bits or not self.launches:
            return super().time()
        with self.runtime.using() as queue:
            if self._timed is None:
                self._timed = Handle(queue, queue.driver.encode(self._timed_commands()))
            self.runtime.stream.flush()
            queue.wait(queue.submit(self._timed.resource))
            ticks = self._timed.resource.timestamps()
        tick = adapter.limits.timestampPeriod * 1e-9
        spans = [(end - start) % (1 << adapter.timestamp_bits) * tick for start, end in pairwise(ticks)]
        return Timing(spans[0], tuple(spans[-len(self.launches) :]))

    def _timed_commands(self) -> list[Command]:
        """A timestamp stalls the device, so the whole run is timed first, and each launch in a second pass."""
        commands: list[Command] = [Barrier.DEVICE, Timestamp(), *self._kernels(), Timestamp()]
        if len(self.launches) > 1:
            for launch in self.launches:
                commands += (Barrier.KERNELS, _dispatch(launch), Timestamp())
        return commands
