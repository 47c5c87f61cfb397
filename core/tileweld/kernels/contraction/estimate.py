"""Estimates a contraction's time under a schedule, from its shape and the device's stated properties.

A schedule keeps three parts of the busiest compute unit occupied: its issue slots, its workgroup memory, and its path
to the cache. Each workgroup also has a chain of latencies. Each of the four is a sum of counts times `costs`, and the
time is a smooth maximum of them. Only the order of the estimates matters.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tileweld.blueprint.capabilities import Capabilities, fragment_shape
from tileweld.blueprint.warpgroups import ROWS
from tileweld.fusion.body import Parameter
from tileweld.fusion.deferral import cost
from tileweld.graph.sizes import is_fixed, typical
from tileweld.kernels.contraction import costs, fragments, tiled, warpgroups
from tileweld.kernels.contraction.matrices import tile_count
from tileweld.kernels.contraction.problem import GemmProblem, Side
from tileweld.kernels.schedule import Schedule, ceil_div, dividing_power

#: For each of the four, counts by their names in `costs`.
Demands = tuple[dict[str, float], ...]

#: The exponent of the smooth maximum.
SHARPNESS = 2.0
#: What a compute unit of a recent GPU holds, which neither API states: 32-bit registers, invocations and workgroups.
_REGISTERS, _INVOCATIONS, _WORKGROUPS = 65536, 2048, 32
#: An invocation's registers for addresses and counters, and those that a compiler leaves unused before it spills.
_OVERHEAD, _MARGIN = 28, 15
_CACHE_LINE, _VECTOR = 128, 16
#: The instructions that decode a packed weight.
_DECODING = 5


class _Tile(NamedTuple):
    """What sets the kernels that stage their operands apart, for one workgroup."""

    #: The name of its products' cost, and how many it makes in a step.
    unit: str
    products: float
    #: Bytes that it reads from workgroup memory in a step.
    reads: float
    #: How many workgroups a compute unit holds, and the registers that an invocation needs.
    together: int
    registers: float
    #: Steps that a load is started before it is needed.
    ahead: float
    #: Rounds in which sums pass through workgroup memory.
    exchanges: int


class Estimator:
    def __init__(self, problems: Sequence[GemmProblem], capabilities: Capabilities) -> None:
        self.problems, self.problem, self.capabilities = problems, (problem := problems[0]), capabilities
        body, self.size = problem.body, problem.element.itemsize
        self._varies = not is_fixed(problem.root.size)
        self.shape = fragment_shape(problem.element, capabilities)
        self.asynchronous = fragments.copies_asynchronously(problem, capabilities)
        reads = [step.op for step in body.steps if isinstance(step.op, Parameter) and step.size == problem.root.size]
        addends = [body.read_types[op.index] for op in reads if op not in (problem.lhs.step.op, problem.rhs.step.op)]
        #: Bytes that the epilogue moves for each result, and its operators, with those for each vector's address.
        self.moved = sum(dtype.itemsize for dtype in (*addends, *body.write_types)) / len(problems)
        self.operators = cost(step.op for step in body.members) / len(problems) + 16 / dividing_power(problem.n, 8)
        self.lhs_loads, self.rhs_loads = self._loads(problem.lhs), self._loads(problem.rhs)
        total: float = typical(problem.lhs.step.size) * self.size
        total += sum(
            typical(each.rhs.operand.size) * self.size + typical(each.root.size) * self.moved for each in problems
        )
        self.memory_bytes = total / capabilities.compute_units

    def _loads(self, side: Side) -> float:
        """The cost of fetching one element, in units of one unmasked vector load."""
        run = {"depth": side.depth_run, "line": side.line_run, None: 1}[side.contiguous_axis]
        masked = side.is_image and any(getattr(self.problem.op, "padding", ()))
        return (2 if masked else 1) / min(run, _VECTOR // self.size)

    def cycles(self, schedule: Schedule) -> float:
        each = vars(costs)
        sums = (sum([each[name] * count for name, count in part.items()]) for part in self.demands(schedule))
        return sum(total**SHARPNESS for total in sums) ** (1 / SHARPNESS)

    def spills(self, schedule: Schedule) -> float:
        """Registers that an invocation needs beyond the device's."""
        is_tiled = schedule.kind not in ("direct", "streamed")
        needed = self._tile(schedule).registers if is_tiled else self._direct_registers(schedule)
        return max(0, needed - self.capabilities.registers)

    def demands(self, schedule: Schedule) -> Demands:
        return self._direct(schedule) if schedule.kind == "direct" else self._staged(schedule)

    def _together(self, workgroup: int, registers: float, memory: int) -> int:
        limits = (_REGISTERS / (min(registers, 256) * workgroup), _INVOCATIONS / workgroup, _WORKGROUPS)
        return max(1, int(min(*limits, self.capabilities.unit_memory / (memory + 1))))

    def _rounds(self, groups: int, together: int) -> tuple[float, float]:
        """Workgroups on the busiest compute unit, and the number of waves in which they run."""
        if self._varies:  # On average, half of the last round is idle. An exact fit at one length means nothing.
            each = max(1.0, groups / self.capabilities.compute_units + 0.5)
            return each, max(1, each / together + 0.25 * (together > 1))
        each = ceil_div(groups, self.capabilities.compute_units)
        return each, (ceil_div(each, together) + max(1, each / together)) / 2

    def _step_loads(self, rows: int, columns: int, step: int) -> float:
        return (rows * self.lhs_loads + columns * self.rhs_loads) * step

    def _tile(self, schedule: Schedule) -> _Tile:
        (rows, columns, step), (height, width) = schedule.tile, schedule.block
        results, depth = rows * columns, step * self.size
        # Unless they are copied, the next step's operands take registers on their way. So do their addresses, two each,
        # but a compiler would sooner work those out again than spill.
        addresses = 2 * self._step_loads(*schedule.tile) / schedule.workgroup
        fetched = max((rows + columns) * depth / 4 / schedule.workgroup, addresses / 4) * (self.problem.k > step)
        registers = results * schedule.slices / schedule.workgroup + _OVERHEAD
        if schedule.kind == "squads":
            together, reads = (
                warpgroups.residents(schedule, self.capabilities),
                results * depth * (1 / ROWS + 1 / width),
            )
            return _Tile(
                "WARPGROUP_PRODUCT", results * depth, reads, together, registers, warpgroups.steps_ahead(schedule), 0
            )
        if schedule.kind == "fragments" and self.shape:
            chunks = fragments.shared_chunks(self.problem, schedule, self.shape)
            exchanges = height // self.shape.m // fragments.bands_together(schedule, self.shape, chunks)
            exchanges *= not fragments.finishes_in_registers(self.problem, schedule, self.capabilities)
            copies = self.asynchronous and schedule.stages > 1
            unit, products, ahead = "FRAGMENT_PRODUCT", float(results * depth), schedule.stages - 1 if copies else 1
            registers += (height + width) / 4 + fetched * (not copies)
            if fragments.loops_within_steps(self.capabilities) and step == schedule.slices * self.shape.k:
                registers += (height + width) * schedule.stages  # A loop of one iteration is unrolled.
            addresses *= not copies
        else:
            cell = tiled.cell_depth(self.problem, self.capabilities)
            chunks, exchanges = tiled.shared_vectors(schedule, cell), int(schedule.slices > 1)
            unit, products, ahead, depth = "MULTIPLY_ADD", results * step / cell, 1, step * 4 // cell
            registers += 2 * (height + width) + fetched
        together = self._together(schedule.workgroup, registers + addresses, _VECTOR * chunks)
        return _Tile(unit, products, results * depth * (1 / height + 1 / width), together, registers, ahead, exchanges)

    def _staged(self, schedule: Schedule) -> Demands:
        problem, invocations, (rows, columns, step) = self.problem, schedule.workgroup, schedule.tile
        steps, results = ceil_div(problem.k, step), rows * columns
        staged, loads, tile = (
            (rows + columns) * step * self.size,
            self._step_loads(*schedule.tile),
            self._tile(schedule),
        )
        each, rounds = self._rounds(sum(tile_count(x, rows, columns) for x in self.problems), tile.together)
        # `work` is all the steps that the compute unit runs, and `serial_steps` those that run one after another. `own`
        # turns a workgroup's count into what one invocation does, over all rounds.
        work, serial_steps, own = each * steps, rounds * steps, rounds / invocations
        exchanged = results * schedule.slices * (tile.exchanges > 0)
        barriers = 2 if schedule.stages == 1 else 1
        issue = {
            tile.unit: work * tile.products,
            "COPY" if schedule.kind == "squads" else "LOAD": work * loads,
            "GATHER": work * rows * step * (problem.lhs.contiguous_axis is None),
            "BARRIER": work * invocations * barriers,
            "OPERATOR": each * results * self.operators,
            "INVOCATION": (tile.together if schedule.groups else each) * invocations,
        }
        if problem.rhs.packing:
            issue["MULTIPLY_ADD"] = issue.get("MULTIPLY_ADD", 0) + work * columns * step * _DECODING
        shared = {
            "SHARED_READ": work * tile.reads,
            "SHARED_WRITE": work * staged,
            "EXCHANGE": each * exchanged,
            "SPILL": work * max(0, tile.registers + _MARGIN - self.capabilities.registers) * invocations,
        }
        cache = {
            "CACHE_READ": work * staged,
            "PARTIAL_LINE": work * staged * max(0, _CACHE_LINE / (step * self.size) - 1),
            "RESULT_BYTE": each * results * self.moved,
            "MEMORY_BYTE": self.memory_bytes,
        }
        latency = {
            "START": 1 if schedule.groups else rounds,
            "ADDRESS": loads / invocations,
            "STEP": serial_steps * barriers,
            "PRODUCT_LATENCY": serial_steps * (schedule.kind == "squads" and tile.ahead == schedule.stages - 1),
            "CACHE_LATENCY": serial_steps / tile.ahead,
            "OWN_LOAD": own * steps * loads,
            "OWN_GATHER": own * steps * rows * step * (problem.lhs.contiguous_axis is None),
            "OWN_SHARED_READ": own * steps * tile.reads,
            f"OWN_{tile.unit}": own * steps * tile.products,
            "OWN_OPERATOR": own * results * self.operators,
            "OWN_RESULT_BYTE": own * results * self.moved,
            "OWN_EXCHANGE": own * exchanged,
            "EXCHANGE_LATENCY": rounds * tile.exchanges,
        }
        return issue, shared, cache, latency

    def _direct_registers(self, schedule: Schedule) -> float:
        rows, columns, step = schedule.block
        return rows * columns + (rows + columns) * step + _OVERHEAD

    def _direct(self, schedule: Schedule) -> Demands:
        problem, invocations, slices = self.problem, schedule.workgroup, schedule.slices
        (rows, columns, step), lockstep = schedule.block, self.capabilities.lockstep
        blocks = sum(x.batch * ceil_div(x.m, rows) * ceil_div(x.n, columns) for x in self.problems)
        steps, results = ceil_div(problem.k, step * slices), rows * columns
        together = self._together(invocations, self._direct_registers(schedule), 0)
        each, rounds = self._rounds(ceil_div(blocks * slices, invocations), together)
        count, loads = each * invocations, self._step_loads(*schedule.block)
        work, serial_steps, shuffles = count * steps, rounds * steps, results * (slices.bit_length() - 1)
        exchanged = results * slices // lockstep * (slices > lockstep)
        # Invocations that don't share a row of the left operand, or split it, each read a cache line of their own.
        sharing = min(lockstep // slices or 1, ceil_div(problem.n, columns))
        lines = (rows / sharing + columns) / min(slices, _CACHE_LINE // _VECTOR)
        issue = {
            "MULTIPLY_ADD": work * (results + (rows + columns) * (self.size < 4)) * step,
            "LOAD": work * loads,
            "SHUFFLE": count * shuffles,
            "OPERATOR": count * results * self.operators / slices,
            "INVOCATION": count,
        }
        shared = {"EXCHANGE": count * exchanged, "LINE": work * lines}
        cache = {
            "CACHE_READ": work * step * self.size * (rows / sharing + columns * (problem.m <= rows)),
            "MEMORY_BYTE": self.memory_bytes,
        }
        latency = {
            "START": rounds,
            "CACHE_LATENCY": serial_steps,
            "OWN_LOAD": serial_steps * loads,
            "OWN_MULTIPLY_ADD": serial_steps * results * step,
            "OWN_EXCHANGE": rounds * (shuffles + exchanged),
            "EXCHANGE_LATENCY": rounds * (slices > lockstep),
        }
        return issue, shared, cache, latency
