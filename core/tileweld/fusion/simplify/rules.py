"""The simplifications, as tables of pattern and result. To add one, add a row."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tileweld.dtypes import FLOAT32, HALVES, INT32, extremes
from tileweld.fusion.simplify.patterns import Match, RewriteRule
from tileweld.fusion.simplify.patterns import Pattern as P
from tileweld.graph.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Conv2d,
    Custom,
    Elementwise,
    Gather,
    Input,
    Matmul,
    Pad,
    Permute,
    Reduce,
    Reshape,
    Slice,
)
from tileweld.graph.sizes import at_most, is_fixed, sizes_in
from tileweld.graph.tensor import Shape, Tensor


def only_moves_units(shape: Shape, axes: Sequence[int]) -> bool:
    """Whether a permutation leaves the elements in their order."""
    order = [axis for axis in axes if shape[axis] != 1]
    return order == sorted(order)


def _scalar(x: Tensor) -> float | None:
    return x.op.value.item() if isinstance(x.op, Constant) and x.size == 1 else None


def _keeps_shape(m: Match) -> bool:
    return m.x.shape == m.a.shape


def _with_operand(m: Match, value: float) -> bool:
    return _keeps_shape(m) and _scalar(m.x.inputs[1]) == value


def _of_border_alone(m: Match) -> Tensor:
    (top, left, bottom, right), (batch, height, width, channels) = m.x.op.padding, m.a.shape
    shape = (batch, top + height + bottom, left + width + right, channels)
    border = m.maker.constant(np.broadcast_to(np.array(m.x.op.fill, m.a.dtype), shape), m.a.origin)
    return m.make(replace(m.x.op, padding=(0, 0, 0, 0)), border, m.b)


def _without_empty_operands(m: Match) -> Tensor:
    empty = tuple((at, x.shape) for at, x in enumerate(m.x.inputs) if not x.size)
    operands = (x if x.size else m.maker.constant(np.zeros((), x.dtype), x.origin) for x in m.x.inputs)
    return m.make(replace(m.x.op, empty=empty), *operands)


def _one_slice(m: Match) -> Tensor:
    outer, inner = m.x.op, m.inner.op
    starts = tuple(a + b * step for a, b, step in zip(inner.starts, outer.starts, inner.steps, strict=True))
    steps = tuple(a * b if n != 1 else 1 for a, b, n in zip(inner.steps, outer.steps, m.x.shape, strict=True))
    return m.make(Slice(starts, steps, m.x.shape), m.a)


def _as_slice(m: Match) -> Tensor | None:
    """A gather of evenly spaced indices needs no table."""
    source, axis, indices = m.a, m.x.op.axis, m.indices.op.value
    extent = source.shape[axis]
    if is_fixed(extent):
        indices = np.where(indices < 0, indices + extent, indices).clip(0, extent - 1)
    elif not (at_most(int(indices.max()) + 1, extent) if indices.min() >= 0 else (indices == -1).all()):
        return None
    indices = indices.ravel()
    step = int(indices[1] - indices[0]) if indices.size > 1 else 1
    if not step or (np.diff(indices) != step).any():
        return None

    def on_axis(others: Shape, value: int) -> Shape:
        return (*others[:axis], value, *others[axis + 1 :])

    first = extent - 1 if indices[0] < 0 else int(indices[0])
    starts, steps = on_axis((0,) * source.ndim, first), on_axis((1,) * source.ndim, step)
    return m.make(Reshape(m.x.shape), m.make(Slice(starts, steps, on_axis(source.shape, indices.size)), source))


def _with_padding(m: Match) -> Tensor | None:
    conv, pad = m.x.op, m.pad.op
    if _scalar(m.fill) != conv.fill or any((*pad.before[::3], *pad.after[::3])) or sizes_in(pad):
        return None
    padding = tuple(map(sum, zip(conv.padding, (*pad.before[1:3], *pad.after[1:3]), strict=True)))
    return m.make(replace(conv, padding=padding), m.a, m.b)


def _with_permuted_rows(m: Match) -> Tensor | None:
    """Drops the permute of an image that is flattened for a dense layer, by reordering the weights' rows instead."""
    flat, image = m.flat, m.image
    if image.op.axes[0] or flat.shape[:-1] != image.shape[:1]:
        return None
    rows = np.arange(flat.shape[1], dtype=INT32).reshape(image.shape[1:]).transpose(np.argsort(image.op.axes[1:]))
    weights = m.make(Gather(0), m.weights, m.maker.constant(rows.ravel(), m.x.origin))
    return m.make(m.x.op, m.maker.make(flat.op, list(image.inputs), flat.origin), weights)


def _without_broadcasts(m: Match) -> Tensor | None:
    """Elementwise operands broadcast by themselves. Repeated constants are computed on before they are repeated."""
    bare = [operand.inputs[0] if isinstance(operand.op, Broadcast) else operand for operand in m.x.inputs]
    if m.x.op.infer(*bare)[0] != m.x.shape and not all(isinstance(operand.op, Constant) for operand in bare):
        return None
    return m.make(Broadcast(m.x.shape), m.make(m.x.op, *bare))


