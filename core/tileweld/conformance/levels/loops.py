"""Recurrences: one kernel that is launched many times in turn, each time on what the launch before wrote."""

from collections.abc import Iterator

import numpy as np

from tileweld.conformance.bounds import Bounded
from tileweld.conformance.case import Case
from tileweld.conformance.twins import Twin, TwinGraph, graph_case
from tileweld.graph import ops
from tileweld.graph.ops.call import acting_as
from tileweld.graph.ops.recurrent import GATES, Activation, Layer, recurrent
from tileweld.graph.tensor import Array, Origin

#: The gates shrink earlier errors, so those of a few steps bound the result's. With float16 weights, matrix
#: units round the states.
_ERROR = {"float32": 2e-5, "float16": 2e-3}


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _steps(kind: str, drives: Array, weights: Array, h: Array) -> Iterator[Array]:
    c, matrices = np.zeros_like(h), np.split(weights.T, len(GATES[kind]), 1)
    for drive in drives:
        if kind == "LSTM":
            admitted, shown, kept, new = np.split(drive + h @ weights.T, 4, 1)
            c = _sigmoid(kept) * c + _sigmoid(admitted) * np.tanh(new)
            h = _sigmoid(shown) * np.tanh(c)
        else:
            update, reset, new = np.split(drive, 3, 1)
            update, reset = _sigmoid(update + h @ matrices[0]), _sigmoid(reset + h @ matrices[1])
            h = (1 - update) * np.tanh(new + (reset * h) @ matrices[2]) + update * h
        yield h


def _layer(g: TwinGraph, kind: str, steps: int, rows: int, units: int, dtype: str) -> Iterator[Twin]:
    lines = len(GATES[kind]) * units
    x, h = g.input((steps, rows, 5)), g.input((2, rows, units))
    w, r = g.constant((2, lines, 5), scale=0.4), g.constant((2, lines, units), dtype, units**-0.5)
    activations: list[list[Activation]] = [[ops.sigmoid], [ops.tanh], [ops.tanh]]
    layer = Layer(
        kind=kind, backwards=(False, True), weights=(w.tensor, r.tensor), biases=None, activations=activations
    )
    with acting_as(Origin(kind, x.tensor.origin.scope)):
        outputs, _, _ = recurrent(layer, x.tensor, h.tensor, None)
    for side, order in enumerate((1, -1)):
        drives = x.want.value[::order] @ w.want.value[side].T
        want = np.stack([*_steps(kind, drives, r.want.value[side], h.want.value[side])])[::order]
        yield Twin(g, outputs[side], Bounded(want, want - _ERROR[dtype], want + _ERROR[dtype]))


def cases() -> Iterator[Case]:
    yield graph_case("fused/recurrence/lstm/float32", _layer, "LSTM", 23, 3, 37, "float32")
    yield graph_case("fused/recurrence/lstm/float16", _layer, "LSTM", 9, 9, 272, "float16")
    yield graph_case("fused/recurrence/gru/float32", _layer, "GRU", 11, 5, 20, "float32")
