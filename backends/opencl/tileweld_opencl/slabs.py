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
        #: The spans that are taken, in order.
        self._taken: dict[cl.Buffer, list[tuple[int, int]]] = {}
        #: Buffers are dropped on any thread, at any time.
        self._dropped: deque[tuple[cl.Buffer, tuple[int, int]]] = deque()

    def allocate(self, size: int) -> OpenCLBuffer:
        self.sweep()
        room = -(-size // self._alignment) * self._alignment
        gaps = (
            (slab, end)
            for slab, spans in self._taken.items()
            for (_, end), (start, _) in zip([(0, 0), *spans], [*spans, (_SLAB, 0)], strict=True)
            if start - end >= room
        )
        slab, start = next(gaps, None) or (cl.Buffer(self._context, cl.mem_flags.READ_WRITE, _SLAB), 0)
        buffer, span = OpenCLBuffer(slab.get_sub_region(start, size)), (start, start + room)
        bisect.insort(self._taken.setdefault(slab, []), span)
        weakref.finalize(buffer, self._dropped.append, (slab, span))
        return buffer

    def sweep(self) -> None:
        """Gives empty slabs back to the driver, but for the last."""
        while self._dropped:
            slab, span = self._dropped.popleft()
            self._taken[slab].remove(span)
            if not self._taken[slab] and len(self._taken) > 1:
                del self._taken[slab]
