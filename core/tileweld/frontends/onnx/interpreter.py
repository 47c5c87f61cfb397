"""Runs a network that has graph breaks: its steps on the host, and between them its stages on the device."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tileweld.frontends.common.source import Shapes, StageRunner, Values
from tileweld.frontends.onnx.importer import give_out, results_of
from tileweld.frontends.onnx.network import Network
from tileweld.frontends.onnx.node import ImportedGraph, OnnxValue
from tileweld.frontends.onnx.stages import Subnetwork, stages_of

#: Constants of up to this many elements are told apart by their values, and others by their identity.
_SMALL = 64


def _each(value: OnnxValue, change: Callable[[OnnxValue], OnnxValue]) -> OnnxValue:
    return change(value) if value.items is None else replace(value, items=tuple(_each(v, change) for v in value.items))


def _varying(value: OnnxValue) -> OnnxValue:
    # The items of a sequence came through here before.
    return value if value.is_input else replace(_each(value, _varying) if value.items else value, is_input=True)


def _named(name: str, value: OnnxValue) -> Iterator[tuple[str, OnnxValue]]:
    yield from ((name if value.items is None else f"{name}[{at}]", part) for at, part in enumerate(value.parts))


@dataclass(frozen=True)
class _Operand:
    """All that a stage's graph depends on of one of its inputs, but for shapes."""

    key: Hashable
    #: It has only the arrays that are built in. While it lives, no other array gets their identity.
    value: OnnxValue = field(compare=False)


def _operand(name: str, value: OnnxValue, by_value: bool) -> _Operand:
    parts, key = [], []
    for part_name, part in _named(name, value):
        array = part.on_host() if by_value or not part.is_input else None
        parts.append(OnnxValue(part.dtype, array, name=part_name, is_input=part.is_input))
        if array is None:
            content: Hashable = None
        else:
            content = (array.shape, array.tobytes() if part.is_input or array.size <= _SMALL else id(array))
        key.append((part_name, part.dtype, part.is_input, content))
    return _Operand(tuple(key), parts[0] if value.items is None else replace(value, items=tuple(parts)))


@dataclass(frozen=True)
class _DeviceStage:
    stage: Subnetwork

    @property
    def breaks(self) -> tuple[str, ...]:
        return self.stage.breaks

    def build(self, shapes: Shapes, values: Values) -> ImportedGraph:
        """Its findings are the results. Each part of those is a constant, or only the name of an input or output."""
        graph, names = ImportedGraph(), dict[OnnxValue, str]()

        def taken_in(part: OnnxValue) -> OnnxValue:
            tensor = graph.typed_input(part.name, shapes[part.name], part.dtype) if part.array is None else None
            value = replace(part, tensor=tensor, is_input=part.is_input and tensor is None)
            if part.is_input:
                names[value] = part.name
            return value

        def given_out(value: OnnxValue) -> OnnxValue:
            if value not in names:
                if value.array is not None:
                    return OnnxValue(value.dtype, value.array, name=value.name)
                is_taken = not value.name or value.name in graph.outputs or value.name in shapes
                names[value] = f"{value.name}#{len(names)}" if is_taken else value.name
                give_out(graph, names[value], value)
            return OnnxValue(value.dtype, name=names[value], is_input=True)

        given = {name: _each(operand.value, taken_in) for name, operand in values.items()}
        graph.findings = [_each(value, given_out) for value in results_of(self.stage.network, given, graph)]
        return graph


class Interpreter:
    def __init__(self, runner: StageRunner, stages: dict[Network, list[Subnetwork]]) -> None:
        """`stages` remembers those of each network, subgraphs included, from run to run."""
        self._runner, self._stages = runner, stages

    def call(self, network: Network, given: Mapping[str, OnnxValue]) -> list[OnnxValue]:
        if network not in self._stages:
            self._stages.setdefault(network, stages_of(network))
        scope = {name: OnnxValue(array.dtype, array, name=name) for name, array in network.initializers.items()}
        # A loop's counter is no constant of its body.
        scope |= {name: _varying(value) if name in network.inputs else value for name, value in given.items()}
        for stage in self._stages[network]:
            part = stage.network
            inputs = {name: scope[name] for name in (*part.inputs, *part.captured) if name in scope}
            if stage.on_host:
                self._runner.note(stage, stage.breaks)
                results = [*map(_varying, results_of(part, inputs, ImportedGraph(), self.call))]
            else:
                results = self._on_device(stage, inputs)
            scope.update(zip(part.outputs, results, strict=True))
        return [scope[name] for name in network.outputs]

    def _on_device(self, stage: Subnetwork, inputs: Mapping[str, OnnxValue]) -> list[OnnxValue]:
        deciding = stage.network.deciding
        parts = {name: part for whole, value in inputs.items() for name, part in _named(whole, value) if part.is_input}
        arrays = {name: part.array if part.resident is None else part.resident for name, part in parts.items()}
        operands = {name: _operand(name, value, name in deciding) for name, value in inputs.items()}
        outputs, results = self._runner.run(_DeviceStage(stage), arrays, operands)
        for name, array in outputs.items():
            parts[name] = OnnxValue(array.dtype, name=name, is_input=True, resident=array)
        return [_each(value, lambda part: parts[part.name] if part.is_input else part) for value in results]
