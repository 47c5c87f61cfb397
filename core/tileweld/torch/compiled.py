"""Runs one part of a `torch.compile` graph on the device's own tensors. Nothing is recorded, and nothing moves."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import ref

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
from tileweld.runtime import DeviceArray
from tileweld.runtime.partial import Partial
from tileweld.torch import copies, failures, storage
from tileweld.torch.dispatch import kernel_of
from tileweld.torch.packing import pack_filters
from tileweld.torch.programs import count_run, listeners, new_variants, run_variants, settled_program
from tileweld.torch.recipes import Result
from tileweld.torch.record import record
from tileweld.torch.settings import lock
from tileweld.torch.storage import Cell, Layout, Value, cell_of, layout_of, maker, unshared
from tileweld.torch.turns import turns
from tileweld.torch.views import inverse, memory_order

Order = tuple[int, ...]
Results = dict[str, DeviceArray]
#: How the device holds a tensor: the order of its axes, and its layout if that has a block format.
Held = tuple[Order, Layout | None]
_dense_copy = kernel_of(torch.ops.aten._to_copy.default)
_DECODE = "decode_blocks.python"
converts(_DECODE)(lambda step, *args: ops.decode_blocks(*args))


class _Binding(NamedTuple):
    """What one call shares with the next, if that is like it."""

    #: For each tensor, its value's layout, or None if it had to be copied.
    layouts: list[Layout | None]
    held: list[Held]
    #: The shapes of the tensors that aren't guarded, and the numbers.
    sizes: Any
    variants: Variants
    call: Call


class _Shortcut(NamedTuple):
    """A run with the weights given once."""

    binding: _Binding
    donated: list[int]
    #: The positions of the other tensors.
    changing: list[int]
    partial: Partial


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
        guarded, positions = {*part.guarded}, range(len(self._names))
        self._others = [at for at in positions if at not in guarded]
        self._is_weight = [at in guarded and at not in part.updates.values() for at in positions]
        self._orders = [tuple(order or ()) for order in part.permutations]
        self._ends = range(len(self._names) + len(part.outputs))
        self._spread = functools.partial(failures.spread_to_all, self._ends[len(self._names) :])
        #: Of the latest call: its weights' values, and what holds for as long as they stay.
        self._weights: list[ref[Value]] = []
        self._shortcut: _Shortcut | None = None
        self._latest: _Binding | None = None

    def __call__(self, *args: Any) -> list[torch.Tensor]:
        turns.take()
        with lock:
            while self._filters:
                pack_filters(args[self._filters.pop()])
            values = storage.values_of(args[: len(self._names)])
            weights = [*map(ref, compress(values, self._is_weight))]
            if not (is_steady := weights == self._weights):
                self._shortcut, self._weights = None, weights
            binding = self._bound(args, values)
            record.follows_compiled = True
            cells = self._updated_cells(args, values)
            donated = unshared(values, map(self._part.updates.__getitem__, cells), holders=2)
            made = self._repeated(binding, values, donated) or self._run(binding, values, donated, is_steady)
            tensors, results = [], []
            for at, (info, order) in enumerate(zip(self._part.outputs, self._orders, strict=True)):
                layout, make = _result(info.dtype, (array := made[info.name]).shape, order)
                results.append(value := Value(layout, array))
                if at in cells:
                    cells[at].value = value
                tensors.append(args[self._part.updates[at]] if at in cells else make(value))
            failures.note([*made.values()], self._ends, map(ref, values + results), self._spread, {})
            return tensors

    def _updated_cells(self, args: Sequence[Any], values: Sequence[Value]) -> dict[int, Cell]:
        """By output: those whose whole value it replaces."""
        cells = [(output, at, args[at].untyped_storage().cell) for output, at in self._part.updates.items()]
        return {output: cell for output, at, cell in cells if cell.value is values[at]}

    def _repeated(self, binding: _Binding, values: Sequence[Value], donated: list[int]) -> Results | None:
        shortcut = self._shortcut
        if shortcut is None or shortcut.binding is not binding or shortcut.donated != donated or listeners:
            return None
        arrays = {self._names[at]: values[at].data for at in shortcut.changing}
        if made := shortcut.partial.run(arrays):
            count_run(arrays, made)
        return made

    def _run(self, binding: _Binding, values: Sequence[Value], donated: list[int], is_steady: bool) -> Results:
        """Weights that two calls have shared are likely to stay."""
        arrays = dict(zip(self._names, map(attrgetter("data"), values), strict=True))
        spent = frozenset([self._names[at] for at in donated])
        made, found = run_variants(binding.variants, binding.call.given(arrays), donated=spent)
        self._shortcut = None
        if is_steady and (program := settled_program(found)):
            stay = [bool(x) and type(y.data) is DeviceArray for x, y in zip(binding.layouts, values, strict=True)]
            changing = [at for at, is_weight in enumerate(self._is_weight) if not (is_weight and stay[at])]
            partial = Partial(program, arrays, {self._names[at] for at in changing})
            self._shortcut = _Shortcut(binding, donated, changing, partial)
        return made

    def _bound(self, args: Sequence[Any], values: list[Value]) -> _Binding:
        """Leaves the values computed and dense. Dynamo has checked most strides, which spares a look at those."""
        latest, count = self._latest, len(values)
        layouts: list[Any] = [*latest.layouts] if latest else [None] * count
        held: list[Any] = [*latest.held] if latest else [None] * count
        unsure = self._shortcut.changing if self._shortcut else self._part.guarded
        strange = [at for at in unsure if values[at].layout is not layouts[at] or values[at].data is None]
        for at in {*self._others, *strange}:
            held[at], values[at] = _as_an_array(args[at])
            layouts[at] = values[at].layout if values[at] is cell_of(args[at]).value else None
        record.flush()
        for value in filter(attrgetter("error"), values):
            failures.raise_if_failed(value)
        # As arrays, floats are told apart by their bits, which is right for NaN and for -0.0 too.
        numbers = {name: args[at] if type(args[at]) is int else np.array(args[at]) for name, at in self._numbers}
        bits = [x if type(x) is int else x.tobytes() for x in numbers.values()]
        sizes = [values[at].data.shape for at in self._others], bits
        if latest is None or (layouts, held, sizes) != latest[:3]:
            if (found := self._variants.get(tuple(held))) is None:
                found = self._variants[tuple(held)] = self._new_variants(held)
            shapes = {name: value.data.shape for name, value in zip(self._names, values, strict=True)}
            call = Call(found[0].build, shapes, numbers, {}).for_reuse()
            self._latest = latest = _Binding(layouts, held, sizes, found[1], call)
        return latest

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
