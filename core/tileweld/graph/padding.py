"""Turns a graph with symbolic sizes into one of fixed shapes, which serves every length up to a capacity.

An axis's capacity is its greatest length, and its live elements come first. The rest may hold anything, NaN too, so
it is replaced wherever a primitive would combine it with live ones. Each root says where that is, in its
`length_rule`. The rules of views and of elementwise primitives are here.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tileweld.dtypes import INT32, INT64, extremes
from tileweld.errors import LimitError
from tileweld.graph import primitives as p
from tileweld.graph.ops import call
from tileweld.graph.ops.call import apply
from tileweld.graph.ops.elementwise import cast, minimum, where
from tileweld.graph.ops.scans import scanned
from tileweld.graph.ops.shapes import take
from tileweld.graph.sizes import (
    MAX_LENGTH,
    Capacity,
    Guard,
    Lengths,
    Size,
    bounds,
    is_exactly,
    is_fixed,
    need_the_same,
    needed,
    same,
    unknown,
    unknowns,
    value_of,
)
from tileweld.graph.tensor import LENGTHS, Computation, Origin, Scope, Shape, Tensor, ancestors

log = logging.getLogger("tileweld")


def appends(computation: Computation) -> Iterator[tuple[Tensor, Tensor, int]]:
    """The outputs that are an input with more at the end of a symbolic axis, each with that input and the axis."""
    taken = set()
    for x in dict.fromkeys(computation.outputs.values()):
        # Legalizing takes an int64 apart, so it is copied.
        if not isinstance(x.op, p.Concat) or len(x.inputs) == 1 or x.dtype == INT64:
            continue
        if isinstance((past := x.inputs[0]).op, p.Input) and not is_fixed(past.shape[x.op.axis]) and past not in taken:
            taken.add(past)
            yield x, past, x.op.axis


def pad_to(computation: Computation, lengths: Lengths, capacities: Mapping[Size, int]) -> Computation:
    """`lengths` gives each Dim as an int, or in terms of unknowns, whose names are their places in `LENGTHS`.

    An axis has capacity for the greatest value of its size, unless `capacities` says otherwise.
    """
    padder = _Padder(lengths, capacities, {x for x, _, _ in appends(computation)}, _pinned(computation.guards))
    new: dict[Tensor, Tensor] = {}
    for x in ancestors((*computation.inputs.values(), *computation.results)):
        new[x] = padder.padded(x, [new[each] for each in x.inputs])
    inputs = {name: new[x] for name, x in computation.inputs.items()}
    if count := len({*unknowns(*lengths.values())}):
        with call.acting_as(Origin("input", padder.scope)):
            inputs = {LENGTHS: apply(p.Input(LENGTHS, (count,), INT32), name="lengths"), **inputs}
    return dataclasses.replace(
        computation,
        inputs=inputs,
        outputs={name: new[x] for name, x in computation.outputs.items()},
        checks=tuple(dataclasses.replace(check, failed=new[check.failed]) for check in computation.checks),
        guards={},
    )


def _pinned(guards: Iterable[Guard]) -> dict[Size, int]:
    """The sizes that a guard ties to one value, without their constant terms. An axis of n // 2 == 1 broadcasts."""
    zeros = (sign * size for size, relation in guards if relation == "==" for sign in (1, -1))
    return {zero - zero.offset: -zero.offset for zero in zeros}


def _live(extent: int) -> Any:
    return extent.live if isinstance(extent, Capacity) else extent


