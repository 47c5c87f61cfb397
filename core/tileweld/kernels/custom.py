"""A user's kernel: its script, with each tile unrolled into registers."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.sampler import bound, register_type
from tileweld.blueprint.writer import MutableExpr, Writer
from tileweld.dtypes import INT32, extremes
from tileweld.errors import LimitError
from tileweld.fusion.body import Body, BodyStep, Literal
from tileweld.graph.primitives import Bitcast, Cast, Custom, Elementwise, Iota
from tileweld.graph.primitives.custom import Extent, Length, Statement
from tileweld.graph.sizes import at_most, bounds, is_fixed, typical
from tileweld.kernels.casts import cast, wrap
from tileweld.kernels.evaluate import Evaluator, Point, Tensors
from tileweld.kernels.family import Family
from tileweld.kernels.place import Place
from tileweld.kernels.schedule import Schedule, ceil_div
from tileweld.kernels.vectors import preferred_workgroup, workgroup_choices

#: An int32 stays an `Index` for as long as it can, since known bounds spare an access its checks.
Element = Expr | Index
_SAFE = 2**30


def _root(body: Body) -> tuple[BodyStep, Custom]:
    assert body.root is not None and isinstance(body.root.op, Custom)
    return body.root, body.root.op


def _count(root: BodyStep, extent: Extent) -> int:
    if not isinstance(extent, Length):
        return extent
    op = root.inputs[extent.operand].op
    assert isinstance(op, Literal | Iota)
    return max(0, int(op.value)) if isinstance(op, Literal) else op.start


def _grid(body: Body) -> list[int]:
    root, op = _root(body)
    grid = [_count(root, extent) or 1 for extent in op.script.grid]
    if not all(at_most(0, count) for count in grid):
        raise LimitError(f"A kernel's grid {tuple(grid)} may be negative")
    if typical(math.prod(grid)) > _SAFE:
        raise LimitError(f"A kernel's grid {tuple(grid)} has over {_SAFE:,} invocations. Let each do more in a loop")
    return grid


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    for workgroup in (preferred_workgroup(math.prod(_grid(body)), capabilities), *workgroup_choices(capabilities)):
        yield Schedule(kind="custom", workgroup=workgroup)


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    count = math.prod(grid := _grid(body))
    k = Writer(name, ceil_div(count, schedule.workgroup), schedule.workgroup)
    tensors, number = Tensors(k, body), k.group_id * k.workgroup + k.local_id
    k.only_if(k.inside(number, count))
    invocation = _Invocation(tensors, unravel(k.assume(number, count), grid))
    for coordinate, extent in zip(invocation.coordinates, invocation.op.script.grid, strict=True):
        k.only_if(invocation.below(coordinate, extent))
    invocation.run(invocation.op.script.body)
    return k.finish()


class _Invocation:
    def __init__(self, tensors: Tensors, coordinates: Sequence[Index]) -> None:
        self.tensors, self.k, self.coordinates = tensors, tensors.k, coordinates
        self.root, self.op = _root(tensors.body)
        self.operands = Evaluator(tensors, 1)
        self.tiles: dict[int, list[Element]] = {}
        self.variables: dict[int, list[MutableExpr]] = {}

    def run(self, body: Sequence[Statement]) -> None:
        k, tiles = self.k, self.tiles
        for each in body:
            match each.kind, each.args:
                case "loop", _:
                    if count := _count(self.root, each.detail):
                        with k.loop(count) as counter, k.when(self.below(counter, each.detail)):
                            tiles[each.number] = [counter]
                            self.run(each.body)
                case "when", (condition,):
                    with k.when(self.value(tiles[condition][0])):
                        self.run(each.body)
                case "store", args if each.detail == self.op.result:
                    for value, *coordinates in zip(*(tiles[arg] for arg in args), strict=True):
                        self.store(self.value(value), coordinates)
                case "store", _:
                    pass  # Another launch computes that result.
                case "variable", (first,):
                    self.variables[each.number] = [k.variable(self.value(x)) for x in tiles[first]]
                case "get", (variable,):
                    tiles[each.number] = [register.get() for register in self.variables[variable]]
                case "set", (variable, tile):
                    for register, x in zip(self.variables[variable], tiles[tile], strict=True):
                        register.set(self.value(x))
                case _, args:
                    tiles[each.number] = self.compute(each, [tiles[arg] for arg in args])

    def compute(self, each: Statement, args: list[list[Element]]) -> list[Element]:
        match each.kind:
            case "constant":
                scalar = register_type(each.dtype)
                return [Index(x) if each.dtype == INT32 else self.k.constant(x, scalar) for x in each.detail]
            case "grid":
                return [self.coordinates[each.detail]]
            case "pick":
                elements = [x for tile in args for x in tile]
                return [elements[at] for at in each.detail]
            case "load":
                return [self.load(each.detail, [tile[at] for tile in args]) for at in range(each.count)]
            case "fold":
                combine = functools.partial(self.apply, each.detail, each.dtype, each.dtype)
                return [functools.reduce(combine, args[0][at :: each.count]) for at in range(each.count)]
        op, given = each.detail
        return [self.apply(op, given, each.dtype, *operands) for operands in zip(*args, strict=True)]

    def apply(self, op: Elementwise | Cast, given: np.dtype, dtype: np.dtype, *operands: Element) -> Element:
        if isinstance(op, Elementwise) and (index := _as_index(op.kind, operands)) is not None:
            return index
        values = [self.value(x) for x in operands]
        match op:
            case Bitcast():
                return values[0].bitcast(register_type(dtype))
            case Cast(_, rounds):
                return cast(self.k, values[0], dtype) if rounds else values[0]
        return wrap(op.arithmetic(self.k, *values, dtype=given), dtype)

    def value(self, x: Element) -> Expr:
        return self.k.value(x) if isinstance(x, Index) else x

    def indices(self, coordinates: Sequence[Element]) -> list[Index]:
        least, greatest = map(int, extremes(INT32))
        return [x if isinstance(x, Index) else self.k.index(x, least, greatest) for x in coordinates]

    def below(self, index: Index, extent: Extent) -> Expr:
        if isinstance(extent, Length):
            extent = _count(self.root, extent)
        return self.k.inside(index, extent) if extent else self.k.constant(False, "bool")

    def load(self, number: int, coordinates: Sequence[Element]) -> Expr:
        operand = self.root.inputs[number]
        if number in dict(self.op.empty):
            return self.k.constant(0, register_type(operand.dtype))
        safe, inside = bound(self.k, self.indices(coordinates), operand.shape, "constant")
        return self.k.select(inside, self.operands.at(operand, Place(operand.shape, safe)), 0)

    def store(self, value: Expr, coordinates: Sequence[Element]) -> None:
        safe, inside = bound(self.k, self.indices(coordinates), self.root.shape, "constant")
        with self.k.when(inside):
            Point(self.tensors, Place(self.root.shape, safe), 1).finish(value).store()


def _as_index(kind: str, operands: Sequence[Element]) -> Index | None:
    """The result, if it is a sum of indices that is sure not to wrap."""
    match kind, operands:
        case "add" | "subtract", (Index() as a, Index() as b):
            result = (operator.add if kind == "add" else operator.sub)(a, b)
        case "multiply", (Index() as a, Index(terms=()) as b) | (Index(terms=()) as b, Index() as a):
            result = a * b.offset
        case _:
            return None
    if not is_fixed(result.offset, *(factor for _, factor in result.terms)):
        return None
    reach = abs(result.offset) + sum(abs(factor) * bounds(atom.high)[1] for atom, factor in result.terms)
    return result if reach < _SAFE else None


FAMILY = Family(lambda root: root is not None and isinstance(root.op, Custom), schedules, {"custom": write})
