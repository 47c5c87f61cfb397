"""Watches the values that a kernel rounds to float16, and writes what it saw into the run's report.

A guard's first word gains bit n if a finite value overflowed, and lay below 2^(19 + 4n). Any further words get the
largest finite size that each of a sample of invocations saw, as a float32.
"""

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import SAMPLES, Guard, Step

#: A float's key is its bits without the sign, plus this. Keys order finite sizes, and those of infinity and NaN wrap
#: round to below that of zero: so one maximum for each element finds the largest finite size.
_ZERO = 1 << 24
#: The key of 65,520, the least size that rounds to infinity, and the exponent in it.
_OVERFLOW = (0x477FF000 << 1) + _ZERO
_EXPONENT = _OVERFLOW >> 24


class Guards:
    def __init__(self, k: Writer, guards: tuple[Guard, ...]) -> None:
        self.k, self.guards = k, guards
        self.peaks = {guard.step: k.variable(k.constant(_ZERO, "u32"), "peak") for guard in guards}
        if guards:
            # Equal layers share their code, so a launch is told where its part of the report starts.
            self.offset, self.report = k.buffer("offset", "read"), k.buffer("report", "update")
            k.at_end.append(self._write_report)

    def watch(self, step: Step, value: Expr) -> Expr:
        if (peak := self.peaks.get(step.number)) is not None:
            k, keys = self.k, value.bitcast("u32") * 2 + _ZERO
            while keys.lanes > 4:
                lanes, half = keys.split(), keys.lanes // 2
                keys = k.maximum(vector(lanes[:half]), vector(lanes[half:]))
            largest = peak.get()
            for key in keys.split():
                largest = k.maximum(largest, key)
            peak.set(largest)
        return value

    def _write_report(self) -> None:
        k, first = self.k, 0

        def word(at: Index) -> Index:
            return k.index(k.read(self.offset, ir.I32, Index()), 0, 2**30) + at

        for guard in self.guards:
            peak = self.peaks[guard.step].get()
            with k.when(peak >= _OVERFLOW):
                bit = 1 << ((peak >> 24) - _EXPONENT >> 2)
                k.emit(ir.Atomic("or", self.report, k.value(word(Index(first))).operand, bit.operand))
            if guard.samples:
                # The first invocations of workgroups all over the grid. Later ones may have nothing to store.
                stride = -(-k.groups // SAMPLES)
                each = min(k.workgroup, SAMPLES // -(-k.groups // stride))
                with k.when(k.inside(k.group_id % stride, 1) & k.inside(k.local_id, each)):
                    sample = k.group_id // stride * each + k.assume(k.local_id, each)
                    k.write(self.report, word(sample + first + 1), peak - _ZERO >> 1)
            first += guard.words
