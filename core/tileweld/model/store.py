"""What the program cache holds for one model and its options: variants, and the traces of the general ones."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from tileweld.compiler import plain
from tileweld.compiler.fingerprint import toolchain
from tileweld.compiler.programs import Compiled, NotingStore, ProgramCache
from tileweld.compiler.tuning.store import TuningStore
from tileweld.dtypes import INT64
from tileweld.frontends.common.source import Shapes, Values
from tileweld.graph.tensor import Computation
from tileweld.model.restored import restore
from tileweld.model.trace import Build, Trace, traced
from tileweld.runtime import Device, Program

if TYPE_CHECKING:
    from tileweld.compiler import driver
    from tileweld.plugin.backend import Bytes

#: A weight of fewer bytes lies in its Program's record.
_SMALL = 32 << 10
_MAX_TRACES = 16


class StoredVariant(NamedTuple):
    #: None for a stage that launches nothing.
    compiled: Compiled | None
    #: Its kernels read one word of each of these inputs, or all of each.
    int64_inputs: tuple[str, ...]
    #: What the caller kept with it.
    notes: Any


class StoredTrace(NamedTuple):
    #: What it was traced with. Of the values, these are the ones with Dims.
    shapes: Shapes
    numbers: Values
    #: A fingerprint of the other values.
    built_in: str
    #: Its attributes, but for its graph.
    state: Mapping[str, Any]

    @property
    def name(self) -> str:
        return plain.fingerprint((self.shapes, self.numbers, self.built_in))


class _RestoredTrace(Trace):
    def __init__(self, stored: StoredTrace, build: Build, values: Values) -> None:
        vars(self).update(stored.state)
        self._again = functools.partial(traced, build, stored.shapes, {**values, **stored.numbers})

    @functools.cached_property
    def _computation(self) -> Computation:  # type: ignore[override]
        trace, _ = self._again()
        assert trace is not None, "it was traced before"
        return trace._computation


def _fingerprint(*values: Any) -> str | None:
    try:
        return plain.fingerprint(values)
    except plain.NotPlain:
        return None


def _built_in(values: Values, numbers: Values) -> str | None:
    return _fingerprint({name: value for name, value in values.items() if name not in numbers})


class Store:
    def __init__(self, model: Any, device: Callable[[], Device], precision: str | None, fuse: bool, tune: str) -> None:
        """`model` covers the model's contents, and all that reads them."""
        self._model, self._device = model, device
        self._precision, self._fuse, self._tune = precision, fuse, tune
        self._names: WeakKeyDictionary[Trace, str] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._model, self._device, self._precision, self._fuse, self._tune)

    def of_stage(self, place: Any) -> Store:
        return Store((self._model, place), self._device, self._precision, self._fuse, self._tune)

    @property
    def is_tuned(self) -> bool:
        """Whether an exact variant may have tuning results that a general one lacks."""
        return self._tune != "off" or TuningStore().folder.is_dir()

    def _key(self, *identity: Any) -> str | None:
        """None for what can't be told in another process."""
        device = self._device()
        return _fingerprint(
            self._model, self._precision, self._fuse, self._tune, toolchain(device), device.memory, *identity
        )

    def load(
        self, identity: Any, fits_one_word: Callable[[str], bool], graph: Callable[[], Computation]
    ) -> tuple[Program | None, Any] | None:
        """A variant's Program and its notes. `graph` is called only if that Program needs the compiler later on."""
        for narrow in (True, False):
            key = self._key(identity, narrow)
            stored = key and ProgramCache().load(key)
            if not isinstance(stored, StoredVariant) or all(map(fits_one_word, stored.int64_inputs)) != narrow:
                continue
            if stored.compiled is None:
                return None, stored.notes
            if stored.compiled.is_current:
                assert key
                device = self._device()
                recompile = functools.partial(self._recompile, key, stored, device, graph, narrow)
                if (program := restore(stored.compiled, device, recompile)) is not None:
                    return program, stored.notes
        return None

    def _recompile(
        self,
        key: str,
        stored: StoredVariant,
        device: Device,
        graph: Callable[[], Computation],
        narrow: bool,
        **more: Any,
    ) -> driver.Compiled:
        from tileweld.compiler import driver

        assert stored.compiled is not None
        computation = replace(graph(), narrow_inputs=narrow)
        compiled = driver.compile(computation, device, precision=self._precision, fuse=self._fuse, **more)
        weights = stored.compiled.weights, stored.compiled.small
        _follow(compiled.compilation, NotingStore(stored.compiled.tuning), key, stored, *weights)
        return compiled

    def compile(self, identity: Any, computation: Computation | None, notes: Any) -> Program | None:
        """Compiles a variant and stores it. A stage that launches nothing has no graph, and no Program."""
        from tileweld.compiler.tuning.search import Tuner
        from tileweld.model.programs import compilation_of, program_of

        if computation is None:
            if key := self._key(identity, True):
                ProgramCache().save(key, StoredVariant(None, (), notes))
            return None
        key = self._key(identity, computation.narrow_inputs)
        stored = StoredVariant(None, tuple(name for name, x in computation.inputs.items() if x.dtype == INT64), notes)
        tuning, keeper = NotingStore({}), _Keeper()
        options = {"precision": self._precision, "fuse": self._fuse, "scheduler": Tuner(self._tune, tuning)}
        program = program_of(computation, self._device(), keeper if key else None, **options)
        if key and keeper.is_complete:
            compilation = compilation_of(program)
            weights = tuple(weight.digest for weight in program._widening.open().weights)
            _follow(compilation, tuning, key, stored, weights, keeper.small)(compilation)
        return program

    def name_of(self, trace: Trace) -> str | None:
        return self._names.get(trace)

    def traces(self, build: Build, shapes: Shapes, values: Values) -> Iterator[Trace]:
        """Those that were made with the same inputs, and the same values built in."""
        for stored in self._traces(shapes, values)[1]:
            if stored.built_in == _built_in(values, stored.numbers):
                trace = _RestoredTrace(stored, build, values)
                self._names[trace] = stored.name
                yield trace

    def add_trace(self, trace: Trace, shapes: Shapes, values: Values) -> None:
        """Takes the shapes and the values that it was traced with."""
        numbers = {name: values[name] for name in trace.measure.numbers}
        key, others = self._traces(shapes, values)
        if key and (built_in := _built_in(values, numbers)) and _fingerprint(shapes, numbers):
            state = {name: value for name, value in vars(trace).items() if name != "_computation"}
            stored = StoredTrace(shapes, numbers, built_in, state)
            self._names[trace] = stored.name
            others = [each for each in others if each.name != stored.name]
            ProgramCache().save(key, [*others[1 - _MAX_TRACES :], stored])

    def _traces(self, shapes: Shapes, values: Values) -> tuple[str | None, list[StoredTrace]]:
        key = self._key("traces", frozenset(shapes), frozenset(values))
        return key, (key and ProgramCache().load(key)) or []


