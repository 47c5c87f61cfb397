"""Takes the weights out of a serialized model before protobuf sees it, which would copy each of them twice more."""

import io
from typing import BinaryIO

import numpy as np

from tileweld.graph.tensor import Array

#: The numbers of the fields ModelProto.graph, GraphProto.initializer and TensorProto.raw_data.
_WEIGHTS = (7, 5, 9)
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_ALIGNMENT = 64


def split_weights(file: BinaryIO) -> tuple[bytes, list[Array | None]]:
    """The model without its initializers' raw data, and for each initializer those bytes, if it has any.

    Raises ValueError if the file is not in protobuf's wire format.
    """
    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    spans: list[tuple[int, int] | None] = []
    rest = _without(file, end, _WEIGHTS, spans)
    # One allocation, since NumPy asks for huge pages only for large ones.
    memory = np.empty(sum(span[1] + _ALIGNMENT for span in spans if span), np.uint8)
    weights: list[Array | None] = []
    used = 0
    for span in spans:
        weights.append(None)
        if span:
            start, size = span
            weights[-1] = part = memory[used : used + size]
            file.seek(start)
            if file.readinto(part) != size:  # type: ignore[attr-defined]
                raise ValueError
            used += -(-size // _ALIGNMENT) * _ALIGNMENT
    return rest, weights


def _without(file: BinaryIO, end: int, path: tuple[int, ...], spans: list[tuple[int, int] | None]) -> bytes:
    """Copies the message that ends at `end`, less the field that `path` leads to."""
    kept = []
    while file.tell() < end:
        tag = _read_varint(file)
        field, kind = divmod(tag, 8)
        if kind == _VARINT:
            kept += [_varint(tag), _varint(_read_varint(file))]
        elif kind in (_FIXED32, _FIXED64):
            kept += [_varint(tag), file.read(4 if kind == _FIXED32 else 8)]
        elif kind != _SIZED or (size := _read_varint(file)) > end - file.tell():
            raise ValueError
        elif path == (field,):
            spans[-1] = file.tell(), size
            file.seek(size, io.SEEK_CUR)
        else:
            if field == path[0] and len(path) == 2:
                spans.append(None)
            body = _without(file, file.tell() + size, path[1:], spans) if field == path[0] else file.read(size)
            kept += [_varint(tag), _varint(len(body)), body]
    if file.tell() != end:
        raise ValueError
    return b"".join(kept)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
