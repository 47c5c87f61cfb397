"""Switches hide some of a device's capabilities, so that any device can test the core's stand-ins for them."""

from collections.abc import Callable
from dataclasses import replace

from tileweld.blueprint.capabilities import Capabilities
from tileweld.errors import TileweldError


def _without_layout(c: Capabilities) -> Capabilities:
    """As on RDNA 3 and Arc, where no probe finds one."""
    return replace(c, fragment_layout=None, hides_layout=c.fragment_access, squad_memory=0)


def _without_fragments(c: Capabilities) -> Capabilities:
    return replace(c, fragments=(), fragment_access=False, fragment_scaling=False, fragment_layout=None, squad_memory=0)


def _without_subgroups(c: Capabilities) -> Capabilities:
    return replace(_without_fragments(c), subgroup_size=0)


def _minimal(c: Capabilities) -> Capabilities:
    return Capabilities(
        compute_units=c.compute_units,
        max_groups=c.max_groups,
        max_buffers=c.max_buffers,
        max_buffer_bytes=c.max_buffer_bytes,
        max_iterations=c.max_iterations,
        max_launches=c.max_launches,
        reassociates=c.reassociates,
    )


def _as_gpu(c: Capabilities) -> Capabilities:
    """The fields that only steer schedules, as a large GPU states them."""
    if c.kind == "gpu":
        return c
    return replace(c, kind="gpu", compute_units=132, lockstep=c.subgroup_size or 32, unit_memory=228 * 1024)


SWITCHES: dict[str, Callable[[Capabilities], Capabilities]] = {
    "native": lambda c: c,
    "gpu": _as_gpu,
    "minimal": _minimal,
    "no-vectors": lambda c: replace(_without_fragments(c), vector_width=1, async_copy=False),
    "no-narrow-storage": lambda c: replace(c, narrow_storage=False),
    "no-half-conversion": lambda c: replace(c, half_conversion=False),
    "no-dot4": lambda c: replace(c, dot4=False, dot2=False),
    "no-functions": lambda c: replace(c, functions=frozenset()),
    "no-subgroups": _without_subgroups,
    "no-fragments": _without_fragments,
    "no-layout": _without_layout,
    "no-squads": lambda c: replace(c, squad_memory=0),
    "no-async-copy": lambda c: replace(c, async_copy=False),
    "no-workgroups": lambda c: replace(_without_subgroups(c), max_workgroup=1, workgroup_memory=0, async_copy=False),
    "no-live-sizes": lambda c: replace(c, live_sizes=False),
    "few-buffers": lambda c: replace(c, max_buffers=4),
}

#: Only a GPU's schedules use these capabilities, so switching them off alone shows nothing on a CPU.
_GPU_ONLY = ("no-subgroups", "no-fragments", "no-layout", "no-async-copy", "no-dot4")


def switched(capabilities: Capabilities, switch: str) -> Capabilities:
    """Applies one switch, or several joined by "+"."""
    for name in switch.split("+"):
        if name not in SWITCHES:
            raise TileweldError(f"There is no switch {name!r}. Choose from {', '.join(SWITCHES)}, or join them with +")
        capabilities = SWITCHES[name](capabilities)
    return capabilities


def each_switch(capabilities: Capabilities) -> list[str]:
    """Lists "native", and the switches that make a difference to this device."""
    distinct: dict[Capabilities, str] = {}
    for switch in (*SWITCHES, *(f"gpu+{name}" for name in _GPU_ONLY)):
        distinct.setdefault(switched(capabilities, switch), switch)
    return list(distinct.values())
