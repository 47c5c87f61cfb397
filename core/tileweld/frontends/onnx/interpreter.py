"""Runs a network that has graph breaks: its steps on the host, and between them its stages on the device."""

import hashlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tileweld.dtypes import FLOAT32, INT32, INT64
from tileweld.frontends.common.source import VARYING, Shapes, StageRunner, Values
from tileweld.frontends.onnx.importer import computed_on_host, give_out, results_of
from tileweld.frontends.onnx.network import Network
from tileweld.frontends.onnx.node import ImportedGraph, OnnxValue
from tileweld.frontends.onnx.stages import Subnetwork, stages_of
from tileweld.graph.measure import has_dims, nested
from tileweld.graph.sizes import Size
from tileweld.graph.tensor import Array
from tileweld.memo import notes_on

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

    @property
    def lasting(self) -> Any:
        """As `key`, for another process."""
        parts = [(part.name, part.dtype, part.is_input, _lasting(part)) for part in self.value.parts]
        return self.value.items is None, parts


def _lasting(part: OnnxValue) -> Any:
    """A large constant is hashed once."""
    if (array := part.array) is None or part.is_input or array.size <= _SMALL:
        return array
    if "digest" not in (notes := notes_on(array)):
        notes["digest"] = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
    return array.shape, array.dtype, notes["digest"]


def _as_integers(array: Array) -> Array | None:
    """A short array of whole numbers. They may be sizes, and so become Dims."""
    if array.size > _SMALL or array.dtype not in (INT32, INT64, FLOAT32):
        return None
    with np.errstate(invalid="ignore"):
        integers = array.astype(INT64)
    return integers if integers.astype(array.dtype).tobytes() == array.tobytes() else None


def _numbers_of(name: str, part: OnnxValue) -> str:
    """Names the value that has its integers."""
    return name + (VARYING if part.is_input else " (values)")


def _operands(name: str, value: OnnxValue, by_value: bool, is_steady: bool) -> dict[str, Any]:
    """The values for one input: its `_Operand`, and apart from that any integers that may change."""
    parts, key, numbers = [], [], {}
    for part_name, part in _named(name, value):
        array = part.on_host() if by_value or not part.is_input else None
        content: Hashable = None
        if array is not None and not is_steady and (integers := _as_integers(array)) is not None:
            numbers[_numbers_of(part_name, part)], array = integers, None
        elif array is not None:
            content = (array.shape, array.tobytes() if part.is_input or array.size <= _SMALL else id(array))
        parts.append(OnnxValue(part.dtype, array, name=part_name, is_input=part.is_input))
        key.append((part_name, part.dtype, part.is_input, content))
    whole = parts[0] if value.items is None else replace(value, items=tuple(parts))
    return {name: _Operand(tuple(key), whole), **numbers}


@dataclass(frozen=True)
class _DeviceStage:
    stage: Subnetwork

    @property
    def breaks(self) -> tuple[str, ...]:
        return self.stage.breaks

    def build(self, shapes: Shapes, values: Values) -> ImportedGraph:
        """Its findings are the results, and the symbolic sizes among them by name.

        Each part of a result is a constant, or only the name of an input, an output or such sizes.
        """
        graph, names, sizes = ImportedGraph(), dict[OnnxValue, str](), dict[str, Any]()

        def taken_in(part: OnnxValue) -> OnnxValue:
            if (integers := values.get(_numbers_of(part.name, part))) is not None:
                part = replace(part, array=integers if has_dims(integers) else integers.astype(part.dtype))
                if part.sizes is not None:
                    return part
            tensor = graph.typed_input(part.name, shapes[part.name], part.dtype) if part.array is None else None
            value = replace(part, tensor=tensor, is_input=part.is_input and tensor is None)
            if part.is_input:
                names[value] = part.name
            return value

        def given_out(value: OnnxValue) -> OnnxValue:
            if value.sizes is not None and all(isinstance(size, int | Size) for size in value.sizes.flat):
                sizes[name := f"{value.name}#size{len(sizes)}"] = nested(value.sizes)
                return OnnxValue(value.dtype, name=name)
            if value not in names:
                if value.array is not None:
                    return OnnxValue(value.dtype, value.array, name=value.name)
                is_taken = not value.name or value.name in graph.outputs or value.name in shapes
                names[value] = f"{value.name}#{len(names)}" if is_taken else value.name
                give_out(graph, names[value], value)
            return OnnxValue(value.dtype, name=names[value], is_input=True)

        given = {
            name: _each(operand.value, taken_in) for name, operand in values.items() if isinstance(operand, _Operand)
        }
        results = [_each(value, given_out) for value in results_of(self.stage.network, given, graph)]
        graph.findings = results, tuple(sizes.items())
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
            if stage.is_arithmetic:
                results = [*map(_varying, computed_on_host(part, inputs))]
            elif stage.on_host:
                self._runner.note(stage, stage.breaks)
                results = [*map(_varying, results_of(part, inputs, ImportedGraph(), self.call))]
            else:
                results = self._on_device(stage, inputs, network.initializers.keys() - given)
            scope.update(zip(part.outputs, results, strict=True))
        return [scope[name] for name in network.outputs]

    def _on_device(
        self, stage: Subnetwork, inputs: Mapping[str, OnnxValue], steady: Collection[str]
    ) -> list[OnnxValue]:
        deciding = stage.network.deciding
        parts = {name: part for whole, value in inputs.items() for name, part in _named(whole, value) if part.is_input}
        arrays = {name: part.array if part.resident is None else part.resident for name, part in parts.items()}
        operands: dict[str, Any] = {}
        for name, value in inputs.items():
            operands |= _operands(name, value, name in deciding, name in steady)
        outputs, (results, sizes) = self._runner.run(_DeviceStage(stage), arrays, operands)
        for name, array in outputs.items():
            parts[name] = OnnxValue(array.dtype, name=name, is_input=True, resident=array)

        def found(part: OnnxValue) -> OnnxValue:
            if part.is_input:
                return parts[part.name]
            return part if part.array is not None else replace(part, array=np.array(dict(sizes)[part.name], part.dtype))

        return [_each(value, found) for value in results]
