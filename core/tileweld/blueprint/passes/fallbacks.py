"""Stands in for each capability that a device lacks."""

from dataclasses import replace

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.operations import supports
from tileweld.blueprint.passes import warpgroups
from tileweld.blueprint.passes.arithmetic import ARITHMETIC, convert_halves
from tileweld.blueprint.passes.functions import FUNCTIONS
from tileweld.blueprint.passes.reductions import TeamReducer
from tileweld.blueprint.passes.rewriter import Rewriter

_REPLACEMENTS = ARITHMETIC | FUNCTIONS
#: A launch is whole rows, so these are kept short where the number of workgroups isn't known.
_LIVE_COLUMNS = 1024


def expand_fallbacks(blueprint: ir.Blueprint, capabilities: Capabilities) -> ir.Blueprint:
    blueprint = _fold_grid(blueprint, capabilities)
    # A replacement may itself use what is missing, as tanh uses exp.
    while any(_is_missing(statement, capabilities) for statement in ir.walk(blueprint.body)):
        blueprint = _Expander(blueprint, capabilities).run()
    return blueprint


def _is_missing(statement: ir.Statement, capabilities: Capabilities) -> bool:
    match statement:
        case ir.Let(op=op):
            return op in _REPLACEMENTS and not supports(capabilities, op)
        case ir.Load(bits=bits) | ir.Store(bits=bits):
            return bits < 32 and not capabilities.narrow_storage
        case ir.Copy() | ir.CopyCommit() | ir.CopyWait():
            return not capabilities.async_copy
        case ir.SquadProduct() | ir.SquadWait():
            return not capabilities.squad_memory
        case ir.For(stop=stop):
            return stop is not None and not capabilities.live_sizes
    return isinstance(statement, ir.AllReduce)


class _Expander(Rewriter):
    def __init__(self, blueprint: ir.Blueprint, capabilities: Capabilities) -> None:
        super().__init__(blueprint)
        self.capabilities = capabilities
        self.reducer = TeamReducer(self.k, capabilities, blueprint)
        self.replaced: dict[ir.Operand, tuple[str, list[Expr]]] = {}

    def rewrite(self, statement: ir.Statement) -> None:
        k = self.k
        match statement:
            case ir.Let(result, "vector", args) if all(arg in self.replaced for arg in args):
                # Float16 is converted lane by lane in a blueprint, but its stand-in can take a vector.
                if (value := convert_halves(k, [self.replaced[arg] for arg in args])) is not None:
                    self.values[result] = value.operand
                    return
        if not _is_missing(statement, self.capabilities):
            return super().rewrite(statement)
        match statement:
            case ir.Let(result, op, args):
                operands = [self.expr(arg) for arg in args]
                self.replaced[result] = op, operands
                value = _REPLACEMENTS[op](k, *operands)
                self.values[result] = value.widen(Expr(k, result).lanes).operand
            case ir.For():
                super().rewrite(replace(statement, stop=None))
            case ir.Load(result, memory, index, bits):
                word, shift = self._locate(index, bits)
                self.values[result] = (Expr(k, k.load(memory, ir.U32, word)) >> shift & (1 << bits) - 1).operand
            case ir.Store(ir.Buffer() as memory, index, stored, bits):
                # Other invocations may be writing the rest of the word, and an atomic access reads it too.
                word, shift = self._locate(index, bits)
                mask = k.constant((1 << bits) - 1, "u32")
                k.emit(ir.Atomic("and", memory, word, (~(mask << shift)).operand))
                k.emit(ir.Atomic("or", memory, word, ((self.expr(stored) & mask) << shift).operand))
            case ir.Copy(target, target_index, source, source_index, valid):
                words = Expr(k, k.load(source, target.type, self.operand(source_index)))
                k.emit(ir.Store(target, self.operand(target_index), k.select(self.expr(valid), words, 0).operand))
            case ir.AllReduce(results, op, values, width, stride):
                totals = self.reducer.reduce(op, [self.expr(value) for value in values], width, stride)
                self.values.update(zip(results, (total.operand for total in totals), strict=True))
            case ir.SquadProduct(variables, lhs=lhs, rhs=rhs):
                own = [self.variables[variable.id] for variable in variables]
                warpgroups.multiply(k, statement, own, [*map(self.expr, lhs)], self.expr(rhs))
            case _:
                assert isinstance(statement, ir.CopyCommit | ir.CopyWait | ir.SquadWait), f"{statement} has no stand-in"

    def _locate(self, index: ir.Operand, bits: int) -> tuple[ir.Operand, Expr]:
        """The word that holds a narrow element, and the element's first bit in it."""
        element, per_word = self.expr(index), 32 // bits
        return (element >> per_word // 2).operand, (element & per_word - 1).bitcast("u32") * bits


def _fold_grid(blueprint: ir.Blueprint, capabilities: Capabilities) -> ir.Blueprint:
    """Wraps a row of workgroups that is too long for one axis onto two."""
    (groups, rows), limit = blueprint.grid, capabilities.max_groups
    if groups <= limit or rows > 1:
        return blueprint
    if blueprint.live_groups is not None and capabilities.live_sizes:
        columns = min(_LIVE_COLUMNS, limit)
        rows = min(-(-groups // columns), limit, (2**31 - 1) // columns)
        return _GridFolder(replace(blueprint, grid=(columns, rows)), columns * rows).run()
    rows = -(-groups // limit)
    return _GridFolder(replace(blueprint, grid=(-(-groups // rows), rows)), groups).run()


class _GridFolder(Rewriter):
    def __init__(self, blueprint: ir.Blueprint, groups: int) -> None:
        super().__init__(blueprint)
        k, (columns, rows) = self.k, blueprint.grid
        self.number = k.index(Expr(k, k.let("group_y", ir.I32)), 0, rows - 1) * columns + k.group_id
        self.groups = groups

    def run(self) -> ir.Blueprint:
        with self.k.when(self.k.inside(self.number, self.groups)):
            self.rewrite_all(self.blueprint.body)
        return self.finished()

    def rewrite(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Let(result, "group_x"):
                self.values[result] = self.k.value(self.number).operand
            case _:
                super().rewrite(statement)
