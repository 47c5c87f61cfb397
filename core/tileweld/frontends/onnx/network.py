"""A model's content, checked and in order, with no protobuf left in it. None of it depends on the inputs' shapes."""

import graphlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tileweld.errors import LimitError, ModelError
from tileweld.frontends.onnx import schemas
from tileweld.frontends.onnx.converters import CONVERTERS
from tileweld.frontends.onnx.files import NUMPY_TYPES, to_array, type_name
from tileweld.frontends.onnx.node import DEVICE_TYPES, Converter, NodeInfo, plugin_converter
from tileweld.frontends.onnx.protos import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
from tileweld.graph.tensor import MAX_NODES, Array


@dataclass(frozen=True)
class TensorInfo:
    """An input or output as the file declares it."""

    name: str
    dtype: np.dtype
    #: A symbolic size is its name, or None if it has none. The shape is None if even the rank is open.
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Network:
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    #: One that is also an input is that input's default.
    initializers: dict[str, Array]
    nodes: tuple[tuple[NodeInfo, Converter], ...]
    #: The names whose values decide a shape, and so must be known when the model is compiled.
    deciding: frozenset[str]


def _damaged(problem: str) -> ModelError:
    return ModelError(f"The model is damaged: {problem}. Export it again")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _title(node: NodeProto) -> str:
    title = f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type
    return title if title.replace(".", "_").isidentifier() else repr(title)


def _sources(node: NodeProto) -> list[str]:
    return [name for name in node.input if name]


def read_network(model: ModelProto, raw_data: Mapping[str, Array | None], source: Path | None) -> Network:
    if model.functions:
        model = _inlined(model)
    graph = model.graph
    if len(graph.node) > MAX_NODES:
        raise LimitError(f"The model has {len(graph.node):,} nodes, and the limit is {MAX_NODES:,}. Split it")
    if not graph.output:
        raise _damaged("it has no outputs")
    given = {value.name for value in (*graph.input, *graph.initializer)}
    given.update(sparse.values.name for sparse in graph.sparse_initializer)
    order = _in_order(graph.node, given, [value.name for value in graph.output])
    used = {name for node in order for name in node.input} | {value.name for value in graph.output}

    reader = _Reader({_domain(entry.domain): entry.version for entry in model.opset_import}, source)
    if graph.sparse_initializer:
        reader.lacks["sparse initializers"] += 1
    stored = {tensor.name: tensor for tensor in graph.initializer}
    inputs = {value.name: reader.info(value, on_device=value.name not in stored) for value in graph.input}
    outputs = {value.name: reader.info(value, on_device=True) for value in graph.output}
    reader.varying.update(name for name in inputs if name not in stored)
    nodes = [found for node in order if (found := reader.node(node, used, stored)) is not None]
    kept = [tensor for name, tensor in stored.items() if (name in used or name in inputs) and reader.holds(tensor)]
    if reader.lacks:
        items = (item if count == 1 else f"{item} ({count} times)" for item, count in sorted(reader.lacks.items()))
        raise ModelError(
            f"The model needs what Tileweld lacks: {'; '.join(items)}. "
            "Export it without those, or add an operator's converter with a plugin"
        )
    initializers = {tensor.name: to_array(tensor, source, raw_data.get(tensor.name)) for tensor in kept}
    return Network(inputs, outputs, initializers, tuple(nodes), _deciding(nodes))


def _inlined(model: ModelProto) -> ModelProto:
    from onnx import inliner

    try:
        return inliner.inline_local_functions(model, convert_version=False)
    except Exception as error:  # The inliner raises several kinds that onnx doesn't export.
        raise _damaged(f"its functions can't be inlined ({str(error)!r})") from None


