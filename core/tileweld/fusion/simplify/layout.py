"""Sinks permutes through the operators that work in any layout, until they meet their inverses.

An NCHW convolution is an NHWC one between two permutes, so this moves a whole model to NHWC.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tileweld.fusion.simplify.rules import only_moves_units
from tileweld.fusion.simplify.simplifier import Simplifier
from tileweld.graph.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Elementwise,
    Gather,
    Input,
    Pad,
    Permute,
    Reduce,
    Require,
    Reshape,
    Root,
    Slice,
)
from tileweld.graph.sizes import typical
from tileweld.graph.tensor import Op, Origin, Shape, Tensor, ancestors

Axes = tuple[int, ...]

_TRANSPARENT = (Broadcast, Cast, Concat, Elementwise, Gather, Pad, Reduce, Reshape, Slice)


class Permuted(NamedTuple):
    """A value that is `base` permuted by `axes`, with the permute yet to be applied."""

    base: Tensor
    axes: Axes
    #: Whether a contraction or a window made `base`, so that work in its layout can join that kernel.
    anchored: bool = False
    #: The operator that asked for the permute; None if there is none to apply.
    origin: Origin | None = None


def _argsort(values: Sequence[int]) -> Axes:
    """Stable. Of a permutation, this is the inverse."""
    return tuple(sorted(range(len(values)), key=values.__getitem__))


def _pick(values: Sequence[int], axes: Sequence[int]) -> Axes:
    return tuple(values[axis] for axis in axes)


def _plain(x: Tensor, anchored: bool = False) -> Permuted:
    return Permuted(x, tuple(range(x.ndim)), anchored)


def sink_permutes(results: Sequence[Tensor], simplifier: Simplifier) -> list[Tensor]:
    order = ancestors(results)
    uses = Counter([*results, *(source for x in order for source in x.inputs)])
    # Sinking a permute that comes from an input gains nothing, unless it will meet another.
    feeds_permute: set[Tensor] = set()
    for x in reversed(order):
        if isinstance(x.op, Permute) or (x in feeds_permute and isinstance(x.op, (*_TRANSPARENT, Require))):
            feeds_permute.update(x.inputs)
    sinker = _Sinker(simplifier)
    values: dict[Tensor, Permuted] = {}
    for x in order:
        values[x] = sinker.visit(x, [values[source] for source in x.inputs], x in feeds_permute)
        for source in x.inputs:
            uses[source] -= 1
            if not uses[source]:
                del values[source]  # Frees the steps on the way to a folded weight.
    return [sinker.applied(values[x]) for x in results]


class _Sinker:
    def __init__(self, simplifier: Simplifier) -> None:
        self.simplifier = simplifier
        self.make = simplifier.make
        #: The operators that hold a convolution or a pool.
        self.windowed: set[Origin] = set()

    def _may_wait(self, permute: Tensor, value: Permuted) -> bool:
        """Without fusion, the user's permutes stay in place, as kernels. Only those within NCHW operators move."""
        return self.simplifier.fuse or permute.origin in self.windowed or value.origin is not None

    def applied(self, value: Permuted, user: Origin | None = None) -> Tensor:
        if value.origin is None:
            return value.base
        # Unfused, an operator is a kernel, and so a pending permute joins the operator that needs it.
        origin = value.origin if user is None or self.simplifier.fuse else user
        return self.make(Permute(value.axes), [value.base], origin)

    def visit(self, x: Tensor, inputs: list[Permuted], feeds_permute: bool) -> Permuted:
        anchored = any(value.anchored for value in inputs)
        match x.op:
            case Input():
                return _plain(x if x.size else self.simplifier.make(Reshape(x.shape), [x], x.origin))
            case Require():
                return inputs[0]
            case Constant(value=value):
                return _plain(self.simplifier.constant(value, x.origin, x.name))
            case Permute(axes=axes) if not isinstance(inputs[0].base.op, Constant) and self._may_wait(x, inputs[0]):
                axes = _pick(inputs[0].axes, axes)
                return Permuted(inputs[0].base, axes, anchored, None if axes == tuple(range(x.ndim)) else x.origin)
        pending = [value for value in inputs if value.origin is not None and (value.anchored or feeds_permute)]
        if (
            pending
            and x.size
            and isinstance(x.op, _TRANSPARENT)
            and (sunk := self._sink(x, inputs, pending, feeds_permute))
        ):
            return sunk
        if isinstance(x.op, Root) and "image" in x.op.accesses:
            self.windowed.add(x.origin)
        made = self.make(x.op, [self.applied(value, x.origin) for value in inputs], x.origin)
        return _plain(made, anchored or (isinstance(x.op, Root) and not isinstance(x.op, Reduce)))

    def _sink(self, x: Tensor, inputs: list[Permuted], pending: list[Permuted], feeds_permute: bool) -> Permuted | None:
        lead = max(pending, key=lambda value: (typical(value.base.size), value.anchored))
        if isinstance(x.op, Elementwise | Concat):
            if len(lead.axes) != x.ndim:
                return None
            op: Op = Concat(lead.axes[x.op.axis]) if isinstance(x.op, Concat) else x.op
            axes, others = lead.axes, [value for value in inputs if value.axes != lead.axes]
            # An operand in another layout has to be transposed instead, which must be the smaller job.
            rival = max((typical(value.base.size) for value in others if _needs_transpose(value, axes)), default=0)
            if rival >= typical(lead.base.size) and not (lead.anchored and feeds_permute):
                return None
            operands = [self._in_layout(value, axes, x.origin) for value in inputs]
        elif isinstance(x.op, Reshape):
            first, axes = _reshape_behind(lead, x.shape)
            # A channel shuffle has to move elements anyway, but needn't leave the layout for it.
            if not (only_moves_units(lead.base.shape, first) or (lead.anchored and feeds_permute)):
                return None
            op, operands = Reshape(_pick(x.shape, _argsort(axes))), [self.make(Permute(first), [lead.base], x.origin)]
        else:
            lead = inputs[0]
            if lead.origin is None or (moved := _behind(x, lead)) is None:
                return None
            op, axes = moved
            operands = [lead.base, *(self.applied(value, x.origin) for value in inputs[1:])]
        made = self.make(op, operands, x.origin)
        if isinstance(made.op, Constant) or axes == tuple(range(x.ndim)):
            return _plain(self.make(Permute(axes), [made], x.origin), lead.anchored)
        assert lead.origin is not None
        return Permuted(made, axes, lead.anchored, lead.origin if self.simplifier.fuse else x.origin)

    def _in_layout(self, value: Permuted, axes: Axes, origin: Origin) -> Tensor:
        """The tensor that gives the value when it is permuted by `axes`."""
        base, missing = value.base, len(axes) - len(value.axes)
        if value.axes == axes or not base.ndim:
            return base
        base = self.make(Reshape((1,) * missing + base.shape), [base], origin)
        return self.make(Permute(_conversion(value, axes)), [base], origin)


