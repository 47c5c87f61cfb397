"""The cache of Programs. A variant is a Program behind its guards: exact shapes, or a bucket of a trace's lengths."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from tileweld.errors import DeviceError, InputError, LimitError
from tileweld.frontends.common.source import Feeds, Shapes, SourceGraph, Values
from tileweld.graph.sizes import Size, is_fixed
from tileweld.graph.tensor import Computation
from tileweld.model.dims import History, with_cache_totals
from tileweld.model.trace import Lengths, Spans, Trace
from tileweld.runtime import Program
from tileweld.runtime.padded import Padded

Build = Callable[[Shapes, Values], SourceGraph]
Compile = Callable[[Computation], Program]

log = logging.getLogger("tileweld")

#: Each Program holds device memory for its intermediates, so those that haven't run for longest are let go.
MAX_VARIANTS = 32


class Exact(NamedTuple):
    """The guards of a variant for one call."""

    shapes: Hashable
    values: Hashable


class Bucket(NamedTuple):
    """The guards of a variant for many lengths."""

    trace: Trace
    #: The inputs that the trace was built for: the names of the arrays, and the values that are no Dims.
    names: frozenset[str]
    values: Hashable
    spans: Spans


class Variant(NamedTuple):
    #: None for a stage whose results are all known without a run.
    program: Program | None
    findings: Any = None

    def run(self, arrays: Feeds, to_host: bool) -> dict[str, Any]:
        return {} if self.program is None else self.program.run(self.own(arrays), to_host=to_host)

    def own(self, arrays: Feeds) -> dict[str, Any]:
        """An input that only decides a shape is not among the Program's."""
        return {} if self.program is None else {name: arrays[name] for name in self.program._inputs.names}


def _key(values: Values) -> Hashable:
    return tuple([(name, (x.shape, x.tobytes()) if type(x) is np.ndarray else x) for name, x in values.items()])


def traced(build: Build, shapes: Shapes, values: Values) -> tuple[Trace | None, list[str]]:
    """Builds a graph with Dims. Also tells what ties a size to its value."""
    numbers = {name: value for name, value in values.items() if isinstance(value, Size)}
    try:
        trace = Trace(with_cache_totals(build(shapes, values).computation()), numbers)
    except Exception as error:  # NumPy, in a converter, takes no symbolic size. Exact shapes show any real fault.
        where = "; ".join(getattr(error, "__notes__", ())) or str(error)
        return None, [f"Each shape is compiled apart, because of {where}"]
    return trace, [f"Each {dim} is compiled apart, because of {why}" for dim, why in trace.pinned.items()]


class Variants:
    """Those of one model, or of one stage. Any number of threads may use it."""

    def __init__(self, compile: Compile, history: History | None = None) -> None:
        """With no `history`, no size becomes a Dim."""
        self._compile, self._history = compile, history
        #: The most recently used comes last.
        self._cache: OrderedDict[Exact | Bucket, Variant] = OrderedDict()
        self._lock = threading.RLock()

    def find(self, build: Build, shapes: Shapes, values: Values) -> Variant | Padded:
        """What runs a call. It compiles first if no variant's guards hold."""
        guards = Exact(frozenset(shapes.items()), _key(values))
        with self._lock:
            if guards not in self._cache and self._history is not None:
                padded = self._in_a_known_trace(shapes, values) or self._in_a_new_trace(build, shapes, values)
                if padded is not None:
                    return padded
            return self._exact(guards, build, shapes, values)

    def exact(self, build: Build, shapes: Shapes, values: Values) -> Variant:
        with self._lock:
            return self._exact(Exact(frozenset(shapes.items()), _key(values)), build, shapes, values)

    def in_bucket(
        self, trace: Trace, lengths: Lengths, names: frozenset[str] = frozenset(), values: Hashable = ()
    ) -> Padded:
        """A bucket that the device can't hold gives way to one of exactly these lengths."""
        with self._lock:
            spans = trace.bucket(lengths)
            if (variant := self._cached(guards := Bucket(trace, names, values, spans))) is None:
                try:
                    variant = self._add(guards, Variant(self._compile(trace.padded(spans))))
                except (LimitError, DeviceError):
                    if spans == trace.exactly(lengths):
                        raise
                    trace.refused.add(spans)
                    return self.in_bucket(trace, lengths, names, values)
        assert variant.program is not None
        live = np.array(trace.live_lengths(spans, lengths), np.int32)
        return Padded(variant.program, live, trace.output_shapes(lengths))

    def close(self) -> None:
        with self._lock:
            while self._cache:
                if (program := self._cache.popitem()[1].program) is not None:
                    program.close()

    def _exact(self, guards: Exact, build: Build, shapes: Shapes, values: Values) -> Variant:
        if (variant := self._cached(guards)) is None:
            graph = build(shapes, values)
            program = self._compile(graph.computation()) if graph.outputs else None
            variant = self._add(guards, Variant(program, graph.findings))
        return variant

    def _in_a_known_trace(self, shapes: Shapes, values: Values) -> Padded | None:
        tried: set[Trace] = set()
        for guards in reversed(self._cache):
            if type(guards) is not Bucket or guards.trace in tried or guards.names != shapes.keys():
                continue
            tried.add(trace := guards.trace)
            if guards.values != _key({name: x for name, x in values.items() if name not in trace.measure.numbers}):
                continue
            try:
                lengths = trace.measure.lengths(shapes, values)
            except InputError:
                continue
            return self.in_bucket(trace, lengths, guards.names, guards.values)
        return None

    def _in_a_new_trace(self, build: Build, shapes: Shapes, values: Values) -> Padded | None:
        assert self._history is not None
        symbolic_shapes, symbolic_values = self._history.symbolic(shapes, values)
        if is_fixed(*symbolic_values.values(), *(size for shape in symbolic_shapes.values() for size in shape)):
            return None
        trace, notes = traced(build, symbolic_shapes, symbolic_values)
        for note in notes:
            log.info("%s", note)
        if trace is None or not trace.free:
            return None
        fixed = _key({name: x for name, x in symbolic_values.items() if is_fixed(x)})
        return self.in_bucket(trace, trace.measure.lengths(shapes, values), frozenset(shapes), fixed)

    def _cached(self, guards: Exact | Bucket) -> Variant | None:
        variant = self._cache.get(guards)
        # The user may have closed the Program that `specialize` gave them.
        if variant is None or (variant.program is not None and variant.program._widening.launcher.is_closed):
            return None
        self._cache.move_to_end(guards)
        return variant

    def _add(self, guards: Exact | Bucket, variant: Variant) -> Variant:
        self._cache[guards] = variant
        self._cache.move_to_end(guards)
        if len(self._cache) > MAX_VARIANTS:
            self._cache.popitem(last=False)
        return variant
