"""PyTorch's tensors and types as NumPy's, and back. Neither way copies."""

import functools

import numpy as np
import torch

from tileweld.frontends.onnx.types import CODES, numpy_type
from tileweld.graph.tensor import Array

_TYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "int8", "uint8", "bool")


@functools.cache
def type_of(dtype: torch.dtype) -> np.dtype | None:
    """None for one that Tileweld lacks."""
    name = str(dtype).removeprefix("torch.")
    return numpy_type(CODES[name]) if name in _TYPES else None


def to_array(tensor: torch.Tensor) -> Array:
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(numpy_type(CODES["bfloat16"]))
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
