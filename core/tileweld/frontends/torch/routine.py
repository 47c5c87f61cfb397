"""A run of steps that all compile, as a source of graphs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tileweld.frontends.common.graph import SourceGraph, building
from tileweld.frontends.common.source import Feeds, Shapes, Stage, StageRunner, TensorInfo, Values
from tileweld.frontends.common.types import carried
from tileweld.frontends.torch import converters  # noqa: F401
from tileweld.frontends.torch.steps import Step, filled
from tileweld.graph.ops.call import acting_as, apply
from tileweld.graph.primitives import Constant
from tileweld.graph.tensor import Array, Origin, Tensor


@dataclass(frozen=True, eq=False)
class Routine:
    inputs: Mapping[str, TensorInfo]
    #: The inputs that are Python numbers.
    by_value: Collection[str]
    dims: Mapping[str, Any]
    weights: Mapping[str, Array]
    steps: Sequence[Step]
    outputs: Mapping[str, TensorInfo]
    #: For an output that isn't named after its value, that value's name.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: As a stage, why the run stops before it.
    breaks: Sequence[str] = ()
    #: Whether its tensors are on PyTorch's device.
    resident: bool = False

    optional = ()
    has_breaks = in_float64 = False

    def build(self, shapes: Shapes, values: Values) -> SourceGraph:
        graph = SourceGraph(self.resident)
        scope = {name: x.item() if isinstance(x, np.ndarray) else x for name, x in values.items()}
        for name, info in self.inputs.items():
            if name not in values:
                scope[name] = graph.typed_input(name, shapes[name], info.dtype)
        with building(shapes):
            with acting_as(Origin("PyTorch", graph._scope)):
                for name, array in self.weights.items():
                    scope[name] = apply(Constant(carried(array)), name=name)
            for step in self.steps:
                with acting_as(Origin(step.kind, graph._scope, step.name), step.label):
                    scope[step.name] = step.run(scope)
            for name, info in self.outputs.items():
                result = scope[self.aliases.get(name, name)]
                with acting_as(Origin("output", graph._scope), f"output {name!r}"):
                    tensor = result if isinstance(result, Tensor) else filled(result, info.dtype)
                graph.typed_output(name, tensor, info.dtype)
        return graph

    def place_of(self, stage: Stage) -> int | None:
        return None

    def run_stages(self, feeds: Feeds, runner: StageRunner) -> dict[str, Any]:
        """It is its own one stage."""
        arrays = {name: feeds[name] for name in self.inputs if name not in self.by_value}
        values = {name: feeds[name] if type(feeds[name]) is int else np.asarray(feeds[name]) for name in self.by_value}
        return runner.run(self, arrays, values)[0]
