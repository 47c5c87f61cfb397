"""uint32 and uint64, whose bits a signed tensor holds. Moving, adding and multiplying are the same; these differ."""

from dataclasses import replace
from typing import Any

from tileweld.dtypes import BOOL, UINT32, UINT64, extremes
from tileweld.frontends.onnx.node import Converter, Node, Typed
from tileweld.graph import ops
from tileweld.graph.ops.checks import divisor, required
from tileweld.graph.ops.integers import unsigned_shift
from tileweld.graph.tensor import Tensor

#: They depend on the order alone, which flipping the top bit makes the signed one.
_ORDERED = "ArgMax ArgMin Clip Greater GreaterOrEqual Less LessOrEqual Max Min ReduceMax ReduceMin TopK".split()  # noqa: SIM905
_SIGNED = "Pow ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean Resize".split()  # noqa: SIM905


def _flipped(x: Tensor) -> Tensor:
    return x ^ extremes(x.dtype)[0]


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    guess = ops.where(b < 0, 0, unsigned_shift(a, 1) / b << 1)
    return guess + ops.cast((_flipped(a - guess * b) >= _flipped(b)) & ops.not_equal(b, 0), a.dtype)


def converted(node: Node, converter: Converter) -> Any:
    op_type, attributes = node.info.op_type, node.info.attributes
    unsigned = {at: value for at, value in enumerate(node.values) if value and value.dtype in (UINT32, UINT64)}
    if node.on_host or not unsigned:
        return converter.convert(node, **attributes)
    match op_type:
        case "Abs" | "PRelu":
            return node.value(0)
        case "Sign":
            return ops.cast(ops.not_equal(node[0], 0), node[0].dtype)
        case "Div":
            return _quotient(node[0], divisor(node[1], node[0], node.info.label))
        case "Mod":
            return node[0] - _quotient(node[0], divisor(node[1], node[0], node.info.label)) * node[1]
        case "ReduceL1":
            node.info = replace(node.info, op_type="ReduceSum")
    ordered = op_type in _ORDERED or attributes.get("reduction") in ("max", "min")
    if ordered or op_type in _SIGNED:
        for at, value in unsigned.items():
            message = f"{node.info.label}: it takes {value.dtype} values only below half their range. Pass smaller ones"
            x = _flipped(node[at]) if ordered else required(node[at], node[at] >= 0, message)
            node.values[at] = replace(value, array=None, tensor=x)
    made: Any = converter.convert(node, **attributes)
    if not ordered or 0 not in unsigned or node.wide_type != unsigned[0].dtype:
        return made
    first, *rest = made if isinstance(made, list | tuple) else [made]
    return [first if first.dtype == BOOL else Typed(_flipped(first), node.wide_type), *rest]
