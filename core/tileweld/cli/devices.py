"""tileweld devices"""

from __future__ import annotations

import contextlib

import click

from tileweld.cli import options
from tileweld.cli.output import amount, device_json, say, say_json, table
from tileweld.compiler.fingerprint import describe
from tileweld.errors import BackendUnavailable, TileweldError
from tileweld.runtime.selection import devices, probe, registry, select


@click.command()
@click.option("--backend", metavar="NAME", help="List only this backend's devices.")
@options.device
@options.as_json
def command(backend: str | None, device: str | None, as_json: bool) -> int:
    """List the devices of every backend. A star marks the one that a run would use."""
    found = devices(backend)
    chosen = None
    with contextlib.suppress(*([TileweldError] if device is None else [])):
        chosen = select(backend, device)
    others = registry().backends if backend in (None, "auto") else {}
    missing = {name: error for name, one in others.items() if isinstance(error := probe(one), BackendUnavailable)}
    if as_json:
        say_json(
            {
                "devices": [
                    device_json(one)
                    | {"selected": one is chosen, "memory": one.memory, "capabilities": describe(one.capabilities)}
                    for one in found
                ],
                "unavailable": [{"backend": n, "reason": e.reason, "remedy": e.remedy} for n, e in missing.items()],
                "plugin_problems": [str(problem) for problem in registry().problems],
            }
        )
        return 0 if found else 1
    if found:
        rows = [
            (
                "*" * (one is chosen),
                number,
                one.backend,
                one.name,
                "software" if one.software else "GPU",
                amount(one.memory) if one.memory else "",
                one.driver,
            )
            for number, one in enumerate(found)
        ]
        table(("", ">#", "backend", "device", "kind", ">memory", "driver"), rows)
    for name, error in missing.items():
        say(f"{name} is unavailable: {error}")
    return 0 if found else 1
