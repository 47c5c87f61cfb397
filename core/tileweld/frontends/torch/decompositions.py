"""Which operators PyTorch spells out in others before Tileweld sees them."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

from tileweld.frontends.torch.composed import DECOMPOSED
from tileweld.frontends.torch.composed.table import decomposes
from tileweld.frontends.torch.converters import CONVERTERS
from tileweld.frontends.torch.recurrences import TWINS

aten = torch.ops.aten

#: PyTorch has decompositions for these too, beside those to its core operators.
_FURTHER = (
    "_batch_norm_no_update _native_batch_norm_legit _native_batch_norm_legit_functional native_batch_norm "
    "addmv affine_grid_generator bucketize col2im dist grid_sampler_2d isneginf isposinf native_dropout std_mean "
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d upsample_nearest1d "
    "upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d"
)
_LINEAR = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")


@decomposes(aten._native_multi_head_attention)
def _multi_head(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The one operator that nn.MultiheadAttention becomes for inference. Any mask that isn't 0 hides a key."""
    parts = zip((q, k, v), weight.chunk(3), bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -math.inf)
    weights = scores.softmax(-1)
    y = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return y, (weights.mean(1) if average else weights) if need_weights else y.new_empty(0)


@decomposes(aten._transformer_encoder_layer_fwd)
def _encoder_layer(x: Tensor, width: int, heads: int, *others: Any) -> Tensor:
    """The same for nn.TransformerEncoderLayer."""
    attention, (gelu, norm_first, epsilon), norms, dense = others[:4], others[4:7], others[7:11], others[11:15]
    mask, mask_type = (*others[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        return _multi_head(y, y, y, width, heads, *attention, mask, False, False, mask_type)[0]

    def feed(y: Tensor) -> Tensor:
        return functional.linear(
            (functional.gelu if gelu else torch.relu)(functional.linear(y, *dense[:2])), *dense[2:]
        )

    for block, (scale, bias) in ((attend, norms[:2]), (feed, norms[2:])):
        norm = functools.partial(functional.layer_norm, normalized_shape=(width,), weight=scale, bias=bias, eps=epsilon)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """PyTorch's own writes in place where x isn't contiguous, which a functional graph can't have."""
    line = x.reshape(x.shape or 1)
    chosen = line.new_zeros(line.shape[dim], dtype=torch.bool)
    chosen = chosen.index_put((index.reshape(-1),), chosen.new_ones(()))
    mask = chosen.reshape(-1, *[1] * (line.ndim - 1 - dim % line.ndim)) if x.ndim else chosen[0]
    return aten.copy.default(
        x, torch.where(mask, value.to(x.dtype) if torch.is_tensor(value) else x.new_full((), value), x)
    )


@decomposes(aten.addbmm)
def _summed_products(bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """The batch is one more stretch of the axis that is summed."""
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


def _within(indices: Tensor, sizes: list[int]) -> Tensor:
    return (indices >= 0) & (indices < math.prod(sizes))


#: What PyTorch's own kernels make sure of, and its decompositions don't.
_PRECONDITIONS: dict[str, tuple[Callable[..., Tensor], str]] = {
    "index_add": (lambda x, dim, index, *_: index >= 0, "an index is out of range"),
    "max_unpool2d": (lambda x, indices, sizes, *_: _within(indices, sizes), "an index is out of range"),
    "max_unpool3d": (lambda x, indices, sizes, *_: _within(indices, sizes), "an index is out of range"),
    "binary_cross_entropy": (
        lambda x, target, *_: (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1),
        "all elements of the input and the target must be between 0 and 1",
    ),
}


def _checked(name: str, decomposition: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    holds, message = _PRECONDITIONS[name]
    aten._assert_async.msg(holds(*args).all(), f"{name}: {message}")
    return decomposition(*args, **kwargs)


def _check_classes(tensor: Tensor, num_classes: int) -> None:
    aten._assert_async.msg(_within(tensor, [num_classes]).all(), "one_hot: an index is out of range")


def check_one_hots(graph: fx.Graph) -> None:
    """For Dynamo's graph. PyTorch spells this operator out, with no check, before it looks at the decompositions."""
    for node in graph.find_nodes(op="call_function", target=functional.one_hot):
        if (*node.args, node.kwargs.get("num_classes", -1))[1] != -1:
            with graph.inserting_before(node):
                graph.call_function(_check_classes, node.args, node.kwargs)


def _linear_scales(x: Tensor, scales: Any) -> Any:
    """PyTorch's kernels for linear resizing copy an axis whose size stays the same, and its decompositions don't."""
    if scales is None:
        return None
    each = scales if isinstance(scales, list | tuple) else [scales] * (x.ndim - 2)
    pairs = zip(x.shape[2:], each, strict=True)
    return [1.0 if s is not None and 1 < s < 2 and torch.sym_int(n * s) == n else s for n, s in pairs]


def _resized(decomposition: Callable[..., Tensor], x: Tensor, sizes: Any, align_corners: bool, *scales: Any) -> Tensor:
    if sizes is None:
        return decomposition(x, sizes, align_corners, _linear_scales(x, *scales))
    kept = (None if a == b else scale for a, b, scale in zip(x.shape[2:], sizes, scales, strict=False))
    return decomposition(x, sizes, align_corners, *kept)


def settle_scales(graph: fx.Graph) -> None:
    """For Dynamo's graph, as `check_one_hots` is."""
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        if node.target is functional.interpolate:
            given = inspect.signature(functional.interpolate).bind(*node.args, **node.kwargs).arguments
            x, scales, is_linear = given["input"], given.get("scale_factor"), "linear" in given.get("mode", "")
        else:
            x, scales = (*node.args, None, None, None, None)[:4:3]
            is_linear = name in _LINEAR and len(node.args) == 4 and node.args[1] is None
        if is_linear and scales is not None:
            with graph.inserting_before(node):
                settled = graph.call_function(_linear_scales, (x, scales))
            if node.target is functional.interpolate:
                node.args, node.kwargs = (), {**given, "scale_factor": settled}
            else:
                node.update_arg(3, settled)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = {
        **get_decompositions([getattr(aten, name) for name in _FURTHER.split()]),
        **core_aten_decompositions(),
        **TWINS,
        **DECOMPOSED,
        aten.index_fill.int_Scalar: _index_fill,
        aten.index_fill.int_Tensor: _index_fill,
    }
    for op in (getattr(getattr(aten, name), overload) for name in _LINEAR for overload in ("default", "vec")):
        table[op] = functools.partial(_resized, table[op])
    for name in _PRECONDITIONS:
        table[getattr(aten, name).default] = functools.partial(_checked, name, table[getattr(aten, name).default])
    return {op: function for op, function in table.items() if op.namespace != "aten" or op.__name__ not in CONVERTERS}
