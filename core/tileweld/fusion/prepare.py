"""Fits a graph to a device: decides which views must be written out, and splits what one kernel would do badly."""

import functools
import math
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from tileweld.blueprint.capabilities import Capabilities, most_sweeps
from tileweld.dtypes import BYTES, FLOAT16, FLOAT32, INT32, extremes
from tileweld.fusion.alignment import depth_padding, depth_parts, joins_pixels
from tileweld.fusion.magnitudes import LEAST, fits
from tileweld.fusion.reach import AFFINE_VIEWS, SOURCES, VIEWS, Reaches
from tileweld.fusion.tables import Tables
from tileweld.graph.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Contraction,
    Conv2d,
    Elementwise,
    Gather,
    Materialize,
    Pad,
    Permute,
    Pool,
    Reduce,
    Reshape,
    Root,
    Slice,
    SplitMatmul,
    Unpack,
)
from tileweld.graph.primitives.roots import Access
from tileweld.graph.tensor import Computation, Op, Origin, Tensor, ancestors, derive

#: Bounds on the code that one read through views may become.
_MAX_VIEW_DEPTH = 24
_MAX_VIEW_LOADS = 32
#: Elements that one team of invocations should have to reduce while most of the device idles.
_LONG_REDUCTION = 2**18
#: Elements that are worth a thread.
_LARGE = 2**20