def _with(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def _fit(x: Tensor, shape: Shape, exactly: bool = True) -> Tensor:
    """Gives x these capacities. Two ways of computing one size may give it different bounds."""
    if (short := tuple(map(min, shape, x.shape))) != x.shape:
        x = apply(p.Slice((0,) * x.ndim, (1,) * x.ndim, short), x)
    if short != shape:
        extra = tuple(int(want) - int(have) for want, have in zip(shape, short, strict=True))
        x = apply(p.Pad((0,) * x.ndim, extra), x, call.constant(0, x.dtype))
        return apply(p.Reshape(shape), x)
    return apply(p.Reshape(shape), x) if exactly and not need_the_same(shape, x.shape) else x


def _broadcast_within(x: Tensor, shape: Shape, own: int = 0) -> Tensor:
    """Fits all but the last `own` axes to a shape that x broadcasts to."""
    shared = zip(x.shape[: x.ndim - own], shape[len(shape) - x.ndim :], strict=False)
    return _fit(x, (*(have if have == 1 else want for have, want in shared), *x.shape[x.ndim - own :]), False)


def _masked(x: Tensor, axis: int, fill: float, margin: int | None = None) -> Tensor:
    """x with `fill` past an axis's live length: all the way, or for `margin` elements at least."""
    if not isinstance(capacity := x.shape[axis], Capacity) or margin == 0:
        return x
    extent = int(capacity) if margin is None else Capacity(capacity, capacity.live, margin)
    return apply(p.Masked(axis, capacity.live, _with(x.shape, axis, extent)), x, call.constant(fill, x.dtype))


def _runs(old: Sequence[Any], new: Sequence[Any]) -> Iterator[tuple[int, int]]:
    """Cuts two shapes of one size into the shortest runs of axes with equal products. Gives where each ends."""
    ends = {math.prod(new[:end]): end for end in range(1, len(new))}
    last = 0
    for end in range(1, len(old)):
        if ends.get(math.prod(old[:end]), 0) > last:
            yield end, (last := ends[math.prod(old[:end])])
    yield len(old), len(new)


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    """A run of axes keeps its live elements first if only its leading one is symbolic. Any other is a gather."""
    if not math.prod(shape):
        return apply(p.Broadcast(shape), call.constant(0, x.dtype))
    old, new = (tuple(n for n in each if n != 1) for each in (x.shape, shape))
    done, first, start = tuple[int, ...](), 0, 0
    for end, stop in _runs([*map(_live, old)], [*map(_live, new)]):
        source, target, rest = old[first:end], new[start:stop], old[end:]
        if needed(source[1:] + target[1:]) or math.prod(source) != math.prod(target):
            flat = apply(p.Reshape((*done, math.prod(source), *rest)), x)
            x = take(flat, _places(source, target), len(done))
        done, first, start = done + target, end, stop
    return apply(p.Reshape(shape), x)


def _places(source: Shape, target: Shape) -> Tensor:
    """For each element of the target, where the one with the same live position lies in the source."""
    position = call.constant(0, INT32)
    for axis, extent in enumerate(target):
        iota = apply(p.Reshape((extent,) + (1,) * (len(target) - axis - 1)), apply(p.Iota((extent,))))
        position = position * _live(extent) + iota if axis else iota
    place, stride = call.constant(0, INT32), 1
    for extent in reversed(source[1:]):
        outer = position / _live(extent)
        place, position, stride = place + (position - outer * _live(extent)) * stride, outer, stride * int(extent)
    return place + position * stride


class _Padder:
    def __init__(
        self, lengths: Lengths, capacities: Mapping[Size, int], appended: set[Tensor], pinned: Mapping[Size, int]
    ) -> None:
        self.lengths, self.capacities, self.appended, self.pinned = lengths, capacities, appended, pinned
        self.scope = Scope(sealed=True)
        self.size = functools.cache(self._size)
        self.origin = functools.cache(lambda origin: dataclasses.replace(origin, scope=self.scope))

    def _size(self, size: Any) -> Any:
        if isinstance(size, Size) and (varying := size - size.offset) in self.pinned:
            return self.pinned[varying] + size.offset
        low, high = bounds(size := value_of(size, self.lengths))
        return low if low == high else size

    def capacity(self, size: Any) -> int:
        if not isinstance(size := self.size(size), Size):
            return size
        return Capacity(self.capacities.get(size) or max(2, size.high), size)  # An axis of 1 would broadcast.

    def padded(self, x: Tensor, inputs: list[Tensor]) -> Tensor:
        shape, op = tuple(map(self.capacity, x.shape)), x.op
        if not isinstance(op, p.Constant):
            fields = {name: self._bound(value) for name, value in vars(op).items()}
            op = dataclasses.replace(op, **fields | {"shape": shape} if "shape" in fields else fields)  # type: ignore
        with call.acting_as(self.origin(x.origin)):
            if isinstance(op, p.Input | p.Constant):
                return apply(op, name=x.name)
            if isinstance(op, p.WideIota):
                return _wide_iota(op)
            if isinstance(op, p.Iota):
                return _iota(op)
            symbolic = any(needed(each.shape) for each in inputs) or needed(shape)
            if not symbolic and is_fixed(*getattr(op, "starts", ()), *getattr(op, "before", ())):
                return apply(op, *inputs)
            return _fit(self._rule(op, inputs, shape, x in self.appended), shape)

    def _bound(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._bound, value))
        return self.size(value) if isinstance(value, Size) else value

    def _rule(self, op: Any, inputs: list[Tensor], shape: Shape, appended: bool) -> Tensor:
        x = inputs[0]
        match op:
            case p.Cast() | p.Bitcast() | p.Permute() | p.Materialize() | p.Require():
                pass
            case p.Elementwise() | p.Broadcast():
                inputs = [_broadcast_within(each, shape) for each in inputs]
            case p.Reshape():
                return _reshaped(x, shape)
            case p.Slice(starts, steps):
                return _sliced(x, starts, steps, shape)
            case p.Concat(axis):
                return _joined(inputs, axis, shape, appended)
            case p.Pad(before, after):
                return _bordered(x, inputs[1], before, after, shape)
            case p.Gather(axis) if isinstance(capacity := x.shape[axis], Capacity):
                given = cast(inputs[1], INT32)  # An index beyond int32 fails its check.
                counted = minimum(where(given < 0, given + capacity.live, given), capacity.live - 1)
                inputs[1] = where(counted < 0, 0, counted)
            case p.Gather():
                pass
            case p.Root():
                return _root(op, inputs, shape)
            case _:
                raise LimitError(f"{type(op).__name__} takes no symbolic size")
        return apply(op, *inputs)


