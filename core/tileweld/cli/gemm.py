"""tileweld gemm"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import click

from tileweld.cli import options
from tileweld.cli.gemm_search import ZERO_POINTS, Gemm, Measurement, strategy_of
from tileweld.cli.output import device_json, device_line, duration, note, say, say_json, table, to_json
from tileweld.cli.shapes import GemmShape, read_shapes
from tileweld.cli.tensors import check_target, writing
from tileweld.errors import TileweldError
from tileweld.graph.ops import GemmConfig
from tileweld.runtime import Device, select

#: By --tune, the configurations to try for each strategy, and the seconds to spend on each shape.
_EFFORT = {"off": (4, 20), "rapid": (8, 40), "normal": (24, 300), "exhaustive": (math.inf, math.inf)}
_SIZES = {
    "m0": "Rows of a block: 1 to 8.",
    "n0": "Columns of a block: 1, 2, 3, 4, 8 or 16.",
    "k0": "Depth of a block: 1, 2, 3, 4, 8 or 16.",
    "v0": "Left blocks that share a reshaped row: at least 1.",
    "h0": "Right blocks that share a reshaped row: at least 1.",
}


def _configuration(command: Callable[..., Any]) -> Callable[..., Any]:
    for field in reversed(fields(GemmConfig)):
        if field.name in _SIZES:
            option = click.option(f"--{field.name}", type=int, help=f"{_SIZES[field.name]} Default: {field.default}.")
        else:
            flag, default = field.name.replace("_", "-"), "on" if field.default else "off"
            option = click.option(f"--{flag}/--no-{flag}", default=None, help=f"Default: {default}.")
        command = option(command)
    return command


@click.command()
@click.argument("sizes", nargs=-1, type=click.IntRange(min=1), metavar="M N K [B]")
@click.option("--dtype", type=click.Choice(("uint8", "int8", "float16", "float32")), default="uint8", show_default=True)
@_configuration
@options.tune
@click.option("--shapes", type=click.Path(path_type=Path), help="A CSV of M,N,K,B: find each one's best configuration.")
@click.option("--output", "-o", type=click.Path(path_type=Path), help="Write the JSON to this file.")
@click.option("--budget", type=click.FloatRange(min=0, min_open=True), help="Seconds to search each of --shapes.")
@click.option("--repeats", type=click.IntRange(min=1), default=5, show_default=True, help="Runs for each median.")
@options.backend
@options.device
@options.no_cache
@options.as_json
def command(
    sizes: tuple[int, ...],
    dtype: str,
    tune: str,
    shapes: Path | None,
    output: Path | None,
    budget: float | None,
    repeats: int,
    backend: str | None,
    device: str | None,
    no_cache: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Run, check and time B products of M×K by K×N. The 8-bit types are quantized, with zero points and int32 sums."""
    settings = {name: value for name, value in settings.items() if value is not None}
    if shapes is None and len(sizes) not in (3, 4):
        raise click.UsageError("Give M N K and perhaps B, or --shapes FILE")
    if shapes is None and budget is not None:
        raise click.UsageError("--budget applies only to --shapes")
    if shapes is not None and (sizes or settings):
        raise click.UsageError("--shapes searches for configurations itself, so leave out the sizes and their options")
    config = GemmConfig(**settings)
    wanted = [GemmShape(*sizes)] if shapes is None else read_shapes(shapes)
    if output is not None:
        check_target(output)
    chosen = select(backend, device)

    def problem(shape: GemmShape) -> Gemm:
        return Gemm(shape.m, shape.n, shape.k, shape.batch, dtype, chosen, not no_cache, repeats)

    document = {"format": "tileweld-gemm", "version": 1, "device": device_json(chosen), "dtype": dtype}
    if shapes is None:
        gemm = problem(wanted[0])
        result = gemm.measure(config, tune)
        _write(document := document | _json(gemm, result), output)
        say_json(document) if as_json else _show(gemm, result)
        if result.fault:
            raise TileweldError(f"The product is wrong on {chosen}: {result.fault}. Run `tileweld conform` on it")
        return

    found: dict[GemmShape, dict[str, Any]] = {}
    for shape in dict.fromkeys(wanted):
        found[shape] = _best(problem(shape), tune, budget)
        _write(document := document | {"shapes": [found[one] for one in wanted if one in found]}, output)
    say_json(document) if as_json or output is None else _show_best(chosen, list(found.values()), output)
    if failed := [entry for entry in found.values() if "error" in entry]:
        raise TileweldError(f"{len(failed)} of {len(found)} shapes failed. The first: {failed[0]['error']}")


