"""An exported program with steps in float64. PyTorch runs those, between the stages on the device."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from tileweld.errors import GraphError, InputError, ModelError
from tileweld.frontends.common.partition import Partition, Piece, Place
from tileweld.frontends.common.source import Feeds, Stage, StageRunner, TensorInfo
from tileweld.frontends.torch.arrays import to_array, to_tensor
from tileweld.frontends.torch.routine import Routine
from tileweld.frontends.torch.steps import CONVERTERS, Ref, Step, resolved
from tileweld.graph.tensor import Array


@dataclass(frozen=True, eq=False)
class _HostStep:
    #: The last one, after the arithmetic on sizes that it needs.
    steps: Sequence[Step]
    inputs: Sequence[str]
    breaks: Sequence[str]


@dataclass(frozen=True, eq=False)
class StagedRoutine(Routine):
    stages: Sequence[Routine | _HostStep] = ()

    has_breaks = in_float64 = True

    def place_of(self, stage: Stage) -> int | None:
        return next((at for at, each in enumerate(self.stages) if each is stage), None)

    def run_stages(self, feeds: Feeds, runner: StageRunner) -> dict[str, Any]:
        scope = {**self.weights, **feeds}
        scope |= {name: np.asarray(feeds[name]).item() for name in self.by_value}
        for stage in self.stages:
            if isinstance(stage, Routine):
                scope |= stage.run_stages(scope, runner)
            else:
                runner.note(stage, stage.breaks)
                scope[stage.steps[-1].name] = _in_pytorch(stage, scope)
        results = {name: scope[self.aliases.get(name, name)] for name in self.outputs}
        return {
            name: x if hasattr(x, "shape") else np.array(x, self.outputs[name].dtype) for name, x in results.items()
        }


def _in_pytorch(stage: _HostStep, scope: Mapping[str, Any]) -> Any:
    values = {name: _to_pytorch(scope[name]) for name in stage.inputs}
    for step in stage.steps:
        try:
            values[step.name] = result = _run(step, values)
        except GraphError as error:
            raise ModelError(f"{step.label}: {error}") from None
        except (RuntimeError, IndexError) as error:
            raise InputError(f"{step.label}: {error}") from None
    return _from_pytorch(result)


def _to_pytorch(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_to_pytorch, value)]
    return to_tensor(np.asarray(value)) if hasattr(value, "shape") else value


def _from_pytorch(value: Any) -> Array | Any:
    if isinstance(value, list | tuple):
        return [*map(_from_pytorch, value)]
    return to_array(value) if torch.is_tensor(value) else value


def _run(step: Step, values: Mapping[str, Any]) -> Any:
    args, kwargs = resolved(step.args, values), {name: resolved(x, values) for name, x in step.kwargs.items()}
    overload = step.operator.partition(".")[2]
    if overload == "python":
        return CONVERTERS[step.operator](step, *args)
    space, overload = (overload, "default") if overload in ("prims", "tileweld") else ("aten", overload)
    operator = getattr(getattr(getattr(torch.ops, space), step.kind), overload)
    if any(argument.name == "dtype" for argument in operator._schema.arguments):
        kwargs["dtype"] = getattr(torch, step.dtype.name)
    return operator(*args, **kwargs)


def _references(given: Any) -> Iterator[str]:
    if isinstance(given, list | tuple):
        for each in given:
            yield from _references(each)
    elif isinstance(given, Ref):
        yield given.name


def staged(
    whole: Routine, infos: Mapping[str, TensorInfo], numbers: Collection[str], float64: Collection[str]
) -> StagedRoutine:
    """`infos` has every tensor and number, by name. Assertions go to the host too."""
    steps = {step.name: step for step in whole.steps}
    reads = {name: [*_references((step.args, *step.kwargs.values()))] for name, step in steps.items()}
    results = [whole.aliases.get(name, name) for name in whole.outputs]
    used = {name for names in reads.values() for name in names}.union(results)
    partition = Partition[str, str]()
    for name, step in steps.items():
        place: Place = "anywhere" if name in numbers else "device"
        if name in float64 or name not in used or (name in numbers and name in results):
            place = "host"
        elif step.kind == "getitem":
            place = partition.place_of(reads[name][0])
        partition.add(name, reads[name], [name], place)

    def stage(piece: Piece[str, str]) -> Routine | _HostStep:
        own = [steps[name] for name in piece.nodes]
        if piece.on_host:
            why = f"{own[-1].label} runs on the host{', in float64' * (own[-1].name in float64)}"
            return _HostStep(own, piece.inputs, [why])
        inputs = {name: infos[name] for name in piece.inputs if name not in whole.weights}
        weights = {name: whole.weights[name] for name in piece.inputs if name in whole.weights}
        outputs = {name: replace(infos[name], shape=None) for name in piece.outputs}
        return Routine(inputs, [name for name in inputs if name in numbers], {}, weights, own, outputs)

    return StagedRoutine(**vars(whole), stages=[stage(piece) for piece in partition.pieces(results)])