def _measure(constants: Sequence[Constant]) -> None:
    """Finds their extents side by side, ahead of the questions that come one by one."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1), "tileweld") as pool:
        list(pool.map(lambda constant: constant.extent, constants))


def prepare(computation: Computation, capabilities: Capabilities, fuse: bool, half: bool) -> Computation:
    """Afterwards each operator fits in a kernel, and the results are distinct tensors that operators compute."""
    order = ancestors(each for each in computation.results if each.size)
    if half:
        _measure([x.op for x in order if isinstance(x.op, Constant) and x.dtype == FLOAT32 and x.size >= _LARGE])
    preparer = _Preparer(capabilities, fuse, half, order)
    new: dict[Tensor, Tensor] = {}
    shared = _multiplied_and_dequantized(order) if fuse else set()
    joined = _returned_concatenations(order, computation.results) if fuse else {}
    for tensor in (each for each in order if each not in new):
        made = preparer.rebuild(tensor, [new[each] for each in tensor.inputs]) if tensor.inputs else tensor
        new[tensor] = preparer.stored(made) if tensor in shared else made
        if tensor in joined:
            result, new[tensor] = preparer.through_result(made, views := joined[tensor])
            new[views[-1] if views else tensor] = result

    taken: set[Tensor] = set()

    def written(old: Tensor) -> Tensor:
        if not old.size:
            return old
        tensor = new[old]
        if isinstance(tensor.op, VIEWS):
            tensor = preparer.stored(tensor)
        if tensor in taken or isinstance(tensor.op, SOURCES):
            tensor = derive(Materialize(), [tensor], Origin("copy"))
        taken.add(tensor)
        return tensor

    outputs = {name: written(tensor) for name, tensor in computation.outputs.items()}
    checks = tuple(replace(check, failed=written(check.failed)) for check in computation.checks)
    return replace(computation, outputs=outputs, checks=checks)


def _returned_concatenations(order: Sequence[Tensor], results: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """Those that other operators read too, as attention does a cache. Each has the views that make it a result."""
    readers, found = Counter(each for tensor in order for each in tensor.inputs), {}
    for tensor in (each for each in results if each.size):
        views: list[Tensor] = []
        while isinstance(tensor.op, Permute | Reshape):
            views.insert(0, tensor)
            tensor = tensor.inputs[0]
        if isinstance(tensor.op, Concat) and sum(readers[each] for each in (tensor, *views)) > len(views):
            found[tensor] = views
    return found


def _multiplied_and_dequantized(order: Sequence[Tensor]) -> set[Tensor]:
    """Bytes that are in memory for a product anyway. Other operators then read those, and not a copy as floats."""
    products = [x for x in order if isinstance(x.op, Contraction) and x.inputs[0].dtype in BYTES]
    origins = {x.origin for x in products}
    cast = {x.inputs[0] for x in order if isinstance(x.op, Cast) and x.origin not in origins}
    return {x.inputs[0] for x in products if isinstance(x.inputs[0].op, Cast)} & cast


class _Preparer:
    def __init__(self, capabilities: Capabilities, fuse: bool, half: bool, order: Sequence[Tensor]) -> None:
        self.capabilities, self.fuse, self.half = capabilities, fuse, half
        self.tables = Tables(order, capabilities.max_buffer_bytes, half)
        self.multiplied = Counter(x.inputs[0] for x in order if isinstance(x.op, Contraction))
        self.max_reads = capabilities.max_buffers - 1
        self.reaches = Reaches()
        self._stored: dict[Tensor, Tensor] = {}

    def stored(self, tensor: Tensor) -> Tensor:
        if tensor not in self._stored:
            self._stored[tensor] = derive(Materialize(), [tensor], tensor.origin)
        return self._stored[tensor]

    def rebuild(self, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        op, origin = tensor.op, tensor.origin
        if not self.fuse:
            inputs = [self._detached(each, origin) for each in inputs]
        if isinstance(op, Pool) and op.window == inputs[0].shape[1:3] and not any(op.padding):
            op = Reduce(op.kind, (1, 2))  # A team then shares the one window.
        match op:
            case Concat():
                return self._joined(op, inputs, origin)
            case Reduce():
                return self._reduced(op, inputs[0], origin)
            case Gather() if len(parts := self.tables.parts(inputs[0], 0)) > 1:
                inputs[0] = self.apply(Concat(0), parts, origin)
            case Contraction():
                return self._contraction(op, inputs[0], inputs[1], tensor)
            case Root():
                inputs = [self._operand(*pair) for pair in zip(inputs, op.accesses, strict=True)]
        return self.apply(op, inputs, origin)

    def _contraction(self, op: Any, x: Tensor, weights: Tensor, result: Tensor) -> Tensor:
        """`op` is a `Contraction`. Weights that no buffer holds become several products, side by side."""
        if self.fuse and joins_pixels(op, x, weights, self.capabilities, self.half):
            op, x, weights = self._with_joined_pixels(op, x, weights)
        origin, parts = result.origin, [weights]
        if op.is_dense and op.depth_axis == -2 and (table := self.tables.transposed_in(weights)) is not None:
            turned = (self.apply(Permute((1, 0)), [part], origin) for part in self.tables.parts(table, 0))
            parts = [self.apply(Reshape(weights.shape[:-2] + each.shape), [each], origin) for each in turned]
        elif op.is_dense:
            parts = self.tables.parts(weights, op.output_axis)
        # Products of the same rows will share a kernel, and fill the device that way.
        products, alone = [], self.fuse and self.multiplied[result.inputs[0]] == 1
        for part in parts:
            inputs = self._aligned(op, x, part, result.size) if self.fuse else [x, part]
            inputs = [self._operand(*pair) for pair in zip(inputs, op.accesses, strict=True)]
            if op.is_dense and op.depth_axis == -2:
                inputs[1] = self._along_depth(*inputs)
            if self.half and (scaled := self._scaled(op, inputs, origin)) is not None:
                products.append(scaled)
            elif alone and (count := depth_parts(op, inputs[0], inputs[1], self.capabilities, self.half)) > 1:
                products.append(self._in_parts(inputs[0], inputs[1], count, origin))
            else:
                products.append(self.apply(op, inputs, origin))
        return products[0] if len(products) == 1 else self._joined(Concat(result.ndim - 1), products, origin)

    def _in_parts(self, x: Tensor, weights: Tensor, parts: int, origin: Origin) -> Tensor:
        """The parts of a sum are added in order, by the kernel that takes the result on."""
        sums, columns = self.apply(SplitMatmul(parts=parts), [x, weights], origin), weights.shape[-1]
        starts = ((0,) * (x.ndim - 1) + (part * columns,) for part in range(parts))
        terms = (self.apply(Slice(at, (1,) * x.ndim, (*x.shape[:-1], columns)), [sums], origin) for at in starts)
        return functools.reduce(lambda *pair: self.apply(Elementwise("add"), pair, origin), terms)

    def _with_joined_pixels(self, op: Conv2d, x: Tensor, weights: Tensor) -> tuple[Conv2d, Tensor, Tensor]:
        """The same convolution, with a window one pixel wide."""
        assert isinstance(weights.op, Constant)
        values = weights.op.value.reshape(*weights.shape[:2], 1, -1)
        x = self.apply(Reshape((*x.shape[:2], x.shape[2] // op.stride[1], values.shape[3])), [x], Origin("patches"))
        weights = derive(replace(weights.op, value=values), [], weights.origin, weights.name)
        return replace(op, stride=(op.stride[0], 1)), self.stored(x) if self.reaches[x].same is None else x, weights

    def _joined(self, op: Concat, inputs: list[Tensor], origin: Origin) -> Tensor:
        while len(inputs) > (width := min(self.max_reads, _MAX_VIEW_LOADS // 2)):
            parts = (inputs[at : at + width] for at in range(0, len(inputs), width))
            inputs = [self.stored(self.apply(op, part, origin)) for part in parts]
        return self.apply(op, inputs, origin)

    def apply(self, op: Op, inputs: Sequence[Tensor], origin: Origin) -> Tensor:
        """Derives a tensor, first writing out the costliest of its views until the rest fit in one kernel."""
        inputs, reaches = list(inputs), self.reaches
        while True:
            sources = reaches.sources(inputs)
            # A contraction's weights get a buffer of their own even if the other operand is the same tensor.
            buffers = len(sources) + (isinstance(op, Contraction) and inputs[1] in reaches[inputs[0]].sources)
            deep = max(reaches[each].depth for each in inputs) > _MAX_VIEW_DEPTH
            views = [each for each in inputs if isinstance(each.op, VIEWS)]
            if not views or (buffers <= self.max_reads and sources.total() <= _MAX_VIEW_LOADS and not deep):
                break
            costliest = max(views, key=lambda each: (reaches[each].depth * deep, reaches[each].sources.total()))
            inputs = [self.stored(each) if each is costliest else each for each in inputs]
        tensor = derive(op, inputs, origin)
        reaches[tensor]  # Asked for in order, a long chain of views needs no recursion.
        return tensor

    def _detached(self, tensor: Tensor, origin: Origin) -> Tensor:
        """Without fusion, another operator's view is a kernel of its own, unless it leaves memory as it is."""
        if not isinstance(tensor.op, VIEWS) or tensor.origin is origin or self.reaches[tensor].same is not None:
            return tensor
        return self.stored(tensor)

    def _operand(self, tensor: Tensor, access: Access) -> Tensor:
        """Contractions and windows read each element many times, so a view that is slow to read is copied once."""
        if access in ("any", "once"):
            return tensor
        view, chain = tensor, list[Tensor]()
        while isinstance(view.op, AFFINE_VIEWS):
            scatters_channels = isinstance(view.op, Permute) and view.op.axes[-1] != view.ndim - 1
            if access == "image" and scatters_channels and tensor.shape[-1] >= 8:
                return self.stored(tensor)
            chain.append(view)
            view = view.inputs[0]
        if not isinstance(view.op, VIEWS) or isinstance(view.op, Unpack):
            return tensor
        # What is repeated, as the heads of keys are, is written once.
        while chain and not isinstance(chain[-1].op, Broadcast):
            view = chain.pop()
        return functools.reduce(
            lambda x, above: self.apply(above.op, [x], above.origin), chain[::-1], self.stored(view)
        )

    def through_result(self, joined: Tensor, views: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Writes out a result that is `views` of a concatenation. Gives it, and the concatenation as a view of it."""
        shapes = []
        for view in views:
            shapes.append(joined.shape)
            joined = self.apply(view.op, [joined], view.origin)
        joined = result = self.stored(joined)
        for view, shape in zip(views[::-1], shapes[::-1], strict=True):
            back = (
                Permute(tuple(map(int, np.argsort(view.op.axes)))) if isinstance(view.op, Permute) else Reshape(shape)
            )
            joined = self.apply(back, [joined], view.origin)
        return result, joined

    def _aligned(self, op: Contraction, x: Tensor, weights: Tensor, results: int) -> list[Tensor]:
        """Pads a contraction's depth with zeros, where that pays. `_operand` then writes the padded operand out."""
        extra = depth_padding(op, x, weights, results, self.capabilities, self.half)
        if not extra or not isinstance(weights.op, Constant):
            return [x, weights]
        depth, origin = weights.ndim + op.depth_axis, Origin("pad")
        values = np.pad(weights.op.value, [(0, extra * (axis == depth)) for axis in range(weights.ndim)])
        zero = derive(Constant(np.zeros((), x.dtype)), [], origin)
        padded = self.apply(Pad((0,) * x.ndim, (0,) * (x.ndim - 1) + (extra,)), [x, zero], origin)
        return [padded, derive(replace(weights.op, value=values), [], weights.origin, weights.name)]

    def _scaled(self, op: Op, inputs: list[Tensor], origin: Origin) -> Tensor | None:
        """Brings weights into float16's range by a power of two, which the epilogue takes out again."""
        x, weights = inputs
        if not isinstance(weights.op, Constant) or weights.dtype != FLOAT32 or fits(extent := weights.op.extent):
            return None
        factor = 2.0 ** min(14 - math.frexp(extent.peak)[1], 64)
        values = weights.op.value
        if np.median(np.abs(values[np.isfinite(values) & (values != 0)])) < LEAST / factor:
            return None
        scaled = derive(Constant(values * np.float32(factor)), [], weights.origin, weights.name)
        inverse = derive(Constant(np.array(1 / factor, FLOAT32)), [], origin)
        return self.apply(Elementwise("multiply"), [self.apply(op, [x, scaled], origin), inverse], origin)

    def _along_depth(self, lhs: Tensor, rhs: Tensor) -> Tensor:
        """Packed dot products and matrix units want a column's bytes side by side."""
        source = self.reaches[rhs].same
        packs = self.capabilities.kind == "gpu" and (self.capabilities.dot4 or self.capabilities.fragments)
        if not packs or rhs.dtype not in BYTES or source is None or isinstance(source.op, Constant):
            return rhs
        if lhs.shape[-2] < 128 or rhs.size < 2**16:
            return rhs
        swap = Permute((*range(rhs.ndim - 2), rhs.ndim - 1, rhs.ndim - 2))
        origin = Origin("pack_rhs")
        return self.apply(swap, [self.stored(self.apply(swap, [rhs], origin))], origin)

    def _is_too_long(self, op: Reduce, x: Tensor) -> bool:
        """Whether the device would cut the loops of a kernel that reduces a row, and then sweeps it once more."""
        length = op.terms(x.shape)
        return length > 4 and most_sweeps(length, self.capabilities) < 2

    def _reduced(self, op: Reduce, x: Tensor, origin: Origin) -> Tensor:
        if op.kind.startswith("arg"):
            return self._by_extremes(op, x, origin) if self._is_too_long(op, x) else self.apply(op, [x], origin)
        split = self._in_stages(op, x, origin)
        return self.apply(op, [x], origin) if split is None else split

    def _by_extremes(self, op: Reduce, x: Tensor, origin: Origin) -> Tensor:
        """An argmax is the least, or the greatest, of the positions that hold the maximum. Both can be split."""

        def then(kind: str, *inputs: Tensor) -> Tensor:
            return self.apply(Elementwise(kind), inputs, origin)

        last, shape = op.kind.endswith("last"), [n if axis in op.axes else 1 for axis, n in enumerate(x.shape)]
        positions = np.arange(math.prod(shape), dtype=INT32).reshape(shape)
        choices = (
            derive(Constant(each), [], origin) for each in (positions, np.array(-1 if last else positions.size, INT32))
        )
        extreme = self._reduced(Reduce(op.kind[3:6], op.axes), x, origin)
        found = then("where", then("or", then("equal", x, extreme), then("not_equal", x, x)), *choices)
        return self._reduced(Reduce("max" if last else "min", op.axes), found, origin)

    def _in_stages(self, op: Reduce, x: Tensor, origin: Origin) -> Tensor | None:
        """Splits a long reduction into many short ones and one over their results."""
        axes = [axis for axis in op.axes if x.shape[axis] > 1]
        if not axes:
            return None
        first = last = axes[-1]
        while first > 0 and (first - 1 in op.axes or x.shape[first - 1] == 1):
            first -= 1
        outer, length, inner = (math.prod(x.shape[a:b]) for a, b in ((0, first), (first, last + 1), (last + 1, None)))
        total = math.prod(x.shape[axis] for axis in axes)
        teams, work = x.size // total, total * min(inner, 16)
        busy = teams // min(inner, 16) >= self.capabilities.compute_units and total < 2**22
        if (busy or work < _LONG_REDUCTION or total < 2**10) and not self._is_too_long(op, x):
            return None

        def then(next_op: Op, *inputs: Tensor) -> Tensor:
            return self.apply(next_op, inputs, origin)

        partial = then(Cast(FLOAT32), x) if x.dtype == FLOAT16 else x
        ideal = 1 << length.bit_length() // 2
        parts = min(
            range(max(1, ideal // 2), min(2 * ideal, length)),
            key=lambda count: (length % count > 0, (length // count) % 4 > 0),
        )
        if length < 2**10 and not self._is_too_long(op, x):
            parts = 1
        if extra := -length % parts:
            least, greatest = extremes(partial.dtype)
            identity = np.array({"sum": 0, "max": least, "min": greatest}[op.kind], partial.dtype)
            rows = then(Reshape((outer, length, inner)), partial)
            partial = then(Pad((0, 0, 0), (0, extra, 0)), rows, derive(Constant(identity), [], origin))
        partial = then(Reduce(op.kind, (2,)), then(Reshape((outer, parts, (length + extra) // parts, inner)), partial))
        shape = tuple(parts if axis == last else 1 if first <= axis < last else n for axis, n in enumerate(x.shape))
        rest = then(Reshape(shape), partial)
        result = self._reduced(op, rest, origin) if self._is_too_long(op, rest) else then(op, rest)
        return then(Cast(FLOAT16, rounds=False), result) if x.dtype == FLOAT16 else result
