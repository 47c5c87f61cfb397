"""Loads a Program from the program cache, and compiles its graph only for what the record can't answer."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tileweld.compiler import plain
from tileweld.compiler.cache import KernelCache
from tileweld.compiler.observations import Observations
from tileweld.compiler.programs import Compiled, ProgramCache
from tileweld.errors import DeviceError, TileweldError
from tileweld.executable import Code, Executable, Watch
from tileweld.runtime import Device, Program
from tileweld.runtime.feeds import as_bytes
from tileweld.runtime.loading import Loaded, thread_count
from tileweld.runtime.ranges import Faults
from tileweld.runtime.session import Built, Weight

if TYPE_CHECKING:
    from tileweld.blueprint.ir import Blueprint
    from tileweld.compiler import driver
    from tileweld.fusion import Plan

#: Compiles the graph with `driver.compile`'s further options.
Recompile = Callable[..., "driver.Compiled"]


def restore(record: Compiled, device: Device, recompile: Recompile) -> Program | None:
    """None if a kernel or a weight is missing or damaged, or the driver refuses one."""
    session, programs, kernels = device._session(), ProgramCache(), KernelCache()

    def kernel(code: Code) -> Built | None:
        entry = kernels.load(code.key)
        return None if entry is None else session.kernel(code, entry.binary)

    def weight(digest: bytes) -> Weight | None:
        if (alive := session.weights.get(digest)) is not None and programs.has_weight(digest):
            return alive
        data = programs.load_weight(digest)
        return None if data is None else session.weight(data, digest)

    codes = {each.code.key: each.code for each in record.executable.dispatches}
    large = [digest for digest in dict.fromkeys(record.weights) if digest not in record.small]
    try:
        with (
            ThreadPoolExecutor(thread_count(), "tileweld") as builders,
            ThreadPoolExecutor(thread_count(), "tileweld") as readers,
        ):
            building, reading = builders.map(kernel, codes.values()), readers.map(weight, large)
            small = {key: session.weight(np.frombuffer(data, np.uint8), key) for key, data in record.small.items()}
            built, weights = [*building], dict[bytes, Any](zip(large, reading, strict=True)) | small
    except (DeviceError, MemoryError):
        return None
    if None in built or None in weights.values():
        return None
    dispatches = tuple(replace(each, from_cache=True) for each in record.executable.dispatches)
    executable = replace(record.executable, dispatches=dispatches)
    loaded = Loaded(session, executable, [weights[digest] for digest in record.weights])
    return Program(device, loaded, Restored(record._replace(small={}), device, recompile))


class Restored:
    """Stands in for a `Compilation`, until one is needed."""

    caches = True

    def __init__(self, record: Compiled, device: Device, recompile: Recompile) -> None:
        self._record, self._recompile = record, recompile
        is_same = record.capabilities == device.capabilities
        self.device = device if is_same else device.with_capabilities(record.capabilities)
        self._compilation: driver.Compilation | None = None
        #: What runs have met before there was a Compilation to tell.
        self._faults: dict[Watch, float] = {}
        # A run reports faults while it holds the session's lock, which compiling needs. So it never waits for that.
        self._lock, self._compiling = threading.Lock(), threading.Lock()

    @property
    def revision(self) -> int:
        return self._compilation.revision if self._compilation else int(bool(self._faults))

    @property
    def plan(self) -> Plan:
        return self._whole().plan

    @property
    def recipes(self) -> Any:
        if self._record.recipes and not self.revision:
            return self._stored_recipes
        return self._whole().recipes

    @functools.cached_property
    def _stored_recipes(self) -> Any:
        return plain.decode(self._record.recipes)

    @property
    def blueprints(self) -> list[Callable[[], Blueprint]]:
        if self._compilation:
            return self._compilation.blueprints
        return [functools.partial(self._blueprint, number) for number in range(len(self._record.schedules))]

    def _blueprint(self, number: int) -> Blueprint:
        self._whole()
        return self._first_blueprints[number]()

    def learn(self, faults: Faults) -> bool:
        with self._lock:
            if self._compilation:
                return self._compilation.learn(faults)
            known = self._record.observed.keys() | {watch.fingerprint for watch in self._faults}
            new = {watch: size for watch, size in faults.items() if watch.fingerprint not in known}
            self._faults |= new
            if new and self._record.observations:
                Observations().save(self._record.observations, {watch.fingerprint: x for watch, x in new.items()})
            return bool(new)

    def compile_again(self, old: Executable) -> Executable:
        return self._whole().compile_again(old)

    def _whole(self) -> driver.Compilation:
        with self._compiling:
            if self._compilation is None:
                compilation = self._compiled_as_before()
                self._first_blueprints = compilation.blueprints
                with self._lock:
                    compilation.learn(self._faults)
                    self._compilation = compilation
                del self._recompile  # It holds the model's weights.
            return self._compilation

    def _compiled_as_before(self) -> driver.Compilation:
        """Tuning results and float16 decisions that have come since don't count."""
        record = self._record

        def scheduler(plan: Plan, _: Device) -> Any:
            return record.schedules if len(record.schedules) == len(plan.groups) else [None] * len(plan.groups)

        _, weights, compilation = self._recompile(scheduler=scheduler, observed=record.observed)
        is_same = len(compilation.recipes) == len(record.schedules)
        if is_same and record.executable.watches:  # Its next Executable will bind the weights that were loaded.
            digests = (hashlib.sha256(as_bytes(packing.pack(values)).data).digest() for values, packing in weights)
            is_same = tuple(digests) == record.weights
        if not is_same:
            raise TileweldError(
                "The model now compiles to another Program than the cached one. Run `tileweld cache clear`"
            )
        return compilation
