"""A graph with Dims, and the general variants that it is compiled into."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tileweld.executable import Bucket
from tileweld.frontends.common.source import Shapes, Values
from tileweld.graph.measure import Measure, has_dims, nested
from tileweld.graph.sizes import MAX_LENGTH, Guard, Size, is_fixed, unknown, unknowns, value_of
from tileweld.graph.tensor import Computation, Shape
from tileweld.model.dims import with_cache_totals

if TYPE_CHECKING:
    from tileweld.frontends.common.graph import SourceGraph

Build = Callable[[Shapes, Values], "SourceGraph"]
#: By the Dim's name.
Lengths = Mapping[str, int]

#: A variant serves lengths up to this, which keeps arithmetic on them in one word, unless its first comes near it.
_USUAL_MOST, _HEADROOM = 2**20, 64
#: Without capability `live_sizes`, a variant serves the lengths up to the next power of this.
_RANGE_FACTOR = 4
#: A bucket's ends have so many significant bits, so its grids are at most a quarter too large along each Dim.
_BUCKET_BITS = 3
#: A KV cache that grows by one is in no hurry to be copied.
_LEAST_CACHE = 256


class Range(NamedTuple):
    """The lengths of one Dim that a variant serves. If that is just one, it is compiled in."""

    low: int
    high: int


#: One for each free Dim.
Ranges = tuple[Range, ...]


def _power(length: int, least: int, factor: int) -> int:
    while least < length:
        least *= factor
    return least


def _neighbours(length: int) -> Range:
    """The lengths that share a recording with this one."""
    step = 1 << max(0, (length - 1).bit_length() - _BUCKET_BITS)
    high = -(-length // step) * step
    return Range(high - step + 1, high)


class Trace:
    """It holds for the lengths that meet its guards. It keeps the graph, and so its weights, on the host."""

    def __init__(
        self, computation: Computation, numbers: Mapping[str, Any] | None = None, findings: Any = None
    ) -> None:
        """`numbers` has the integers that a run is given beside its arrays, in Dims."""
        from tileweld.graph.lengths import appends  # It imports the operators, which a warm start does without.

        self._computation, self.findings = computation, findings
        self.measure = Measure(computation, numbers or {})
        caches: dict[Any, Any] = {past.shape[axis]: x.shape[axis] for x, past, axis in appends(computation)}
        #: For each Dim that counts a KV cache, that one's length after a run.
        self._totals = {past.name: total for past, total in caches.items() if past.name}
        self._limits = {name: Range(dim.low, dim.high) for name, dim in self.measure.dims.items()}
        #: Each Dim in terms of the free ones.
        self._solved: dict[str, Any] = {name: unknown(*dim) for name, dim in self.measure.dims.items()}
        #: For each Dim that a guard ties to one value, the operator that needs it so.
        self.pinned: dict[str, str] = {}
        for guard, operator in computation.guards.items():
            self._take_in(guard, operator)
        self.free = [name for name, size in self._solved.items() if isinstance(size, Size) and size.name == name]
        self._totals = {name: total for name, total in self._totals.items() if name in self.free}
        self._outputs: dict[Shape, list[str]] = {}
        for name, x in computation.outputs.items():
            self._outputs.setdefault(x.shape, []).append(name)
        #: The ranges that couldn't be compiled.
        self.refused: set[Ranges] = set()

    def _take_in(self, guard: Guard, operator: str) -> None:
        """Learns what it can from a guard: a Dim's least or greatest length, or that it follows from others."""
        size = value_of(guard.size, self._solved)
        # A cache's own Dim should stay free, so it is tried last.
        for dim in sorted(set(unknowns(size)), key=lambda dim: (dim.name in self._totals, dim.name)):
            alone, (low, high) = unknown(*dim), self._limits[dim.name]
            if guard.relation == ">=" and is_fixed(most := size + alone):
                self._limits[dim.name] = Range(low, min(high, most))
            if guard.relation == ">=" and is_fixed(least := alone - size):
                self._limits[dim.name] = Range(max(low, least), high)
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

    def ranges(self, lengths: Lengths, live_sizes: bool) -> Ranges:
        """Those of a variant that is compiled when these lengths come."""
        return tuple(self._range(name, lengths[name], live_sizes) for name in self.free)

    def _range(self, name: str, length: int, live_sizes: bool) -> Range:
        (least, most), is_cache = self._limits[name], name in self._totals
        # A decoder's one new token needs other kernels than its prompt does.
        shortest = 0 if is_cache else 2 if self._totals else 1
        if length < shortest:
            return Range(length, length)
        if live_sizes:
            low, high = shortest, _USUAL_MOST if length * _HEADROOM <= _USUAL_MOST else MAX_LENGTH
        else:
            high = _power(length, first := _LEAST_CACHE if is_cache else 2 * _RANGE_FACTOR**2, _RANGE_FACTOR)
            low = shortest if high == first else high // _RANGE_FACTOR + 1
        return Range(max(low, least), min(high, most))

    def exactly(self, lengths: Lengths) -> Ranges:
        return tuple(Range(lengths[name], lengths[name]) for name in self.free)

    def covers(self, ranges: Ranges, lengths: Lengths) -> bool:
        return all(low <= lengths[name] <= high for name, (low, high) in zip(self.free, ranges, strict=True))

    def _live(self, ranges: Ranges) -> dict[str, Range]:
        return {name: each for name, each in zip(self.free, ranges, strict=True) if each.low != each.high}

    def _capacity(self, name: str, lengths: Lengths) -> int:
        """The capacity of a cache is the same before and after a run, so that it can grow in place."""
        total = self._totals[name]
        most = value_of(total, {name: limit.high for name, limit in self._limits.items()})
        return min(_power(value_of(total, lengths), _LEAST_CACHE, 2), most)

    def general(self, ranges: Ranges, lengths: Lengths) -> Computation:
        """The graph for these ranges. Its kernels read each live Dim's length, and then each cache's capacity."""
        from tileweld.graph.lengths import at_lengths

        free: dict[str, Any] = {name: lengths[name] for name in self.free}
        live = self._live(ranges)
        for slot, (name, (low, high)) in enumerate(live.items()):
            free[name] = unknown(f"n{slot}", low, high, lengths[name], slot)
        solved = {name: value_of(size, free) for name, size in self._solved.items()}
        capacities = {}
        for slot, name in enumerate((name for name in live if name in self._totals), len(live)):
            capacity = unknown(f"n{slot}", 1, MAX_LENGTH, self._capacity(name, lengths), slot)
            capacities[name] = value_of(self._totals[name], solved), capacity
        return at_lengths(self._computation, solved, [*capacities.values()])

    def bucket(self, ranges: Ranges, lengths: Lengths) -> tuple[tuple[int, ...], Bucket]:
        """What that graph reads on the device, and the bucket of that."""
        values, ends, capacities = [], [], []
        for name, (least, most) in self._live(ranges).items():
            values.append(lengths[name])
            if name in self._totals:
                capacities.append(capacity := self._capacity(name, lengths))
                low, high = least, capacity
            else:
                low, high = _neighbours(lengths[name])
            ends.append((max(low, least), min(high, most)))
        lows, highs = ((*(end[side] for end in ends), *capacities) for side in (0, 1))
        return (*values, *capacities), Bucket(lows, highs, highs)

    def output_shapes(self, lengths: Lengths) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for shape, names in self._outputs.items():
            shapes |= dict.fromkeys(names, tuple([value_of(size, lengths) for size in shape]))
        return shapes


def traced(build: Build, shapes: Shapes, values: Values) -> tuple[Trace | None, list[str]]:
    """Builds a graph with Dims. Also tells what ties a size to its value."""
    numbers = {name: nested(value) for name, value in values.items() if has_dims(value)}
    try:
        if not (graph := build(shapes, values)).outputs:
            return None, []  # This stage has nothing to compile.
        trace = Trace(with_cache_totals(graph.computation()), numbers, graph.findings)
    except Exception as error:  # NumPy, in a converter, takes no symbolic size. Exact shapes show any real fault.
        where = "; ".join(getattr(error, "__notes__", ())) or str(error)
        return None, [f"Each shape is compiled apart, because of {where}"]
    return trace, [f"Each {dim} is compiled apart, because of {why}" for dim, why in trace.pinned.items()]
