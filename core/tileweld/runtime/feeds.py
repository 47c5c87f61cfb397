"""Turns input as people have it into dense arrays, and refuses any conversion that would change its meaning."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tileweld.dtypes import FLOAT64, INT32, INT64, UINT64, extremes, is_float
from tileweld.errors import InputError
from tileweld.graph.tensor import Array, Shape

_DLPACK_HOST = (1, 3, 11)  # kDLCPU, and the pinned host memory of CUDA and ROCm


def as_array(value: Any, what: str) -> Array:
    """Gives an array of real numbers in whatever type and order they came. `what` names it in errors."""
    if type(value) is not np.ndarray:
        given, value = value, _foreign(value, what)
        if isinstance(given, list | tuple) and value.dtype == np.float64 and (abs(value) >= 2**53).any():
            value = np.array(given, object)  # NumPy may have rounded an integer.
    if value.dtype == object and value.size:
        items = value.ravel().tolist()
        if all(isinstance(item, int | float | np.integer | np.floating | np.bool_) for item in items):
            try:
                value = np.array(items, _type_for(items)).reshape(value.shape)
            except OverflowError:
                raise InputError(f"{what} holds an integer too large for any type. Rescale it") from None
    if value.dtype.kind in "biuf":
        return value
    if value.dtype.kind == "V" and value.dtype.names is None and np.can_cast(value.dtype, np.float32):
        return value.astype(np.float32)  # bfloat16 and its kin
    held = {"c": "complex numbers", "U": "text", "S": "text", "T": "text", "O": "Python objects"}
    kind = held.get(value.dtype.kind, f"values of type {value.dtype}")
    raise InputError(f"{what} holds {kind}. Pass an array of real numbers")


def _type_for(items: list[Any]) -> np.dtype:
    """A 64-bit integer type, if there are integers among the numbers, and it holds them all."""
    if any(isinstance(item, int | np.integer) for item in items) and all(float(item).is_integer() for item in items):
        for dtype in (INT64, UINT64):
            if extremes(dtype)[0] <= min(map(int, items)) and max(map(int, items)) <= extremes(dtype)[1]:
                return dtype
    return FLOAT64


def _foreign(value: Any, what: str) -> Array:
    if isinstance(value, np.ndarray):
        if type(value).__module__.startswith("numpy.ma") and np.ma.is_masked(value):
            raise InputError(f"{what} has masked elements, which hold no value. Pass its .filled(...)")
        return np.asarray(value)
    try:
        if hasattr(value, "__dlpack__"):
            if hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] not in _DLPACK_HOST:
                raise InputError(f"{what} lies on another library's device. Copy it to the CPU first")
            try:
                return np.from_dlpack(value)
            except (BufferError, RuntimeError, TypeError):
                if not hasattr(value, "__array__"):
                    raise
        return np.asarray(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"{what} can't be read as an array ({reason}). Pass a rectangular array of numbers") from error


def cast(array: Array, dtype: np.dtype, what: str) -> Array:
    """Gives `array` as dense, row-major `dtype`. Floats may round; nothing else may change."""
    if array.dtype == dtype or not array.size or np.can_cast(array.dtype, dtype):
        return np.asarray(array, dtype, order="C")
    if is_float(dtype):
        with np.errstate(all="ignore"):
            result = np.asarray(array, dtype, order="C")
        if np.isinf(result).any() and (lost := np.isinf(result) & np.isfinite(array)).any():
            raise InputError(f"{what} holds {_first(array, lost)}, which overflows {dtype}. Rescale or clip it")
        return result
    if is_float(array.dtype) and (broken := ~np.isfinite(array) | (array != np.floor(array))).any():
        raise InputError(f"{what} is {dtype}, but holds {_first(array, broken)}. Pass whole numbers")
    low, high = map(int, extremes(dtype))
    if int(array.min()) < low or int(array.max()) > high:
        wide = array.astype(np.float64)
        raise InputError(
            f"{what} holds {_first(array, (wide < low) | (wide >= high + 1))}, which doesn't fit {dtype}. "
            f"Pass values from {low} to {high}"
        )
    return np.asarray(array, dtype, order="C")


def fits_one_word(array: Array) -> bool:
    least, greatest = extremes(INT32)
    return not array.size or (least <= array.min().item() and array.max().item() <= greatest)


def _first(array: Array, where: Array) -> str:
    index = tuple(int(i) for i in np.unravel_index(np.argmax(where), array.shape))
    return f"{array[index]} at {list(index)}" if index else str(array[index])


def check_shape(got: Shape, want: Shape, what: str) -> None:
    if got != want:
        raise InputError(f"{what} has shape {got}, but must have {want}. {shape_hint(got, want)}")


def shape_hint(got: Shape, want: Shape) -> str:
    """Guesses how an array of shape `got` was meant."""
    if len(want) == 4 and len(got) in (3, 4):
        n, a, b, c = got if len(got) == 4 else (1, *got)
        batch = "" if len(got) == 4 else "[None]"
        if (n, a, b, c) != want and (n, b, c, a) == want:
            return f"It looks like NCHW where NHWC is wanted: pass array{batch}.transpose(0, 2, 3, 1)"
        if (n, a, b, c) != want and (n, c, a, b) == want:
            return f"It looks like NHWC where NCHW is wanted: pass array{batch}.transpose(0, 3, 1, 2)"
    if (1, *got) == want:
        return "It lacks the batch axis: pass array[None]"
    return "Pass that shape, or compile for this one"


def convert(value: Any, shape: Shape, dtype: np.dtype, name: str) -> Array:
    what = f"Input {name!r}"
    array = value if type(value) is np.ndarray and value.dtype == dtype else as_array(value, what)
    check_shape(array.shape, shape, what)
    return cast(array, dtype, what)


def check_names(feeds: Any, names: Collection[str]) -> None:
    wanted = ", ".join(map(repr, names)) or "none"
    if not isinstance(feeds, Mapping):
        raise InputError(f"Feeds must be a dict of arrays by input name ({wanted}), not {type(feeds).__name__}")
    faults = []
    if missing := [name for name in names if name not in feeds]:
        faults.append(f"No value was given for {', '.join(map(repr, missing))}")
    if unknown := [name for name in feeds if name not in names]:
        faults.append(f"There is no input {', '.join(map(repr, unknown))}")
    if faults:
        raise InputError(f"{'. '.join(faults)}. The inputs are: {wanted}")


def as_bytes(array: Array) -> Array:
    """Views a dense array as a runtime takes it."""
    return array.reshape(-1).view(np.uint8)


def live_part(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else array[tuple(map(slice, shape))].copy()


def with_capacity(array: Array, capacity: Shape) -> Array:
    if array.shape == capacity:
        return array
    result = np.zeros(capacity, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result
