"""tileweld doctor"""

from __future__ import annotations

import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import click
import numpy as np

import tileweld as tw
from tileweld.cli import options
from tileweld.cli.output import device_json, note, say, say_json, to_json
from tileweld.compiler.cache import cache_folder
from tileweld.files import atomic
from tileweld.runtime.selection import probe, registry, select

_PATIENCE = 120
_REPORT = "tileweld-report.json"
_REPLACE = "Update the driver, or choose another backend with --backend"


@click.command()
@click.option("--backend", metavar="NAME", help="Check only this backend.")
@click.option("--device", metavar="DEVICE", help="Check only this device: an index or part of a name.")
@click.option(
    "--report",
    "path",
    type=click.Path(path_type=Path, dir_okay=False),
    is_flag=False,
    flag_value=_REPORT,
    metavar="[FILE]",
    help=f"Also run the quick suite and a short benchmark, and write a file for a bug report. Default: {_REPORT}.",
)
@click.option("--child", is_flag=True, hidden=True)
@options.as_json
def command(backend: str | None, device: str | None, path: Path | None, child: bool, as_json: bool) -> int:
    """Check each backend's library, loader and driver, run real values through each device, and print the fixes.

    It fails if a device gives wrong values or crashes, or if no backend that was checked works.
    """
    if child:
        click.echo("\n" + json.dumps((_benchmark if path else _examine)(backend or "", device)))
        return 0
    if path and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise tw.TileweldError(f"Can't write {path}. Give --report a file in a folder that can be written")
    if device is not None:
        chosen = select(backend or "auto", device)
        backend, device = chosen.backend, str(chosen.index)
    names = list(registry().backends) if backend in (None, "auto") else [registry().backend(str(backend)).name]
    folder = cache_folder()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK)
    if not as_json:
        say(f"Tileweld {tw.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
        say(f"Cache: {folder}" + ("" if writable else " can't be written. Fix: set TILEWELD_CACHE_DIR to a folder"))
    reports = []
    for name in names:
        reports.append(_examine_apart(name, device))
        if not as_json:
            _show(reports[-1])
    if path:
        _write_report(path, reports, as_json)
    states = {report["state"] for report in reports}
    healthy = "ok" in states and "failed" not in states
    if as_json:
        say_json(
            {
                "ok": healthy,
                "version": tw.__version__,
                "cache": {"folder": str(folder), "writable": writable},
                "backends": reports,
                "plugin_problems": [str(problem) for problem in registry().problems],
            }
        )
    return 0 if healthy else 1


def _write_report(path: Path, reports: list[dict[str, Any]], quiet: bool) -> None:
    """Adds the suite and the benchmark to the reports. Beside a GPU, software devices are of no interest."""
    from tileweld.cli import survey

    entries = [(report, entry) for report in reports for entry in report["devices"]]
    for report, entry in [pair for pair in entries if not pair[1]["software"]] or entries:
        name, index = report["backend"], entry["index"]
        device = tw.devices(name)[index]
        entry |= survey.description(device) | {"suite": survey.suite(device)}
        timed = _examine_apart(name, str(index), "--report")
        entry["benchmark"] = timed.get("benchmark") or {"error": timed["reason"]}
        if entry["suite"]["failed"] or "benchmark" not in timed:
            report |= {"state": "failed", "remedy": _REPLACE}
        if not quiet:
            say()
            say(f"{device}: {entry['suite']['passed']} cases passed, and {len(entry['suite']['failed'])} failed")
    document = survey.anonymous({"backends": reports, "plugin_problems": list(map(str, registry().problems))})
    with atomic(path) as file:
        file.write(to_json(survey.system() | document).encode())
    note(f"Wrote {path}. It names no user, machine or folder; attach it to a bug report")


def _benchmark(name: str, index: str | None) -> dict[str, Any]:
    from tileweld.cli import survey

    return _report(name, "ok") | {"benchmark": survey.benchmark(select(name, index))}


def _show(report: dict[str, Any]) -> None:
    say()
    say(f"{report['backend']}: {report['state']}")
    for entry in report["devices"]:
        say(f"  {entry['index']}: {entry['name']}{' (a software device)' if entry['software'] else ''}")
        say(f"     driver: {entry['driver']}")
        for step, outcome in entry["checks"].items():
            say(f"     {step}: {' '.join(outcome.split())}")
    if report["reason"]:
        say(f"  {report['reason']}")
    if report["remedy"]:
        say(f"  Fix: {report['remedy']}")


def _report(name: str, state: str, reason: str = "", remedy: str = "") -> dict[str, Any]:
    return {"backend": name, "state": state, "reason": reason, "remedy": remedy, "devices": []}


def _examine_apart(name: str, device: str | None, *more: str) -> dict[str, Any]:
    """In a process of its own, since a broken driver may crash or hang."""
    arguments = [sys.executable, "-P", "-m", "tileweld", "doctor", "--child", f"--backend={name}"]
    arguments += [] if device is None else [f"--device={device}"]
    arguments += more
    try:
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return _report(name, "failed", f"Its driver didn't answer within {_PATIENCE} seconds", _REPLACE)
    answers = [line for line in done.stdout.splitlines() if line.startswith('{"backend"')]
    if done.returncode == 0 and answers:
        return json.loads(answers[-1])
    last = "".join(f": {line}" for line in done.stderr.strip().splitlines()[-1:])
    return _report(name, "failed", f"The check crashed with status {done.returncode}{last}", _REPLACE)


def _examine(name: str, only: str | None) -> dict[str, Any]:
    found = probe(registry().backend(name))
    if isinstance(found, tw.BackendUnavailable):
        return _report(name, "unavailable", found.reason, found.remedy)
    report = _report(name, "ok")
    for device in found if only is None else [found[int(only)]]:
        checks = {}
        for step, passes in (("round trip", _round_trip), ("kernels", _kernels)):
            try:
                checks[step] = "ok" if passes(device) else "wrong values"
            except tw.TileweldError as error:
                checks[step] = str(error)
            if checks[step] != "ok":
                report |= {"state": "failed", "remedy": _REPLACE}
                break
        report["devices"].append(device_json(device) | {"checks": checks})
    return report


def _round_trip(device: tw.Device) -> bool:
    values = np.random.default_rng(0).permutation(1001).astype(np.int32)
    return np.array_equal(device.upload(values).numpy(), values)


def _kernels(device: tw.Device) -> bool:
    """Two dependent launches, on whole numbers, so the result is exact."""
    a, b = np.random.default_rng(0).integers(-9, 10, (2, 19, 19)).astype(np.float32)
    graph = tw.Graph()
    graph.output("y", tw.relu(graph.input("a", a.shape) @ graph.constant(b)))
    with tw.compile(graph, device=device, fuse=False, cache=False) as program:
        return np.array_equal(program.run({"a": a})["y"], np.maximum(a @ b, 0))
