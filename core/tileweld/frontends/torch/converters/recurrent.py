"""nn.LSTM, nn.GRU and nn.RNN, whole. Decomposed, they would have operators for every step."""

from collections.abc import Sequence

from tileweld.errors import GraphError
from tileweld.frontends.torch.steps import Step, converts
from tileweld.graph import ops
from tileweld.graph.ops.elementwise import narrow
from tileweld.graph.ops.recurrent import Layer, recurrent
from tileweld.graph.tensor import Tensor

#: Each one's kind, its activations, and where PyTorch has each of a `Layer`'s gates.
_KINDS = {
    "lstm": ("LSTM", (ops.sigmoid, ops.tanh, ops.tanh), (0, 3, 1, 2)),
    "gru": ("GRU", (ops.sigmoid, ops.tanh), (1, 0, 2)),
    "rnn_tanh": ("RNN", (ops.tanh,), (0,)),
    "rnn_relu": ("RNN", (ops.relu,), (0,)),
}


def _layer(name: str, sides: Sequence[Sequence[Tensor]], has_biases: bool) -> Layer:
    """Each side has its two weights, then any two biases, then any projection."""
    kind, activations, order = _KINDS[name]

    def reordered(x: Tensor) -> Tensor:
        gates = ops.split(x, len(order), 1)
        return ops.concat([gates[at] for at in order], 1)

    stacked = [ops.stack(each) for each in zip(*sides, strict=True)]
    return Layer(
        kind=kind,
        backwards=(False, True)[: len(sides)],
        weights=(reordered(stacked[0]), reordered(stacked[1])),
        biases=(reordered(stacked[2]), reordered(stacked[3])) if has_biases else None,
        activations=[[each] for each in activations],
        linear_before_reset=kind == "GRU",
        projection=stacked[-1] if len(stacked) % 2 else None,
    )


@converts("lstm.tileweld gru.tileweld rnn_tanh.tileweld rnn_relu.tileweld")
def _recurrent(
    step: Step,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    if train and dropout and layers > 1:
        raise GraphError("it drops out at random between its layers. Call eval() on the module")

    def turned(y: Tensor) -> Tensor:
        return ops.permute(y, (1, 0, 2)) if batch_first else y

    sides, states = 1 + bidirectional, [initial] if isinstance(initial, Tensor) else initial
    count = len(parameters) // (layers * sides)
    by_side = [parameters[at : at + count] for at in range(0, len(parameters), count)]
    x, last = turned(x), []
    for first in range(0, layers * sides, sides):
        own = slice(first, first + sides)
        h, c = states[0][own], states[1][own] if len(states) > 1 else None
        outputs, *ends = recurrent(_layer(step.kind, by_side[own], has_biases), x, h, c)
        x = narrow(ops.concat(outputs, -1), x.dtype)
        last.append([end for end in ends if end is not None])
    return [turned(x), *(ops.concat(each, 0) for each in zip(*last, strict=True))]