def _wide_iota(op: p.WideIota) -> Tensor:
    """Where its numbers may pass int32, the device works them out from the lengths in int64."""
    try:
        return cast(_iota(op), INT64)
    except LimitError:
        if max(map(abs, bounds(op.start))) > extremes(INT64)[1]:
            raise LimitError(f"arithmetic on sizes gives {op.start}, which may not fit an int64") from None
    lengths = {dim.name: cast(apply(p.Iota((), unknown(*dim))), INT64) for dim in unknowns(op.start)}
    return cast(apply(p.Iota(op.shape)), INT64) * op.step + value_of(op.start, lengths)


def _iota(op: p.Iota) -> Tensor:
    """If a capacity is at fault, the run is then compiled for its exact lengths."""
    reach = (math.prod(op.shape) - 1) * op.step
    for end in (*bounds(op.start), *bounds(op.start + reach)):
        if abs(end) > MAX_LENGTH:
            raise LimitError(f"arithmetic on sizes gives {end:,}, which doesn't fit the device's 32-bit integers")
    return apply(p.Iota(op.shape, op.start, op.step))


def _sliced(x: Tensor, starts: Shape, steps: Shape, shape: Shape) -> Tensor:
    for axis, (start, step, count) in enumerate(zip(starts, steps, shape, strict=True)):
        if not is_fixed(start) or (count and not 0 <= start + (int(count) - 1) * step < x.shape[axis]):
            x = take(x, apply(p.Iota((count,), start, step)), axis)
        elif start or step != 1 or not same([_live(count)], [_live(x.shape[axis])]):
            moves = (_with((0,) * x.ndim, axis, start), _with((1,) * x.ndim, axis, step))
            x = apply(p.Slice(*moves, _with(x.shape, axis, count)), x)
    return x


