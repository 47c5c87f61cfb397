"""Has PyTorch run the steps of an exported program that need float64, between the stages on the device."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tileweld.errors import InputError
from tileweld.frontends.onnx.network import Network, TensorInfo
from tileweld.frontends.onnx.node import Converter, Node, NodeInfo, Value
from tileweld.frontends.torch.arrays import to_array, to_tensor
from tileweld.frontends.torch.routine import Routine, network_of
from tileweld.frontends.torch.steps import CONVERTERS, Ref, Step, resolved
from tileweld.graph.tensor import Array


@dataclass(frozen=True)
class _InPyTorch(Routine):
    def __call__(self, node: Node) -> list[Value]:
        values: dict[str, Any] = {
            name: node.scalar(at) if name in self.numbers else to_tensor(node.array(at))
            for at, name in enumerate(self.inputs)
        }
        for step in self.steps:
            try:
                values[step.name] = _run(step, values)
            except (RuntimeError, IndexError) as error:
                raise InputError(f"{step.label}: {error}") from None
        return [Value(dtype, _as_array(values[name]).astype(dtype), name=name) for name, dtype in self.results]


def _as_array(value: Any) -> Array:
    return to_array(
        value
        if torch.is_tensor(value)
        else torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    )


def _run(step: Step, values: Mapping[str, Any]) -> Any:
    args, kwargs = resolved(step.args, values), {name: resolved(x, values) for name, x in step.kwargs.items()}
    overload = step.operator.partition(".")[2]
    if overload == "python":
        return CONVERTERS[step.operator](step, *args)
    space, overload = (torch.ops.prims, "default") if overload == "prims" else (torch.ops.aten, overload)
    operator = getattr(getattr(space, step.kind), overload)
    if any(argument.name == "dtype" for argument in operator._schema.arguments):
        kwargs["dtype"] = getattr(torch, step.dtype.name)
    return operator(*args, **kwargs)


def _references(given: Any) -> Iterator[str]:
    if isinstance(given, list | tuple):
        for each in given:
            yield from _references(each)
    elif isinstance(given, Ref):
        yield given.name


def split_network(
    inputs: Sequence[TensorInfo],
    weights: Mapping[str, Array],
    steps: Sequence[Step],
    outputs: Sequence[tuple[str, TensorInfo]],
    numbers: Collection[str],
    tensors: Collection[str],
    on_host: Collection[str],
) -> Network:
    """A node for each step that makes one of the `tensors`, so that the run can be cut around those `on_host`.

    Each node repeats the steps that it needs of the others, such as arithmetic on sizes. Assertions go to the host.
    """
    by_name = {step.name: step for step in steps}
    order = {name: at for at, name in enumerate(by_name)}
    sources = {step.name: [*_references((step.args, *step.kwargs.values()))] for step in steps}
    used = {name for names in sources.values() for name in names}.union(name for name, _ in outputs)

    def node(last: Step, results: Sequence[TensorInfo]) -> tuple[NodeInfo, Converter]:
        own, given, pending = {last.name}, dict[str, None](), list(sources[last.name])
        while pending:
            if (name := pending.pop()) in tensors or name not in by_name:
                given[name] = None
            elif name not in own:
                own.add(name)
                pending += sources[name]
        hosted = last.name not in tensors or not own.isdisjoint(on_host)
        routine = (_InPyTorch if hosted else Routine)(
            tuple(given),
            frozenset(numbers),
            tuple(by_name[name] for name in sorted(own, key=order.__getitem__)),
            tuple((last.name, info.dtype) for info in results),
        )
        by_value = tuple(at for at, name in enumerate(given) if hosted or name in numbers)
        info = NodeInfo(last.kind, last.name, 0, {}, tuple(given), tuple(info.name for info in results), True)
        return info, Converter(routine, by_value=by_value, on_host=hosted, in_float64=not own.isdisjoint(on_host))

    nodes = []
    for step in steps:
        results = {info.name: info for name, info in outputs if name == step.name}
        if step.name in tensors:
            results.setdefault(step.name, TensorInfo(step.name, step.dtypes[0] or step.dtype, None))
        if results or step.name not in used:
            nodes.append(node(step, [*results.values()]))
    # An input that is given back twice has a second name.
    for name, info in outputs:
        if name not in by_name and name != info.name:
            nodes.append((NodeInfo("Identity", info.name, 0, {}, (name,), (info.name,), True), Converter(_first)))
    return replace(network_of(inputs, weights, (), outputs), nodes=tuple(nodes), needs_host=True)


def _first(node: Node) -> Value:
    return node.value(0)
