"""The blueprint: a small, typed, structured description of one kernel.

Every invocation of every workgroup runs `Blueprint.body`. A `Value` is assigned once and is visible in the rest of its
block, nested blocks included. Only a `Variable` carries data out of a block or round a loop.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tileweld.blueprint.capabilities import FragmentShape
from tileweld.dtypes import MATRIX_FLOATS, MatrixElement

Scalar = Literal["f32", "i32", "u32", "bool"]
Combination = Literal["add", "min", "max"]


class Type(NamedTuple):
    """A scalar, or a vector of 2, 4, 8 or 16 lanes. Bools are never in memory."""

    scalar: Scalar
    lanes: int = 1

    def __str__(self) -> str:
        return self.scalar if self.lanes == 1 else f"{self.scalar}x{self.lanes}"


F32, I32, U32, BOOL = Type("f32"), Type("i32"), Type("u32"), Type("bool")


class Fragment(NamedTuple):
    """A matrix that a whole subgroup holds, in a layout that only the backend knows."""

    shape: FragmentShape
    role: Literal["lhs", "rhs", "accumulator"]

    @property
    def element(self) -> str:
        if self.role != "accumulator":
            return self.shape.element
        return "f32" if self.shape.element in MATRIX_FLOATS else "i32"

    def __str__(self) -> str:
        return f"{self.role}<{self.shape.element} {self.shape.m}x{self.shape.n}x{self.shape.k}>"


class Value(NamedTuple):
    id: int
    type: Type | Fragment


class Const(NamedTuple):
    """The same 32 bits in every lane, so that -0.0 and NaN compare as themselves. A fragment constant is all zeros."""

    type: Type | Fragment
    bits: int

    @property
    def value(self) -> float | int | bool:
        match self.type:
            case Type("f32"):
                return struct.unpack("<f", struct.pack("<I", self.bits))[0]
            case Type("i32"):
                return self.bits - (self.bits >> 31 << 32)
            case Type("bool"):
                return bool(self.bits)
        return self.bits


Operand = Value | Const


@dataclass(frozen=True, slots=True)
class Variable:
    """Private to an invocation. Ids are unique among a blueprint's values and variables together."""

    id: int
    type: Type | Fragment
    name: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Buffer:
    """Untyped device memory, bound at `slot`. Two slots of a launch share a buffer only if both are only read.

    Its start is aligned for the widest vector and its size is a multiple of 16 bytes. `name` is a C identifier that
    is unique in the blueprint and is no keyword.
    """

    slot: int
    access: Literal["read", "write", "update"]
    name: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Shared:
    """Workgroup memory: `length` elements of `type`, at first undefined. An access takes one element or one lane."""

    slot: int
    type: Type
    length: int
    name: str = field(default="", compare=False)


Memory = Buffer | Shared


@dataclass(frozen=True, slots=True)
class Let:
    """`result = op(*args)`, with no side effect. `tileweld.blueprint.operations` defines each op."""

    result: Value
    op: str
    args: tuple[Operand, ...]


@dataclass(frozen=True, slots=True)
class Load:
    """Reads element `index` (an i32) of `memory`, seen as an array of the result's type.

    With `bits` of 8 or 16 (capability `narrow_storage`), a buffer is seen as an array of unsigned integers of that
    width instead, and the result is one u32.
    """

    result: Value
    memory: Memory
    index: Operand
    bits: int = 32


@dataclass(frozen=True, slots=True)
class Store:
    """The inverse of `Load`. A narrow store takes a u32's low bits; other invocations may own the rest of its word."""

    memory: Memory
    index: Operand
    value: Operand
    bits: int = 32


@dataclass(frozen=True, slots=True)
class Atomic:
    """Combines a u32 into word `index` of a buffer, atomically across the device, with relaxed ordering."""

    op: Literal["and", "or"]
    memory: Buffer
    index: Operand
    value: Operand


@dataclass(frozen=True, slots=True)
class Declare:
    """Brings a variable into scope for the rest of the block, and sets it each time that it is reached."""

    variable: Variable
    value: Operand


@dataclass(frozen=True, slots=True)
class Read:
    result: Value
    variable: Variable


@dataclass(frozen=True, slots=True)
class Assign:
    variable: Variable
    value: Operand


@dataclass(frozen=True, slots=True)
class For:
    """Runs `body` with the i32 `index` from 0 to `count` - 1. `unroll` is a hint to unroll it completely.

    With capability `live_sizes`, the loop should end once `index` reaches the i32 `stop`. From there on the body does
    nothing, but `count` may be huge.
    """

    index: Value
    count: int
    body: Block
    unroll: bool = False
    stop: Operand | None = None
    #: For the core: the value of `stop`, in terms of a run's lengths.
    length: Any = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class If:
    condition: Operand
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True, slots=True)
class Barrier:
    """Waits for the whole workgroup, and orders its accesses to workgroup memory. All invocations reach it or none."""