class _Keeper:
    """Stores a Program's weights as they are packed for the device."""

    def __init__(self) -> None:
        self._cache = ProgramCache()
        self.small: dict[bytes, bytes] = {}
        self.is_complete = False

    def accepts(self, size: int) -> bool:
        self.is_complete = size <= self._cache.share
        return self.is_complete

    def has(self, digest: bytes) -> bool:
        return digest in self.small or self._cache.has_weight(digest)

    def keep(self, digest: bytes, data: Bytes) -> None:
        if data.size < _SMALL:
            self.small[digest] = data.tobytes()
        elif self.is_complete and not self._cache.save_weight(digest, data):
            self.is_complete = False


def _follow(
    compilation: driver.Compilation,
    tuning: NotingStore,
    key: str,
    stored: StoredVariant,
    weights: tuple[bytes, ...],
    small: Mapping[bytes, bytes],
) -> Callable[[driver.Compilation], None]:
    """Has the record replaced whenever a run leaves float16's range. Gives the function that writes it."""

    def save(compilation: driver.Compilation) -> None:
        executable = compilation.assembly.executable
        compiled = Compiled(
            executable,
            weights,
            small,
            compilation.device.capabilities,
            tuple(schedule for _, schedule in compilation.recipes),
            _encoded(compilation.recipes) if executable.general else b"",
            dict(tuning.noted),
            *compilation.observations,
        )
        ProgramCache().save(key, stored._replace(compiled=compiled))

    if compilation.assembly.executable.watches:
        compilation.tuning, compilation.on_compiled = tuning, save
    return save


def _encoded(recipes: Any) -> bytes:
    """Empty if a user's own kernel is among them."""
    try:
        return plain.encode([(replace(group, reads=(), writes=(), narrowest=None), each) for group, each in recipes])
    except plain.NotPlain:
        return b""
