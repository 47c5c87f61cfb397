"""Decides the type in which each tensor of a plan is stored, and which of them kernels must watch."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from tileweld.blueprint.capabilities import Capabilities, fragment_shape
from tileweld.dtypes import FLOAT16, FLOAT32, HALVES
from tileweld.errors import LimitError
from tileweld.fusion import hazards
from tileweld.fusion.body import BodyStep, Overflow, Parameter, RangeCheck, Underflow
from tileweld.fusion.dataflow import Edge, Group, Plan
from tileweld.fusion.magnitudes import GREATEST, LEAST, Flow, fits
from tileweld.fusion.reach import behind
from tileweld.graph.primitives import Attention, Cast, Contraction, Matmul, Recurrence, Reshape, Root
from tileweld.graph.sizes import is_fixed, typical

_NO_ROOM = "the device binds too few buffers to watch it"
#: With fewer elements, a row or a column may be tiny by chance.
_SHORTEST_ROW, _SHORTEST_COLUMN = 4, 16
#: Weights whose lines differ by more than this may be making up for tiny channels.
_EVEN = 16


def with_storage(plan: Plan, capabilities: Capabilities, observed: Mapping[str, float]) -> Plan:
    """`observed` has the sizes of tensors that left float16's range, by fingerprint. It changes no constant."""
    spills = {edge for group in plan.groups for edge in group.writes} - set(plan.results)
    if plan.half or any(edge.dtype in HALVES for edge in spills):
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
        self.underflows = plan.underflows
        #: A workgroup sees only part of each row that it writes, so it can't tell whether the whole row underflows.
        #: That check goes to the tensor's first reader with buffers to spare for the report.
        self.checkers = {edge: group for group in plan.groups[::-1] if self._has_room(group) for edge in group.reads}
        #: The tensors that await their checker.
        self.unchecked: set[Edge] = set()
        self.users: dict[BodyStep, list[BodyStep]] = {step: [] for step in flow.operands}
        for step, operands in flow.operands.items():
            for operand in operands:
                self.users[operand].append(step)
        if plan.half:
            self.mixed = hazards.downstream(flow, flow.mixes, lambda _: True)
            outliers = flow.outliers(observed)
            #: Steps that must be computed from 32 bits, and those that 16 can't hold.
            self.sensitive = hazards.small_values(flow) | hazards.angles(flow) | hazards.around_custom(flow)
            self.out_of_range = hazards.faint(plan.underflows) | hazards.out_of_range(flow, outliers, observed)
            self.reasons = hazards.masks(flow, outliers) | self.sensitive | self.within_norms | self.out_of_range
            self.reasons |= hazards.states(flow)

    def typed(self, group: Group) -> Group:
        """Call it in launch order."""
        body, wide = group.body, list[tuple[str, str]]()
        #: What is rounded to float16 here, with its label.
        rounded: dict[BodyStep, str] = {}
        has_room = self._has_room(group)

        def narrowed(step: BodyStep, label: str, reason: str, checked: bool = has_room) -> bool:
            if (self._overflow(step) and not has_room) or (step in self.underflows and not checked):
                reason = reason or _NO_ROOM
            if reason:
                wide.append((label, reason))
            return not reason

        marked = []
        for edge, step in zip(group.writes, body.writes, strict=True):
            self.types[edge] = edge.dtype
            if edge not in self.spills:
                continue
            if edge.dtype in HALVES and step in self.within_norms and step.op != Cast(edge.dtype):
                self.types[edge] = FLOAT32
                wide.append((edge.label, self.within_norms[step]))
            elif edge.dtype == FLOAT32 and self.half:
                swept = edge.size == body.positions != 1
                self.least[edge] = FLOAT16 if swept else FLOAT32
                reason = self.reasons.get(step, "" if swept else "it is too small to matter")
                if narrowed(step, edge.label, reason, edge in self.checkers):
                    self.types[edge], rounded[step] = FLOAT16, edge.label
                    if step in self.underflows:
                        self.unchecked.add(edge)
                        marked.append(step.number)

        range_checks: list[tuple[RangeCheck, str]] = []
        for step, edge in self._parameters(group):
            if edge in self.unchecked and self.checkers[edge] is group:
                self.unchecked.remove(edge)
                range_checks.append((self._underflow(step, self.flow.writers[edge]), edge.label))

        weights = {edge: "" for step, edge in self._parameters(group) if self.half and step in self.flow.weights}
        for step, edge in self._parameters(group):
            if edge in weights and edge.dtype == FLOAT32:
                fitting = "" if fits(self.flow.constants[step]) else "it has values outside float16's range"
                faint = self.out_of_range[step] if step in self.underflows else ""
                weights[edge] = weights[edge] or fitting or self.sensitive.get(step, "") or faint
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
            reasons = (needed or self._unfit(step) for step in operands)
            if fragment_shape(FLOAT16, self.capabilities) is None:
                half = not any(reasons)  # Nothing rounds them, so this only steers schedules.
            elif half := all(list(map(narrowed, operands, operands.values(), reasons))):
                rounded |= operands
                range_checks += [
                    (self._underflow(x, x), label) for x, label in operands.items() if x in self.underflows
                ]

        range_checks += [(check, label) for step, label in rounded.items() if (check := self._overflow(step))]
        body = replace(
            body,
            read_types=read_types,
            write_types=tuple(self.types[edge] for edge in group.writes),
            half=half,
            range_checks=tuple(check for check, _ in range_checks),
            marked=tuple(marked),
        )
        range_checked = tuple((label, self.flow.fingerprints[body.steps[check.step]]) for check, label in range_checks)
        return replace(group, body=body, wide=tuple(wide), narrowest=narrowest, range_checked=range_checked)

    def _has_room(self, group: Group) -> bool:
        if group.body.root is not None and isinstance(group.body.root.op, Recurrence):
            return False  # Every step would repeat its checks.
        return len(group.reads) + len(group.writes) + 2 <= self.capabilities.max_buffers

    def _unfit(self, operand: BodyStep) -> str:
        """Why matrix units can't round an operand, if they can't."""
        source = behind(operand)
        is_faint = source in self.flow.weights and source in self.underflows
        return self.out_of_range.get(source if is_faint else operand, "")

    def _overflow(self, step: BodyStep) -> Overflow | None:
        low, high = self.flow.bounds[step]
        return Overflow(step.number, low < 0) if max(-low, high) > GREATEST / 2 else None

    def _underflow(self, step: BodyStep, rounded: BodyStep) -> Underflow:
        """The range check on a step that has the values of the one that is `rounded`."""
        shape = step.shape or (1,)
        if is_fixed(step.size):
            widths = range(shape[-1], step.size, shape[-1])
            width = next((n for n in widths if n >= _SHORTEST_ROW and step.size % n == 0), step.size)
        else:
            width = next(n for n in reversed(shape) if n != 1)
        lines = {(width, 1)}
        if len(shape) > 1 and shape[-1] != 1:
            lines.update((length, shape[-1]) for length in self._columns(rounded, step))
        margin = 2.0 ** math.floor(math.log2(self.underflows[rounded]))
        return Underflow(
            step.number, tuple(sorted(lines, key=lambda line: [*map(typical, line), repr(line)])), LEAST * margin
        )

    def _columns(self, rounded: BodyStep, step: BodyStep) -> Iterator[int]:
        """The length of its columns, for each use in which a run's data can make one of them tiny and yet matter."""
        height = step.size // step.shape[-1]
        is_tall = is_fixed(height) and height >= _SHORTEST_COLUMN
        is_given = rounded in self.flow.unmixed and rounded not in self.mixed
        for operand, user in self._uses(rounded):
            first, weights = user.inputs[0], self.flow.constants.get(user.inputs[-1])
            if isinstance(user.op, Matmul) and operand is not first and operand.shape[-2:] == step.shape[-2:]:
                if is_fixed(step.shape[-2]) and step.shape[-2] >= _SHORTEST_ROW:
                    yield step.shape[-2]
            elif is_given and isinstance(user.op, Contraction) and weights is not None and weights.lines:
                peaks = weights.lines[user.op.depth_axis if self.flow.mixes(user) else user.op.output_axis]
                is_uneven = peaks.max() > _EVEN * peaks.min(where=peaks > 0, initial=np.inf)
                if is_uneven or (is_tall and not self.flow.mixes(user)):
                    yield height
            elif is_given and is_tall:
                yield height

    def _uses(self, step: BodyStep) -> Iterator[tuple[BodyStep, BodyStep]]:
        """Each user, with the operand as which it reads the step."""
        for user in self.users[step]:
            if isinstance(user.op, Parameter | Reshape):
                yield from self._uses(user)
            else:
                yield step, user

    @staticmethod
    def _parameters(group: Group) -> list[tuple[BodyStep, Edge]]:
        return [(step, group.reads[step.op.index]) for step in group.body.steps if isinstance(step.op, Parameter)]

    @staticmethod
    def _unrounded_operands(group: Group, root: BodyStep, read_types: tuple[np.dtype, ...]) -> dict[BodyStep, str]:
        """Those that matrix units would have to round, with their labels."""
        found = {}
        for step, side in zip(root.inputs, ("first", "second", "third"), strict=False):
            source = behind(step)
            if step.dtype == FLOAT16:
                continue
            if not isinstance(source.op, Parameter):
                found[step] = f"the {side} operand of {group.name}"
            elif read_types[source.op.index] != FLOAT16:
                found[step] = f"{group.reads[source.op.index].label} as an operand"
        return found


def _check_size(edge: Edge, dtype: np.dtype, capabilities: Capabilities) -> None:
    size, limit = -(-edge.size * dtype.itemsize // 16) * 16, capabilities.max_buffer_bytes
    if is_fixed(size) and size > limit:
        raise LimitError(
            f"{edge} takes {size:,} bytes, and the device's buffers hold at most {limit:,}. "
            "Use a smaller batch, float16, or another device."
        )
