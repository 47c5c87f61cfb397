"""What a device can do, as data. The defaults describe the least that a backend must run."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tileweld.dtypes import MatrixElement, element_type

#: Functions that a backend may compute itself. The core turns the others into arithmetic.
OPTIONAL_FUNCTIONS = frozenset({"exp", "log", "sin", "cos", "tanh", "erf", "pow"})


class FragmentShape(NamedTuple):
    """A matrix unit: (m × k) times (k × n) of `element`, added to (m × n) of f32, or of i32 for integers."""

    element: MatrixElement
    m: int
    n: int
    k: int


class FragmentLayout(NamedTuple):
    """Where the elements of a square 16-bit lhs lie, and those of its accumulator alike, as (row, column)."""

    #: What each bit of an invocation's number in its subgroup adds.
    lanes: tuple[tuple[int, int], ...]
    #: Those of the first invocation.
    elements: tuple[tuple[int, int], ...]


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    kind: Literal["cpu", "gpu"] = "cpu"
    #: Multiprocessors or cores. An estimate will do: it steers schedules and never changes a result's validity.
    compute_units: int = 1
    #: How many invocations the hardware runs in step: a warp, or the SIMD width where a CPU driver vectorizes
    #: across invocations. It only steers schedules.
    lockstep: int = 1
    #: Bytes of workgroup memory that the workgroups on one compute unit share. It only steers schedules.
    unit_memory: int = 64 * 1024
    #: 32-bit registers that an invocation has before it spills. It only steers schedules.
    registers: int = 255
    #: False where workgroup memory is ordinary cached memory, or little faster. It only steers schedules.
    fast_workgroup_memory: bool = True

    #: Invocations in a workgroup. With 1, blueprints have no barrier and no workgroup memory.
    max_workgroup: int = 1
    #: Bytes of workgroup memory.
    workgroup_memory: int = 0
    #: Workgroups along each axis of the grid.
    max_groups: int = 2**31 - 1
    #: Buffers that one kernel may bind; at least 4.
    max_buffers: int = 32
    max_buffer_bytes: int = 2**31 - 1
    #: Passes through loops, with each one's exit, that an invocation may make before the driver cuts it short; or 0.
    max_iterations: int = 0
    #: Launches that all live recordings may hold together.
    max_launches: int = 2**22

    #: `For.stop`, and launches with a smaller grid than their kernel's own. One compile then serves every length.
    #: Without it, kernels are compiled for ranges of lengths, and idle through the rest of their grids and loops.
    live_sizes: bool = False

    #: Whether the target's compiler may reorder float arithmetic. The core then hides from it what it must not.
    reassociates: bool = False

    #: Lanes of the widest vector: 1, 2, 4, 8 or 16.
    vector_width: int = 1
    #: Loads and stores of single u8 and u16 elements. Without them, blueprints use `Atomic`.
    narrow_storage: bool = False
    #: `pack_half`, `unpack_half_low` and `unpack_half_high`.
    half_conversion: bool = False
    #: `dot4_i8` and `dot4_u8`.
    dot4: bool = False
    #: `dot2_half`.
    dot2: bool = False
    #: `shuffle_xor` within subgroups of exactly this size; 0 for none.
    subgroup_size: int = 0
    #: Matrix units. They need a `subgroup_size`.
    fragments: tuple[FragmentShape, ...] = ()
    #: `element`, `fragment`, `exp2` and `greater`, with which attention keeps its scores in registers.
    fragment_access: bool = False
    #: `scale`, and `FragmentLoad` of an accumulator. With them, attention needs no `fragment_layout`.
    fragment_scaling: bool = False
    #: Unless a backend knows this, the core finds it out with a kernel.
    fragment_layout: FragmentLayout | None = None
    #: True keeps the core from looking for one.
    hides_layout: bool = False
    #: `Copy`, `CopyCommit` and `CopyWait`.
    async_copy: bool = False
    #: `SquadProduct` and `SquadWait`: the bytes of workgroup memory that a kernel with them may use, or 0 for none.
    #: The core checks them with a small product before it relies on them.
    squad_memory: int = 0
    #: Those of `OPTIONAL_FUNCTIONS` that the backend computes, for every argument, NaN and infinities included.
    functions: frozenset[str] = frozenset()


def largest_team(capabilities: Capabilities) -> int:
    """How many invocations can share one reduction: a power of two."""
    most = min(capabilities.max_workgroup, capabilities.workgroup_memory // 4, 1024)
    return 1 << max(1, most).bit_length() - 1


def has_matrix_units(capabilities: Capabilities) -> bool:
    """Whether products are so fast that their launches and their writes are much of their time."""
    return capabilities.kind == "gpu" and bool(capabilities.fragments)


def has_warpgroups_for(element: np.dtype, capabilities: Capabilities) -> bool:
    """They take bfloat16 only on a device whose fragments do."""
    matrix = element_type(element).matrix
    is_taken = fragment_shape(element, capabilities) is not None if matrix == "bf16" else matrix is not None
    return bool(capabilities.squad_memory) and is_taken


def most_sweeps(length: int, capabilities: Capabilities) -> float:
    """How often one kernel can surely loop over a row, within `max_iterations`."""
    return (capabilities.max_iterations or math.inf) / (-(-length // largest_team(capabilities)) + 1)


def fragment_shape(element: np.dtype, capabilities: Capabilities) -> FragmentShape | None:
    """The device's first matrix unit for this type whose lines are whole 16-byte chunks."""
    per_chunk = 16 // element.itemsize
    shapes = (shape for shape in capabilities.fragments if shape.element == element_type(element).matrix)
    return next((shape for shape in shapes if shape.k % per_chunk == 0 and shape.n % 8 == 0), None)
