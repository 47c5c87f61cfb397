"""Shape arithmetic on symbolic sizes. A node that isn't listed here takes their values, or runs on the device."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tileweld.dtypes import BOOL, FLOAT32, INT32, INT64
from tileweld.errors import GraphError
from tileweld.frontends.onnx.node import NodeInfo, OnnxValue
from tileweld.frontends.onnx.types import CODES
from tileweld.graph.ops.ratios import combined, is_symbolic, rounded
from tileweld.graph.sizes import Size, larger, noting, smaller
from tileweld.graph.tensor import MAX_RANK, Array

#: The operators that only move the elements of these inputs.
_MOVES = {
    **dict.fromkeys(("Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze"), slice(1)),
    **dict.fromkeys(("Identity", "Tile", "Transpose", "Unsqueeze"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": lambda *sizes: sum(sizes),
    "Div": lambda a, b: a // b if (a >= 0) == (b > 0) else -(-a // b),
    "Max": lambda *sizes: functools.reduce(larger, sizes),
    "Min": lambda *sizes: functools.reduce(smaller, sizes),
    "Mod": operator.mod,
    "Mul": lambda *sizes: math.prod(sizes),
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_REDUCTIONS = {"ReduceMax": "Max", "ReduceMin": "Min", "ReduceProd": "Mul", "ReduceSum": "Add"}
_IN_FLOATS = {"Add": operator.add, "Div": operator.truediv, "Mul": operator.mul, "Sub": operator.sub}
_CASTS = {CODES[dtype.name]: dtype for dtype in (INT32, INT64, FLOAT32)}
_COMPARISONS = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}


def of_sizes(sizes: Any, dtype: np.dtype = INT64) -> OnnxValue:
    array = np.array(sizes, object)
    return OnnxValue(dtype, array if any(map(is_symbolic, array.flat)) else array.astype(dtype))


def computed(
    info: NodeInfo,
    inputs: Sequence[OnnxValue | None],
    on_host: Callable[[list[OnnxValue | None]], list[OnnxValue]],
    deciding: bool,
) -> list[OnnxValue] | None:
    """The results of a node whose inputs are all arrays or sizes. `on_host` converts it for arrays.

    Unless they are `deciding` a shape, what would need a guard is left to the device, as the smaller of two Dims is.
    """
    kind, present = info.op_type, [value for value in inputs if value is not None]
    arrays: list[Array] = [value.on_host().astype(object) if value.sizes is None else value.sizes for value in present]
    dtype = present[-1 if kind == "Where" else 0].dtype
    if kind in _MOVES:
        moved = range(len(inputs))[_MOVES[kind]]
        if any(value.sizes is not None for at, value in enumerate(present) if at not in moved):
            return None
        # The converter moves each element's number, which then finds the size.
        table, numbered = np.concatenate([arrays[at].ravel() for at in moved]), list(inputs)
        starts = np.cumsum([0, *(arrays[at].size for at in moved)])
        for at, start in zip(moved, starts, strict=False):
            numbered[at] = OnnxValue(INT64, np.arange(start, start + arrays[at].size).reshape(arrays[at].shape))
        return [of_sizes(table[result.on_host()], dtype) for result in on_host(numbered)]
    target = _CASTS.get(info.attributes["to"]) if kind == "Cast" else None
    if target is not None and (dtype != FLOAT32 or target == FLOAT32):
        return [replace(present[0], dtype=target, tensor=None)]
    if dtype == FLOAT32:
        # Rounding keeps the order of whole numbers, so their extreme is that of the integers.
        if _REDUCTIONS.get(kind, kind) not in ("Max", "Min") or not all(_is_whole(x) for a in arrays for x in a.flat):
            return _in_floats(kind, arrays, target)
        arrays = [np.array(np.frompyfunc(_as_integer, 1, 1)(array), object) for array in arrays]
    if (
        kind in _REDUCTIONS
        and arrays[0].ndim == 1
        and arrays[0].size <= MAX_RANK
        and not info.attributes.get("noop_with_empty_axes")
    ):
        shape = (1,) if info.attributes.get("keepdims", 1) else ()
        kind, arrays = _REDUCTIONS[kind], [np.full(shape, size, object) for size in arrays[0]]
    if (function := _ARITHMETIC.get(kind) or _COMPARISONS.get(kind)) is None or info.attributes.get("fmod"):
        return None
    token = noting.set(noting.get() if deciding else None)
    try:
        return [of_sizes(np.frompyfunc(function, len(arrays), 1)(*arrays), BOOL if kind in _COMPARISONS else dtype)]
    except GraphError:
        return None
    finally:
        noting.reset(token)


def _is_whole(number: Any) -> bool:
    return isinstance(number, Size | int) or (isinstance(number, float) and number.is_integer())


def _as_integer(number: Any) -> Any:
    return int(number) if isinstance(number, float) else number


def _in_floats(kind: str, arrays: Sequence[Array], target: np.dtype | None) -> list[OnnxValue] | None:
    """`target` is the type of a cast."""
    if kind in _IN_FLOATS:
        combine = np.frompyfunc(lambda a, b: combined(_IN_FLOATS[kind], a, b, FLOAT32), 2, 1)
        return [of_sizes(combine(*arrays), FLOAT32)]
    if kind not in ("Floor", "Ceil") and target is None:
        return None
    whole = [rounded(x, "trunc" if kind == "Cast" else kind.lower(), FLOAT32) for x in arrays[0].flat]
    if any(size is None for size in whole):
        return None
    return [of_sizes(np.array(whole, object).reshape(arrays[0].shape), FLOAT32 if target is None else target)]
