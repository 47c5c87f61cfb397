"""A converter for each ONNX operator, following the meaning that it has in each opset."""

from tileweld.frontends.onnx.converters import elementwise, layers, quantized, reductions, shapes, windows  # noqa: F401
from tileweld.frontends.onnx.node import CONVERTERS

__all__ = ["CONVERTERS"]
