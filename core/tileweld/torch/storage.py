"""A tensor on the device is a plain `torch.Tensor`. PyTorch keeps its sizes, strides and aliases, and its storage has
a `Cell`. A write puts another `Value` in that, so values never change, and storages may share them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from sys import getrefcount
from typing import Any
from weakref import WeakValueDictionary

import torch

from tileweld.block_formats import FORMATS
from tileweld.frontends.torch.arrays import type_of
from tileweld.graph.tensor import MAX_RANK, Shape
from tileweld.runtime import DeviceArray
from tileweld.torch import dlpack
from tileweld.torch.settings import NAME, OutOfMemory, settings

DEVICE = torch.device(NAME, 0)
#: The types that a block format decodes to.
DECODED = (torch.float32, torch.float16, torch.bfloat16)
CHANNELS_LAST = (0, 2, 3, 1)
#: PyTorch's kernels for views only do arithmetic on strides, so those for the CPU serve.
CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


@dataclass(frozen=True, eq=False)
class Layout:
    """What a value's bytes are: a dense array of real numbers. Equal layouts are one object."""

    dtype: torch.dtype
    shape: Shape
    #: If the device holds its axes in another order, that order.
    packing: tuple[int, ...] | None = None
    #: If the device holds it in a block format, as a line of words, the name of that.
    format: str = ""

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def packed_shape(self) -> Shape:
        if self.format:
            return (-(-FORMATS[self.format].nbytes_for(math.prod(self.shape)) // 4),)
        return self.shape if self.packing is None else tuple(self.shape[axis] for axis in self.packing)

    @property
    def is_on_host(self) -> bool:
        return kernels_lack(self.dtype)


def kernels_lack(dtype: torch.dtype) -> bool:
    """They would compute float64 in 32 bits."""
    return dtype.to_real() == torch.float64 or type_of(dtype.to_real()) is None


_layouts: WeakValueDictionary[Any, Layout] = WeakValueDictionary()


def layout_of(
    dtype: torch.dtype, shape: Sequence[int], packing: tuple[int, ...] | None = None, format: str = ""
) -> Layout:
    """A complex number's parts are one more axis."""
    if dtype.is_complex:
        dtype, shape = dtype.to_real(), (*shape, 2)
    fields = dtype, tuple(shape) if len(shape) <= MAX_RANK else (math.prod(shape),), packing, format
    return _layouts.get(fields) or _layouts.setdefault(fields, Layout(*fields))


class Value:
    __slots__ = ("__weakref__", "data", "error", "layout", "role", "slot")

    def __init__(self, layout: Layout, data: Any = None) -> None:
        self.layout = layout
        #: A DeviceArray; a NumPy array, which goes with each run that reads it; or a CPU tensor, for a type that
        #: kernels lack. None while it is only recorded, or if nothing has written it.
        self.data = data
        #: Its number in the record, while that reads or makes it.
        self.slot: int | None = None
        #: Why it couldn't be computed.
        self.error: Exception | None = None
        #: For a weight: "first" once a chunk has begun with it, "last" once a long stretch has ended with it.
        self.role = ""


_probe = [Value(layout_of(torch.uint8, ()), object())]
#: What `getrefcount` gives for a value, and for its array, with one holder.
_VALUE_ALONE, _ARRAY_ALONE = getrefcount(_probe[0]), getrefcount(_probe[0].data)


def unshared(values: Sequence[Value], places: Iterable[int], holders: int = 1) -> list[int]:
    """Those of the places whose values have only so many holders, and show memory that no other value does."""
    return [
        at
        for at in places
        if getrefcount(values[at]) < _VALUE_ALONE + holders
        and getrefcount(values[at].data) == _ARRAY_ALONE
        and type(values[at].data) is DeviceArray
        and values[at].data._family is None
    ]


class Cell:
    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value


def cell_of(x: torch.Tensor) -> Cell:
    return x.untyped_storage().cell


def values_of(tensors: Iterable[torch.Tensor]) -> list[Value]:
    """The extension replaces it, so look it up in this module."""
    return [x.untyped_storage().cell.value for x in tensors]


def is_ours(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.device.type == NAME


#: Libraries find tied weights by comparing addresses, so each storage has its own. No memory lies at them.
_address = _FIRST_ADDRESS = 2**56
_bare = torch._C._acc.create_empty_tensor
_at_address = torch._C._construct_storage_from_data_pointer
_set = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed


def is_in_use() -> bool:
    return _address != _FIRST_ADDRESS


def new_storage(cell: Cell, nbytes: int) -> torch.UntypedStorage:
    """Hold the lock."""
    global _address
    storage: Any = _at_address(_address, DEVICE, nbytes)
    _address += (nbytes | 511) + 1
    storage.cell = cell
    return storage


def new_tensor(value: Value, nbytes: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """With no strides it is contiguous."""
    return _set(CPU, _bare((0,), dtype), new_storage(Cell(value), nbytes), 0, shape, strides)


def maker(nbytes: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Callable[[Value], Any]:
    """`new_tensor` for many values. A dense tensor takes half as long by way of DLPack."""
    if (described := dlpack.described(nbytes, dtype, shape, strides)) is None:
        return lambda value: new_tensor(value, nbytes, dtype, shape, strides)
    room, imported = (nbytes | 511) + 1, dlpack.imported

    def make(value: Value) -> torch.Tensor:
        global _address
        _address += room
        x = imported(_address - room, described)
        x.untyped_storage().cell = Cell(value)
        return x

    return make


def check_fits(nbytes: int) -> None:
    device = settings.device
    if device.memory and nbytes > device.memory:
        raise OutOfMemory(f"Out of memory: a tensor takes {nbytes:,} bytes, and {device} has {device.memory:,}")
