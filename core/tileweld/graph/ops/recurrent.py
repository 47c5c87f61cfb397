"""One layer of an RNN, a GRU or an LSTM, in one direction or both. The product with its input is one for all steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tileweld.dtypes import FLOAT16, FLOAT32
from tileweld.errors import GraphError
from tileweld.graph import ops
from tileweld.graph.ops.call import apply, constant
from tileweld.graph.ops.elementwise import wide
from tileweld.graph.ops.loops import Named, Update, recur
from tileweld.graph.ops.shapes import positions
from tileweld.graph.primitives.recurrence import InputProduct
from tileweld.graph.sizes import is_exactly
from tileweld.graph.tensor import Tensor

Activation = Callable[[Tensor], Tensor]

#: In the order of their weights, which is ONNX's.
GATES = {"RNN": ("new",), "GRU": ("update", "reset", "new"), "LSTM": ("input", "output", "forget", "new")}


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Each tensor's first axis is the sides, which are its directions."""

    kind: str
    #: For each side.
    backwards: Sequence[bool]
    #: (sides, gates × units, width), for the input and for the hidden state.
    weights: tuple[Tensor, Tensor]
    #: (sides, gates × units), for the same two.
    biases: tuple[Tensor, Tensor] | None
    #: For the gates, the new value and an LSTM's cell, as far as it has them: one for all sides, or one for each.
    activations: Sequence[Sequence[Activation]]
    clip: float | None = None
    linear_before_reset: bool = False
    input_forget: bool = False
    #: (sides, 3 × units).
    peepholes: Tensor | None = None
    #: (sides, the hidden state's width, units).
    projection: Tensor | None = None


def recurrent(
    layer: Layer, x: Tensor, h: Tensor | None, c: Tensor | None, lengths: Tensor | None = None
) -> tuple[list[Tensor], Tensor, Tensor | None]:
    """Takes (steps, rows, width), and states of (sides, rows, width). Gives each side's outputs and the last states.

    They are float32. Past a row's length its outputs are 0, and its states stay as they are.
    """
    (steps, rows, _), (sides, _, width) = x.shape, layer.weights[1].shape
    if is_exactly(steps, 0):
        raise GraphError(f"{x} must have at least one step")
    live = None if lengths is None else positions(steps, 0, 3) < lengths[:, None]
    cell = _Cell(layer, x, live)

    def state(given: Tensor | None, width: int) -> Tensor:
        return ops.broadcast_to(constant(0.0) if given is None else wide(given), (sides, rows, width))

    updates, others = {"RNN": cell.rnn, "GRU": cell.gru, "LSTM": cell.lstm}[layer.kind]()
    initial = {"h": state(h, width)} | {name: state(c if name == "c" else None, cell.units) for name in others}
    every, last = recur(steps, initial, updates)
    outputs = [_in_order(every["h"][:, side], back) for side, back in enumerate(layer.backwards)]
    return outputs if live is None else [ops.where(live, y, 0) for y in outputs], last["h"], last.get("c")


def _in_order(x: Tensor, backwards: bool) -> Tensor:
    return x[::-1] if backwards else x


def _driven(x: Tensor, weights: Tensor) -> Tensor:
    matrix = ops.permute(weights, (1, 0))
    if x.dtype == matrix.dtype == FLOAT16:
        return wide(apply(InputProduct(), x, matrix[None]))
    return wide(x) @ wide(matrix)