def _in_order(nodes: Sequence[NodeProto], given: set[str], outputs: Sequence[str]) -> list[NodeProto]:
    """The nodes that the outputs depend on, each after its inputs, and in the file's order if that is so."""
    nodes = list(nodes)
    makers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers or name in given:
                raise _damaged(f"{name!r} is defined twice")
            makers[name] = number
    # What a subgraph reads from outside it isn't followed: its operator is refused anyway.
    needs: dict[int, list[int]] = {}
    stack = list(outputs)
    while stack:
        if not isinstance(name := stack.pop(), str) or not (name in makers or name in given):
            raise _damaged(f"{name!r} is used, but nothing defines it")
        if name in makers and makers[name] not in needs:
            sources = _sources(nodes[makers[name]])
            needs[makers[name]] = [makers[source] for source in sources if source in makers]
            stack += sources
    if all(earlier < number for number, before in needs.items() for earlier in before):
        return [nodes[number] for number in sorted(needs)]
    try:
        return [nodes[number] for number in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        name = next(filter(None, nodes[error.args[1][0]].output))
        raise _damaged(f"its nodes form a cycle, in which {name!r} depends on itself") from None


def _deciding(nodes: Sequence[tuple[NodeInfo, Converter]]) -> frozenset[str]:
    names: set[str] = set()
    for node, converter in reversed(nodes):
        if names.intersection(node.outputs):
            names.update(converter.read(node.inputs))
        names.update(node.inputs[position] for position in converter.by_value if position < len(node.inputs))
        names.discard("")
    return frozenset(names)


class _Reader:
    """Decodes the parts of a model, and notes what they need and Tileweld lacks."""

    def __init__(self, opsets: dict[str, int], source: Path | None) -> None:
        self.opsets, self.source = opsets, source
        self.lacks: Counter[str] = Counter()
        #: Names that depend on the values of the inputs, and so are computed on the device.
        self.varying: set[str] = set()

    def info(self, value: ValueInfoProto, on_device: bool) -> TensorInfo:
        if not isinstance(value.name, str) or not value.name:
            raise _damaged(f"{value.name!r} is no name for an input or output")
        kind, declared = value.type.WhichOneof("value"), value.type.tensor_type
        dtype = NUMPY_TYPES.get(declared.elem_type, np.dtype("float32"))
        if kind not in (None, "tensor_type"):
            self.lacks[f"the {kind.removesuffix('_type')} {value.name!r}"] += 1
        elif declared.elem_type and (
            declared.elem_type not in NUMPY_TYPES or (on_device and dtype not in DEVICE_TYPES)
        ):
            self.lacks[f"the type {type_name(declared.elem_type)} of {value.name!r}"] += 1
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
            for dim in declared.shape.dim
        )
        return TensorInfo(value.name, dtype, shape if declared.HasField("shape") else None)

    def holds(self, tensor: TensorProto) -> bool:
        if tensor.data_type not in NUMPY_TYPES:
            self.lacks[f"constants of type {type_name(tensor.data_type)}"] += 1
        return tensor.data_type in NUMPY_TYPES

    def node(
        self, node: NodeProto, used: set[str], stored: dict[str, TensorProto]
    ) -> tuple[NodeInfo, Converter] | None:
        # protobuf gives bytes for a string that isn't UTF-8.
        for text in (node.domain, node.op_type, *node.output, *(attribute.name for attribute in node.attribute)):
            if not isinstance(text, str):
                raise _damaged(f"the name {text!r} is not text")
        domain, title = _domain(node.domain), _title(node)
        builtin = None if domain else CONVERTERS.get(node.op_type)
        if varies := not self.varying.isdisjoint(builtin.read(node.input) if builtin else node.input):
            self.varying.update(filter(None, node.output))
        if (converter := builtin or plugin_converter(domain, node.op_type)) is None:
            self.lacks[f"the operator {title}"] += 1
            return None
        if (opset := self.opsets.get(domain)) is None:
            raise _damaged(f"it doesn't say which opset its {title} is from, as happens if the file is truncated")
        lacking = list(self._against_schema(node, opset, converter)) if builtin else []
        if not lacking:
            attributes = {a.name: self._attribute(a, title) for a in node.attribute}
            outputs = tuple(name if name in used else "" for name in node.output)
            ranks = {at: len(stored[name].dims) for at, name in enumerate(node.input) if name in stored}
            info = NodeInfo(node.op_type, node.name, opset, attributes, tuple(node.input), outputs, varies, ranks)
            lacking = [f"{title} with {feature}" for feature in converter.lacks(info)]
        self.lacks.update(lacking)
        return None if lacking else (info, converter)

    def _against_schema(self, node: NodeProto, opset: int, converter: Converter) -> Iterable[str]:
        if (schema := schemas.find(node.op_type, opset)) is None:
            if schemas.FIRST_OPSET <= opset <= schemas.LAST_OPSET:
                yield f"{node.op_type} as of opset {opset}"
            else:
                yield f"opset {opset}, which is outside {schemas.FIRST_OPSET} to {schemas.LAST_OPSET}"
            return
        what = f"the {node.op_type} node {node.name!r}"
        (least, most), (fewest_outputs, most_outputs) = schema.inputs, schema.outputs
        complete = least <= len(node.input) <= most and all(node.input[:least])
        if not complete or not fewest_outputs <= len(node.output) <= most_outputs:
            raise _damaged(f"{what} has {len(_sources(node))} inputs and {len(node.output)} outputs in opset {opset}")
        for attribute in node.attribute:
            if attribute.name not in schema.attributes or attribute.name not in converter.attributes:
                yield f"{node.op_type} with the attribute {attribute.name!r}"
            elif attribute.type != schema.attributes[attribute.name]:
                raise _damaged(f"the attribute {attribute.name!r} of {what} has the wrong type")
        for name in schema.required:
            if all(attribute.name != name for attribute in node.attribute):
                raise _damaged(f"{what} has no attribute {name!r}")

    def _attribute(self, attribute: AttributeProto, title: str) -> Any:
        def tensor(proto: TensorProto) -> Array | None:
            return to_array(proto, self.source) if self.holds(proto) else None

        match attribute.type:
            case AttributeProto.FLOAT | AttributeProto.INT:
                return attribute.f if attribute.type == AttributeProto.FLOAT else attribute.i
            case AttributeProto.FLOATS | AttributeProto.INTS:
                return (*attribute.floats, *attribute.ints)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(text.decode(errors="replace") for text in attribute.strings)
            case AttributeProto.TENSOR:
                return tensor(attribute.t)
            case AttributeProto.TENSORS:
                return tuple(map(tensor, attribute.tensors))
        self.lacks[f"{title} with the attribute {attribute.name!r}"] += 1
        return None
