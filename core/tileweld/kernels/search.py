"""Merging and locating: each invocation finds one result by a binary search, so nothing is ever written twice."""

from collections.abc import Callable, Iterator

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index
from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body, BodyStep
from tileweld.graph.primitives import Locate, Merge
from tileweld.graph.sizes import MAX_LENGTH, bounds
from tileweld.kernels.evaluate import Evaluator, Point, Tensors
from tileweld.kernels.family import Family
from tileweld.kernels.place import Place
from tileweld.kernels.schedule import Schedule, ceil_div
from tileweld.kernels.vectors import preferred_workgroup


def _first_not(k: Writer, start: Expr, end: Expr, longest: int, holds: Callable[[Expr], Expr]) -> Expr:
    """The first number from `start` to below `end` for which a condition no longer holds, or else `end`."""
    low, high = k.variable(start, "low"), k.variable(end, "high")
    with k.loop(min(bounds(longest)[1], MAX_LENGTH).bit_length()):
        a, b = low.get(), high.get()
        middle = a + (b - a >> 1)
        onwards = holds(middle) & (a < b)
        low.set(k.select(onwards, middle + 1, a))
        high.set(k.select(onwards, b, middle))
    return low.get()


def _element(operands: Evaluator, step: BodyStep, leading: tuple[Index, ...], last: Expr) -> Expr:
    """A search may look just past either end, and then ignores what it saw."""
    k, most = operands.k, step.shape[-1] - 1
    return operands.at(
        step, Place(step.shape, (*leading, k.index(k.minimum(k.maximum(last, 0), k.size(most)), 0, most)))
    )


def _merged(operands: Evaluator, root: BodyStep, place: Place) -> Expr:
    """Finds how many of the results before this one come from the first run. Ties go to that run."""
    k, (keys, order), (row, pair, at) = operands.k, root.inputs, place.coordinates
    length, before = order.shape[2], k.value(at)

    def entry(run: int, number: Expr) -> Expr:
        return _element(operands, order, (row, pair * 2 + run), number)

    def in_order(first: Expr, second: Expr) -> Expr:
        return _element(operands, keys, (row,), entry(0, first)) <= _element(operands, keys, (row,), entry(1, second))

    ends = k.maximum(before - length, 0), k.minimum(before, length)
    a = _first_not(k, *ends, length, lambda taken: in_order(taken, before - taken - 1))
    b = before - a
    return k.select((a < length) & ((b >= length) | in_order(a, b)), entry(0, a), entry(1, b))


def _located(operands: Evaluator, root: BodyStep, place: Place) -> Expr:
    k, (ordered,) = operands.k, root.inputs
    wanted, start, end = k.value(place.position), k.constant(0, "i32"), k.size(ordered.size)
    last = _first_not(k, start, end, ordered.size, lambda at: _element(operands, ordered, (), at) <= wanted) - 1
    return k.select(_element(operands, ordered, (), last).eq(wanted), last, -1)


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    yield Schedule(kind="search", workgroup=preferred_workgroup(body.positions, capabilities))


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    root = body.root
    assert root is not None
    k = Writer(name, ceil_div(root.size, schedule.workgroup), schedule.workgroup)
    tensors, number = Tensors(k, body), k.group_id * k.workgroup + k.local_id
    with k.when(k.inside(number, root.size)):
        place = Place(root.shape, k.assume(number, root.size))
        found = (_merged if isinstance(root.op, Merge) else _located)(Evaluator(tensors, 1), root, place)
        Point(tensors, place, 1).finish(found).store()
    return k.finish()


FAMILY = Family(lambda root: root is not None and isinstance(root.op, Merge | Locate), schedules, {"search": write})
