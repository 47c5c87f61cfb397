"""The family of recurrences."""

from collections.abc import Iterator

from tileweld.blueprint.capabilities import Capabilities, largest_team
from tileweld.fusion.body import Body
from tileweld.graph.primitives import Recurrence
from tileweld.kernels.family import Family
from tileweld.kernels.recurrence import direct, fragments, teams
from tileweld.kernels.recurrence.problem import root_of
from tileweld.kernels.schedule import Schedule


def launches(body: Body, schedule: Schedule) -> int:
    _, op = root_of(body)
    return 1 if schedule.kind == "serial" else 1 + op.steps * len(op.phases)


def schedules(body: Body, capabilities: Capabilities) -> Iterator[Schedule]:
    if capabilities.kind == "gpu" and largest_team(capabilities) > 1:
        yield from fragments.schedules(body, capabilities)
        yield from teams.schedules(body, capabilities)
    yield from direct.schedules(body, capabilities)


FAMILY = Family(
    lambda root: root is not None and isinstance(root.op, Recurrence),
    schedules,
    {"teams": teams.write, "fragments": fragments.write, "direct": direct.write_direct, "serial": direct.write_serial},
    order=lambda body, schedule, capabilities: (schedule.kind, schedule.slices, schedule.lanes),
    tiered=True,
    launches=launches,
)
