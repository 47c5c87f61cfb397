"""Products, the normalizations and Resize."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from tileweld.dtypes import FLOAT32, is_float
from tileweld.errors import GraphError
from tileweld.frontends.onnx.converters.quantized import integer_product
from tileweld.frontends.onnx.node import Node, NodeInfo, Result, Typed, converts, one_of
from tileweld.graph import ops
from tileweld.graph.ops import call
from tileweld.graph.ops.call import axes_of, axis_of, constant, integer
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.ops.reductions import moments, scale_and_shift
from tileweld.graph.ops.resampling import COORDINATES, ROUNDINGS, Sampling, Stretch, resample, scaled
from tileweld.graph.ops.shapes import along, positions
from tileweld.graph.primitives import Broadcast
from tileweld.graph.primitives.rules import require_rank
from tileweld.graph.tensor import Tensor


@converts("MatMul")
def _matmul(node: Node) -> Tensor:
    y = integer_product(node, lambda x: x, lambda x: x, node[1].ndim - 1)
    return node[0] @ node[1] if y is None else y


@converts("Det")
def _determinant(node: Node) -> Tensor:
    """Gaussian elimination, with the largest pivot of each column."""
    x = node[0]
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise GraphError(f"{x} must hold square matrices")
    rest, total = ops.reshape(wide(x), (math.prod(x.shape[:-2]), *x.shape[-2:])), constant([[[1.0]]])
    while size := rest.shape[1]:
        best = ops.argmax(abs(rest[:, :, :1]), 1, keepdims=True)
        row = ops.take_along_axis(rest, ops.broadcast_to(best, (rest.shape[0], 1, size)), 1)
        pivot, others = row[:, :, :1], ops.where(ops.equal(best, positions(size, 1, 3)), rest[:, :1], rest)[:, 1:]
        total *= ops.where(best > 0, -pivot, pivot)
        rest = others[:, :, 1:] - others[:, :, :1] / ops.where(ops.equal(pivot, 0), 1, pivot) * row[:, :, 1:]
    return narrow(ops.reshape(ops.broadcast_to(total, (rest.shape[0], 1, 1)), x.shape[:-2]), x.dtype)


@converts("LRN")
def _local_response(node: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    x = wide(node[0])
    squares = ops.reshape(x * x, (x.shape[0], x.shape[axis_of(x, 1)], math.prod(x.shape[2:])))
    padding = [((integer(size, "size", least=1) - 1) // 2, size // 2)]
    means = ops.reshape(ops.average_pool(squares, size, 1, padding, count_padding=True), x.shape)
    return narrow(x * (bias + alpha * means) ** -beta, node[0].dtype)


@converts("Gemm")
def gemm(node: Node, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0) -> Tensor:
    def times(x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else ops.affine(x, factor, 0) if is_float(x.dtype) else x * factor

    def transposed(x: Tensor, wanted: int) -> Tensor:
        return ops.permute(x, (*range(x.ndim - 2), -1, -2)) if wanted and x.ndim > 1 else x

    a, b = node[0], node[1]
    if node.opset < 29:
        require_rank(a, 2, "a matrix")
    require_rank(b, 2, "a matrix")
    y = integer_product(node, lambda x: transposed(x, transA), lambda x: transposed(x, transB), 0 if transB else 1)
    y = times(transposed(a, transA) @ transposed(b, transB) if y is None else y, alpha)
    if not node.has(2) or not beta:
        return y
    Broadcast(y.shape).infer(node[2])
    return y + times(node[2], beta)


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    if parameter.shape != x.shape[1:2]:
        raise GraphError(f"{parameter} must have shape {x.shape[1:2]}: one element per channel of {x}")
    return along(wide(parameter), 1, x.ndim)


def _batch_norm_lacks(info: NodeInfo) -> Iterable[str]:
    if info.opset < 14 and any(info.outputs[1:]):
        yield "the training outputs of opsets before 14"


@converts("BatchNormalization", lacks=_batch_norm_lacks)
def _batch_norm(
    node: Node, *, epsilon: float = 1e-5, momentum: float = 0.9, spatial: int = 1, training_mode: int = 0
) -> list[Tensor]:
    given, *parameters = node.tensors()
    x = wide(ops.reshape(given, (-1, 1)) if given.ndim == 1 else given)
    scale, bias, mean, variance = (_per_channel(p, x) if spatial else wide(p) for p in parameters)
    running = []
    if training_mode:
        axes = (0, *range(2, x.ndim))
        old, mean = (mean, variance), ops.mean(x, axes, keepdims=True)
        variance = ops.mean(ops.squared_difference(x, mean), axes, keepdims=True)
        for before, now, like in zip(old, (mean, variance), parameters[2:], strict=True):
            running.append(ops.cast(ops.reshape(before * momentum + now * (1 - momentum), like.shape), like.dtype))
    y = (x - mean) * (scale * ops.rsqrt(variance + epsilon)) + bias
    return [ops.cast(ops.reshape(y, given.shape), given.dtype), *running]


@converts("InstanceNormalization")
def _instance_norm(node: Node, *, epsilon: float = 1e-5) -> Tensor:
    x, scale, bias = node.tensors()
    return ops.layer_norm(x, _per_channel(scale, x), _per_channel(bias, x), range(2, x.ndim), epsilon)


@converts("LayerNormalization", lacks=one_of(stash_type=(1,)))
def _layer_norm(node: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> list[Result]:
    x = node[0]
    mean, centred, factor = moments(x, range(axis_of(x, axis), x.ndim), epsilon)
    y = ops.cast(scale_and_shift(centred * factor, node[1], node.get(2)), x.dtype)
    return [y, Typed(mean, None), Typed(factor, None)]


def _by_scales(x: Tensor, axes: Sequence[int], scales: Sequence[float]) -> list[tuple[int, float | None]]:
    if len(scales) != len(axes) or not all(0 < scale < 2**31 for scale in scales):
        raise GraphError(f"{x} needs {len(axes)} positive scales, but they are {list(scales)}")
    # In float32, like the scale itself, so that 10 × 0.7 is 7.
    return [(scaled(x.shape[axis], s, FLOAT32), s) for axis, s in zip(axes, scales, strict=True)]


def _by_sizes(x: Tensor, axes: Sequence[int], sizes: Sequence[int], policy: str) -> list[tuple[int, float | None]]:
    if len(sizes := call.sizes(sizes, least=0)) != len(axes):
        raise GraphError(f"the sizes must be {len(axes)} integers, but are {list(sizes)}")
    if policy == "stretch" or not x.size:
        return [(size, None) for size in sizes]
    scale = (min if policy == "not_larger" else max)(n / x.shape[axis] for axis, n in zip(axes, sizes, strict=True))
    return [(math.floor(scale * x.shape[axis] + 0.5), scale) for axis in axes]


@converts("Upsample", by_value=(1,), lacks=one_of(mode=("nearest", "linear")))
def _upsample(node: Node, *, mode: str = "nearest", scales: Sequence[float] = ()) -> Tensor:
    x = node[0]
    found = _by_scales(x, range(x.ndim), node.array(1).ravel().tolist() if node.has(1) else scales)
    stretches = [Stretch(axis, *pair) for axis, pair in enumerate(found)]
    if mode != "nearest":
        return resample(x, stretches, Sampling(mode, "asymmetric", "floor"))
    # Opset 10 leaves the rounding open. Its examples round down to enlarge, and up to shrink.
    for stretch in stretches:
        x = resample(x, [stretch], Sampling(mode, "asymmetric", "ceil" if (stretch.scale or 1) < 1 else "floor"))
    return x


@converts(
    "Resize",
    by_value=(1, 2, 3),
    lacks=one_of(
        mode=("nearest", "linear", "cubic"),
        coordinate_transformation_mode=(*COORDINATES, "tf_half_pixel_for_nn", "tf_crop_and_resize"),
        nearest_mode=tuple(ROUNDINGS),
        keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
    ),
)
def _resize(
    node: Node,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    extrapolation_value: float = 0.0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    if node.opset < 11:
        return _upsample(node, mode=mode)
    x, coordinates = node[0], coordinate_transformation_mode
    chosen = axes_of(x, axes)
    roi, scales = (node.array(at).ravel().tolist() if node.has(at) else [] for at in (1, 2))
    sizes = node.integers(3, [])
    if bool(scales) == bool(sizes):
        raise GraphError(f"it must have either scales or sizes, but has {scales} and {sizes}")
    found = _by_scales(x, chosen, scales) if scales else _by_sizes(x, chosen, sizes, keep_aspect_ratio_policy)
    regions = [(0.0, 1.0)] * len(chosen)
    if coordinates == "tf_crop_and_resize":
        if len(roi) != 2 * len(chosen) or not np.isfinite(roi).all():
            raise GraphError(f"the region must have {2 * len(chosen)} finite bounds for {x}, but is {roi}")
        regions = list(zip(roi[: len(chosen)], roi[len(chosen) :], strict=True))
    stretches = [Stretch(axis, *pair, region) for axis, pair, region in zip(chosen, found, regions, strict=True)]
    options = (cubic_coeff_a, bool(exclude_outside), bool(antialias), extrapolation_value)
    return resample(x, stretches, Sampling(mode, coordinates, nearest_mode, *options))
