"""From a plan to an Executable on a device. Packing weights and building kernels overlap with lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain

import numpy as np

from tileweld import kernels
from tileweld.blueprint.capabilities import Capabilities
from tileweld.compiler import spills
from tileweld.compiler.codegen import KernelCompiler, device_blueprint
from tileweld.compiler.memory import MemoryPlan, plan_memory
from tileweld.errors import LimitError
from tileweld.executable import Dispatch, Executable, Memory, Port, Slot, Watch, padded
from tileweld.fusion import Body, Edge, Group, Plan
from tileweld.fusion.body import Parameter, Underflow
from tileweld.graph.tensor import Array
from tileweld.kernels import ConstantLayout, Schedule
from tileweld.progress import progress
from tileweld.runtime import Device, Kernel
from tileweld.runtime.loading import Loaded
from tileweld.runtime.session import Built, Session, Weight

#: Gives a schedule for each of a plan's groups. For None, or one that isn't valid, the default is used.
Scheduler = Callable[[Plan, Device], Sequence[Schedule | None]]
#: A constant, as some kernel wants it to lie in memory.
Packed = tuple[Edge, ConstantLayout]

_SAMPLES = 251  # A prime, so that the samples seldom all fall in one column.


def usable_schedule(group: Group, wanted: Schedule | None, capabilities: Capabilities) -> Schedule:
    if wanted is not None and kernels.is_valid(group.body, wanted, capabilities):
        return wanted
    return kernels.default_schedule(group.body, capabilities)


def assemble(
    plan: Plan, compiler: KernelCompiler, scheduler: Scheduler | None, weights: Sequence[Weight] | None = None
) -> Loaded:
    """Without `weights`, from an earlier assembly of the same kernels, it uploads the plan's constants."""
    device, layout, watches = compiler.device, plan_memory(plan), _watches(plan)
    packed, slots = _number_weights(layout, device.capabilities)
    if weights is None:
        # Equal weights will share a buffer, and a sample of each tells near enough which those are.
        distinct = {(how, edge.shape, _sample(plan.constants[edge])): how.nbytes(edge.shape) for edge, how in packed}
        sizes = list(distinct.values())
    else:
        sizes = [weight.size for weight in set(weights)]
    if device.memory and (total := _memory(plan, layout, sizes, watches).total) > device.memory:
        raise LimitError(
            f"The graph needs {total:,} bytes, and {device} has {device.memory:,}. "
            f"Use a smaller batch{'' if plan.half else ', or precision=' + repr('float16')}"
        )
    wanted = scheduler(plan, device) if scheduler else [None] * len(plan.groups)
    # One task for many weights would hold up the builds, and one for each would swamp a graph of tiny constants.
    count = max(1, compiler.workers // 2) if weights is None else 0
    uploads = [compiler.submit(_upload, packed[n::count], plan, compiler.session) for n in range(count)]
    built = _build([placement.group for placement in layout.placements], wanted, compiler)
    if weights is None:
        weights = [uploads[n % count].result()[n // count] for n in range(len(packed))]

    dispatches, reports, reporting, word = [], [], False, 0
    for placement, bound, watched, (schedule, kernel, cached) in zip(
        layout.placements, slots, watches, built, strict=True
    ):
        group, code = placement.group, kernel.code
        if watched:
            bound += (Slot("offset", word), Slot("result", len(plan.results)))
            word += len(watched)
        # The report is one buffer, so two launches that write it have a barrier between them.
        waits = placement.waits or (reporting and bool(watched))
        reporting = bool(watched) or (reporting and not waits)
        dispatches.append(Dispatch(code, bound, waits, group.name, group.ops, group.traffic, group.body.flops))
        source, blueprint = (
            partial(device._backend.source, code.text),
            partial(device_blueprint, group, schedule, device),
        )
        reports.append(Kernel(group.name, group.ops, cached, schedule, source, blueprint))
    memory = _memory(plan, layout, [weight.size for weight in set(weights)], watches)
    executable = Executable(
        *_ports(plan), tuple(dispatches), layout.scratch, memory, tuple(chain(*watches)), plan.appends
    )
    return Loaded(compiler.session, executable, weights, reports)


def _watches(plan: Plan) -> list[list[Watch]]:
    """Lays out the report, launch by launch."""
    watches, writers = list[list[Watch]](), {edge: at for at, group in enumerate(plan.groups) for edge in group.writes}
    for number, group in enumerate(plan.groups):
        watches.append([])
        for guard, (label, fingerprint) in zip(group.body.range_checks, group.range_checked, strict=True):
            # A stored tensor is guarded by a kernel that reads it, and named by the one that wrote it.
            op = group.body.steps[guard.step].op
            maker = writers.get(group.reads[op.index], number) if isinstance(op, Parameter) else number
            name = f"{label} (kernel {maker}, {plan.groups[maker].name})"
            watches[-1].append(Watch(name, fingerprint, isinstance(guard, Underflow)))
    return watches


def _number_weights(layout: MemoryPlan, capabilities: Capabilities) -> tuple[list[Packed], list[tuple[Slot, ...]]]:
    """Lists the weights, and gives each launch's slots with their numbers in that list."""
    numbers: dict[Packed, int] = {}

    def numbered(group: Group, read: int) -> Slot:
        packed = group.reads[read], kernels.layout(group.body, capabilities, read)
        return Slot("weight", numbers.setdefault(packed, len(numbers)))

    slots = [
        tuple(numbered(placement.group, slot.number) if slot.kind == "weight" else slot for slot in placement.slots)
        for placement in layout.placements
    ]
    return list(numbers), slots


def _sample(values: Array) -> bytes:
    return np.asarray(values.flat[:: values.size // _SAMPLES + 1]).tobytes()


def _upload(packed: Sequence[Packed], plan: Plan, session: Session) -> list[Weight]:
    return [session.packed(plan.constants[edge], layout, layout.pack) for edge, layout in packed]


def _build(groups: Sequence[Group], wanted: Sequence[Schedule | None], compiler: KernelCompiler) -> list[spills.Choice]:
    """Equal kernels are built once."""
    recipes = [(group.body, schedule) for group, schedule in zip(groups, wanted, strict=True)]
    firsts = dict(zip(reversed(recipes), reversed(groups), strict=True))
    started: dict[tuple[Body, Schedule | None], tuple[Schedule, bool, Future[tuple[Built, bool]]]] = {}
    chosen: dict[tuple[Body, Schedule | None], spills.Choice] = {}
    with progress("Compiling", 2 * len(firsts)) as bar:
        # The heaviest first, since a driver tends to take longest over them.
        for recipe, group in sorted(firsts.items(), key=lambda item: -item[1].body.flops):
            schedule, final = recipe[1], True
            if schedule is None or not kernels.is_valid(group.body, schedule, compiler.device.capabilities):
                schedule, final = spills.default_schedule(group, compiler)
            started[recipe] = schedule, final, compiler.build(group, schedule)
            bar.show(len(started), group.name)
        for recipe, (schedule, final, future) in started.items():
            bar.show(len(started) + len(chosen), firsts[recipe].name)
            chosen[recipe] = choice = schedule, *future.result()
            if choice[1].spills and not final:
                chosen[recipe] = spills.step_down(firsts[recipe], choice, compiler)
    return [chosen[recipe] for recipe in recipes]


def _ports(plan: Plan) -> tuple[tuple[Port, ...], tuple[Port, ...], tuple[Port, ...]]:
    read = {edge for group in plan.groups for edge in group.reads}

    def port(name: str, edge: Edge, shown: np.dtype, moved: bool = True) -> Port:
        return Port(name, edge.shape, edge.dtype, shown, edge.size * edge.dtype.itemsize * moved)

    return (
        tuple(
            port(name, edge, plan.input_types.get(name, edge.dtype), edge in read) for name, edge in plan.inputs.items()
        ),
        tuple(port(name, edge, plan.host_types.get(name, edge.dtype)) for name, edge in plan.outputs.items()),
        tuple(port(message, edge, edge.dtype) for edge, message in plan.checks),
    )


def _memory(plan: Plan, layout: MemoryPlan, weights: Sequence[int], watches: Sequence[Sequence[Watch]]) -> Memory:
    own = [edge for at, edge in enumerate(plan.results) if at not in dict(plan.appends)]
    inputs, outputs = (sum(padded(x.size * x.dtype.itemsize) for x in edges) for edges in (plan.inputs.values(), own))
    if counts := [len(watched) for watched in watches if watched]:
        weights, outputs = [*weights, *[4] * len(counts)], outputs + padded(4 * sum(counts))
    return Memory(sum(map(padded, weights)), sum(layout.scratch), inputs, outputs, layout.largest_live_set)
