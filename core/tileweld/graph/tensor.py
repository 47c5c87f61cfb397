"""Tensors, and the computation that names some of them as inputs and outputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tileweld.errors import GraphError, LimitError
from tileweld.graph.sizes import Guard, Size, Unknown

#: A size may be a `Size`, which acts as an int.
Shape = tuple[int, ...]
Array = NDArray[Any]

MAX_RANK = 8
#: Kernels index with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1
#: Elements of a table that is computed on the host while a graph is built, such as the pixels that a resize reads.
MAX_TABLE = 2**27
#: Primitives in one graph. A public operator makes from one to a few dozen.
MAX_NODES = 500_000
#: The name of a last input that a Program feeds itself, for random numbers: a random int32, and the number of the run.
RUN_STATE = "\0run"
#: The name of the input that has the live lengths, in a graph that is compiled for all of them.
LENGTHS = "\0lengths"
FLAG_SEPARATOR = "\0"


class Op(Protocol):
    """A primitive: a frozen, hashable value whose `repr` tells it from every other. Public operators are made of these.

    Fusion and the kernels know only primitives.
    """

    @property
    def KEY(self) -> str:
        """Formatted with the fields, this names it in stored tuning results. So once released, it never changes."""

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        """Validates the inputs, and gives the result's shape and type."""

    def reference(self, *inputs: Array) -> Array:
        """Computes the result in NumPy. Floats stay in the width that they come in, whatever the tensors' types."""


@dataclass(eq=False)
class Scope:
    """Stands for a `Graph` in its tensors. It refers to none of them, so dropping a graph frees its weights at once."""

    nodes: int = 0
    #: What its operators took for granted of symbolic sizes, each with the first one that did.
    guards: dict[Guard, str] = field(default_factory=dict)
    #: Whether its guards are settled, so that no operator may add one.
    sealed: bool = False


@dataclass(frozen=True, eq=False)
class Origin:
    """One call of a public operator, such as "softmax". All the primitives that it made share it."""

    operator: str
    scope: Scope | None = field(default=None, repr=False)
    #: What a model file calls its result.
    result: str = ""
    #: The file and line of the user's call.
    line: str = ""


_serials = itertools.count()


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A value in a graph: the result of `op` on `inputs`. `==` compares identities; `tw.equal` compares elements."""

    op: Op
    inputs: tuple[Tensor, ...]
    shape: Shape
    dtype: np.dtype
    origin: Origin
    name: str = ""
    #: Grows with each tensor made, so sorting by it puts inputs before their users.
    serial: int = field(default_factory=_serials.__next__, init=False)

    #: Makes `array + tensor` call `Tensor.__radd__`.
    __array_ufunc__ = None
    __iter__ = None

    if TYPE_CHECKING:  # `graph.ops.overloads` defines these.

        def __add__(self, other: Any) -> Tensor: ...
        def __neg__(self) -> Tensor: ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __add__
        __matmul__ = __rmatmul__ = __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __add__
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __add__
        __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = __add__
        __abs__ = __invert__ = __neg__

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy gets a new serial, since those of another process mean nothing here."""
        return Tensor, (self.op, self.inputs, self.shape, self.dtype, self.origin, self.name)

    def __bool__(self) -> bool:
        raise GraphError(f"{self} has no value until the graph runs, so Python can't branch on it. Use tw.where")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        label = repr(self.name) if self.name else f"<{self.origin.operator}>"
        return f"{label} ({self.dtype}, shape {self.shape})"


def derive(op: Op, inputs: Iterable[Tensor], origin: Origin, name: str = "") -> Tensor:
    """Applies a primitive on behalf of an operator call. Rewrites use it to keep a tensor's origin."""
    inputs = tuple(inputs)
    shape, dtype = op.infer(*inputs)
    # What may be attention's scores is judged when it is compiled, since those never reach memory.
    scores = getattr(op, "may_score", False) and len(shape) > 2
    check_limits((1,) * len(shape) if scores or any(is_oversized(x.shape) for x in inputs) else shape)
    return Tensor(op, inputs, shape, dtype, origin, name)


def _elements(shape: Shape) -> int:
    return math.prod([extent or 1 for extent in shape if not isinstance(extent, Size)])


def is_oversized(shape: Shape) -> bool:
    return len(shape) > 2 and _elements(shape) > MAX_ELEMENTS


def check_limits(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise LimitError(f"shape {shape} has rank {len(shape)}, and the limit is {MAX_RANK}. Merge neighbouring axes")
    if (size := _elements(shape)) > MAX_ELEMENTS:
        raise LimitError(f"shape {shape} has {size:,} elements, and the limit is {MAX_ELEMENTS:,}. Split the tensor")


def check_table(*shape: int) -> None:
    if (size := math.prod(shape)) > MAX_TABLE:
        raise LimitError(f"it needs a table of {size:,} elements, and the limit is {MAX_TABLE:,}. Split the tensor")


def counting(count: int) -> Array:
    """0 to `count` - 1, as the start of a table."""
    check_table(count)
    return np.arange(count)


def ancestors(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Lists the tensors and all that they depend on, inputs before their users."""
    seen = set(tensors)
    stack = list(seen)
    while stack:
        for source in stack.pop().inputs:
            if source not in seen:
                seen.add(source)
                stack.append(source)
    return sorted(seen, key=lambda tensor: tensor.serial)


@dataclass(frozen=True)
class Check:
    """A run fails with `message` if the bool tensor `failed`, of one element, comes out true.

    Checks that have been joined have an element each, and `FLAG_SEPARATOR` between their messages.
    """

    failed: Tensor
    message: str


@dataclass(frozen=True)
class Computation:
    """A graph as it stood when it was compiled: what the later stages take and rewrite."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    checks: tuple[Check, ...] = ()
    #: Outputs that reach the host in another type than their tensor's, by name.
    host_types: dict[str, np.dtype] = field(default_factory=dict)
    #: The same for inputs whose range isn't that of the type that holds them, such as int16 and uint32.
    input_types: dict[str, np.dtype] = field(default_factory=dict)
    guards: dict[Guard, str] = field(default_factory=dict)
    #: What its `LiveSize`s are made of, in the order of the input `LENGTHS`.
    lengths: tuple[Unknown, ...] = ()
    #: Whether its int64 inputs take only values that fit an int32. Each run makes sure of that.
    narrow_inputs: bool = False
    #: Whether its int64 outputs take two words even where one would do, so that all such arrays lie alike.
    wide_outputs: bool = False
    #: Whether checks that turn out to be one keep all their messages, a line for each, to tell what is spoilt.
    blames: bool = False
    #: The inputs that an output of the same shape and type may take the memory of. Such a run can't be repeated.
    spent: frozenset[str] = frozenset()
    #: Once it is legalized: the shapes of the int64 inputs and outputs whose tensors are their words, two by two.
    paired_inputs: dict[str, Shape] = field(default_factory=dict)
    paired_outputs: dict[str, Shape] = field(default_factory=dict)

    @property
    def results(self) -> tuple[Tensor, ...]:
        """All that a run must compute: the outputs, then the checks."""
        return (*self.outputs.values(), *(check.failed for check in self.checks))

    def rewritten(self, new: Callable[[Tensor], Tensor]) -> Computation:
        """With another tensor for each of its results."""
        outputs = {name: new(x) for name, x in self.outputs.items()}
        checks = tuple(replace(check, failed=new(check.failed)) for check in self.checks)
        return replace(self, outputs=outputs, checks=checks)
