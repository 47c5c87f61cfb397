"""Decides the type in which each tensor of a plan is stored, and which of them kernels must watch."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tileweld.blueprint.capabilities import Capabilities, fragment_shape
from tileweld.errors import LimitError
from tileweld.fusion import hazards
from tileweld.fusion.body import Guard, Parameter, Step
from tileweld.fusion.dataflow import Edge, Group, Plan
from tileweld.fusion.magnitudes import GREATEST, Flow, fits
from tileweld.fusion.reach import AFFINE_VIEWS
from tileweld.graph.dtypes import FLOAT16, FLOAT32
from tileweld.graph.primitives import Attention, Cast, Contraction, Root

_NO_ROOM = "the device binds too few buffers to watch it"


def with_storage(plan: Plan, capabilities: Capabilities, observed: Mapping[str, float]) -> Plan:
    """`observed` has the sizes of tensors that left float16's range, by fingerprint. It changes no constant."""
    spills = {edge for group in plan.groups for edge in group.writes} - set(plan.results)
    if plan.half or any(edge.dtype == FLOAT16 for edge in spills):
        chooser = _Chooser(plan, spills, capabilities, observed)
        plan = replace(plan, groups=tuple(map(chooser.typed, plan.groups)))
        if plan.half:
            fingerprints = " ".join(sorted(set(chooser.flow.fingerprints.values())))
            plan = replace(plan, fingerprint=hashlib.sha256(fingerprints.encode()).hexdigest())
    for group in plan.groups:
        for edge, dtype in group.stored:
            _check_size(edge, dtype, capabilities)
    return plan


class _Chooser:
    def __init__(
        self, plan: Plan, spills: set[Edge], capabilities: Capabilities, observed: Mapping[str, float]
    ) -> None:
        self.half, self.spills, self.capabilities = plan.half, spills, capabilities
        self.flow = flow = Flow(plan)
        self.types: dict[Edge, np.dtype] = {}
        self.least: dict[Edge, np.dtype] = {}
        self.within_norms = hazards.within_norms(flow)
        if plan.half:
            outliers = flow.outliers(observed)
            #: Steps that must be computed from 32 bits, and those that 16 can't hold.
            self.sensitive = hazards.small_values(flow) | hazards.angles(flow) | hazards.around_custom(flow)
            self.out_of_range = hazards.out_of_range(flow, outliers, observed)
            self.reasons = hazards.masks(flow, outliers) | self.sensitive | self.within_norms | self.out_of_range

    def typed(self, group: Group) -> Group:
        """Call it in launch order."""
        body, wide = group.body, list[tuple[str, str]]()
        #: What is rounded to float16 here, with its label.
        rounded: dict[Step, str] = {}
        has_room = len(group.reads) + len(group.writes) + 2 <= self.capabilities.max_buffers

        def narrowed(step: Step, label: str, reason: str) -> bool:
            if reason := reason or (_NO_ROOM if not has_room and self._guard(step) else ""):
                wide.append((label, reason))
            return not reason

        for edge, step in zip(group.writes, body.writes, strict=True):
            self.types[edge] = edge.dtype
            if edge not in self.spills:
                continue
            if edge.dtype == FLOAT16 and step in self.within_norms and step.op != Cast(FLOAT16):
                self.types[edge] = FLOAT32
                wide.append((edge.label, self.within_norms[step]))
            elif edge.dtype == FLOAT32 and self.half:
                swept = edge.size == body.positions > 1
                self.least[edge] = FLOAT16 if swept else FLOAT32
                if narrowed(step, edge.label, self.reasons.get(step, "" if swept else "it is too small to matter")):
                    self.types[edge], rounded[step] = FLOAT16, edge.label

        weights = {edge: "" for step, edge in self._parameters(group) if self.half and step in self.flow.weights}
        for step, edge in self._parameters(group):
            if edge in weights and edge.dtype == FLOAT32:
                fitting = "" if fits(self.flow.constants[step]) else "it has values outside float16's range"
                weights[edge] = weights[edge] or fitting or self.sensitive.get(step, "")
        wide += [(edge.label, reason) for edge, reason in weights.items() if reason]
        read_types = tuple(
            FLOAT16 if weights.get(edge) == "" else self.types.get(edge, edge.dtype) for edge in group.reads
        )

        half = self.half and body.root is not None and isinstance(body.root.op, Attention | Contraction)
        least = [
            FLOAT16 if edge in weights else self.least.get(edge, edge.dtype) for edge in group.reads + group.writes
        ]
        count = len(group.reads)
        narrowest = replace(body, read_types=tuple(least[:count]), write_types=tuple(least[count:]), half=half)
        if half and body.root is not None and body.root.dtype == FLOAT32:
            roots = [step for step in body.members if isinstance(step.op, Root)]
            operands = {
                x: label for root in roots for x, label in self._unrounded_operands(group, root, read_types).items()
            }
            needed = next(filter(None, map(self.sensitive.get, roots)), "")
            reasons = (needed or self.out_of_range.get(step, "") for step in operands)
            if fragment_shape(FLOAT16, self.capabilities) is None:
                half = not any(reasons)  # Nothing rounds them, so this only steers schedules.
            elif half := all(list(map(narrowed, operands, operands.values(), reasons))):
                rounded |= operands

        guards = {step: guard for step in rounded if (guard := self._guard(step))}
        body = replace(
            body,
            read_types=read_types,
            write_types=tuple(self.types[edge] for edge in group.writes),
            half=half,
            guards=tuple(guards.values()),
        )
        guarded = tuple((rounded[step], self.flow.fingerprints[step]) for step in guards)
        return replace(group, body=body, wide=tuple(wide), narrowest=narrowest, guarded=guarded)

    def _guard(self, step: Step) -> Guard | None:
        may_vanish = self.flow.floors[step] < hazards.SAFE_SIZE and self.flow.bounds[step] != (0, 0)
        may_overflow = max(map(abs, self.flow.bounds[step])) > GREATEST / 2
        return Guard(step.number, may_vanish, self.flow.bounds[step][0] < 0) if may_vanish or may_overflow else None

    @staticmethod
    def _parameters(group: Group) -> list[tuple[Step, Edge]]:
        return [(step, group.reads[step.op.index]) for step in group.body.steps if isinstance(step.op, Parameter)]

    @staticmethod
    def _unrounded_operands(group: Group, root: Step, read_types: tuple[np.dtype, ...]) -> dict[Step, str]:
        """Those that matrix units would have to round, with their labels."""
        found = {}
        for step, side in zip(root.inputs, ("first", "second", "third"), strict=False):
            source = step
            while isinstance(source.op, AFFINE_VIEWS):
                source = source.inputs[0]
            if step.dtype == FLOAT16:
                continue
            if not isinstance(source.op, Parameter):
                found[step] = f"the {side} operand of {group.name}"
            elif read_types[source.op.index] != FLOAT16:
                found[step] = f"{group.reads[source.op.index].label} as an operand"
        return found


def _check_size(edge: Edge, dtype: np.dtype, capabilities: Capabilities) -> None:
    size, limit = -(-edge.size * dtype.itemsize // 16) * 16, capabilities.max_buffer_bytes
    if size > limit:
        raise LimitError(
            f"{edge} takes {size:,} bytes, and the device's buffers hold at most {limit:,}. "
            "Use a smaller batch, float16, or another device."
        )
