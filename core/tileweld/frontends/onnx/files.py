"""Reads ONNX's files: models, tensors, and the external data that they point to."""

import io
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto

from tileweld.errors import ModelError
from tileweld.frontends.common.contents import LFS_POINTER, Contents, Piece, read_piece
from tileweld.frontends.common.types import bits_of
from tileweld.frontends.onnx.types import NAMES, numpy_type, type_name
from tileweld.graph.tensor import Array

#: How other files begin. The first three begin with a length, which may look like any of the rest.
_OTHER_FORMATS = {
    rb'.{4}\0{4}\{\s*"': "a safetensors file, which holds only weights",
    rb".{4}TFL3": "a TensorFlow Lite model",
    rb".{4}ORTM": "a model in ONNX Runtime's own format",
    rb"PK\x03\x04": "a ZIP archive, such as a PyTorch checkpoint",
    rb"\x80[\x02-\x05]": "a pickle, such as an old PyTorch checkpoint",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"\x1f\x8b": "a gzip archive",
    rb"GGUF": "a GGUF file",
    rb"\s*<": "a web page",
    rb'\s*\{\s*"': "a JSON file",
}


@contextmanager
def _opened(source: Path | bytes | Contents, what: str) -> Iterator[BinaryIO]:
    """Explains what is wrong with the file or its content, also if decoding it fails."""
    path = source.path if isinstance(source, Contents) else source
    name = repr(str(path)) if isinstance(path, Path) else "The data"
    source = source.data if isinstance(source, Contents) else source
    if isinstance(source, Path) and "\0" in str(source):
        raise ModelError(f"{name} is not a path")
    start = b""

    def refusal(problem: str) -> ModelError:
        # Protobuf has no signature, and a sound file may begin like another format. So only a failure asks.
        for signature, kind in _OTHER_FORMATS.items():
            if re.match(signature, start, re.DOTALL):
                return ModelError(f"{name} is not an {what}: it looks like {kind}. Export or download it as ONNX")
        return ModelError(f"{name} {problem}")

    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read())
            if not (start := file.read(len(LFS_POINTER))):
                raise ModelError(f"{name} is empty. Download or export it again")
            if start == LFS_POINTER:
                raise ModelError(f"{name} is a Git LFS pointer, not the {what} itself. Fetch that with `git lfs pull`")
            if file.seek(0, io.SEEK_END) >= 2**31:
                raise refusal(f"is over 2 GiB, which no {what} can be. Export it with external data")
            file.seek(0)
            yield file
    except OSError as error:
        raise ModelError(f"Can't read {name}: {error.strerror}. Check the path") from None
    except (DecodeError, ValueError):
        raise refusal(f"is truncated, or is not an {what}. Download or export it again") from None


def read_model(source: Path | bytes | Contents) -> ModelProto:
    """External data stays in its files, until `to_array` reads it."""
    with _opened(source, "ONNX model") as file:
        # Protobuf copies what it parses. Mapping the file saves one more copy of the weights in it.
        content = file.getvalue() if isinstance(file, io.BytesIO) else np.memmap(file, mode="r").data
        model = ModelProto.FromString(content)
        if not model.HasField("graph"):
            raise ValueError
        return model


def read_tensor(path: str | os.PathLike[str]) -> Array:
    """Reads a .pb file that holds one tensor."""
    with _opened(Path(path), "ONNX tensor") as file:
        tensor = TensorProto.FromString(file.read())
        if not tensor.HasField("data_type"):
            raise ValueError
    if tensor.data_type not in NAMES:
        raise ModelError(f"{str(path)!r} holds {type_name(tensor.data_type)}. Save a tensor of a plain number type")
    return to_array(tensor, Path(path))


def to_array(tensor: TensorProto, source: Path | Contents | None) -> Array:
    """Decodes a tensor of a number type, from the file at `source`."""
    data: Any
    dtype, shape = numpy_type(tensor.data_type), tuple(tensor.dims)
    try:
        if min(shape, default=0) < 0 or tensor.HasField("segment"):
            raise ValueError
        if tensor.data_location == TensorProto.EXTERNAL:
            data = _external_data(tensor, source, -(-math.prod(shape) * bits_of(dtype) // 8))
        elif tensor.HasField("raw_data"):
            data = tensor.raw_data
        elif tensor.data_type < 16:
            return _from_fields(tensor, dtype).reshape(shape)
        else:
            data = np.array(tensor.int32_data, np.int32).astype(f"<u{dtype.itemsize}").tobytes()
        if (bits := bits_of(dtype)) < 8:
            codes = np.frombuffer(data, np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
            return codes.ravel()[: math.prod(shape)].view(dtype).reshape(shape)
        if dtype.kind == "b":
            return np.frombuffer(data, np.uint8).reshape(shape).astype(bool)
        return np.frombuffer(data, dtype).reshape(shape)
    except (ValueError, TypeError, OverflowError):
        raise ModelError(
            f"The data of tensor {tensor.name!r} is damaged: it is not {dtype} of shape {shape}. Export the model again"
        ) from None


def _from_fields(tensor: TensorProto, dtype: np.dtype) -> Array:
    match dtype.name:
        case "float32" | "float64":
            return np.array(tensor.float_data if dtype.itemsize == 4 else tensor.double_data, dtype)
        case "int64":
            return np.array(tensor.int64_data, dtype)
        case "uint32" | "uint64":
            return np.array(tensor.uint64_data, np.uint64).astype(dtype)
        case "float16":
            return np.array(tensor.int32_data, np.int32).astype(np.uint16).view(dtype)
    return np.array(tensor.int32_data, np.int32).astype(dtype)


def _external_data(tensor: TensorProto, source: Path | Contents | None, size: int) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    piece = Piece(entries.get("location", ""), int(entries.get("offset", 0)), size)
    if piece.offset < 0 or int(entries.get("length", size)) != size:
        raise ValueError
    return source.piece(piece, tensor.name) if isinstance(source, Contents) else read_piece(source, piece, tensor.name)
