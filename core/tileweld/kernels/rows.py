"""Reductions, with the elementwise work before, between and after them: softmax and layer norm are one kernel.

A row is the elements that reduce to one result, and a team of invocations shares it. The team sweeps the row once for
each reduction that needs an earlier one's result. A short row stays in registers meanwhile; a long one is read again.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from tileweld.blueprint.capabilities import Capabilities, largest_team
from tileweld.blueprint.expression import Expr
from tileweld.blueprint.index import Index, ravel, unravel
from tileweld.blueprint.ir import Blueprint
from tileweld.blueprint.writer import Writer
from tileweld.fusion.body import Body, BodyStep
from tileweld.graph.primitives import Reduce
from tileweld.graph.sizes import is_fixed, typical
from tileweld.kernels.evaluate import Point, Tensors
from tileweld.kernels.family import Family
from tileweld.kernels.place import Place
from tileweld.kernels.reducers import Reducer
from tileweld.kernels.schedule import Schedule, ceil_div, ceil_power, dividing_power, powers
from tileweld.kernels.vectors import preferred_lanes, workgroup_choices

#: Elements of a row that one invocation keeps in registers, at most.
_RESIDENT = 32
#: A symbolic length should be able to grow so many times over, within a device's limit on loops.
_GROWTH = 16


class _Rows:
    def __init__(self, body: Body) -> None:
        root = body.root
        assert root is not None and isinstance(root.op, Reduce)
        self.shape, self.row_shape = root.inputs[0].shape, root.shape
        marked = ((axis in root.op.axes, extent) for axis, extent in enumerate(self.shape) if extent != 1)
        runs = groupby(marked, key=lambda pair: pair[0])
        #: Runs of neighbouring axes: whether they are reduced, and their size.
        self.runs = [(reduced, math.prod(extent for _, extent in run)) for reduced, run in runs] or [(False, 1)]
        self.count, self.length = root.size, root.op.terms(self.shape)
        #: Whether vectors lie along a row. Otherwise each lane has a row of its own.
        self.along, self.innermost = self.runs[-1]

    def position(self, row: Index, offset: Index) -> Index:
        parts = {
            reduced: iter(unravel(index, [size for each, size in self.runs if each == reduced]))
            for reduced, index in ((False, row), (True, offset))
        }
        return ravel([next(parts[reduced]) for reduced, _ in self.runs], [size for _, size in self.runs])


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    rows, limit = _Rows(body), capabilities.max_iterations
    sweeps = max(_sweeps(body).values()) + 1

    def fits(schedule: Schedule) -> bool:
        length = rows.length if is_fixed(rows.length) else _GROWTH * typical(rows.length)
        iterations = ceil_div(length // (schedule.lanes if rows.along else 1), schedule.slices)
        return not limit or sweeps * (iterations + 1) <= limit

    guesses = filter(fits, _guesses(rows, body, capabilities))
    # Fusion has made sure that the largest team stays within the device's limit on loops.
    team, lanes = largest_team(capabilities), dividing_power(rows.innermost, preferred_lanes(body, capabilities))
    yield next(guesses, Schedule(kind="rows", workgroup=team, lanes=lanes, slices=team))
    yield from guesses


def _guesses(rows: _Rows, body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    widest = dividing_power(rows.innermost, preferred_lanes(body, capabilities))
    most, count, length = largest_team(capabilities), max(1, typical(rows.count)), typical(rows.length)
    if capabilities.lockstep == 1 and capabilities.kind == "cpu":
        yield Schedule(kind="rows", workgroup=1, lanes=widest)
        return

    def make(lanes: int, team: int, workgroup: int) -> Schedule:
        teams = count if rows.along else count // lanes
        workgroup = min(max(workgroup, team), max(team * ceil_power(teams), capabilities.lockstep), most)
        return Schedule(kind="rows", workgroup=workgroup, lanes=lanes, slices=min(team, workgroup))

    vectors = length // widest if rows.along else length
    teams = count if rows.along else max(1, count // widest)
    # Enough invocations to fill the device, but with a few vectors each, and few enough to hold in registers.
    filling = ceil_power(ceil_div(capabilities.compute_units * capabilities.lockstep * 16, teams))
    if rows.along:
        share = max(_RESIDENT // 2, min(_RESIDENT, 3 * widest))
        team = min(max(filling, ceil_power(ceil_div(length, share)), 8), ceil_power(vectors))
        yield make(widest, min(team, max(256, ceil_power(ceil_div(length, _RESIDENT)))), 128)
    else:
        team = min(max(filling, ceil_power(length // 1024)), ceil_power(ceil_div(vectors, 4)))
        team = min(team, most // min(4, ceil_power(teams), most))
        yield make(widest, team, max(128, 4 * team))
    if capabilities.max_iterations and vectors > capabilities.max_iterations // 16:
        return
    for lanes in dict.fromkeys((widest, max(1, widest // 2))):
        for team in powers(ceil_power(vectors // 256), min(most, ceil_power(vectors))):
            for workgroup in workgroup_choices(capabilities):
                yield make(lanes, team, workgroup)


def _sweeps(body: Body) -> dict[BodyStep, int]:
    """How many sweeps must be over before each step can be computed."""
    needed: dict[BodyStep, int] = {}
    for step in body.steps:
        needed[step] = max((needed[each] for each in step.inputs), default=0) + isinstance(step.op, Reduce)
    return needed


def _needed_members(body: Body, wanted: Sequence[BodyStep], known: dict[BodyStep, Expr]) -> list[BodyStep]:
    needed = set(wanted)
    for step in reversed(body.steps):
        if step in needed and step not in known:
            needed.update(step.inputs)
    return [step for step in body.members if step in needed]


class _RowsKernel:
    def __init__(self, body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> None:
        self.body, self.team, self.lanes = body, schedule.slices, schedule.lanes
        self.rows = rows = _Rows(body)
        self.row_lanes, self.offset_lanes = (1, self.lanes) if rows.along else (self.lanes, 1)
        teams, per_group = rows.count // self.row_lanes, schedule.workgroup // self.team
        self.k = k = Writer(name, ceil_div(teams, per_group), schedule.workgroup)
        self.tensors = Tensors(k, body)

        # Neighbouring invocations take neighbouring memory: the same row, or else neighbouring rows.
        self.stride = 1 if rows.along else per_group
        self.member = k.local_id // self.stride % self.team
        # Other kernels go forwards. So the last rows are still in a GPU's cache now, and the first will be afterwards.
        group = k.group_id * -1 + k.groups - 1 if capabilities.kind == "gpu" else k.group_id
        number = group * per_group + (k.local_id // self.team if rows.along else k.local_id % per_group)
        self.row_exists = k.inside(number, teams)
        self.row = k.clamp(number, teams) * self.row_lanes + Index.lane(self.row_lanes)
        self.vectors = rows.length // self.offset_lanes
        self.iterations = ceil_div(self.vectors, self.team)
        unrolled = is_fixed(self.iterations) and self.iterations * len(body.members) <= 160 and self.iterations <= 8
        self.resident: dict[Index, Point] | None = (
            {} if unrolled and self.iterations * self.lanes <= _RESIDENT else None
        )

    @contextmanager
    def iterations_of_sweep(self) -> Iterator[list[Index]]:
        if self.resident is not None:
            yield [Index(iteration) for iteration in range(self.iterations)]
            return
        # Several loads are in flight at a time.
        unroll = (
            2 if not is_fixed(self.iterations) else 4 if self.iterations > 16 else dividing_power(self.iterations, 4)
        )
        unroll = 1 if self.k.workgroup == 1 or len(self.body.members) > 32 else unroll
        with self.k.loop(ceil_div(self.iterations, unroll)) as step:
            yield [step * unroll + iteration for iteration in range(unroll)]

    def sweep(self, reductions: list[BodyStep], writes: list[BodyStep], known: dict[BodyStep, Expr]) -> None:
        k, lanes = self.k, self.lanes
        reducers = [Reducer(k, step, lanes) for step in reductions]
        members = _needed_members(self.body, [*(step.inputs[0] for step in reductions), *writes], known)
        with self.iterations_of_sweep() as iterations:
            points = []
            for iteration in iterations:
                number = iteration * self.team + self.member
                exists = k.inside(number, self.vectors)
                offset = k.clamp(number, self.vectors) * self.offset_lanes + Index.lane(self.offset_lanes)
                point = Point(self.tensors, Place(self.rows.shape, self.rows.position(self.row, offset)), lanes)
                if self.resident is not None:
                    point = self.resident.setdefault(iteration, point)
                point.values |= known
                point.evaluate(members)
                for step, reducer in zip(reductions, reducers, strict=True):
                    reducer.add(point.at(step.inputs[0], point.place(step.inputs[0])), offset, exists)
                points.append((point, exists))
            for point, exists in points if writes else ():
                with k.when(exists & self.row_exists):
                    point.store(writes)
        for step, reducer in zip(reductions, reducers, strict=True):
            known[step] = reducer.total(self.rows.along, self.team, self.stride)

    def write(self) -> Blueprint:
        k, body, sweeps = self.k, self.body, _sweeps(self.body)
        per_row = [step for step in body.members if step.size == self.rows.count]
        summary = Point(self.tensors, Place(self.rows.row_shape, self.row), self.row_lanes)
        for done in range(max(sweeps.values()) + 1):
            summary.evaluate(step for step in per_row if sweeps[step] == done)
            reductions = [step for step in per_row if isinstance(step.op, Reduce) and sweeps[step] == done + 1]
            writes = [step for step in body.writes if step not in per_row and sweeps[step] == done]
            if reductions or writes:
                self.sweep(reductions, writes, summary.values)
        if writes := [step for step in body.writes if step in per_row]:
            with k.when(self.row_exists & k.inside(self.member, 1)):
                summary.store(writes)
        return k.finish()


def write(body: Body, schedule: Schedule, capabilities: Capabilities, name: str) -> Blueprint:
    return _RowsKernel(body, schedule, capabilities, name).write()


def _order(body: Body, schedule: Schedule, capabilities: Capabilities) -> Hashable:
    rows = _Rows(body)
    return schedule, rows.along, rows.length == 1


FAMILY = Family(
    lambda root: root is not None and isinstance(root.op, Reduce), schedules, {"rows": write}, order=_order, tiered=True
)
