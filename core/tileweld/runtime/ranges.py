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

    def learn(self, faults: Faults) -> None: ...

    def compile_again(self, old: Loaded) -> Loaded: ...


class Reader:
    def __init__(self, watches: Sequence[Watch]) -> None:
        self.watches = watches
        self._starts = np.array([watch.start for watch in watches], np.intp)

    def faults(self, report: Array) -> Faults:
        # A report with no fault is the rule, and each call of NumPy's adds a microsecond to every run.
        peaks = np.maximum.reduceat(report, self._starts).tolist()
        if not any(report[self._starts].tolist()) and not any(0 < peak < _LEAST_NORMAL for peak in filter(None, peaks)):
            return {}
        found = {}
        for watch, peak in zip(self.watches, peaks, strict=True):
            if overflows := int(report[watch.start]):
                found[watch] = 2.0 ** (13 + 4 * overflows.bit_length())
            elif 0 < peak < _LEAST_NORMAL:
                found[watch] = float(np.uint32(peak).view(np.float32))
        return found


def describe(faults: Faults) -> str:
    (watch, size), others = next(iter(faults.items())), len(faults) - 1
    what = "overflowed float16" if size > 1 else f"was too small for float16 (at most about {size:.0e})"
    return f"With precision='float16', {watch.label} {what}" + f", and {others} more didn't fit" * bool(others)