@dataclass(frozen=True, slots=True)
class FragmentLoad:
    """The subgroup reads a fragment from workgroup memory, whose type is u32x4.

    The matrix lies in lines, the first at element `index` and each `stride` elements after the last. A line runs along
    k: it is a row of the lhs or a column of the rhs. With `transposed` (a 16-bit rhs only) it runs along n.
    An f32 accumulator lies as `FragmentStore` writes it.
    """

    result: Value
    memory: Shared
    index: Operand
    stride: int
    transposed: bool = False


@dataclass(frozen=True, slots=True)
class FragmentStore:
    """The subgroup writes an accumulator's bits to u32x4 workgroup memory, row r at element `index + r * stride`."""

    memory: Shared
    index: Operand
    stride: int
    value: Operand


@dataclass(frozen=True, slots=True)
class Copy:
    """Starts copying a u32x4 from a buffer to workgroup memory, or zeros unless `valid`. Both indices are in range."""

    target: Shared
    target_index: Operand
    source: Buffer
    source_index: Operand
    valid: Operand
    #: A hint that this compute unit won't read it again.
    once: bool = False


@dataclass(frozen=True, slots=True)
class CopyCommit:
    """Closes this invocation's batch of copies, which may be empty."""


@dataclass(frozen=True, slots=True)
class CopyWait:
    """Waits until at most the latest `pending` of this invocation's batches are unfinished."""

    pending: int


@dataclass(frozen=True, slots=True)
class SquadProduct:
    """A warpgroup (128 invocations in a row) starts to add a (64 × depth) by (depth × n) product to its `totals`.

    Each invocation has n / 2 of them. `tileweld.blueprint.warpgroups` says which, and how operands lie in `memory`. The
    whole workgroup takes part. Until a `SquadWait` ends it, its operands stay as they are, and only other products
    touch its totals.
    """

    totals: tuple[Variable, ...]
    element: MatrixElement
    memory: Shared
    #: The index of a panel. Or a 16-bit matrix, as the u32 pairs that its totals would be.
    lhs: tuple[Operand, ...]
    #: The index of a panel.
    rhs: Operand
    #: In 32 bytes, and at most 4 unless the lhs is in pairs and the rhs is transposed.
    depth: int
    #: If not 0, the lines of the 16-bit rhs run along n, and each further 64 columns lie so many elements on.
    transposed: int = 0
    #: Otherwise it replaces the totals.
    adds: bool = True


@dataclass(frozen=True, slots=True)
class SquadWait:
    """Waits until at most the latest `pending` of the warpgroup's products are unfinished. `totals` are then ready."""

    pending: int
    totals: tuple[Variable, ...] = ()


@dataclass(frozen=True, slots=True)
class AllReduce:
    """Combines `values` across teams of `width` invocations, `stride` apart, and gives each member the results.

    Both are powers of two. The core always rewrites it, so no backend meets it.
    """

    results: tuple[Value, ...]
    op: Combination
    values: tuple[Operand, ...]
    width: int
    stride: int = 1


Statement = (
    Let
    | Load
    | Store
    | Atomic
    | Declare
    | Read
    | Assign
    | For
    | If
    | Barrier
    | FragmentLoad
    | FragmentStore
    | Copy
    | CopyCommit
    | CopyWait
    | SquadProduct
    | SquadWait
    | AllReduce
)
Block = tuple[Statement, ...]


@dataclass(frozen=True, slots=True)
class Signature:
    """All that a runtime needs to know of a kernel, beside its code."""

    #: How many buffers it binds, at slots 0, 1, and so on.
    buffers: int
    #: Invocations in its one-dimensional workgroup.
    workgroup: int
    #: Workgroups along x and y. With capability `live_sizes`, a launch may have fewer rows than the kernel was built
    #: with, or else one shorter row.
    grid: tuple[int, int]
    #: Not 0 if the kernel needs subgroups of this size. It then divides `workgroup`, and subgroup s is the invocations
    #: whose `local_id` lies in [s * size, (s + 1) * size).
    subgroup_size: int = 0
    #: The slots that it writes or updates. It only reads the others.
    written: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Blueprint:
    """One kernel. Names are only for reading, so blueprints that differ in nothing else are equal."""

    name: str = field(compare=False)
    buffers: tuple[Buffer, ...]
    shared: tuple[Shared, ...]
    workgroup: int
    grid: tuple[int, int]
    body: Block
    subgroup_size: int = 0
    #: For the core: how many workgroups have work, if that depends on a run's lengths. Any others end at once.
    live_groups: Any = None

    @property
    def signature(self) -> Signature:
        written = tuple(buffer.slot for buffer in self.buffers if buffer.access != "read")
        return Signature(len(self.buffers), self.workgroup, self.grid, self.subgroup_size, written)

    @property
    def shared_bytes(self) -> int:
        return sum(4 * memory.type.lanes * memory.length for memory in self.shared)


def walk(block: Block) -> Iterator[Statement]:
    """Yields every statement of a block in order, nested ones included."""
    for statement in block:
        yield statement
        if isinstance(statement, For):
            yield from walk(statement.body)
        elif isinstance(statement, If):
            yield from walk(statement.then)
            yield from walk(statement.otherwise)
