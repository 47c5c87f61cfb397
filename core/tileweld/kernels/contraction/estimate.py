"""Estimates a contraction's time under a schedule, from its shape and the device's stated properties.

A schedule makes demands on a compute unit's arithmetic, its workgroup memory and its path to the cache, and it has a
chain of latencies. Each of the four is a weighted sum of counts, and the time is a smooth maximum of them. Only the
order of the estimates matters. `python -m benchmarks.schedules.fit` fits the weights to measurements.
"""

from dataclasses import replace
from operator import mul

from tileweld.blueprint.capabilities import Capabilities, fragment_shape
from tileweld.fusion.body import Parameter
from tileweld.kernels.contraction import fragments, squads, tiled
from tileweld.kernels.contraction.matrices import workgroup_counts
from tileweld.kernels.contraction.problem import Problem, Side, problems_of
from tileweld.kernels.contraction.weights import WEIGHTS
from tileweld.kernels.schedule import Schedule, ceil_div, dividing_power

#: Counts for arithmetic, workgroup memory, cache traffic and latency.
Demands = tuple[tuple[float, ...], ...]

#: The exponent of the smooth maximum.
SHARPNESS = 1.5
#: What a compute unit of a recent GPU holds, which neither API states: 32-bit registers, invocations and workgroups.
_REGISTERS, _INVOCATIONS, _WORKGROUPS = 65536, 2048, 32
_CACHE = 32 << 20


