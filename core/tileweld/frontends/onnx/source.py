"""An ONNX model, as the model layer sees it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tileweld.frontends.common.contents import Contents
from tileweld.frontends.common.source import Feeds, Shapes, Stage, StageRunner, Values
from tileweld.frontends.onnx.files import read_model
from tileweld.frontends.onnx.float64 import with_exact_float64
from tileweld.frontends.onnx.importer import give_out, results_of
from tileweld.frontends.onnx.interpreter import Interpreter
from tileweld.frontends.onnx.network import Network
from tileweld.frontends.onnx.node import ImportedGraph, OnnxValue
from tileweld.frontends.onnx.reader import read_network
from tileweld.frontends.onnx.stages import Subnetwork, has_breaks


def read(model: Any, exact: bool) -> "OnnxSource":
    """Takes a path, the file's bytes, its `Contents` or a ModelProto. Unless `exact`, float64 is narrowed."""
    if isinstance(model, Contents):
        parsed, model.data = read_model(model), b""  # Otherwise the host would hold the weights three times.
        network = read_network(parsed, model)
    elif isinstance(model, str | os.PathLike):
        network = read_network(read_model(Path(model)), Path(model))
    elif isinstance(model, bytes | bytearray | memoryview):
        network = read_network(read_model(bytes(model)), None)
    else:
        network = read_network(model, None)
    return OnnxSource(with_exact_float64(network) if exact else network)


def _networks(network: Network) -> Iterator[Network]:
    yield network
    for node, _ in network.nodes:
        for attribute in node.attributes.values():
            if isinstance(attribute, Network):
                yield from _networks(attribute)


class OnnxSource:
    dims = None

    def __init__(self, network: Network) -> None:
        self._network = network
        self.inputs, self.outputs = network.inputs, network.declared
        self.optional, self.by_value = network.initializers.keys(), network.deciding
        self.in_float64 = network.needs_host
        self.has_breaks = network.needs_host or has_breaks(network)
        self._stages: dict[Network, list[Subnetwork]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OnnxSource, (self._network,)

    def build(self, shapes: Shapes, values: Values) -> ImportedGraph:
        graph, given = ImportedGraph(), {}
        for name, info in self.inputs.items():
            if name in values:
                given[name] = OnnxValue(info.dtype, values[name], name=name, is_input=True)
            elif name in shapes:
                given[name] = OnnxValue(info.dtype, None, graph.typed_input(name, shapes[name], info.dtype), name)
        for name, value in zip(self._network.outputs, results_of(self._network, given, graph), strict=True):
            if name not in graph.outputs:
                give_out(graph, name, value, self.outputs[name].dtype)
        return graph

    def place_of(self, stage: Stage) -> tuple[int, int] | None:
        """The numbers of its network and of itself in that, in any process. A function's body has none."""
        for number, network in enumerate(_networks(self._network)):
            if (own := getattr(stage, "stage", None)) in (stages := self._stages.get(network, [])):
                return number, stages.index(own)
        return None

    def run_stages(self, feeds: Feeds, runner: StageRunner) -> dict[str, Any]:
        given = {}
        for name, array in feeds.items():
            on_host, resident = (array, None) if isinstance(array, np.ndarray) else (None, array)
            given[name] = OnnxValue(self.inputs[name].dtype, on_host, name=name, is_input=True, resident=resident)
        results = zip(self._network.outputs, Interpreter(runner, self._stages).call(self._network, given), strict=True)
        return {name: value.on_host() if value.resident is None else value.resident for name, value in results}
