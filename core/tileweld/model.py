"""A loaded model, which compiles Programs for the input shapes that it meets."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tileweld.buckets import MAX_PROGRAMS, as_arrays
from tileweld.dtypes import FLOAT32
from tileweld.errors import InputError, ModelError, TileweldError
from tileweld.frontends.onnx.importer import give_out, results_of
from tileweld.frontends.onnx.network import Network, TensorInfo
from tileweld.frontends.onnx.node import ImportedGraph, Value
from tileweld.frontends.onnx.stages import stages_of
from tileweld.frontends.onnx.types import FLOAT64, carrier
from tileweld.graph import Graph
from tileweld.graph.sizes import same
from tileweld.graph.tensor import Array, Computation, Shape
from tileweld.runtime import Device, Program
from tileweld.runtime import feeds as feeding
from tileweld.runtime.device import DeviceArray
from tileweld.runtime.selection import select
from tileweld.staging import Built, Runner
from tileweld.tracing import Traces, symbolic

Feeds = Mapping[str, Any]
Shapes = Mapping[str, Sequence[int]]


class Model:
    """An ONNX model, from `tileweld.load`. Any number of threads may run it."""

    def __init__(
        self, network: Network, compile: Callable[[Graph | Computation], Program], device: Callable[[], Device] = select
    ) -> None:
        #: What a run must be given. An input that has an initializer may be given too.
        self.inputs = {name: info for name, info in network.inputs.items() if name not in network.initializers}
        self.outputs = dict(network.declared)
        self._network: Network | None = network
        self._compile, self._device = compile, device
        #: For a model whose run has cuts.
        is_cut = network.needs_host or len(stages := stages_of(network)) > 1 or stages[0].cuts
        self._runner = Runner(compile) if is_cut else None
        #: The most recently used comes last.
        self._programs: dict[tuple[object, ...], tuple[Program, tuple[str, ...]]] = {}
        self._traces = Traces({name: info.shape for name, info in network.inputs.items()}, compile)
        self._lock = threading.Lock()

    def run(self, feeds: Feeds | None = None, *, to_host: bool = True) -> dict[str, Any]:
        """Computes the outputs, as `Program.run` does. It compiles first if their bucket of shapes is new."""
        arrays = self._arrays(feeds)
        shapes = {name: array.shape for name, array in arrays.items()}
        if not self.inputs.keys() <= shapes.keys():
            feeding.check_names(arrays, {**self.inputs, **arrays})
        if self._runner is not None:
            return self._run_stages(self._runner, arrays, to_host)
        known = self._known(arrays)
        with self._lock:
            if (key := _key(shapes, known)) not in self._programs:
                varying = {name: shape for name, shape in shapes.items() if name not in known}
                rest = (frozenset(varying), *key[1:])
                padded = self._traces.find(varying, rest, lambda sizes: self._build({**shapes, **sizes}, known))
            else:
                padded = None
        if padded is not None:
            return padded.run(arrays, to_host)
        program, names = self._program(key, shapes, known)
        return program.run({name: arrays[name] for name in names}, to_host=to_host)

    def specialize(self, feeds: Feeds | None = None, shapes: Shapes | None = None) -> Program:
        """The Program for these inputs. An input that only decides a shape is built into it, and not among its own.

        Inputs whose values don't matter can be given by their `shapes`, or left out if the file fixes those.
        """
        arrays = self._arrays(feeds)
        shapes, known = self._shapes(arrays, shapes), self._known(arrays)
        return self._program(_key(shapes, known), shapes, known)[0]

    def graph(self, feeds: Feeds | None = None, shapes: Shapes | None = None) -> Graph:
        """The graph that `specialize` would compile. It needs no device."""
        arrays = self._arrays(feeds)
        return self._build(self._shapes(arrays, shapes), self._known(arrays))

    def close(self) -> None:
        """Closes the model's Programs, and frees its weights."""
        with self._lock:
            for program, _ in self._programs.values():
                program.close()
            self._programs.clear()
            self._traces.close()
            self._network = None
            if self._runner is not None:
                self._runner.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the weights and the options, and none of the Programs."""
        return Model, (self._open(), self._compile, self._device)

    def __repr__(self) -> str:
        return f"<Model with inputs {list(self.inputs)} and outputs {list(self.outputs)}>"

    def _open(self) -> Network:
        if (network := self._network) is None:
            raise TileweldError("This Model was closed. Load it again")
        return network

    def _check_known(self, given: Any) -> None:
        inputs = self._open().inputs
        if not isinstance(given, Mapping) or not given.keys() <= inputs.keys():
            feeding.check_names(given, self.inputs)

    def _arrays(self, feeds: Feeds | None) -> dict[str, Array | DeviceArray]:
        self._check_known(feeds := {} if feeds is None else feeds)
        return as_arrays(feeds)

    def _shapes(self, arrays: Feeds, given: Shapes | None) -> dict[str, Shape]:
        self._check_known(given := {} if given is None else given)
        shapes = {name: tuple(np.atleast_1d(np.array(shape, object)).tolist()) for name, shape in given.items()}
        shapes |= {name: array.shape for name, array in arrays.items()}
        for name, info in self.inputs.items():
            if name not in shapes:
                shapes[name] = tuple(size for size in info.shape or () if isinstance(size, int))
                if shapes[name] != info.shape:
                    raise InputError(f"The file leaves the shape {info.shape} of input {name!r} open. Give that input")
        return shapes

    def _known(self, arrays: Feeds) -> dict[str, Array]:
        """The values of the inputs that decide a shape."""
        network, known = self._open(), {}
        for name in sorted(network.deciding.intersection(arrays)):
            what, value = f"Input {name!r}", arrays[name]
            array = value.numpy() if isinstance(value, DeviceArray) else feeding.as_array(value, what)
            known[name] = _as_declared(array, network.inputs[name]).copy()
        return known

    def _build(self, shapes: Mapping[str, Shape], known: Mapping[str, Array]) -> Graph:
        if (network := self._open()).needs_host:
            raise ModelError(
                "The model computes in float64, which runs on the host, so it has no one graph or Program. "
                'Use Model.run, or load it with precision="float32"'
            )
        for name, shape in shapes.items():
            _check_shape(network.inputs[name], shape)
            if name in network.deciding and name not in known:
                raise InputError(f"The value of input {name!r} decides a shape. Give that value, not only its shape")
        graph, given = ImportedGraph(), {}
        for name, info in network.inputs.items():
            if name in known:
                given[name] = Value(info.dtype, known[name], name=name, is_input=True)
            elif name in shapes:
                given[name] = Value(info.dtype, None, graph.typed_input(name, shapes[name], info.dtype), name)
        try:
            results = results_of(network, given, graph)
        except ModelError as error:
            if dispute := _dispute(network.inputs, shapes):
                raise _Disagreement(f"{dispute}. {error}") from None
            raise
        for name, value in zip(network.outputs, results, strict=True):
            if name not in graph.outputs:
                give_out(graph, name, value, self.outputs[name].dtype)
        return graph

    def _run_stages(self, runner: Runner, arrays: Feeds, to_host: bool) -> dict[str, Any]:
        network, given = self._open(), {}
        for name, array in arrays.items():
            _check_shape(info := network.inputs[name], array.shape)
            if isinstance(array, DeviceArray) and info.dtype == FLOAT64 and network.needs_host:
                if array.dtype == FLOAT32:
                    raise InputError(f"Input {name!r} is a device array of float32. Upload it with dtype='float64'")
                array = array.numpy()
            if isinstance(array, DeviceArray):
                given[name] = Value(info.dtype, name=name, is_input=True, resident=array)
            else:
                given[name] = Value(info.dtype, _as_declared(array, info), name=name, is_input=True)
        outputs = {}
        for name, value in zip(network.outputs, runner.call(network, given), strict=True):
            if to_host or value.resident is None:
                array = value.on_host().copy() if value.resident is None else value.on_host()
                exact = FLOAT64 if array.dtype == FLOAT64 else None
                outputs[name] = array if to_host else self._device().upload(array, exact)
            else:
                outputs[name] = value.resident
        return outputs

    def _exact_lengths(self, feeds: Feeds, shapes: Shapes) -> list[str]:
        """What keeps any of the file's symbolic sizes from being a Dim. It takes a size of 1 as 2."""
        arrays = self._arrays(feeds)
        known, sizes, notes = self._known(arrays), self._shapes(arrays, shapes), list[str]()
        names = {name: info.shape or () for name, info in self._open().inputs.items() if name in sizes.keys() - known}
        axes = {(name, at) for name in names for at, size in enumerate(names[name]) if not isinstance(size, int)}
        tried = {name: tuple(max(n, 2 * ((name, at) in axes)) for at, n in enumerate(sizes[name])) for name in names}
        first = {name: tuple(map(hash, names[name])) for name in names}
        if axes:
            wanted = symbolic(tried, first, names, axes)
            notes = self._traces.trace(wanted, lambda given: self._build({**sizes, **given}, known))[1]
        return notes

    def _traced(self, feeds: Feeds) -> tuple[dict[str, Any], list[Built]]:
        """The outputs of a first run, and its stages in order."""
        if self._runner is None:
            program = self.specialize(feeds)
            own = {name: feeds[name] for name in program.inputs}
            return program.run(own), [Built((), functools.partial(self.graph, feeds), program, own)]
        built: list[Built] = []
        self._runner = Runner(self._compile, built.append)
        return self.run(feeds), built

    def _program(
        self, key: tuple[object, ...], shapes: Mapping[str, Shape], known: Mapping[str, Array]
    ) -> tuple[Program, tuple[str, ...]]:
        with self._lock:
            # The user may have closed the Program that `specialize` gave them.
            if (entry := self._programs.pop(key, None)) is None or entry[0]._bindings is None:
                program = self._compile(self._build(shapes, known))
                entry = program, tuple(program.inputs)
                if len(self._programs) >= MAX_PROGRAMS:
                    del self._programs[next(iter(self._programs))]
            self._programs[key] = entry
            return entry


