"""What a Program tells of itself: its kernels and its profile."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tileweld.blueprint.ir import Blueprint


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch of a run."""

    name: str
    #: The operators fused into it.
    ops: tuple[str, ...]
    #: Whether it came from the program cache, with no lowering.
    from_cache: bool
    schedule: Any = field(repr=False)
    _source: Callable[[], str] = field(repr=False)
    _blueprint: Callable[[], Blueprint] = field(repr=False)

    @cached_property
    def source(self) -> str:
        """The backend's code, as text."""
        return self._source()

    @cached_property
    def blueprint(self) -> Blueprint:
        return self._blueprint()


@dataclass(frozen=True)
class Row:
    name: str
    ops: tuple[str, ...]
    seconds: float
    #: The sizes of all that the kernel reads and writes.
    bytes: int
    flops: int

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.seconds if self.seconds > 0 else 0.0

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.seconds if self.seconds > 0 else 0.0


@dataclass(frozen=True)
class Profile:
    """Median device times. Independent kernels may overlap, so the rows needn't add up to `seconds`."""

    #: Device time of one run.
    seconds: float
    #: One for each of `Program.kernels`.
    rows: tuple[Row, ...]

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __str__(self) -> str:
        width = max((len(row.name) for row in self.rows), default=0) + 6
        total = sum(row.seconds for row in self.rows) or 1.0
        lines = [f"{'   # kernel':<{width + 4}}{'us':>10}{'share':>8}{'GB/s':>10}{'GFLOP/s':>11}"]
        lines += [
            f"{number:>4} {row.name:<{width - 1}}{row.seconds * 1e6:>10.1f}{row.seconds / total:>8.1%}"
            f"{row.bytes_per_second / 1e9:>10.1f}{row.flops_per_second / 1e9:>11.1f}"
            for number, row in enumerate(self.rows)
        ]
        lines.append(f"{'     run':<{width + 4}}{self.seconds * 1e6:>10.1f}")
        return "\n".join(lines)
