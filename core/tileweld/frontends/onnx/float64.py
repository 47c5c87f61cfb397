"""Moves the nodes that need float64 to the host."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tileweld.dtypes import BOOL, FLOAT32, FLOAT64, INT64, is_float
from tileweld.frontends.common.float64 import Float64Use, Kind, fits_float32, needing_float64
from tileweld.frontends.onnx.network import Network
from tileweld.frontends.onnx.node import Converter, NodeInfo
from tileweld.frontends.onnx.types import CODES, TYPE_ATTRIBUTES, numpy_type
from tileweld.graph.tensor import Array

Types = dict[str, np.dtype]

#: A result has the type of the first input, but for these.
_TYPED_BY = {"CastLike": 1, "OneHot": 2, "SequenceInsert": 1, "Where": 1}
_BOOL = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "OptionalHasElement")
_INTEGER = ("ArgMax", "ArgMin", "Multinomial", "NonMaxSuppression", "NonZero", "SequenceLength", "Shape", "Size")
_INDICES_FOLLOW = ("MaxPool", "TopK", "Unique")

_LOSSLESS = (
    *("Abs", "Cast", "CastLike", "Concat", "Constant", "Expand", "Flatten", "Gather", "Identity", "Max", "Min", "Neg"),
    *("Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze", *_BOOL),
)
_BASIC = ("Add", "Div", "Mul", "Reciprocal", "Sqrt", "Sub")
#: Attributes that ask for a type in the middle of an operator.
_INNER_TYPES = ("softmax_precision", "stash_type")


def with_exact_float64(network: Network) -> Network:
    return _rewritten(network, {})[0]


def _rewritten(network: Network, given: Types) -> tuple[Network, Types]:
    """Takes the types of what a subgraph is given, and also gives those of all its values."""
    types = {name: info.dtype for name, info in network.inputs.items()}
    types |= {name: array.dtype for name, array in network.initializers.items()} | given
    constants = {name: array for name, array in network.initializers.items() if name not in network.inputs}
    nodes, uses = [], {}
    for info, converter in network.nodes:
        bodies = {name: body for name, body in info.attributes.items() if isinstance(body, Network)}
        made, inner = _result_types(info, types), {}
        for name, body in bodies.items():
            sources = (*zip(body.inputs, info.inputs, strict=False), *((each, each) for each in body.captured))
            inner[name], found = _rewritten(body, {own: types[source] for own, source in sources if source})
            made = [found[each] for each in body.outputs[-len(info.outputs) :]]
        types.update((name, dtype) for name, dtype in zip(info.outputs, made, strict=False) if name)
        if info.op_type == "Constant" and "value" in info.attributes:
            constants[info.outputs[0]] = info.attributes["value"]
        info = replace(info, attributes={**info.attributes, **inner}) if inner else info
        nodes.append((info, converter))
        if use := _use(info, converter, types, constants):
            uses[info] = use
        elif any(body.needs_host for body in inner.values()):
            uses[info] = Float64Use("other", (), ())
    on_host = needing_float64(uses, network.outputs)
    on_device = {name for info, use in uses.items() if info not in on_host for name in use.makes}
    gives_float64 = any(types.get(name) == FLOAT64 and name not in on_device for name in network.outputs)
    return replace(
        network,
        nodes=tuple((info, _on_host(info, converter) if info in on_host else converter) for info, converter in nodes),
        needs_host=gives_float64 or any(info.varies for info in on_host),
    ), types


def _result_types(info: NodeInfo, types: Types) -> list[np.dtype]:
    """Right wherever a float64 or a wide integer is involved."""
    kind, attributes = info.op_type, info.attributes
    if code := next((attributes[name] for name in TYPE_ATTRIBUTES if isinstance(attributes.get(name), int)), 0):
        first = numpy_type(code)
    elif kind in ("Constant", "ConstantOfShape"):
        integers = any(name.startswith("value_int") for name in attributes)
        first = attributes["value"].dtype if "value" in attributes else INT64 if integers else FLOAT32
    elif kind in _BOOL or kind in _INTEGER:
        first = BOOL if kind in _BOOL else INT64
    else:
        at = _TYPED_BY.get(kind, 0)
        first = types.get("".join(info.inputs[at : at + 1]), FLOAT32)
    later = INT64 if kind in _INDICES_FOLLOW else BOOL if kind == "Dropout" else first
    return [first, *[later] * (len(info.outputs) - 1)]


def _use(info: NodeInfo, converter: Converter, types: Types, constants: Mapping[str, Array]) -> Float64Use | None:
    read, made = converter.read(info.inputs), [name for name in info.outputs if name]
    inside = any(info.attributes.get(name) == CODES["float64"] for name in _INNER_TYPES)
    if not inside and all(types.get(name) != FLOAT64 for name in (*read, *made)):
        return None
    if converter.random:  # Its numbers are drawn in float32, and none is the right one.
        return Float64Use("lossless", (), made)
    is_cast = info.op_type in ("Cast", "CastLike")
    # A constant's own node reads the value that it makes.
    operands = made if info.op_type == "Constant" else [name for name in read if is_cast or types[name] == FLOAT64]
    wide = [name for name in operands if types[name].itemsize > (4 if is_float(types[name]) else 2)]
    kind: Kind = "lossless" if info.op_type in _LOSSLESS else "basic" if info.op_type in _BASIC else "other"
    return Float64Use(
        "narrowing" if is_cast and types[made[0]] == FLOAT32 else kind,
        [name for name in wide if name not in constants or not fits_float32(constants[name])],
        made,
    )


def _on_host(info: NodeInfo, converter: Converter) -> Converter:
    read = tuple(at for at in range(len(info.inputs)) if at not in converter.unread)
    if any(isinstance(value, Network) for value in info.attributes.values()):
        # The host only steers. Each subgraph has its own stages.
        return replace(converter, on_host=True, by_value=converter.by_value if info.varies else read)
    return replace(converter, on_host=True, by_value=read, in_float64=True)
