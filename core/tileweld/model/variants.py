"""The cache of Programs. A variant is a Program behind its guards: exact shapes, or ranges of a trace's lengths."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tileweld.dtypes import INT64
from tileweld.errors import GraphError, InputError, LimitError
from tileweld.frontends.common.source import WRONG_ASSUMPTION, Feeds, Liberties, Shapes, Values, taking
from tileweld.graph.sizes import Guard
from tileweld.graph.tensor import Computation, Tensor
from tileweld.model.dims import Guess, History
from tileweld.model.general import General
from tileweld.model.store import Store
from tileweld.model.trace import Build, Lengths, Ranges, Trace, traced
from tileweld.runtime import Device, DeviceArray, Profile, Program
from tileweld.runtime.feeds import as_array, fits_one_word
from tileweld.runtime.general import GeneralRun
from tileweld.runtime.inputs import BeyondOneWord

if TYPE_CHECKING:
    from tileweld.frontends.common.graph import SourceGraph

Compile = Callable[[Computation], Program]
#: A general variant's Program, and the guards of its kernels.
Guarded = tuple[Program, list[Guard]]

log = logging.getLogger("tileweld")

#: Each Program holds device memory for its intermediates, so those that haven't run for longest are let go.
MAX_VARIANTS = 32
_LIBERTIES, _USUAL = "\0liberties", Liberties()


class Exact(NamedTuple):
    """The guards of a variant for one call."""

    shapes: Hashable
    values: tuple[Hashable, ...]


class Variant(NamedTuple):
    #: None for a stage whose results are all known without a run.
    program: Program | None
    findings: Any = None

    def run(self, arrays: Feeds, to_host: bool) -> dict[str, Any]:
        return {} if self.program is None else self.program.run(self.own(arrays), to_host=to_host)

    def profile(self, arrays: Feeds, repeats: int) -> Profile:
        assert self.program is not None
        return self.program.profile(self.own(arrays), repeats=repeats)

    def own(self, arrays: Feeds) -> Feeds:
        """An input that only decides a shape is not among the Program's."""
        names = {} if self.program is None else self.program._inputs.names
        return arrays if len(arrays) == len(names) else {name: arrays[name] for name in names}


class Call(NamedTuple):
    build: Build
    #: Those of the inputs that aren't among the values.
    shapes: Shapes
    values: Values
    #: The inputs, as far as they are at hand.
    arrays: Feeds
    #: Whether it counts toward specializing its shape. Where a model's layers share the variants, only one's do.
    counts: bool = True
    #: Its `exact`, for a caller who makes the same call again and again.
    known: Exact | None = None

    @property
    def exact(self) -> Exact:
        return self.known or Exact(frozenset(self.shapes.items()), _key(self.values))

    def for_reuse(self) -> Call:
        return self._replace(arrays={}, known=self.exact)

    def given(self, arrays: Feeds, counts: bool = True) -> Call:
        """With other arrays of the same shapes."""
        return Call(self.build, self.shapes, self.values, arrays, counts, self.known)

    def graph(self) -> SourceGraph:
        graph = self.build(self.shapes, self.values)
        graph.narrow_inputs = _are_narrow(graph.inputs, self.arrays)
        return graph

    def with_liberties(self, wanted: Liberties) -> Call:
        """One more value keeps its variants apart from those with the usual ones."""
        if wanted == _USUAL:
            return self
        build, values = functools.partial(_built_with, wanted, self.build), {**self.values, _LIBERTIES: wanted}
        known = self.known and Exact(self.known.shapes, (*self.known.values, (_LIBERTIES, wanted)))
        return Call(build, self.shapes, values, self.arrays, self.counts, known)


def _built_with(wanted: Liberties, build: Build, shapes: Shapes, values: Values) -> SourceGraph:
    from tileweld.graph.lengths import overwrites_safely

    values = {name: value for name, value in values.items() if name != _LIBERTIES}
    with taking(wanted):
        graph = build(shapes, values)
    if wanted.donated and not overwrites_safely(graph.computation()):
        return _built_with(wanted._replace(donated=frozenset()), build, shapes, values)
    return graph


def _computation(build: Build, shapes: Shapes, values: Values) -> Computation:
    return build(shapes, values).computation()


def _fits_one_word(array: Any) -> bool:
    if isinstance(array, DeviceArray):
        return array._stored != INT64
    return array is not None and fits_one_word(as_array(array, "An input"))


def _are_narrow(inputs: Mapping[str, Tensor], arrays: Feeds) -> bool:
    """Whether each int64 input is at hand, and fits an int32, as token ids and masks do. Kernels then read one word."""
    return all(_fits_one_word(arrays.get(name)) for name, x in inputs.items() if x.dtype == INT64)


def _takes(program: Program, arrays: Feeds) -> bool:
    return all(_fits_one_word(arrays.get(name)) for name in program._inputs.narrow)


