"""Where a driver reports that a default kernel spills, steps down to a smaller schedule, and remembers that."""

from __future__ import annotations

import contextlib
import json

from tileweld import kernels
from tileweld.compiler.cache import Entry
from tileweld.compiler.codegen import KernelCompiler
from tileweld.errors import DeviceError
from tileweld.fusion import Group
from tileweld.kernels import Schedule
from tileweld.runtime.session import Built

#: A kernel, its schedule, and whether the program cache had it.
Choice = tuple[Schedule, Built, bool]

#: Each costs a compile.
_MOST_STEPS = 6


def _key(group: Group, compiler: KernelCompiler) -> str:
    return compiler.key(group.body.text, "default", group.body.tier)


def was_stepped_down(group: Group, compiler: KernelCompiler) -> bool:
    """In this process."""
    return _key(group, compiler) in compiler.session.probed


def default_schedule(group: Group, compiler: KernelCompiler) -> tuple[Schedule, bool]:
    """Also tells whether it was stepped down to before."""
    key = _key(group, compiler)
    if schedule := compiler.session.probed.get(key):
        return schedule, True
    if compiler.cache and (entry := compiler.cache.load(key)):
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            return Schedule.from_json(json.loads(entry.code)), True
    return kernels.default_schedule(group.body, compiler.device.capabilities), False


def step_down(group: Group, choice: Choice, compiler: KernelCompiler) -> Choice:
    """Gives the first that doesn't spill, or else the one that spills least."""
    tried, schedule = [choice], choice[0]
    while tried[-1][1].spills and len(tried) <= _MOST_STEPS:
        if not (smaller := kernels.smaller_schedule(group.body, schedule, compiler.device.capabilities)):
            break
        try:
            tried.append((schedule := smaller, *compiler.build(group, smaller).result()))
        except DeviceError:
            break
    schedule, built, _ = best = min(tried, key=lambda each: each[1].spills)
    compiler.session.probed[key := _key(group, compiler)] = schedule
    if compiler.cache:
        compiler.cache.save(Entry(key, built.code.signature, json.dumps(schedule.to_json()).encode(), None))
    return best
