"""ONNX's numbers for element types."""

import numpy as np

from tileweld.dtypes import named
from tileweld.errors import GraphError

#: NumPy's or ml_dtypes' name for each of ONNX's numbers.
NAMES = {
    **{1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool", 10: "float16"},
    **{11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz"},
    **{19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4", 23: "float4_e2m1fn", 24: "float8_e8m0fnu"},
    **{25: "uint2", 26: "int2"},
}
CODES = {name: code for code, name in NAMES.items()}
#: Attributes that hold the number of a result's type.
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def numpy_type(code: int) -> np.dtype:
    if code not in NAMES:
        raise GraphError(f"Tileweld lacks the type {type_name(code)}")
    return named(NAMES[code])


def type_name(code: int) -> str:
    if code in NAMES:
        return NAMES[code]
    from onnx import TensorProto

    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"
