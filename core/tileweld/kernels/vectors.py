"""The vector width and workgroup size that suit a sweep over memory."""

from tileweld.blueprint.capabilities import Capabilities
from tileweld.fusion.body import Body, Parameter
from tileweld.graph.sizes import typical
from tileweld.kernels.schedule import ceil_power, floor_power


def preferred_lanes(body: Body, capabilities: Capabilities) -> int:
    """Accesses of 16 bytes on a GPU, whole registers on a CPU, and never less than a word."""
    if capabilities.kind == "cpu":
        return max(4, capabilities.vector_width)
    if capabilities.registers < 64:
        return 4
    largest = max(typical(step.size) for step in body.members)
    swept = (step.op for step in body.steps if 4 * typical(step.size) > largest)
    sizes = [body.read_types[op.index].itemsize for op in swept if isinstance(op, Parameter)]
    sizes += [dtype.itemsize for dtype in body.write_types]
    return min(16 // min(sizes), 32 // max(sizes))


def preferred_workgroup(invocations: int, capabilities: Capabilities) -> int:
    """Large enough to hide the cost of a workgroup, small enough that every compute unit gets some."""
    lockstep = capabilities.lockstep
    if lockstep == 1 and capabilities.kind == "cpu":
        return 1
    spread = floor_power(typical(invocations) // (2 * capabilities.compute_units))
    return min(max(spread, 2 * lockstep), 256, ceil_power(invocations), floor_power(capabilities.max_workgroup))


def workgroup_choices(capabilities: Capabilities) -> list[int]:
    sizes = (64, 128, 256, 512) if capabilities.lockstep > 1 else (1,)
    return [size for size in sizes if size <= capabilities.max_workgroup] or [1]
