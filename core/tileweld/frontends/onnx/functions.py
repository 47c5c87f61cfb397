"""The operators that the onnx package defines as functions of others. Their definitions are expanded."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import NodeProto

from tileweld.errors import GraphError
from tileweld.frontends.onnx.node import OnnxValue
from tileweld.frontends.onnx.types import CODES
from tileweld.graph.sizes import is_fixed

#: For each, the positions of the inputs whose values decide a shape.
FUNCTIONS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    **dict.fromkeys(("CenterCropPad", "Unpack"), (1,)),
    **dict.fromkeys(
        "Attention CausalConvWithState Celu GeGLU GroupNormalization GroupedMatMul LinearAttention "  # noqa: SIM905
        "LogCumSumExp MeanVarianceNormalization Mish NegativeLogLikelihoodLoss Pack RMSNormalization RotaryEmbedding "
        "Selu Shrink SoftmaxCrossEntropyLoss Softsign SpaceToDepth SwiGLU ThresholdedRelu".split(),
        (),
    ),
}


def definition(node: NodeProto, opset: int, values: Sequence[OnnxValue | None]) -> tuple[Any, dict[str, int]]:
    """The node's body for these inputs, as a GraphProto, and the opsets that it is written in.

    An operator that became a function after this opset takes its first definition as one.
    """
    for version in range(opset, onnx.defs.onnx_opset_version() + 1):
        schema: Any = onnx.defs.get_schema(node.op_type, version)
        if version in schema.function_opset_versions + schema.context_dependent_function_opset_versions:
            break
        if any(v <= version for v in schema.function_opset_versions + schema.context_dependent_function_opset_versions):
            break
    else:
        raise GraphError(f"onnx {onnx.__version__} has no definition of it. Upgrade the onnx package")
    attributes = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
    attributes |= {attribute.name: attribute for attribute in node.attribute}
    if schema.has_context_dependent_function:
        types = (
            onnx.helper.make_tensor_type_proto(
                CODES[value.dtype.name], [n if is_fixed(n) else None for n in value.shape]
            )
            if value
            else onnx.TypeProto()
            for value in values
        )
        complete = NodeProto(op_type=node.op_type, input=node.input, output=node.output, attribute=attributes.values())
        text = schema.get_context_dependent_function_with_opset_version(
            version, complete.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        text = schema.get_function_with_opset_version(version)
    if not (function := onnx.FunctionProto.FromString(text)).node:
        raise GraphError("ONNX doesn't define it for such inputs and attributes")
    graph = onnx.GraphProto(node=function.node)
    graph.input.extend(onnx.ValueInfoProto(name=name) for name, v in zip(function.input, values, strict=False) if v)
    graph.output.extend(onnx.ValueInfoProto(name=a) for a, b in zip(function.output, node.output, strict=False) if b)
    _bind(graph, attributes, set(function.input) - {value.name for value in graph.input})
    return graph, {entry.domain: entry.version for entry in function.opset_import} or {"": version}


def _bind(graph: Any, attributes: dict[str, Any], absent: set[str]) -> None:
    for node in graph.node:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            if not (name := attribute.ref_attr_name):
                _bind(attribute.g, attributes, absent)
            elif name in attributes:
                own = attribute.name
                attribute.CopyFrom(attributes[name])
                attribute.name = own
            else:
                node.attribute.remove(attribute)
