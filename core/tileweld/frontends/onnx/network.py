"""A model's content, checked and in order, with no protobuf left in it. None of it depends on the inputs' shapes."""

from dataclasses import dataclass
from functools import cached_property

from tileweld.frontends.common.source import TensorInfo
from tileweld.frontends.onnx.node import Converter, NodeInfo
from tileweld.graph.tensor import Array


@dataclass(frozen=True, eq=False)
class Network:
    """A model, a subgraph, a function's body, or a stage of one of these."""

    inputs: dict[str, TensorInfo]
    outputs: tuple[str, ...]
    #: One that is also an input is that input's default.
    initializers: dict[str, Array]
    nodes: tuple[tuple[NodeInfo, Converter], ...]
    #: What it reads from the graph around it. The node that holds it has those as further inputs.
    captured: tuple[str, ...]
    #: What the file says of its outputs.
    declared: dict[str, TensorInfo]
    #: Whether each run computes, or gives back, float64 values that only the host can hold.
    needs_host: bool = False

    @cached_property
    def deciding(self) -> frozenset[str]:
        """The names whose values decide a shape, and so must be known when it is compiled."""
        names: set[str] = set()
        for node, converter in reversed(self.nodes):
            if names.intersection(node.outputs):
                names.update(converter.read(node.inputs))
            names.update(node.inputs[position] for position in converter.by_value if position < len(node.inputs))
            names.discard("")
        return frozenset(names)
