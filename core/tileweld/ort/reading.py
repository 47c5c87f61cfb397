"""Reads a session's description from its model, and makes the changes that its options ask for."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnx import ModelProto, TensorProto, ValueInfoProto, checker, numpy_helper, shape_inference

from tileweld.errors import ModelError
from tileweld.frontends.common.contents import Contents
from tileweld.frontends.onnx.files import read_model, to_array
from tileweld.frontends.onnx.types import numpy_type
from tileweld.ort.description import Description, ModelMetadata, NodeArg, type_string
from tileweld.ort.errors import InvalidArgument, InvalidProtobuf, NoSuchFile, error

#: Shape inference may need to read an initializer of up to so many elements.
_SMALL = 1024


def read_structure(source: Path | bytes | Contents) -> ModelProto:
    """The model without its weights."""
    try:
        return _without_weights(read_model(source))
    except ModelError as cause:
        missing = isinstance(source, Path) and not source.is_file()
        raise error(NoSuchFile if missing else InvalidProtobuf, str(cause)) from None


def describe(model: ModelProto, sizes: Mapping[tuple[str, str], int]) -> Description:
    graph, fixed = model.graph, dict[str, dict[int, int]]()
    for value in graph.input:
        for axis, dim in enumerate(_dims(value)):
            size = sizes.get(("dim_param", dim.dim_param), sizes.get(("denotation", dim.denotation.lower())))
            if size is not None and not dim.HasField("dim_value"):
                dim.dim_value = fixed.setdefault(value.name, {})[axis] = size
    stored = {tensor.name for tensor in graph.initializer}
    names = {dim.dim_param for x in (*graph.input, *graph.output, *graph.value_info) for dim in _dims(x)}
    # Before this version, every initializer had to be listed as an input.
    optional = graph.input if model.ir_version >= 4 else ()
    return Description(
        inputs=[_argument(value, names) for value in graph.input if value.name not in stored],
        overridable=[_argument(value, names) for value in optional if value.name in stored],
        outputs=[_argument(value, names) for value in _inferred(model).graph.output],
        metadata=_metadata(model),
        fixed=fixed,
        codes={value.name: value.type.tensor_type.elem_type for value in graph.input},
    )


def _inferred(model: ModelProto) -> ModelProto:
    """ONNX Runtime adds what it can infer to what the file declares."""
    with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError, ValueError):
        return shape_inference.infer_shapes(model, data_prop=True)
    return model


def _metadata(model: ModelProto) -> ModelMetadata:
    # What ONNX Runtime gives for a model with no version.
    version = model.model_version if model.HasField("model_version") else 2**63 - 1
    custom = {entry.key: entry.value for entry in model.metadata_props}
    names = (model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string)
    return ModelMetadata(*names, version, custom)


def _argument(value: ValueInfoProto, names: set[str]) -> NodeArg:
    # Inference makes up a name for each size that has none.
    shape = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (dim.dim_param if dim.dim_param in names else "") or None
        for dim in _dims(value)
    ]
    code = value.type.tensor_type.elem_type
    return NodeArg(value.name, type_string(code if code in TensorProto.DataType.values() else 0), shape)


def _without_weights(model: ModelProto) -> ModelProto:
    for tensor in model.graph.initializer:
        if math.prod(tensor.dims) > _SMALL:
            tensor.ClearField("raw_data")
    # Protobuf frees a cleared field only with the whole message, so this makes a new one.
    return ModelProto.FromString(model.SerializeToString())


def _dims(value: ValueInfoProto) -> Any:
    return value.type.tensor_type.shape.dim


def whole_model(source: Path | bytes, replacements: Mapping[str, Any]) -> ModelProto:
    """The model with all its data inside it, and the OrtValues in place of the initializers of their names."""
    model = read_model(source)
    if unknown := sorted(replacements.keys() - {tensor.name for tensor in model.graph.initializer}):
        raise error(InvalidArgument, f"The options replace {unknown[0]!r}, but the model has no such initializer")
    for tensor in model.graph.initializer:
        if tensor.name in replacements:
            array, dtype = replacements[tensor.name].numpy(), numpy_type(tensor.data_type)
            if (array.dtype, array.shape) != (dtype, tuple(tensor.dims)):
                raise error(InvalidArgument, f"Initializer {tensor.name!r} must be {dtype} of shape {tensor.dims}")
        else:
            array = to_array(tensor, source if isinstance(source, Path) else None)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model
