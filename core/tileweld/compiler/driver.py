"""From a graph to a Program. Opening the device, packing weights and building kernels all overlap with lowering."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import numpy as np

from tileweld import fusion, kernels
from tileweld.blueprint.capabilities import Capabilities
from tileweld.compiler.codegen import KernelCompiler, device_blueprint
from tileweld.compiler.memory import MemoryPlan, plan_memory
from tileweld.errors import DeviceError, LimitError
from tileweld.executable import Dispatch, Executable, Memory, Port, Slot, padded
from tileweld.fusion import Body, Edge, Group, Plan
from tileweld.graph import Graph
from tileweld.graph.tensor import Array, Computation
from tileweld.kernels import Layout, Schedule
from tileweld.progress import progress
from tileweld.runtime import Device, Kernel, Program
from tileweld.runtime.feeds import as_bytes
from tileweld.runtime.loading import Loaded
from tileweld.runtime.session import Built, Session, Weight

#: Gives a schedule for each of a plan's groups. For None, or one that isn't valid, the default is used.
Scheduler = Callable[[Plan, Device], Sequence[Schedule | None]]
#: A constant, as some kernel wants it to lie in memory.
Packed = tuple[Edge, Layout]

_SAMPLES = 251  # A prime, so that the samples seldom all fall in one column.


def compile(
    graph: Graph | Computation,
    device: Device,
    *,
    precision: str | None = None,
    fuse: bool = True,
    cache: bool = True,
    scheduler: Scheduler | None = None,
) -> Program:
    computation = graph if isinstance(graph, Computation) else graph.computation()
    try:
        with KernelCompiler(device, cache) as compiler:
            compiler.submit(compiler.session.open)
            plan = fusion.plan(computation, device.capabilities, precision=precision, fuse=fuse)
            loaded = _load(plan, compiler, scheduler)
            return Program(device, compiler.session, loaded, replace(plan, constants={}))
    except MemoryError as error:
        raise DeviceError("The host ran out of memory while compiling. Free some, or use a smaller graph") from error


def usable_schedule(group: Group, wanted: Schedule | None, capabilities: Capabilities) -> Schedule:
    if wanted is not None and kernels.is_valid(group.body, wanted, capabilities):
        return wanted
    return kernels.default_schedule(group.body, capabilities)


def _load(plan: Plan, compiler: KernelCompiler, scheduler: Scheduler | None) -> Loaded:
    device, layout = compiler.device, plan_memory(plan)
    packed, slots = _number_weights(layout, device.capabilities)
    # Equal weights will share a buffer, and a sample of each tells near enough which those are.
    distinct = {(how, edge.shape, _sample(plan.constants[edge])): how.nbytes(edge.shape) for edge, how in packed}
    memory = _memory(plan, layout, sum(map(padded, distinct.values())))
    if device.memory and memory.total > device.memory:
        raise LimitError(
            f"The graph needs {memory.total:,} bytes, and {device} has {device.memory:,}. "
            "Use a smaller batch, or precision='float16'"
        )
    wanted = scheduler(plan, device) if scheduler else [None] * len(plan.groups)
    # One task for many weights would hold up the builds, and one for each would swamp a graph of tiny constants.
    count = max(1, compiler.workers // 2)
    uploads = [compiler.submit(_upload, packed[n::count], plan, compiler.session) for n in range(count)]
    built = _build([placement.group for placement in layout.placements], wanted, compiler)
    weights = [uploads[n % count].result()[n // count] for n in range(len(packed))]

    dispatches, reports = [], []
    for placement, bound, (schedule, kernel, cached) in zip(layout.placements, slots, built, strict=True):
        group, code = placement.group, kernel.code
        dispatches.append(
            Dispatch(code, bound, placement.waits, group.name, group.ops, group.traffic, group.body.flops)
        )
        source, blueprint = (
            partial(device._backend.source, code.text),
            partial(device_blueprint, group, schedule, device),
        )
        reports.append(Kernel(group.name, group.ops, cached, schedule, source, blueprint))
    memory = replace(memory, weights=sum(weight.size for weight in set(weights)))
    return Loaded(
        compiler.session, Executable(*_ports(plan), tuple(dispatches), layout.scratch, memory), weights, reports
    )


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
    return [session.weight(as_bytes(layout.pack(plan.constants[edge]))) for edge, layout in packed]


def _build(
    groups: Sequence[Group], wanted: Sequence[Schedule | None], compiler: KernelCompiler
) -> list[tuple[Schedule, Built, bool]]:
    """Gives each group's schedule and kernel, and whether the program cache had that. Equal ones are built once."""
    recipes = [(group.body, schedule) for group, schedule in zip(groups, wanted, strict=True)]
    firsts = dict(zip(reversed(recipes), reversed(groups), strict=True))
    started: dict[tuple[Body, Schedule | None], tuple[Schedule, Future[tuple[Built, bool]]]] = {}
    with progress("Compiling", 2 * len(firsts)) as bar:
        # The heaviest first, since a driver tends to take longest over them.
        for recipe, group in sorted(firsts.items(), key=lambda item: -item[1].body.flops):
            schedule = usable_schedule(group, recipe[1], compiler.device.capabilities)
            started[recipe] = schedule, compiler.build(group, schedule)
            bar.show(len(started), group.name)
        for done, (recipe, (_, future)) in enumerate(started.items()):
            bar.show(len(started) + done, firsts[recipe].name)
            future.result()
    return [(schedule, *future.result()) for schedule, future in map(started.__getitem__, recipes)]


def _ports(plan: Plan) -> tuple[tuple[Port, ...], tuple[Port, ...], tuple[Port, ...]]:
    read = {edge for group in plan.groups for edge in group.reads}

    def port(name: str, edge: Edge, shown: np.dtype, moved: bool = True) -> Port:
        return Port(name, edge.shape, edge.dtype, shown, edge.size * edge.dtype.itemsize * moved)

    return (
        tuple(port(name, edge, edge.dtype, edge in read) for name, edge in plan.inputs.items()),
        tuple(port(name, edge, plan.host_types.get(name, edge.dtype)) for name, edge in plan.outputs.items()),
        tuple(port(message, edge, edge.dtype) for edge, message in plan.checks),
    )


def _memory(plan: Plan, layout: MemoryPlan, weights: int) -> Memory:
    inputs, outputs = (
        sum(padded(edge.size * edge.dtype.itemsize) for edge in edges) for edges in (plan.inputs.values(), plan.results)
    )
    return Memory(weights, sum(layout.scratch), inputs, outputs, layout.largest_live_set)
