"""The runtime of both backends, over a `Driver`.

Every submission begins with a barrier, since the order of submissions alone orders no access to memory.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import accumulate, cycle, pairwise

from tileweld.plugin import Bytes, DeviceError, Launch, Recording, Runtime, Signature, Timing, Transfer
from tileweld_vulkan import pacing
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.api import OutOfMemory
from tileweld_vulkan.commands import Batch, Command, CopyCommand, Driver, MemoryBarrier, Timestamp
from tileweld_vulkan.pacing import PacedKernel
from tileweld_vulkan.queue import Handle, Queue
from tileweld_vulkan.spirv import steps_of, with_group_offset, without_names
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
            copies = [CopyCommand(each.buffer.resource, 0, staging.memory, at, each.size) for each, at in parts]
            batch = Handle(queue, queue.driver.encode([MemoryBarrier.DEVICE, *copies, MemoryBarrier.HOST]))
            number = queue.submit(batch.resource)

        def finish() -> Sequence[Bytes]:
            with self.using() as queue:
                queue.wait(number)
                targets = [staging.bytes[at : at + each.size].copy() for each, at in parts]
                self._idle.append(staging)
            return targets

        return finish

    def build(self, code: bytes, signature: Signature, binary: bytes | None) -> PacedKernel:
        if not binary or not self.adapter.is_own_cache(binary):
            binary = b""
        module = without_names(code)
        pace = steps_of(code) * signature.workgroup * self.adapter.step_seconds
        may_be_long = pace * signature.grid[0] * signature.grid[1] > pacing.BUDGET_SECONDS
        divisible = may_be_long and signature.buffers < self.adapter.max_bindings
        if divisible:
            module = with_group_offset(module, binding=signature.buffers)
            signature = replace(signature, buffers=signature.buffers + 1)
        with self.gate.building():
            pipeline = self.queue.driver.compile(module, signature, binary)
            return PacedKernel(self.queue, pipeline, pace, self.adapter.compute_units * divisible)

    def binary(self, kernel: PacedKernel) -> bytes | None:
        return kernel.resource.binary or None

    def spills(self, kernel: PacedKernel) -> int:
        return kernel.resource.statistics.spills

    def launch(self, launch: Launch) -> None:
        self.record([launch], (), ()).run((), ())

    def record(
        self, launches: Sequence[Launch], uploads: Sequence[Transfer], downloads: Sequence[Transfer]
    ) -> Recording:
        with self.using() as queue:
            queue.collect()
            return _QueuedRecording(self, launches, uploads, downloads)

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


def _in_order(*phases: Sequence[Command]) -> list[Command]:
    return [command for phase in phases if phase for command in (MemoryBarrier.DEVICE, *phase)]


class _QueuedRecording(Recording):
    """One batch that holds the uploads, the launches and the downloads. In a long run it holds only the last."""

    runtime: QueuedRuntime

    def __init__(
        self,
        runtime: QueuedRuntime,
        launches: Sequence[Launch],
        uploads: Sequence[Transfer],
        downloads: Sequence[Transfer],
    ) -> None:
        super().__init__(runtime, launches, uploads, downloads)
        # On unified memory the host uses the buffers themselves. It must wait for earlier runs before it writes
        # there, which a tiny upload isn't worth.
        self._in_place = sum(each.size for each in uploads) > _TINY_STAGING and all(
            each.buffer.resource.host_writes for each in uploads
        )
        reads_in_place = bool(downloads) and all(each.buffer.resource.host_reads for each in downloads)
        staged_in, staged_out = () if self._in_place else uploads, () if reads_in_place else downloads
        *offsets, size = _offsets((*staged_in, *staged_out))
        self._streams = size > MAX_STAGING
        self._staging = runtime.staging(size) if 0 < size <= MAX_STAGING else None
        self._inputs: list[Bytes] = []
        self._outputs: list[Bytes] = []
        self._copies_in: list[Command] = []
        self._copies_out: list[Command] = []
        if staging := self._staging:
            for number, (transfer, offset) in enumerate(zip((*staged_in, *staged_out), offsets, strict=True)):
                view = staging.bytes[offset : offset + transfer.size]
                if number < len(staged_in):
                    self._inputs.append(view)
                    self._copies_in.append(
                        CopyCommand(staging.memory, offset, transfer.buffer.resource, 0, transfer.size)
                    )
                else:
                    self._outputs.append(view)
                    self._copies_out.append(
                        CopyCommand(transfer.buffer.resource, 0, staging.memory, offset, transfer.size)
                    )
        self._ending: list[Command] = [MemoryBarrier.HOST] if self._copies_out else []
        if self._in_place:
            self._inputs = [each.buffer.resource.view()[: each.size] for each in uploads]
        if reads_in_place:
            self._outputs = [each.buffer.resource.view()[: each.size] for each in downloads]
            self._ending = [MemoryBarrier.UNIFIED]
        self._slice_offsets = pacing.Offsets(runtime.stream, partial(_allocate, runtime.queue, host=False))
        #: A long run's batches of kernels, once it is timed.
        self._parts: list[Handle[Batch]] = []
        self._timed: Handle[Batch] | None = None
        self._long = not pacing.is_short(launches)
        self._head = self._encode(_in_order(self._copies_in)) if self._long and self._copies_in else None
        self._batch = self._encode(_in_order(self._copies_out) + self._ending if self._long else self._whole())

    def _encode(self, commands: Sequence[Command]) -> Handle[Batch]:
        return Handle(self.runtime.queue, self.runtime.queue.driver.encode(commands))

    def _commands(self, part: Sequence[pacing.GridSlice]) -> list[Command]:
        return pacing.commands(part, self._slice_offsets)

    def _kernels(self) -> list[Command]:
        return self._commands(pacing.whole(self.launches))

    def _run_timed(self, launches: Sequence[Launch]) -> float:
        return pacing.run_timed(self.runtime.queue, launches, self._slice_offsets)

    def _whole(self) -> list[Command]:
        return _in_order(self._copies_in, self._kernels(), self._copies_out) + self._ending

    def _settle(self) -> bool:
        """Encodes a run that may be long by its kernels' times. False while those aren't known."""
        if self._long and not self._parts:
            if pacing.is_short(self.launches):
                self._batch, self._long = self._encode(self._whole()), False
            elif pacing.is_timed(self.launches):
                self._parts = [self._encode(_in_order(self._commands(part))) for part in pacing.parts(self.launches)]
        return not self._long or bool(self._parts)

    def _start_long(self) -> None:
        queue, settled = self.runtime.queue, self._settle()
        if not self._long:
            return
        if self._head and self._staging:
            self._staging.last_use = queue.submitted + 1
            queue.submit(self._head.resource)
        if not settled:
            self._run_timed(self.launches)
        for part in self._parts:
            queue.submit(part.resource)

    def run(self, sources: Sequence[Bytes], targets: Sequence[Bytes]) -> None:
        runtime, staging = self.runtime, self._staging
        queue, stream = runtime.queue, runtime.stream
        with queue.lock:  # `using` would cost a microsecond.
            if not runtime.gate.is_open:
                raise closed_error()
            if self._streams and not self._in_place:
                for upload, source in zip(self.uploads, sources, strict=True):
                    stream.write(upload.buffer, source)
            if stream.pending:
                stream.flush()
            if self._inputs:
                queue.wait(staging.last_use if staging and not self._in_place else queue.submitted)
                for view, source in zip(self._inputs, sources, strict=True):
                    copy_bytes(view, source)
            if self._long:
                self._start_long()
            if staging:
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
            self.runtime.stream.flush()
            while not self._settle():
                self._run_timed(self.launches)
            if self._long:
                return self._time_long()
            if self._timed is None:
                self._timed = self._encode(self._timed_commands())
            queue.wait(queue.submit(self._timed.resource))
            ticks = self._timed.resource.timestamps()
        tick = adapter.limits.timestampPeriod * 1e-9
        spans = [(end - start) % (1 << adapter.timestamp_bits) * tick for start, end in pairwise(ticks)]
        return Timing(spans[0], tuple(spans[-len(self.launches) :]))

    def _time_long(self) -> Timing:
        """By the host's clock: first the run, then each launch."""
        total = self._run_timed(self.launches)
        return Timing(total, tuple(self._run_timed([launch]) for launch in self.launches))

    def _timed_commands(self) -> list[Command]:
        """A timestamp stalls the device, so the whole run is timed first, and each launch in a second pass."""
        commands: list[Command] = [MemoryBarrier.DEVICE, Timestamp(), *self._kernels(), Timestamp()]
        if len(self.launches) > 1:
            for each in pacing.whole(self.launches):
                commands += (MemoryBarrier.KERNELS, *self._commands([each]), Timestamp())
        return commands