class _Cell:
    """Each kind gives the phases of a step, and the names of its states other than "h"."""

    def __init__(self, layer: Layer, x: Tensor, live: Tensor | None) -> None:
        self.layer, gates = layer, GATES[layer.kind]
        (sides, lines, width), w = layer.weights[1].shape, layer.weights[0]
        self.units = lines // len(gates)
        self.weights = ops.reshape(layer.weights[1], (sides, len(gates), self.units, width))
        #: What every phase reads, and what the gates do.
        self.common: dict[str, Tensor] = {}
        self.operands: dict[str, Tensor] = {}

        drives = [_driven(x, w[side]) for side in range(sides)]
        if layer.biases is not None:
            own, recalled = map(wide, layer.biases)
            if layer.linear_before_reset:  # The reset gate scales this part.
                self.operands["bias"] = recalled[None, :, None, -self.units :]
                recalled = ops.where(positions(lines, 0, 1) < lines - self.units, recalled, 0)
            drives = [drive + (own + recalled)[side] for side, drive in enumerate(drives)]
        self.drives = dict(zip(gates, ops.split(self._by_side(drives), len(gates), -1), strict=True))
        if layer.peepholes is not None:
            parts = ops.split(wide(layer.peepholes)[None, :, None], 3, -1)
            self.operands |= {f"{gate} peephole": part for gate, part in zip(gates, parts, strict=False)}
        if live is not None:
            self.common["live"] = self._by_side([ops.cast(live, FLOAT32)] * sides)
        if any(len(choices) > 1 for choices in layer.activations):
            self.common["side"] = ops.reshape(constant(np.arange(sides), FLOAT32), (1, sides, 1, 1))

    def _by_side(self, sequences: Sequence[Tensor]) -> Tensor:
        return ops.stack([*map(_in_order, sequences, self.layer.backwards)], 1)

    def _update(self, source: str, weights: Tensor, gates: Sequence[str], function: Callable[[Named], Named]) -> Update:
        """The function finds each gate's sum under the gate's name, and the input's part under "drive" and that."""

        def masked(sums: Sequence[Tensor], given: Named) -> Named:
            new = function({**given, **dict(zip(gates, sums, strict=True))})
            if "live" not in given:
                return new
            return {name: ops.where(given["live"] > 0, x, given[name]) for name, x in new.items()}

        drives = {f"drive {gate}": self.drives[gate] for gate in gates if gate in self.drives}
        return Update(source, weights, self.common | drives | (self.operands if drives else {}), masked)

    def _activated(self, number: int, x: Tensor, v: Named) -> Tensor:
        first, *other = (function(x) for function in self.layer.activations[number])
        return ops.where(v["side"] < 1, first, other[0]) if other else first

    def _gate(self, number: int, name: str, v: Named, cell: Tensor | None = None) -> Tensor:
        x, clip = v[f"drive {name}"] + v[name], self.layer.clip
        if cell is not None and self.layer.peepholes is not None:
            x = x + v[f"{name} peephole"] * cell
        return self._activated(number, x if clip is None else ops.clip(x, -clip, clip), v)

    def rnn(self) -> tuple[list[Update], list[str]]:
        return [self._update("h", self.weights, GATES["RNN"], lambda v: {"h": self._gate(0, "new", v)})], []

    def gru(self) -> tuple[list[Update], list[str]]:
        def blended(update: Tensor, v: Named) -> Named:
            return {"h": (1 - update) * self._gate(1, "new", v) + update * v["h"]}

        def whole(v: Named) -> Named:
            recalled = self._gate(0, "reset", v) * (v["new"] + v["bias"] if "bias" in v else v["new"])
            return blended(self._gate(0, "update", v), {**v, "new": recalled})

        def gates(v: Named) -> Named:
            return {"kept": self._gate(0, "update", v), "recalled": self._gate(0, "reset", v) * v["h"]}

        if self.layer.linear_before_reset:
            return [self._update("h", self.weights, GATES["GRU"], whole)], []
        first = self._update("h", self.weights[:, :2], ("update", "reset"), gates)
        second = self._update("recalled", self.weights[:, 2:], ("new",), lambda v: blended(v["kept"], v))
        return [first, second], ["kept", "recalled"]

    def lstm(self) -> tuple[list[Update], list[str]]:
        projection = self.layer.projection

        def gates(v: Named) -> Named:
            admitted = self._gate(0, "input", v, v["c"])
            kept = 1 - admitted if self.layer.input_forget else self._gate(0, "forget", v, v["c"])
            c = kept * v["c"] + admitted * self._gate(1, "new", v)
            h = self._gate(0, "output", v, c) * self._activated(2, c, v)
            return {"h" if projection is None else "unprojected": h, "c": c}

        first = self._update("h", self.weights, GATES["LSTM"], gates)
        if projection is None:
            return [first], ["c"]
        second = self._update("unprojected", projection[:, None], ("projected",), lambda v: {"h": v["projected"]})
        return [first, second], ["c", "unprojected"]
