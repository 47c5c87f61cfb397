"""The cache of Programs. A variant is a Program behind its guards: exact shapes, or a bucket of a trace's lengths."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tileweld.dtypes import INT64
from tileweld.errors import DeviceError, InputError, LimitError
from tileweld.frontends.common.source import Feeds, Shapes, SourceGraph, Values
from tileweld.graph.sizes import Size, is_fixed
from tileweld.graph.tensor import Computation, Tensor
from tileweld.model.dims import History, with_cache_totals
from tileweld.model.trace import Lengths, Spans, Trace
from tileweld.runtime import DeviceArray, Program
from tileweld.runtime.feeds import as_array, fits_one_word
from tileweld.runtime.inputs import BeyondOneWord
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
    built_in: Hashable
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


class Call(NamedTuple):
    build: Build
    #: Those of the inputs that aren't among the values.
    shapes: Shapes
    values: Values
    #: The inputs, as far as they are at hand.
    arrays: Feeds

    @property
    def exact(self) -> Exact:
        return Exact(frozenset(self.shapes.items()), _key(self.values))

    def graph(self) -> SourceGraph:
        graph = self.build(self.shapes, self.values)
        graph.narrow_inputs = _are_narrow(graph.inputs, self.arrays)
        return graph


def _fits_one_word(array: Any) -> bool:
    if isinstance(array, DeviceArray):
        return array._stored != INT64
    return array is not None and fits_one_word(as_array(array, "An input"))


def _are_narrow(inputs: Mapping[str, Tensor], arrays: Feeds) -> bool:
    """Whether each int64 input is at hand, and fits an int32, as token ids and masks do. Kernels then read one word."""
    return all(_fits_one_word(arrays.get(name)) for name, x in inputs.items() if x.dtype == INT64)


def _takes(program: Program, arrays: Feeds) -> bool:
    return all(_fits_one_word(arrays.get(name)) for name in program._inputs.narrow)


def _key(values: Values) -> Hashable:
    return tuple([(name, (x.shape, x.tobytes()) if type(x) is np.ndarray else x) for name, x in values.items()])


def _built_in(call: Call, trace: Trace) -> Hashable:
    """What a trace's graph depends on beside its Dims: which inputs are given, and the values that are no Dims."""
    return frozenset(call.shapes), _key(
        {name: x for name, x in call.values.items() if name not in trace.measure.numbers}
    )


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

    def run(self, call: Call, to_host: bool) -> tuple[dict[str, Any], Variant | Padded]:
        """Gives the outputs, and what made them. It compiles first if no variant's guards hold."""
        while True:
            found = self._find(call)
            try:
                return found.run(call.arrays, to_host), found
            except BeyondOneWord:
                self._drop(found.program)  # The next one takes any int64.

    def exact(self, call: Call) -> Variant:
        """The variant for exactly these shapes."""
        with self._lock:
            variant = self._cached(call.exact)
            if variant and variant.program and not _takes(variant.program, call.arrays):
                variant = None
            return variant or self._compiled_exactly(call)

    def in_bucket(self, trace: Trace, lengths: Lengths, call: Call | None = None) -> Padded:
        """A bucket that the device can't hold gives way to one of exactly these lengths."""
        with self._lock:
            spans = trace.bucket(lengths)
            guards = Bucket(trace, _built_in(call, trace) if call else None, spans)
            if (variant := self._cached(guards)) is None:
                try:
                    padded = trace.padded(spans)
                    narrow = call is not None and _are_narrow(padded.inputs, call.arrays)
                    variant = self._add(guards, Variant(self._compile(replace(padded, narrow_inputs=narrow))))
                except (LimitError, DeviceError):
                    if spans == trace.exactly(lengths):
                        raise
                    trace.refused.add(spans)
                    return self.in_bucket(trace, lengths, call)
        assert variant.program is not None
        live = np.array(trace.live_lengths(spans, lengths), np.int32)
        return Padded(variant.program, live, trace.output_shapes(lengths))

    def close(self) -> None:
        with self._lock:
            while self._cache:
                if (program := self._cache.popitem()[1].program) is not None:
                    program.close()

    def _find(self, call: Call) -> Variant | Padded:
        with self._lock:
            found: Variant | Padded | None = self._cached(call.exact)
            if found is None and self._history is not None:
                found = self._in_a_known_trace(call) or self._in_a_new_trace(call, self._history)
            return found or self._compiled_exactly(call)

    def _compiled_exactly(self, call: Call) -> Variant:
        graph = call.graph()
        program = self._compile(graph.computation()) if graph.outputs else None
        return self._add(call.exact, Variant(program, graph.findings))

    def _in_a_known_trace(self, call: Call) -> Padded | None:
        tried: set[Trace] = set()
        for guards in reversed(self._cache):
            if type(guards) is Bucket and guards.trace not in tried:
                tried.add(trace := guards.trace)
                if guards.built_in != _built_in(call, trace):
                    continue
                try:
                    lengths = trace.measure.lengths(call.shapes, call.values)
                except InputError:
                    continue
                return self.in_bucket(trace, lengths, call)
        return None

    def _in_a_new_trace(self, call: Call, history: History) -> Padded | None:
        shapes, values = history.symbolic(call.shapes, call.values)
        if is_fixed(*values.values(), *(size for shape in shapes.values() for size in shape)):
            return None
        trace, notes = traced(call.build, shapes, values)
        for note in notes:
            log.info("%s", note)
        if trace is None or not trace.free:
            return None
        return self.in_bucket(trace, trace.measure.lengths(call.shapes, call.values), call)

    def _drop(self, program: Program | None) -> None:
        with self._lock:
            for guards in [guards for guards, variant in self._cache.items() if variant.program is program]:
                del self._cache[guards]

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
