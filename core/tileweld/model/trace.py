"""A graph with Dims, and the buckets of lengths that it is compiled for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tileweld.graph.measure import Measure
from tileweld.graph.padding import appends, pad_to
from tileweld.graph.sizes import Guard, Size, is_fixed, unknown, unknowns, value_of
from tileweld.graph.tensor import Computation, Shape, ancestors

#: By the Dim's name.
Lengths = Mapping[str, int]

#: Capacities double. They grow eightfold while no tensor, and no input or output, has more elements than these.
_CHEAP_TENSOR, _CHEAP_TRANSFER = 2**22, 2**18
_LEAST_CAPACITY = 4
#: A KV cache that grows by one is in no hurry to need its next bucket.
_LEAST_CACHE = 256


class Span(NamedTuple):
    """The lengths of one Dim that a bucket serves: all up to a capacity, or exactly that one."""

    capacity: int
    is_exact: bool = False


#: A span for each free Dim.
Spans = tuple[Span, ...]


def _power(length: int, least: int, factor: int) -> int:
    while least < length:
        least *= factor
    return least


class Trace:
    """It holds for the lengths that meet its guards. It keeps the graph, and so its weights, on the host."""

    def __init__(self, computation: Computation, numbers: Mapping[str, Size] | None = None) -> None:
        """`numbers` has the integers that a run is given beside its arrays, in Dims."""
        self._computation = computation
        self.measure = Measure(computation, numbers or {})
        caches: dict[Any, Any] = {past.shape[axis]: x.shape[axis] for x, past, axis in appends(computation)}
        #: For each Dim that counts a KV cache, that one's length after a run.
        self._totals = {past.name: total for past, total in caches.items() if past.name}
        self._most = {name: dim.high for name, dim in self.measure.dims.items()}
        #: Each Dim in terms of the free ones.
        self._solved: dict[str, Any] = {name: unknown(*dim) for name, dim in self.measure.dims.items()}
        #: For each Dim that a guard ties to one value, the operator that needs it so.
        self.pinned: dict[str, str] = {}
        for guard, operator in computation.guards.items():
            self._take_in(guard, operator)
        self.free = [name for name, size in self._solved.items() if isinstance(size, Size) and size.name == name]
        ports = (*computation.inputs.values(), *computation.outputs.values())
        self._cheap = {x.size: _CHEAP_TENSOR for x in ancestors(computation.results) if not is_fixed(x.size)}
        self._cheap |= {x.size: _CHEAP_TRANSFER for x in ports if not is_fixed(x.size)}
        self._outputs: dict[Shape, list[str]] = {}
        for name, x in computation.outputs.items():
            self._outputs.setdefault(x.shape, []).append(name)
        self._buckets: dict[Spans, Spans] = {}
        #: The buckets that were too large for the device.
        self.refused: set[Spans] = set()

    def _take_in(self, guard: Guard, operator: str) -> None:
        """Learns what it can from a guard: a Dim's greatest length, or that it follows from others."""
        size = value_of(guard.size, self._solved)
        # A cache's own Dim should stay free, so it is tried last.
        for dim in sorted(set(unknowns(size)), key=lambda dim: (dim.name in self._totals, dim.name)):
            alone = unknown(*dim)
            if guard.relation == ">=" and is_fixed(most := size + alone):
                self._most[dim.name] = min(self._most[dim.name], most)
            if guard.relation != "==":
                continue
            for rest in (alone - size, alone + size):
                if is_fixed(rest) or (dim not in unknowns(rest) and all(c > 0 for m, c in rest.terms if m)):
                    self._substitute(dim.name, rest, operator)
                    return

    def _substitute(self, name: str, size: Any, operator: str) -> None:
        known = self._solved | {name: size}
        self._solved = {each: value_of(solution, known) for each, solution in self._solved.items()}
        for each, solution in self._solved.items():
            if is_fixed(solution):
                self.pinned.setdefault(each, operator)

    def bucket(self, lengths: Lengths) -> Spans:
        """The one that serves these lengths. It depends on nothing that ran before."""
        doubled = self._spans(lengths, 2)
        if (spans := self._buckets.get(doubled)) is None:
            coarse = self._spans(lengths, 8)
            spans = self._buckets[doubled] = coarse if self._is_cheap(coarse) else doubled
        return self.exactly(lengths) if spans in self.refused else spans

    def exactly(self, lengths: Lengths) -> Spans:
        return tuple(Span(lengths[name], is_exact=True) for name in self.free)

    def _spans(self, lengths: Lengths, factor: int) -> Spans:
        return tuple([self._span(name, lengths, factor) for name in self.free])

    def _span(self, name: str, lengths: Lengths, factor: int) -> Span:
        if (total := self._totals.get(name)) is not None:
            capacity = _power(value_of(total, lengths), _LEAST_CACHE, 2)
            return Span(min(capacity, value_of(total, self._most)))
        if lengths[name] < 2:  # Such an axis needs other kernels, or none.
            return Span(lengths[name], is_exact=True)
        return Span(min(_power(lengths[name], _LEAST_CAPACITY, factor), self._most[name]))

    def _is_cheap(self, spans: Spans) -> bool:
        free = {name: span.capacity for name, span in zip(self.free, spans, strict=True)}
        greatest = {name: value_of(size, free) for name, size in self._solved.items()}
        return all(value_of(size, greatest) <= most for size, most in self._cheap.items())

    def padded(self, spans: Spans) -> Computation:
        """The graph of fixed shapes for a bucket."""
        free, count = dict[str, Any](), 0
        for name, span in zip(self.free, spans, strict=True):
            if span.is_exact:
                free[name] = span.capacity
            else:
                free[name] = unknown(str(count), 0, span.capacity)  # Its name is its place among the live lengths.
                count += 1
        lengths = {name: value_of(size, free) for name, size in self._solved.items()}
        # A cache has the same capacity before and after a run, so that it can grow in place.
        growing = [name for name in self._totals if not is_fixed(free.get(name))]
        capacities = {value_of(self._totals[name], lengths): free[name].high for name in growing}
        return pad_to(self._computation, lengths, capacities)

    def live_lengths(self, spans: Spans, lengths: Lengths) -> list[int]:
        """What the padded graph reads on the device."""
        return [lengths[name] for name, span in zip(self.free, spans, strict=True) if not span.is_exact]

    def output_shapes(self, lengths: Lengths) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for shape, names in self._outputs.items():
            shapes |= dict.fromkeys(names, tuple([value_of(size, lengths) for size in shape]))
        return shapes
