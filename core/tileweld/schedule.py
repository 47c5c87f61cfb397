"""How a kernel divides its work. A schedule changes the speed and the order of sums, never the meaning."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Schedule:
    #: Which of its family's kernels, such as map, rows or tiled.
    kind: str
    #: Invocations in a workgroup.
    workgroup: int
    #: Elements in each vector.
    lanes: int = 1
    #: What one invocation computes, or one subgroup where there are fragments.
    block: tuple[int, ...] = ()
    #: What one workgroup computes; for a contraction, rows, columns and the depth of a step.
    tile: tuple[int, ...] = ()
    #: Sliced-K: among how many of one workgroup's invocations, or subgroups, each sum is split.
    slices: int = 1
    #: Steps whose operands are in workgroup memory at a time.
    stages: int = 1
    #: A persistent kernel has so many workgroups, which loop over the tiles. With 0, each tile has its own.
    groups: int = 0

    def to_json(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {f.name: list(value) if isinstance(value, tuple) else value for f, value in values if value != f.default}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Schedule:
        values: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in data.items()}
        return Schedule(**values)

    def __str__(self) -> str:
        settings = self.to_json()
        parts = [settings.pop("kind")]
        for name, value in settings.items():
            parts.append(f"{name}={'x'.join(map(str, value)) if isinstance(value, list) else value}")
        return " ".join(parts)
