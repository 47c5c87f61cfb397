"""Turns a tensor's strides back into reshapes, slices and permutes of its storage's value.

A `View` has only their structure. The numbers come apart, in the order that `read` takes them, so that a step whose
sizes change keeps its views.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from tileweld.frontends.torch import overwriting
from tileweld.frontends.torch.converters.shapes import permuted, strided, unshaped
from tileweld.graph import ops
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.shapes import positions, take
from tileweld.graph.primitives import Slice
from tileweld.graph.sizes import same
from tileweld.graph.tensor import Shape, Tensor


class Piece(NamedTuple):
    """An axis of the value, once that is reshaped so that each of the tensor's axes runs along one."""

    #: The range of the value's own axes that it merges. If None, its extent is a number.
    merged: tuple[int, int] | None
    #: "one" has a number for its position, and "some" has a start and a count.
    taken: Literal["all", "one", "some"]
    step: int = 1


class View(NamedTuple):
    #: None for strides that no slices give, as when windows overlap. The numbers are then shape, strides and offset.
    pieces: tuple[Piece, ...] | None
    #: The tensor's axes, in the order of memory.
    order: tuple[int, ...]
    #: For each of its axes. One that repeats has a number for its extent.
    kinds: tuple[Literal["moves", "unit", "repeats"], ...]

    @property
    def is_whole(self) -> bool:
        """Whether it has every element of the value."""
        return self.pieces is not None and all(piece.taken == "all" for piece in self.pieces)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes, from the one with the longest stride. Those of one element, or that only repeat, stay in place."""
    moving = [axis for axis, size in enumerate(shape) if size != 1 and strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -strides[axis]))
    return tuple(next(ordered) if axis in moving else axis for axis in range(len(shape)))


def view_of(base: Shape, shape: Sequence[int], strides: Sequence[int], offset: int) -> tuple[View, list[int]]:
    """For a tensor that has elements, and that lies within a value of shape `base`."""
    order = memory_order(shape, strides)
    kinds: Any = tuple("unit" if n == 1 else "moves" if s else "repeats" for n, s in zip(shape, strides, strict=True))
    found = _pieces(base, [(shape[axis], strides[axis]) for axis in order if kinds[axis] == "moves"], offset)
    if found is None:
        return View(None, order, kinds), [*shape, *strides, offset]
    repeats = [size for size, kind in zip(shape, kinds, strict=True) if kind == "repeats"]
    return View(found[0], order, kinds), found[1] + repeats


def _pieces(base: Shape, moving: list[tuple[int, int]], offset: int) -> tuple[tuple[Piece, ...], list[int]] | None:
    """`moving` has counts and strides, the longest stride first. A *cut* is the stride of a piece."""
    total = unit = math.prod(base)
    runs: dict[int, tuple[int, int]] = {}
    for count, stride in moving:
        if (unit := math.gcd(unit, stride)) in runs or unit == total:
            return None
        runs[unit] = count, stride // unit

    def fits(upper: int, lower: int) -> bool:
        count, step = runs.get(lower, (1, 1))
        return offset % upper // lower + (count - 1) * step < upper // lower

    cuts, edges = {total, 1, *runs}, {math.prod(base[axis:]): axis for axis in range(len(base) + 1)}
    for edge in sorted(edges.keys() - cuts):
        lower, upper = max(cut for cut in cuts if cut < edge), min(cut for cut in cuts if cut > edge)
        if edge % lower == 0 and upper % edge == 0 and fits(edge, lower):
            cuts.add(edge)

    pieces, numbers = [], []
    for upper, lower in itertools.pairwise(sorted(cuts, reverse=True)):
        if not fits(upper, lower):
            return None
        merged = (edges[upper], edges[lower]) if upper in edges and lower in edges else None
        (count, step), extent, start = runs.get(lower, (1, 1)), upper // lower, offset % upper // lower
        numbers += [] if merged else [extent]
        if count == extent:
            pieces.append(Piece(merged, "all"))
        else:
            pieces.append(Piece(merged, "one" if count == 1 else "some", step))
            numbers += [start] if count == 1 else [start, count]
    return tuple(pieces), numbers


class _Span(NamedTuple):
    extent: Any
    start: Any
    count: Any


def _spans(pieces: Sequence[Piece], base: Shape, numbers: Iterator[Any]) -> list[_Span]:
    spans = []
    for merged, taken, _ in pieces:
        extent = math.prod(base[slice(*merged)]) if merged else next(numbers)
        start = 0 if taken == "all" else next(numbers)
        spans.append(_Span(extent, start, extent if taken == "all" else 1 if taken == "one" else next(numbers)))
    return spans


def reshaped(x: Tensor, shape: Sequence[Any]) -> Tensor:
    return ops.reshape(unshaped(x), shape)


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _strided(view: View, base: Tensor, numbers: Iterator[Any]) -> Tensor:
    shape, strides = ([next(numbers) for _ in view.kinds] for _ in range(2))
    return strided(base, shape, strides, next(numbers))


def _in_memory_order(view: View, spans: Sequence[_Span]) -> list[Any]:
    """The tensor's shape, with 1 for the axes that repeat."""
    counts = (span.count for span, piece in zip(spans, view.pieces or (), strict=True) if piece.taken != "one")
    return [next(counts) if view.kinds[axis] == "moves" else 1 for axis in view.order]


