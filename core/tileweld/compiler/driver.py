"""From a graph to an Executable and its weights, and to another Executable when a run leaves float16's range.

It asks the device what only the device knows: its matrix layout, which kernels spill, and for the tuner how long they
take. It loads no weight and makes no Program.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from tileweld import fusion
from tileweld.blueprint.ir import Blueprint
from tileweld.compiler import observations
from tileweld.compiler.assembly import Assembly, Scheduler, assemble, bytes_of, weights_of
from tileweld.compiler.codegen import KernelCompiler, device_blueprint
from tileweld.compiler.observations import Observations
from tileweld.compiler.probe import fitted, warpgroups_fail
from tileweld.compiler.tuning.search import Tuner
from tileweld.compiler.tuning.store import TuningStore
from tileweld.errors import DeviceError, LimitError
from tileweld.executable import Executable, PackedWeight
from tileweld.fusion import Group, Plan
from tileweld.graph.tensor import Computation
from tileweld.kernels import Schedule
from tileweld.runtime import Device, Program
from tileweld.runtime.ranges import Faults, describe

#: Each overflow hides those after it. After so many compiles, all that is still watched stays in float32.
_MAX_ROUNDS = 8


class Compiled(NamedTuple):
    executable: Executable
    weights: list[PackedWeight]
    compilation: Compilation


def compile(
    computation: Computation,
    device: Device,
    *,
    precision: str | None = None,
    fuse: bool = True,
    cache: bool = True,
    scheduler: Scheduler | None = None,
    observed: Mapping[str, float] | None = None,
    on_weights: Callable[[list[PackedWeight], int], None] = lambda weights, size: None,
) -> Compiled:
    """`observed` stands in for the stored observations.

    `on_weights` gets the weights and their size. That is before the kernels are compiled, unless the tuner times those.
    """
    with KernelCompiler(device, cache) as compiler:
        compiler.submit(compiler.session.open)
        plan = fusion.plan(computation, device.capabilities, precision=precision, fuse=fuse)
        # A driver that fails on warpgroup instructions is fitted again without them.
        while True:
            compiler.device = fitted(compiler, plan)
            compilation = Compilation(plan, compiler.device, cache, observed)
            stored = replace(compilation.plan, constants=plan.constants)
            weights = weights_of(stored, compiler.device.capabilities)
            size, is_timed = bytes_of(weights), isinstance(scheduler, Tuner) and scheduler.mode != "off"
            if is_early := not is_timed and size <= (device.memory or size):
                on_weights(weights, size)
            try:
                compilation.assembly = assemble(stored, compiler, scheduler, size)
            except DeviceError:
                if not warpgroups_fail(compiler):
                    raise
            else:
                executable = compilation.assembly.executable
                has_warpgroups = any(each.schedule.kind == "squads" for each in executable.dispatches)
                if not has_warpgroups or not warpgroups_fail(compiler):
                    if not is_early:
                        on_weights(weights, size)
                    return Compiled(executable, weights, compilation)


def plan_of(program: Program) -> Plan:
    return cast(Compilation, program._widening.compilation).plan


class Compilation:
    """What a Program keeps, to compile again: its kernels' bodies, with no graph and no weights."""

    assembly: Assembly

    def __init__(self, plan: Plan, device: Device, cache: bool, observed: Mapping[str, float] | None = None) -> None:
        self.plan, self.device = replace(plan, constants={}), device
        self.revision, self.caches = 0, cache
        self._store = Observations() if cache and plan.half else None
        self._name = observations.file_name(plan, device)
        if observed is None:
            observed = self._store.load(self._name) if self._store else {}
        self._observed = dict(observed)
        self.tuning = TuningStore() if self._store else None
        #: Called after each `compile_again`.
        self.on_compiled: Callable[[Compilation], None] | None = None
        self._latest: Faults = {}
        self._lock = threading.Lock()
        if self._observed:
            self.plan = fusion.with_storage(self.plan, device.capabilities, self._observed)

    @property
    def recipes(self) -> list[tuple[Group, Schedule]]:
        return self.assembly.recipes

    @property
    def observations(self) -> tuple[str | None, dict[str, float]]:
        """The name of their file, if they are stored, and the sizes."""
        return self._name if self._store else None, dict(self._observed)

    @property
    def blueprints(self) -> list[Callable[[], Blueprint]]:
        return [partial(device_blueprint, *recipe, self.device) for recipe in self.assembly.recipes]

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

    def compile_again(self, old: Executable) -> Executable:
        with self._lock, KernelCompiler(self.device, self._store is not None) as compiler:
            kept = {replace(group.body, in_place=()): schedule for group, schedule in self.assembly.recipes}

            def scheduler(plan: Plan, device: Device) -> list[Schedule | None]:
                stored = Tuner("off", self.tuning)(plan, device)
                return [kept.get(group.body, tuned) for group, tuned in zip(plan.groups, stored, strict=True)]

            try:
                plan = fusion.with_storage(self.plan, self.device.capabilities, self._observed)
                self.assembly = assemble(plan, compiler, scheduler, old.memory.weights)
            except LimitError as error:
                raise LimitError(f"{describe(self._latest)}, and float32 doesn't fit the device. {error}") from None
            self.plan = plan
            if self.on_compiled:
                self.on_compiled(self)
            return self.assembly.executable
