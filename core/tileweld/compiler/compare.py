"""Compares what a device computed with what it should have: for `run --check`, and for the tuner."""

import numpy as np

from tileweld.dtypes import is_float, limits
from tileweld.graph.tensor import Array


def relative_error(got: Array, want: Array) -> float:
    """Equal infinities and NaNs count as right, and unequal ones as infinitely wrong."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    distance, size = np.linalg.norm(got[finite] - want[finite]), np.linalg.norm(want[finite])
    return float(distance / size if size else distance)


def typical_size(values: Array) -> float:
    """The mean size, unless a few huge elements, such as an attention mask's, would make any error look small."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return min(float(sizes.mean(dtype=np.float64)), 10 * float(np.median(sizes))) if sizes.size else 0.0


def difference(got: Array, want: Array, share: float, flips: float = 0.0) -> str:
    """Describes how `got` is wrong; empty if it isn't.

    A float may be off by a `share` of its own size plus its tensor's typical size. `flips` is the share of the elements
    that may be anything.
    """
    wide, want = got.astype(np.float64), want.astype(np.float64)
    with np.errstate(all="ignore"):
        if is_float(got.dtype):
            slack = share * typical_size(want) + float(limits(got.dtype).smallest_normal)
            wrong = ~np.isclose(wide, want, rtol=share, atol=slack, equal_nan=True)
        else:
            wrong = wide != want
        distance = np.nan_to_num(np.abs(wide - want), nan=np.inf)
    count = int(np.count_nonzero(wrong))
    if count <= flips * got.size:
        return ""
    worst = tuple(int(i) for i in np.unravel_index(np.argmax(np.where(wrong, distance, -1)), got.shape))
    return (
        f"{count:,} of {got.size:,} elements are wrong. "
        f"The worst, at {list(worst)}, is {got[worst]:.8g}, and the reference gives {want[worst]:.8g}"
    )
