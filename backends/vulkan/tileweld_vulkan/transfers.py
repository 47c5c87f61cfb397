"""Moves bytes between the host and device memory, through staging memory unless the host can reach the buffer."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from tileweld.plugin import Bytes
from tileweld_vulkan.commands import Command, CopyCommand, MemoryBarrier, MemoryBlock
from tileweld_vulkan.queue import Handle, Queue

Buffer = Handle[MemoryBlock]

#: Bytes that one submission of a stream carries.
CHUNK = 4 << 20
#: The least that is worth a thread of its own, when the host copies. Starting one can take 0.25 ms.
SHARE = 6 << 20
_MAX_THREADS = min(4, os.cpu_count() or 1)


def copy_bytes(target: Bytes, source: Bytes) -> None:
    """One core copies more slowly than the bus does, so a large copy is shared among a few."""
    threads = min(_MAX_THREADS, len(source) // SHARE)
    if threads < 2:
        target[:] = source
        return
    size = aligned(-(-len(source) // threads))

    def copy(start: int) -> None:
        target[start : start + size] = source[start : start + size]

    # Leaving the block waits for the threads, so that none is still writing after an interrupt.
    with ThreadPoolExecutor(threads - 1, "tileweld") as pool:
        try:
            others = pool.map(copy, range(size, len(source), size))
        except RuntimeError:  # No thread can be started, as when the interpreter is exiting.
            others = map(copy, range(size, len(source), size))
        copy(0)
        list(others)


def aligned(size: int) -> int:
    """Keeps each transfer on cache lines of its own."""
    return -(-size // 256) * 256


class Staging:
    """Mapped host memory. The host may touch it once submission `last_use` is finished."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.memory = buffer.resource
        self.bytes = buffer.resource.view()
        self.last_use = 0


class Stream:
    """Transfers of any size through two chunks: the host works on one while the device copies the other.

    Writes gather in a chunk until it is full or `flush` is called, so that many small ones share a submission.
    """

    def __init__(self, queue: Queue, allocate: Callable[[int], Staging]) -> None:
        self._queue = queue
        self._allocate = allocate
        self._chunks: dict[int, Staging] = {}
        self._turn = 0
        self._used = 0
        #: Copies that aren't submitted yet, each with the buffer that it keeps alive.
        self.pending: list[tuple[CopyCommand, Buffer]] = []

    def _chunk(self) -> Staging:
        if self._turn not in self._chunks:
            self._chunks[self._turn] = self._allocate(CHUNK)
        return self._chunks[self._turn]

    def _submit(self, commands: list[Command]) -> None:
        queue, chunk = self._queue, self._chunk()
        batch = Handle(queue, queue.driver.encode(commands))
        chunk.last_use = queue.submitted + 1
        queue.submit(batch.resource)

    def write(self, buffer: Buffer, data: Bytes) -> None:
        # A write must not wait, and must not overtake anything.
        if buffer.resource.host_writes and not self.pending and self._queue.is_idle():
            copy_bytes(buffer.resource.view()[: len(data)], data)
            return
        for start in range(0, len(data), CHUNK):
            part = data[start : start + CHUNK]
            if self._used + len(part) > CHUNK:
                self.flush()
            chunk, offset = self._chunk(), self._used
            self._queue.wait(chunk.last_use)
            chunk.bytes[offset : offset + len(part)] = part
            self._used += aligned(len(part))
            self.pending.append((CopyCommand(chunk.memory, offset, buffer.resource, start, len(part)), buffer))

    def flush(self) -> None:
        if self.pending:
            commands: list[Command] = [MemoryBarrier.DEVICE]
            written: set[Buffer] = set()
            for copy, buffer in self.pending:
                if buffer in written:
                    commands.append(MemoryBarrier.DEVICE)
                    written.clear()
                written.add(buffer)
                commands.append(copy)
            self._submit(commands)
            self.pending = []
            self._turn ^= 1
        self._used = 0

    def read(self, buffer: Buffer, out: Bytes) -> None:
        self.flush()
        if buffer.resource.host_reads:
            queue = self._queue
            batch = Handle(queue, queue.driver.encode([MemoryBarrier.UNIFIED]))
            queue.wait(queue.submit(batch.resource))
            copy_bytes(out, buffer.resource.view()[: len(out)])
            return
        previous = None
        for start in range(0, len(out), CHUNK):
            if previous:
                self._turn ^= 1
            chunk, part = self._chunk(), out[start : start + CHUNK]
            self._submit(
                [
                    MemoryBarrier.DEVICE,
                    CopyCommand(buffer.resource, start, chunk.memory, 0, len(part)),
                    MemoryBarrier.HOST,
                ]
            )
            if previous:
                self._receive(*previous)
            previous = chunk, part
        if previous:
            self._receive(*previous)

    def _receive(self, chunk: Staging, part: Bytes) -> None:
        self._queue.wait(chunk.last_use)
        part[:] = chunk.bytes[: len(part)]
