"""The operators that ONNX Runtime's quantizers write."""

from typing import Any

import numpy as np

from tileweld.dtypes import FLOAT32, UINT8, limits
from tileweld.errors import GraphError
from tileweld.frontends.common.layouts import average_pool
from tileweld.frontends.common.types import bits_of
from tileweld.frontends.onnx.converters.packed import block_weights, unpacked
from tileweld.frontends.onnx.converters.quantized import dequantize_linear, dynamic_quantize, quantize_linear
from tileweld.frontends.onnx.converters.runtime_layers import MS, without
from tileweld.frontends.onnx.converters.windows import POOL_ATTRIBUTES
from tileweld.frontends.onnx.node import Node, Typed, converts, one_of
from tileweld.graph import ops
from tileweld.graph.ops.call import axis_of, integer
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.tensor import Tensor

converts(MS + "QuantizeLinear", shared=("saturate",))(quantize_linear)
converts(MS + "DequantizeLinear")(dequantize_linear)


def _real(node: Node, at: int) -> Tensor:
    """The input at that position, which its scale and zero point follow."""
    return ops.dequantize(node[at], node[at + 1], node.get(at + 2, 0))


def _quantized(node: Node, y: Tensor, at: int, like: int = 0) -> Tensor:
    return ops.quantize(y, node[at], node.get(at + 1, 0), node[at + 1 if node.has(at + 1) else like].dtype)


@converts(MS + "QLinearAdd", MS + "QLinearMul")
def _binary(node: Node) -> Tensor:
    combine = ops.add if node.info.op_type == "QLinearAdd" else ops.multiply
    return _quantized(node, combine(_real(node, 0), _real(node, 3)), 6)


@converts(MS + "QLinearSigmoid", MS + "QLinearLeakyRelu")
def _unary(node: Node, *, alpha: float = 0.01) -> Tensor:
    x = _real(node, 0)
    return _quantized(node, ops.sigmoid(x) if node.info.op_type == "QLinearSigmoid" else ops.leaky_relu(x, alpha), 3)


@converts(MS + "QLinearSoftmax")
def _softmax(node: Node, *, opset: int, axis: int = -1) -> Tensor:
    x = _real(node, 0)
    return _quantized(node, ops.softmax(x, axis if opset >= 13 else range(axis_of(x, axis), x.ndim)), 3)


@converts(MS + "QLinearReduceMean")
def _mean(node: Node, *, axes: tuple[int, ...], keepdims: int = 1) -> Tensor:
    return _quantized(node, ops.mean(_real(node, 0), axes, bool(keepdims)), 3)


@converts(
    MS + "QLinearGlobalAveragePool",
    MS + "QLinearAveragePool",
    shared=(*POOL_ATTRIBUTES, "ceil_mode", "count_include_pad"),
)
def _pool(node: Node, *, channels_last: int = 0, **attributes: Any) -> Tensor:
    x = _real(node, 0)
    x = ops.permute(x, (0, -1, *range(1, x.ndim - 1))) if channels_last else x
    y = average_pool(x, **attributes) if attributes else ops.mean(x, range(2, x.ndim), keepdims=True)
    return _quantized(node, ops.permute(y, (0, *range(2, y.ndim), 1)) if channels_last else y, 3)


@converts(MS + "QLinearConcat")
def _concat(node: Node, *, axis: int) -> Tensor:
    return _quantized(node, ops.concat([_real(node, at) for at in range(2, len(node.values), 3)], axis), 0, 2)


@converts(MS + "QLinearWhere")
def _where(node: Node) -> Tensor:
    return _quantized(node, ops.where(node[0], _real(node, 1), _real(node, 4)), 7, 1)


