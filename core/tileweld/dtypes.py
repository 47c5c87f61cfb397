"""The table of element types. A model may have any of them. A tensor may have those that carry themselves."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tileweld.errors import GraphError

#: What matrix units multiply. The first two add up in f32, and the others in i32.
MatrixElement = Literal["f16", "bf16", "i8", "u8"]
MATRIX_FLOATS = ("f16", "bf16")


@dataclass(frozen=True)
class ElementType:
    #: NumPy's name for it, or ml_dtypes'.
    name: str
    bits: int
    kind: Literal["float", "int", "uint", "bool"]
    #: How kernels decode and encode it: a key of `blueprint.sampler.ENCODINGS`. Legalizing makes a "pair" two int32s.
    encoding: str = ""
    #: What matrix units call it, if any take it.
    matrix: MatrixElement | None = None
    #: For a type that tensors lack, the one that holds its values. For an unsigned one of that width, its bits.
    carrier: str = ""


TABLE = {
    row.name: row
    for row in (
        ElementType("float32", 32, "float", "word"),
        ElementType("float16", 16, "float", "half", matrix="f16"),
        ElementType("bfloat16", 16, "float", "upper half", matrix="bf16"),
        ElementType("int64", 64, "int", "pair"),
        ElementType("int32", 32, "int", "word"),
        ElementType("int8", 8, "int", "signed byte", matrix="i8"),
        ElementType("uint8", 8, "uint", "byte", matrix="u8"),
        ElementType("bool", 8, "bool", "byte"),
        ElementType("float64", 64, "float", carrier="float32"),
        ElementType("float8_e4m3fn", 8, "float", carrier="float32"),
        ElementType("float8_e4m3fnuz", 8, "float", carrier="float32"),
        ElementType("float8_e5m2", 8, "float", carrier="float32"),
        ElementType("float8_e5m2fnuz", 8, "float", carrier="float32"),
        ElementType("float8_e8m0fnu", 8, "float", carrier="float32"),
        ElementType("float4_e2m1fn", 4, "float", carrier="float32"),
        ElementType("uint64", 64, "uint", carrier="int64"),
        ElementType("uint32", 32, "uint", carrier="int32"),
        ElementType("int16", 16, "int", carrier="int32"),
        ElementType("uint16", 16, "uint", carrier="int32"),
        ElementType("int4", 4, "int", carrier="int8"),
        ElementType("uint4", 4, "uint", carrier="uint8"),
        ElementType("int2", 2, "int", carrier="int8"),
        ElementType("uint2", 2, "uint", carrier="uint8"),
    )
}


def _library(name: str) -> Any:
    """Importing ml_dtypes can take longer than a warm start, and few models need it."""
    return np if hasattr(np, name) else importlib.import_module("ml_dtypes")


def named(name: str) -> np.dtype:
    return np.dtype(getattr(_library(name), name))


@functools.cache
def _name(dtype: np.dtype) -> str:
    """NumPy works a name out anew each time."""
    return dtype.name


def element_type(dtype: np.dtype) -> ElementType:
    return TABLE[_name(dtype)]


def multiplied_as(element: MatrixElement) -> np.dtype:
    return named(next(row.name for row in TABLE.values() if row.matrix == element))


class Types:
    """A set of tensor types. It goes by their names, so asking imports nothing."""

    def __init__(self, *names: str) -> None:
        self.names = names

    def __contains__(self, dtype: np.dtype) -> bool:
        return _name(dtype) in self.names

    def __iter__(self) -> Iterator[np.dtype]:
        return map(named, self.names)

    def __or__(self, other: Types) -> Types:
        return Types(*self.names, *other.names)


def _tensor_types(*kinds: str, bits: int | None = None) -> Types:
    rows = (row for row in TABLE.values() if not row.carrier and row.kind in kinds and bits in (None, row.bits))
    return Types(*(row.name for row in rows))


FLOAT64, FLOAT32, FLOAT16 = map(np.dtype, ("float64", "float32", "float16"))
INT64, INT32, INT8 = map(np.dtype, ("int64", "int32", "int8"))
UINT64, UINT32, UINT8 = map(np.dtype, ("uint64", "uint32", "uint8"))
BOOL = np.dtype("bool")

FLOATS, HALVES = _tensor_types("float"), _tensor_types("float", bits=16)
INTEGERS, BYTES = _tensor_types("int", "uint"), _tensor_types("int", "uint", bits=8)
TRUTH = _tensor_types("bool")
NUMBERS = FLOATS | INTEGERS
DTYPES = NUMBERS | TRUTH
#: The types of indices.
INDICES = Types("int32", "int64")


def is_float(dtype: np.dtype) -> bool:
    """NumPy's own `kind` doesn't say so of bfloat16."""
    return (row := TABLE.get(_name(dtype))) is not None and row.kind == "float"


def carrier(dtype: np.dtype) -> np.dtype:
    """The type of the tensor that holds it."""
    return named(held) if (held := element_type(dtype).carrier) else dtype


def limits(dtype: np.dtype) -> Any:
    """Its `finfo` or `iinfo`."""
    library = _library(_name(dtype))
    return library.finfo(dtype) if is_float(dtype) else library.iinfo(dtype)


@functools.cache
def extremes(dtype: np.dtype) -> tuple[Any, Any]:
    """The least and the greatest value of a type: the identities of max and min."""
    if is_float(dtype):
        return -np.inf, np.inf
    return (False, True) if dtype == BOOL else (int(limits(dtype).min), int(limits(dtype).max))


def spell(dtypes: Types | tuple[np.dtype, ...]) -> str:
    *most, last = dtypes.names if isinstance(dtypes, Types) else map(_name, dtypes)
    return f"{', '.join(most)} or {last}" if most else last


def as_dtype(dtype: Any) -> np.dtype:
    """Takes a type's name, or anything else that NumPy reads as a type that tensors may have."""
    try:
        found = named(dtype) if isinstance(dtype, str) and dtype in TABLE else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise GraphError(f"{dtype!r} is not a type. Use {spell(DTYPES)}") from None
    if found not in DTYPES:
        raise GraphError(f"tensors can't have type {found}. Use {spell(DTYPES)}")
    return named(found.name)
