"""Runs the stages of a model with graph breaks. Each has its own variants."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tileweld.frontends.common.source import Feeds, Stage, TensorInfo, Values
from tileweld.model.dims import history_of_stage
from tileweld.model.variants import Call, Compile, Variants
from tileweld.runtime import Device, Program

if TYPE_CHECKING:
    from tileweld.graph.graph import Graph
    from tileweld.model.store import Store


class Stages:
    def __init__(
        self,
        compile: Compile,
        device: Callable[[], Device],
        inputs: Mapping[str, TensorInfo],
        store: Callable[[Stage], Store | None],
    ) -> None:
        """`inputs` has the model's own."""
        self._compile, self._device, self._inputs, self._store = compile, device, inputs, store
        self._variants: dict[Stage, Variants] = {}

    def variants(self, stage: Stage) -> Variants:
        if stage not in self._variants:
            variants = Variants(self._compile, self._device, history_of_stage(self._inputs), self._store(stage))
            self._variants.setdefault(stage, variants)
        return self._variants[stage]

    def run(self, stage: Stage, arrays: Feeds, values: Values) -> tuple[dict[str, Any], Any]:
        outputs, variant = self.variants(stage).run(_call(stage, arrays, values), to_host=False)
        return outputs, variant.findings

    def note(self, step: object, breaks: Sequence[str]) -> None:
        pass

    def close(self) -> None:
        self._store = lambda stage: None  # It holds the weights.
        while self._variants:
            self._variants.popitem()[1].close()


def _call(stage: Stage, arrays: Feeds, values: Values) -> Call:
    return Call(stage.build, {name: array.shape for name, array in arrays.items()}, values, arrays)


class StageRun(NamedTuple):
    """A stage, or a step on the host, at its first run. One that launches nothing has no Program."""

    breaks: Sequence[str]
    graph: Callable[[], Graph]
    program: Program | None
    feeds: dict[str, Any]


class RecordedStages:
    """Runs them too, at their exact shapes, and keeps a list for the command line."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self.runs: dict[object, StageRun] = {}

    def run(self, stage: Stage, arrays: Feeds, values: Values) -> tuple[dict[str, Any], Any]:
        variant = self._stages.variants(stage).exact(call := _call(stage, arrays, values))
        outputs = variant.run(arrays, to_host=False)
        first = StageRun(stage.breaks, call.graph, variant.program, dict(variant.own(arrays)))
        self.runs.setdefault((stage, variant.program), first)
        return outputs, variant.findings

    def note(self, step: object, breaks: Sequence[str]) -> None:
        from tileweld.graph.graph import Graph

        self.runs.setdefault(step, StageRun(breaks, Graph, None, {}))
