"""Checks a model's protobuf messages, and turns them into a Network."""

import functools
import graphlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, defs, inliner

from tileweld.errors import LimitError, ModelError
from tileweld.frontends.common.contents import Contents
from tileweld.frontends.common.source import TensorInfo
from tileweld.frontends.onnx import schemas
from tileweld.frontends.onnx.converters import CONVERTERS
from tileweld.frontends.onnx.files import to_array
from tileweld.frontends.onnx.functions import FUNCTIONS, definition
from tileweld.frontends.onnx.network import Network
from tileweld.frontends.onnx.node import Converter, Node, NodeInfo, OnnxValue, plugin_converter
from tileweld.frontends.onnx.stages import has_breaks
from tileweld.frontends.onnx.types import NAMES, TYPE_ATTRIBUTES, numpy_type, type_name
from tileweld.graph.tensor import MAX_NODES, Array


def _damaged(problem: str) -> ModelError:
    return ModelError(f"The model is damaged: {problem}. Export it again")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _title(node: NodeProto) -> str:
    title = f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type
    return title if title.replace(".", "_").isidentifier() else repr(title)


def _given(graph: Any) -> set[str]:
    sparse = (each.values for each in graph.sparse_initializer)
    return {value.name for value in (*graph.input, *graph.initializer, *sparse)}


def _captured(graph: Any) -> list[str]:
    defined = _given(graph).union(name for node in graph.node for name in node.output)
    used = [*(name for node in graph.node for name in _sources(node)), *(value.name for value in graph.output)]
    return [name for name in dict.fromkeys(used) if name not in defined]


def _sources(node: NodeProto) -> list[str]:
    inner = (name for a in node.attribute if a.type == AttributeProto.GRAPH for name in _captured(a.g))
    return [*filter(None, node.input), *inner]


def read_network(model: ModelProto, source: Path | Contents | None) -> Network:
    if model.functions:
        model = _inlined(model)
    if not model.graph.output:
        raise _damaged("it has no outputs")
    # ONNX Runtime's own domain has one version, which its tools don't always list.
    opsets = {"com.microsoft": 1} | {_domain(entry.domain): entry.version for entry in model.opset_import}
    reader = _Reader(opsets, source)
    for value in (*model.graph.input, *model.graph.output):
        if (kind := value.type.WhichOneof("value")) not in (None, "tensor_type"):
            reader.lacks[f"the {kind.removesuffix('_type')} {value.name!r}"] += 1
    return reader.complete(model.graph)


def _expand(serialized: bytes, node: Node, /, **_: Any) -> list[OnnxValue | None]:
    proto = NodeProto.FromString(serialized)
    proto.output[:] = node.info.outputs
    graph, opsets = definition(proto, node.opset, node.values)
    body = _Reader(opsets, None).complete(graph)
    results = iter(node.call(body, dict(zip(body.inputs, filter(None, node.values), strict=True))))
    return [next(results) if name else None for name in node.info.outputs]


def _inlined(model: ModelProto) -> ModelProto:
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


