"""tileweld bench"""

from __future__ import annotations

import statistics
import time
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import click

from tileweld.cli import options, rivals
from tileweld.cli.models import inputs_and_shapes, made_up, open_model, with_small_integers
from tileweld.cli.output import amount, counted, device_json, device_line, duration, note, say, say_json, table
from tileweld.cli.stopwatch import samples, ways_to_run
from tileweld.executable import Memory
from tileweld.runtime import Device
from tileweld.runtime.report import Row
from tileweld.runtime.selection import devices


@click.command()
@options.model
@options.shapes
@options.tune
@options.no_cache
@click.option("--repeats", type=click.IntRange(min=1), default=10, show_default=True, help="Runs for each median.")
@click.option(
    "--compare/--no-compare",
    default=None,
    help="Time the device's other backends too, and say if one is faster. Default: on a GPU.",
)
def command(
    model: Path,
    inputs: tuple[str, ...],
    backend: str | None,
    device: str | None,
    precision: str | None,
    no_fuse: bool,
    as_json: bool,
    shapes: tuple[str, ...],
    dims: tuple[str, ...],
    tune: str,
    no_cache: bool,
    repeats: int,
    compare: bool | None,
) -> None:
    """Time an ONNX MODEL, kernel by kernel. Inputs that aren't given get seeded random values."""
    start = time.perf_counter()
    how: dict[str, Any] = {"precision": precision, "fuse": not no_fuse, "cache": not no_cache}
    loaded, chosen = open_model(model, backend, device, tune=tune, **how)
    given, others = inputs_and_shapes(loaded, inputs, shapes, dims)
    if not loaded._has_breaks:
        loaded.specialize(*with_small_integers(loaded, given, others))
    feeds = made_up(loaded, given, others)
    stages = [(stage.program, stage.feeds) for stage in loaded._recorded(feeds)[1] if stage.program is not None]
    first = time.perf_counter() - start

    profiles = [program.profile(own, repeats=repeats) for program, own in stages]
    profile, seconds = [row for rows in profiles for row in rows], sum(rows.seconds for rows in profiles)
    memory = Memory(*(sum(getattr(program.memory, f.name) for program, _ in stages) for f in fields(Memory)))
    ways = ways_to_run(loaded, chosen, feeds)
    medians = {way: statistics.median(samples(work, repeats)) for way, work in ways.items()}
    times = {"device_seconds": seconds, **medians, "first_result_seconds": first}
    if not as_json:
        _print(chosen, profile, times, memory)
    found = []
    if not chosen.software if compare is None else compare:
        place = rivals.DeviceIdentity.of(chosen, devices(chosen.backend))
        # The others need its memory, and must not have its context's help.
        loaded.close()
        chosen.close()
        # Another backend may have all its kernels still to compile.
        patience = 120 + 10 * first + 100 * sum(medians.values())
        found = rivals.compare(rivals.TimingJob(model, how, feeds, place, patience), chosen.backend, times)
    for line in rivals.advice(found, times):
        note(line)
    if as_json:
        rows = [
            asdict(row) | {"bytes_per_second": row.bytes_per_second, "flops_per_second": row.flops_per_second}
            for row in profile
        ]
        report = {"device": device_json(chosen), **times, "memory": asdict(memory), "kernels": rows}
        say_json(report | {"other_backends": found})


def _print(chosen: Device, profile: list[Row], times: dict[str, float], memory: Memory) -> None:
    say(device_line(chosen))
    total = sum(row.seconds for row in profile) or 1.0
    table(
        (">#", "kernel", ">time", ">share", ">GB/s", ">GFLOP/s"),
        [
            (
                number,
                row.name,
                duration(row.seconds),
                f"{row.seconds / total:.1%}",
                f"{row.bytes_per_second / 1e9:.1f}",
                f"{row.flops_per_second / 1e9:.1f}",
            )
            for number, row in enumerate(profile)
        ],
    )
    say()
    say(f"Device time of {counted(len(profile), 'kernel')}: {duration(times['device_seconds'])}")
    say(f"Wall clock, data on the device: {duration(times['resident_seconds'])}")
    say(f"Wall clock, host to host: {duration(times['host_to_host_seconds'])}")
    say(f"File to first result: {duration(times['first_result_seconds'])}")
    say(f"Device memory: {amount(memory.total)}, of which weights take {amount(memory.weights)}")
