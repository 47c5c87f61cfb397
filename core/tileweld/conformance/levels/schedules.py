"""The schedules that a tuner may choose in place of the default, for one group of each kind."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tileweld import kernels
from tileweld.conformance import mirror as m
from tileweld.conformance.case import Case
from tileweld.conformance.result import Unsupported
from tileweld.conformance.twins import Twin, TwinGraph, graph_case
from tileweld.fusion import Group, Plan
from tileweld.runtime.device import Device


def _linear(g: TwinGraph, rows: int, depth: int, columns: int, dtype: str) -> Twin:
    y = m.matmul(g.input((rows, depth), dtype), g.input((depth, columns), dtype))
    return m.relu(y + g.input((columns,), y.dtype))


def _conv(g: TwinGraph, channels: int, outputs: int, groups: int, dtype: str) -> Twin:
    w = g.constant((outputs, 3, 3, channels // groups), dtype)
    y = m.conv2d(g.input((2, 11, 13, channels), dtype), w, padding=1, groups=groups)
    return y + g.input(y.shape, dtype)


#: How many schedules of each are tried.
_GROUPS: dict[str, tuple[int, Callable[[TwinGraph], Twin]]] = {
    "matmul/float32": (8, lambda g: _linear(g, 141, 203, 137, "float32")),
    "matmul/float16": (8, lambda g: _linear(g, 141, 272, 136, "float16")),
    "matmul/int8": (6, lambda g: _linear(g, 141, 528, 144, "int8")),
    "conv2d/float32": (6, lambda g: _conv(g, 24, 72, 1, "float32")),
    "conv2d/float16": (8, lambda g: _conv(g, 64, 136, 1, "float16")),
    "depthwise/float16": (4, lambda g: _conv(g, 24, 24, 24, "float16")),
    "softmax/float32": (4, lambda g: m.softmax(g.input((19, 1000)))),
    "column_sums/float16": (4, lambda g: m.reduce("sum", g.input((301, 72), "float16"), 0)),
    "transpose/uint8": (3, lambda g: m.permute(g.input((3, 80, 144), "uint8"), (0, 2, 1))),
    "map/float16": (3, lambda g: g.input((67, 48), "float16") * g.input((48,), "float16")),
}


def most_varied(schedules: Sequence[kernels.Schedule]) -> Iterator[kernels.Schedule]:
    """Yields all but the default, at each step the one with the most settings that none before it had."""
    settings = {each: {(each.kind, *map(str, item)) for item in each.to_json().items()} for each in schedules}
    tried = settings.pop(schedules[0])
    while settings:
        chosen = max(settings, key=lambda each: len(settings[each] - tried))
        tried |= settings.pop(chosen)
        yield chosen


def _choose(number: int, plan: Plan, device: Device) -> list[kernels.Schedule | None]:
    def pick(group: Group) -> kernels.Schedule | None:
        varied = most_varied(kernels.schedules(group.body, device.capabilities))
        return next((schedule for at, schedule in enumerate(varied, 1) if at == number), None)

    chosen = [pick(group) for group in plan.groups]
    if not any(chosen):
        raise Unsupported("needs more schedules than this device has for the group")
    return chosen


def cases() -> Iterator[Case]:
    for name, (count, build) in _GROUPS.items():
        for number in range(1, count + 1):
            yield graph_case(f"fused/schedule/{name}/{number}", build, scheduler=partial(_choose, number))
