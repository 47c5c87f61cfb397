"""Fits a recurrence's operands to its kernel."""

import math
from collections.abc import Sequence

from tileweld.blueprint.capabilities import has_matrix_units
from tileweld.dtypes import FLOAT32
from tileweld.fusion.prepare.contractions import Contractions
from tileweld.fusion.prepare.views import Materializer
from tileweld.graph.primitives import Cast, Concat, Constant, Matmul, Permute, Recurrence, Reshape, Slice
from tileweld.graph.tensor import Origin, Tensor, derive


def input_product(contractions: Contractions, inputs: Sequence[Tensor], result: Tensor) -> Tensor:
    views, origin, (x, weights) = contractions.views, result.origin, inputs
    if has_matrix_units(views.capabilities):
        return contractions.rebuilt(Matmul(), x, weights, result)
    x, weights = (_widened(views, each, origin) for each in inputs)
    product = contractions.rebuilt(Matmul(), x, weights, result)
    return views.apply(Cast(result.dtype, rounds=False), [product], origin)


def _widened(views: Materializer, x: Tensor, origin: Origin) -> Tensor:
    """Ordinary arithmetic would otherwise convert each element again for every few products."""
    if x.dtype == FLOAT32:
        return x
    if isinstance(x.op, Constant):
        return derive(Constant(x.op.value, widened=True), (), x.origin, x.name)
    return views.apply(Cast(FLOAT32), [x], origin)


def recurred(views: Materializer, op: Recurrence, inputs: Sequence[Tensor], origin: Origin) -> Tensor:
    inputs = views.operands(op, inputs)
    if views.capabilities.kind == "cpu":
        for phase in op.phases:
            inputs[phase.weights] = _in_panels(views, _widened(views, inputs[phase.weights], origin), origin)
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
    flat = [views.apply(Reshape((x.size,)), [_widened(views, x, origin)], origin) for x in inputs]
    whole, start, parts = views.materialized(views.concatenated(Concat(0), flat, origin)), 0, []
    for x in inputs:
        part = views.apply(Slice((start,), (1,), (x.size,)), [whole], origin)
        parts.append(views.apply(Reshape(x.shape), [part], origin))
        start += x.size
    return parts
