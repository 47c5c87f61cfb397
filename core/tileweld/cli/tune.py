"""tileweld tune"""

from __future__ import annotations

import time
from pathlib import Path

import click

from tileweld.cli import options
from tileweld.cli.models import inputs_and_shapes, open_model, with_small_integers
from tileweld.cli.output import counted, device_json, device_line, duration, say, say_json, table
from tileweld.compiler.tuning.search import Tuner
from tileweld.compiler.tuning.store import TuningStore
from tileweld.errors import TileweldError
from tileweld.model.programs import program_of


@click.command()
@options.model
@options.shapes
@click.option("--mode", "--tune", type=click.Choice(options.MODES), default="normal", show_default=True)
@click.option(
    "--budget",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="When to stop. Default: 40 for rapid, 300 for normal, never for exhaustive.",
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
    mode: str,
    budget: float | None,
) -> None:
    """Search for the fastest schedules of an ONNX MODEL's kernels. Every later compile on this device uses them.

    Ctrl-C keeps what was found, and another run goes on from there.
    """
    start = time.perf_counter()
    loaded, chosen = open_model(model, backend, device)
    graph = loaded.graph(*with_small_integers(loaded, *inputs_and_shapes(loaded, inputs, shapes, dims)))
    if not as_json:
        say(device_line(chosen))
    tuner = Tuner(mode, TuningStore(), budget, resume=True)
    # Compiling puts the winners in the program cache too.
    program_of(graph, device=chosen, precision=precision, fuse=not no_fuse, scheduler=tuner).close()
    if tuner.unsaved:
        raise TileweldError(f"{tuner.unsaved}. Set TILEWELD_CACHE_DIR to a folder with room, and tune again")

    searches = sorted(tuner.searches, key=lambda search: -search.launches * search.default_seconds)
    before = sum(search.launches * search.default_seconds for search in searches)
    after = sum(search.launches * search.seconds for search in searches)
    measured = sum(search.measured for search in searches)
    untried = sum(len(search.candidates) for search in searches) - measured
    seconds = time.perf_counter() - start
    if as_json:
        kernels = [
            {
                "name": search.group.name,
                "launches": search.launches,
                "default_seconds": search.default_seconds,
                "seconds": search.seconds,
                "schedule": None if search.schedule is None else search.schedule.to_json(),
                "tried": len(search.tried),
                "failed": search.failed,
                "wrong": search.wrong,
            }
            for search in searches
        ]
        totals = {"measured": measured, "untried": untried, "default_seconds": before, "seconds": after}
        say_json({"device": device_json(chosen), "mode": mode, "elapsed": seconds, **totals, "kernels": kernels})
        return
    rows = [
        (
            search.group.name,
            search.launches,
            len(search.tried),
            duration(search.default_seconds),
            duration(search.seconds),
            f"{search.default_seconds / search.seconds:.2f}x",
            search.schedule or "default",
        )
        for search in searches
        if search.seconds > 0
    ]
    if rows:
        table(("kernel", ">launches", ">tried", ">default", ">tuned", ">gain", "schedule"), rows)
        say(f"These kernels take {duration(after)} a run, against {duration(before)} untuned: {before / after:.2f}x")
    say(f"Measured {counted(measured, 'schedule')} in {duration(seconds)}")
    if untried:
        say(f"The budget ended with {counted(untried, 'schedule')} untried. Run this again to go on")
