"""Runs the stages of a model with graph breaks. Each has its own variants."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tileweld.frontends.common.source import Feeds, Stage, Values
from tileweld.graph import Graph
from tileweld.model.variants import Compile, Variant, Variants
from tileweld.runtime import Program


class Stages:
    def __init__(self, compile: Compile) -> None:
        self._compile = compile
        self._variants: dict[Stage, Variants] = {}

    def variant(self, stage: Stage, arrays: Feeds, values: Values) -> Variant:
        variants = self._variants.get(stage) or self._variants.setdefault(stage, Variants(self._compile))
        return variants.exact(stage.build, {name: array.shape for name, array in arrays.items()}, values)

    def run(self, stage: Stage, arrays: Feeds, values: Values) -> tuple[dict[str, Any], Any]:
        variant = self.variant(stage, arrays, values)
        return variant.run(arrays, to_host=False), variant.findings

    def note(self, step: object, breaks: Sequence[str]) -> None:
        pass

    def close(self) -> None:
        while self._variants:
            self._variants.popitem()[1].close()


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
        variant = self._stages.variant(stage, arrays, values)
        graph = functools.partial(stage.build, {name: array.shape for name, array in arrays.items()}, values)
        self.runs.setdefault(
            (stage, variant.program), StageRun(stage.breaks, graph, variant.program, variant.own(arrays))
        )
        return variant.run(arrays, to_host=False), variant.findings

    def note(self, step: object, breaks: Sequence[str]) -> None:
        self.runs.setdefault(step, StageRun(breaks, Graph, None, {}))
