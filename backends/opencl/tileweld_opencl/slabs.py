"""NVIDIA's driver takes a microsecond of every launch for each allocation that it binds, so buffers share some."""

import bisect
import weakref
from collections import deque

import pyopencl as cl

_SLAB = 64 << 20
LARGEST = _SLAB // 8


class OpenCLBuffer:
    """pyopencl's own can't be watched by a weak reference."""

    def __init__(self, memory: cl.Buffer) -> None:
        self.memory = memory


class Slabs:
    """A dropped buffer's place may be taken at once: the queue keeps its new uses behind its old ones."""

    def __init__(self, context: cl.Context, alignment: int) -> None:
        self._context, self._alignment = context, alignment
        #: The spans that are free, in order.
        self._gaps: dict[cl.Buffer, list[tuple[int, int]]] = {}
        #: Buffers are dropped on any thread, at any time.
        self._dropped: deque[tuple[cl.Buffer, int, int]] = deque()

    def allocate(self, size: int) -> OpenCLBuffer:
        self.sweep()
        room = -(-size // self._alignment) * self._alignment
        places = ((slab, at) for slab, gaps in self._gaps.items() for at, x in enumerate(gaps) if x[1] - x[0] >= room)
        slab, at = next(places, None) or (cl.Buffer(self._context, cl.mem_flags.READ_WRITE, _SLAB), 0)
        start, end = (gaps := self._gaps.setdefault(slab, [(0, _SLAB)]))[at]
        buffer = OpenCLBuffer(slab.get_sub_region(start, size))
        gaps[at : at + 1] = [(start + room, end)] if start + room < end else []
        weakref.finalize(buffer, self._dropped.append, (slab, start, start + room))
        return buffer

    def sweep(self) -> None:
        """Gives empty slabs back to the driver, but for the last."""
        while self._dropped:
            slab, start, end = self._dropped.popleft()
            first = last = bisect.bisect(gaps := self._gaps[slab], (start, end))
            if first and gaps[first - 1][1] == start:
                start = gaps[first := first - 1][0]
            if last < len(gaps) and gaps[last][0] == end:
                end, last = gaps[last][1], last + 1
            gaps[first:last] = [(start, end)]
            if end - start == _SLAB and len(self._gaps) > 1:
                del self._gaps[slab]
