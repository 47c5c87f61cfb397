"""A user's kernel, as plain data that knows no device. `tileweld.custom` records it, and `kernels.custom` writes it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from tileweld.dtypes import is_float
from tileweld.errors import GraphError
from tileweld.graph.primitives.roots import Access, Root
from tileweld.graph.tensor import Array, Shape, Tensor

Kind = Literal["constant", "pick", "apply", "fold", "load", "store", "variable", "get", "set", "grid", "loop", "when"]


@dataclass(frozen=True)
class Length:
    """A size that shows only in a run. It is the value of this operand."""

    operand: int


Extent = int | Length


@dataclass(frozen=True)
class Statement:
    """Its value, and each of its `args`, is the `count` elements of a tile in row-major order.

    | kind | args | detail |
    |---|---|---|
    | constant | | the elements |
    | pick | tiles | for each element, its place in those tiles end to end |
    | apply | operands | an `Elementwise` or a `Cast`, and the type of its last operand |
    | fold | runs of `count` elements | the `Elementwise` that combines the runs, in order |
    | load | coordinates | the operand's number. Outside it, there are zeros |
    | store | the value, then coordinates | the result's number. Outside it, nothing is stored |
    | variable | its first value | |
    | get, set | the variable, and for set a value | |
    | grid | | the axis along which this is the invocation's coordinate |
    | loop | | an `Extent`. Its value counts the passes through the body |
    | when | the condition | |
    """

    number: int
    kind: Kind
    args: tuple[int, ...]
    detail: Any
    count: int
    dtype: np.dtype
    body: tuple[Statement, ...] = ()
    #: Where the user wrote it.
    line: str = field(default="", compare=False, repr=False)


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from walk(statement.body)


@dataclass(frozen=True, eq=False)
class Script:
    """What each invocation of a grid does. It is all that the user's function came to, whatever that one read."""

    grid: tuple[Extent, ...]
    body: tuple[Statement, ...]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.grid} {self.body}".encode()).hexdigest()

    @cached_property
    def kinds(self) -> frozenset[str]:
        """Those of its elementwise operations."""
        return frozenset(getattr(each.detail[0], "kind", "") for each in walk(self.body) if each.kind == "apply")

    def __repr__(self) -> str:
        return self.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Script) and self.digest == other.digest


@dataclass(frozen=True)
class Custom(Root):
    """One of a script's results. Its operands are the user's `arity` tensors, and then the value of each `Length`."""

    script: Script
    result: int
    shape: Shape
    dtype: np.dtype
    arity: int
    #: The user's reference, and the keyword arguments that it takes.
    function: Callable[..., Any] = field(compare=False, repr=False)
    options: tuple[tuple[str, Any], ...] = field(compare=False, repr=False)
    #: No kernel reads an empty tensor, so a zero stands in for each. These are their numbers and shapes.
    empty: tuple[tuple[int, Shape], ...] = ()
    lengths: int = 0

    KEY = "Custom({script}, {result}, {empty})"

    @property
    def accesses(self) -> tuple[Access, ...]:
        return tuple("any" for _ in range(self.arity + self.lengths))

    def terms(self, *operands: Shape) -> int:
        """It may read an element any number of times, so no work should be repeated for each read."""
        return 2**31

    def flops(self, results: int, *operands: Shape) -> int:
        return 0

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        return self.shape, self.dtype

    def reference(self, *inputs: Array) -> Array:
        arrays = list(inputs[: self.arity])
        for at, shape in self.empty:
            arrays[at] = np.empty(shape, arrays[at].dtype)
        given = self.function(*(array.copy() for array in arrays), **dict(self.options))
        return self.conformed(given[self.result] if isinstance(given, tuple) else given)

    def conformed(self, given: Any) -> Array:
        """What the user's reference gave for this result, as any primitive's would give it."""
        if (result := np.asarray(given)).shape != self.shape:
            raise GraphError(f"the kernel's reference gives shape {result.shape}, but its infer gives {self.shape}")
        return result.astype(np.float64 if is_float(self.dtype) else self.dtype)
