"""What can come of running a case."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from tileweld.graph.tensor import Array

#: "expected" failed and is listed as failing. "stale" is listed so, but passed.
Status = Literal["passed", "failed", "unsupported", "expected", "stale"]
STATUSES: tuple[Status, ...] = ("passed", "failed", "unsupported", "expected", "stale")


class Failure(Exception):
    """The backend did something wrong."""

    def __init__(self, message: str, source: str = "") -> None:
        super().__init__(message)
        self.source = source


class Unsupported(Exception):
    """The case needs a capability that the device doesn't state, and for which the core has no stand-in."""


@dataclass(frozen=True)
class Evidence:
    """What a case computed, small enough to keep and to compare with another device's."""

    #: Digests of the case's inputs, and of every bit of its outputs.
    question: str
    answer: str
    #: Evenly spaced elements of each output, and how far apart two right values of each may be.
    values: Array
    widths: Array


@dataclass(frozen=True)
class Result:
    case: str
    #: The target's label, such as "opencl" or "vulkan:1/no-vectors".
    target: str
    status: Status
    seconds: float = 0.0
    message: str = ""
    #: Of the kernel at fault.
    source: str = ""
    #: Runs this case alone.
    command: str = ""
    evidence: Evidence | None = field(default=None, repr=False, compare=False)

    def describe(self, source_lines: int | None = None) -> str:
        lines = self.source.splitlines()
        if source_lines is not None and len(lines) > source_lines:
            lines[source_lines:] = [f"... and {len(lines) - source_lines:,} more lines, which the command below shows"]
        parts = [f"{self.status.upper()} {self.case} on {self.target}", self.message, "\n".join(lines)]
        return "\n".join([*filter(None, parts), f"Repeat with: {self.command}"])