class _Disagreement(InputError, ModelError):
    pass


def _dispute(inputs: Mapping[str, TensorInfo], shapes: Mapping[str, Shape]) -> str:
    """Files name their sizes loosely, so two inputs that differ in one are at fault only if the model fails."""
    first: dict[str, tuple[str, int]] = {}
    for name, shape in shapes.items():
        for dim, size in zip(inputs[name].shape or (), shape, strict=False):
            if isinstance(dim, str) and not same([(other := first.setdefault(dim, (name, size)))[1]], [size]):
                return f"Input {name!r} makes {dim} = {size}, but input {other[0]!r} makes it {other[1]}"
    return ""


def _key(shapes: Mapping[str, Shape], known: Mapping[str, Array]) -> tuple[object, ...]:
    return (frozenset(shapes.items()), *((name, value.shape, value.tobytes()) for name, value in known.items()))


def _as_declared(array: Array, info: TensorInfo) -> Array:
    standard = info.dtype.kind != "V" and "float8" not in info.dtype.name
    array = feeding.as_array(array, what := f"Input {info.name!r}")
    return feeding.cast(array, info.dtype if standard else carrier(info.dtype), what).astype(info.dtype, copy=False)


def _check_shape(info: TensorInfo, shape: Shape) -> None:
    def fits(candidate: Shape) -> bool:
        pairs = zip(info.shape or (), candidate, strict=False)
        return len(candidate) == len(info.shape or ()) and all(a == b or not isinstance(a, int) for a, b in pairs)

    if info.shape is None or fits(shape):
        return
    guesses = [shape, (1, *shape)]
    guesses += [(g[0], *turned) for g in guesses if len(g) == 4 for turned in ((g[3], *g[1:3]), (*g[2:], g[1]))]
    meant = next(filter(fits, guesses), None)
    hint = "Pass an array of that shape" if meant is None else feeding.shape_hint(shape, meant)
    raise InputError(f"Input {info.name!r} has shape {shape}, but the model takes {info.shape}. {hint}")
