"""uint32, whose bits an int32 holds. Moving, adding and multiplying those is the same; these operators differ."""

from dataclasses import replace
from typing import Any

from tileweld.dtypes import INT32
from tileweld.frontends.common.types import SIGN, UINT32
from tileweld.frontends.onnx.node import Converter, Node, Typed
from tileweld.graph import ops
from tileweld.graph.ops.checks import divisor, required
from tileweld.graph.ops.integers import unsigned_shift
from tileweld.graph.tensor import Tensor

#: They depend on the order alone, which flipping the top bit makes that of int32.
_ORDERED = "ArgMax ArgMin Clip Greater GreaterOrEqual Less LessOrEqual Max Min ReduceMax ReduceMin TopK".split()  # noqa: SIM905
_SIGNED = "Pow ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean Resize".split()  # noqa: SIM905


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    guess = ops.where(b < 0, 0, unsigned_shift(a, 1) / b << 1)
    return guess + ops.cast((a - guess * b ^ SIGN >= b ^ SIGN) & ops.not_equal(b, 0), INT32)


def converted(node: Node, converter: Converter) -> Any:
    op_type, attributes = node.info.op_type, node.info.attributes
    if node.on_host or all(value is None or value.dtype != UINT32 for value in node.values):
        return converter.convert(node, **attributes)
    match op_type:
        case "Abs" | "PRelu":
            return node.value(0)
        case "Sign":
            return ops.cast(ops.not_equal(node[0], 0), INT32)
        case "Div":
            return _quotient(node[0], divisor(node[1], node.info.label))
        case "Mod":
            return node[0] - _quotient(node[0], divisor(node[1], node.info.label)) * node[1]
        case "ReduceL1":
            node.info = replace(node.info, op_type="ReduceSum")
    ordered = op_type in _ORDERED or attributes.get("reduction") in ("max", "min")
    if ordered or op_type in _SIGNED:
        message = f"{node.info.label}: it takes uint32 values only below 2³¹. Pass smaller ones"
        for at, value in enumerate(node.values):
            if value is not None and value.dtype == UINT32:
                x = node[at] ^ SIGN if ordered else required(node[at], node[at] >= 0, message)
                node.values[at] = replace(value, array=None, tensor=x)
    made: Any = converter.convert(node, **attributes)
    if not ordered or node.wide_type != UINT32:
        return made
    first, *rest = made if isinstance(made, list | tuple) else [made]
    return [Typed(first ^ SIGN, UINT32) if first.dtype == INT32 else first, *rest]
