"""Appends instructions to blocks, sharing equal values and folding what is plain at compile time."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from tileweld.blueprint.ir import I32, Buffer, Const, Fragment, Let, Load, Memory, Operand, Statement, Type, Value


def constant(value: float, type_: Type) -> Const:
    if type_.scalar != "f32":
        return Const(type_, int(bool(value)) if type_.scalar == "bool" else int(value) & 0xFFFFFFFF)
    try:
        packed = struct.pack("<f", value)
    except OverflowError:
        packed = struct.pack("<f", math.copysign(math.inf, value))
    return Const(type_, int.from_bytes(packed, "little"))


def plain(type_: Type | Fragment) -> Type:
    assert isinstance(type_, Type), f"{type_} is opaque"
    return type_


class Builder:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        #: What has been computed and is still in scope. Anything may keep results here, under keys of its own.
        self.known: dict[Hashable, Any] = {}
        self._definitions: dict[Operand, Let] = {}
        self._next_id = 0

    def new_id(self) -> int:
        self._next_id += 1
        return self._next_id

    def new_value(self, type_: Type | Fragment) -> Value:
        return Value(self.new_id(), type_)

    def emit(self, statement: Statement) -> None:
        self.statements.append(statement)

    @contextmanager
    def block(self) -> Iterator[list[Statement]]:
        """Collects the statements written inside it."""
        outer, known = self.statements, len(self.known)
        self.statements = []
        yield self.statements
        self.statements = outer
        while len(self.known) > known:
            self.known.popitem()

    def let(self, op: str, type_: Type | Fragment, *args: Operand) -> Operand:
        key = (op, type_, args)
        result = self.known.get(key)
        if result is None:
            result = self._fold(op, type_, args) if isinstance(type_, Type) else None
            if result is None:
                result = self.new_value(type_)
                self._definitions[result] = statement = Let(result, op, args)
                self.statements.append(statement)
            self.known[key] = result
        return result

    def load(self, memory: Memory, type_: Type, index: Operand, bits: int = 32) -> Operand:
        constant_memory = isinstance(memory, Buffer) and memory.access == "read"
        key = (memory.slot, type_, index, bits)
        if constant_memory and key in self.known:
            return self.known[key]
        result = self.new_value(type_)
        self.statements.append(Load(result, memory, index, bits))
        if constant_memory:
            self.known[key] = result
        return result

    def extract(self, vector: Operand, lane: int) -> Operand:
        type_ = plain(vector.type)
        return vector if type_.lanes == 1 else self.let("extract", Type(type_.scalar), vector, Const(I32, lane))

    def _source(self, operand: Operand, op: str) -> tuple[Operand, ...]:
        definition = self._definitions.get(operand)
        return definition.args if definition and definition.op == op else ()

    def _fold(self, op: str, type_: Type, args: tuple[Operand, ...]) -> Operand | None:
        match op, args:
            case "extract" | "bitcast", (Const(_, bits), *_):
                return Const(type_, bits)
            case "extract", (vector, Const(_, lane)) if lanes := self._source(vector, "vector"):
                return lanes[lane]
            case "vector", (Const(_, bits) as first, *others) if all(other == first for other in others):
                return Const(type_, bits)
            case "vector", (first, *_) if (source := self._source(first, "extract")) and source[0].type == type_:
                if all(self._source(arg, "extract") == (source[0], (I32, lane)) for lane, arg in enumerate(args)):
                    return source[0]
            case "bitcast", (value,) if (source := self._source(value, "bitcast")) and source[0].type == type_:
                return source[0]
            case "select", (Const(_, bits), chosen, other):
                return chosen if bits else other
            case "not", (Const(Type("bool"), bits),):
                return Const(type_, 1 - bits)
            case "and" | "or", (Const(Type("bool"), bits), other) | (other, Const(Type("bool"), bits)):
                return other if bool(bits) == (op == "and") else Const(type_, bits)
            case "and" | "or", (first, second) if first == second:  # Intel's OpenCL compiler has crashed on `x | x`.
                return first
            case "add" | "or" | "shl" | "shr", (other, Const(_, 0)) if type_.scalar != "f32":
                return other
            case "pack_half", (low, high) if word := self._source(low, "unpack_half_low"):
                return word[0] if word == self._source(high, "unpack_half_high") else None
        return None
