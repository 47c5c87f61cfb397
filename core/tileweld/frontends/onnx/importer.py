"""Builds a network's graph, for given inputs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tileweld.dtypes import FLOAT64, INT32, INT64, UINT64, carrier
from tileweld.errors import GraphError, InputError, ModelError
from tileweld.frontends.common.graph import building
from tileweld.frontends.common.types import wrapped
from tileweld.frontends.onnx import sizes, unsigned
from tileweld.frontends.onnx.network import Network
from tileweld.frontends.onnx.node import Call, Converter, ImportedGraph, Node, NodeInfo, OnnxValue, Result, Typed
from tileweld.graph import ops
from tileweld.graph.ops.call import acting_as, float64_constants
from tileweld.graph.primitives import Constant, Input
from tileweld.graph.reference import values
from tileweld.graph.sizes import is_fixed
from tileweld.graph.tensor import Origin, Tensor, ancestors, check_limits, check_table

#: Larger constants stay tensors. The compiler folds those without a detour through float64.
_SMALL = 64


def results_of(
    network: Network, given: Mapping[str, OnnxValue], graph: ImportedGraph, call: Call | None = None
) -> list[OnnxValue]:
    """Converts the nodes. Subgraphs become part of the graph, unless a `call` runs them."""
    shapes = {name: v.shape for name, v in given.items() if v.items is None and (v.is_input or v.array is None)}
    with building(shapes):
        return _inline(network, given, graph, False, call)


def computed_on_host(network: Network, given: Mapping[str, OnnxValue]) -> list[OnnxValue]:
    with building({}):
        return _inline(network, {name: _as_arrays(value) for name, value in given.items()}, ImportedGraph(), True)


def give_out(graph: ImportedGraph, name: str, value: OnnxValue, declared: np.dtype | None = None) -> None:
    with acting_as(Origin("output", graph._scope), f"output {name!r}"):
        try:
            tensor = graph.tensor_of(value)
        except GraphError as error:
            raise ModelError(f"The output {name!r} can't be computed: {error}") from None
    graph.typed_output(name, tensor, INT64 if tensor.dtype == INT32 and declared == INT64 else value.dtype)


def _inline(
    network: Network, given: Mapping[str, OnnxValue], graph: ImportedGraph, settled: bool, call: Call | None = None
) -> list[OnnxValue]:
    """`settled` says that the results decide a shape."""
    scope = {name: OnnxValue(array.dtype, array, name=name) for name, array in network.initializers.items()} | dict(
        given
    )
    for info, converter in network.nodes:
        deciding = settled or converter.in_float64 or not network.deciding.isdisjoint(info.outputs)

        def inline(body: Network, given: Mapping[str, OnnxValue], deciding: bool = deciding) -> list[OnnxValue]:
            return _inline(body, given, graph, deciding)

        with acting_as(Origin(info.op_type, graph._scope, next(filter(None, info.outputs), "")), info.label):
            _convert(info, converter, scope, graph, deciding, inline if converter.in_float64 else call or inline)
    return [scope[name] for name in network.outputs]


def _convert(
    info: NodeInfo, converter: Converter, scope: dict[str, OnnxValue], graph: ImportedGraph, deciding: bool, call: Call
) -> None:
    inputs = [scope[name] if name else None for name in info.inputs]
    if converter.in_float64:
        inputs = [v if v is None or at in converter.unread else _as_arrays(v) for at, v in enumerate(inputs)]
    results = _results(info, converter, inputs, graph, deciding, call)
    scope.update(zip(filter(None, info.outputs), results, strict=True))


def _as_arrays(value: OnnxValue) -> OnnxValue:
    if value.items is not None:
        return replace(value, items=tuple(map(_as_arrays, value.items)))
    return OnnxValue(value.dtype, value.on_host().astype(value.dtype, copy=False), name=value.name)


def _results(
    info: NodeInfo,
    converter: Converter,
    inputs: Sequence[OnnxValue | None],
    graph: ImportedGraph,
    deciding: bool,
    call: Call,
) -> list[OnnxValue]:
    """One for each output that has a name."""
    unread = (0,) if converter.shuffles else converter.unread
    read = [(at, part) for at, v in enumerate(inputs) if v and at not in unread for part in v.parts]
    on_host = not converter.random and all(
        (value.array is not None or value.sizes is not None)
        and (deciding or not value.is_input or at in converter.by_value)
        for at, value in read
    )
    if on_host and any(value.sizes is not None for _, value in read):
        again = functools.partial(_results, info, converter, graph=graph, deciding=True, call=call)
        if (computed := sizes.computed(info, inputs, again, deciding)) is not None:
            return [replace(value, name=name) for value, name in zip(computed, filter(None, info.outputs), strict=True)]
        if on_host := deciding:
            inputs = [v and (v if v.sizes is None else OnnxValue(v.dtype, v.on_host(), name=v.name)) for v in inputs]
    node = Node(info, inputs, graph, on_host, call)
    with float64_constants(on_host and any(value.dtype == FLOAT64 for _, value in read)):
        made = unsigned.converted(node, converter)
    results: Sequence[Any] = made if isinstance(made, list | tuple) else [made]
    for at, name in enumerate(info.outputs):
        if name and (at >= len(results) or results[at] is None):
            raise GraphError(f"it has no output {at}, which the model calls {name!r}")
    return [_as_value(results[at], node, name, deciding) for at, name in enumerate(info.outputs) if name]


def _as_value(result: Result, node: Node, name: str, deciding: bool) -> OnnxValue:
    if isinstance(result, OnnxValue):
        # What is computed from a deciding input on the host is settled when the model is compiled.
        if deciding and result.is_input and result.array is not None:
            return OnnxValue(result.dtype, result.array, name=name)
        if result.items and isinstance(result.items[0], Tensor):
            items = (_as_value(item, node, name, deciding) for item in result.items)
            return replace(result, items=tuple(items))
        return result
    if not isinstance(result, Tensor | Typed):
        check_limits(result.shape)
        return OnnxValue(result.dtype, result, name=name)
    typed = result if isinstance(result, Typed) else Typed(result, node.wide_type)
    x = typed.tensor
    if (
        x.dtype == INT32 and typed.dtype is not None and typed.dtype in (INT64, UINT64)
    ):  # Operators give positions as int32.
        x = ops.cast(x, INT64)
    dtype = typed.dtype if typed.dtype is not None and carrier(typed.dtype) == x.dtype else x.dtype
    if dtype.itemsize == 2 and dtype.kind in "iu":
        x = wrapped(x, dtype)
    if not node.on_host or not is_fixed(x.size) or not (deciding or node.stand_ins or x.size <= _SMALL):
        return OnnxValue(dtype, None, x, name, quantized=typed.quantized)
    steps = ancestors([x])
    given = max((each.size for each in steps if isinstance(each.op, Constant | Input)), default=0)
    if (largest := max(each.size for each in steps)) > given:
        check_table(largest)
    try:
        array = x.op.value if isinstance(x.op, Constant) else values([x], node.stand_ins)[x]
    except InputError as error:
        raise GraphError(str(error)) from None
    with np.errstate(all="ignore"):
        return OnnxValue(dtype, array.astype(dtype, copy=False), name=name, quantized=typed.quantized)
