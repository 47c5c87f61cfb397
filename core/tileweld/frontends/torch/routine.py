"""A run of steps, as the single node of a Network. So a Model has them, with Dims, as it has an ONNX file's nodes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tileweld.frontends.onnx.network import Network, TensorInfo
from tileweld.frontends.onnx.node import Converter, Node, NodeInfo, Value
from tileweld.frontends.torch import converters  # noqa: F401
from tileweld.frontends.torch.steps import Step, filled
from tileweld.graph.ops.call import acting_as
from tileweld.graph.tensor import Array, Origin, Tensor


@dataclass(frozen=True)
class Routine:
    inputs: tuple[str, ...]
    #: The inputs that are Python numbers.
    numbers: frozenset[str]
    steps: tuple[Step, ...]
    results: tuple[tuple[str, np.dtype], ...]

    def __call__(self, node: Node) -> list[Value]:
        values: dict[str, Any] = {
            name: node.scalar(at) if name in self.numbers else node.graph.tensor_of(node.value(at))
            for at, name in enumerate(self.inputs)
        }
        for step in self.steps:
            with acting_as(Origin(step.kind, node.graph._scope, step.name), step.label):
                values[step.name] = step.run(values)
        return [
            Value(dtype, None, x if isinstance(x := values[name], Tensor) else filled(x, dtype), name)
            for name, dtype in self.results
        ]


def network_of(
    inputs: Sequence[TensorInfo],
    weights: Mapping[str, Array],
    steps: Sequence[Step],
    outputs: Sequence[tuple[str, TensorInfo]],
    numbers: Collection[str] = (),
) -> Network:
    """Each output comes with the name of its value. Each new value of one of the `numbers` compiles a new Program."""
    given = tuple(dict.fromkeys((*(info.name for info in inputs), *weights)))
    declared = {info.name: info for _, info in outputs}
    routine = Routine(given, frozenset(numbers), tuple(steps), tuple((name, info.dtype) for name, info in outputs))
    node = NodeInfo("PyTorch", "forward", 0, {}, given, tuple(declared), True)
    converter = Converter(routine, by_value=tuple(at for at, name in enumerate(given) if name in numbers))
    return Network(
        {info.name: info for info in inputs}, node.outputs, dict(weights), ((node, converter),), (), declared
    )
