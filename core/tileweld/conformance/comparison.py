"""Compares targets with one another, in one run or through a file from another machine."""

from __future__ import annotations

import itertools
import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tileweld._version import __version__
from tileweld.conformance.report import table
from tileweld.conformance.result import Evidence, Result
from tileweld.conformance.target import Target
from tileweld.errors import TileweldError
from tileweld.files import atomic

FORMAT = 1


@dataclass(frozen=True)
class Record:
    """What one target computed, by case. A case that failed there has None."""

    label: str
    device: str
    cases: dict[str, Evidence | None]

    @staticmethod
    def of(target: Target, results: Sequence[Result]) -> Record:
        cases = {
            result.case: result.evidence if result.status in ("passed", "stale") else None
            for result in results
            if result.status != "unsupported"
        }
        return Record(target.label, f"{target.device.name}, {target.device.driver}", cases)


@dataclass(frozen=True)
class Agreement:
    """The cases that two targets both ran, by how their outputs compare."""

    identical: list[str] = field(default_factory=list)
    close: list[str] = field(default_factory=list)
    #: Farther apart than two right results can be, or failed on either target.
    different: list[str] = field(default_factory=list)
    #: Their inputs differed, as they may between releases.
    incomparable: list[str] = field(default_factory=list)


def _are_close(a: Evidence, b: Evidence) -> bool:
    with np.errstate(all="ignore"):
        same = (a.values == b.values) | (np.isnan(a.values) & np.isnan(b.values))
        widths = np.maximum(a.widths, b.widths)
        return bool(np.all(same | (np.abs(a.values - b.values) <= widths) | np.isinf(widths)))


def agreement(first: Record, second: Record) -> Agreement:
    result = Agreement()
    for name in (name for name in first.cases if name in second.cases):
        a, b = first.cases[name], second.cases[name]
        if a is None or b is None:
            result.different.append(name)
        elif a.question != b.question or a.values.shape != b.values.shape:
            result.incomparable.append(name)
        elif not _are_close(a, b):
            result.different.append(name)
        else:
            (result.identical if a.answer == b.answer else result.close).append(name)
    return result


def agreements(records: Sequence[Record]) -> dict[tuple[int, int], Agreement]:
    return {(a, b): agreement(records[a], records[b]) for a, b in itertools.combinations(range(len(records)), 2)}


def matrix(records: Sequence[Record], pairs: dict[tuple[int, int], Agreement]) -> str:
    def cell(a: int, b: int) -> str:
        pair = pairs.get((min(a, b), max(a, b)))
        return "-" if pair is None else f"{len(pair.identical)}/{len(pair.close)}/{len(pair.different)}"

    numbers = range(len(records))
    rows = [[f"{a + 1} {records[a].label}", *(cell(a, b) for b in numbers)] for a in numbers]
    lines = [
        "Cases whose outputs are identical/within bounds/different:",
        table([["", *(b + 1 for b in numbers)], *rows]),
    ]
    for device in dict.fromkeys(record.device for record in records):
        lines.append(f"{', '.join(str(a + 1) for a in numbers if records[a].device == device)}: {device}")
    for what, lists in (
        ("Different", [pair.different for pair in pairs.values()]),
        ("Left out of some pairs, since their inputs differ", [pair.incomparable for pair in pairs.values()]),
    ):
        if names := list(dict.fromkeys(itertools.chain(*lists))):
            lines.append(f"{what}: {', '.join(names[:10])}" + f" and {len(names) - 10} more" * (len(names) > 10))
    return "\n".join(lines)


def save(path: Path, records: Sequence[Record]) -> None:
    """Writes a NumPy archive: a JSON manifest, and the samples of every case, one after another."""
    targets, samples = [], [np.empty((2, 0))]
    for record in records:
        cases = {name: e and [e.question, e.answer, len(e.values)] for name, e in record.cases.items()}
        targets.append({"label": record.label, "device": record.device, "cases": cases})
        samples += [np.stack([e.values, e.widths]) for e in record.cases.values() if e]
    manifest = json.dumps({"format": FORMAT, "tileweld": __version__, "targets": targets}).encode()
    with atomic(path) as file:
        np.savez_compressed(file, manifest=np.frombuffer(manifest, np.uint8), samples=np.concatenate(samples, axis=1))


def load(path: Path) -> list[Record]:
    with path.open("rb") as file:
        try:
            archive = np.load(file, allow_pickle=False)
            manifest = json.loads(archive["manifest"].tobytes())
            if manifest["format"] != FORMAT:
                raise TileweldError(
                    f"{path} has format {manifest['format']}, and this Tileweld reads {FORMAT}. "
                    "Save it again with the same release"
                )
            return _records(manifest["targets"], archive["samples"].astype(np.float64), path.name)
        except (ValueError, LookupError, TypeError, AttributeError, EOFError, OSError, zipfile.BadZipFile, zlib.error):
            raise TileweldError(f"{path} is damaged, or is not from `tileweld conform --save`. Save it again") from None


def _records(targets: list[dict], samples: np.ndarray, origin: str) -> list[Record]:
    records, at = [], 0
    for target in targets:
        cases: dict[str, Evidence | None] = dict.fromkeys(target["cases"])
        for name, entry in target["cases"].items():
            if entry is not None:
                question, answer, count = entry
                values, widths = samples[:, at : at + count].reshape(2, count)
                cases[name], at = Evidence(question, answer, values, widths), at + count
        records.append(Record(f"{target['label']} ({origin})", str(target["device"]), cases))
    return records
