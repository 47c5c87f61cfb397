"""Turns a computation into the groups that a device runs."""

from __future__ import annotations

from dataclasses import replace

from tileweld.blueprint.capabilities import Capabilities
from tileweld.dtypes import is_float
from tileweld.errors import LimitError
from tileweld.fusion.attention import fuse_attention
from tileweld.fusion.body import Body, BodyStep, Literal, Parameter
from tileweld.fusion.clusters import Cluster
from tileweld.fusion.dataflow import Edge, Group, Plan
from tileweld.fusion.gates import with_gates_apart
from tileweld.fusion.grouping import cluster
from tileweld.fusion.legalize import legalize
from tileweld.fusion.prepare import prepare
from tileweld.fusion.reach import VIEWS, is_literal
from tileweld.fusion.simplify import simplify
from tileweld.fusion.storage import with_storage
from tileweld.fusion.underflow import underflows
from tileweld.graph.ops.call import acting_as
from tileweld.graph.primitives import Append, Constant, Contraction, Iota, Reshape
from tileweld.graph.sizes import is_fixed, sizes_in, unknowns
from tileweld.graph.tensor import LENGTHS, Computation, Op, Tensor, ancestors, check_limits, is_oversized

#: Positions are 32-bit, and a ragged tile overshoots its tensor a little.
MAX_POSITIONS = 2**31 - 2**20


def plan(
    computation: Computation, capabilities: Capabilities, *, precision: str | None = None, fuse: bool = True
) -> Plan:
    half = precision == "float16"
    computation = legalize(computation, half)
    edges, lengths = _Edges(half), computation.inputs.get(LENGTHS)
    whole, capabilities = (
        capabilities,
        replace(capabilities, max_buffers=capabilities.max_buffers - (lengths is not None)),
    )
    if fuse:
        computation = with_gates_apart(fuse_attention(computation, capabilities), capabilities)
    for tensor in ancestors(computation.results):
        if is_oversized(tensor.shape):
            with acting_as(tensor.origin):
                check_limits(tensor.shape)
    computation = prepare(simplify(computation, fuse=fuse), capabilities, fuse, half)
    clusters = cluster([tensor for tensor in computation.results if tensor.size], capabilities, fuse)
    groups = tuple(_Extractor(each).group(edges, lengths) for each in clusters)
    planned = Plan(
        inputs={name: edges[tensor] for name, tensor in computation.inputs.items()},
        outputs={name: edges[tensor] for name, tensor in computation.outputs.items()},
        checks=tuple((edges[check.failed], check.message) for check in computation.checks),
        host_types=computation.host_types,
        input_types=computation.input_types,
        paired_inputs=computation.paired_inputs,
        paired_outputs=computation.paired_outputs,
        groups=groups,
        half=half,
        constants={edge: tensor.op.value for tensor, edge in edges.items() if isinstance(tensor.op, Constant)},
        lengths=computation.lengths,
        spent=computation.spent,
    )
    if half:
        planned = replace(planned, underflows=underflows(planned))
    planned = with_storage(planned, whole, {})
    for group in groups:
        if (count := len(group.reads) + len(group.writes)) > whole.max_buffers:
            raise LimitError(
                f"{group.name} needs {count} buffers, and the device binds {whole.max_buffers}. Use another."
            )
        if (largest := max(step.size if is_fixed(step.size) else 0 for step in group.body.steps)) > MAX_POSITIONS:
            raise LimitError(f"{group.name} has {largest:,} elements, over the limit of {MAX_POSITIONS:,}. Split it.")
    return planned


class _Edges(dict[Tensor, Edge]):
    def __init__(self, half: bool) -> None:
        self.half = half

    def __missing__(self, tensor: Tensor) -> Edge:
        origin, constant = tensor.origin, isinstance(tensor.op, Constant)
        name = tensor.name or ("" if constant else origin.result)
        unnamed = "a constant" if constant else f"the result of {origin.operator}"
        label = repr(name) if name else f"{unnamed} at {origin.line}" if origin.line else unnamed
        measured = self.half and tensor.size and is_float(tensor.dtype)
        extent = tensor.op.extent if isinstance(tensor.op, Constant) and measured else None
        return self.setdefault(tensor, Edge(name, label, tensor.shape, tensor.dtype, constant, extent))


