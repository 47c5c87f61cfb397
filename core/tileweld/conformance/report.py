"""Results as a table, as JSON and as JUnit XML."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

from tileweld._version import __version__
from tileweld.compiler.fingerprint import describe
from tileweld.conformance.catalog import LEVELS
from tileweld.conformance.result import STATUSES, Result
from tileweld.conformance.target import Target

FORMAT = 1


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others)]) for row in cells)


def _counts(results: Sequence[Result]) -> dict[str, int]:
    counted = Counter(result.status for result in results)
    return {status: counted[status] for status in STATUSES}


def summary(target: Target, results: Sequence[Result]) -> str:
    """Counts by level, and why cases were unsupported."""
    groups = {level: [result for result in results if result.case.startswith(level)] for level in LEVELS}
    rows: list[list[object]] = [["level", *STATUSES, "seconds"]]
    for name, some in (groups | {"all": list(results)}).items():
        if some:
            rows.append([name, *_counts(some).values(), f"{sum(result.seconds for result in some):.1f}"])
    reasons: dict[str, list[str]] = {}
    for result in results:
        if result.status == "unsupported":
            reasons.setdefault(result.message, []).append(result.case)
    notes = [
        f"Unsupported ({reason}): {', '.join(names[:3])}" + f" and {len(names) - 3} more" * (len(names) > 3)
        for reason, names in reasons.items()
    ]
    return "\n".join([f"{target.label}: {target.device.name}, {target.device.driver}", table(rows), *notes])


def as_json(runs: dict[Target, list[Result]]) -> dict[str, Any]:
    fields = ("status", "seconds", "message", "source", "command")
    targets = [
        {
            "label": target.label,
            "backend": target.device.backend,
            "device": target.device.name,
            "driver": target.device.driver,
            "switch": target.switch,
            "capabilities": describe(target.capabilities),
            "counts": _counts(results),
            "cases": [{"name": each.case} | {field: getattr(each, field) for field in fields} for each in results],
        }
        for target, results in runs.items()
    ]
    return {"format": FORMAT, "tileweld": __version__, "targets": targets}


def _xml_text(text: str) -> str:
    """A driver's message may hold characters that XML can't."""
    return re.sub("[^\t\n\r\x20-\ud7ff\ue000-\ufffd]", "?", text)


def as_junit(runs: dict[Target, list[Result]], unmatched: Sequence[str]) -> bytes:
    root = ElementTree.Element("testsuites", name="tileweld conform")
    suites = {target.label: results for target, results in runs.items()}
    if unmatched:
        suites["expected failures"] = [Result(name, "", "stale", message="It names no case") for name in unmatched]
    for label, results in suites.items():
        counts = _counts(results)
        totals = {
            "tests": len(results),
            "failures": counts["failed"] + counts["stale"],
            "skipped": counts["unsupported"] + counts["expected"],
            "time": round(sum(result.seconds for result in results), 3),
        }
        suite = ElementTree.SubElement(root, "testsuite", {name: str(n) for name, n in totals.items()}, name=label)
        for result in results:
            name, seconds = _xml_text(result.case), f"{result.seconds:.3f}"
            case = ElementTree.SubElement(suite, "testcase", classname=label, name=name, time=seconds)
            if result.status != "passed":
                tag = "failure" if result.status in ("failed", "stale") else "skipped"
                message = _xml_text(result.message.partition("\n")[0])
                ElementTree.SubElement(case, tag, type=result.status, message=message).text = _xml_text(
                    result.describe()
                )
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)
