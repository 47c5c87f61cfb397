"""Which of a model's float64 operators need those 64 bits, and so run on the host.

A float32 that is widened has lost nothing, and moving it keeps it so. A sum, difference, product, quotient or root of
such values, rounded to float64 and then to float32, is the float32 operation's own result: 53 bits exceed 2 * 24 + 2.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import Literal, NamedTuple, TypeVar

import numpy as np

Key = TypeVar("Key", bound=Hashable)
#: "narrowing" casts to float32, "lossless" moves or casts otherwise, and "basic" is one of the five operations above.
Kind = Literal["narrowing", "lossless", "basic", "other"]


class Float64Use(NamedTuple):
    """An operator with a float64 operand or result."""

    kind: Kind
    #: Its operands, but for those whose type or constant value shows that a float32 holds them.
    reads: Collection[Hashable]
    makes: Collection[Hashable]


def fits_float32(value: object) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(np.asarray(value, np.float64).astype(np.float32), np.asarray(value), equal_nan=True)


def needing_float64(uses: Mapping[Key, Float64Use], outputs: Collection[Hashable]) -> set[Key]:
    """Takes the operators in order."""
    read_whole = {*outputs, *(x for use in uses.values() if use.kind != "narrowing" for x in use.reads)}
    needing, in_float32 = set(), set[Hashable]()
    for key, (kind, reads, makes) in uses.items():
        keeps_all = kind in ("narrowing", "lossless") or (kind == "basic" and read_whole.isdisjoint(makes))
        if keeps_all and in_float32.issuperset(reads):
            in_float32.update(makes)
        else:
            needing.add(key)
    return needing
