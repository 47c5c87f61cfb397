"""One reduction's running state in an invocation, and how a team combines those."""

from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.ir import Combination
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import extremes, is_float
from tileweld.fusion.body import BodyStep
from tileweld.graph.primitives import Reduce
from tileweld.kernels.casts import wrap

_NOWHERE = {False: 2**31 - 1, True: -1}


class Reducer:
    def __init__(self, k: Writer, step: BodyStep, lanes: int) -> None:
        assert isinstance(step.op, Reduce)
        self.k, self.step, self.lanes = k, step, lanes
        kind, dtype = step.op.kind, step.inputs[0].dtype
        self.op: Combination = "add" if kind == "sum" else "max" if "max" in kind else "min"
        self.last = kind.endswith("last")
        least, greatest = extremes(dtype)
        identity = {"add": 0, "max": least, "min": greatest}[self.op]
        self.best = k.variable(k.constant(identity, "f32" if is_float(dtype) else "i32", lanes), self.op)
        self.where = None
        if kind.startswith("arg"):
            self.where = k.variable(k.constant(_NOWHERE[self.last], "i32", lanes), "where")

    def add(self, value: Expr, offset: Index, exists: Expr) -> None:
        """Takes in the row's elements at `offset`. Past its end they are repeats, which only a sum must leave out."""
        k, best = self.k, self.best.get()
        value = k.convert(value, best.type.scalar)
        if self.where is None:
            self.best.set(k.combine(self.op, best, k.select(exists, value, 0) if self.op == "add" else value))
            return
        where = self.where.get()
        lesser, greater = (best, value) if self.op == "max" else (value, best)
        if self.last:
            wins = (lesser <= greater) | value.ne(value)
        else:
            wins = (lesser < greater) | (value.ne(value) & best.eq(best)) | where.eq(_NOWHERE[False])
        offsets = vector([k.value(offset.at_lane(lane)) for lane in range(self.lanes)])
        self.best.set(k.select(wins, value, best))
        self.where.set(k.select(wins, offsets, where))

    def total(self, across_lanes: bool, team: int, stride: int) -> Expr:
        k = self.k

        def combine(op: Combination, value: Expr) -> Expr:
            parts = value.split() if across_lanes else [value]
            while len(parts) > 1:
                parts = [k.combine(op, a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
            return k.all_reduce(op, parts, team, stride)[0]

        own = self.best.get()
        best = combine(self.op, own)
        if self.where is None:
            return best.ne(0) if self.step.dtype.kind == "b" else wrap(best, self.step.dtype)
        found = k.select(own.eq(best) | own.ne(own), self.where.get(), _NOWHERE[self.last])
        return combine("max" if self.last else "min", found)
