"""A contraction as `batch` products of an (m × k) and an (n × k) matrix, whatever operator it came from."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.index import Index, ravel, unravel
from tileweld.dtypes import FLOAT16, FLOAT32
from tileweld.fusion.body import Body, BodyStep, Parameter
from tileweld.fusion.reach import chooses_experts, column_parts
from tileweld.graph.primitives import Conv2d, Elementwise, Matmul, Packed, SplitKMatmul
from tileweld.graph.sizes import is_fixed, typical
from tileweld.graph.tensor import Shape
from tileweld.kernels.layout import Blocked
from tileweld.kernels.place import Place, any_indices, behind_views, loads, locate
from tileweld.kernels.schedule import ceil_power, dividing_power

#: The axis of an operand whose neighbours are side by side in memory: the summed one, the other one, or neither.
ContiguousAxis = Literal["depth", "line", None]
_FEW_ROWS = 4


def weights_layout(body: Body, root: BodyStep, capabilities: Capabilities) -> Blocked | None:
    weights = root.inputs[1]
    if not isinstance(weights.op, Parameter) or not weights.op.constant:
        return None
    if isinstance(root.op, Conv2d):
        lines, depth = weights.shape[0] // root.op.groups, math.prod(weights.shape[1:])
    else:
        depth, lines = weights.shape[-2:]
    dtype = body.read_types[weights.op.index]
    if capabilities.kind == "gpu":
        # A block keeps a short stretch of depth from several lines together. So a tile reads whole cache lines, though
        # a step takes only a little of each line's depth. A warpgroup's step takes 128 bytes of each line.
        span = 128 if capabilities.squad_memory else 64
        block = (min(8, ceil_power(lines)), min(span // dtype.itemsize, max(16 // dtype.itemsize, ceil_power(depth))))
    else:
        block = (min(max(8, 2 * capabilities.vector_width), ceil_power(lines)), 1)
    layout = Blocked(dtype, lines, depth, block, transposed=isinstance(root.op, Matmul))
    if layout.nbytes(weights.shape) > capabilities.max_buffer_bytes:
        return Blocked(dtype, lines, depth, (1, 1), layout.transposed)
    return layout


class Side:
    """One operand: a matrix for each batch, of `lines` by `depth`."""

    def __init__(self, problem: GemmProblem, step: BodyStep, is_lhs: bool, layout: Blocked | None = None) -> None:
        self.problem, self.operand, self.is_lhs, self.layout = problem, step, is_lhs, layout
        is_chosen = not is_lhs and chooses_experts(step)
        #: Experts are read where they lie. `step` is then all of them, and `choices` has the one for each batch.
        self.step: BodyStep = step.inputs[0] if is_chosen else step
        self.choices: BodyStep | None = step.inputs[1] if is_chosen else None
        self.batches = problem.batch if self.choices is None else self.step.shape[0]
        self.lines, self.depth = layout.padded if layout else (problem.m if is_lhs else problem.n, problem.k)
        op = problem.op
        self.depth = problem.k if isinstance(op, SplitKMatmul) else self.depth
        self.is_image = is_lhs and isinstance(op, Conv2d)
        self.fill = op.fill if is_lhs and isinstance(op, Conv2d) else 0
        #: The widest vectors that no border passes through.
        self.depth_run = dividing_power(self.depth if layout else problem.inner, 16)
        self.line_run = 1 if self.is_image else dividing_power(self.lines, 16)

    def matrix(self, batch: Index) -> Index:
        """Which of `step`'s matrices a batch uses."""
        return batch if isinstance(self.problem.op, Conv2d) or self.choices is not None else self.in_operand(batch)

    def in_operand(self, batch: Index) -> Index:
        """The operand's own batch axes may broadcast."""
        own, shape = self.operand.shape[:-2], self.problem.batch_shape
        if not shape:
            return Index()
        return ravel([at if n != 1 else Index() for at, n in zip(unravel(batch, shape), own, strict=True)], own)

    def _start(self, batch: Index) -> Index:
        """Where in the operand's own depth a batch's sum starts."""
        return batch * self.problem.k if isinstance(self.problem.op, SplitKMatmul) else Index()

    def packed_position(self, batch: Index, line: Index, depth: Index) -> Index:
        assert self.layout is not None
        return self.layout.position(self.matrix(batch), line, depth + self._start(batch))

    def coordinates(self, batch: Index, line: Index, depth: Index) -> Sequence[Index]:
        """They may lie in an image's padding, and are meaningless past the end of `depth`."""
        problem, op, shape = self.problem, self.problem.op, self.step.shape
        if not isinstance(op, Conv2d):
            depth += self._start(batch)
            if self.is_lhs:
                return (*unravel(self.matrix(batch) * problem.m + line, shape[:-1]), depth)
            return (*unravel(self.matrix(batch), shape[:-2]), depth, line)
        window = problem.rhs.step.shape[1:]
        i, j, channel = unravel(depth, window)
        if not self.is_lhs:
            return (batch * problem.n + line, i, j, channel)
        image, y, x = unravel(line, problem.root.shape[:3])
        y = y * op.stride[0] + i * op.dilation[0] - op.padding[0]
        x = x * op.stride[1] + j * op.dilation[1] - op.padding[1]
        return (image, y, x, batch * window[2] + channel)

    def source(self, batch: Index, line: Index, depth: Index) -> tuple[BodyStep, Place]:
        """Where an element lies behind the views that only move it."""
        return behind_views(self.step, Place(self.step.shape, self.coordinates(batch, line, depth)))

    def _positions(self, contiguous_axis: ContiguousAxis, lanes: int) -> list[Index]:
        """Where a vector that runs along the given axis is read from."""
        sizes = (
            self.batches,
            *(n // lanes if contiguous_axis == g else n for n, g in ((self.lines, "line"), (self.depth, "depth"))),
        )
        batch, line, depth = any_indices(*sizes)
        if contiguous_axis == "depth":
            depth = depth * lanes + Index.lane(lanes)
        else:
            line = line * lanes + Index.lane(lanes)
        if self.layout:
            return [self.packed_position(batch, line, depth)]
        place = Place(self.step.shape, self.coordinates(batch, line, depth))
        return [position for _, position in loads(self.step, place)]

    def _has_vectors(self, contiguous_axis: ContiguousAxis, lanes: int) -> bool:
        return lanes > 1 and any(at.vector_number(lanes) is not None for at in self._positions(contiguous_axis, lanes))

    @cached_property
    def parts(self) -> list[Side]:
        """For rows that are concatenated, a matrix for each stretch of the depth. Otherwise only itself."""
        problem = self.problem
        is_plain = self.is_lhs and problem.op == Matmul() and not problem.batch_shape
        parts = [Side(problem, step, is_lhs=True) for step in column_parts(self.step)] if is_plain else []
        for part in parts:
            part.depth = part.step.shape[-1]
            part.depth_run = dividing_power(part.depth, 16)
        return parts or [self]

    @cached_property
    def contiguous_axis(self) -> ContiguousAxis:
        if self.parts != [self] and all(part.contiguous_axis == "depth" for part in self.parts):
            return "depth" if all(part.depth_run >= self.depth_run for part in self.parts) else None
        if self._has_vectors("depth", min(2, self.depth_run)):
            return "depth"
        return "line" if self._has_vectors("line", min(2, self.line_run)) else None

    @cached_property
    def packing(self) -> Packed | None:
        """How it is packed, if that is along its depth."""
        if self.layout or not isinstance(self.problem.op, Matmul):
            return None
        batch, line, depth = any_indices(self.batches, self.lines, self.depth)
        step, place = self.source(batch, line, depth)
        along = step.shape[1:] == (self.depth,) and place.coordinates[1] == depth
        return step.op if along and isinstance(step.op, Packed) else None

    @property
    def scale_run(self) -> int:
        """So many neighbours along the depth share their scale."""
        return math.gcd(self.packing.block, self.depth) if self.packing else 1

    @cached_property
    def stored_type(self) -> np.dtype | None:
        """Its type in memory, unless it is computed."""
        found = locate(self.step, Place(self.step.shape, Index()))
        return self.problem.body.read_types[found[0].index] if found else None

    @cached_property
    def is_copyable(self) -> bool:
        """Whether 16 bytes at a time can go from memory to a matrix unit untouched."""
        lanes = 16 // self.problem.element.itemsize
        run = self.depth_run if self.contiguous_axis == "depth" else self.line_run
        as_needed = self.stored_type is not None and self.stored_type == self.problem.element and not self.fill
        return (
            as_needed
            and self.contiguous_axis is not None
            and run >= lanes
            and self._has_vectors(self.contiguous_axis, lanes)
        )


class GemmProblem:
    def __init__(self, body: Body, capabilities: Capabilities, root: BodyStep | None = None) -> None:
        root = root or body.root
        assert root is not None and isinstance(root.op, Conv2d | Matmul)
        self.body, self.root, self.op = body, root, root.op
        lhs, rhs = root.inputs
        #: The type in which a matrix unit would take the operands.
        self.element = FLOAT16 if body.half and lhs.dtype == FLOAT32 else lhs.dtype
        self.batch_shape: Shape = ()
        #: What the user asked for: a register block, or a convolution's method.
        self.block, self.method = (None, self.op.method) if isinstance(self.op, Conv2d) else (self.op.block, "auto")
        if isinstance(self.op, Conv2d):
            self.batch, self.n, self.k = self.op.groups, rhs.shape[0] // self.op.groups, math.prod(rhs.shape[1:])
            #: The depth is runs of this many, each contiguous in an image.
            self.inner = rhs.shape[3]
        elif isinstance(self.op, SplitKMatmul):
            self.batch, self.n, self.k = self.op.splits, rhs.shape[-1], rhs.shape[-2] // self.op.splits
            self.inner = self.k
        else:
            # With one right operand for all of a batch, the left ones are one tall matrix.
            self.batch_shape = root.shape[:-2] if math.prod(rhs.shape[:-2]) != 1 else ()
            self.batch, (self.k, self.n) = math.prod(self.batch_shape), rhs.shape[-2:]
            self.inner = self.k
        self.m = root.size // (self.batch * self.n)
        self.lhs, self.rhs = Side(self, lhs, True), Side(self, rhs, False, weights_layout(body, root, capabilities))

    @cached_property
    def joined(self) -> int:
        """The products of its branch."""
        (members,) = (each for each in self.body.branches if self.root in each)
        return sum(isinstance(step.op, Conv2d | Matmul) for step in members)

    @property
    def decodes(self) -> bool:
        return bool(self.lhs.packing or self.rhs.packing)

    @property
    def has_few_rows(self) -> bool:
        """As when a decoder makes one token. Its time then goes on reading its weights."""
        return is_fixed(self.m, self.k) and self.m <= _FEW_ROWS

    @property
    def sums_in_blocks(self) -> bool:
        """Whether each iteration's terms are summed apart, which rounds less. Many rows leave no registers for that."""
        return self.decodes and self.has_few_rows

    @cached_property
    def batch_mask(self) -> BodyStep | None:
        """The condition of a `where` that is its result's only use, and that keeps or discards whole batches."""
        uses = [step for step in self.body.steps if self.root in step.inputs]
        if not self.batch_shape or self.root in self.body.writes or [use.op for use in uses] != [Elementwise("where")]:
            return None
        mask, _, other = uses[0].inputs
        return mask if mask.shape == (*self.batch_shape, 1, 1) and other is not self.root and not mask.member else None

    def typical(self) -> GemmProblem:
        """With numbers for its symbolic sizes, to choose a schedule by. Its sides still tell only what is proved."""
        numbered = copy.copy(self)
        numbered.batch, numbered.m, numbered.n, numbered.k = (
            max(1, typical(n)) for n in (self.batch, self.m, self.n, self.k)
        )
        return numbered

    def result(self, batch: Index, row: Index, column: Index) -> Place:
        if isinstance(self.op, Conv2d | SplitKMatmul):
            return Place(self.root.shape, (row * self.batch + batch) * self.n + column)
        return Place(self.root.shape, (batch * self.m + row) * self.n + column)


def branches_of(body: Body, capabilities: Capabilities) -> list[list[GemmProblem]]:
    """Its products, apart where no value joins them. Two that are joined are a gate, and share their tiles."""
    roots = ([step for step in members if isinstance(step.op, Conv2d | Matmul)] for members in body.branches)
    return [[GemmProblem(body, capabilities, root) for root in each] for each in roots]


def problems_of(body: Body, capabilities: Capabilities) -> list[GemmProblem]:
    """Each of a kernel's products. Where each has a branch to itself, they are in the branches' order."""
    return [problem for branch in branches_of(body, capabilities) for problem in branch]


def section_members(body: Body) -> Sequence[Sequence[BodyStep]]:
    """Products of one size share their invocations, and their loads of the rows.

    With packed weights, only those do that a value joins. All workgroups then have equal work.
    """
    return body.branches if any(isinstance(step.op, Packed) for step in body.steps) else body.sections


def sections_of(body: Body, capabilities: Capabilities) -> list[list[GemmProblem]]:
    """Its products, apart where they have workgroups of their own."""
    roots = ([step for step in members if isinstance(step.op, Conv2d | Matmul)] for members in section_members(body))
    return [[GemmProblem(body, capabilities, root) for root in each] for each in roots]
