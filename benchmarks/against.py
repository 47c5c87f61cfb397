"""Times another commit on this machine, with that commit's own harness, and compares the rows."""

import io
import json
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.engines import PEERS
from benchmarks.process import ROOT
from benchmarks.results import Row
from benchmarks.tables import Table, number
from benchmarks.workloads import Network, workloads

#: A row fails when it takes so many times the other commit's time.
MOST = 1.1
_PACKAGES = ("core", "backends/opencl", "backends/vulkan")


class Change(NamedTuple):
    workload: str
    engine: str
    before: float
    after: float

    @property
    def is_slower(self) -> bool:
        return self.after > MOST * self.before


def unpack(commit: str, folder: Path) -> None:
    done = subprocess.run(["git", "archive", "--end-of-options", commit], cwd=ROOT, capture_output=True)
    if done.returncode:
        raise ValueError(f"can't read the commit {commit!r}: {done.stderr.decode(errors='replace').strip()}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")


def rows_of(tree: Path, arguments: Sequence[str]) -> list[Row]:
    """Runs the benchmarks of an unpacked commit. Every format of the results has had the fields that are read here."""
    file, path = tree / "results.json", os.pathsep.join(str(tree / name) for name in _PACKAGES)
    command = [sys.executable, "-m", "benchmarks", *arguments, "--peers", "none", "--json", str(file)]
    # `import torch` would load this commit's entry point, which that one may lack.
    environment = os.environ | {"PYTHONPATH": path, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    subprocess.run(command, cwd=tree, env=environment, stdout=subprocess.DEVNULL)
    rows = (row for run in json.loads(file.read_text())["runs"] for row in run["rows"]) if file.exists() else ()
    return [Row(x["workload"], x["engine"], x["tune"], x["status"], seconds=x["seconds"]) for x in rows]


def changes(before: Iterable[Row], after: Iterable[Row]) -> Iterator[Change]:
    """For the rows with default schedules that both have checked and timed."""
    earlier = {(row.workload, row.engine): row for row in before if row.status == "ok" and row.tune == "off"}
    for row in after:
        other = earlier.get((row.workload, row.engine))
        if other is None or row.status != "ok" or row.tune != "off" or row.engine in PEERS:
            continue
        kinds = ("wall", "cold") if isinstance(workloads()[row.workload], Network) else ("device", "cold")
        if kind := next((kind for kind in kinds if kind in row.seconds and kind in other.seconds), None):
            yield Change(row.workload, row.engine, other.seconds[kind], row.seconds[kind])


def table(commit: str, found: Iterable[Change]) -> Table:
    def line(x: Change) -> list[str]:
        times = (number(seconds * 1e6) for seconds in (x.before, x.after))
        return [x.workload, x.engine, *times, f"{x.after / x.before:.2f}", "SLOWER" * x.is_slower]

    head = ["workload", "backend", commit, "now", "ratio", ""]
    return Table(f"Against {commit}: µs", head, [line(x) for x in found], words=2)
