"""From a graph to a Program, and back to the compiler when a run leaves float16's range."""

from __future__ import annotations

import threading
from dataclasses import replace

from tileweld import fusion
from tileweld.compiler import observations
from tileweld.compiler.assembly import Scheduler, assemble
from tileweld.compiler.codegen import KernelCompiler
from tileweld.compiler.observations import Observations
from tileweld.compiler.probe import fitted, warpgroups_fail
from tileweld.compiler.tuning.search import Tuner
from tileweld.compiler.tuning.store import TuningStore
from tileweld.errors import DeviceError, LimitError
from tileweld.fusion import Plan
from tileweld.graph import Graph
from tileweld.graph.tensor import Computation
from tileweld.kernels import Schedule
from tileweld.runtime import Device, Program
from tileweld.runtime.loading import Loaded
from tileweld.runtime.ranges import Faults, describe

#: Each overflow hides those after it. After so many compiles, all that is still watched stays in float32.
_MAX_ROUNDS = 8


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
            while True:
                compiler.device = fitted(compiler, plan)
                compilation = Compilation(plan, compiler.device, cache)
                try:
                    loaded = assemble(replace(compilation.plan, constants=plan.constants), compiler, scheduler)
                except DeviceError:
                    if not warpgroups_fail(compiler):
                        raise
                else:
                    if all(kernel.schedule.kind != "squads" for kernel in loaded.kernels) or not warpgroups_fail(
                        compiler
                    ):
                        return Program(device, compiler.session, loaded, compilation)
    except MemoryError as error:
        raise DeviceError("The host ran out of memory while compiling. Free some, or use a smaller graph") from error


def plan_of(program: Program) -> Plan:
    assert isinstance(program._compilation, Compilation)
    return program._compilation.plan


class Compilation:
    """What a Program keeps, to compile again: its kernels' bodies, with no graph and no weights."""

    def __init__(self, plan: Plan, device: Device, cache: bool) -> None:
        self.plan, self.device = replace(plan, constants={}), device
        self.revision = 0
        self._store = Observations() if cache and plan.half else None
        self._name = observations.file_name(plan, device)
        self._observed = self._store.load(self._name) if self._store else {}
        self._latest: Faults = {}
        self._lock = threading.Lock()
        if self._observed:
            self.plan = fusion.with_storage(self.plan, device.capabilities, self._observed)

    def learn(self, faults: Faults) -> bool:
        with self._lock:
            new = {watch.fingerprint: size for watch, size in faults.items() if watch.fingerprint not in self._observed}
            if not new:
                return False
            if self.revision + 1 >= _MAX_ROUNDS:
                new = {fingerprint: 1.0 for group in self.plan.groups for _, fingerprint in group.range_checked} | new
            self._observed |= new
            self._latest, self.revision = faults, self.revision + 1
            if self._store:
                self._store.save(self._name, self._observed)
            return True

    def compile_again(self, old: Loaded) -> Loaded:
        with self._lock, KernelCompiler(self.device, self._store is not None) as compiler:
            kept = {group.body: kernel.schedule for group, kernel in zip(self.plan.groups, old.kernels, strict=True)}

            def scheduler(plan: Plan, device: Device) -> list[Schedule | None]:
                stored = Tuner("off", TuningStore() if self._store else None)(plan, device)
                return [kept.get(group.body, tuned) for group, tuned in zip(plan.groups, stored, strict=True)]

            try:
                plan = fusion.with_storage(self.plan, self.device.capabilities, self._observed)
                loaded = assemble(plan, compiler, scheduler, old.weights)
            except LimitError as error:
                raise LimitError(f"{describe(self._latest)}, and float32 doesn't fit the device. {error}") from None
            self.plan = plan
            return loaded
