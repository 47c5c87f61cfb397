"""Runs one part of a `torch.compile` graph on the device's own tensors. Nothing is recorded, and nothing moves."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from tileweld.dtypes import INT32
from tileweld.frontends.common.source import TensorInfo
from tileweld.frontends.torch.arrays import type_of
from tileweld.frontends.torch.parts import Part
from tileweld.frontends.torch.routine import Routine
from tileweld.frontends.torch.steps import Ref, Step, converts
from tileweld.graph import ops
from tileweld.model.dims import history_of
from tileweld.model.variants import Call, Variants
from tileweld.torch import copies, failures
from tileweld.torch.dispatch import kernel_of
from tileweld.torch.packing import pack_filters
from tileweld.torch.programs import new_variants, run_variants
from tileweld.torch.recipes import Result
from tileweld.torch.record import record
from tileweld.torch.settings import lock
from tileweld.torch.storage import Cell, Layout, Value, cell_of, is_unshared, layout_of, maker
from tileweld.torch.turns import turns
from tileweld.torch.views import inverse, memory_order

Order = tuple[int, ...]
#: How the device holds a tensor: the order of its axes, and its layout if that has a block format.
Held = tuple[Order, Layout | None]
_dense_copy = kernel_of(torch.ops.aten._to_copy.default)
_DECODE = "decode_blocks.python"
converts(_DECODE)(lambda step, *args: ops.decode_blocks(*args))


class _Binding(NamedTuple):
    """What one call shares with the next, if that is like it."""

    #: Those of the guarded tensors. None if some had to be copied.
    layouts: list[Any] | None
    held: list[Held]
    #: The shapes of the other tensors, and the numbers.
    sizes: Any
    variants: Variants
    call: Call


class DeviceRunner:
    __name__ = "part"

    def __init__(self, part: Part, options: Mapping[str, Any]) -> None:
        """Its weights are among the part's tensors. `options` has those of `tileweld.compile` that the user gave."""
        self._part, self._options = part, options
        self._names = [info.name for info in part.tensors]
        self._numbers = [(info.name, at) for at, info in enumerate(part.numbers, len(part.tensors))]
        filters = {step.args[1].name for step in part.steps if step.kind == "convolution" and not step.args[6]}
        self._filters = [at for at, name in enumerate(self._names) if name in filters]
        self._variants: dict[tuple[Held, ...], tuple[Routine, Variants]] = {}
        self._others = [at for at in range(len(self._names)) if at not in part.guarded]
        self._orders = [tuple(order or ()) for order in part.permutations]
        self._latest: _Binding | None = None

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        turns.take()
        with lock:
            while self._filters:
                pack_filters(args[self._filters.pop()])
            binding, values = self._bound(args)
            record.follows_compiled = True
            cells = self._updated_cells(args, values)
            updated = map(self._part.updates.__getitem__, cells)
            donated = frozenset([self._names[at] for at in updated if is_unshared(values, at, holders=2)])
            arrays = dict(zip(self._names, map(attrgetter("data"), values), strict=True))
            made = run_variants(binding.variants, binding.call.given(arrays), donated=donated)
            tensors, results = [], []
            for at, (info, order) in enumerate(zip(self._part.outputs, self._orders, strict=True)):
                layout, make = _result(info.dtype, (array := made[info.name]).shape, order)
                results.append(value := Value(layout, array))
                if at in cells:
                    cells[at].value = value
                tensors.append(args[self._part.updates[at]] if at in cells else make(value))
            spread = functools.partial(failures.spread_to_all, range(len(values), len(values) + len(results)))
            failures.note([*made.values()], dict(enumerate((*values, *results))), spread, {})
            return tensors

    def _updated_cells(self, args: Sequence[Any], values: Sequence[Value]) -> dict[int, Cell]:
        """By output: those whose whole value it replaces."""
        cells = ((output, at, cell_of(args[at])) for output, at in self._part.updates.items())
        return {output: cell for output, at, cell in cells if cell.value is values[at]}

    def _bound(self, args: Sequence[Any]) -> tuple[_Binding, list[Value]]:
        """Gives the values too, all computed. Dynamo has checked the strides of most, which spares a look at those."""
        tensors, latest = args[: len(self._names)], self._latest
        values = [x.untyped_storage().cell.value for x in tensors]
        layouts = [value.data is not None and value.layout for value in map(values.__getitem__, self._part.guarded)]
        is_known = latest is not None and layouts == latest.layouts
        held: list[Any] = [*latest.held] if latest and is_known else [None] * len(tensors)
        for at in self._others if is_known else range(len(tensors)):
            held[at], values[at] = _as_an_array(tensors[at])
        record.flush()
        for value in filter(attrgetter("error"), values):
            failures.raise_if_failed(value)
        # As arrays, floats are told apart by their bits, which is right for NaN and for -0.0 too.
        numbers = {name: args[at] if type(args[at]) is int else np.array(args[at]) for name, at in self._numbers}
        bits = [x if type(x) is int else x.tobytes() for x in numbers.values()]
        sizes = [values[at].data.shape for at in self._others], bits
        if latest is None or not is_known or (held, sizes) != (latest.held, latest.sizes):
            if (found := self._variants.get(tuple(held))) is None:
                found = self._variants[tuple(held)] = self._new_variants(held)
            shapes = {name: value.data.shape for name, value in zip(self._names, values, strict=True)}
            are_own = is_known or all(values[at] is cell_of(tensors[at]).value for at in self._part.guarded)
            layouts = [values[at].layout for at in self._part.guarded]
            call = Call(found[0].build, shapes, numbers, {}).for_reuse()
            self._latest = latest = _Binding(layouts if are_own else None, held, sizes, found[1], call)
        return latest, values

    def _new_variants(self, held: Sequence[Held]) -> tuple[Routine, Variants]:
        """A step takes the place of each tensor that is packed, or lies in another order, under its name."""
        part, dims, views = self._part, dict(self._part.dims), []
        inputs = {info.name: info for info in (*part.tensors, *part.numbers)}
        for name, (order, packed) in zip(self._names, held, strict=True):
            dims[name] = tuple(dims[name][axis] for axis in order)
            if packed:
                views.append(Step(name, _DECODE, (Ref(name), packed.format, packed.shape, inputs[name].dtype), {}))
                inputs[name], dims[name] = TensorInfo(name, INT32, packed.packed_shape), packed.packed_shape
            if [*order] != sorted(order):
                views.append(Step(name, "permute.default", (Ref(name), inverse(order)), {}))
        routine = Routine(
            inputs=inputs,
            by_value=[info.name for info in part.numbers],
            dims=dims,
            weights={},
            steps=[*views, *part.steps],
            outputs={info.name: info for info in part.outputs},
            resident=True,
        )
        return routine, new_variants(history_of(routine), repr(routine), **self._options)


