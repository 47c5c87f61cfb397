"""Tensors that a session takes and gives. Any device type but "cpu" means the device of the session that uses one."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tileweld.dtypes import DTYPES
from tileweld.frontends.onnx.types import CODES, numpy_type
from tileweld.graph.tensor import Array
from tileweld.ort.description import type_string
from tileweld.ort.errors import Fail, InvalidArgument, error, translated
from tileweld.runtime import Device, DeviceArray

#: Those on a device, by the number that `data_ptr` gave for each.
_by_pointer: WeakValueDictionary[int, OrtValue] = WeakValueDictionary()


def _dtype(given: Any) -> np.dtype:
    """Takes a NumPy type, or ONNX's number for one."""
    dtype = numpy_type(given) if isinstance(given, int) else np.dtype(given)
    if dtype.name not in CODES:
        raise error(InvalidArgument, f"Tileweld has no tensors of type {dtype}. Use a number type", RuntimeError)
    return dtype


class OrtValue:
    """Make one with `ortvalue_from_numpy` or `ortvalue_from_shape_and_type`."""

    def __init__(self, array: Array | DeviceArray | None, device_type: str = "cpu") -> None:
        self._array, self._device_type = array, device_type.lower()
        #: A host array reaches the device when a session first needs it, since only that says which device.
        self._uploaded: DeviceArray | None = None

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU it shares the array's memory."""
        array = np.asarray(numpy_obj)
        _dtype(array.dtype)
        return cls(array if device_type.lower() == "cpu" else array.copy(), device_type)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return cls(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls(data, "gpu") if isinstance(data, DeviceArray) else cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        with translated():
            array = self._held()
            return array.numpy() if isinstance(array, DeviceArray) else array if self._on_host else array.copy()

    def shape(self) -> list[int]:
        return list(self._held().shape)

    def element_type(self) -> int:
        return CODES[self._held().dtype.name]

    def data_type(self) -> str:
        return type_string(self.element_type())

    def device_name(self) -> str:
        return self._device_type

    def tensor_size_in_bytes(self) -> int:
        return self._held().size * self._held().dtype.itemsize

    def has_value(self) -> bool:
        return self._array is not None

    def is_tensor(self) -> bool:
        return self.has_value()

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def data_ptr(self) -> int:
        """On a device this is no address, but a number that `IOBinding` knows it by."""
        if not self._on_host:
            _by_pointer[id(self)] = self
            return id(self)
        if not isinstance(array := self._held(), np.ndarray) or not array.flags.c_contiguous:
            raise error(Fail, "The OrtValue's array is not contiguous. Make it from np.ascontiguousarray", RuntimeError)
        return array.ctypes.data

    def update_inplace(self, data: Any) -> None:
        array = np.array(data.numpy() if hasattr(data, "numpy") else data)
        self._fill(array.reshape(self.shape()) if array.size == self._held().size else array, "The new value")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and not self._on_host:
            raise ValueError("An OrtValue on a device can't reach the host without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.__array__(copy=options.get("copy")).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0

    def __repr__(self) -> str:
        what = f"{self.data_type()} {self.shape()}" if self.has_value() else "with no value"
        return f"<OrtValue {what} on {self._device_type}>"

    @property
    def _on_host(self) -> bool:
        return self._device_type == "cpu"

    def _held(self) -> Array | DeviceArray:
        if self._array is None:
            raise error(Fail, "The OrtValue has no value yet. Run the session first", RuntimeError)
        return self._array

    def _fill(self, array: Array | DeviceArray, what: str) -> None:
        if (array.dtype, array.shape) != ((own := self._held()).dtype, own.shape):
            message = f"{what} is {array.dtype} of shape {array.shape}, but its OrtValue is {own.dtype} of {own.shape}"
            raise error(InvalidArgument, message, RuntimeError)
        if self._on_host:
            np.copyto(np.asarray(own), np.asarray(array))
        else:
            self._array, self._uploaded = array, None

    def _for(self, device: Device) -> Array | DeviceArray:
        array = self._held()
        if self._on_host or (isinstance(array, DeviceArray) and array.device is device):
            return array
        if array.dtype not in DTYPES:
            return np.asarray(array)  # The model knows how to hold the other types.
        if self._uploaded is None or self._uploaded.device is not device:
            self._uploaded = device.upload(array)
        return self._uploaded


def at_pointer(device_type: str, element_type: Any, shape: Sequence[int], pointer: int) -> OrtValue:
    """The caller's own memory, which it must keep alive, as in ONNX Runtime."""
    dtype, shape = _dtype(element_type), list(shape)
    if not (size := math.prod(shape) * dtype.itemsize):
        return OrtValue(np.empty(shape, dtype), device_type)
    if device_type.lower() == "cpu" and pointer and pointer not in _by_pointer:
        return OrtValue(np.ctypeslib.as_array((ctypes.c_byte * size).from_address(pointer)).view(dtype).reshape(shape))
    if (value := _by_pointer.get(pointer)) is None:
        message = f"Tileweld can't reach {device_type} memory at {pointer:#x}. Bind a CPU array, or an OrtValue"
        raise error(InvalidArgument, message, RuntimeError)
    if (value.shape(), value._held().dtype) != (shape, dtype):
        raise error(InvalidArgument, f"The pointer is that of {value}, not {dtype} of shape {shape}", RuntimeError)
    return value
