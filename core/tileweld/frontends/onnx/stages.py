"""Cuts a network where the host must see what the device computed: for control flow, and for sizes that data decides.

Each node goes to the earliest level that it can. Even levels are stages, which compile to Programs, and odd ones are
steps on the host.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from tileweld.frontends.onnx.network import Network, TensorInfo
from tileweld.frontends.onnx.node import Converter, NodeInfo

#: What shape arithmetic is written with. From small integer inputs it is computed when compiling, and needs no cut.
_LIGHT = frozenset(
    "Add And Cast Concat Div Equal Gather Greater Identity Less Max Min Mod Mul Neg Not Or Reshape Slice "  # noqa: SIM905
    "Squeeze Sub Unsqueeze Where".split()
)
_SMALL = 64


@dataclass(frozen=True, eq=False)
class Stage:
    #: Its inputs are all `captured`. A step on the host has a single node.
    network: Network
    on_host: bool
    #: Why the run stops before it.
    cuts: tuple[str, ...]


def _is_light(info: TensorInfo) -> bool:
    sizes = [size if isinstance(size, int) else math.inf for size in ([None] if info.shape is None else info.shape)]
    return info.dtype.kind in "iub" and math.prod(sizes) <= _SMALL


def stages_of(network: Network) -> list[Stage]:
    levels: dict[str, int] = defaultdict(lambda: -1)
    given = {*network.inputs, *network.captured}
    heavy = {name for name in given if name not in network.inputs or not _is_light(network.inputs[name])}
    boxed = set(given)
    #: The nodes that depend on initializers alone, by output. Each stage computes those that it needs.
    constant: dict[str, int] = {}
    members: dict[int, list[int]] = defaultdict(list)
    cuts: dict[int, list[str]] = defaultdict(list)
    for number, (node, converter) in enumerate(network.nodes):
        sources, made = list(filter(None, node.inputs)), list(filter(None, node.outputs))
        if not node.varies and all(
            name in constant or (name in network.initializers and name not in given) for name in sources
        ):
            constant |= dict.fromkeys(made, number)
            continue
        level = max((levels[name] for name in sources), default=-1)
        if (converter.on_host and node.varies) or (converter.shuffles and boxed.intersection(node.inputs[:1])):
            level |= 1
            boxed.update(made)
        else:
            level += level % 2
            needed = (node.inputs[at] for at in converter.by_value if at < len(node.inputs))
            if late := next((name for name in needed if name in heavy and levels[name] == level), None):
                cuts[level := level + 2].append(f"{node.label} needs the value of {late!r}")
        if node.varies and (node.op_type not in _LIGHT or heavy.intersection(sources)):
            heavy.update(made)
        levels.update(dict.fromkeys(made, level))
        members[level].append(number)
    if set(members) <= {0}:
        return [Stage(network, False, ())]

    stages: list[Stage] = []
    wanted = set(network.outputs)
    for level in sorted({*members, -2}, reverse=True):
        for numbers in [[n] for n in reversed(members[level])] if level % 2 else [members[level]]:
            if level == -2:
                numbers = [constant[name] for name in wanted if name in constant]
            if nodes := _with_constants(network, numbers, {} if level % 2 else constant):
                made = [name for node, _ in nodes for name in node.outputs if name]
                read = dict.fromkeys(name for node, _ in nodes for name in node.inputs if name)
                own = (name for name in made if name in wanted and (level == -2 or name not in constant))
                captured = tuple(sorted(read.keys() - made))
                why = [_why_on_host(*nodes[0])] if level % 2 else cuts[level]
                stages.append(Stage(Network({}, tuple(own), {}, nodes, captured, {}), bool(level % 2), tuple(why)))
                wanted.update(captured)
    return stages[::-1]


def _why_on_host(node: NodeInfo, converter: Converter) -> str:
    return f"{node.label} runs on the host{', in float64' * converter.in_float64}"


def _with_constants(
    network: Network, numbers: list[int], constant: dict[str, int]
) -> tuple[tuple[NodeInfo, Converter], ...]:
    found, pending = set(numbers), list(numbers)
    while pending:
        more = {constant[name] for name in network.nodes[pending.pop()][0].inputs if name in constant} - found
        found |= more
        pending += more
    return tuple(network.nodes[number] for number in sorted(found))
