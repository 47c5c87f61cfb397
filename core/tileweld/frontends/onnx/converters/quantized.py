"""Quantized arithmetic."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tileweld.errors import GraphError
from tileweld.frontends.onnx.converters.windows import CONV_ATTRIBUTES, conv_lacks, conv_options, from_nhwc, to_nhwc
from tileweld.frontends.onnx.files import NUMPY_TYPES, type_name
from tileweld.frontends.onnx.node import Node, NodeInfo, converts
from tileweld.graph import ops
from tileweld.graph.dtypes import BYTES, FLOAT16, FLOAT32, FLOATS, UINT8
from tileweld.graph.ops.call import axis_of, integer
from tileweld.graph.ops.elementwise import elementwise, wide
from tileweld.graph.ops.quantized import per_axis, saturate
from tileweld.graph.primitives.rules import require_type
from tileweld.graph.tensor import Tensor


def _types_lacking(info: NodeInfo) -> Iterable[str]:
    results = BYTES if info.op_type == "QuantizeLinear" else FLOATS
    for name, allowed in (("output_dtype", results), ("precision", FLOATS)):
        if (code := info.attributes.get(name, 0)) and (code not in NUMPY_TYPES or NUMPY_TYPES[code] not in allowed):
            yield f"{name}={type_name(code)}"


def _parameters(node: Node, axis: int, block_size: int) -> tuple[Tensor, Tensor, Any]:
    """The input, the scale and the zero point, with a block's parameters repeated for each of its elements."""
    if node.value(0).dtype.itemsize > 4 or (node.has(2) and node.value(2).dtype not in (*BYTES, node[0].dtype)):
        raise GraphError("its quantized type is neither uint8 nor int8. Export the model with one of those")
    x = node[0]

    def repeated(parameter: Tensor) -> Tensor:
        if not block_size or parameter.size == 1:
            return parameter
        blocks = np.arange(x.shape[axis_of(x, axis)]) // integer(block_size, "block_size", least=1)
        return ops.gather(parameter, blocks, axis)

    return x, repeated(node[1]), repeated(node[2]) if node.has(2) else 0


# `saturate` applies only to 8-bit floats, which are refused.
@converts("QuantizeLinear", lacks=_types_lacking, shared=("saturate",))
def _quantize(
    node: Node, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0, precision: int = 0, **_: int
) -> Tensor:
    x, scale, zero_point = _parameters(node, axis, block_size)
    dtype = NUMPY_TYPES.get(output_dtype)
    if NUMPY_TYPES.get(precision, scale.dtype) != FLOAT16:
        return ops.quantize(ops.cast(x, FLOAT32), ops.cast(scale, FLOAT32), zero_point, dtype, axis)
    ratio = ops.cast(ops.cast(x, FLOAT16) / ops.cast(per_axis(scale, x, axis, "the scale"), FLOAT16), FLOAT16)
    return saturate(ops.round(wide(ratio)), zero_point, dtype, axis)


@converts("DequantizeLinear", lacks=_types_lacking)
def _dequantize(node: Node, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0) -> Tensor:
    return ops.dequantize(*_parameters(node, axis, block_size), NUMPY_TYPES.get(output_dtype), axis)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(node: Node) -> list[Tensor]:
    require_type(x := node[0], (FLOAT32,))
    low, high = ops.minimum(ops.min(x), 0), ops.maximum(ops.max(x), 0)
    span = high - low
    # The scale's last bit decides ties, and a device's division may miss it. This remainder of span / 255 is exact.
    estimate = span * (1 / 255)
    scale = ops.where(ops.equal(span, 0), 1, estimate + ((span - estimate * 256) + estimate) * (1 / 255))
    zero_point = ops.cast(elementwise("round_divide", -low, scale), UINT8)
    return [ops.quantize(x, scale, zero_point), scale, zero_point]


@converts("MatMulInteger")
def _matmul_integer(node: Node) -> Tensor:
    return ops.matmul_integer(node[0], node[1], node.get(2, 0), node.get(3, 0))


@converts("QLinearMatMul")
def _qlinear_matmul(node: Node) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = node.tensors()
    sums = ops.matmul_integer(a, b, a_zero, b_zero)
    a_scale, b_scale = per_axis(a_scale, sums, -2, "the scale"), per_axis(b_scale, sums, -1, "the scale")
    return ops.requantize(sums, wide(a_scale) * wide(b_scale) / wide(y_scale), y_zero)


@converts("ConvInteger", lacks=conv_lacks, shared=CONV_ATTRIBUTES)
def _conv_integer(node: Node, **attributes: Any) -> Tensor:
    x, w = node[0], node[1]
    y = ops.conv2d_integer(
        to_nhwc(x), to_nhwc(w), None, node.get(2, 0), node.get(3, 0), **conv_options(x, w, **attributes)
    )
    return from_nhwc(y, x.ndim)


@converts("QLinearConv", lacks=conv_lacks, shared=CONV_ATTRIBUTES)
def _qlinear_conv(node: Node, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = (node[position] for position in range(8))
    sums = ops.conv2d_integer(to_nhwc(x), to_nhwc(w), node.get(8), x_zero, w_zero, **conv_options(x, w, **attributes))
    return from_nhwc(ops.requantize(sums, x_scale * w_scale / y_scale, y_zero), x.ndim)