@converts(MS + "QGemm")
def _gemm(node: Node, *, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor:
    a, b = (ops.permute(node[at], (1, 0) if turned else (0, 1)) for at, turned in ((0, transA), (3, transB)))
    sums = ops.matmul_integer(a, b, node.get(2, 0), node.get(5, 0))
    sums, scale = sums + node[6] if node.has(6) else sums, node[1] * node[4] * alpha
    return ops.requantize(sums, scale / node[7], node.get(8, 0)) if node.has(7) else ops.dequantize(sums, scale)


def _to_float(a: Tensor, a_scale: Tensor, a_zero: Any, b: Tensor, b_scale: Tensor, b_zero: Any, bias: Any) -> Tensor:
    y = ops.cast(ops.matmul_integer(a, b, a_zero, b_zero), FLOAT32) * (wide(a_scale) * wide(b_scale))
    return narrow(y if bias is None else y + wide(bias), b_scale.dtype)


@converts(MS + "MatMulIntegerToFloat")
def _matmul_to_float(node: Node) -> Tensor:
    return _to_float(node[0], node[2], node.get(4, 0), node[1], node[3], node.get(5, 0), node.get(6))


@converts(MS + "DynamicQuantizeMatMul")
def _dynamic_matmul(node: Node) -> Tensor:
    a, scale, zero = dynamic_quantize(node)
    return _to_float(a, scale, zero, node[1], node[2], node.get(3, 0), node.get(4))


def _block_zeros(node: Node, at: int, rows: int, blocks: int, bits: int) -> Any:
    if not node.has(at):
        return np.full((rows, blocks), 1 << bits - 1, UINT8)
    zeros = node.array(at).reshape(rows, -1)
    return unpacked(zeros, bits)[:, :blocks] if zeros.dtype == UINT8 else zeros.astype(FLOAT32)


# `accuracy_level` allows less accuracy, and asks for none.
@converts(
    MS + "MatMulNBits",
    by_value=(1, 2, 3, 4),
    lacks=without(6, bits=(2, 4, 8), weight_prepacked=(0,)),
    shared=("accuracy_level", "weight_prepacked"),
)
def _matmul_bits(node: Node, *, K: int, N: int, block_size: int, bits: int = 4, **_: int) -> Tensor:
    rows, blocks = integer(N, "N", least=1), -(-K // integer(block_size, "block_size", least=1))
    if node.array(1).size * 8 != rows * blocks * block_size * bits or node.array(2).size != rows * blocks:
        raise GraphError(f"its weights and scales don't hold {N} rows of {K} in blocks of {block_size}")
    codes, scales = node.array(1).reshape(rows, -1), node.array(2).reshape(rows, blocks)
    zeros, a = _block_zeros(node, 3, rows, blocks, bits), node[0]
    if node.has(4):
        # Each column names its block. Sorting the columns by that makes the blocks consecutive.
        order = np.argsort(node.array(4)[:K], kind="stable")
        if (node.array(4)[order] != np.arange(K) // block_size).any():
            raise GraphError("its g_idx doesn't give each block the same number of columns")
        a = ops.gather(a, order, -1)
        weights = block_weights(unpacked(codes, bits)[:, order], bits, scales, zeros, block_size)
    else:
        weights = block_weights(codes, bits, scales, zeros, block_size, packed=K)
    y = a @ ops.permute(weights, (1, 0))
    return y + node[5] if node.has(5) else y


@converts(MS + "GatherBlockQuantized", by_value=(0, 2, 3), lacks=one_of(bits=(2, 4, 8)))
def _gather_blocks(
    node: Node, *, gather_axis: int = 0, quantize_axis: int = 1, block_size: int = 128, bits: int = 4
) -> Typed:
    axis = axis_of(node.value(0), quantize_axis)  # type: ignore[arg-type]
    data, scales = (np.moveaxis(node.array(at), axis, -1) for at in (0, 2))
    lead, scales, block = data.shape[:-1], scales.reshape(-1, scales.shape[-1]), integer(block_size, "block_size", 1)
    if data.dtype == UINT8:
        zeros, columns = _block_zeros(node, 3, *scales.shape, bits), data.shape[-1] * 8 // bits
        table = block_weights(data.reshape(len(scales), -1), bits, scales, zeros, block, packed=columns)
    else:
        offset = -int(limits(data.dtype).min)
        zeros = np.moveaxis(node.array(3), axis, -1).astype(int) if node.has(3) else np.zeros(scales.shape, int)
        codes, zeros = (each.reshape(len(scales), -1) + offset for each in (data.astype(np.int16), zeros))
        table = block_weights(codes, bits_of(data.dtype), scales, zeros.astype(UINT8), block)
    order = [*range(axis), len(lead), *range(axis, len(lead))]
    return Typed(ops.gather(ops.permute(ops.reshape(table, (*lead, -1)), order), node[1], gather_axis), scales.dtype)