class Estimator:
    def __init__(self, problem: Problem, capabilities: Capabilities) -> None:
        self.problem, self.capabilities, body = problem, capabilities, problem.body
        self.problems = problems_of(body, capabilities)
        self.size = problem.element.itemsize
        self.shape = fragment_shape(problem.element, capabilities)
        self.asynchronous = fragments.copies_asynchronously(problem, capabilities)
        reads = [step.op for step in body.steps if isinstance(step.op, Parameter) and step.size == problem.root.size]
        #: Bytes that the epilogue reads and writes for each result, and its instructions.
        self.read = sum(body.read_types[op.index].itemsize for op in reads if op != problem.lhs.step.op)
        self.written = sum(dtype.itemsize for dtype in body.write_types)
        self.finishing = len(body.members) + 16 / dividing_power(problem.n, 8)
        #: Whether its vectors are too short to be loaded ahead. Narrow blocks then lose a third on NVIDIA's Vulkan.
        self.narrow = dividing_power(problem.n, 4) < 4
        #: The share of the left operand's loads that the cache can't serve.
        self.streamed = min(1, problem.lhs.step.size * self.size / _CACHE) * problem.inner / problem.k
        self.lhs_loads, self.rhs_loads = self._loads(problem.lhs), self._loads(problem.rhs)

    def _loads(self, side: Side) -> float:
        """The cost of fetching one element, in units of one unguarded vector load."""
        run = {"depth": side.depth_run, "line": side.line_run, None: 1}[side.grain]
        guarded = side.is_image and any(getattr(self.problem.op, "padding", ()))
        return (2 if guarded else 1) / min(run, 16 // self.size)

    def microseconds(self, schedule: Schedule) -> float:
        if schedule.kind == "squads":
            (rows, columns, step), (height, width) = schedule.tile, schedule.block
            tiles = sum(workgroup_counts(self.problems, replace(schedule, groups=0)))
            each = ceil_div(tiles, self.capabilities.compute_units)
            together = min(each, squads.residents(schedule, self.capabilities))
            cycles = max(
                rows * columns / 32, rows * columns * (1 / width + 1 / 64) + rows + columns, (rows + columns) * 2.9
            )
            cycles = max(cycles, 800 / squads.steps_ahead(schedule) / together) + 100 / together * (
                1 + 2 * (schedule.stages < 4)
            )
            ending = (
                rows * columns * (self.finishing / 100 + (self.read + self.written) / 24) / (1 + 0.5 * (together > 1))
            )
            fill = 1500 * (1 if schedule.groups else each / together)
            return (each * (cycles * ceil_div(self.problem.k, step) + ending) + fill) / 1750
        demands = zip(WEIGHTS[schedule.kind], self.demands(schedule), strict=True)
        return sum(sum(map(mul, weights, counts)) ** SHARPNESS for weights, counts in demands) ** (1 / SHARPNESS)

    def _rounds(self, groups: int, workgroup: int, registers: float, memory: int) -> tuple[int, float]:
        """Workgroups on the busiest compute unit, and how many lots of them run one after another."""
        each = ceil_div(groups, self.capabilities.compute_units)
        limits = (_REGISTERS / (min(registers, 256) * workgroup), _INVOCATIONS / workgroup, _WORKGROUPS)
        together = max(1, int(min(*limits, self.capabilities.unit_memory / (memory + 1))))
        return each, (ceil_div(each, together) + max(1, each / together)) / 2

    def demands(self, schedule: Schedule) -> Demands:
        return self._direct(schedule) if schedule.kind == "direct" else self._staged(schedule)

    def _staged(self, schedule: Schedule) -> Demands:
        problem, size, invocations, slices = self.problem, self.size, schedule.workgroup, schedule.slices
        (rows, columns, step), (height, width) = schedule.tile, schedule.block
        steps, results = ceil_div(problem.k, step), rows * columns
        staged, loads = (rows + columns) * step * size, (rows * self.lhs_loads + columns * self.rhs_loads) * step
        ahead = self.asynchronous and schedule.kind == "fragments" and schedule.stages > 1
        if schedule.kind == "fragments" and self.shape:
            memory = 16 * fragments.shared_chunks(problem, schedule, self.shape)
            bands = height // self.shape.m // fragments.bands_together(schedule, self.shape, memory // 16)
            products, cells, operands = float(results * step * size), float(step * size), (height + width) / 4
        else:
            cell = tiled.cell_depth(problem, self.capabilities)
            memory, bands = 16 * tiled.shared_vectors(schedule, cell), int(slices > 1)
            products, cells, operands = results * step / cell, step * 4 / cell, 2 * (height + width)
        fetched = (not ahead) * max(staged / 4, loads / 2) / invocations
        registers = results * slices / invocations + operands + fetched * (steps > 1) + 28
        across = ceil_div(problem.n, columns)
        groups = sum(workgroup_counts(self.problems, schedule))
        each, rounds = self._rounds(groups, invocations, registers, memory)
        work, turns, finishing = each * steps, rounds * steps, results * self.finishing
        # With no second workgroup to fill in, the arithmetic idles at each barrier.
        alone = rounds / each
        reads = results * cells * (1 / height + 1 / width)
        return (
            (
                work * products,
                work * loads,
                work * invocations,
                each * finishing,
                each * invocations,
                work * products * alone,
                work * alone,
            ),
            (
                work * reads,
                work * (rows + columns) * cells,
                each * results * slices,
                work * max(0, registers - 240) * invocations,
            ),
            (
                work * staged,
                work * staged * (step * size < 64),
                work * staged * (step * size < 128),
                each * results * (self.read + self.written),
            ),
            (
                1,
                rounds,
                turns * (schedule.stages == 1),
                turns * (schedule.stages > 1 and not ahead),
                turns * ahead,
                turns * ahead / max(1, schedule.stages - 1),
                turns * products / invocations,
                turns * reads / invocations,
                turns * loads / invocations,
                turns * loads / invocations * (problem.lhs.grain is None),
                turns * (step * size) ** 0.5 * self.streamed / across,
                rounds * bands,
                rounds * bands * self.read,
                rounds * finishing / invocations,
                rounds * results * slices / invocations,
                each * finishing * self.narrow / width,
            ),
        )

    def _direct(self, schedule: Schedule) -> Demands:
        problem, invocations, slices = self.problem, schedule.workgroup, schedule.slices
        rows, columns, step = schedule.block
        blocks = problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, columns)
        turns, results = ceil_div(problem.k, step * slices), rows * columns
        registers = results + (rows + columns) * step + 24
        each, rounds = self._rounds(ceil_div(blocks * slices, invocations), invocations, registers, 0)
        count, loads = each * invocations, (rows * self.lhs_loads + columns * self.rhs_loads) * step
        exchanges = results * (slices.bit_length() - 1)
        beyond = results * slices // self.capabilities.lockstep * (slices > self.capabilities.lockstep)
        # Invocations that don't share a row of the left operand, or split it, each read a cache line of their own.
        sharing = min(self.capabilities.lockstep // slices or 1, ceil_div(problem.n, columns))
        scatter = rows / (sharing * min(slices, 8))
        return (
            (
                count * turns * results * step,
                count * turns * loads,
                count * exchanges,
                count * results * self.finishing / slices,
                count,
            ),
            (
                count * beyond,
                count * turns * scatter,
                count * turns * columns / min(slices, 8),
                count * turns * step * (problem.rhs.grain == "line"),
            ),
            (
                count * turns * rows * step * self.size / sharing,
                count * turns * columns * step * self.size * (problem.m <= rows),
            ),
            (
                1,
                rounds,
                rounds * turns,
                rounds * turns * loads,
                rounds * turns * results * step,
                rounds * exchanges,
                rounds * beyond,
            ),
        )
