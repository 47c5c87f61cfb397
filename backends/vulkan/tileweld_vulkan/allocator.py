"""Buffers. Small ones share blocks, since a driver's allocations are slow and may be limited to 4,096."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from tileweld.plugin import Bytes
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.api import OutOfMemory, failure
from tileweld_vulkan.commands import MemoryBlock

_BLOCK = 16 << 20
#: A buffer that is too large for this many to share a block gets its own, which goes back to the driver with it.
_SHARERS = 4
#: No device asks for more than this of a storage buffer's offset.
_ALIGNMENT = 256


class _Space:
    """What is free in a shared block."""

    def __init__(self, size: int) -> None:
        self.size = size
        #: The free ranges as (start, end), in order, no two of them adjacent.
        self.free = [(0, size)]

    def take(self, size: int) -> int | None:
        for number, (start, end) in enumerate(self.free):
            if start + size <= end:
                self.free[number : number + 1] = [(start + size, end)] if start + size < end else []
                return start
        return None

    def give_back(self, start: int, end: int) -> None:
        first = last = bisect_left(self.free, (start, end))
        if first and self.free[first - 1][1] == start:
            first -= 1
            start = self.free[first][0]
        if last < len(self.free) and self.free[last][0] == end:
            end = self.free[last][1]
            last += 1
        self.free[first:last] = [(start, end)]

    @property
    def is_empty(self) -> bool:
        return self.free == [(0, self.size)]


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Range:
    """A buffer, as the runtime sees it. One in host memory has its block to itself."""

    def __init__(self, allocator: Allocator, block: Any, offset: int, size: int) -> None:
        self._allocator = allocator
        self.block, self.offset, self.size = block, offset, size
        self.host_writes, self.host_reads = block.host_writes, block.host_reads

    def view(self) -> Bytes:
        return self.block.view()[self.offset : self.offset + self.size]

    def destroy(self) -> None:
        self._allocator.release(self.block, self.offset, self.size)


class Allocator:
    """`make_block(size, host)` is one allocation by the driver."""

    def __init__(self, adapter: Adapter, make_block: Callable[[int, bool], MemoryBlock]) -> None:
        self._make_block = make_block
        self._shared: dict[MemoryBlock, _Space] = {}
        self.blocks, self._limit = 0, adapter.limits.maxMemoryAllocationCount
        #: Once half the allocations are gone, blocks are so large that a quarter of them would fill the device.
        self._late_block = max(_BLOCK, _padded(_SHARERS * 4 * adapter.heaps.size // self._limit))

    def allocate(self, size: int, host: bool) -> Range:
        block_size = _BLOCK if self.blocks < self._limit // 2 else self._late_block
        if not host and size <= block_size // _SHARERS:
            for block, space in self._shared.items():
                if (offset := space.take(_padded(size))) is not None:
                    return Range(self, block, offset, size)
            try:
                self._shared[self._new_block(block_size, host)] = _Space(block_size)
            except OutOfMemory:
                pass  # The buffer alone may still fit.
            else:
                return self.allocate(size, host)
        return Range(self, self._new_block(size, host), 0, size)

    def _new_block(self, size: int, host: bool) -> MemoryBlock:
        if self.blocks >= self._limit:  # A driver need not check.
            raise failure("VK_ERROR_TOO_MANY_OBJECTS", f"making more than {self._limit:,} allocations")
        block = self._make_block(size, host)
        self.blocks += 1
        return block

    def release(self, block: MemoryBlock, offset: int, size: int) -> None:
        if space := self._shared.get(block):
            space.give_back(offset, offset + _padded(size))
            # One empty block is kept, so that a loop that makes and drops a buffer doesn't call the driver.
            if not space.is_empty or sum(other.is_empty for other in self._shared.values()) == 1:
                return
            del self._shared[block]
        self.blocks -= 1
        block.destroy()

    def close(self) -> None:
        while self._shared:
            self._shared.popitem()[0].destroy()
