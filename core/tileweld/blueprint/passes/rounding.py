"""Keeps float arithmetic in its written order on a target whose compiler would reassociate it."""

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.passes.rewriter import Rewriter

_ROUNDING = ("add", "sub", "mul", "fma")


def pin_rounding(blueprint: ir.Blueprint) -> ir.Blueprint:
    return _Pinner(blueprint).run()


class _Pinner(Rewriter):
    """Between two operations, a value's bits are combined with a zero that no compiler can know to be one."""

    def __init__(self, blueprint: ir.Blueprint) -> None:
        super().__init__(blueprint)
        k = self.k
        # The grid's height is given only at the launch.
        row = k.index(Expr(k, k.let("group_y", ir.I32)), 0, 2**31 - 1)
        self.zero = k.value(row // blueprint.grid[1]).bitcast("u32")
        self.rounded: set[ir.Operand] = set()

    def rewrite(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Let(ir.Value(_, ir.Type("f32")) as result, op, args) if op in (*_ROUNDING, "div"):
                self.rounded.add(result)
                # A contraction's sum may be taken in any order, and is too hot a loop to slow down.
                if op != "fma" or any(isinstance(factor, ir.Const) for factor in args[:2]):
                    self.values[result] = self.k.let(op, result.type, *map(self._pinned, args))
                    return
            case ir.Read(ir.Value(_, ir.Type("f32")) as result):
                self.rounded.add(result)  # A compiler that finds a 0 in a variable may take its product for 0.
        super().rewrite(statement)

    def _pinned(self, old: ir.Operand) -> ir.Operand:
        value = self.expr(old)
        return ((value.bitcast("u32") ^ self.zero).bitcast("f32") if old in self.rounded else value).operand