def _joined(parts: list[Tensor], axis: int, shape: Shape, appended: bool) -> Tensor:
    parts = [_fit(x, _with(shape, axis, x.shape[axis]), False) for x in parts if x.shape[axis]] or parts[:1]
    first = next((at for at, x in enumerate(parts[:-1]) if isinstance(x.shape[axis], Capacity)), None)
    if first is None:
        return apply(p.Concat(axis), *parts)
    head = parts[0] if not first else apply(p.Concat(axis), *parts[: first + 1])
    length = _live(head.shape[axis])
    rest = parts[first + 1 :]
    capacity, live = sum(int(x.shape[axis]) for x in rest), sum(_live(x.shape[axis]) for x in rest)
    capacity = Capacity(capacity, live) if isinstance(live, Size) else capacity
    tail = rest[0] if len(rest) == 1 else _joined(rest, axis, _with(shape, axis, capacity), False)
    if appended and isinstance(head.op, p.Input) and head.shape == shape and tail.size:
        return apply(p.Append(axis, length, shape), head, tail)
    moved = take(tail, apply(p.Iota((shape[axis],), -length)), axis)
    return apply(p.Masked(axis, length, shape), _fit(head, shape, False), moved)


def _bordered(x: Tensor, fill: Tensor, before: Sequence[Any], after: Shape, shape: Shape) -> Tensor:
    if not x.size:
        return apply(p.Broadcast(shape), fill)
    ends = [_live(extent) + width for extent, width in zip(x.shape, before, strict=True)]
    for axis, width in enumerate(before):
        if not is_fixed(width):
            extent = ends[axis] if is_fixed(ends[axis]) else shape[axis]
            moved = take(x, apply(p.Iota((extent,), -width)), axis)
            x = apply(p.Masked(axis, width, moved.shape), apply(p.Broadcast(moved.shape), fill), moved)
    before = tuple(width if is_fixed(width) else 0 for width in before)
    # After a fixed end, all spare capacity is border.
    extra = (int(shape[axis]) - end if is_fixed(end) else 0 for axis, end in enumerate(ends))
    x = _fit(apply(p.Pad(before, tuple(extra)), x, fill), shape, False)
    for axis, end in enumerate(ends):
        if not is_fixed(end) and not is_exactly(after[axis], 0):
            x = apply(p.Masked(axis, end, shape), x, fill)
    return x


def _root(op: Any, inputs: list[Tensor], shape: Shape) -> Tensor:
    """Applies a `Root` as its `length_rule` says."""
    rule: p.LengthRule | None = op.length_rule(*inputs)
    if rule is None:
        # Nothing says which elements it combines, so none of its axes can safely be longer than its live length.
        _warn_of_missing_rule(type(op).__name__)
        raise LimitError(f"{type(op).__name__} takes no symbolic size")
    positions = math.prod(_live(inputs[0].shape[axis]) for axis in rule.clamped_to)
    for operand, own in rule.broadcasts.items():
        inputs[operand] = _broadcast_within(inputs[operand], shape, own)
    inputs = _matched(inputs, rule.matched)
    for operand, axis, value, margin in rule.fills:
        inputs[operand] = _masked(inputs[operand], axis % inputs[operand].ndim, value, margin)
    # A long scan is cut into blocks, which had to wait until its line had a capacity.
    result = scanned(op.kind, *inputs) if isinstance(op, p.Scan) else apply(op, *inputs)
    return minimum(result, positions - 1) if rule.clamped_to else result


def _matched(inputs: Sequence[Tensor], axes: Sequence[tuple[int, int]]) -> list[Tensor]:
    """Gives some operands' axes one extent: a fixed one if there is any, and else the first one's capacity."""
    fitted = list(inputs)
    extents = [inputs[operand].shape[axis] for operand, axis in axes]
    extents.sort(key=lambda extent: isinstance(extent, Capacity))
    for operand, axis in axes:
        x = fitted[operand]
        fitted[operand] = _fit(x, _with(x.shape, axis % x.ndim, extents[0]))
    return fitted


@functools.cache
def _warn_of_missing_rule(name: str) -> None:
    """Once for each root."""
    log.warning(
        "The root %s has no rule for live lengths, so a graph that gives it a symbolic size is compiled again for each "
        'length. Add a length_rule method to it: see "Adding a root" in docs/architecture.md',
        name,
    )
