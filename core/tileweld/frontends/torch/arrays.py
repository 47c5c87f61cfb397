"""PyTorch's tensors and types as NumPy's, and back.

`Tensor.numpy` would leave the caller a storage that can never be resized, and so would `torch.from_numpy` with no copy.
"""

import functools
from types import SimpleNamespace

import numpy as np
import torch

from tileweld.dtypes import named
from tileweld.graph.tensor import Array

_TYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool")


@functools.cache
def type_of(dtype: torch.dtype) -> np.dtype | None:
    """None for one that Tileweld lacks."""
    name = str(dtype).removeprefix("torch.")
    return named(name) if name in _TYPES else None


def bytes_of(tensor: torch.Tensor) -> Array:
    """A view of its whole storage, until that is resized. Unlike `data_ptr`, this doesn't count as a write."""
    storage = tensor.untyped_storage()
    if not (size := storage.nbytes()):
        return np.empty(0, np.uint8)
    interface = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (torch._C._data_address(tensor), True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, storage=storage))


def to_array(tensor: torch.Tensor) -> Array:
    """A view, with the tensor's strides."""
    if not tensor.numel() or tensor._is_zerotensor():
        return np.zeros(tensor.shape, type_of(tensor.dtype))
    tensor, size = tensor.resolve_neg(), tensor.element_size()
    offset, strides = tensor.storage_offset() * size, [stride * size for stride in tensor.stride()]
    return np.ndarray(tensor.shape, type_of(tensor.dtype), bytes_of(tensor), offset, strides)


def to_tensor(array: Array) -> torch.Tensor:
    """A dense copy, whose storage is PyTorch's own."""
    dense = array if array.flags.c_contiguous and array.flags.writeable else array.copy()
    if dense.dtype.kind == "V":  # PyTorch doesn't know NumPy's bfloat16.
        return torch.from_numpy(dense.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(dense).clone()
