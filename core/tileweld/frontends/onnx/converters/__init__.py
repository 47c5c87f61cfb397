"""A converter for each ONNX operator, following the meaning that it has in each opset."""

import copyreg
from typing import Any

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
    runtime_experts,
    runtime_layers,
    runtime_quantized,
    sampling,
    selection,
    shapes,
    signals,
    windows,
)
from tileweld.frontends.onnx.node import CONVERTERS, Converter

__all__ = ["CONVERTERS"]


def _pickled(converter: Converter) -> tuple[Any, ...]:
    """Many built-in converters are closures, so they go by name. `lacks` has done its work by now."""
    name = next((name for name, known in CONVERTERS.items() if known.convert is converter.convert), None)
    traits = {key: value for key, value in vars(converter).items() if key not in ("convert", "lacks")}
    return _unpickled, (name or converter.convert, traits)


def _unpickled(convert: Any, traits: dict[str, Any]) -> Converter:
    return Converter(CONVERTERS[convert].convert if isinstance(convert, str) else convert, **traits)


copyreg.pickle(Converter, _pickled)
