"""What the compiler asks of a kernel family."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.ir import Blueprint
from tileweld.fusion.body import Body, BodyStep
from tileweld.kernels.layout import ConstantLayout
from tileweld.kernels.schedule import Schedule


class Family(NamedTuple):
    #: Whether it is the family for a body with this root, or with none.
    suits: Callable[[BodyStep | None], bool]
    #: Best first. One must have workgroups of one invocation, if that is all that the device has.
    schedules: Callable[[Body, Capabilities], Iterator[Schedule]]
    #: By `Schedule.kind`. Each takes the kernel's name last.
    writers: Mapping[str, Callable[[Body, Schedule, Capabilities, str], Blueprint]]
    #: How the constant weights of one of a body's contractions lie in memory, unless that is densely.
    weights_layout: Callable[[Body, BodyStep, Capabilities], ConstantLayout | None] = lambda body, root, capabilities: (
        None
    )
    #: Ranks a body's schedules by the registers that an invocation needs, in any unit.
    pressure: Callable[[Body, Schedule, Capabilities], float] = lambda body, x, _: x.lanes * math.prod(x.block)
    #: Where this is equal for two schedules, or for a body and its exact lengths, their results have the same bits.
    order: Callable[[Body, Schedule, Capabilities], Hashable] = lambda body, schedule, capabilities: schedule
    #: Whether, on a GPU, a body with lengths is worth a schedule for each of a few amounts of work.
    tiered: bool = False
    #: If not 0, the kernel is launched so many times in turn, and its last buffer holds each launch's number.
    launches: Callable[[Body, Schedule], int] = lambda body, schedule: 0


def no_sums(body: Body, schedule: Schedule, capabilities: Capabilities) -> Hashable:
    """The `order` of a family whose schedules only share out the results."""
    return None
