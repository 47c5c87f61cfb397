"""Runs the stages of a model with graph breaks. Each has its own variants."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tileweld.frontends.common.source import Feeds, Stage, Values
from tileweld.graph import Graph
from tileweld.model.variants import Call, Compile, Variant, Variants
from tileweld.runtime import Device, Program


class Stages:
    def __init__(self, compile: Compile, device: Callable[[], Device]) -> None:
        self._compile, self._device = compile, device
        self._variants: dict[Stage, Variants] = {}

    def launch(self, stage: Stage, call: Call) -> tuple[dict[str, Any], Variant]:
        variants = self._variants.get(stage) or self._variants.setdefault(stage, Variants(self._compile, self._device))
        outputs, variant = variants.run(call, to_host=False)
        assert isinstance(variant, Variant), "a stage has no Dims"
        return outputs, variant

    def run(self, stage: Stage, arrays: Feeds, values: Values) -> tuple[dict[str, Any], Any]:
        outputs, variant = self.launch(stage, _call(stage, arrays, values))
        return outputs, variant.findings

    def note(self, step: object, breaks: Sequence[str]) -> None:
        pass

    def close(self) -> None:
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
    """Runs them too, and keeps a list for the command line."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self.runs: dict[object, StageRun] = {}

    def run(self, stage: Stage, arrays: Feeds, values: Values) -> tuple[dict[str, Any], Any]:
        outputs, variant = self._stages.launch(stage, call := _call(stage, arrays, values))
        first = StageRun(stage.breaks, call.graph, variant.program, variant.own(arrays))
        self.runs.setdefault((stage, variant.program), first)
        return outputs, variant.findings

    def note(self, step: object, breaks: Sequence[str]) -> None:
        self.runs.setdefault(step, StageRun(breaks, Graph, None, {}))
