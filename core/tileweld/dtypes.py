"""The element types that a tensor may have."""

from typing import Any

import numpy as np

from tileweld.errors import GraphError

FLOAT32, FLOAT16 = np.dtype("float32"), np.dtype("float16")
INT32, INT8, UINT8 = np.dtype("int32"), np.dtype("int8"), np.dtype("uint8")
BOOL = np.dtype("bool")

FLOATS: tuple[np.dtype, ...] = (FLOAT32, FLOAT16)
BYTES: tuple[np.dtype, ...] = (INT8, UINT8)
INTEGERS: tuple[np.dtype, ...] = (INT32, *BYTES)
NUMBERS: tuple[np.dtype, ...] = (*FLOATS, *INTEGERS)
DTYPES: tuple[np.dtype, ...] = (*NUMBERS, BOOL)


def named(name: str) -> np.dtype:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def spell(dtypes: tuple[np.dtype, ...]) -> str:
    *most, last = (dtype.name for dtype in dtypes)
    return f"{', '.join(most)} or {last}" if most else last


def as_dtype(dtype: Any) -> np.dtype:
    """Takes a type's name, or anything else that NumPy reads as one of the supported types."""
    try:
        found = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):
        raise GraphError(f"{dtype!r} is not a type. Use {spell(DTYPES)}") from None
    if found not in DTYPES:
        raise GraphError(f"tensors can't have type {found}. Use {spell(DTYPES)}")
    return np.dtype(found.name)


def extremes(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest value of a type: the identities of max and min."""
    if dtype.kind == "f":
        return -np.inf, np.inf
    if dtype.kind == "b":
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
