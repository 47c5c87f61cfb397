"""An author's list of the cases that are known to fail."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from tileweld.conformance.catalog import by_name
from tileweld.conformance.result import Result
from tileweld.errors import TileweldError


@dataclass(frozen=True)
class ExpectedFailure:
    #: Patterns, which may hold * and ?.
    case: str
    target: str
    reason: str

    def covers(self, result: Result) -> bool:
        return fnmatchcase(result.case, self.case) and fnmatchcase(result.target, self.target)


def read(path: str | os.PathLike[str]) -> list[ExpectedFailure]:
    """Each line is a case's name, then optionally a target's label, then optionally # and a reason."""
    try:
        lines = Path(path).read_text("utf-8-sig").splitlines()
    except UnicodeError:
        raise TileweldError(f"{path} is not UTF-8 text. List one case on each line") from None
    entries = []
    for number, line in enumerate(lines, 1):
        text, _, reason = line.partition("#")
        match text.split():
            case [case]:
                entries.append(ExpectedFailure(case, "*", reason.strip()))
            case [case, target]:
                entries.append(ExpectedFailure(case, target, reason.strip()))
            case [_, _, *_]:
                raise TileweldError(
                    f"{path}, line {number}: expected a case and a target at most. Put # before a reason"
                )
    return entries


def judge(result: Result, entries: Iterable[ExpectedFailure]) -> Result:
    """Every case that an entry covers must fail: otherwise the entry would hide the next fault there."""
    entry = next((entry for entry in entries if entry.covers(result)), None)
    if entry is None or result.status == "unsupported":
        return result
    if result.status == "passed":
        return replace(result, status="stale", message=f"It passes. Remove or narrow the expected failure {entry.case}")
    return replace(result, status="expected", message="\n".join(filter(None, [entry.reason, result.message])))


def unmatched(entries: Iterable[ExpectedFailure]) -> list[str]:
    """The entries that name no case in the whole suite."""
    return [entry.case for entry in entries if not any(fnmatchcase(name, entry.case) for name in by_name())]