def read(view: View, base: Tensor, numbers: Iterator[Any]) -> Tensor:
    if view.pieces is None:
        return _strided(view, base, numbers)
    spans, x = _spans(view.pieces, base.shape, numbers), base
    if not view.is_whole:
        extents, starts, counts = zip(*spans, strict=True)
        x = apply(Slice(starts, tuple(piece.step for piece in view.pieces), counts), reshaped(x, extents))
    x = permuted(reshaped(x, _in_memory_order(view, spans)), inverse(view.order))
    shape = [next(numbers) if kind == "repeats" else size for size, kind in zip(x.shape, view.kinds, strict=True)]
    return ops.broadcast_to(x, shape)


def write(view: View, base: Tensor, new: Tensor, numbers: Iterator[Any]) -> Tensor:
    """The value, with `new` broadcast to the view's elements. No axis of the view repeats."""
    if view.pieces is None:
        places = _strided(view, positions(base.size, 0, 1), numbers)
        updates = ops.reshape(ops.broadcast_to(new, places.shape), places.size)
        flat = ops.scatter_nd(reshaped(base, [base.size]), ops.reshape(places, (places.size, 1)), updates)
        return ops.reshape(flat, base.shape)
    spans = _spans(view.pieces, base.shape, numbers)
    shape = _in_memory_order(view, spans)
    new = permuted(ops.broadcast_to(new, [shape[at] for at in inverse(view.order)]), view.order)
    new, inside = reshaped(new, [span.count for span in spans]), []
    if (written := _in_place(view.pieces, spans, base, new)) is not None:
        return written
    for axis, ((_, taken, step), (extent, start, count)) in enumerate(zip(view.pieces, spans, strict=True)):
        if taken != "all":
            distance = positions(extent, axis, len(spans)) - start
            inside.append((distance >= 0) & (distance < count * step) & ops.equal(distance % step, 0))
        if taken == "some":
            new = take(new, ops.reshape(distance / step, extent), axis)
    for each in inside:
        new = ops.where(each, new, reshaped(base, [span.extent for span in spans]))
    return reshaped(new, base.shape)


def _in_place(pieces: Sequence[Piece], spans: Sequence[_Span], base: Tensor, new: Tensor) -> Tensor | None:
    """For a run of slices along one of the value's own axes."""
    partial = [(piece, span) for piece, span in zip(pieces, spans, strict=True) if piece.taken != "all"]
    if len(partial) != 1:
        return None
    (((merged, _, step), (extent, start, count)),) = partial
    if merged is None or step != 1 or not same([extent], [base.shape[axis := merged[0]]]):
        return None
    return overwriting.at_offset(base, start, reshaped(new, (*base.shape[:axis], count, *base.shape[axis + 1 :])), axis)
