"""Reads a run's report of the tensors that left float16's range. `kernels/range_checks.py` writes it."""

from collections.abc import Mapping, Sequence

import numpy as np

from tileweld.executable import Watch
from tileweld.graph.tensor import Array

#: The size of each tensor that didn't fit, in launch order.
Faults = Mapping[Watch, float]


def faults_in(report: Array, watches: Sequence[Watch]) -> Faults:
    data = report.tobytes()
    if data.count(0) == len(data):  # NumPy would take longer to tell.
        return {}
    found = {}
    for watch, word in zip(watches, report.view(np.uint32).tolist(), strict=False):
        if bits := word.bit_length():
            found[watch] = 2.0**-bits if watch.underflow else 2.0 ** (13 + 4 * bits)
    return found


def describe(faults: Faults) -> str:
    (watch, size), others = next(iter(faults.items())), len(faults) - 1
    what = "overflowed float16" if size > 1 else f"was too small for float16 (a part at most {size:.0e})"
    return f"With precision='float16', {watch.label} {what}" + f", and {others} more didn't fit" * bool(others)
