"""A converter for each ONNX operator, following the meaning that it has in each opset."""

from tileweld.frontends.onnx.converters import (  # noqa: F401
    casts,
    control,
    elementwise,
    indexing,
    layers,
    quantized,
    random,
    recurrent,
    reductions,
    runtime_layers,
    runtime_quantized,
    sampling,
    selection,
    shapes,
    signals,
    windows,
)
from tileweld.frontends.onnx.node import CONVERTERS

__all__ = ["CONVERTERS"]
