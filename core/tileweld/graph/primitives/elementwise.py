"""Elementwise primitives. A kind is one entry of `KINDS`: its types, its meaning in NumPy, and its arithmetic."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tileweld.dtypes import BOOL, DTYPES, FLOAT32, FLOATS, INTEGERS, NUMBERS, TRUTH, Types, extremes, is_float
from tileweld.graph.primitives import arithmetic as fn
from tileweld.graph.primitives.arithmetic import Arithmetic, Expression
from tileweld.graph.primitives.rules import broadcast_shape, common_type, require_type
from tileweld.graph.tensor import Array, Shape, Tensor


class Kind(NamedTuple):
    dtypes: Types
    #: Takes the operands, then the parameters.
    reference: Callable[..., Array]
    #: Takes the writer, the operands, then the parameters.
    arithmetic: Callable[..., Expression]
    #: Take the place of `arithmetic` for these operands, where it won't do.
    integers: Callable[..., Expression] | None = None
    booleans: Callable[..., Expression] | None = None
    compares: bool = False


_BITS = INTEGERS | TRUTH

KINDS: dict[str, Kind] = {
    "add": Kind(NUMBERS, np.add, lambda k, a, b: a + b),
    "subtract": Kind(NUMBERS, np.subtract, lambda k, a, b: a - b),
    "multiply": Kind(NUMBERS, np.multiply, lambda k, a, b: a * b),
    "divide": Kind(NUMBERS, fn.divide_reference, fn.divide, fn.divide_integers),
    "round_divide": Kind(Types("float32"), fn.round_divide_reference, fn.round_divide),
    "pow": Kind(NUMBERS, fn.power_reference, lambda k, a, b: k.pow(a, b), fn.power_integers),
    "fmod": Kind(NUMBERS, fn.fmod_reference, fn.fmod, lambda k, a, b: a - fn.divide_integers(k, a, b) * b),
    "shift_left": Kind(INTEGERS, np.left_shift, fn.shift_left),
    "shift_right": Kind(INTEGERS, np.right_shift, fn.shift_right),
    "minimum": Kind(DTYPES, np.minimum, lambda k, a, b: k.minimum(a, b), booleans=lambda k, a, b: a & b),
    "maximum": Kind(DTYPES, np.maximum, lambda k, a, b: k.maximum(a, b), booleans=lambda k, a, b: a | b),
    "less": Kind(DTYPES, np.less, lambda k, a, b: a < b, booleans=lambda k, a, b: ~a & b, compares=True),
    "less_equal": Kind(DTYPES, np.less_equal, lambda k, a, b: a <= b, booleans=lambda k, a, b: ~a | b, compares=True),
    "equal": Kind(DTYPES, np.equal, lambda k, a, b: a.eq(b), booleans=lambda k, a, b: ~(a ^ b), compares=True),
    "not_equal": Kind(DTYPES, np.not_equal, lambda k, a, b: a.ne(b), booleans=lambda k, a, b: a ^ b, compares=True),
    "and": Kind(_BITS, np.bitwise_and, lambda k, a, b: a & b),
    "or": Kind(_BITS, np.bitwise_or, lambda k, a, b: a | b),
    "xor": Kind(_BITS, np.bitwise_xor, lambda k, a, b: a ^ b),
    "not": Kind(_BITS, np.invert, lambda k, x: ~x),
    "where": Kind(DTYPES, np.where, lambda k, c, a, b: k.select(c, a, b), booleans=lambda k, c, a, b: c & a | ~c & b),
    "negative": Kind(NUMBERS, np.negative, lambda k, x: -x),
    "abs": Kind(NUMBERS, np.abs, lambda k, x: k.abs(x), lambda k, x: k.select(x < 0, -x, x)),
    "floor": Kind(FLOATS, np.floor, lambda k, x: k.floor(x)),
    "ceil": Kind(FLOATS, np.ceil, lambda k, x: k.ceil(x)),
    "round": Kind(FLOATS, np.rint, lambda k, x: k.round(x)),
    "sqrt": Kind(FLOATS, np.sqrt, lambda k, x: k.sqrt(x)),
    "rsqrt": Kind(FLOATS, lambda x: 1 / np.sqrt(x), lambda k, x: k.rsqrt(x)),
    "exp": Kind(FLOATS, np.exp, lambda k, x: k.exp(x)),
    "expm1": Kind(FLOATS, np.expm1, fn.expm1),
    "atan": Kind(FLOATS, np.arctan, fn.atan),
    "log": Kind(FLOATS, np.log, lambda k, x: k.log(x)),
    "log1p": Kind(FLOATS, np.log1p, fn.log1p),
    "sin": Kind(FLOATS, np.sin, lambda k, x: k.sin(x)),
    "cos": Kind(FLOATS, np.cos, lambda k, x: k.cos(x)),
    "tanh": Kind(FLOATS, np.tanh, lambda k, x: k.tanh(x)),
    "erf": Kind(FLOATS, lambda x: fn.each(math.erf, x), lambda k, x: k.erf(x)),
    "sigmoid": Kind(FLOATS, fn.sigmoid_reference, fn.sigmoid),
    "relu": Kind(
        NUMBERS,
        lambda x: np.maximum(x, 0),
        lambda k, x: fn.clip(k, x, 0.0, math.inf),
        lambda k, x: k.maximum(x, k.constant(0, "i32")),
    ),
    "clip": Kind(NUMBERS, fn.clip_reference, fn.clip, fn.clip_integers),
    "affine": Kind(FLOATS, lambda x, a, b: x * a + b, lambda k, x, a, b: x * a + b),
    "leaky_relu": Kind(
        FLOATS, lambda x, alpha: np.where(x < 0, x * alpha, x), lambda k, x, alpha: k.select(x < 0.0, x * alpha, x)
    ),
    "elu": Kind(FLOATS, lambda x, alpha: np.where(x < 0, np.expm1(x) * alpha, x), fn.elu),
    "softplus": Kind(FLOATS, lambda x: np.logaddexp(x, 0), fn.softplus),
    "swish": Kind(
        FLOATS,
        lambda x, beta: fn.gated_reference(x, fn.sigmoid_reference(x * beta)),
        lambda k, x, beta: fn.gated(k, x, fn.sigmoid(k, x if beta == 1 else x * beta)),
    ),
    "hard_sigmoid": Kind(FLOATS, lambda x, alpha, beta: np.clip(x * alpha + beta, 0, 1), fn.hard_sigmoid),
    "hard_swish": Kind(
        FLOATS,
        lambda x: fn.gated_reference(x, np.clip(x + 3, 0, 6) / 6),
        lambda k, x: fn.gated(k, x, fn.clip(k, x + 3.0, 0.0, 6.0) * (1 / 6)),
    ),
    "gelu": Kind(FLOATS, fn.gelu_reference, fn.gelu),
    "gelu_tanh": Kind(
        FLOATS,
        lambda x: fn.gated_reference(x, fn.sigmoid_reference(x * (x * x * fn.GELU_CUBIC + fn.GELU_LINEAR))),
        lambda k, x: fn.gated(k, x, fn.sigmoid(k, x * (x * x * fn.GELU_CUBIC + fn.GELU_LINEAR))),
    ),
}


@dataclass(frozen=True)
class Elementwise:
    """One of `KINDS`, on operands of one type that broadcast. "where" takes a bool condition before them."""

    kind: str
    params: tuple[float, ...] = ()

    KEY = "Elementwise(kind={kind!r}, params={params})"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        kind, operands = KINDS[self.kind], inputs
        if self.kind == "where":
            require_type(inputs[0], (BOOL,))
            operands = inputs[1:]
        dtype = common_type(operands)
        require_type(operands[0], kind.dtypes)
        return broadcast_shape(inputs), BOOL if kind.compares else dtype

    def reference(self, *inputs: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(KINDS[self.kind].reference(*inputs, *self.params))

    def arithmetic(self, k: Arithmetic, *operands: Expression, dtype: np.dtype) -> Expression:
        """Writes the result for operands of type `dtype`. The caller wraps an 8-bit result."""
        kind = KINDS[self.kind]
        special = None if is_float(dtype) else kind.booleans if dtype == BOOL else kind.integers
        return (special or kind.arithmetic)(k, *operands, *self.params)


@dataclass(frozen=True)
class Cast:
    """Converts to `dtype`, and rounds to it even between fused operators.

    A float truncates and saturates to an integer, with NaN giving 0. An integer wraps to a narrower one.
    """

    dtype: np.dtype
    #: False where an operator only gives its float32 result a 16-bit type. A store then rounds it, if there is one.
    rounds: bool = True

    KEY = "Cast(dtype=dtype('{dtype}'))"

    def infer(self, *inputs: Tensor) -> tuple[Shape, np.dtype]:
        (x,) = inputs
        return x.shape, self.dtype

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        if not self.rounds:
            return x
        if is_float(x.dtype) and self.dtype in INTEGERS:
            (least, greatest), x = extremes(self.dtype), np.nan_to_num(x.astype(np.float64))
            fits = x < greatest  # The greatest int64 is no float64.
            return np.where(fits, np.where(fits, np.maximum(x, least), 0).astype(self.dtype), self.dtype.type(greatest))
        with np.errstate(over="ignore"):
            return np.asarray(x).astype(self.dtype)


@dataclass(frozen=True)
class Bitcast(Cast):
    """The bits of a float32 as an int32, or the reverse."""

    KEY = "Bitcast({dtype})"

    def reference(self, *inputs: Array) -> Array:
        (x,) = inputs
        with np.errstate(all="ignore"):
            return np.asarray(x).astype(FLOAT32 if is_float(x.dtype) else np.int32).view(self.dtype)
