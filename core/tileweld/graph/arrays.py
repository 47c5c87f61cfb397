"""Host values as arrays of a tensor's type."""

from typing import Any

import numpy as np

from tileweld.dtypes import DTYPES, FLOAT32, INT32, INT64, extremes, is_float
from tileweld.errors import GraphError
from tileweld.graph.tensor import Array


def numeric(value: Any, what: str) -> Array:
    """Reads an array, a nested list, a scalar or another library's CPU tensor."""
    try:
        foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        array = np.from_dlpack(value) if foreign else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise GraphError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind == "V" and array.dtype.names is None and np.can_cast(array.dtype, FLOAT32):
        return array.astype(FLOAT32)  # bfloat16 and its kin
    if array.dtype.kind not in "biuf":
        raise GraphError(f"{what} must hold real numbers of at most 64 bits, but holds {array.dtype.name}")
    return array


def natural_type(array: Array) -> np.dtype:
    """The array's own type, but float32 or int32 for a wider one, as NumPy gives Python's numbers."""
    dtype = np.dtype(array.dtype.name)
    return dtype if dtype in DTYPES and dtype != INT64 else FLOAT32 if is_float(dtype) else INT32


def convert(value: Any, dtype: np.dtype, what: str) -> Array:
    """Rounds to a float type, and refuses what an integer type can't hold exactly. The result may share memory."""
    array = value if isinstance(value, np.ndarray) and value.dtype == dtype else numeric(value, what)
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if not is_float(dtype) and (changed := (result != array) | ((result < 0) != (array < 0))).any():
            low, high = map(int, extremes(dtype))
            raise GraphError(
                f"{what} holds {array[changed].flat[0]}, but {dtype} holds only whole numbers from {low} to {high}"
            )
    return result
