"""Reductions, and the normalizations that are made of them."""

import builtins
import math

from tileweld.dtypes import FLOAT32, INT64, NUMBERS, extremes, is_float
from tileweld.errors import GraphError
from tileweld.graph.ops.call import Axes, Operand, apply, axes_of, operator, real, tensor
from tileweld.graph.ops.elementwise import accumulator, cast, exp, log, narrow, reciprocal, rsqrt, where, wide
from tileweld.graph.ops.shapes import pad, permute, reshape
from tileweld.graph.primitives import Broadcast, Reduce
from tileweld.graph.primitives.rules import require_type
from tileweld.graph.sizes import is_empty, is_fixed
from tileweld.graph.tensor import Tensor


def _drop(reduced: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    return reduced if keepdims else reshape(reduced, [n for axis, n in enumerate(reduced.shape) if axis not in axes])


def _reduce(kind: str, x: Tensor, axis: Axes | None, keepdims: bool) -> Tensor:
    axes = tuple(sorted(axes_of(x, axis)))
    if kind.startswith("arg") and not all(x.shape[axis] for axis in axes):
        raise GraphError(f"the axes {axes} of {x} hold no element, so none is the extreme")
    return _drop(apply(Reduce(kind, axes), x), axes, keepdims)


@operator
def sum(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The sum over any axes, by default all, in the type of x."""
    return _reduce("sum", x, axis, keepdims)


def _mean_without_overflow(x: Tensor, axes: tuple[int, ...], count: int) -> Tensor:
    """Sums the quotients by the count, and the remainders in runs so short that they fit, until one is left."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rest, run = reshape(permute(x, [*kept, *axes]), (-1, count)), builtins.max(2, extremes(x.dtype)[1] // count)
    whole = sum(rest / count, 1, keepdims=True)
    while (length := rest.shape[1]) > 1:
        run = builtins.min(run, length)
        rest = sum(
            reshape(pad(rest - rest / count * count, [(0, 0), (0, -length % run)]), (whole.shape[0], -1, run)), 2
        )
        whole = whole + sum(rest / count, 1, keepdims=True)
    rest = rest - rest / count * count
    truncated = where((whole > 0) & (rest < 0), whole - 1, where((whole < 0) & (rest > 0), whole + 1, whole))
    return reshape(truncated, [1 if axis in axes else extent for axis, extent in enumerate(x.shape)])


@operator
def mean(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The mean over any axes. That of integers is exact, and then truncated."""
    require_type(x, NUMBERS)
    axes = axes_of(x, axis)
    count = math.prod(x.shape[axis] for axis in axes)
    if not is_float(x.dtype) and not is_fixed(count) and x.dtype != INT64:
        return cast(sum(cast(x, INT64), axes, keepdims) / count, x.dtype)
    if not is_float(x.dtype) and not is_empty(x.shape) and count * extremes(x.dtype)[1] >= 2**31:
        return _drop(cast(_mean_without_overflow(cast(x, accumulator(x.dtype)), axes, count), x.dtype), axes, keepdims)
    total = sum(cast(x, accumulator(x.dtype)), axes, keepdims=True)
    return _drop(narrow(total / count, x.dtype), axes, keepdims)


@operator
def max(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The greatest element over any axes, or NaN if there is one."""
    return _reduce("max", x, axis, keepdims)


@operator
def min(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The least element over any axes, or NaN if there is one."""
    return _reduce("min", x, axis, keepdims)


@operator
def argmax(x: Tensor, axis: Axes | None = None, keepdims: bool = False, last: bool = False) -> Tensor:
    """The int32 position of the first, or last, greatest element, counted row-major within the axes."""
    return _reduce("argmax_last" if last else "argmax", x, axis, keepdims)


@operator
def argmin(x: Tensor, axis: Axes | None = None, keepdims: bool = False, last: bool = False) -> Tensor:
    """The int32 position of the first, or last, least element, counted row-major within the axes."""
    return _reduce("argmin_last" if last else "argmin", x, axis, keepdims)


def _below_peak(x: Tensor, axis: Axes) -> Tensor:
    x = wide(x)
    return x - max(x, axis, keepdims=True)


@operator
def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """exp(x) divided by its sum over the axes."""
    powers = exp(_below_peak(x, axis))
    return cast(powers * reciprocal(sum(powers, axis, keepdims=True)), x.dtype)


@operator
def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """The logarithm of softmax, without its underflow."""
    shifted = _below_peak(x, axis)
    return cast(shifted - log(sum(exp(shifted), axis, keepdims=True)), x.dtype)


@operator
def logsumexp(x: Tensor, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) over any axes, without its overflow."""
    axes = axes_of(x, axis)
    peak = max(wide(x), axes, keepdims=True)
    shift = where(abs(peak) < math.inf, peak, 0)
    return narrow(_drop(log(sum(exp(wide(x) - shift), axes, keepdims=True)) + shift, axes, keepdims), x.dtype)


def mean_and_squares(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The mean and the sum of squared differences from it, in float32, with the axes kept."""
    x = wide(x)
    centre = mean(x, axes, keepdims=True)
    centred = x - centre
    return centre, sum(centred * centred, axes, keepdims=True)


def moments(x: Tensor, axis: Axes, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the differences from it and the reciprocal of the standard deviation, all in float32."""
    centre, squares = mean_and_squares(x, axes := axes_of(x, axis))
    variance = squares / math.prod(x.shape[each] for each in axes)
    return centre, wide(x) - centre, rsqrt(variance + real(epsilon, "epsilon"))


def scale_and_shift(y: Tensor, scale: Operand | None, bias: Operand | None) -> Tensor:
    def fitted(value: Operand) -> Tensor:
        parameter = tensor(value, FLOAT32)
        Broadcast(y.shape).infer(parameter)
        return wide(parameter)

    y = y if scale is None else y * fitted(scale)
    return y if bias is None else y + fitted(bias)


@operator
def layer_norm(
    x: Tensor, scale: Operand | None = None, bias: Operand | None = None, axis: Axes = -1, epsilon: float = 1e-5
) -> Tensor:
    """(x - mean) / √(variance + epsilon) · scale + bias, with the mean and variance over the axes."""
    _, centred, factor = moments(x, axis, epsilon)
    return cast(scale_and_shift(centred * factor, scale, bias), x.dtype)


@operator
def rms_norm(x: Tensor, scale: Operand | None = None, axis: Axes = -1, epsilon: float = 1e-5) -> Tensor:
    """x / √(mean(x²) + epsilon) · scale, with the mean over the axes."""
    y = wide(x)
    factor = rsqrt(mean(y * y, axis, keepdims=True) + real(epsilon, "epsilon"))
    return narrow(scale_and_shift(y * factor, scale, None), x.dtype)