class _Reader:
    """Decodes the parts of a model, and notes what they need and Tileweld lacks."""

    def __init__(self, opsets: dict[str, int], source: Path | Contents | None) -> None:
        self.opsets, self.source = opsets, source
        self.lacks: Counter[str] = Counter()
        #: Names that depend on the values of the inputs, and so are computed on the device.
        self.varying: set[str] = set()

    def complete(self, graph: Any) -> Network:
        network = self.network(graph, ())
        if self.lacks:
            items = (item if count == 1 else f"{item} ({count} times)" for item, count in sorted(self.lacks.items()))
            remedy = "Export it without those, or add an operator's converter with a plugin"
            if (known := defs.onnx_opset_version()) < self.opsets.get("", 0) <= schemas.LAST_OPSET:
                remedy = f"Upgrade the onnx package, which knows opsets only up to {known}"
            raise ModelError(f"The model needs what Tileweld lacks: {'; '.join(items)}. {remedy}")
        return network

    def network(self, graph: Any, captured: tuple[str, ...]) -> Network:
        if len(graph.node) > MAX_NODES:
            raise LimitError(f"The model has {len(graph.node):,} nodes, and the limit is {MAX_NODES:,}. Split it")
        outputs = tuple(value.name for value in graph.output)
        order = _in_order(graph.node, _given(graph).union(captured), outputs)
        used = {name for node in order for name in _sources(node)}.union(outputs)
        if graph.sparse_initializer:
            self.lacks["sparse initializers"] += 1
        stored = {tensor.name: tensor for tensor in graph.initializer}
        inputs, declared = ({value.name: self.info(value) for value in side} for side in (graph.input, graph.output))
        self.varying.update(inputs.keys() - stored)
        nodes = tuple(found for node in order if (found := self.node(node, used)) is not None)
        kept = [tensor for name, tensor in stored.items() if (name in used or name in inputs) and self.holds(tensor)]
        initializers = {t.name: to_array(t, self.source) for t in kept if not self.lacks}
        return Network(inputs, outputs, initializers, nodes, captured, declared)

    def info(self, value: ValueInfoProto) -> TensorInfo:
        if not isinstance(value.name, str) or not value.name:
            raise _damaged(f"{value.name!r} is no name for an input or output")
        declared = value.type.tensor_type
        if (code := declared.elem_type) and code not in NAMES:
            self.lacks[f"the type {type_name(code)} of {value.name!r}"] += 1
        shape = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
            for dim in declared.shape.dim
        )
        dtype = numpy_type(code if code in NAMES else TensorProto.FLOAT)
        return TensorInfo(value.name, dtype, shape if declared.HasField("shape") else None)

    def holds(self, tensor: TensorProto) -> bool:
        if tensor.data_type not in NAMES:
            self.lacks[f"constants of type {type_name(tensor.data_type)}"] += 1
        return tensor.data_type in NAMES

    def node(self, node: NodeProto, used: set[str]) -> tuple[NodeInfo, Converter] | None:
        # protobuf gives bytes for a string that isn't UTF-8.
        for text in (node.domain, node.op_type, *node.output, *(attribute.name for attribute in node.attribute)):
            if not isinstance(text, str):
                raise _damaged(f"the name {text!r} is not text")
        domain, title, builtin = _domain(node.domain), _title(node), CONVERTERS.get(_title(node))
        if domain and plugin_converter(domain, node.op_type):
            builtin = None
        elif title in FUNCTIONS:
            copy = node.SerializeToString()  # The original would keep the whole model alive.
            names = frozenset(attribute.name for attribute in node.attribute)
            builtin = Converter(functools.partial(_expand, copy), names, FUNCTIONS[title])
        if (converter := builtin or plugin_converter(domain, node.op_type)) is None:
            self.lacks[f"the operator {title}"] += 1
            return None
        if (opset := self.opsets.get(domain)) is None:
            raise _damaged(f"it doesn't say which opset its {title} is from, as happens if the file is truncated")
        if lacking := list(self._against_schema(node, opset, converter)) if builtin else []:
            self.lacks.update(lacking)
            return None
        attributes, inputs = {a.name: self._attribute(a, title, bool(builtin)) for a in node.attribute}, (*node.input,)
        if bodies := [value for value in attributes.values() if isinstance(value, Network)]:
            captured = dict.fromkeys(name for body in bodies for name in body.captured)
            deciding = (at for at, name in enumerate(captured, len(inputs)) if any(name in b.deciding for b in bodies))
            read = {name for body in bodies for inner, c in body.nodes for name in c.read(inner.inputs)}
            read.update(name for body in bodies for name in body.outputs)
            converter = replace(
                converter,
                by_value=(*converter.by_value, *deciding),
                unread=tuple(at for at, name in enumerate(captured, len(inputs)) if name not in read),
                on_host=converter.on_host or any(map(has_breaks, bodies)),
                random=any(inner.random for body in bodies for _, inner in body.nodes),
            )
            inputs += (*captured,)
        settled = converter.unread + (() if converter.on_host or bodies else converter.by_value)
        if varies := converter.random or any(n in self.varying and at not in settled for at, n in enumerate(inputs)):
            self.varying.update(filter(None, node.output))
        outputs = tuple(name if name in used else "" for name in node.output)
        info = NodeInfo(node.op_type, node.name, opset, attributes, inputs, outputs, varies)
        codes = (attributes.get(name) for name in TYPE_ATTRIBUTES if builtin)
        unknown = [
            f"the type {type_name(code)}" for code in codes if isinstance(code, int) and code and code not in NAMES
        ]
        self.lacks.update(f"{title} with {feature}" for feature in (*unknown, *converter.lacks(info)))
        return info, converter

    def _against_schema(self, node: NodeProto, opset: int, converter: Converter) -> Iterable[str]:
        # ONNX Runtime's optimizer writes these two into the standard domain, whatever the opset.
        if node.op_type == "LayerNormalization":
            opset = max(opset, 17)
        if _domain(node.domain) or node.op_type == "SimplifiedLayerNormalization":
            unknown = [a.name for a in node.attribute if a.name not in converter.attributes]
            yield from (f"{_title(node)} with the attribute {name!r}" for name in unknown)
            return
        if (schema := schemas.find(node.op_type, opset)) is None:
            if schemas.FIRST_OPSET <= opset <= schemas.LAST_OPSET:
                yield f"{node.op_type} as of opset {opset}"
            else:
                yield f"opset {opset}, which is outside {schemas.FIRST_OPSET} to {schemas.LAST_OPSET}"
            return
        what = f"the {node.op_type} node {node.name!r}"
        # Loop and Scan may leave their first inputs empty.
        named = all(node.input[: schema.min_input]) or node.op_type in ("Loop", "Scan")
        has_inputs = named and schema.min_input <= len(node.input) <= schema.max_input
        if not has_inputs or not schema.min_output <= len(node.output) <= schema.max_output:
            raise _damaged(f"{what} has {len(_sources(node))} inputs and {len(node.output)} outputs in opset {opset}")
        declared = schema.attributes
        for attribute in node.attribute:
            if attribute.name not in declared or attribute.name not in converter.attributes:
                yield f"{node.op_type} with the attribute {attribute.name!r}"
            elif attribute.type != int(declared[attribute.name].type):  # type: ignore[call-overload]
                raise _damaged(f"the attribute {attribute.name!r} of {what} has the wrong type")
        given = {attribute.name for attribute in node.attribute}
        for name in sorted(declared.keys() - given):
            if declared[name].required:
                raise _damaged(f"{what} has no attribute {name!r}")

    def _attribute(self, attribute: AttributeProto, title: str, builtin: bool) -> Any:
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
            case AttributeProto.GRAPH if builtin:
                return self.network(attribute.g, tuple(_captured(attribute.g)))
            case AttributeProto.TYPE_PROTO if builtin:
                return None
        self.lacks[f"{title} with the attribute {attribute.name!r}"] += 1
        return None
