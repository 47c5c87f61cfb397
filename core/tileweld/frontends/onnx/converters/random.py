"""Random numbers: a hash of the seed, the number of the run and each element's position."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from tileweld.dtypes import FLOAT16, FLOAT32, INT32, carrier
from tileweld.frontends.onnx.node import Node, Typed, converts
from tileweld.frontends.onnx.types import numpy_type
from tileweld.graph import ops
from tileweld.graph.ops.call import sizes
from tileweld.graph.ops.elementwise import wide
from tileweld.graph.ops.hashing import mixed, random_words
from tileweld.graph.ops.integers import unsigned_shift
from tileweld.graph.primitives.rules import require_rank
from tileweld.graph.tensor import Tensor, check_limits


def _uniform(node: Node, shape: Sequence[int], seed: float | None, bits: int = 23) -> Tensor:
    """Between 0 and 1, and neither. With a seed, each Program gives the same series of runs."""
    check_limits(shape := sizes(shape, least=0))
    state, draw = node.graph.run_state(), node.graph.draws[node.info]
    node.graph.draws[node.info] += 1
    stream = zlib.crc32(repr((node.info.outputs if seed is None else seed, draw)).encode()) >> 1
    key = mixed(mixed(state[1] + stream) + (state[0] if seed is None else 1))
    word = random_words(shape, key, key ^ stream)
    return (ops.cast(unsigned_shift(word, 32 - bits), FLOAT32) + 0.5) * 2.0**-bits


def _like(node: Node, shape: Sequence[int], dtype: int) -> tuple[Sequence[int], np.dtype]:
    if not node.values:
        return shape, numpy_type(dtype or 1)
    return node.value(0).shape, numpy_type(dtype) if dtype else node.value(0).dtype


@converts("RandomUniform", "RandomUniformLike", unread=(0,), random=True)
def _random_uniform(
    node: Node, *, shape: Sequence[int] = (), dtype: int = 0, low: float = 0, high: float = 1, seed: float | None = None
) -> Typed:
    shape, kind = _like(node, shape, dtype)
    # No more bits than the type has, or rounding could give `high` itself.
    x = _uniform(node, shape, seed, 10 if kind == FLOAT16 else 7 if kind.itemsize == 2 else 23)
    return Typed(ops.cast(x * (high - low) + low, carrier(kind)), kind)


@converts("RandomNormal", "RandomNormalLike", unread=(0,), random=True)
def _random_normal(
    node: Node,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Typed:
    shape, kind = _like(node, shape, dtype)
    x = ops.sqrt(-2 * ops.log(_uniform(node, shape, seed))) * ops.cos(2 * math.pi * _uniform(node, shape, seed))
    return Typed(ops.cast(x * scale + mean, carrier(kind)), kind)


@converts("Multinomial", random=True)
def _multinomial(node: Node, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Typed:
    require_rank(x := node[0], 2, "a row of log-probabilities for each batch")
    totals = ops.cumsum(ops.softmax(wide(x)))[:, None]
    below = totals < _uniform(node, (x.shape[0], sample_size, 1), seed) * totals[..., -1:]
    return Typed(ops.sum(ops.cast(below, INT32), 2), numpy_type(dtype))


# ONNX's function for it gives 1 with the probability 1 - p, against its own specification.
@converts("Bernoulli", random=True)
def _bernoulli(node: Node, *, dtype: int = 0, seed: float | None = None) -> Typed:
    shape, kind = _like(node, (), dtype)
    return Typed(ops.cast(_uniform(node, shape, seed) < wide(node[0]), carrier(kind)), kind)