def _assumes(run: GeneralRun) -> bool:
    return any(check.name == WRONG_ASSUMPTION for check in run.launcher.executable.checks)


def _settle(outputs: Mapping[str, DeviceArray]) -> None:
    """An output may be a donated input, which the next attempt must be able to read."""
    try:
        next(iter(outputs.values()))._settle()
    except InputError as error:
        for array in outputs.values() if error.args == (WRONG_ASSUMPTION,) else ():
            array._pending = ()
        raise


def _key(values: Values) -> tuple[Hashable, ...]:
    return tuple([(name, (x.shape, x.tobytes()) if type(x) is np.ndarray else x) for name, x in values.items()])


def _built_in(call: Call, trace: Trace) -> Hashable:
    """What a trace's graph depends on beside its Dims: which inputs are given, and the values that are no Dims."""
    return frozenset(call.shapes), _key(
        {name: x for name, x in call.values.items() if name not in trace.measure.numbers}
    )


class Variants:
    """Those of one model, or of one stage. Any number of threads may use it."""

    def __init__(
        self, compile: Compile, device: Callable[[], Device], history: History | None = None, store: Store | None = None
    ) -> None:
        """With no `history`, no size becomes a Dim. With a `store`, variants last beyond the process."""
        self._compile, self._device, self._history = compile, device, history
        self._store = store
        #: The most recently used comes last.
        self._exact: OrderedDict[Hashable, Variant] = OrderedDict()
        #: The oldest comes first, so that a shape stays with the one that first served it.
        self._general: list[General] = []
        #: The latest call, with its run if that was general. A model's next layer often has the same lengths.
        self._latest: tuple[Exact | None, GeneralRun | None] = None, None
        self._lock = threading.RLock()
        self._may_assume = True

    def run(
        self, call: Call, to_host: bool, donated: frozenset[str] = frozenset()
    ) -> tuple[dict[str, Any], Variant | GeneralRun]:
        """Gives the outputs, and what made them. It compiles first if no variant's guards hold."""
        while True:
            found = self._find(call.with_liberties(Liberties(self._may_assume, donated)))
            try:
                outputs = found.run(call.arrays, to_host)
                if not to_host and isinstance(found, GeneralRun) and _assumes(found):
                    _settle(outputs)  # Later, the run could not be repeated.
                return outputs, found
            except BeyondOneWord:
                self._drop(found.program)  # The next one takes any int64.
            except InputError as error:
                if error.args != (WRONG_ASSUMPTION,):
                    raise
                self._may_assume = False
                self._drop(found.program)

    def exact(self, call: Call) -> Variant:
        """The variant for exactly these shapes."""
        with self._lock:
            variant = self._cached(call.exact)
            if variant and variant.program and not _takes(variant.program, call.arrays):
                variant = None
            return variant or self._stored_exactly(call) or self._compiled_exactly(call)

    def at(self, trace: Trace, lengths: Lengths, call: Call | None = None) -> Variant | GeneralRun:
        """Lengths that a general variant can't take, as when an operand is empty, are compiled exactly."""
        with self._lock:
            key = trace, trace.exactly(lengths)
            if (found := self._cached(key)) is not None:
                return found
            counts = call is None or call.counts
            with contextlib.suppress(LimitError, GraphError):
                if (general := self._general_for(trace, lengths, call)) and (run := general.at(lengths, counts)):
                    return run
            if call is not None:
                return self._stored_exactly(call) or self._compiled_exactly(call)
            return self._add(key, Variant(self._compile(trace.general(trace.exactly(lengths), lengths))))

    def close(self) -> None:
        with self._lock:
            while self._general:
                self._general.pop().close()
            while self._exact:
                if (program := self._exact.popitem()[1].program) is not None:
                    program.close()

    def _find(self, call: Call) -> Variant | GeneralRun:
        with self._lock:
            exact, (latest, run) = call.exact, self._latest
            if run and (run.bucket is run.exact or not call.counts) and exact == latest and run.is_current:
                return run
            found = self._cached(exact) or self._in_a_known_trace(call) or self._new_variant(call)
            self._latest = exact, found if isinstance(found, GeneralRun) else None
            return found

    def _new_variant(self, call: Call) -> Variant | GeneralRun:
        guesses, changed = self._history.guesses(call.shapes, call.values) if self._history else ([], set())
        return (
            self._stored_exactly(call)
            or self._in_a_stored_trace(call, has_changed=bool(guesses))
            or self._in_a_new_trace(call, guesses, changed)
            or self._compiled_exactly(call)
        )

    def _stored_exactly(self, call: Call) -> Variant | None:
        graph = functools.partial(_computation, call.build, call.shapes, call.values)
        found = self._stored((call.shapes, call.values), call, graph)
        return found and self._add(call.exact, Variant(*found))

    def _stored(self, identity: Any, call: Call, graph: Callable[[], Computation]) -> tuple[Any, Any] | None:
        if not self._store:
            return None
        return self._store.load(identity, lambda name: _fits_one_word(call.arrays.get(name)), graph)

    def _compiled_exactly(self, call: Call) -> Variant:
        graph = call.graph()
        computation = graph.computation() if graph.outputs else None
        if self._store:
            program = self._store.compile((call.shapes, call.values), computation, graph.findings)
        else:
            program = None if computation is None else self._compile(computation)
        return self._add(call.exact, Variant(program, graph.findings))

    def _general_for(self, trace: Trace, lengths: Lengths, call: Call | None, compiles: bool = True) -> General | None:
        # A device that was closed has taken its Programs along.
        self._general = [general for general in self._general if not general.program._widening.is_closed]
        for general in self._general:
            if general.trace is trace and trace.covers(general.ranges, lengths):
                return general
        ranges = trace.ranges(lengths, self._device().capabilities.live_sizes)
        if ranges == trace.exactly(lengths) or ranges in trace.refused:
            return None
        try:
            found = self._stored_general(trace, ranges, lengths, call)
            if found is None and not compiles:
                return None
            program, guards = found or self._compiled_general(trace, ranges, lengths, call)
        except (LimitError, GraphError) as error:
            log.info("Each shape is compiled apart, because %s", error)
            trace.refused.add(ranges)
            return None
        general = General(trace, call and _built_in(call, trace), ranges, program, guards)
        self._general = [*self._general[1 - MAX_VARIANTS :], general]
        return general

    def _stored_general(self, trace: Trace, ranges: Ranges, lengths: Lengths, call: Call | None) -> Guarded | None:
        if not (self._store and call and (name := self._store.name_of(trace))):
            return None
        first: dict[str, int] = {}
        if (found := self._stored((name, ranges), call, functools.partial(trace.general, ranges, first))) is None:
            return None
        program, (guards, compiled_for) = found
        first.update(compiled_for)  # Its kernels were chosen for those lengths, and not for this call's.
        return program, guards

    def _compiled_general(self, trace: Trace, ranges: Ranges, lengths: Lengths, call: Call | None) -> Guarded:
        graph = trace.general(ranges, lengths)
        graph, guards = (
            replace(graph, narrow_inputs=bool(call and _are_narrow(graph.inputs, call.arrays))),
            [*graph.guards],
        )
        if not (self._store and (name := self._store.name_of(trace))):
            return self._compile(graph), guards
        program = self._store.compile((name, ranges), graph, (guards, lengths))
        assert program is not None
        return program, guards

    def _in_a_stored_trace(self, call: Call, has_changed: bool) -> Variant | GeneralRun | None:
        """For a model that has seen one shape, it takes a general variant only if that is stored too."""
        if not self._store or not self._history or (not has_changed and self._store.is_tuned):
            return None
        for trace in self._store.traces(call.build, call.shapes, call.values):
            try:
                lengths = trace.measure.lengths(call.shapes, call.values)
            except InputError:
                continue
            if has_changed or self._general_for(trace, lengths, call, compiles=False):
                return self.at(trace, lengths, call)
        return None

    def _in_a_known_trace(self, call: Call) -> Variant | GeneralRun | None:
        for trace, built_in in {general.trace: general.built_in for general in self._general}.items():
            if built_in == _built_in(call, trace):
                with contextlib.suppress(InputError):
                    lengths = trace.measure.lengths(call.shapes, call.values)
                    break
        else:
            return None
        return self.at(trace, lengths, call)

    def _in_a_new_trace(self, call: Call, guesses: list[Guess], changed: set[str]) -> Variant | GeneralRun | None:
        """Takes the first guess at the Dims that holds for the call, and leaves those free that have changed."""
        for shapes, values in guesses:
            trace, notes = traced(call.build, shapes, values)
            is_last = shapes is guesses[-1][0]
            for note in notes * is_last:
                log.info("%s", note)
            if trace is None or not (trace.free if is_last else changed.isdisjoint(trace.pinned)):
                continue
            try:
                lengths = trace.measure.lengths(call.shapes, call.values)
            except InputError:
                continue
            if self._store:
                self._store.add_trace(trace, shapes, values)
            return self.at(trace, lengths, call)
        return None

    def _drop(self, program: Program | None) -> None:
        with self._lock:
            self._latest = None, None
            self._general = [general for general in self._general if general.program is not program]
            for guards in [guards for guards, variant in self._exact.items() if variant.program is program]:
                del self._exact[guards]

    def _cached(self, guards: Hashable) -> Variant | None:
        variant = self._exact.get(guards)
        # The user may have closed the Program that `specialize` gave them.
        if variant is None or (variant.program is not None and variant.program._widening.is_closed):
            return None
        self._exact.move_to_end(guards)
        return variant

    def _add(self, guards: Hashable, variant: Variant) -> Variant:
        self._exact[guards] = variant
        self._exact.move_to_end(guards)
        if len(self._exact) > MAX_VARIANTS:
            self._exact.popitem(last=False)
        return variant
