"""Fits a recurrence's operands to its kernel."""

from collections.abc import Sequence

from tileweld.dtypes import FLOAT32
from tileweld.fusion.prepare.views import Materializer
from tileweld.graph.primitives import Cast, Concat, Constant, Permute, Recurrence, Reshape, Slice
from tileweld.graph.tensor import Origin, Tensor, derive

_SWAP = Permute((0, 1, 3, 2))


def recurred(views: Materializer, op: Recurrence, inputs: Sequence[Tensor], origin: Origin) -> Tensor:
    inputs = views.operands(op, inputs)
    if views.capabilities.kind == "cpu":
        for phase in op.phases:
            inputs[phase.weights] = _units_last(views, inputs[phase.weights], origin)
    # The result takes one buffer, and the launch's number another.
    if len(views.reaches.sources(inputs)) + 2 > views.capabilities.max_buffers:
        inputs = _in_one_buffer(views, inputs, origin)
    return derive(op, inputs, origin)


def _units_last(views: Materializer, weights: Tensor, origin: Origin) -> Tensor:
    """The same weights, with neighbouring units side by side in memory."""
    if isinstance(weights.op, Constant):
        swapped = Constant(_SWAP.reference(weights.op.value), weights.op.widened)
        return views.apply(_SWAP, [derive(swapped, (), weights.origin, weights.name)], origin)
    return views.apply(_SWAP, [views.materialized(views.apply(_SWAP, [weights], origin))], origin)


def _in_one_buffer(views: Materializer, inputs: Sequence[Tensor], origin: Origin) -> list[Tensor]:
    wide = (x if x.dtype == FLOAT32 else views.apply(Cast(FLOAT32), [x], origin) for x in inputs)
    flat = [views.apply(Reshape((x.size,)), [x], origin) for x in wide]
    whole, start, parts = views.materialized(views.concatenated(Concat(0), flat, origin)), 0, []
    for x in inputs:
        part = views.apply(Slice((start,), (1,), (x.size,)), [whole], origin)
        parts.append(views.apply(Reshape(x.shape), [part], origin))
        start += x.size
    return parts
