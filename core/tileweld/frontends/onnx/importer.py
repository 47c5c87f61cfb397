"""Builds a network's graph, for given input shapes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tileweld.errors import GraphError, ModelError
from tileweld.frontends.onnx.network import Network
from tileweld.frontends.onnx.node import INT64, Converter, ImportedGraph, Node, NodeInfo, Result, Value
from tileweld.graph import Graph
from tileweld.graph.dtypes import DTYPES, FLOAT32, INT32
from tileweld.graph.ops.call import acting_as
from tileweld.graph.primitives import Constant
from tileweld.graph.primitives.rules import WrongType
from tileweld.graph.reference import values
from tileweld.graph.tensor import Array, Origin, Shape, Tensor, check_limits

#: Larger constants stay tensors. The compiler folds those without a detour through float64.
_SMALL = 64


def build(network: Network, shapes: Mapping[str, Shape], known: Mapping[str, Array]) -> Graph:
    """`shapes` has the inputs that a run is given, and `known` the values of those among them that decide a shape."""
    graph = ImportedGraph()
    scope = {name: Value(array.dtype, array, name=name) for name, array in network.initializers.items()}
    for name, shape in shapes.items():
        dtype = network.inputs[name].dtype
        if name in known:
            scope[name] = Value(dtype, known[name], name=name, is_input=True)
        else:
            scope[name] = Value(dtype, None, graph.input(name, shape, INT32 if dtype == INT64 else dtype), name)
    try:
        for info, converter in network.nodes:
            with acting_as(Origin(info.op_type, graph._scope, next(filter(None, info.outputs))), info.label):
                _convert(info, converter, scope, graph, deciding=not network.deciding.isdisjoint(info.outputs))
        for name in network.outputs:
            with acting_as(Origin("output", graph._scope), f"output {name!r}"):
                tensor = graph.tensor_of(scope[name])
            graph.output(name, tensor)
            if tensor.dtype == INT32 and INT64 in (scope[name].dtype, network.outputs[name].dtype):
                graph.host_types[name] = INT64
    except WrongType as error:
        raise ModelError(f"{error.fault}. Export the model with a Cast before it") from None
    except GraphError as error:
        raise ModelError(f"The model doesn't work with inputs of shapes {dict(shapes)}. {error}") from None
    return graph


def _convert(
    info: NodeInfo, converter: Converter, scope: dict[str, Value], graph: ImportedGraph, deciding: bool
) -> None:
    inputs = [scope[name] if name else None for name in info.inputs]
    on_host = all(
        value is None or (value.array is not None and (deciding or not value.is_input or at in converter.by_value))
        for at, value in enumerate(inputs)
        if at not in converter.unread
    )
    node = Node(info, inputs, graph, on_host)
    made = converter.convert(node, **info.attributes)
    results: list[Any] = list(made) if isinstance(made, list | tuple) else [made]
    for at, name in enumerate(info.outputs):
        if name:
            if at >= len(results) or (result := results[at]) is None:
                raise GraphError(f"it has no output {at}, which the model calls {name!r}")
            scope[name] = _as_value(result, node, name, deciding)


def _as_value(result: Result, node: Node, name: str, deciding: bool) -> Value:
    if isinstance(result, Value):
        # What is computed from a deciding input on the host is settled when the model is compiled.
        return Value(result.dtype, result.array, name=name) if deciding and result.is_input else result
    if not isinstance(result, Tensor):
        check_limits(result.shape)
        return Value(result.dtype, result, name=name)
    wide, dtype = node.wide_type, result.dtype
    if wide is not None and wide not in DTYPES and dtype == (FLOAT32 if wide.kind == "f" else INT32):
        dtype = wide
    if not node.on_host or not (deciding or node.stand_ins or result.size <= _SMALL):
        return Value(dtype, None, result, name)
    array = result.op.value if isinstance(result.op, Constant) else values([result], node.stand_ins)[result]
    with np.errstate(all="ignore"):
        return Value(dtype, array.astype(dtype, copy=False), name=name)
