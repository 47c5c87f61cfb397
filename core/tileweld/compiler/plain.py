"""Turns Tileweld's records into bytes and back. Unlike pickle, reading calls no function that the data names.

An object is a row of a table, so what several others hold is stored once. docs/cache-and-tuning.md gives the format.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib
import json
import struct
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from tileweld.dtypes import named
from tileweld.graph import sizes

_LENGTH = struct.Struct("<Q")
_ATOMS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (tuple, list, set, frozenset)}
#: A record is a dataclass or a NamedTuple that is defined in one of these, or else one of the classes below.
_PACKAGES = ("blueprint", "compiler.programs", "executable", "frontends", "fusion", "graph", "model", "ort", "schedule")
_CLASSES = ("tileweld.graph.measure:Measure",)


class NotPlain(ValueError):
    """A value can't be stored, or bytes aren't what `encode` gives."""


def _name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


@functools.cache
def _record(name: str) -> Any:
    module, _, title = name.partition(":")
    if not any(f"{module}.".startswith(f"tileweld.{package}.") for package in _PACKAGES):
        raise NotPlain(name)
    kind = getattr(importlib.import_module(module), title, None)
    if not isinstance(kind, type) or _name(kind) != name:
        raise NotPlain(name)
    if not (dataclasses.is_dataclass(kind) or issubclass(kind, tuple) or name in _CLASSES):
        raise NotPlain(name)
    return kind


@functools.cache
def _fields(kind: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def _dtype(name: str) -> np.dtype:
    dtype = np.dtype(object) if name == "object" else named(name)
    if dtype.name != name:
        raise NotPlain(name)
    return dtype


def _parts(value: Any) -> tuple[str, Any]:
    """Its kind, and the values that it is made of."""
    kind = type(value)
    if kind in _COLLECTIONS.values():
        return kind.__name__, value
    if isinstance(value, Mapping):
        return "dict", [each for pair in value.items() for each in pair]
    if isinstance(value, sizes.Size):
        return "size", [json.dumps(sizes.to_json(value), default=int)]
    if isinstance(value, Fraction):
        return "fraction", value.as_integer_ratio()
    if isinstance(value, np.dtype):
        return "dtype", [value.name]
    if isinstance(value, np.ndarray | np.generic):
        if not value.dtype.isnative:
            raise NotPlain(value.dtype.str)
        content = value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
        return "array" if isinstance(value, np.ndarray) else "scalar", [value.dtype, value.shape, content]
    record = _record(name := _name(kind))
    if isinstance(value, tuple):
        return name, value
    return name, [vars(value)] if name in _CLASSES else [getattr(value, field) for field in _fields(record)]


def _whole(kind: str, parts: list[Any]) -> Any:
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](parts)
    match kind, parts:
        case "dict", _:
            return dict(zip(parts[::2], parts[1::2], strict=True))
        case "size", [text]:
            return sizes.from_json(json.loads(text))
        case "fraction", [int(numerator), int(denominator)]:
            return Fraction(numerator, denominator)
        case "dtype", [name]:
            return _dtype(name)
        case "array" | "scalar", [np.dtype() as dtype, shape, content]:
            flat = np.fromiter(content, object) if dtype.hasobject else np.frombuffer(content, dtype)
            return flat.reshape(shape) if kind == "array" else flat[0]
    record = _record(kind)
    if issubclass(record, tuple):
        return tuple.__new__(record, parts)
    value = object.__new__(record)
    for field, part in parts[0].items() if kind in _CLASSES else zip(_fields(record), parts, strict=True):
        object.__setattr__(value, field, part)
    return value


def encode(value: Any) -> bytes:
    rows: list[list[Any]] = []
    data = bytearray()
    #: By an object's identity. Holding the object keeps that from being reused.
    seen: dict[int, tuple[Any, list[int]]] = {}

    def cell(value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) not in seen:
            if type(value) is bytes:
                rows.append(["bytes", len(data), len(value)])
                data.extend(value)
            else:
                kind, parts = _parts(value)
                rows.append([kind, *map(cell, parts)])
            seen[id(value)] = value, [len(rows) - 1]
        return seen[id(value)][1]

    try:
        cell([value])
    except RecursionError:
        raise NotPlain("it is nested too deeply") from None
    table = json.dumps(rows, separators=(",", ":")).encode()
    return b"".join([_LENGTH.pack(len(table)), table, data])


def decode(encoded: bytes) -> Any:
    values: list[Any] = []
    try:
        start = _LENGTH.size + _LENGTH.unpack_from(encoded)[0]
        for kind, *cells in json.loads(encoded[_LENGTH.size : start]):
            if kind == "bytes":
                values.append(encoded[start + cells[0] : start + cells[0] + cells[1]])
            else:
                values.append(_whole(kind, [values[cell[0]] if type(cell) is list else cell for cell in cells]))
        return values[-1][0]
    except Exception as error:  # Each kind of row has its own ways to be wrong.
        raise NotPlain(str(error)) from error


def fingerprint(value: Any) -> str:
    """The same for equal values in any process. What has a `lasting` attribute is known by that."""

    def described(value: Any) -> Any:
        if type(value) in _ATOMS:
            return value
        if type(value) is bytes:
            return ["bytes", hashlib.sha256(value).hexdigest()]
        kind, parts = _parts(getattr(value, "lasting", value))
        cells = [*map(described, parts)]
        if kind == "dict":
            cells = [*zip(cells[::2], cells[1::2], strict=True)]
        return [kind, sorted(cells, key=repr) if kind in ("dict", "set", "frozenset") else cells]

    return hashlib.sha256(json.dumps(described(value)).encode()).hexdigest()
