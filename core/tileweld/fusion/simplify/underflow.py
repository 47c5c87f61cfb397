"""Keeps an exponential's underflow from showing in a logarithm or a ratio, where it is no longer a small error.

exp(-95) is a subnormal float32, which drivers may flush to 0: Vulkan's `DenormPreserve` is optional, and doesn't reach
`Exp`. So a tensor that is made from exponentials is carried as mantissa × exp(exponent), and its logarithm is
log(mantissa) + exponent. That turns log(softmax(x)) into log-softmax, and log(sum(exp(x))) into log-sum-exp.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tileweld.dtypes import FLOAT32
from tileweld.graph.primitives import (
    Broadcast,
    Cast,
    Concat,
    Constant,
    Conv2d,
    Elementwise,
    Gather,
    Matmul,
    Pad,
    Permute,
    Pool,
    Reduce,
    Require,
    Reshape,
    Scan,
    Slice,
)
from tileweld.graph.tensor import Op, Origin, Shape, Tensor, ancestors, derive

#: Primitives that only choose among the elements of their float operands.
_VIEWS = (Broadcast, Concat, Gather, Pad, Permute, Require, Reshape, Slice)
#: The most primitives between a logarithm and its exponential.
_MAX_DEPTH = 32
#: Beside a value of this size, a flushed subnormal is far below the rounding.
_SMALL = 2.0**-80
#: Added to an exponent, this makes every subnormal a normal number.
_LIFT = 32.0
#: The exponential of this is finite, so its product with 0 is no NaN.
_MAX_EXPONENT = 87.0


class _Scaled(NamedTuple):
    """mantissa × exp(exponent), which broadcast."""

    mantissa: Tensor
    exponent: Tensor


#: A tensor's operands. Those that no exponential may make underflow are None.
_Operands = list[_Scaled | None]


def avoid_underflow(results: Sequence[Tensor]) -> list[Tensor]:
    new: dict[Tensor, Tensor] = {}
    for x in ancestors(results):
        inputs = tuple(new[source] for source in x.inputs)
        new[x] = x if inputs == x.inputs else derive(x.op, inputs, x.origin, x.name)
        if _kind(x) == "log":
            new[x] = _Rewriter(x.origin).logarithm(new[x])
        elif _kind(x) == "divide" and _kind(_before_views(inputs[0])) in ("exp", "sigmoid"):
            new[x] = _Rewriter(x.origin).ratio(new[x])
    return [new[x] for x in results]


def _kind(x: Tensor) -> str:
    return x.op.kind if isinstance(x.op, Elementwise) else ""


def _is_view(x: Tensor) -> bool:
    return isinstance(x.op, _VIEWS) or (x.op == Cast(FLOAT32) and x.inputs[0].dtype == FLOAT32)


def _before_views(x: Tensor) -> Tensor:
    while _is_view(x):
        x = x.inputs[0]
    return x


def _scalar(x: Tensor) -> float:
    """The value of a constant that has only one, or else NaN."""
    while isinstance(x.op, Broadcast | Reshape) or x.op == Cast(FLOAT32):
        x = x.inputs[0]
    return float(x.op.value.item()) if isinstance(x.op, Constant) and x.size == 1 else math.nan


def _is_below_peak(total: Tensor, axes: Shape) -> bool:
    """Whether it sums exp(x - max(x)), as softmax and logsumexp do. One of those terms is 1."""

    def bare(x: Tensor) -> Tensor:
        while isinstance(x.op, Cast):
            x = x.inputs[0]
        return x

    powers = bare(total.inputs[0])
    if _kind(powers) != "exp" or _kind(shifted := bare(powers.inputs[0])) != "subtract":
        return False
    x, peak = shifted.inputs
    peak = _before_views(peak)
    choices = peak.inputs[1:] if _kind(peak) == "where" else [peak]  # An infinite peak may be replaced.
    greatest = Reduce("max", axes)
    return any(each.op == greatest and bare(each.inputs[0]) is bare(x) for each in map(_before_views, choices))


class _Rewriter:
    """Rewrites one logarithm or ratio, on behalf of its operator."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.zero, self.one = self.constant(0), self.constant(1)
        self._found: dict[tuple[Tensor, int], _Scaled | None] = {}

    def make(self, op: Op | str, *inputs: Tensor | float) -> Tensor:
        operands = (self.constant(x) if isinstance(x, int | float) else x for x in inputs)
        return derive(Elementwise(op) if isinstance(op, str) else op, operands, self.origin)

    def constant(self, value: float) -> Tensor:
        return derive(Constant(np.array(value, FLOAT32)), (), self.origin)

    def logarithm(self, x: Tensor) -> Tensor:
        if (scaled := self.scaled(x.inputs[0])) is None:
            return x
        return self.make(Broadcast(x.shape), self._log_of(scaled))

    def ratio(self, x: Tensor) -> Tensor:
        """As in a softmax that doesn't subtract its peak."""
        above, below = map(self.scaled, x.inputs)
        if above is None or below is None:
            return x
        return self.make(Broadcast(x.shape), self._value(self._quotient(above, below)))

    def scaled(self, x: Tensor, depth: int = 0) -> _Scaled | None:
        """None unless an exponential may make x underflow."""
        if x.dtype != FLOAT32 or not x.size or depth > _MAX_DEPTH:
            return None
        if (x, depth) not in self._found:
            self._found[x, depth] = self._exponential(x) or self._derived(x, depth)
        return self._found[x, depth]

    def _exponential(self, x: Tensor) -> _Scaled | None:
        match _kind(x), x.inputs:
            case "exp", (a,):
                return _Scaled(self.one, a)
            case "sigmoid", (a,):
                return _Scaled(self.one, self.make("negative", self.make("softplus", self.make("negative", a))))
            case "softplus", (a,):
                return self._where_small(x, _Scaled(self.one, a))
            case "pow", (base, power) if 0 < _scalar(base) < math.inf and _scalar(base) != 1:
                return _Scaled(self.one, self.make("multiply", power, math.log(_scalar(base))))
        return None

    def _derived(self, x: Tensor, depth: int) -> _Scaled | None:
        """From its operands, if any of those is scaled."""
        if (rule := self._rule(x)) is None:
            return None
        operands = [self.scaled(source, depth + 1) for source in x.inputs]
        return rule(x, operands) if any(operands) else None

    def _rule(self, x: Tensor) -> Callable[[Tensor, _Operands], _Scaled | None] | None:
        if _is_view(x) or _kind(x) == "where":
            return self._view
        match x.op:
            # An epsilon keeps these from being small, and so does a softmax's peak.
            case Elementwise("add" | "subtract") if any(abs(_scalar(each)) >= _SMALL for each in x.inputs):
                return None
            case Elementwise("maximum") if any(_scalar(each) >= _SMALL for each in x.inputs):
                return None
            case Elementwise("clip", (low, _)) if low >= _SMALL:
                return None
            case Reduce("sum", axes) if _is_below_peak(x, axes):
                return None

            case Elementwise("multiply" | "divide"):
                return self._product
            case Elementwise("add" | "subtract"):
                return self._addition
            case Elementwise("sqrt" | "rsqrt"):
                return self._power
            case Elementwise("pow") if 0 < abs(_scalar(x.inputs[1])) < math.inf:
                return self._power
            case Elementwise("negative" | "abs" | "relu"):
                return self._of_mantissa
            case Elementwise("log1p" | "expm1" | "tanh"):
                return self._identity_near_zero
            case Reduce("sum"):
                return self._sum
            case Scan("product"):
                return self._running_product
            case Elementwise("maximum" | "minimum" | "clip") | Reduce("max" | "min") | Scan() | Pool():
                return self._homogeneous
            case Matmul() | Conv2d():
                return self._contraction
        return None

    # The rules

    def _view(self, x: Tensor, operands: _Operands) -> _Scaled:
        parts = self._parts(x, operands)
        mantissas, exponents = list(x.inputs), list(x.inputs)
        for at, part in parts.items():
            mantissas[at], exponents[at] = (self.make(Broadcast(x.inputs[at].shape), each) for each in part)
        all_one = all(part.mantissa is self.one for part in parts.values())
        return _Scaled(self.one if all_one else self.make(x.op, *mantissas), self.make(x.op, *exponents))

    def _product(self, x: Tensor, operands: _Operands) -> _Scaled:
        a, b = self._parts(x, operands).values()
        if _kind(x) == "divide":
            return self._quotient(a, b)
        return _Scaled(self._times(a.mantissa, b.mantissa), self._plus(a.exponent, b.exponent))

    def _addition(self, x: Tensor, operands: _Operands) -> _Scaled | None:
        # With one plain operand, this may be a residual connection, or a difference that cancels exactly.
        is_signed = _kind(x) == "subtract" or any(each and each.mantissa is not self.one for each in operands)
        if is_signed and not all(operands):
            return None
        a, b = self._parts(x, operands).values()
        peak = self._finite(self.make("maximum", self._log_size(a), self._log_size(b)))
        return _Scaled(self.make(x.op, self._below(a, peak), self._below(b, peak)), peak)

    def _sum(self, x: Tensor, operands: _Operands) -> _Scaled:
        assert isinstance(x.op, Reduce)
        terms, whole = self._parts(x, operands)[0], Broadcast(x.inputs[0].shape)
        peak = self._finite(self.make(Reduce("max", x.op.axes), self.make(whole, self._log_size(terms))))
        return _Scaled(self.make(x.op, self.make(whole, self._below(terms, peak))), peak)

    def _power(self, x: Tensor, operands: _Operands) -> _Scaled:
        mantissa, exponent = self._parts(x, operands)[0]
        power = {"sqrt": 0.5, "rsqrt": -0.5}.get(_kind(x)) or x.inputs[1]
        if mantissa is not self.one:
            mantissa = self.make(x.op, mantissa, *x.inputs[1:])
        return _Scaled(mantissa, self.make("multiply", exponent, power))

    def _of_mantissa(self, x: Tensor, operands: _Operands) -> _Scaled:
        mantissa, exponent = self._parts(x, operands)[0]
        return _Scaled(self.make(x.op, mantissa), exponent)

    def _identity_near_zero(self, x: Tensor, operands: _Operands) -> _Scaled:
        return self._where_small(x, self._parts(x, operands)[0])

    def _running_product(self, x: Tensor, operands: _Operands) -> _Scaled:
        assert isinstance(x.op, Scan)
        part, starts = self._parts(x, operands)[0], x.inputs[1:]
        mantissas, exponents = (self.make(Broadcast(x.shape), each) for each in part)
        mantissa = self.one if part.mantissa is self.one else self.make(x.op, mantissas, *starts)
        return _Scaled(mantissa, self.make(replace(x.op, kind="sum"), exponents, *starts))

    def _homogeneous(self, x: Tensor, operands: _Operands) -> _Scaled:
        """f(c a, c b) = c f(a, b). No one exponent suits all the results, so the small ones are computed again."""
        op, inputs = x.op, list(x.inputs)
        if isinstance(op, Elementwise):
            bounds = np.clip(np.multiply(op.params, math.exp(_LIFT)), -1e38, 1e38)
            op = replace(op, params=tuple(bounds.astype(FLOAT32).tolist()))
        for at, part in self._parts(x, operands).items():
            inputs[at] = self._lifted(part, inputs[at].shape)
        return self._where_small(x, _Scaled(self.make(op, *inputs), self.constant(-_LIFT)))

    def _contraction(self, x: Tensor, operands: _Operands) -> _Scaled:
        """The same, for f(c a, d b) = c d f(a, b)."""
        pairs = zip(x.inputs, operands, strict=True)
        lifted = self.make(
            x.op, *(self._lifted(scaled, source.shape) if scaled else source for source, scaled in pairs)
        )
        return self._where_small(x, _Scaled(lifted, self.constant(-_LIFT * sum(map(bool, operands)))))

    # Arithmetic on scaled values

    def _parts(self, x: Tensor, operands: _Operands) -> dict[int, _Scaled]:
        """All of x's float operands, by position."""
        floats = ((at, source) for at, source in enumerate(x.inputs) if source.dtype == FLOAT32)
        return {at: operands[at] or self._plain(source) for at, source in floats}

    def _plain(self, x: Tensor) -> _Scaled:
        """A fill of 0, as past a live length, needs no mantissa."""
        return _Scaled(self.one, self.constant(-math.inf)) if _scalar(x) == 0 else _Scaled(x, self.zero)

    def _plus(self, a: Tensor, b: Tensor) -> Tensor:
        return b if a is self.zero else a if b is self.zero else self.make("add", a, b)

    def _times(self, a: Tensor, b: Tensor) -> Tensor:
        return b if a is self.one else a if b is self.one else self.make("multiply", a, b)

    def _quotient(self, a: _Scaled, b: _Scaled) -> _Scaled:
        mantissa = a.mantissa if b.mantissa is self.one else self.make("divide", a.mantissa, b.mantissa)
        return _Scaled(mantissa, self.make("subtract", a.exponent, b.exponent))

    def _value(self, x: _Scaled) -> Tensor:
        return self._times(x.mantissa, self.make("exp", x.exponent))

    def _log_of(self, x: _Scaled) -> Tensor:
        if x.mantissa is self.one:
            return x.exponent
        if _kind(x.mantissa) == "divide" and _scalar(x.mantissa.inputs[0]) == 1:
            return self.make("subtract", x.exponent, self.make("log", x.mantissa.inputs[1]))
        return self.make("add", x.exponent, self.make("log", x.mantissa))

    def _log_size(self, x: _Scaled) -> Tensor:
        return x.exponent if x.mantissa is self.one else self._log_of(x._replace(mantissa=self.make("abs", x.mantissa)))

    def _finite(self, peak: Tensor) -> Tensor:
        return self.make("where", self.make("less", self.make("abs", peak), math.inf), peak, 0)

    def _below(self, x: _Scaled, peak: Tensor) -> Tensor:
        """x / exp(peak), where x is at most exp(peak)."""
        exponent = self.make("subtract", x.exponent, peak)
        if x.mantissa is not self.one:  # With a mantissa of 0, the exponent may be anything.
            vanishes = self.make("less", self.make("abs", x.mantissa), float(np.finfo(FLOAT32).smallest_normal))
            exponent = self.make("where", vanishes, self.make("minimum", exponent, _MAX_EXPONENT), exponent)
        return self._value(_Scaled(x.mantissa, exponent))

    def _lifted(self, x: _Scaled, shape: Shape) -> Tensor:
        """x × exp(_LIFT), unless that is huge."""
        exponent = self.make("minimum", self.make("add", x.exponent, _LIFT), _MAX_EXPONENT)
        return self.make(Broadcast(shape), self._value(_Scaled(x.mantissa, exponent)))

    def _where_small(self, x: Tensor, small: _Scaled) -> _Scaled:
        """x itself, but where it is so small that a flush could show."""
        is_small = self.make("less", self.make("abs", x), _SMALL)
        mantissa = self.make("where", is_small, small.mantissa, x)
        return _Scaled(mantissa, self.make("where", is_small, small.exponent, 0))
