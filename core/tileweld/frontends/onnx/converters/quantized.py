"""Quantized arithmetic."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tileweld.dtypes import BYTES, FLOAT16, FLOAT32, UINT8, carrier, is_float, limits
from tileweld.frontends.common.layouts import convolved
from tileweld.frontends.common.types import bits_of, rounded
from tileweld.frontends.onnx.converters.packed import block_weights
from tileweld.frontends.onnx.converters.windows import CONV_ATTRIBUTES, conv_lacks
from tileweld.frontends.onnx.node import Node, NodeInfo, Quantized, Typed, converts
from tileweld.frontends.onnx.types import NAMES, numpy_type, type_name
from tileweld.graph import ops
from tileweld.graph.ops.call import axis_of, integer
from tileweld.graph.ops.elementwise import elementwise, narrow, wide
from tileweld.graph.ops.quantized import per_axis, saturate
from tileweld.graph.primitives.rules import require_type
from tileweld.graph.tensor import Tensor

#: Fewer weights than this are dequantized when compiling.
_PACKED = 4096


def _precision_lacking(info: NodeInfo) -> Iterable[str]:
    if (code := info.attributes.get("precision", 0)) and "float" not in NAMES.get(code, ""):
        yield f"precision={type_name(code)}"


def _parameters(node: Node, axis: int, block_size: int) -> tuple[Tensor, Tensor, Any]:
    """The input, the scale and the zero point, with a block's parameters repeated for each of its elements."""
    x = node[0]

    def repeated(parameter: Tensor) -> Tensor:
        if not block_size or parameter.size == 1:
            return parameter
        blocks = np.arange(x.shape[axis_of(x, axis)]) // integer(block_size, "block_size", least=1)
        return ops.gather(parameter, blocks, axis)

    return x, repeated(node[1]), repeated(node[2]) if node.has(2) else 0


@converts("QuantizeLinear", lacks=_precision_lacking, shared=("saturate",))
def quantize_linear(
    node: Node, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0, precision: int = 0, **others: int
) -> Tensor:
    x, scale, zero_point = _parameters(node, axis, block_size)
    node.wide_type = dtype = numpy_type(output_dtype) if output_dtype else node.value(2).dtype if node.has(2) else UINT8
    half = (numpy_type(precision) if precision else scale.dtype) == FLOAT16
    x, scale = (wide(ops.cast(y, FLOAT16 if half else FLOAT32)) for y in (x, per_axis(scale, x, axis, "the scale")))
    ratio = wide(ops.cast(x / scale, FLOAT16)) if half else x * (1 / scale) if node.graph.requantizes else x / scale
    whole = ops.round(ratio) if half or node.graph.requantizes else elementwise("round_divide", x, scale)
    if dtype in BYTES:
        return saturate(whole, zero_point, dtype, axis)
    zero = ops.cast(per_axis(zero_point, x, axis, "the zero point"), FLOAT32) if node.has(2) else 0
    if is_float(dtype):
        return rounded(ratio + zero, dtype, bool(others.get("saturate", 1)))
    return ops.cast(ops.clip(whole + zero, int(limits(dtype).min), int(limits(dtype).max)), carrier(dtype))


def _kept_packed(node: Node, axis: int, block_size: int) -> Tensor:
    """Constant weights, as rows along which the scales change by block, or not at all."""
    codes, scales = node.array(0), node.array(1)
    zeros: Any = node.array(2).astype(np.int16) if node.has(2) else np.zeros(scales.shape, np.int16)
    axis = axis_of(node[0], axis) if scales.size > 1 else 0
    others = [at for at in range(codes.ndim) if at != axis]
    blocked = scales.size > 1 and block_size > 0
    order = [*others, axis] if blocked else [axis, *others]
    turned, offset = codes.transpose(order), -int(limits(codes.dtype).min)
    rows = turned.reshape((-1, turned.shape[-1]) if blocked else (len(turned), -1))
    scales, zeros = (
        each.transpose(order).reshape(len(rows), -1)
        if blocked
        else np.broadcast_to(each.reshape(-1, 1), (len(rows), 1))
        for each in (scales, (zeros.reshape(scales.shape) + offset).astype(UINT8))
    )
    block = block_size if blocked else rows.shape[1]
    weights = block_weights(rows.astype(np.int16) + offset, bits_of(codes.dtype), scales, zeros, block)
    return ops.permute(ops.reshape(weights, turned.shape), np.argsort(order).tolist())


@converts("DequantizeLinear")
def dequantize_linear(node: Node, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0) -> Typed:
    (q, scale, zero), source = _parameters(node, axis, block_size), node.value(0).dtype
    dtype = numpy_type(output_dtype) if output_dtype else node.value(1).dtype
    if is_float(source):
        centred = q - per_axis(zero, q, axis, "the zero point") if node.has(2) else q
        return Typed(narrow(centred * wide(per_axis(scale, q, axis, "the scale")), carrier(dtype)), dtype)
    y, origin = ops.dequantize(q, scale, zero, carrier(dtype), axis), None
    if q.dtype in BYTES and scale.ndim <= 1 and not block_size:
        origin = Quantized(q, scale, zero, None if scale.size == 1 else axis_of(q, axis))
    if node.on_host and q.dtype in BYTES and q.ndim > 1 and q.size >= _PACKED and (block_size or scale.ndim <= 1):
        y = narrow(wide(_kept_packed(node, axis, block_size)), carrier(dtype))
    return Typed(y, dtype, origin)


def integer_product(
    node: Node, left: Callable[[Tensor], Tensor], right: Callable[[Tensor], Tensor], output_axis: int
) -> Tensor | None:
    """The product of two dequantized operands, from their bytes. `left` and `right` arrange those."""
    if (pair := node.quantized_operands(output_axis)) is None or pair[1].codes.ndim < 2:
        return None
    a, b = pair
    # Beyond this depth, int32 might not hold the sum.
    if (lhs := left(a.codes)).shape[-1] > 2**31 // 255**2:
        return None
    sums = ops.matmul_integer(lhs, right(b.codes), a.zero_point, b.zero_point)
    return narrow(ops.cast(sums, FLOAT32) * (wide(ops.reshape(a.scale, ())) * wide(b.scale)), node[0].dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(node: Node) -> list[Tensor]:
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
    planar = functools.partial(ops.conv2d_integer, input_zero_point=node.get(2, 0), weight_zero_point=node.get(3, 0))
    return convolved(node[0], node[1], planar, node.get(2, 0), **attributes)


@converts("QLinearConv", lacks=conv_lacks, shared=CONV_ATTRIBUTES)
def _qlinear_conv(node: Node, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = (node[position] for position in range(8))

    def planar(image: Tensor, weights: Tensor, **options: Any) -> Tensor:
        sums = ops.conv2d_integer(image, weights, node.get(8), x_zero, w_zero, **options)
        return ops.requantize(sums, x_scale * w_scale / y_scale, y_zero)

    return convolved(x, w, planar, x_zero, **attributes)
