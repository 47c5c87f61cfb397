"""Brings a contraction's float32 weights into float16's range by a power of two, which its epilogue takes out again."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tileweld.dtypes import FLOAT32
from tileweld.fusion.magnitudes import LEAST, fits
from tileweld.fusion.prepare.views import Materializer
from tileweld.graph.primitives import Constant, Elementwise
from tileweld.graph.tensor import Op, Origin, Tensor, derive

#: A constant of so many elements is worth a thread.
_LARGE = 2**20
_MAX_THREADS = 16
#: In powers of two: what the largest weight comes to lie just below, and the greatest factor.
_PEAK_EXPONENT, _MAX_EXPONENT = 14, 64


def measure_constants(order: Sequence[Tensor]) -> None:
    """Finds the large constants' extents in parallel. Each is cached, and later passes ask for them one by one."""
    large = [x.op for x in order if isinstance(x.op, Constant) and x.dtype == FLOAT32 and x.size >= _LARGE]
    large.sort(key=lambda constant: -constant.value.size)
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1), "tileweld") as pool:
        list(pool.map(lambda constant: constant.extent, large))


def with_scaled_weights(views: Materializer, op: Op, x: Tensor, weights: Tensor, origin: Origin) -> Tensor | None:
    """The contraction's result, or None if the weights fit as they are, or if no factor makes most of them fit."""
    if not isinstance(weights.op, Constant) or weights.dtype != FLOAT32 or fits(weights.op.extent):
        return None
    _, exponent = math.frexp(weights.op.extent.peak)
    factor = 2.0 ** min(_PEAK_EXPONENT - exponent, _MAX_EXPONENT)
    values = weights.op.value
    typical = np.median(np.abs(values[np.isfinite(values) & (values != 0)]))
    if typical < LEAST / factor:
        return None
    scaled = derive(Constant(values * np.float32(factor)), [], weights.origin, weights.name)
    inverse = derive(Constant(np.array(1 / factor, FLOAT32)), [], origin)
    product = views.apply(op, [x, scaled], origin)
    return views.apply(Elementwise("multiply"), [product, inverse], origin)
