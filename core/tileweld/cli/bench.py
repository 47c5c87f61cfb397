"""tileweld bench"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path

import click

from tileweld.cli import options
from tileweld.cli.models import inputs_and_shapes, made_up, open_model
from tileweld.cli.output import amount, counted, device_json, device_line, duration, say, say_json, table
from tileweld.executable import Memory
from tileweld.frontends.onnx.types import carrier


@click.command()
@options.model
@options.shapes
@options.tune
@options.no_cache
@click.option("--repeats", type=click.IntRange(min=1), default=10, show_default=True, help="Runs for each median.")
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
) -> None:
    """Time an ONNX MODEL, kernel by kernel. Inputs that aren't given get seeded random values."""
    start = time.perf_counter()
    loaded, chosen = open_model(
        model, backend, device, precision=precision, fuse=not no_fuse, tune=tune, cache=not no_cache
    )
    given, others = inputs_and_shapes(loaded, inputs, shapes, dims)
    if loaded._runner is None:
        loaded.specialize(given, others)
    feeds = made_up(loaded, given, others)
    stages = [(stage.program, stage.feeds) for stage in loaded._traced(feeds)[1] if stage.program is not None]
    first = time.perf_counter() - start

    profiles = [program.profile(own, repeats=repeats) for program, own in stages]
    profile, seconds = [row for rows in profiles for row in rows], sum(rows.seconds for rows in profiles)
    memory = Memory(*(sum(getattr(program.memory, f.name) for program, _ in stages) for f in fields(Memory)))
    # Without cuts, these are the times of the Program.
    runs, feeds = stages[0] if loaded._runner is None else (loaded, feeds)
    types = {name: carrier(loaded._open().inputs[name].dtype) for name in feeds}
    resident = {name: chosen.upload(array, types[name]) for name, array in feeds.items()}

    def on_device() -> None:
        runs.run(resident, to_host=False)
        chosen.synchronize()

    times = {
        "device_seconds": seconds,
        "resident_seconds": _median(on_device, repeats),
        "host_to_host_seconds": _median(lambda: runs.run(feeds), repeats),
        "first_result_seconds": first,
    }
    if as_json:
        rows = [
            asdict(row) | {"bytes_per_second": row.bytes_per_second, "flops_per_second": row.flops_per_second}
            for row in profile
        ]
        say_json({"device": device_json(chosen), **times, "memory": asdict(memory), "kernels": rows})
        return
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
    say(f"Device time of {counted(len(profile), 'kernel')}: {duration(seconds)}")
    say(f"Wall clock, data on the device: {duration(times['resident_seconds'])}")
    say(f"Wall clock, host to host: {duration(times['host_to_host_seconds'])}")
    say(f"File to first result: {duration(first)}")
    say(f"Device memory: {amount(memory.total)}, of which weights take {amount(memory.weights)}")


def _median(work: Callable[[], object], repeats: int) -> float:
    work()
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
