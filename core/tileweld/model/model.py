"""A loaded model, which compiles Programs for the input shapes that it meets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tileweld.dtypes import FLOAT32, FLOAT64
from tileweld.errors import InputError, ModelError, TileweldError
from tileweld.frontends.common.source import Feeds, Shapes, Source, Stage, StageRunner, Values
from tileweld.graph.sizes import is_fixed
from tileweld.graph.tensor import Array, Shape
from tileweld.model.dims import history_of
from tileweld.model.signature import Disagreement, as_declared, check_shape, dispute
from tileweld.model.stages import RecordedStages, StageRun, Stages
from tileweld.model.store import Store
from tileweld.model.trace import Build, traced
from tileweld.model.variants import Call, Compile, Variants
from tileweld.runtime import Device, DeviceArray, Program
from tileweld.runtime.feeds import check_names
from tileweld.runtime.inputs import as_arrays
from tileweld.runtime.selection import select

if TYPE_CHECKING:
    from tileweld.frontends.common.graph import SourceGraph
    from tileweld.graph.graph import Graph

GivenShapes = Mapping[str, Sequence[int]]


class Model:
    """An ONNX model or an exported PyTorch program, from `tileweld.load`. Any number of threads may run it."""

    def __init__(
        self, source: Source, compile: Compile, device: Callable[[], Device] = select, store: Store | None = None
    ) -> None:
        #: What a run must be given. An input that has a default may be given too.
        self.inputs = {name: info for name, info in source.inputs.items() if name not in source.optional}
        self.outputs = dict(source.outputs)
        self._source: Source | None = source
        self._compile, self._device, self._store = compile, device, store
        self._by_value = sorted(name for name in source.inputs if name in source.by_value)
        self._has_breaks = source.has_breaks
        self._variants = Variants(compile, device, history_of(source), store)
        self._stages = Stages(compile, device, source.inputs, functools.partial(_store_of, source, store))

    def run(self, feeds: Feeds | None = None, *, to_host: bool = True) -> dict[str, Any]:
        """Computes the outputs, as `Program.run` does. It compiles first if no variant serves their shapes."""
        return self._run(feeds, to_host)

    def _run(self, feeds: Feeds | None, to_host: bool, donated: frozenset[str] = frozenset()) -> dict[str, Any]:
        """It may write into the device arrays that are `donated`."""
        arrays = self._complete(feeds)
        if self._has_breaks:
            return self._run_stages(arrays, self._stages, to_host)
        values = self._values(arrays)
        shapes = {name: array.shape for name, array in arrays.items() if name not in values}
        return self._variants.run(Call(self._build, shapes, values, arrays), to_host, donated)[0]

    def specialize(self, feeds: Feeds | None = None, shapes: GivenShapes | None = None) -> Program:
        """The Program for these inputs. An input that only decides a shape is built into it, and not among its own.

        Inputs whose values don't matter can be given by their `shapes`, or left out if the file fixes those.
        """
        program = self._variants.exact(self._call(feeds, shapes)).program
        assert program is not None
        return program

    def graph(self, feeds: Feeds | None = None, shapes: GivenShapes | None = None) -> Graph:
        """The graph that `specialize` would compile. It needs no device."""
        return self._call(feeds, shapes).graph()

    def close(self) -> None:
        """Closes the model's Programs, and frees its weights."""
        self._source = None
        self._variants.close()
        self._stages.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the weights and the options, and none of the Programs."""
        return Model, (self._open(), self._compile, self._device, self._store)

    def __repr__(self) -> str:
        return f"<Model with inputs {list(self.inputs)} and outputs {list(self.outputs)}>"

    def _open(self) -> Source:
        if (source := self._source) is None:
            raise TileweldError("This Model was closed. Load it again")
        return source

    def _check_known(self, given: Any) -> None:
        inputs = self._open().inputs
        if not isinstance(given, Mapping) or not given.keys() <= inputs.keys():
            check_names(given, self.inputs)

    def _arrays(self, feeds: Feeds | None) -> dict[str, Array | DeviceArray]:
        self._check_known(feeds := {} if feeds is None else feeds)
        return as_arrays(feeds)

    def _complete(self, feeds: Feeds | None) -> dict[str, Array | DeviceArray]:
        arrays = self._arrays(feeds)
        if not self.inputs.keys() <= arrays.keys():
            check_names(arrays, {**self.inputs, **arrays})
        return arrays

    def _values(self, arrays: Feeds) -> dict[str, Array]:
        """Those of the inputs that decide a shape."""
        inputs = self._open().inputs
        return {
            name: as_declared(np.asarray(arrays[name]), inputs[name]).copy()
            for name in self._by_value
            if name in arrays
        }

    def _shapes(self, arrays: Feeds, given: GivenShapes | None) -> dict[str, Shape]:
        self._check_known(given := {} if given is None else given)
        shapes = {name: tuple(np.atleast_1d(np.array(shape, object)).tolist()) for name, shape in given.items()}
        shapes |= {name: array.shape for name, array in arrays.items()}
        for name, info in self.inputs.items():
            if name not in shapes:
                shapes[name] = tuple(size for size in info.shape or () if isinstance(size, int))
                if shapes[name] != info.shape:
                    raise InputError(f"The file leaves the shape {info.shape} of input {name!r} open. Give that input")
        return shapes

    def _call(self, feeds: Feeds | None, given: GivenShapes | None) -> Call:
        arrays = self._arrays(feeds)
        shapes, values = self._shapes(arrays, given), self._values(arrays)
        return Call(self._build, {name: shape for name, shape in shapes.items() if name not in values}, values, arrays)

    @property
    def _build(self) -> Build:
        """A Program from the cache keeps this. It doesn't hold the Model, which holds that Program."""
        return functools.partial(_build, self._open())

    def _run_stages(self, arrays: Feeds, runner: StageRunner, to_host: bool) -> dict[str, Any]:
        source, feeds = self._open(), {}
        for name, array in arrays.items():
            check_shape(info := source.inputs[name], array.shape)
            if isinstance(array, DeviceArray) and info.dtype == FLOAT64 and source.in_float64:
                if array.dtype == FLOAT32:
                    raise InputError(f"Input {name!r} is a device array of float32. Upload it with dtype='float64'")
                array = array.numpy()
            feeds[name] = array if isinstance(array, DeviceArray) else as_declared(array, info)
        return {name: self._given_back(x, to_host) for name, x in source.run_stages(feeds, runner).items()}

    def _given_back(self, result: Array | DeviceArray, to_host: bool) -> Array | DeviceArray:
        if isinstance(result, DeviceArray):
            return result.numpy() if to_host else result
        # It may be one of the model's constants, or the caller's own input.
        return result.copy() if to_host else self._device().upload(result, FLOAT64 if result.dtype == FLOAT64 else None)

    def _recorded(self, feeds: Feeds) -> tuple[dict[str, Any], list[StageRun]]:
        """The outputs of a run at exactly these shapes, and its stages in order."""
        if not self._has_breaks:
            program = self.specialize(feeds)
            own = {name: feeds[name] for name in program.inputs}
            return program.run(own), [StageRun((), functools.partial(self.graph, feeds), program, own)]
        stages = RecordedStages(self._stages)
        return self._run_stages(self._complete(feeds), stages, to_host=True), [*stages.runs.values()]

    def _exact_lengths(self, feeds: Feeds, given: GivenShapes) -> list[str]:
        """What keeps any of the model's symbolic sizes from being a Dim."""
        call = self._call(feeds, given)
        shapes, values = history_of(self._open()).with_all_open(call.shapes, call.values)
        return [] if all(is_fixed(*shape) for shape in shapes.values()) else traced(self._build, shapes, values)[1]


def _store_of(source: Source, store: Store | None, stage: Stage) -> Store | None:
    return store.of_stage(place) if store and (place := source.place_of(stage)) is not None else None


def _build(source: Source, shapes: Shapes, values: Values) -> SourceGraph:
    if source.in_float64:
        raise ModelError(
            "The model computes in float64, which runs on the host, so it has no one graph or Program. "
            'Run it whole, or use precision="float32"'
        )
    every_shape = {**shapes, **{name: value.shape for name, value in values.items()}}
    for name, shape in every_shape.items():
        check_shape(source.inputs[name], shape)
        if name in source.by_value and name not in values:
            raise InputError(f"The value of input {name!r} decides a shape. Give that value, not only its shape")
    try:
        return source.build(shapes, values)
    except ModelError as error:
        if disputed := dispute(source.inputs, every_shape):
            raise Disagreement(f"{disputed}. {error}") from None
        raise