def _conversion(value: Permuted, axes: Axes) -> Axes:
    missing = len(axes) - len(value.axes)
    return _pick((*range(missing), *(axis + missing for axis in value.axes)), _argsort(axes))


def _needs_transpose(value: Permuted, axes: Axes) -> bool:
    shape = (1,) * (len(axes) - len(value.axes)) + value.base.shape
    return not isinstance(value.base.op, Constant) and not only_moves_units(shape, _conversion(value, axes))


def _behind(x: Tensor, value: Permuted) -> tuple[Op, Axes] | None:
    """The primitive that does the work of x before its input's permute, and the permute that then follows."""
    axes, back = value.axes, _argsort(value.axes)
    match x.op:
        case Cast():
            return x.op, axes
        case Broadcast(shape=shape) if len(shape) == len(axes):
            return Broadcast(_pick(shape, back)), axes
        case Slice(starts=starts, steps=steps, shape=shape):
            return Slice(_pick(starts, back), _pick(steps, back), _pick(shape, back)), axes
        case Pad(before=before, after=after):
            return Pad(_pick(before, back), _pick(after, back)), axes
        case Reduce(kind=kind, axes=reduced):
            moved = _pick(axes, reduced)
            if not kind.startswith("arg") or list(moved) == sorted(moved):
                return Reduce(kind, tuple(sorted(moved))), axes
        case Gather(axis=axis):
            at, rank = axes[axis], x.inputs[1].ndim
            shifted = [other + (rank - 1) * (other > at) for other in axes]
            return Gather(at), (*shifted[:axis], *range(at, at + rank), *shifted[axis + 1 :])
    return None


def _reshape_behind(value: Permuted, shape: Shape) -> tuple[Axes, Axes]:
    """Splits a permute around the reshape that follows it, leaving as much as possible for afterwards.

    What must come first is whatever brings the axes that the reshape merges side by side, in order.
    """
    spots = [spot for spot in value.axes if value.base.shape[spot] != 1]
    sizes = _pick(value.base.shape, spots)
    # Both old and new axes are sorted by where the first old axis of their run lies in the base.
    old_places: list[int] = []
    new_places, place = [], -1
    cuts = {math.prod(sizes[:count]): count for count in range(len(sizes))}
    for axis, extent in enumerate(shape):
        if extent != 1 and (cut := cuts.get(math.prod(shape[:axis]))) is not None:
            old_places += [place] * (cut - len(old_places))
            place = spots[cut]
        new_places.append(place)
    old_places += [place] * (len(spots) - len(old_places))
    units = [spot for spot in value.axes if spot not in spots]
    return (*units, *_pick(spots, _argsort(old_places))), _argsort(_argsort(new_places))
