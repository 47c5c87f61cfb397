"""tileweld explain"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tileweld import fusion, kernels
from tileweld.blueprint.printer import show
from tileweld.cli import options, picture
from tileweld.cli.models import inputs_and_shapes, made_up, open_model, with_small_integers
from tileweld.cli.output import amount, counted, device_json, device_line, say, say_json
from tileweld.cli.tensors import writing
from tileweld.compiler.assembly import usable_schedule
from tileweld.compiler.codegen import KernelCompiler, device_blueprint
from tileweld.compiler.driver import Compilation
from tileweld.compiler.memory import plan_memory
from tileweld.compiler.probe import fitted
from tileweld.compiler.tuning.search import Tuner
from tileweld.compiler.tuning.store import TuningStore
from tileweld.errors import TileweldError
from tileweld.graph import Graph


@click.command()
@options.model
@options.shapes
@click.option("--kernel", "-k", metavar="KERNEL", help="Show only this kernel: its number or its name.")
@click.option("--blueprint", is_flag=True, help="Print the blueprint of each kernel shown.")
@click.option("--source", is_flag=True, help="Print the backend's code, such as OpenCL C or SPIR-V.")
@click.option("--picture", "drawing", type=click.Path(path_type=Path), help="Draw the groups, to a .svg or .dot file.")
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
    kernel: str | None,
    blueprint: bool,
    source: bool,
    drawing: Path | None,
) -> None:
    """Show an ONNX MODEL's fused groups, why each begins where it does, and the memory traffic that fusion saves."""
    if drawing is not None and drawing.suffix.lower() not in picture.FORMATS:
        raise TileweldError(f"Can't tell the format of --picture {drawing}. End it with .svg or .dot")
    loaded, chosen = open_model(model, backend, device)
    capabilities = chosen.capabilities
    given, others = inputs_and_shapes(loaded, inputs, shapes, dims)
    if not loaded._has_breaks:
        stages: list[tuple[Sequence[str], Graph]] = [((), loaded.graph(*with_small_integers(loaded, given, others)))]
    else:
        stages = [(stage.breaks, stage.graph()) for stage in loaded._recorded(made_up(loaded, given, others))[1]]
    groups: list[fusion.Group] = []
    tuned: list[kernels.Schedule | None] = []
    cuts, plans, half = [], [], precision == "float16"
    for reasons, graph in stages:
        cuts += [{"before": len(groups), "reason": reason} for reason in reasons]
        if graph.outputs:
            plan = fusion.plan(graph.computation(), capabilities, precision=precision, fuse=not no_fuse)
            with KernelCompiler(chosen, cache=True) as compiler:
                chosen = fitted(compiler, plan)
            plans.append(plan := Compilation(plan, chosen, cache=True).plan)
            groups += [placement.group for placement in plan_memory(plan).placements]
            tuned += Tuner("off", TuningStore())(plan, chosen)
    if drawing is not None:
        if len(plans) != 1:
            raise TileweldError(f"--picture draws one stage, and this model has {len(plans)}. Leave it out")
        with writing(drawing) as file:
            file.write(picture.FORMATS[drawing.suffix.lower()](plans[0]).encode())

    entries = []
    for number in range(len(groups)) if kernel is None else [_find(kernel, groups)]:
        group = groups[number]
        schedule = usable_schedule(group, tuned[number], chosen.capabilities)
        entry = _describe(number, group, schedule, half) | {"tuned": schedule == tuned[number]}
        if blueprint or source:
            written = device_blueprint(group, schedule, chosen)
            if blueprint:
                entry["blueprint"] = show(written)
            if source:
                entry["source"] = chosen._backend.source(chosen._backend.lower(written, chosen._info))
        entries.append(entry)
    fused, unfused = sum(group.traffic for group in groups), sum(group.unfused_traffic(half) for group in groups)
    exact = loaded._exact_lengths(given, others) if not loaded._has_breaks else []
    if as_json:
        totals = {"device": device_json(chosen), "bytes": fused, "unfused_bytes": unfused}
        say_json({**totals, "groups": entries, "cuts": cuts, "exact_lengths": exact})
        return
    say(device_line(chosen))
    for entry in entries:
        _show_cuts(cuts, entry["number"])
        _show(entry)
    _show_cuts(cuts, len(groups))
    say()
    say(f"{counted(sum(len(group.ops) for group in groups), 'operator')} in {counted(len(groups), 'fused group')}")
    say(f"Memory traffic: {_saving(fused, unfused)}")
    for note in exact:
        say(note)
    if drawing is not None:
        say(f"Drew {drawing}")


def _find(wanted: str, groups: Sequence[fusion.Group]) -> int:
    if wanted.isdecimal() and int(wanted) < len(groups):
        return int(wanted)
    for number, group in enumerate(groups):
        if group.name == wanted:
            return number
    raise TileweldError(f"There is no kernel {wanted!r} among {len(groups)}. Give a number or a name from the listing")


def _describe(number: int, group: fusion.Group, schedule: kernels.Schedule, half: bool) -> dict[str, Any]:
    def tensors(some: Sequence[fusion.Edge], types: Sequence[Any]) -> list[dict[str, Any]]:
        return [{"name": x.name, "shape": x.shape, "dtype": str(t)} for x, t in zip(some, types, strict=True)]

    return {
        "number": number,
        "name": group.name,
        "ops": group.ops,
        "reason": group.reason,
        "reads": tensors(group.reads, group.body.read_types),
        "writes": tensors(group.writes, group.body.write_types),
        "bytes": group.traffic,
        "unfused_bytes": group.unfused_traffic(half),
        "flops": group.body.flops,
        "schedule": str(schedule),
        "wide": [{"tensor": label, "reason": reason} for label, reason in group.wide],
        "watched": list(dict.fromkeys(label for label, _ in group.range_checked)),
    }


def _show_cuts(cuts: Sequence[dict[str, Any]], before: int) -> None:
    for cut in cuts:
        if cut["before"] == before:
            say()
            say(f"Cut: {cut['reason']}")


def _show(entry: dict[str, Any]) -> None:
    say()
    say(f"{entry['number']}: {entry['name']}")
    ops = entry["ops"] if len(entry["ops"]) <= 16 else [f"{n} {op}" for op, n in Counter(entry["ops"]).items()]
    say(f"   operators  {', '.join(ops)}")
    for side in ("reads", "writes"):
        listed = (f"{x['name']} {x['dtype']}{list(x['shape'])}".lstrip() for x in entry[side])
        say(f"   {side:<9}  {', '.join(listed) or 'nothing'}")
    say(f"   traffic    {_saving(entry['bytes'], entry['unfused_bytes'])}")
    say(f"   schedule   {entry['schedule']}{' (tuned)' * entry['tuned']}")
    for wide in entry["wide"]:
        say(f"   32 bits    {wide['tensor']}: {wide['reason']}")
    if entry["reason"]:
        say(f"   boundary   {entry['reason']}")
    for text in (entry[part] for part in ("blueprint", "source") if part in entry):
        say()
        for line in text.expandtabs(4).splitlines():
            say(line)


def _saving(fused: int, unfused: int) -> str:
    if unfused <= fused:
        return amount(fused)
    return f"{amount(fused)}, against {amount(unfused)} unfused: {1 - fused / unfused:.0%} saved"
