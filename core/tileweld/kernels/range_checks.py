"""Range checks on the values that kernels round to float16. Each has a word of the report, which only a fault sets.

An overflow's word gains bit n if a finite value overflowed, and lay below 2^(19 + 4n). An underflow's gains bit n if a
row or a column that wasn't all zeros was too small, and lay below 2^-(n + 1).
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import FLOAT16
from tileweld.fusion.body import Body, BodyStep, Overflow, Parameter, Underflow
from tileweld.fusion.reach import VIEWS
from tileweld.graph.primitives import Packed
from tileweld.graph.sizes import MAX_LENGTH, at_most, bounds, is_fixed, typical
from tileweld.kernels.schedule import dividing_power

#: The bits of 65,520, the least size that rounds to infinity, and of 2⁻²⁵, the greatest that rounds to 0.
_OVERFLOW, _UNDERFLOW = 0x477FF000, 0x33000000
_SIGN = 1 << 31
#: A size's key is its bits plus this, as an i32. That takes infinity and NaN round to below zero's key, so an addition
#: and a maximum, which are one instruction on some GPUs, find the largest finite size.
_BIAS = 1 << 23
#: The elements of a line that are loaded at once. Even after a relu, so many are hardly ever all zeros, so the first
#: run usually settles the check.
_RUN = 16
#: Packed weights take many instructions to decode, and few of them are zeros. So their first run is shorter.
_PACKED_GLANCE = 4


def _is_packed(step: BodyStep) -> bool:
    return isinstance(step.op, Packed) or (isinstance(step.op, VIEWS) and _is_packed(step.inputs[0]))


def with_underflow_marked(k: Writer, value: Expr) -> Expr:
    """Turns what would round to 0 into -0, and each true zero into +0, so that a later kernel can tell them apart."""
    bits = value.bitcast("u32")
    size = bits & _SIGN - 1
    return k.select(size <= _UNDERFLOW, (0 - size) & _SIGN, bits).bitcast("f32")


class RangeChecker:
    def __init__(self, k: Writer, body: Body, values: Callable[[BodyStep, Index, int], Expr]) -> None:
        """`values` gives a vector of a step at a position."""
        self.k, self.body, self.values = k, body, values
        self.overflows = {check.step: check for check in body.range_checks if isinstance(check, Overflow)}
        self.peaks = {step: k.variable(k.constant(_BIAS, "i32"), "peak") for step in self.overflows}
        #: Not every schedule rounds the operands that it may.
        self._rounded: set[BodyStep] = set()
        if body.range_checks:
            # Equal layers share their code, so a launch is told where its part of the report starts.
            self.offset, self.report = k.buffer("offset", "read"), k.buffer("report", "update")
            k.at_end.append(self._write_report)

    def rounds(self, step: BodyStep) -> None:
        self._rounded.add(step)

    def watch(self, step: BodyStep, value: Expr) -> None:
        k, peak = self.k, self.peaks[step.number]
        keys = (k.abs(value) if self.overflows[step.number].signed else value).bitcast("i32") + _BIAS
        while keys.lanes > 8:  # A CPU's vectors are wide, and it is slow to take them apart.
            lanes, half = keys.split(), keys.lanes // 2
            keys = k.maximum(vector(lanes[:half]), vector(lanes[half:]))
        peak.set(functools.reduce(k.maximum, keys.split(), peak.get()))

    def _write_report(self) -> None:
        k = self.k
        for word, check in enumerate(self.body.range_checks):
            step = self.body.steps[check.step]
            if isinstance(check, Overflow):
                peak = (self.peaks[check.step].get() - _BIAS).bitcast("u32")
                with k.when(peak >= _OVERFLOW):
                    self._set(word, (peak >> 23) - (_OVERFLOW >> 23) >> 2)
            elif step in self._rounded or self._is_stored(step):
                for length, stride in check.lines:
                    self._check_lines(word, check, length, stride)

    def _is_stored(self, step: BodyStep) -> bool:
        return isinstance(step.op, Parameter) and self.body.read_types[step.op.index] == FLOAT16

    def _set(self, word: int, bit: Expr) -> None:
        k = self.k
        at = k.read(self.offset, ir.I32, Index()) + word
        k.emit(ir.Atomic("or", self.report, at.operand, (1 << bit).operand))

    def _check_lines(self, word: int, check: Underflow, length: int, stride: int) -> None:
        """Deals the lines out to the invocations. Each reads on past a line's first run only if all of that is tiny."""
        k, step = self.k, self.body.steps[check.step]
        count, least = step.size // length, 127 + int(math.log2(check.least)) << 23
        with self._dealt(count) as number, k.when(k.inside(number, count)):
            line = k.assume(number, count)
            first = line // stride * (length * stride) + line % stride
            glance = _PACKED_GLANCE if _is_packed(step) else _RUN
            peak = k.variable(self._peak_of_run(step, first, Index(), glance, length, stride), "line_peak")
            with k.when(peak.get() < least):
                if not at_most(length, glance):
                    done = glance // _RUN
                    with k.loop(-(-length // _RUN) - done) as run, k.when(peak.get() < least):
                        later = self._peak_of_run(step, first, run + done, _RUN, length, stride)
                        peak.set(k.maximum(peak.get(), later))
                size = peak.get()
                with k.when((size > 0) & (size < least)):
                    self._set(word, k.minimum(125 - (size >> 23), 31))

    @contextmanager
    def _dealt(self, count: int) -> Iterator[Index]:
        """A loop in which all invocations together take each number below `count`, and perhaps a few more."""
        k, invocations = self.k, self.k.groups * self.k.workgroup
        if is_fixed(invocations):
            with k.loop(-(-count // invocations)) as iteration:
                yield iteration * invocations + k.group_id * k.workgroup + k.local_id
            return
        own, stride = k.value(k.group_id * k.workgroup + k.local_id), k.size(invocations)
        most = min(bounds(count)[1] // max(1, bounds(invocations)[0]) + 1, MAX_LENGTH)
        usual = typical(count) // max(1, typical(invocations)) + 1
        with k.loop_until(apply("div", k.size(count) + stride - 1, stride), most, usual) as turn:
            yield k.index(turn * stride + own, 0, MAX_LENGTH + count)

    def _peak_of_run(self, step: BodyStep, first: Index, run: Index, count: int, length: int, stride: int) -> Expr:
        """The bits of the largest size in a line's run of `count`. A mark counts as the most that it stands for."""
        k, lanes = self.k, dividing_power(step.shape[-1], 4) if stride == 1 and step.shape else 1
        sizes = []
        for at in range(min(count, bounds(length)[1]) // lanes):
            number = k.clamp(run * (count // lanes) + at, length // lanes)
            position = first + number * (lanes * stride) + Index.lane(lanes)
            bits = self.values(step, position, lanes).bitcast("u32")
            if self._is_stored(step):
                bits = k.select(bits.eq(_SIGN), _UNDERFLOW, bits)
            sizes.append((bits & _SIGN - 1).widen(lanes))
        return functools.reduce(k.maximum, functools.reduce(k.maximum, sizes).split())
