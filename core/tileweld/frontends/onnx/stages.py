"""Finds a network's graph breaks, where the host must see what the device computed: control flow, and sizes that data
decides."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from tileweld.frontends.common.partition import Partition, Place
from tileweld.frontends.common.source import TensorInfo
from tileweld.frontends.onnx.network import Network
from tileweld.frontends.onnx.node import Converter, NodeInfo
from tileweld.frontends.onnx.types import CODES

#: What shape arithmetic is written with. From small integer inputs it is computed when compiling, with no break.
_LIGHT = frozenset(
    "Add And Cast Concat Div Equal Gather Greater Identity Less Max Min Mod Mul Neg Not Or Reshape Slice "  # noqa: SIM905
    "Squeeze Sub Unsqueeze Where".split()
)
_SELECTIONS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_ROOTS = ("Pow", "Reciprocal", "Round", "Sqrt")
_FLOATS = (CODES["float32"], CODES["float64"])
_SMALL = 64


@dataclass(frozen=True, eq=False)
class Subnetwork:
    """A stage, or a single node that runs on the host."""

    #: Its inputs are all `captured`.
    network: Network
    on_host: bool
    #: Why the run stops before it.
    breaks: tuple[str, ...]
    #: Whether it is a step on the host whose nodes all compute on arrays.
    is_arithmetic: bool = False


def _is_light(info: TensorInfo) -> bool:
    sizes = [size if isinstance(size, int) else math.inf for size in ([None] if info.shape is None else info.shape)]
    return info.dtype.kind in "iub" and math.prod(sizes) <= _SMALL


def _shape_arithmetic(network: Network) -> set[str]:
    """The names that decide a shape with no device's work in between, which a predicted length has."""
    names: set[str] = set()
    for node, converter in reversed(network.nodes):
        if not node.varies and names.intersection(node.outputs):
            names.update(converter.read(node.inputs))
        names.update(node.inputs[at] for at in converter.by_value if at < len(node.inputs))
    return names - {""}


def _beyond_dims(network: Network) -> set[NodeInfo]:
    """The nodes that follow from shapes alone, but not as a polynomial of them, up to where a float is rounded.

    An image that is scaled by 800 / min(height, width) has some.
    """
    constants, floats, fractions, found = set(network.initializers), set[str](), set[str](), set[NodeInfo]()
    deciding = _shape_arithmetic(network)
    constants -= {*network.inputs, *network.captured}
    for node, converter in network.nodes:
        reads = [*filter(None, node.inputs)]
        if node.varies or converter.unread or converter.on_host or converter.shuffles:
            continue
        if constants.issuperset(reads):
            constants.update(node.outputs)
            continue
        changing = [name for name in reads if name in floats]
        is_hard = {"Div": reads[-1] in floats, "Mul": len(changing) > 1}.get(node.op_type, node.op_type in _ROOTS)
        if (is_hard or fractions.intersection(reads)) and deciding.intersection(node.outputs):
            found.add(node)
        gives_floats = node.attributes["to"] in _FLOATS if node.op_type == "Cast" else bool(changing)
        if gives_floats:
            floats.update(node.outputs)
            if node in found and node.op_type not in ("Ceil", "Floor", "Round"):
                fractions.update(node.outputs)
    return found


def _partition(network: Network, on_host: Collection[NodeInfo] = ()) -> Partition[int, str]:
    """`on_host` has nodes that need no break, but would tie a graph to its shapes."""
    partition = Partition[int, str]()
    given = {*network.inputs, *network.captured}
    #: What only the device should compute.
    heavy = {name for name in given if name not in network.inputs or not _is_light(network.inputs[name])}
    #: What the host holds. If that is a sequence, the host also rearranges it.
    boxed = set(given)
    constants = network.initializers.keys() - given
    #: What the host may read, and so must be the result of a stage.
    shown = {
        name for node, converter in network.nodes if converter.on_host or converter.shuffles for name in node.inputs
    }
    shown.update(network.outputs)
    for number, (node, converter) in enumerate(network.nodes):
        reads, makes = list(filter(None, node.inputs)), list(filter(None, node.outputs))
        place: Place = "device"
        if not node.varies and constants.issuperset(reads):
            place = "constant"
            constants.update(makes)
        elif node in on_host:
            place = "host"
        elif (converter.on_host and node.varies) or (converter.shuffles and boxed.intersection(node.inputs[:1])):
            place = "host"
            boxed.update(makes)
        elif not node.varies and not converter.unread and shown.isdisjoint(makes):
            # Each stage repeats what follows from shapes alone, and so knows how that depends on its Dims.
            place = "anywhere"
        needed = (node.inputs[at] for at in converter.by_value if at < len(node.inputs))
        by_value = {name: f"{node.label} needs the value of {name!r}" for name in needed if name in heavy}
        partition.add(number, reads, makes, place, by_value)
        if node.varies and (node.op_type not in _LIGHT or heavy.intersection(reads)):
            heavy.update(makes)
    return partition


def stages_of(network: Network) -> list[Subnetwork]:
    if not has_breaks(network):
        return [Subnetwork(network, False, ())]
    stages, arithmetic = [], _beyond_dims(network)
    selections = {node for node, _ in network.nodes if node.op_type in _SELECTIONS}
    for piece in _partition(network, arithmetic | selections).pieces(network.outputs):
        nodes = tuple(network.nodes[number] for number in piece.nodes)
        breaks = [_why_on_host(*nodes[-1])] if piece.on_host else piece.breaks
        part = Network({}, tuple(piece.outputs), {}, nodes, tuple(sorted(piece.inputs)), {})
        stages.append(Subnetwork(part, piece.on_host, tuple(breaks), nodes[-1][0] in arithmetic))
    return stages


def has_breaks(network: Network) -> bool:
    return _partition(network).has_breaks


def _why_on_host(node: NodeInfo, converter: Converter) -> str:
    return f"{node.label} runs on the host{', in float64' * converter.in_float64}"
