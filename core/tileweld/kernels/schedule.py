"""The arithmetic that schedules are chosen with."""

from __future__ import annotations

from collections.abc import Iterator

from tileweld.graph.sizes import common_factor, typical
from tileweld.schedule import Schedule as Schedule

#: The widest load or store of one invocation. Workgroup memory is counted in these too.
CHUNK_BYTES = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power(n: int) -> int:
    """The least power of two that is at least n, or its typical value."""
    return 1 << max(0, typical(n) - 1).bit_length()


def floor_power(n: int) -> int:
    return 1 << max(1, typical(n)).bit_length() - 1


def dividing_power(n: int, most: int) -> int:
    """The greatest power of two that divides n and is at most `most`."""
    n = common_factor(n)
    return min(n & -n, floor_power(most))


def powers(least: int, most: int) -> Iterator[int]:
    while least <= most:
        yield least
        least *= 2
