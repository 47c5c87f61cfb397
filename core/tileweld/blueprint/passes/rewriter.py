"""The frame of a pass: copies a blueprint through a writer, statement by statement."""

from dataclasses import replace

from tileweld.blueprint import ir
from tileweld.blueprint.dataflow import PURE, with_operands
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.writer import Writer


class Rewriter:
    """A subclass overrides `rewrite` for the statements that it replaces."""

    def __init__(self, blueprint: ir.Blueprint) -> None:
        self.blueprint = blueprint
        self.k = Writer(blueprint.name, blueprint.grid[0], blueprint.workgroup, blueprint.subgroup_size)
        self.k.buffers, self.k.shared = list(blueprint.buffers), list(blueprint.shared)
        self.values: dict[ir.Operand, ir.Operand] = {}
        self.variables: dict[int, ir.Variable] = {}

    def run(self) -> ir.Blueprint:
        self.rewrite_all(self.blueprint.body)
        return self.finished()

    def finished(self) -> ir.Blueprint:
        return replace(self.k.finish(), grid=self.blueprint.grid, live_groups=self.blueprint.live_groups)

    def operand(self, old: ir.Operand) -> ir.Operand:
        return self.values.get(old, old)

    def expr(self, old: ir.Operand) -> Expr:
        return Expr(self.k, self.operand(old))

    def rewrite_all(self, block: ir.Block) -> None:
        for statement in block:
            self.rewrite(statement)

    def nested(self, block: ir.Block) -> ir.Block:
        with self.k.block() as statements:
            self.rewrite_all(block)
        return tuple(statements)

    def rewrite(self, statement: ir.Statement) -> None:
        k = self.k
        changes: dict[str, object] = {}
        match statement:
            case ir.Let(result, name, args):
                self.values[result] = k.let(name, result.type, *map(self.operand, args))
                return
            case ir.AllReduce(results, op, values, width, stride):
                totals = k.all_reduce(op, [self.expr(value) for value in values], width, stride)
                self.values.update(zip(results, (total.operand for total in totals), strict=True))
                return
            case ir.For(index, _, body):
                self.values[index] = changes["index"] = k.new_value(index.type)
                changes["body"] = self.nested(body)
            case ir.If(_, then, otherwise):
                changes = {"then": self.nested(then), "otherwise": self.nested(otherwise)}
            case ir.Declare(variable):
                self.variables[variable.id] = changes["variable"] = replace(variable, id=k.new_id())
            case ir.Read(variable=variable) | ir.Assign(variable=variable):
                changes["variable"] = self.variables[variable.id]
            case ir.SquadProduct(totals) | ir.SquadWait(_, totals):
                changes["totals"] = tuple(self.variables[variable.id] for variable in totals)
                if isinstance(statement, ir.SquadProduct):
                    changes["lhs"] = tuple(map(self.operand, statement.lhs))
        if isinstance(statement, PURE):
            self.values[statement.result] = changes["result"] = k.new_value(statement.result.type)
        k.emit(with_operands(statement, self.operand, **changes))