class _Extractor:
    """Copies a cluster, with the views that it reads through, into a `Body`. All is stored in the graph's own types."""

    def __init__(self, source: Cluster) -> None:
        self.cluster = source
        self.steps: list[BodyStep] = []
        self.step_of: dict[Tensor, BodyStep] = {}
        self.reads: list[Tensor] = []

    def group(self, edges: _Edges, lengths: Tensor | None) -> Group:
        source = self.cluster
        tensors = self._tensors()
        for tensor in tensors:
            inputs = [self._operand(each) for each in tensor.inputs[:1]]
            if isinstance(tensor.op, Contraction) and tensor.inputs[1] in source.reads:
                # A step of its own, so that the kernel can pack it without changing what other steps read.
                inputs.append(self._read(tensor.inputs[1]))
            else:
                inputs += [self._operand(each) for each in tensor.inputs[1:]]
            self.step_of[tensor] = self._add(tensor, tensor.op, tuple(inputs))

        writes = sorted(source.writes, key=lambda tensor: tensor.serial)
        dims = {dim for step in self.steps for dim in unknowns(*step.shape, *sizes_in(step.op))}
        if dims and lengths is not None:
            self._read(lengths)
        root = source.root
        updated = self.reads.index(root.inputs[0]) if root is not None and isinstance(root.op, Append) else None
        body = Body(
            steps=tuple(self.steps),
            writes=tuple(self.step_of[tensor] for tensor in writes),
            read_types=tuple(tensor.dtype for tensor in self.reads),
            write_types=tuple(tensor.dtype for tensor in writes),
            names=tuple(tensor.name or tensor.origin.operator for tensor in (*self.reads, *writes)),
            in_place=() if updated is None else ((updated, 0),),
            lengths=tuple(sorted(dims)),
        )
        origins = {origin: at for at, origin in enumerate(dict.fromkeys(tensor.origin for tensor in tensors))}
        owners = {self.step_of[tensor]: origins[tensor.origin] for tensor in tensors}
        working = [tensor.origin.operator for tensor in tensors if not isinstance(tensor.op, Reshape)]
        if root is not None and root.origin.operator not in list(dict.fromkeys(working))[:4]:
            working = working[working.index(root.origin.operator) :]
        return Group(
            body=body,
            name="_".join(list(dict.fromkeys(working))[:4]),
            ops=tuple(origin.operator for origin in origins),
            owners=tuple(map(owners.get, self.steps)),
            reads=tuple(edges[tensor] for tensor in self.reads),
            writes=tuple(edges[tensor] for tensor in writes),
            reason=source.reason,
        )

    def _tensors(self) -> list[Tensor]:
        found = self.cluster.members | self.cluster.inlined
        stack = list(found)
        while stack:
            for operand in stack.pop().inputs:
                if isinstance(operand.op, VIEWS) and operand not in found:
                    found.add(operand)
                    stack.append(operand)
        return sorted(found, key=lambda tensor: tensor.serial)

    def _add(self, tensor: Tensor, op: Op | Parameter | Literal, inputs: tuple[BodyStep, ...] = ()) -> BodyStep:
        member = tensor in self.cluster.members
        self.steps.append(BodyStep(len(self.steps), op, inputs, tensor.shape, tensor.dtype, member))
        return self.steps[-1]

    def _operand(self, tensor: Tensor) -> BodyStep:
        if tensor not in self.step_of:
            if is_literal(tensor):
                self.step_of[tensor] = self._add(tensor, Literal(tensor.op.reference().flat[0].item()))
            elif isinstance(tensor.op, Iota):
                self.step_of[tensor] = self._add(tensor, tensor.op)
            else:
                self.step_of[tensor] = self._read(tensor)
        return self.step_of[tensor]

    def _read(self, tensor: Tensor) -> BodyStep:
        self.reads.append(tensor)
        return self._add(tensor, Parameter(len(self.reads) - 1, isinstance(tensor.op, Constant)))
