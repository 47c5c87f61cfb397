"""RNN, GRU and LSTM."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tileweld.errors import GraphError
from tileweld.frontends.onnx.node import Node, NodeInfo, converts, one_of
from tileweld.graph import ops
from tileweld.graph.ops.checks import required
from tileweld.graph.ops.elementwise import narrow
from tileweld.graph.ops.recurrent import GATES, Activation, Layer, recurrent
from tileweld.graph.primitives.rules import require_rank
from tileweld.graph.tensor import Tensor

#: Each one's function, and the defaults of its alpha and beta, as far as it takes them.
ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "relu": (ops.relu,),
    "tanh": (ops.tanh,),
    "sigmoid": (ops.sigmoid,),
    "softplus": (ops.softplus,),
    "softsign": (lambda x: x / (1 + abs(x)),),
    "elu": (ops.elu, 1.0),
    "leakyrelu": (ops.leaky_relu, 0.01),
    "thresholdedrelu": (lambda x, alpha: ops.where(x > alpha, x, 0), 1.0),
    "affine": (ops.affine, 1.0, 0.0),
    "hardsigmoid": (ops.hard_sigmoid, 0.2, 0.5),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, 1.0, 1.0),
}
_DEFAULTS = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}


def _lacks(info: NodeInfo) -> Iterable[str]:
    yield from one_of(direction=("forward", "reverse", "bidirectional"), layout=(0, 1))(info)
    yield from (f"the activation {a!r}" for a in info.attributes.get("activations", ()) if a.lower() not in ACTIVATIONS)


def _activations(names: Sequence[str], count: int, *constants: Iterator[float]) -> list[list[Activation]]:
    """There are `count` names for each direction. Each result has one function, or one for each direction."""
    chosen = []
    for name in names:
        function, *defaults = ACTIVATIONS[name.lower()]
        chosen.append((function, *(next(given, default) for given, default in zip(constants, defaults, strict=False))))

    def bound(function: Any, *arguments: float) -> Activation:
        return lambda x: function(x, *arguments)

    return [[bound(*choice) for choice in dict.fromkeys(chosen[at::count])] for at in range(count)]


@converts("RNN", "GRU", "LSTM", lacks=_lacks)
def _recurrent(
    node: Node,
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    linear_before_reset: int = 0,
    input_forget: int = 0,
) -> list[Tensor]:
    def turned(x: Tensor) -> Tensor:
        require_rank(x, 3, "a batch of vectors")
        return ops.permute(x, (1, 0, 2)) if layout else x

    kind, x = node.info.op_type, turned(node[0])
    backwards = {"forward": [False], "reverse": [True]}.get(direction, [False, True])
    sides, size, defaults = len(backwards), hidden_size or node[2].shape[-1], _DEFAULTS[kind]
    lines = len(GATES[kind]) * size
    shapes = {1: (lines, x.shape[2]), 2: (lines, size), 3: (2 * lines,), 7: (3 * size,)}
    for at, shape in shapes.items():
        if node.has(at) and node[at].shape != (sides, *shape):
            raise GraphError(f"{node[at]} must have shape {(sides, *shape)}")
    names = (*activations, *(defaults * sides)[len(activations) :])[: len(defaults) * sides]
    layer = Layer(
        kind=kind,
        backwards=backwards,
        weights=(node[1], node[2]),
        biases=(node[3][:, :lines], node[3][:, lines:]) if node.has(3) else None,
        activations=_activations(names, len(defaults), iter(activation_alpha), iter(activation_beta)),
        clip=clip,
        linear_before_reset=bool(linear_before_reset),
        input_forget=bool(input_forget),
        peepholes=node.get(7),
    )
    if (lengths := node.get(4)) is not None:
        fits = (lengths >= 0) & (lengths <= x.shape[0])
        lengths = required(lengths, fits, f"{node.info.label}: a length is out of range")
    h, c = (turned(node[at]) if node.has(at) else None for at in (5, 6))
    outputs, *last = recurrent(layer, x, h, c, lengths)
    y, states = ops.stack(outputs, 1), [state for state in last if state is not None]
    if lengths is not None:
        states = [ops.where(lengths[:, None] > 0, state, 0) for state in states]
    return [narrow(each, x.dtype) for each in (ops.permute(y, (2, 0, 1, 3)) if layout else y, *map(turned, states))]
