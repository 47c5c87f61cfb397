"""Runs a graph with symbolic sizes at any lengths, by compiling it once for each bucket of them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tileweld.errors import DeviceError, LimitError, TileweldError
from tileweld.graph.measure import Measure
from tileweld.graph.padding import appends, pad_to
from tileweld.graph.sizes import Size, is_fixed, unknown, unknowns, value_of
from tileweld.graph.tensor import RUN_STATE, Computation, Shape, ancestors
from tileweld.runtime import Device, Program
from tileweld.runtime import feeds as feeding
from tileweld.runtime.device import DeviceArray
from tileweld.runtime.padded import Arrays, Padded
from tileweld.runtime.program import Feeds, Spec
from tileweld.runtime.report import Profile

#: Each Program holds device memory for its intermediates, so those that haven't run for longest are let go.
MAX_PROGRAMS = 32
#: Capacities double. They grow eightfold while no tensor, and no input or output, has more elements than these.
_CHEAP_TENSOR, _CHEAP_TRANSFER = 2**22, 2**18
#: A cache that grows by one is in no hurry to need its next bucket.
_LEAST_CACHE = 256

#: For each free Dim, its capacity, or its exact length as a negative number or 0.
Capacities = tuple[int, ...]


def _power(length: int, least: int, factor: int) -> int:
    while least < length:
        least *= factor
    return least


class Buckets:
    """It keeps the graph, and so its weights, on the host."""

    def __init__(self, computation: Computation, compile: Callable[[Computation], Program]) -> None:
        self._computation, self._compile = computation, compile
        self.measure = Measure(computation)
        caches: dict[Any, Any] = {past.shape[axis]: x.shape[axis] for x, past, axis in appends(computation)}
        #: For each Dim that counts a cache, that one's length after a run.
        self._totals = {past.name: total for past, total in caches.items() if past.name}
        self._most = {name: dim.high for name, dim in self.measure.dims.items()}
        #: Each Dim in terms of the free ones, and for those that are a constant, the operator that needs it so.
        self._solved: dict[str, Any] = {name: unknown(*dim) for name, dim in self.measure.dims.items()}
        self.forced: dict[str, str] = {}
        for (size, relation), operator in computation.guards.items():
            self._take_in(value_of(size, self._solved), relation, operator)
        self.free = [name for name, size in self._solved.items() if isinstance(size, Size) and size.name == name]
        ports = (*computation.inputs.values(), *computation.outputs.values())
        self._sizes = {x.size: _CHEAP_TENSOR for x in ancestors(computation.results) if not is_fixed(x.size)}
        self._sizes |= {x.size: _CHEAP_TRANSFER for x in ports if not is_fixed(x.size)}
        self._outputs: dict[Shape, list[str]] = {}
        for name, x in computation.outputs.items():
            self._outputs.setdefault(x.shape, []).append(name)
        self._coarse: dict[Capacities, Capacities] = {}
        #: The most recently used comes last. None stands for one that is too large for the device.
        self._programs: dict[Capacities, Program | None] = {}
        self._lock = threading.Lock()

    def _take_in(self, size: Any, relation: str, operator: str) -> None:
        """Learns what it can from a guard: a Dim's greatest length, or that it follows from others."""
        for dim in sorted(set(unknowns(size)), key=lambda dim: (dim.name in self._totals, dim.name)):
            alone = unknown(*dim)
            if relation == ">=" and is_fixed(most := size + alone):
                self._most[dim.name] = min(self._most[dim.name], most)
            for rest in (alone - size, alone + size) if relation == "==" else ():
                if is_fixed(rest) or (dim not in unknowns(rest) and all(c > 0 for m, c in rest.terms if m)):
                    self._solved = {n: value_of(s, self._solved | {dim.name: rest}) for n, s in self._solved.items()}
                    self.forced |= {
                        n: operator for n, s in self._solved.items() if is_fixed(s) and n not in self.forced
                    }
                    return

    def find(self, lengths: Mapping[str, int]) -> Padded:
        """The Program for lengths that `measure` has given. It compiles first if their bucket is new."""
        doubled = tuple([self._capacity(name, lengths, 2) for name in self.free])
        with self._lock:
            if (capacities := self._coarse.get(doubled)) is None:
                capacities = self._coarse[doubled] = self._coarser(lengths) or doubled
            if (program := self._program(capacities)) is None:
                program = self._program(capacities := tuple(-lengths[name] for name in self.free))
        assert program is not None
        shapes: dict[str, Shape] = {}
        for shape, names in self._outputs.items():
            shapes |= dict.fromkeys(names, tuple([value_of(size, lengths) for size in shape]))
        live = [lengths[name] for name, capacity in zip(self.free, capacities, strict=True) if capacity > 0]
        return Padded(program, np.array(live, np.int32), shapes)

    def close(self) -> None:
        with self._lock:
            for program in filter(None, self._programs.values()):
                program.close()
            self._programs.clear()

    def _capacity(self, name: str, lengths: Mapping[str, int], factor: int) -> int:
        if (total := self._totals.get(name)) is not None:
            return min(_power(value_of(total, lengths), _LEAST_CACHE, 2), value_of(total, self._most))
        # An axis of 0 or 1 needs other kernels, or none.
        return min(_power(lengths[name], 4, factor), self._most[name]) if lengths[name] > 1 else -lengths[name]

    def _coarser(self, lengths: Mapping[str, int]) -> Capacities | None:
        capacities = tuple(self._capacity(name, lengths, 8) for name in self.free)
        free = dict(zip(self.free, map(abs, capacities), strict=True))
        ends = {name: value_of(size, free) for name, size in self._solved.items()}
        return capacities if all(value_of(size, ends) <= most for size, most in self._sizes.items()) else None

    def _program(self, capacities: Capacities) -> Program | None:
        if capacities in self._programs:
            program = self._programs.pop(capacities)
        else:
            try:
                program = self._compile(self.padded(capacities))
            except (LimitError, DeviceError):
                if max(capacities, default=0) <= 0:
                    raise
                program = None
            if len(self._programs) >= MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
        self._programs[capacities] = program
        return program

    def padded(self, capacities: Capacities) -> Computation:
        free, count = dict[str, Any](), 0
        for name, capacity in zip(self.free, capacities, strict=True):
            free[name] = unknown(str(count), 0, capacity) if capacity > 0 else -capacity
            count += capacity > 0
        lengths = {name: value_of(size, free) for name, size in self._solved.items()}
        caches = {free[name]: total for name, total in self._totals.items() if not is_fixed(free.get(name))}
        return pad_to(
            self._computation, lengths, {value_of(total, lengths): past.high for past, total in caches.items()}
        )