def _best(gemm: Gemm, tune: str, budget: float | None) -> dict[str, Any]:
    count, seconds = _EFFORT[tune]
    try:
        best, measured = gemm.search(count, budget or seconds)
        for wrong in (result for result in measured if result.fault):
            note(f"Warning: {_flags(wrong.config)} is left out, since {wrong.fault}")
        if not best:
            raise TileweldError("Every configuration gave a wrong product. Run `tileweld conform` on this device")
    except TileweldError as error:
        return _shape(gemm) | {"error": str(error)}
    winner = min(best.values(), key=lambda result: result.seconds)
    strategies = {name: {"config": asdict(one.config), "seconds": one.seconds} for name, one in best.items()}
    return _json(gemm, winner) | {"tried": len(measured), "strategies": strategies}


def _shape(gemm: Gemm) -> dict[str, Any]:
    return {"M": gemm.m, "N": gemm.n, "K": gemm.k, "B": gemm.batch}


def _json(gemm: Gemm, result: Measurement) -> dict[str, Any]:
    return _shape(gemm) | {
        "strategy": strategy_of(result.config),
        "config": asdict(result.config),
        "correct": not result.fault,
        **{f"{stage}_seconds": seconds for stage, seconds in result.stages.items()},
        "seconds": result.seconds,
        "operations_per_second": gemm.operations / result.seconds if result.seconds > 0 else 0.0,
    }


def _write(document: dict[str, Any], output: Path | None) -> None:
    if output is not None:
        with writing(output) as file:
            file.write(to_json(document).encode() + b"\n")


def _flags(config: GemmConfig) -> str:
    """The options that give this configuration."""
    flags = [f"--m0 {config.m0} --n0 {config.n0} --k0 {config.k0}"]
    for side, blocks in (("lhs", "v0"), ("rhs", "h0")):
        if getattr(config, f"reshape_{side}"):
            flags.append(f"--{blocks} {getattr(config, blocks)}")
            flags += [
                f"--{'no-' * (not getattr(config, f'{s}_{side}'))}{s}-{side}" for s in ("interleave", "transpose")
            ]
        else:
            flags.append(f"--no-reshape-{side}")
    return " ".join(flags)


def _show(gemm: Gemm, result: Measurement) -> None:
    def rate(seconds: float) -> str:
        unit = "GOP/s" if gemm.dtype in ZERO_POINTS else "GFLOP/s"
        return f", {gemm.operations / seconds / 1e9:,.2f} {unit}" if seconds > 0 else ""

    zeros = " with zero points {} and {}".format(*ZERO_POINTS[gemm.dtype]) if gemm.dtype in ZERO_POINTS else ""
    say(device_line(gemm.device))
    say(f"GEMM: M={gemm.m} N={gemm.n} K={gemm.k} B={gemm.batch}, {gemm.dtype}{zeros}")
    say(f"Configuration: {strategy_of(result.config)}, {_flags(result.config)}")
    for stage, label in (("reshape_lhs", "Reshape lhs"), ("reshape_rhs", "Reshape rhs"), ("zero_points", "Row sums")):
        if result.stages[stage]:
            say(f"{label}: {duration(result.stages[stage])}")
    say(f"Multiply: {duration(result.stages['multiply'])}{rate(result.stages['multiply'])}")
    say(f"Total: {duration(result.seconds)}{rate(result.seconds)}")
    say(f"Check: {'FAILED' if result.fault else 'passed'}")


def _show_best(device: Device, entries: list[dict[str, Any]], output: Path) -> None:
    say(device_line(device))
    rows = [
        (*(entry[name] for name in "MNKB"), duration(entry["seconds"]), _flags(GemmConfig(**entry["config"])))
        for entry in entries
        if "error" not in entry
    ]
    table((">M", ">N", ">K", ">B", ">time", "configuration"), rows)
    say(f"Wrote {output}")
