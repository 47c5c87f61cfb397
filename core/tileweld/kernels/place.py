"""Places in tensors, and how views move them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from tileweld.blueprint.index import Atom, Index, ravel, unravel
from tileweld.blueprint.ir import I32, Value
from tileweld.fusion.body import BodyStep, Parameter
from tileweld.graph.primitives import Broadcast, Cast, Elementwise, Materialize, Packed, Permute, Reshape, Slice
from tileweld.graph.tensor import Shape


class Place:
    """An element, or a vector of them, by row-major position or by coordinates. The other is derived if needed."""

    def __init__(self, shape: Shape, at: Index | Sequence[Index]) -> None:
        self.shape = shape
        self.__dict__["position" if isinstance(at, Index) else "coordinates"] = at

    @cached_property
    def position(self) -> Index:
        return ravel(self.coordinates, self.shape)

    @cached_property
    def coordinates(self) -> Sequence[Index]:
        return unravel(self.position, self.shape)

    def at_lane(self, lane: int) -> Place:
        return Place(self.shape, [coordinate.at_lane(lane) for coordinate in self.coordinates])

    def reshaped(self, shape: Shape) -> Place:
        return self if shape == self.shape else Place(shape, self.position)

    def within(self, operand: BodyStep) -> Place:
        """The place in an operand that is broadcast to this shape."""
        shape = operand.shape
        if shape == self.shape:
            return self
        trailing = self.coordinates[len(self.shape) - len(shape) :]
        return Place(shape, [at if extent != 1 else Index() for at, extent in zip(trailing, shape, strict=True)])

    def through(self, view: BodyStep) -> Place | None:
        """The place in an affine view's input; None for any other step."""
        match view.op:
            case Reshape():
                return self.reshaped(view.inputs[0].shape)
            case Broadcast():
                return self.within(view.inputs[0])
            case Permute(axes):
                return Place(view.inputs[0].shape, [self.coordinates[axes.index(axis)] for axis in range(len(axes))])
            case Slice(starts, steps):
                moves = zip(self.coordinates, steps, starts, strict=True)
                return Place(view.inputs[0].shape, [at * step + start for at, step, start in moves])
        return None


def any_indices(*extents: int) -> list[Index]:
    """A symbolic index in [0, extent) for each extent. They show how a place varies, before any kernel is written."""
    return [Index.of(Atom("value", 0, n - 1, value=Value(at, I32))) for at, n in enumerate(extents)]


def behind_views(step: BodyStep, place: Place) -> tuple[BodyStep, Place]:
    """The first step that is no affine view, and the place there."""
    while inner := place.through(step):
        step, place = step.inputs[0], inner
    return step, place


def locate(step: BodyStep, place: Place) -> tuple[Parameter, Index] | None:
    """Where in memory a place is, if only affine views lie between."""
    step, place = behind_views(step, place)
    return (step.op, place.position) if isinstance(step.op, Parameter) else None


def loads(step: BodyStep, place: Place) -> Iterator[tuple[BodyStep, Index]]:
    """The reads that computing a step makes through affine views and elementwise operators, other members apart.

    Each is a parameter, or packed weights.
    """
    pending, seen = [(step, place)], set()
    while pending:
        each, place = pending.pop()
        if (each.member and each is not step) or (each, place.position) in seen:
            continue
        seen.add((each, place.position))
        if isinstance(each.op, Parameter):
            yield each, place.position
        elif inner := place.through(each):
            pending.append((each.inputs[0], inner))
        elif isinstance(each.op, Packed):
            yield each, place.position  # Its codes lie in this order.
        elif isinstance(each.op, Elementwise | Cast | Materialize):
            pending += [(operand, place.within(operand)) for operand in each.inputs]