class VaryingProgram(Program):
    """The Program of a graph with Dims. It tells of the bucket that ran last, or else of the largest."""

    def __init__(self, computation: Computation, device: Device, compile: Callable[[Computation], Program]) -> None:
        self.device = device
        self._buckets: Buckets | None = Buckets(computation, compile)
        self._specs = [
            {name: Spec(x.shape, x.dtype) for name, x in tensors.items() if name != RUN_STATE}
            for tensors in (computation.inputs, computation.outputs)
        ]
        self._latest: Program | None = None

    @property
    def inputs(self) -> dict[str, Spec]:
        return dict(self._specs[0])

    @property
    def outputs(self) -> dict[str, Spec]:
        return dict(self._specs[1])

    def __getattr__(self, name: str) -> Any:
        if name not in ("kernels", "memory"):
            raise AttributeError(name)
        if self._latest is None:
            buckets = self._opened()
            self._latest = buckets.find({name: dim.high for name, dim in buckets.measure.dims.items()}).program
        return getattr(self._latest, name)

    def run(self, feeds: Feeds | None = None, *, to_host: bool = True) -> dict[str, Any]:
        padded, arrays = self._find(feeds)
        return padded.run(arrays, to_host)

    def profile(self, feeds: Feeds | None = None, *, repeats: int = 5) -> Profile:
        padded, arrays = self._find(feeds)
        return padded.profile(arrays, repeats)

    def close(self) -> None:
        buckets, self._buckets = self._buckets, None
        if buckets is not None:
            buckets.close()

    def __repr__(self) -> str:
        return f"<Program for inputs of shapes {[spec.shape for spec in self._specs[0].values()]} on {self.device}>"

    def _opened(self) -> Buckets:
        if self._buckets is None:
            raise TileweldError("This Program was closed. Compile it again")
        return self._buckets

    def _find(self, feeds: Feeds | None) -> tuple[Padded, Arrays]:
        if type(feeds := {} if feeds is None else feeds) is not dict or feeds.keys() != self._specs[0].keys():
            feeding.check_names(feeds, self._specs[0])
        arrays, buckets = as_arrays(feeds), self._opened()
        padded = buckets.find(buckets.measure.lengths({name: array.shape for name, array in arrays.items()}))
        self._latest = padded.program
        return padded, arrays


def as_arrays(feeds: Feeds) -> dict[str, Any]:
    return {
        name: value if type(value) in (np.ndarray, DeviceArray) else feeding.as_array(value, f"Input {name!r}")
        for name, value in feeds.items()
    }