def _log_sum_exp(m: Match) -> Tensor:
    """In a log-softmax the peak's term is 1. Small terms would vanish beside it, and they are its whole result."""
    zero, one = (m.filled(value, ()) for value in (0, 1))
    peak = m.make("equal", m.shifted, zero)
    others, peaks = (m.make(m.total.op, m.make("where", peak, *pair)) for pair in ((zero, m.powers), (one, zero)))
    return m.make("log1p", m.make("add", others, m.make("subtract", peaks, one)))


#: For a tensor that has elements, though one of its operands has none.
OF_NOTHING = [
    RewriteRule(P(Concat), lambda m: m.make(m.x.op, *(part for part in m.x.inputs if part.size))),
    RewriteRule(P(Pad, "a", "fill"), lambda m: m.make(Broadcast(m.x.shape), m.fill)),
    RewriteRule(P(Conv2d, "a", "b"), _of_border_alone, when=lambda m: m.x.op.fill and m.b.size),
    RewriteRule(P(("max", "min")), lambda m: m.filled(extremes(m.x.dtype)[m.x.op.kind == "min"])),
    RewriteRule(P(Custom), _without_empty_operands),
    RewriteRule(P(object), lambda m: m.filled(0)),
]

VIEWS = [
    RewriteRule(P((Broadcast, Pad, Concat, Reshape), "a"), lambda m: m.a, when=_keeps_shape),
    RewriteRule(P(Slice, "a"), lambda m: m.a, when=lambda m: _keeps_shape(m) and not any(m.x.op.starts)),
    RewriteRule(
        P(Permute, "a"),
        lambda m: m.make(Reshape(m.x.shape), m.a),
        when=lambda m: only_moves_units(m.a.shape, m.x.op.axes),
    ),
    RewriteRule(P(Reshape, P(Reshape, "a")), lambda m: m.make(m.x.op, m.a)),
    RewriteRule(P(Broadcast, P(Broadcast, "a")), lambda m: m.make(m.x.op, m.a)),
    RewriteRule(
        P(Permute, P(Permute, "a", name="inner")),
        lambda m: m.make(Permute(tuple(m.inner.op.axes[axis] for axis in m.x.op.axes)), m.a),
    ),
    RewriteRule(P(Slice, P(Slice, "a", name="inner")), _one_slice),
    RewriteRule(
        P((Reshape, Permute, Slice), P(Broadcast, "a")),
        lambda m: m.make(Broadcast(m.x.shape), m.make(Reshape(()), m.a)),
        when=lambda m: m.a.size == 1,
    ),
    RewriteRule(P(Gather, "a", P(Constant, name="indices")), _as_slice),
]

_SHIFTED = P("subtract", "a", P(Reduce, "a", name="peak"), name="shifted")
ARITHMETIC = [
    RewriteRule(
        P(Cast, "a"),
        lambda m: m.a,
        when=lambda m: (
            m.x.dtype == m.a.dtype and (m.x.dtype not in HALVES or isinstance(m.a.op, Input) or m.a.op == m.x.op)
        ),
    ),
    RewriteRule(P(Reduce, "a"), lambda m: m.filled(0) if m.x.op.kind.startswith("arg") else m.a, when=_keeps_shape),
    RewriteRule(P(Conv2d, P(Pad, "a", "fill", name="pad"), "b"), _with_padding, when=lambda m: m.maker.fuse),
    RewriteRule(
        P(Matmul, P(Reshape, P(Permute, name="image"), name="flat"), P(Constant, name="weights")),
        _with_permuted_rows,
        when=lambda m: m.maker.fuse,
    ),
    RewriteRule(
        P((Elementwise, Cast)),
        _without_broadcasts,
        when=lambda m: any(isinstance(operand.op, Broadcast) for operand in m.x.inputs),
    ),
    RewriteRule(
        P("log", P(Reduce, P("exp", _SHIFTED, name="powers"), name="total")),
        _log_sum_exp,
        when=lambda m: (
            m.x.dtype == FLOAT32 and m.total.op.kind == "sum" and m.peak.op == Reduce("max", m.total.op.axes)
        ),
    ),
    RewriteRule(P("pow", "a"), lambda m: m.make("multiply", m.a, m.a), when=lambda m: _with_operand(m, 2)),
    RewriteRule(
        P("pow", "a"),
        lambda m: m.make("multiply", m.make("multiply", m.a, m.a), m.a),
        when=lambda m: _with_operand(m, 3),
    ),
    RewriteRule(
        P(("multiply", "divide", "pow"), "a"), lambda m: m.a, when=lambda m: m.maker.fuse and _with_operand(m, 1)
    ),
    # Adding a float zero isn't quite nothing: it turns -0 into 0.
    RewriteRule(
        P(("add", "subtract"), "a"),
        lambda m: m.a,
        when=lambda m: m.maker.fuse and m.x.dtype == INT32 and _with_operand(m, 0),
    ),
]

RULES = VIEWS + ARITHMETIC
