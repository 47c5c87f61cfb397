"""Turns a computation into the groups that a device runs, and decides the type in which each tensor is stored."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tileweld.blueprint.capabilities import Capabilities
from tileweld.errors import LimitError
from tileweld.fusion.body import Body, Literal, Read, Step
from tileweld.fusion.grouping import Cluster, cluster
from tileweld.fusion.prepare import prepare
from tileweld.fusion.reach import VIEWS, is_literal
from tileweld.fusion.simplify import simplify
from tileweld.graph.dtypes import FLOAT16, FLOAT32
from tileweld.graph.primitives import Constant, Conv2d, Gather, Input, Matmul, Reshape
from tileweld.graph.tensor import Computation, Op, Tensor

#: Positions are 32-bit, and a ragged tile overshoots its tensor a little.
_MAX_ELEMENTS = 2**31 - 2**20


@dataclass(frozen=True, eq=False)
class Group:
    """One launch."""

    body: Body
    name: str
    #: The public operators that it computes, in order.
    ops: tuple[str, ...]
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    #: Why it is not part of the group before it.
    reason: str
    #: What its operators would read and write as a kernel each.
    unfused_bytes: int
    #: Pairs of a read and a write that may share a buffer, if nothing else needs that read afterwards.
    reusable: tuple[tuple[int, int], ...]

    @property
    def slots(self) -> tuple[Tensor, ...]:
        shared = {write for _, write in self.body.in_place}
        return (*self.reads, *(tensor for at, tensor in enumerate(self.writes) if at not in shared))

    def in_place(self, read: int, write: int) -> Group:
        body = replace(self.body, in_place=(*self.body.in_place, (read, write)))
        return replace(self, body=body, reusable=tuple((r, w) for r, w in self.reusable if r != read and w != write))


@dataclass(frozen=True)
class Plan:
    computation: Computation
    #: In launch order.
    groups: tuple[Group, ...]


def plan(
    computation: Computation, capabilities: Capabilities, *, precision: str | None = None, fuse: bool = True
) -> Plan:
    half = precision == "float16"
    computation = prepare(simplify(computation, fuse=fuse), capabilities, fuse, half)
    results = [tensor for tensor in computation.results if tensor.size]
    clusters = cluster(results, capabilities.max_buffers, fuse)
    halved: set[Tensor] = set()
    if half:
        # A row's statistics and a lone scale cost no bandwidth, and would overflow or lose too much.
        floats = ((each, tensor) for each in clusters for tensor in each.writes if tensor.dtype == FLOAT32)
        halved = {tensor for each, tensor in floats if tensor.size == each.size > 1} - set(results)
    groups = tuple(_Extractor(each, halved, half).group() for each in clusters)
    for group in groups:
        tensors, types = (*group.reads, *group.writes), (*group.body.read_types, *group.body.write_types)
        for tensor, dtype in zip(tensors, types, strict=True):
            _check_size(tensor, dtype, capabilities)
        if (largest := max(step.size for step in group.body.steps)) > _MAX_ELEMENTS:
            raise LimitError(f"{group.name} has {largest:,} elements, over the limit of {_MAX_ELEMENTS:,}. Split it.")
    return Plan(computation, groups)


def _check_size(tensor: Tensor, dtype: np.dtype, capabilities: Capabilities) -> None:
    size, limit = -(-tensor.size * dtype.itemsize // 16) * 16, capabilities.max_buffer_bytes
    if size > limit:
        raise LimitError(
            f"{tensor} takes {size:,} bytes, and the device's buffers hold at most {limit:,}. "
            "Use a smaller batch, float16, or another device."
        )


class _Extractor:
    """Copies a cluster, with the views that it reads through, into a `Body`."""

    def __init__(self, source: Cluster, halved: set[Tensor], half: bool) -> None:
        self.cluster, self.halved, self.half = source, halved, half
        self.steps: list[Step] = []
        self.step_of: dict[Tensor, Step] = {}
        self.reads: list[Tensor] = []
        self.read_types: list[np.dtype] = []
        #: Constants that `precision` narrows: what contractions multiply by, and the tables that gathers read.
        self.weights: set[Tensor] = set()

    def group(self) -> Group:
        source = self.cluster
        tensors = self._tensors()
        for tensor in tensors:
            if isinstance(tensor.op, Conv2d | Matmul | Gather):
                self.weights.update(tensor.inputs)
        for tensor in tensors:
            inputs = [self._operand(each) for each in tensor.inputs[:1]]
            if isinstance(tensor.op, Conv2d | Matmul) and tensor.inputs[1] in source.reads:
                # A step of its own, so that the kernel can pack it without changing what other steps read.
                inputs.append(self._read(tensor.inputs[1]))
            else:
                inputs += [self._operand(each) for each in tensor.inputs[1:]]
            self.step_of[tensor] = self._add(tensor, tensor.op, tuple(inputs))

        writes = tuple(sorted(source.writes, key=lambda tensor: tensor.serial))
        body = Body(
            steps=tuple(self.steps),
            writes=tuple(self.step_of[tensor] for tensor in writes),
            read_types=tuple(self.read_types),
            write_types=tuple(self._stored_type(tensor) for tensor in writes),
            names=tuple(_label(tensor) for tensor in (*self.reads, *writes)),
            half=self.half and source.root is not None and isinstance(source.root.op, Conv2d | Matmul),
        )
        origins = {tensor.origin: None for tensor in tensors}
        ops = tuple(origin.operator for origin in origins)
        working = [tensor.origin.operator for tensor in tensors if not isinstance(tensor.op, Reshape)]
        name = "_".join(list(dict.fromkeys(working))[:4])
        return Group(body, name, ops, tuple(self.reads), writes, source.reason, self._unfused(tensors), _reusable(body))

    def _tensors(self) -> list[Tensor]:
        found = self.cluster.members | self.cluster.inlined
        stack = list(found)
        while stack:
            for operand in stack.pop().inputs:
                if isinstance(operand.op, VIEWS) and operand not in found:
                    found.add(operand)
                    stack.append(operand)
        return sorted(found, key=lambda tensor: tensor.serial)

    def _add(self, tensor: Tensor, op: Op | Read | Literal, inputs: tuple[Step, ...] = ()) -> Step:
        member = tensor in self.cluster.members
        self.steps.append(Step(len(self.steps), op, inputs, tensor.shape, tensor.dtype, member))
        return self.steps[-1]

    def _operand(self, tensor: Tensor) -> Step:
        if tensor not in self.step_of:
            if is_literal(tensor):
                self.step_of[tensor] = self._add(tensor, Literal(tensor.op.reference().flat[0].item()))
            else:
                self.step_of[tensor] = self._read(tensor)
        return self.step_of[tensor]

    def _read(self, tensor: Tensor) -> Step:
        self.reads.append(tensor)
        self.read_types.append(self._stored_type(tensor))
        return self._add(tensor, Read(len(self.reads) - 1, isinstance(tensor.op, Constant)))

    def _stored_type(self, tensor: Tensor) -> np.dtype:
        narrowed = self.half and tensor in self.weights and isinstance(tensor.op, Constant) and tensor.dtype == FLOAT32
        return FLOAT16 if narrowed or tensor in self.halved else tensor.dtype

    def _unfused(self, tensors: list[Tensor]) -> int:
        """Each operator would read what others made, and write what others use."""
        crossing = {(t.origin, each) for t in tensors for each in t.inputs if each.origin is not t.origin}
        crossing = {(origin, each) for origin, each in crossing if not is_literal(each)}
        moved = {tensor.origin for tensor in tensors if not isinstance(tensor.op, Reshape)}
        read = [each for origin, each in crossing if origin in moved]
        written = ({each for _, each in crossing} & set(tensors)) | self.cluster.writes

        def size(tensor: Tensor) -> int:
            inner = self.half and tensor.dtype == FLOAT32 and tensor in self.step_of and tensor not in self.reads
            return tensor.size * (
                2 if inner and tensor not in self.cluster.writes else self._stored_type(tensor).itemsize
            )

        return sum(map(size, read)) + sum(size(tensor) for tensor in written if tensor.origin in moved)


def _label(tensor: Tensor) -> str:
    return tensor.op.name if isinstance(tensor.op, Input) else tensor.name or tensor.origin.operator


def _reusable(body: Body) -> tuple[tuple[int, int], ...]:
    """An elementwise kernel may overwrite what it reads only at the position that it writes."""
    if body.root is not None:
        return ()
    size = body.members[0].size
    elsewhere: set[Step] = set()
    for step in reversed(body.steps):
        keeps_position = step.member or isinstance(step.op, Reshape) or not isinstance(step.op, VIEWS)
        if step in elsewhere or not keeps_position or step.size != size:
            elsewhere.update(step.inputs)
    return tuple(
        (step.op.index, write)
        for step in body.steps
        if isinstance(step.op, Read) and not step.op.constant and step.size == size and step not in elsewhere
        for write, dtype in enumerate(body.write_types)
        # Narrow elements share words, which one invocation might read while another writes.
        if dtype == body.read_types[step.op.index] and (dtype.itemsize == 4 or size % 4 == 0)
    )
