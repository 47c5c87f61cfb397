"""tileweld conform"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import click

from tileweld.cli import options
from tileweld.cli.output import note, say
from tileweld.conformance import catalog, comparison, expected, report, workers
from tileweld.conformance.case import Case
from tileweld.conformance.result import Result
from tileweld.conformance.switches import SWITCHES, each_switch
from tileweld.conformance.target import Target
from tileweld.errors import BackendUnavailable, TileweldError
from tileweld.files import atomic
from tileweld.progress import progress
from tileweld.runtime.selection import devices, probe, registry, select

_FILE = click.Path(path_type=Path, dir_okay=False)
#: Of a kernel's source, shown with a failure when several cases run.
_SOURCE_LINES = 30


@click.command("conform")
@click.option(
    "--backend", "backends", multiple=True, metavar="NAME", help="Repeat it to compare backends, or give all."
)
@click.option(
    "--device", "wanted", multiple=True, metavar="DEVICE", help="An index, part of a name, or all. Repeatable."
)
@click.option(
    "--switch",
    "switches",
    multiple=True,
    metavar="NAME",
    help=f"Run with other capabilities: {', '.join(SWITCHES)}, several joined by +, or each. Repeatable.",
)
@click.option(
    "-k", "keywords", multiple=True, metavar="TEXT", help="A case, or parts of names with and, or, not and *."
)
@click.option("--quick", is_flag=True, help="Run only the quick subset.")
@click.option("--list", "only_list", is_flag=True, help="List the cases, and run none.")
@click.option("--jobs", "-j", type=click.IntRange(0, 256), default=1, help="Worker processes; 0 for none. Default: 1.")
@click.option("--timeout", type=click.FloatRange(0, 1e6, True), default=300, help="Seconds for a case. Default: 300.")
@click.option("--no-guard-zones", is_flag=True, help="Let a memory checker see reads past a buffer's end.")
@click.option("--expected-failures", type=_FILE, help="A list of the cases that are known to fail.")
@click.option("--junit", type=_FILE, help="Write the results as JUnit XML.")
@click.option("--save", type=_FILE, help="Write the outputs, for --against on another machine.")
@click.option("--against", type=_FILE, multiple=True, help="Compare with the outputs in a saved file. Repeatable.")
@click.option("--verbose", "-v", is_flag=True, help="Print a line for every case.")
@options.as_json
def command(
    backends: tuple[str, ...],
    wanted: tuple[str, ...],
    switches: tuple[str, ...],
    keywords: tuple[str, ...],
    quick: bool,
    only_list: bool,
    jobs: int,
    timeout: float,
    no_guard_zones: bool,
    expected_failures: Path | None,
    junit: Path | None,
    save: Path | None,
    against: tuple[Path, ...],
    verbose: bool,
    as_json: bool,
) -> int:
    """Runs the conformance suite on a backend, or compares several."""
    cases = catalog.cases(keywords, quick=quick)
    if not cases:
        raise TileweldError(f"No {'quick ' * quick}case matches -k {' or '.join(keywords)}. See --list for the names")
    if only_list:
        names = [case.name for case in cases]
        click.echo(json.dumps(names, indent=2) if as_json else "\n".join(names))
        return 0
    for path in filter(None, (junit, save)):
        if not path.parent.is_dir():
            raise TileweldError(f"There is no folder {path.parent} for {path.name}. Make it first")
    entries = expected.read(expected_failures) if expected_failures else []
    saved = [record for path in against for record in comparison.load(path)]
    targets = _targets(backends, wanted, switches, not no_guard_zones)
    runs = _run(targets, cases, entries, jobs, timeout, verbose, as_json)

    unmatched = expected.unmatched(entries)
    fresh = [comparison.Record.of(target, results) for target, results in runs.items()]
    records = fresh + saved
    pairs = comparison.agreements(records)
    # A case that failed here has been judged already, as a failure or as an expected one.
    judged = {name for record in fresh for name, evidence in record.cases.items() if evidence is None}
    differs = any(set(pair.different) - judged for (first, _), pair in pairs.items() if first < len(fresh))
    faults = sum(result.status in ("failed", "stale") for results in runs.values() for result in results)
    passed = not (faults or unmatched or differs)

    if as_json:
        compared = [
            {"targets": [records[a].label, records[b].label], **dataclasses.asdict(pair)}
            for (a, b), pair in pairs.items()
        ]
        extras = {"passed": passed, "unmatched_expected_failures": unmatched, "comparisons": compared}
        click.echo(json.dumps(report.as_json(runs) | extras, indent=2))
    else:
        parts = [report.summary(target, results) for target, results in runs.items()]
        parts += [comparison.matrix(records, pairs)] if pairs else []
        parts += [f"STALE: the expected failure {name} names no case. Remove it" for name in unmatched]
        _show("\n\n".join([*parts, "PASSED" if passed else "FAILED"]))
    if junit:
        with atomic(junit) as file:
            file.write(report.as_junit(runs, unmatched))
    if save:
        comparison.save(save, fresh)
    return 0 if passed else 1


def _show(text: str, err: bool = False) -> None:
    for line in text.expandtabs().split("\n"):
        say(line, err=err)


def _targets(
    backends: Sequence[str], wanted: Sequence[str], switches: Sequence[str], guard_zones: bool
) -> list[Target]:
    names: list[str | None] = [name for name in backends if name != "all"]
    if "all" in backends:
        for name, backend in registry().backends.items():
            if isinstance(found := probe(backend), BackendUnavailable):
                note(f"Backend {name} is left out: {found}")
            else:
                names.append(name)
    if not names:
        names.append("auto" if backends else None)
    choices: Sequence[str | None] = wanted if wanted else (None,)
    chosen = [
        device
        for name in names
        for which in choices
        for device in (devices(name) if which == "all" else [select(name, which)])
    ]
    targets = (
        Target(device, switch, guard_zones)
        for device in chosen or [select()]
        for given in switches or ["native"]
        for switch in (each_switch(device.capabilities) if given == "each" else [given])
    )
    return list({target.label: target for target in targets}.values())


def _run(
    targets: Sequence[Target],
    cases: Sequence[Case],
    entries: Sequence[expected.ExpectedFailure],
    jobs: int,
    timeout: float,
    verbose: bool,
    as_json: bool,
) -> dict[Target, list[Result]]:
    tasks = [(target, case) for target in targets for case in cases]
    results: dict[tuple[str, str], Result] = {}
    failures = 0
    with progress("Testing", len(tasks)) as bar:
        for result in workers.run(tasks, jobs, timeout):
            results[result.target, result.case] = result = expected.judge(result, entries)
            if result.status in ("failed", "stale"):
                failures += 1
                bar.erase()
                _show(result.describe(_SOURCE_LINES if len(cases) > 1 else None) + "\n", err=as_json)
            elif verbose:
                bar.erase()
                click.echo(
                    f"{result.status:<11} {result.seconds:6.2f} s  {result.case} on {result.target}", err=as_json
                )
            bar.show(len(results), f"{failures} failed, {result.case}")
    return {target: [results[target.label, case.name] for case in cases] for target in targets}
