"""What the definition of a public operator is written with."""

import functools
import operator as builtin
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tileweld.dtypes import FLOAT32, INT32, INT64, is_float
from tileweld.errors import GraphError, LimitError
from tileweld.graph import arrays
from tileweld.graph.primitives import Cast, Constant, Iota, WideIota
from tileweld.graph.sizes import Size, noting
from tileweld.graph.tensor import MAX_NODES, Op, Origin, Shape, Tensor, derive
from tileweld.memo import borrowed

#: A tensor, or a number or array that becomes a constant of the other operand's type.
Operand = Tensor | ArrayLike
Axes = int | Sequence[int]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)
_unrounded = ContextVar("unrounded", default=False)


@contextmanager
def acting_as(origin: Origin, label: str = "") -> Iterator[None]:
    """Gives one origin to all that is made within, by whichever operators, and puts its name before any error."""
    where = f"{label or origin.operator} at {origin.line}" if origin.line else label or origin.operator
    scope = origin.scope
    token, notes = _origin.set(origin), noting.set(None if scope is None or scope.sealed else (scope.guards, where))
    try:
        yield
    except (GraphError, LimitError) as error:
        error.args = (f"{label or origin.operator}: {error}",)
        raise
    except MemoryError as error:
        raise LimitError(f"{where}: the host is out of memory ({error}). Split the tensor") from None
    except (TypeError, ValueError) as error:
        error.add_note(where)
        raise
    finally:
        _origin.reset(token)
        noting.reset(notes)


@contextmanager
def float64_constants(wanted: bool) -> Iterator[None]:
    """For tensors that only the reference will evaluate: their float32 constants keep all 64 bits."""
    token = _unrounded.set(wanted)
    try:
        yield
    finally:
        _unrounded.reset(token)


def _callers_line() -> str:
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def operator(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes a public operator. Those that it calls in turn act on its behalf."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        given = [
            item
            for value in (*args, *kwargs.values())
            for item in (value if isinstance(value, list | tuple) else (value,))
            if isinstance(item, Tensor)
        ]
        if not given:
            raise GraphError(f"{function.__name__}: no argument is a tensor. Make one with Graph.input or .constant")
        if _origin.get() is not None:
            return function(*args, **kwargs)
        with acting_as(Origin(function.__name__, given[0].origin.scope, line=_callers_line())):
            if stranger := [x for x in given if x.origin.scope is not given[0].origin.scope]:
                raise GraphError(f"{given[0]} and {stranger[0]} belong to different graphs. Build both in one Graph")
            return function(*args, **kwargs)

    return call


def apply(op: Op, *inputs: Tensor, name: str = "") -> Tensor:
    origin = _origin.get()
    assert origin is not None, "primitives are applied by operators"
    for x in inputs:
        if x.origin.scope is not origin.scope:
            raise GraphError(f"{x} belongs to another graph. Build all of its tensors in one Graph")
    if origin.scope is not None:
        origin.scope.nodes += 1
        if origin.scope.nodes > MAX_NODES:
            raise LimitError(f"a graph can have at most {MAX_NODES:,} nodes. Split it into several programs")
    return derive(op, inputs, origin, name)


def iota(shape: Shape, start: Any, step: int, dtype: np.dtype) -> Tensor:
    """`start + i * step`, where the shape or the start is symbolic."""
    if dtype == INT64 or is_float(dtype):
        numbers = apply(WideIota(shape, start, step))
    else:
        numbers = apply(Iota(shape, start, step))
    return numbers if numbers.dtype == dtype else apply(Cast(dtype), numbers)


def constant(value: Any, dtype: np.dtype | None = None, name: str = "", copy: bool = True) -> Tensor:
    """With `copy` it has memory of its own, so that later changes to `value` don't reach it."""
    if isinstance(value, Size):
        return iota((), value, 1, INT32 if dtype is None else dtype)
    what = f"the constant {name!r}" if name else "a constant operand"
    given = (
        value
        if isinstance(value, np.ndarray) and dtype is not None and value.dtype == dtype
        else arrays.numeric(value, what)
    )
    dtype = arrays.natural_type(given) if dtype is None else dtype
    if _unrounded.get() and dtype == FLOAT32:
        return apply(Constant(given.astype(np.float64), widened=True), name=name)
    array = arrays.convert(given, dtype, what)
    if array is given:
        array = array.copy() if copy else borrowed(array)
    return apply(Constant(array), name=name)


def tensor(value: Operand, dtype: np.dtype | None = None) -> Tensor:
    return value if isinstance(value, Tensor) else constant(value, dtype)


def operands(*values: Operand) -> list[Tensor]:
    """Gives numbers and arrays the type of the first tensor among them."""
    dtype = next((value.dtype for value in values if isinstance(value, Tensor)), None)
    if dtype is None:
        dtype = arrays.natural_type(np.empty(0, np.result_type(*(arrays.numeric(v, "an operand") for v in values))))
    return [tensor(value, dtype) for value in values]


def is_zero(x: Tensor) -> bool:
    return isinstance(x.op, Constant) and not x.op.value.any()


def integer(value: Any, what: str, least: int | None = None) -> int:
    try:
        number = builtin.index(value)
    except TypeError:
        raise GraphError(f"{what} must be an integer, but is {value!r}") from None
    if least is not None and number < least:
        raise GraphError(f"{what} must be at least {least}, but is {number}")
    return number


def size(value: Any, what: str = "a size", least: int | None = None) -> Any:
    """An integer that may be symbolic. It then makes sure of `least` only when the graph runs."""
    return value if isinstance(value, Size) and (least is None or value >= least) else integer(value, what, least)


def sizes(value: Any, least: int | None = None) -> tuple[int, ...]:
    return tuple(size(item, least=least) for item in (value if is_sequence(value) else (value,)))


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim > 0)


def integers(value: Any, what: str, count: int | None = None, least: int | None = None) -> tuple[int, ...]:
    """Reads a sequence of integers. A single one stands for `count` equal ones."""
    items = tuple(value) if is_sequence(value) else (value,) * (1 if count is None else count)
    if count is not None and len(items) != count:
        raise GraphError(f"{what} must be one integer or {count}, but is {value!r}")
    return tuple(integer(item, what, least) for item in items)


def real(value: Any, what: str) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise GraphError(f"{what} must be a number, but is {value!r}")
    return float(value)


def choice(value: Any, what: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise GraphError(f"{what} must be one of {', '.join(map(repr, choices))}, but is {value!r}")
    return value


def axis_of(x: Tensor, axis: Any) -> int:
    axis = integer(axis, "the axis")
    if not -x.ndim <= axis < x.ndim:
        raise GraphError(f"axis {axis} is out of range for {x}, which has {x.ndim} axes")
    return axis % x.ndim


def axes_of(x: Tensor, axes: Axes | None) -> tuple[int, ...]:
    """Distinct axes in the order given. None means all."""
    if axes is None:
        return tuple(range(x.ndim))
    found = tuple(axis_of(x, axis) for axis in integers(axes, "the axis"))
    if len(set(found)) != len(found):
        raise GraphError(f"the axes {axes} name an axis of {x} twice")
    return found
