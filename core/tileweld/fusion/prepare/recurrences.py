"""Fits a recurrence's operands to its kernel."""

import math
from collections.abc import Sequence

from tileweld.dtypes import FLOAT32
from tileweld.fusion.prepare.views import Materializer
from tileweld.graph.primitives import Cast, Concat, Constant, Permute, Recurrence, Reshape, Slice
from tileweld.graph.tensor import Origin, Tensor, derive


def recurred(views: Materializer, op: Recurrence, inputs: Sequence[Tensor], origin: Origin) -> Tensor:
    inputs = views.operands(op, inputs)
    if views.capabilities.kind == "cpu":
        for phase in op.phases:
            inputs[phase.weights] = _in_panels(views, inputs[phase.weights], origin)
    # The result takes one buffer, and the launch's number another.
    if len(views.reaches.sources(inputs)) + 2 > views.capabilities.max_buffers:
        inputs = _in_one_buffer(views, inputs, origin)
    return derive(op, inputs, origin)


def _in_panels(views: Materializer, weights: Tensor, origin: Origin) -> Tensor:
    """The same weights, laid out in the order in which a CPU reads them: side, panel, depth, gate, unit."""
    sides, gates, units, depth = weights.shape
    width = math.gcd(units, max(4, views.capabilities.vector_width))
    cut, order = Reshape((sides, gates, units // width, width, depth)), Permute((0, 2, 4, 1, 3))
    if isinstance(weights.op, Constant):
        values = order.reference(cut.reference(weights.op.value))
        panels = derive(Constant(values, weights.op.widened), (), weights.origin, weights.name)
    else:
        panels = views.materialized(views.apply(order, [views.apply(cut, [weights], origin)], origin))
    return views.apply(Reshape(weights.shape), [views.apply(Permute((0, 3, 1, 4, 2)), [panels], origin)], origin)


def _in_one_buffer(views: Materializer, inputs: Sequence[Tensor], origin: Origin) -> list[Tensor]:
    wide = (x if x.dtype == FLOAT32 else views.apply(Cast(FLOAT32), [x], origin) for x in inputs)
    flat = [views.apply(Reshape((x.size,)), [x], origin) for x in wide]
    whole, start, parts = views.materialized(views.concatenated(Concat(0), flat, origin)), 0, []
    for x in inputs:
        part = views.apply(Slice((start,), (1,), (x.size,)), [whole], origin)
        parts.append(views.apply(Reshape(x.shape), [part], origin))
        start += x.size
    return parts
