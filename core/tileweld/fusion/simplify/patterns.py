"""The notation of rules.py: a pattern of primitives, a condition, and the tensor to put in their place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from tileweld.graph.primitives import Broadcast, Constant, Elementwise
from tileweld.graph.sizes import is_fixed
from tileweld.graph.tensor import Array, Op, Origin, Shape, Tensor


class Maker(Protocol):
    fuse: bool

    def make(self, op: Op, inputs: list[Tensor], origin: Origin) -> Tensor: ...
    def constant(self, value: Array, origin: Origin) -> Tensor: ...


class Match:
    """A tensor `x` that fits a pattern, and each part that the pattern names, as an attribute."""

    def __init__(self, maker: Maker, x: Any) -> None:
        self.maker, self.x = maker, x

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the pattern names no part {name!r}")

    def make(self, op: Op | str, *inputs: Tensor) -> Tensor:
        """Applies a primitive, or an elementwise kind, on behalf of x's operator."""
        return self.maker.make(Elementwise(op) if isinstance(op, str) else op, list(inputs), self.x.origin)

    def filled(self, value: float, shape: Shape | None = None) -> Tensor:
        """A constant of x's type, and of its shape unless another is given."""
        scalar, shape = np.array(value, self.x.dtype), self.x.shape if shape is None else shape
        if is_fixed(*shape):
            return self.maker.constant(np.broadcast_to(scalar, shape), self.x.origin)
        return self.make(Broadcast(shape), self.maker.constant(scalar, self.x.origin))


class Pattern:
    """A primitive's class, or its `kind`, or a tuple of those, on leading operands that fit `operands`.

    An operand that is a string fits any tensor, and names it. A name that occurs twice must be one tensor.
    """

    def __init__(self, op: type | str | tuple[type | str, ...], *operands: Pattern | str, name: str = "") -> None:
        choices = op if isinstance(op, tuple) else (op,)
        self.classes = tuple(choice for choice in choices if isinstance(choice, type))
        self.kinds = frozenset(choice for choice in choices if isinstance(choice, str))
        self.operands, self.name = operands, name

    def takes(self, op: Op) -> bool:
        return isinstance(op, self.classes) or getattr(op, "kind", None) in self.kinds

    def fits(self, tensor: Tensor, match: Match) -> bool:
        # Without fusion, no work moves from one operator into another.
        reachable = match.maker.fuse or tensor.origin is match.x.origin or isinstance(tensor.op, Constant)
        if not (reachable and self.takes(tensor.op) and _bind(self.name, tensor, match)):
            return False
        pairs = zip(self.operands, tensor.inputs, strict=False)
        return all(_bind(part, x, match) if isinstance(part, str) else part.fits(x, match) for part, x in pairs)


def _bind(name: str, tensor: Tensor, match: Match) -> bool:
    return not name or vars(match).setdefault(name, tensor) is tensor


class RewriteRule(NamedTuple):
    pattern: Pattern
    #: None leaves the tensor as it is.
    result: Callable[[Match], Tensor | None]
    when: Callable[[Match], object] = lambda _: True


def rewritten(x: Tensor, rules: list[RewriteRule], maker: Maker) -> Tensor | None:
    """The first rule that applies decides."""
    for pattern, result, when in rules:
        if pattern.takes(x.op) and pattern.fits(x, match := Match(maker, x)) and when(match):
            return result(match)
    return None
