"""Which of a device's memory types a buffer goes in."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

LOCAL, _VISIBLE, _COHERENT, CACHED = 1, 2, 4, 8
MAPPABLE = _VISIBLE | _COHERENT
#: Any other property marks a type for a special use: lazy, protected, or uncached on the device.
_ORDINARY = LOCAL | MAPPABLE | CACHED


class MemoryType(NamedTuple):
    number: int
    flags: int
    heap: int
    heap_size: int

    def has(self, flags: int) -> bool:
        return self.flags & flags == flags


class Heaps:
    """Drivers list the plainest of equal types first."""

    def __init__(self, types: Sequence[MemoryType], unified: bool) -> None:
        types = [each for each in types if not each.flags & ~_ORDINARY and each.heap_size]
        local = [each for each in types if each.has(LOCAL)]
        #: Whether the device works in the host's memory. Then every heap serves, since an APU's own may be tiny.
        self.unified = unified or not local
        # The CPU reads uncached memory several times more slowly.
        self._host = sorted((each for each in types if each.has(MAPPABLE)), key=lambda each: not each.has(CACHED))
        if self.unified:
            self._device = sorted(types, key=lambda each: (not each.has(LOCAL), not each.has(MAPPABLE)))
            self.size = sum({each.heap: each.heap_size for each in types}.values())
        else:
            self._device = local + [each for each in types if each not in local]
            self.size = max(each.heap_size for each in local)

    def choices(self, size: int, host: bool, allowed: int, used: Counter[int]) -> list[MemoryType]:
        """The types to try in turn. `allowed` has a bit for each type, and `used` the bytes taken from each heap."""
        types = [each for each in (self._host if host else self._device) if allowed >> each.number & 1]
        if host or not self.unified:
            return [each for each in types[:1] if size <= each.heap_size]
        # A driver may grant more than a heap holds, and then fail in a run.
        fitting = [each for each in types if used[each.heap] + size <= each.heap_size]
        return [each for n, each in enumerate(fitting) if all(each.heap != other.heap for other in fitting[:n])]