@functools.lru_cache(4096)
def _result(dtype: np.dtype, shape: tuple[int, ...], order: Order) -> tuple[Layout, Callable[[Value], torch.Tensor]]:
    x = torch.empty(shape, dtype=getattr(torch, dtype.name), device="meta")
    return layout_of(x.dtype, shape), maker(*Result.like(x.permute(order) if order else x)[1:])


@functools.lru_cache(4096)
def _order(layout: Layout, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Order | None:
    """The order in which the device holds a tensor's axes, if the tensor is all of its value."""
    order = memory_order(shape, strides)
    sizes = [shape[axis] for axis in order]
    is_dense = all(sizes[at] == 1 or strides[axis] == math.prod(sizes[at + 1 :]) for at, axis in enumerate(order))
    if not is_dense or layout.dtype != dtype or layout.shape != tuple(sizes):
        return None
    return order if layout.packing is None else tuple(order[at] for at in layout.packing)


def _as_an_array(x: torch.Tensor) -> tuple[Held, Value]:
    value, shape = cell_of(x).value, x.shape
    if 0 in shape:
        return (tuple(range(x.ndim)), None), Value(value.layout, np.empty(shape, type_of(x.dtype)))
    order = _order(value.layout, x.dtype, shape, x.stride())
    if order is not None and (value.data is not None or value.slot is not None):
        return (order, value.layout if value.layout.format else None), value
    copy = _dense_copy(x)
    if (
        copies.is_whole(x) and not value.layout.format
    ):  # It is another shape of the same bytes, as a loaded weight is. Once will do.
        cell_of(x).value = cell_of(copy).value
    return _as_an_array(copy)
