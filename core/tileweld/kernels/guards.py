"""Watches the values that a kernel rounds to float16, and writes what it saw into the run's report.

A guard's first word gains bit n if a finite value overflowed, and lay below 2^(19 + 4n). Any further words get the
largest finite size that each of a sample of invocations saw, as a float32, but at most float16's least normal number.
"""

import functools

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import SAMPLES, Guard, Step

#: The bits of 65,520, the least size that rounds to infinity, and of float16's least normal number.
_OVERFLOW, _LEAST = 0x477FF000, 0x38800000
#: A size's key is its bits plus this, as an i32. That takes infinity and NaN round to below zero's key, so an addition
#: and a maximum, which are one instruction on some GPUs, find the largest finite size.
_BIAS = 1 << 23


class Guards:
    def __init__(self, k: Writer, guards: tuple[Guard, ...]) -> None:
        self.k, self.guards = k, {guard.step: guard for guard in guards}
        self.peaks = {guard.step: k.variable(k.constant(_BIAS, "i32"), "peak") for guard in guards}
        if guards:
            # Equal layers share their code, so a launch is told where its part of the report starts.
            self.offset, self.report = k.buffer("offset", "read"), k.buffer("report", "update")
            k.at_end.append(self._write_report)

    def watch(self, step: Step, value: Expr) -> None:
        k, peak = self.k, self.peaks[step.number]
        keys = (k.abs(value) if self.guards[step.number].signed else value).bitcast("i32") + _BIAS
        while keys.lanes > 8:  # A CPU's vectors are wide, and it is slow to take them apart.
            lanes, half = keys.split(), keys.lanes // 2
            keys = k.maximum(vector(lanes[:half]), vector(lanes[half:]))
        peak.set(functools.reduce(k.maximum, keys.split(), peak.get()))

    def _write_report(self) -> None:
        k, first = self.k, 0

        def word(at: Index) -> Index:
            return k.index(k.read(self.offset, ir.I32, Index()), 0, 2**30) + at

        for guard in self.guards.values():
            peak = (self.peaks[guard.step].get() - _BIAS).bitcast("u32")
            with k.when(peak >= _OVERFLOW):
                bit = 1 << ((peak >> 23) - (_OVERFLOW >> 23) >> 2)
                k.emit(ir.Atomic("or", self.report, k.value(word(Index(first))).operand, bit.operand))
            if guard.samples:
                # The first invocations of workgroups all over the grid. Later ones may have nothing to store.
                stride = -(-k.groups // SAMPLES)
                each = min(k.workgroup, SAMPLES // -(-k.groups // stride))
                with k.when(k.inside(k.group_id % stride, 1) & k.inside(k.local_id, each)):
                    sample = k.group_id // stride * each + k.assume(k.local_id, each)
                    k.write(self.report, word(sample + first + 1), k.minimum(peak, _LEAST))
            first += guard.words
