"""RNN, GRU and LSTM. The steps are unrolled and share their kernels, and both directions go in one batch."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tileweld.errors import GraphError
from tileweld.frontends.onnx.converters.control import step_of
from tileweld.frontends.onnx.converters.indexing import reversed_within
from tileweld.frontends.onnx.node import Node, NodeInfo, converts, one_of
from tileweld.graph import ops
from tileweld.graph.ops.call import constant
from tileweld.graph.ops.checks import required
from tileweld.graph.ops.elementwise import narrow, wide
from tileweld.graph.ops.shapes import positions
from tileweld.graph.primitives.rules import require_rank
from tileweld.graph.tensor import Tensor

Activation = Callable[[Tensor], Tensor]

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
#: The number of gates, and the default activations.
_KINDS = {"RNN": (1, ("tanh",)), "GRU": (3, ("sigmoid", "tanh")), "LSTM": (4, ("sigmoid", "tanh", "tanh"))}


def _lacks(info: NodeInfo) -> Iterable[str]:
    yield from one_of(direction=("forward", "reverse", "bidirectional"), layout=(0, 1))(info)
    yield from (f"the activation {a!r}" for a in info.attributes.get("activations", ()) if a.lower() not in ACTIVATIONS)


def _activations(names: Sequence[str], count: int, *constants: Iterator[float]) -> list[Activation]:
    """`count` for each direction. Each of the results applies to both directions at once."""
    chosen = []
    for name in names:
        function, *defaults = ACTIVATIONS[name.lower()]
        chosen.append((function, *(next(given, default) for given, default in zip(constants, defaults, strict=False))))

    def applied(choices: list[tuple[Any, ...]], x: Tensor) -> Tensor:
        first, *other = (function(x, *arguments) for function, *arguments in dict.fromkeys(choices))
        return ops.where(positions(2, 0, 3) < 1, first, other[0]) if other else first

    return [functools.partial(applied, chosen[at::count]) for at in range(count)]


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

    kind, dtype, (gates, defaults) = node.info.op_type, node[0].dtype, _KINDS[node.info.op_type]
    x, backwards = turned(wide(node[0])), {"forward": [False], "reverse": [True]}.get(direction, [False, True])
    (length, batch, _), sides, size = x.shape, len(backwards), hidden_size or node[2].shape[-1]
    if node[2].shape != (sides, gates * size, size) or not length:
        raise GraphError(f"{node[2]} must have shape {(sides, gates * size, size)}, and {x} at least one step")
    w, r = (ops.permute(wide(node[at]), (0, 2, 1)) for at in (1, 2))
    names = (*activations, *(defaults * sides)[len(activations) :])[: len(defaults) * sides]
    f, *others = _activations(names, len(defaults), iter(activation_alpha), iter(activation_beta))
    lengths = node.get(4)
    if lengths is not None:
        lengths = required(
            lengths, (lengths >= 0) & (lengths <= length), f"{node.info.label}: a length is out of range"
        )

    def in_order(y: Tensor, back: bool) -> Tensor:
        return y if not back else y[::-1] if lengths is None else reversed_within(y, lengths, 0, 1)

    def optional(position: int, *shape: int) -> Tensor:
        return wide(node[position]) if node.has(position) else ops.broadcast_to(constant(0.0), shape)

    def bounded(y: Tensor) -> Tensor:
        return y if clip is None else ops.clip(y, -clip, clip)

    own_bias, state_bias = ops.split(optional(3, sides, 2 * gates * size)[:, None], 2, -1)
    bias = own_bias if kind == "GRU" else own_bias + state_bias
    driven = ops.stack([in_order(x @ w[side] + bias[side], back) for side, back in enumerate(backwards)], 1)
    h, c = (turned(optional(at, *((batch, sides) if layout else (sides, batch)), size)) for at in (5, 6))
    peepholes = ops.split(wide(node[7])[:, None], 3, -1) if node.has(7) else None
    live = None if lengths is None else positions(length, 0, 3) < lengths[:, None]
    rs, state_biases = ops.split(r, [2 * size], -1), ops.split(state_bias, [2 * size], -1)

    def gru(drive: Tensor, h: Tensor) -> Tensor:
        from_state = h @ (r if linear_before_reset else rs[0])
        both = drive[..., : 2 * size] + from_state[..., : 2 * size] + state_biases[0]
        update, reset = (f(bounded(part)) for part in ops.split(both, 2, -1))
        if linear_before_reset:
            recalled = reset * (from_state[..., 2 * size :] + state_biases[1])
        else:
            recalled = (reset * h) @ rs[1] + state_biases[1]
        return (1 - update) * others[0](bounded(drive[..., 2 * size :] + recalled)) + update * h

    def lstm(drive: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        def gate(number: int, cell: Tensor) -> Tensor:
            return f(bounded(parts[number] + peepholes[number] * cell if peepholes else parts[number]))

        parts = ops.split(drive + h @ r, 4, -1)
        admitted = gate(0, c)
        c = (1 - admitted if input_forget else gate(2, c)) * c + admitted * others[0](bounded(parts[3]))
        return gate(1, c) * others[1](c), c

    states = []
    for step in range(length):
        drive = step_of(driven, step)
        if kind == "LSTM":
            new_h, new_c = lstm(drive, h, c)
        else:
            new_h, new_c = gru(drive, h) if kind == "GRU" else f(bounded(drive + h @ r)), c
        if live is not None:
            going = step_of(live, step)
            new_h, new_c = ops.where(going, new_h, h), ops.where(going, new_c, c)
        states.append(h := new_h)
        c = new_c
    y = ops.stack(states)
    y = ops.stack([in_order(y[:, side], back) for side, back in enumerate(backwards)], 1)
    if lengths is not None and live is not None:
        y, h, c = ops.where(live[:, None], y, 0), *(ops.where(lengths[:, None] > 0, state, 0) for state in (h, c))
    return [narrow(each, dtype) for each in (ops.permute(y, (2, 0, 1, 3)) if layout else y, turned(h), turned(c))]
