"""Runs a script of fixed sizes in NumPy, all invocations at once, with floats in float64.

It sees what a device can't tell: which line wrote an element, and whether anything else did.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tileweld.custom.lines import Mistake
from tileweld.dtypes import is_float
from tileweld.graph.primitives.custom import Script, Statement
from tileweld.graph.reference import widen
from tileweld.graph.tensor import Array, Shape

#: What a call of NumPy costs, in elements.
_CALL = 2**11


def cost(script: Script) -> int:
    """Roughly the elements that a simulation computes."""
    invocations = math.prod(map(int, script.grid))  # type: ignore[arg-type]

    def of(body: Sequence[Statement]) -> int:
        return sum(_CALL + x.count * invocations + of(x.body) * (x.detail if x.kind == "loop" else 1) for x in body)

    return of(script.body)


@dataclass
class Simulated:
    values: Array
    #: For each element, the invocation and the statement that wrote it last, or -1.
    owners: Array
    statements: Array


class Simulation:
    """A tile's value has a row for each element, and a column for each invocation or one for them all."""

    def __init__(self, script: Script, operands: Sequence[Array], shapes: Sequence[Shape]) -> None:
        self.grid: Shape = tuple(map(int, script.grid))  # type: ignore[arg-type]
        self.operands = [widen(x) for x in operands]
        self.results = [Simulated(np.zeros(shape), np.full(shape, -1), np.full(shape, -1)) for shape in shapes]
        #: The lines that read outside an operand.
        self.strays: dict[str, None] = {}
        self.tiles: dict[int, Array] = {}
        with np.errstate(all="ignore"):
            self._run(script.body, np.ones(math.prod(self.grid), bool))

    def _run(self, body: Sequence[Statement], active: Array) -> None:
        tiles = self.tiles
        for each in body if active.any() else ():
            args = [tiles[arg] for arg in each.args]
            match each.kind:
                case "loop":
                    for counter in range(each.detail):
                        tiles[each.number] = np.full((1, 1), counter, each.dtype)
                        self._run(each.body, active)
                case "when":
                    self._run(each.body, active & args[0][0])
                case "set":
                    tiles[each.args[0]] = np.where(active, args[1], args[0])
                case "store":
                    self._store(each, args, active)
                case _:
                    tiles[each.number] = widen(self._compute(each, args, active))

    def _compute(self, each: Statement, args: list[Array], active: Array) -> Array:
        match each.kind:
            case "constant":
                return np.array(each.detail, each.dtype)[:, None]
            case "grid":
                return np.unravel_index(np.arange(active.size), self.grid)[each.detail].astype(each.dtype)[None]
            case "pick":
                columns = max(x.shape[1] for x in args)
                return np.concatenate([np.broadcast_to(x, (len(x), columns)) for x in args])[list(each.detail)]
            case "apply":
                return each.detail[0].reference(*args)
            case "fold":
                return functools.reduce(each.detail.reference, args[0].reshape(-1, each.count, args[0].shape[1]))
            case "load":
                operand = self.operands[each.detail]
                positions, inside = _positions(args, operand.shape)
                if not inside.all() and (active & ~inside).any():
                    self.strays[each.line] = None
                values = np.where(inside, operand.ravel()[positions] if operand.size else 0, 0)
                return values if is_float(each.dtype) else values.astype(each.dtype)
        return args[0]

    def _store(self, each: Statement, args: list[Array], active: Array) -> None:
        result, invocations = self.results[each.detail], np.flatnonzero(active)
        shape, tile = result.values.shape, (each.count, active.size)
        values, *coordinates = (np.broadcast_to(x, tile)[:, invocations] for x in args)
        positions, inside, owners = np.broadcast_arrays(*_positions(coordinates, shape), invocations)

        def refuse(wrong: Array, problem: str) -> None:
            if wrong.any():
                first = np.unravel_index(np.argmax(wrong), wrong.shape)
                who = [int(at) for at in np.unravel_index(owners[first], self.grid)]
                where = [int(x[first]) for x in coordinates]
                raise Mistake.at(
                    each.line, f"invocation {who} writes element {where} of result {each.detail}, {problem}"
                )

        refuse(~inside, f"which is outside its shape {shape}. Guard the line with k.when")
        before = result.owners.flat[positions]
        result.owners.flat[positions], result.values.flat[positions] = owners, values
        result.statements.flat[positions] = each.number
        shared = ((before >= 0) & (before != owners)) | (result.owners.flat[positions] != owners)
        refuse(shared, "and so does another. They run in any order, so give each element to one invocation")


def _positions(coordinates: Sequence[Array], shape: Shape) -> tuple[Array, Array]:
    """Row-major positions that are safe to read, and whether the coordinates were inside."""
    positions, inside = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
    for at, size in zip(coordinates, shape, strict=True):
        positions, inside = positions * size + at, inside & (at >= 0) & (at < size)
    return positions * inside, inside
