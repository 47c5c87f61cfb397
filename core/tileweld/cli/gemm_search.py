"""Measures one matrix product under a `GemmConfig`, and searches the configurations of each strategy."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tileweld import api
from tileweld.compiler.driver import plan_of
from tileweld.errors import LimitError, TileweldError
from tileweld.fusion import Group
from tileweld.graph import ops
from tileweld.graph.graph import Graph
from tileweld.graph.ops import GemmConfig
from tileweld.graph.primitives import Materialize, Matmul
from tileweld.graph.tensor import Array
from tileweld.progress import progress
from tileweld.runtime import Device, DeviceArray

#: Whether each reshapes the left and the right operand.
STRATEGIES = {"unreshaped": (False, False), "rhs-reshaped": (False, True), "both-reshaped": (True, True)}
#: Zero points of the left and right operands.
ZERO_POINTS = {"uint8": (131, 120), "int8": (3, -8)}
_BLOCKS = (
    *((4, 4, 4), (4, 4, 16), (8, 8, 4), (4, 8, 8), (8, 4, 16), (2, 4, 16), (8, 8, 16), (4, 16, 4)),
    *((2, 8, 4), (1, 4, 16), (8, 16, 4), (1, 16, 4), (2, 2, 8), (6, 8, 4), (4, 2, 16), (8, 4, 4)),
)


def strategy_of(config: GemmConfig) -> str:
    names = {switches: name for name, switches in STRATEGIES.items()}
    return names.get((config.reshape_lhs, config.reshape_rhs), "lhs-reshaped")


@dataclass(frozen=True)
class Measurement:
    config: GemmConfig
    #: Device seconds by stage: "reshape_lhs", "reshape_rhs", "zero_points" and "multiply".
    stages: dict[str, float]
    seconds: float
    #: Describes the first wrong element; empty if there is none.
    fault: str


@dataclass(frozen=True)
class Gemm:
    """`batch` products of M×K by K×N, on seeded data."""

    m: int
    n: int
    k: int
    batch: int
    dtype: str
    device: Device
    cache: bool = True
    repeats: int = 5

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    def measure(self, config: GemmConfig, tune: str = "off", *, keep: bool = True) -> Measurement:
        """Runs, checks and times the product. Without `keep`, its kernels stay out of the program cache."""
        graph = Graph()
        a = graph.input("a", (self.batch, self.m, self.k), self.dtype)
        b = graph.input("b", (self.batch, self.k, self.n), self.dtype)
        if self.dtype in ZERO_POINTS:
            graph.output("c", ops.matmul_integer(a, b, *ZERO_POINTS[self.dtype], config=config))
        else:
            graph.output("c", ops.matmul(a, b, config=config))
        with api.compile(graph, device=self.device, tune=tune, cache=self.cache and keep) as program:
            fault = self._fault(program.run(self._resident)["c"])
            profile = program.profile(self._resident, repeats=self.repeats)
            groups = plan_of(program).groups
        stages = dict.fromkeys(("reshape_lhs", "reshape_rhs", "zero_points", "multiply"), 0.0)
        for group, row in zip(groups, profile, strict=True):
            stages[_stage(group, groups[-1])] += row.seconds
        return Measurement(config, stages, profile.seconds, fault)

    def search(self, count: float, budget: float) -> tuple[dict[str, Measurement], list[Measurement]]:
        """Tries up to `count` configurations a strategy, in turns. Gives each one's best, and all those measured."""
        start = time.monotonic()
        best: dict[str, Measurement] = {}
        measured: list[Measurement] = []
        errors = []
        walks = {name: self._walk(name, best, count) for name in STRATEGIES}
        with progress(f"{self.m}x{self.n}x{self.k}", 1) as bar:
            for turn, configs in enumerate(itertools.zip_longest(*walks.values())):
                spent = (time.monotonic() - start) / budget
                if turn >= count or (turn and spent >= 1):
                    break
                for name, config in zip(walks, configs, strict=True):
                    if config is None:
                        continue
                    bar.show(max(spent, turn / count), name)
                    try:
                        measured.append(result := self.measure(config, keep=False))
                    except TileweldError as error:
                        errors.append(error)
                        continue
                    if not result.fault and (name not in best or result.seconds < best[name].seconds):
                        best[name] = result
        if errors and not measured:
            raise errors[0]
        return best, measured

    def _walk(self, name: str, best: dict[str, Measurement], count: float) -> Iterator[GemmConfig]:
        """Yields block sizes, likeliest first, and then one change of layout at a time to the best so far."""
        lhs, rhs = STRATEGIES[name]
        start = GemmConfig(reshape_lhs=lhs, reshape_rhs=rhs)
        changes: list[dict[str, int]] = []
        if rhs:
            changes += [{"h0": 4}, {"transpose_rhs": False}, {"h0": 16}, {"interleave_rhs": False}, {"h0": 2}]
        if lhs:
            changes[1:1] = [{"v0": 4}, {"transpose_lhs": True}]
            changes += [{"v0": 2}, {"interleave_lhs": False}, {"v0": 8}]
        sizes = _BLOCKS if math.isfinite(count) else (*_BLOCKS, *itertools.product(range(1, 9), *[(2, 4, 8, 16)] * 2))
        # Blocks far larger than the matrix only multiply padding.
        fitted = [(min(m0, self.m), _fit(n0, self.n), _fit(k0, self.k)) for m0, n0, k0 in sizes]
        blocks = list(dict.fromkeys(fitted))
        share = len(blocks) if not changes else int(min(len(blocks), max(1, count - len(changes), count / 2)))
        for m0, n0, k0 in blocks[:share]:
            yield dataclasses.replace(start, m0=m0, n0=n0, k0=k0)
        for change in changes:
            yield dataclasses.replace(best[name].config if name in best else start, **change)  # type: ignore[arg-type]

    @cached_property
    def _operands(self) -> tuple[Array, Array]:
        if self.dtype in ZERO_POINTS and self.k > 1 << 20:
            raise LimitError(f"K is {self.k:,}, so int32 sums could overflow. Use at most {1 << 20:,}")
        generator = np.random.default_rng(0)

        def seeded(*shape: int) -> Array:
            if self.dtype in ZERO_POINTS:
                return generator.integers(0, 256, shape, np.uint8).view(self.dtype)
            return generator.standard_normal(shape, np.float32).astype(self.dtype, copy=False)

        return seeded(self.batch, self.m, self.k), seeded(self.batch, self.k, self.n)

    @cached_property
    def _resident(self) -> dict[str, DeviceArray]:
        return dict(zip("ab", map(self.device.upload, self._operands), strict=True))

    @cached_property
    def _reference(self) -> tuple[Array, Array | float]:
        """The product in float64, which is exact for bytes, and how far from it each element may be."""
        zeros = ZERO_POINTS.get(self.dtype, (0, 0))
        a, b = (operand.astype(np.float64) - zero for operand, zero in zip(self._operands, zeros, strict=True))
        want = a @ b
        if self.dtype in ZERO_POINTS:
            return want, 0.0
        # Matrix units may truncate each sum, which is a whole ULP, and always the same way.
        summing = (8 + 2 * math.sqrt(self.k)) * 2.0**-23 * (np.abs(a) @ np.abs(b))
        info = np.finfo(self.dtype)
        return want, summing + float(info.eps) * np.abs(want) + float(info.tiny)

    def _fault(self, got: Array) -> str:
        want, bound = self._reference
        wrong = ~(np.abs(got - want) <= bound)
        if not wrong.any():
            return ""
        index = tuple(int(i) for i in np.unravel_index(np.argmax(wrong), wrong.shape))
        return (
            f"{wrong.sum():,} elements are wrong; the first, at {list(index)}, is {got[index]}, not {want[index]:.9g}"
        )


def _fit(width: int, extent: int) -> int:
    return min(width, 1 << (extent - 1).bit_length())


def _stage(group: Group, last: Group) -> str:
    if group is last or any(isinstance(step.op, Matmul) for step in group.body.steps):
        return "multiply"
    if not any(isinstance(step.op, Materialize) for step in group.body.steps):
        return "zero_points"
    return "reshape_lhs" if any(edge.name == "a" for edge in group.reads) else "reshape_rhs"
