"""Turns the tensors that a kernel computes with into a script's statements.

A tile is a small `Tensor`, so a kernel has the graph's own operators, with their type checks and their meanings.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tileweld.custom import lines
from tileweld.dtypes import BOOL, INT32, INT64
from tileweld.errors import GraphError
from tileweld.graph import primitives as p
from tileweld.graph.ops import call
from tileweld.graph.primitives.custom import Extent, Kind, Length, Statement
from tileweld.graph.sizes import Size, is_fixed
from tileweld.graph.tensor import Array, Shape, Tensor

#: Tiles and Python's loops are unrolled, and a driver takes minutes over much more code than this.
MAX_OPERATIONS = 50_000
NO_INT64 = "a kernel has no int64. Convert to int32 with tw.cast"
_MOVES = (p.Reshape, p.Permute, p.Broadcast, p.Slice, p.Pad, p.Concat, p.Materialize)
_FOLDS = {"sum": "add", "max": "maximum", "min": "minimum"}


@dataclass(frozen=True)
class Recorded:
    """As a primitive, the value of a statement that the writer has made."""

    statement: Statement
    shape: Shape

    KEY = "Recorded()"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        return self.shape, self.statement.dtype

    def reference(self, *inputs: Array) -> Array:
        raise GraphError("a kernel's tiles have no values outside it")


def _places(x: Tensor, first: int = 0) -> Array:
    return np.arange(first, first + x.size).reshape(x.shape)


class Recorder:
    def __init__(self, arity: int) -> None:
        self.arity = arity
        self.body: list[Statement] = []
        self.lengths: dict[Size, Length] = {}
        self._numbers, self._operations = itertools.count(), 0
        #: The statements of the open blocks, by number.
        self._visible: dict[int, Statement] = {}
        self._made: dict[Tensor, int] = {}

    def extent(self, size: int | Size) -> Extent:
        if not isinstance(size, Size):
            return size
        return self.lengths.setdefault(size, Length(self.arity + len(self.lengths)))

    def add(self, kind: Kind, args: Sequence[int], detail: Any, count: int, dtype: np.dtype = BOOL) -> Statement:
        self._operations += self._visible[args[0]].count if kind == "fold" else count * (kind != "pick")
        if self._operations > MAX_OPERATIONS:
            raise GraphError(
                f"the kernel has over {MAX_OPERATIONS:,} operations, since tiles and Python's loops are unrolled. "
                "Use k.loop, or smaller tiles"
            )
        statement = Statement(next(self._numbers), kind, tuple(args), detail, count, dtype, line=lines.current())
        self.body.append(statement)
        self._visible[statement.number] = statement
        return statement

    def tile(self, statement: Statement, shape: Shape = ()) -> Tensor:
        return call.apply(Recorded(statement, shape))

    @contextmanager
    def block(self, kind: Kind, args: Sequence[int], detail: Any) -> Iterator[Statement]:
        outer, visible = self.body, len(self._visible)
        head, self.body = self.add(kind, args, detail, 1, INT32), []
        yield head
        outer[-1], self.body = replace(head, body=tuple(self.body)), outer
        while len(self._visible) > visible:
            self._visible.popitem()

    def seen(self, statement: Statement) -> int:
        if self._visible.get(statement.number) is not statement:
            raise GraphError(
                f"this uses a value from {statement.line}, whose `with` block has ended. "
                "Make a k.variable before that block, and set it inside"
            )
        return statement.number

    def number(self, x: Tensor, shape: Shape | None = None) -> int:
        """Writes whatever x still needs. Gives the statement that has its elements, broadcast to `shape`."""
        stack = [x]
        while stack:
            if self._made.get(top := stack[-1]) in self._visible:
                stack.pop()
            elif missing := [each for each in top.inputs if self._made.get(each) not in self._visible]:
                stack += missing[::-1]
            else:
                check_tile(top.shape)
                self._made[top] = self._write(top)
        return self._pick([x], np.broadcast_to(_places(x), x.shape if shape is None else shape))

    def _pick(self, sources: Sequence[Tensor], places: Array) -> int:
        if len(sources) == 1 and np.array_equal(places.ravel(), np.arange(sources[0].size)):
            return self._made[sources[0]]
        args = [self._made[x] for x in sources]
        return self.add("pick", args, tuple(places.ravel().tolist()), places.size, sources[0].dtype).number

    def _write(self, x: Tensor) -> int:
        match op := x.op:
            case Recorded(statement):
                return self.seen(statement)
            case p.Iota((), Size() as size):
                return self.add("load", (), self.extent(size).operand, 1, INT32).number  # type: ignore[union-attr]
            case _ if x.dtype == INT64:
                raise GraphError(NO_INT64)
            case p.Constant() | p.Iota() if is_fixed(getattr(op, "start", 0)):
                return self.add("constant", (), tuple(op.reference().ravel().tolist()), x.size, x.dtype).number
            case p.Elementwise() | p.Cast():
                args = [self._pick([each], np.broadcast_to(_places(each), x.shape)) for each in x.inputs]
                return self.add("apply", args, (op, x.inputs[-1].dtype), x.size, x.dtype).number
            case p.Reduce(kind, axes) if kind in _FOLDS:
                runs = self._pick(x.inputs, np.moveaxis(_places(x.inputs[0]), axes, range(len(axes))))
                return self.add("fold", [runs], p.Elementwise(_FOLDS[kind]), x.size, x.dtype).number
            case p.Matmul():
                return self._product(x)
            case p.Gather() if isinstance(x.inputs[1].op, p.Constant):
                return self._pick(x.inputs[:1], op.reference(_places(x.inputs[0]), x.inputs[1].op.value))
            case _ if isinstance(op, _MOVES) and is_fixed(*getattr(op, "starts", ())):
                firsts = itertools.accumulate((each.size for each in x.inputs), initial=0)
                return self._pick(x.inputs, op.reference(*map(_places, x.inputs, firsts)))
        raise GraphError(
            f"this uses an operator that a kernel lacks ({type(op).__name__}). Tiles take elementwise operators, "
            "views with constant indices, matmul, and reductions other than argmax and argmin"
        )

    def _product(self, x: Tensor) -> int:
        a, b = x.inputs
        pairs = np.broadcast_arrays(_places(a)[..., None], _places(b)[..., None, :, :])
        count, factors = pairs[0].size, []
        for operand, places in zip(x.inputs, pairs, strict=True):
            factors.append(self._pick([operand], np.moveaxis(places, -2, 0)))
            if operand.dtype != x.dtype:
                factors[-1] = self.add("apply", factors[-1:], (p.Cast(x.dtype), operand.dtype), count, x.dtype).number
        products = self.add("apply", factors, (p.Elementwise("multiply"), x.dtype), count, x.dtype)
        return self.add("fold", [products.number], p.Elementwise("add"), x.size, x.dtype).number


def check_tile(shape: Shape) -> None:
    if not is_fixed(*shape) or not 0 < np.prod(shape) <= MAX_OPERATIONS:
        raise GraphError(
            f"a tile lies in registers, so it must be small, fixed and not empty, but this one has shape {shape}. "
            "Walk a long axis with k.loop"
        )
