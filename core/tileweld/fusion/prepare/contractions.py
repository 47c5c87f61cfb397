"""Rewrites a product or a convolution into ones that fit the device's buffers and suit its matrix units."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tileweld.blueprint.capabilities import has_warpgroups_for
from tileweld.dtypes import BYTES, FLOAT16, FLOAT32
from tileweld.fusion.prepare.alignment import depth_padding, joins_pixels, reads_in_parts, split_k_count
from tileweld.fusion.prepare.scaling import with_scaled_weights
from tileweld.fusion.prepare.tables import Tables
from tileweld.fusion.prepare.views import Materializer
from tileweld.fusion.reach import chooses_experts
from tileweld.graph.primitives import (
    Cast,
    Concat,
    Constant,
    Contraction,
    Conv2d,
    Elementwise,
    Matmul,
    Packed,
    Pad,
    Permute,
    Reshape,
    Slice,
    SplitKConv2d,
    SplitKMatmul,
)
from tileweld.graph.sizes import at_most, typical
from tileweld.graph.tensor import Op, Origin, Tensor, derive

#: A right operand of bytes is worth transposing from so many rows of the left one, and so many elements of its own.
_TRANSPOSE_ROWS, _TRANSPOSE_ELEMENTS = 128, 2**16
#: Packed weights may be unpacked first from so many rows, and up to so many elements of their own.
_DECODED_ROWS, _DECODED_ELEMENTS = 256, 2**27


def shared_bytes(order: Sequence[Tensor]) -> set[Tensor]:
    """Quantized tensors that a product takes as bytes, and that another operator dequantizes.

    They are in memory for the product anyway. Once materialized, the other reads those bytes, and not a copy as floats.
    """
    products = [x for x in order if isinstance(x.op, Contraction) and x.inputs[0].dtype in BYTES]
    origins = {x.origin for x in products}
    dequantized = {x.inputs[0] for x in order if isinstance(x.op, Cast) and x.origin not in origins}
    return {x.inputs[0] for x in products if isinstance(x.inputs[0].op, Cast)} & dequantized


def _swap(x: Tensor) -> Permute:
    """Of its last two axes."""
    return Permute((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


class Contractions:
    def __init__(self, views: Materializer, tables: Tables, order: Sequence[Tensor], fuse: bool, half: bool) -> None:
        self.views, self.tables, self.fuse, self.half = views, tables, fuse, half
        self.capabilities = views.capabilities
        #: For each tensor, how many contractions have it as their left operand.
        self._products = Counter(x.inputs[0] for x in order if isinstance(x.op, Contraction))

    def rebuilt(self, op: Any, x: Tensor, weights: Tensor, result: Tensor) -> Tensor:
        """`op` is a `Contraction`. Weights that no buffer holds become several products, side by side."""
        if self.fuse and joins_pixels(op, x, weights, self.capabilities, self.half):
            op, x, weights = self._with_joined_pixels(op, x, weights)
        products = [self._product(op, x, shard, result) for shard in self._shards(op, weights, result.origin)]
        if len(products) == 1:
            return products[0]
        return self.views.concatenated(Concat(result.ndim - 1), products, result.origin)

    def _shards(self, op: Contraction, weights: Tensor, origin: Origin) -> list[Tensor]:
        """The weights, in pieces that each fit a buffer. Tied embeddings are read from their gather's table."""
        if not op.is_dense:
            return [weights]
        table = self.tables.transposed_in(weights) if op.depth_axis == -2 else None
        if table is None:
            return self.tables.shards(weights, op.output_axis)
        shards = []
        for shard in self.tables.shards(table, 0):
            transposed = self.views.apply(Permute((1, 0)), [shard], origin)
            shards.append(self.views.apply(Reshape(weights.shape[:-2] + transposed.shape), [transposed], origin))
        return shards

    def _product(self, op: Any, x: Tensor, weights: Tensor, result: Tensor) -> Tensor:
        origin = result.origin
        if self.fuse and op == Matmul() and (product := self._with_experts(x, weights, origin)) is not None:
            return product
        if self.fuse:
            x, weights = self._aligned(op, x, weights, result.size)
        is_whole = self.fuse and not self.half and split_k_count(op, x, weights, self.capabilities, self.half) == 1
        if is_whole and reads_in_parts(op, x, weights, self.capabilities):
            return self.views.apply(op, [x, weights], origin)
        x, weights = self.views.operands(op, [x, weights])
        if op.is_dense and op.depth_axis == -2:
            weights = self._along_depth(x, self._decoded(x, weights))
        if self.half and (scaled := with_scaled_weights(self.views, op, x, weights, origin)) is not None:
            return scaled
        # Several products of the same rows will share a kernel, and fill the device that way.
        alone = self.fuse and self._products[result.inputs[0]] == 1
        if alone and (splits := split_k_count(op, x, weights, self.capabilities, self.half)) > 1:
            return self._split_k(op, x, weights, splits, origin)
        return self.views.apply(op, [x, weights], origin)

    def _with_experts(self, a: Tensor, b: Tensor, origin: Origin) -> Tensor | None:
        """A product that reads its experts through their index. On the left, they change sides: a b = (bᵀ aᵀ)ᵀ."""
        if (chosen := self._chosen_experts(b)) is not None:
            return self.views.apply(Matmul(), [self.views.operand(a, "matrix"), chosen], origin)
        if self._chosen_experts(a) is None:
            return None
        product = self._with_experts(self._transposed(b, origin), self._transposed(a, origin), origin)
        assert product is not None
        return self._transposed(product, origin)

    def _transposed(self, x: Tensor, origin: Origin) -> Tensor:
        if 1 in x.shape[-2:] and self._chosen_experts(x) is None:  # An epilogue can follow a reshape.
            return self.views.apply(Reshape((*x.shape[:-2], x.shape[-1], x.shape[-2])), [x], origin)
        return self.views.apply(_swap(x), [x], origin)

    def _chosen_experts(self, weights: Tensor) -> Tensor | None:
        """Weights that are gathered whole, with that gather as their last view. Kernels read through its index."""
        gather, is_transposed = weights, False
        while not chooses_experts(gather):
            if gather.op == _swap(gather):
                is_transposed = not is_transposed
            elif not isinstance(gather.op, Reshape) or gather.shape[-2:] != gather.inputs[0].shape[-2:]:
                return None
            gather = gather.inputs[0]
        (experts, choices), apply, origin = gather.inputs, self.views.apply, gather.origin
        experts = apply(_swap(experts), [experts], origin) if is_transposed else experts
        choices = apply(Reshape(weights.shape[:-2]), [choices], origin)
        return apply(gather.op, [self.views.operand(experts, "matrix"), choices], origin)

    def _split_k(self, op: Contraction, x: Tensor, weights: Tensor, splits: int, origin: Origin) -> Tensor:
        """The partial sums are added in order, by the kernel that reads the result."""
        apply, columns = self.views.apply, weights.shape[op.output_axis]
        if isinstance(op, Conv2d):
            split = SplitKConv2d(op.stride, op.padding, op.dilation, splits, op.method, op.fill)
            sums = apply(split, [x, self._in_groups(weights, splits)], origin)
        else:
            sums = apply(SplitKMatmul(splits=splits), [x, weights], origin)

        def partial_sum(split: int) -> Tensor:
            starts = (0,) * (x.ndim - 1) + (split * columns,)
            return apply(Slice(starts, (1,) * x.ndim, (*sums.shape[:-1], columns)), [sums], origin)

        return functools.reduce(lambda a, b: apply(Elementwise("add"), [a, b], origin), map(partial_sum, range(splits)))

    def _in_groups(self, filters: Tensor, groups: int) -> Tensor:
        """All the filters for the first share of the channels, then all for the second, and so on."""
        outputs, *window, channels = filters.shape
        shares = (outputs, *window, groups, channels // groups)
        grouped = (groups * outputs, *window, channels // groups)
        views: list[Op] = [Reshape(shares), Permute((3, 0, 1, 2, 4)), Reshape(grouped)]
        if not isinstance(filters.op, Constant):
            return functools.reduce(lambda x, view: self.views.apply(view, [x], filters.origin), views, filters)
        values = functools.reduce(lambda x, view: view.reference(x), views, filters.op.value)
        return derive(replace(filters.op, value=values), [], filters.origin, filters.name)

    def _with_joined_pixels(self, op: Conv2d, x: Tensor, weights: Tensor) -> tuple[Conv2d, Tensor, Tensor]:
        """The same convolution, with a window one pixel wide."""
        filters = (*weights.shape[:2], 1, weights.shape[2] * weights.shape[3])
        x = self.views.apply(Reshape((*x.shape[:2], x.shape[2] // op.stride[1], filters[3])), [x], Origin("patches"))
        if isinstance(weights.op, Constant):
            values = weights.op.value.reshape(filters)
            weights = derive(replace(weights.op, value=values), [], weights.origin, weights.name)
        else:
            weights = self.views.apply(Reshape(filters), [weights], Origin("patches"))
        if self.views.reaches[x].same is None:
            x = self.views.materialized(x)
        return replace(op, stride=(op.stride[0], 1)), x, weights

    def _aligned(self, op: Contraction, x: Tensor, weights: Tensor, results: int) -> tuple[Tensor, Tensor]:
        """Pads a contraction's depth with zeros, where that pays. `Materializer.operands` then copies the padded x."""
        extra = depth_padding(op, x, weights, results, self.capabilities, self.half)
        if not extra or not isinstance(weights.op, Constant):
            return x, weights
        depth, origin = weights.ndim + op.depth_axis, Origin("pad")
        values = np.pad(weights.op.value, [(0, extra * (axis == depth)) for axis in range(weights.ndim)])
        zero = derive(Constant(np.zeros((), x.dtype)), [], origin)
        padded = self.views.apply(Pad((0,) * x.ndim, (0,) * (x.ndim - 1) + (extra,)), [x, zero], origin)
        return padded, derive(replace(weights.op, value=values), [], weights.origin, weights.name)

    def _decoded(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        """Warpgroups multiply only what is copied from memory. For many rows, that is worth unpacking the weights."""
        element = FLOAT16 if self.half and lhs.dtype == FLOAT32 else lhs.dtype
        pays = typical(math.prod(lhs.shape[:-1])) >= _DECODED_ROWS and at_most(rhs.size, _DECODED_ELEMENTS)
        if not (self.fuse and pays and has_warpgroups_for(element, self.capabilities)):
            return rhs
        if isinstance(rhs.op, Packed):
            return self.views.materialized(rhs)
        if isinstance(rhs.op, Permute | Reshape) and (inner := self._decoded(lhs, rhs.inputs[0])) is not rhs.inputs[0]:
            return self.views.apply(rhs.op, [inner], rhs.origin)
        return rhs

    def _along_depth(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        """Transposes a right operand in memory: packed dot products and matrix units want a column's bytes together."""
        source = self.views.reaches[rhs].same
        packs = self.capabilities.kind == "gpu" and (self.capabilities.dot4 or self.capabilities.fragments)
        if not packs or rhs.dtype not in BYTES or source is None or isinstance(source.op, Constant):
            return rhs
        if at_most(lhs.shape[-2], _TRANSPOSE_ROWS - 1) or at_most(rhs.size, _TRANSPOSE_ELEMENTS - 1):
            return rhs
        swap, origin = _swap(rhs), Origin("pack_rhs")
        transposed = self.views.materialized(self.views.apply(swap, [rhs], origin))
        return self.views.apply(swap, [transposed], origin)
