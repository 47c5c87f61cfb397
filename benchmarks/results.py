"""Measurements, and the JSON file that holds them."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchmarks.context import publishing

FORMAT = 2
#: Stands in for an engine, in the rows of the processes that compute expected results.
REFERENCE = "reference"


@dataclass(frozen=True)
class Row:
    """One workload on one engine."""

    workload: str
    engine: str
    tune: str = "off"
    status: Literal["ok", "wrong", "failed", "unavailable"] = "ok"
    message: str = ""
    device: str = ""
    #: The engine's and its driver's.
    version: str = ""
    cpu: bool = False
    #: device: device time. wall: per run of many, with data on the device. latency: one such run and a wait.
    #: host: host array to host array. paused: the same, with a pause between runs. call: the host's share of a run.
    #: prepare: compiling, loading or tuning. cold, warm: file to first result.
    seconds: dict[str, float] = field(default_factory=dict)
    #: An operator's operands and result.
    bytes: int = 0
    flops: int = 0
    #: Tileweld's `Program.memory`, and its kernels with their schedules and times.
    memory: dict[str, int] = field(default_factory=dict)
    kernels: list[dict[str, Any]] = field(default_factory=list)
    #: The `started` of its run.
    run: str = ""


@dataclass
class Run:
    started: str
    command: str
    host: str
    tiny: bool
    rows: list[Row] = field(default_factory=list)


def save(path: Path, runs: Iterable[Run]) -> None:
    with publishing(path) as partial:
        partial.write_text(json.dumps({"format": FORMAT, "runs": [asdict(run) for run in runs]}))


def load(path: Path) -> list[Run]:
    try:
        document = json.loads(path.read_text())
        if document["format"] == FORMAT:
            return [Run(**run | {"rows": [Row(**row) for row in run["rows"]]}) for run in document["runs"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} holds no benchmark results ({error})") from error
    raise ValueError(f"{path} has format {document['format']}, not {FORMAT}. Run the benchmarks again")


class Results:
    """Several runs, merged. A later row replaces an earlier one, unless its engine was unavailable."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self.runs = sorted({run.started: run for run in runs}.values(), key=lambda run: run.started)
        if len({run.tiny for run in self.runs}) > 1:
            raise ValueError("runs with and without --tiny can't be merged")
        self.tiny = any(run.tiny for run in self.runs)
        self._history: dict[tuple[str, str, str], list[Row]] = {}
        for row in sorted((row for run in self.runs for row in run.rows), key=lambda row: row.status != "unavailable"):
            self._history.setdefault((row.workload, row.engine, row.tune), []).append(row)
        self.rows = [rows[-1] for rows in self._history.values()]

    def find(self, workload: str, engine: str, tune: str = "off", beside: Row | None = None) -> Row | None:
        """Hosts differ from one start to the next, so a row from the same run as `beside` is preferred."""
        rows = self._history.get((workload, engine, tune), [])
        same = [row for row in rows if beside and row.run == beside.run and row.status == "ok"]
        return (same or rows or [None])[-1]
