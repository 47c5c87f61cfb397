"""Operators whose input's values decide the size of their result. They are steps on the host."""

import numpy as np

from tileweld.dtypes import INT64
from tileweld.errors import GraphError
from tileweld.frontends.onnx.node import Node, converts, one_of
from tileweld.graph.ops.call import axis_of
from tileweld.graph.tensor import Array


@converts("NonZero", by_value=(0,), on_host=True)
def _non_zero(node: Node) -> Array:
    return np.argwhere(node.array(0)).T.astype(INT64)


@converts("Compress", by_value=(0, 1), on_host=True)
def _compress(node: Node, *, axis: int | None = None) -> Array:
    x, condition = node.array(0), node.array(1).ravel()
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(node.value(0), axis))  # type: ignore[arg-type]
    return np.compress(condition[: x.shape[axis]], x, axis)


@converts("Unique", by_value=(0,), on_host=True)
def _unique(node: Node, *, axis: int | None = None, sorted: int = 1) -> list[Array]:
    x = node.array(0)
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_of(node.value(0), axis))  # type: ignore[arg-type]
    keys = x.astype(np.float32) if x.dtype.kind == "V" else x
    _, first, inverse, counts = np.unique(keys, True, True, True, axis if x.ndim > 1 else None)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    numbers = (first[order], np.argsort(order)[inverse.ravel()], counts[order])
    return [x.take(first[order], axis), *(each.astype(INT64) for each in numbers)]


@converts("NonMaxSuppression", by_value=(0, 1, 2, 3, 4), lacks=one_of(center_point_box=(0, 1)), on_host=True)
def _suppress(node: Node, *, center_point_box: int = 0) -> Array:
    boxes, scores = node.array(0), node.array(1)
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise GraphError(f"boxes of shape {boxes.shape} don't go with scores of shape {scores.shape}")
    most, overlap, least = node.scalar(2, 0), node.scalar(3, 0.0), node.scalar(4, -np.inf)
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas, kept = (high - low).prod(-1), []
    for batch, kind in np.ndindex(scores.shape[:2]):
        (left,) = np.nonzero((row := scores[batch, kind]) > least)
        left = left[np.argsort(-row[left], kind="stable")]
        for _ in range(min(most, len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            kept.append((batch, kind, best))
            sides = np.minimum(high[batch, best], high[batch, left]) - np.maximum(low[batch, best], low[batch, left])
            shared = np.maximum(sides, 0).prod(-1)
            with np.errstate(all="ignore"):
                left = left[~(shared / (areas[batch, best] + areas[batch, left] - shared) > overlap)]
    return np.array(kept, INT64).reshape(-1, 3)
