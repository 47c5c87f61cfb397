"""Reads a run's report of the tensors that left float16's range. `kernels/guards.py` writes it."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from tileweld.executable import Watch
from tileweld.graph.tensor import Array
from tileweld.runtime.loading import Loaded

#: The size of each tensor that didn't fit, in launch order.
Faults = Mapping[Watch, float]

_LEAST_NORMAL = int(np.float32(2.0**-14).view(np.uint32))


class Widener(Protocol):
    """The compiler's part in mending such a run."""

    #: How often it has learnt of new faults.
    revision: int

    def learn(self, faults: Faults) -> bool:
        """False if it knew of them all, as when another thread met them first."""

    def compile_again(self, old: Loaded) -> Loaded: ...


class Reader:
    def __init__(self, watches: Sequence[Watch]) -> None:
        self.watches = watches
        self._starts = np.array([watch.start for watch in watches], np.intp)
        #: The latest report with no fault. The next is nearly always the same, and NumPy would take 10 µs to tell.
        self._sound = b""

    def faults(self, report: Array) -> Faults:
        if (data := report.tobytes()) == self._sound:
            return {}
        words, found = report.view(np.uint32), {}
        overflows, peaks = words[self._starts], np.maximum.reduceat(words, self._starts)
        for at in np.flatnonzero(overflows | ((peaks > 0) & (peaks < _LEAST_NORMAL))).tolist():
            bits = int(overflows[at]).bit_length()
            found[self.watches[at]] = 2.0 ** (13 + 4 * bits) if bits else float(peaks[at].view(np.float32))
        if not found:
            self._sound = data
        return found


def describe(faults: Faults) -> str:
    (watch, size), others = next(iter(faults.items())), len(faults) - 1
    what = "overflowed float16" if size > 1 else f"was too small for float16 (at most about {size:.0e})"
    return f"With precision='float16', {watch.label} {what}" + f", and {others} more didn't fit" * bool(others)
