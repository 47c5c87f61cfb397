"""Resizing, one axis at a time, by tables of positions and weights that are computed in float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import mul
from typing import Any

import numpy as np

from tileweld.dtypes import BYTES, FLOAT32, FLOAT64, FLOATS, INT32, INT64
from tileweld.errors import GraphError
from tileweld.graph.ops import reductions
from tileweld.graph.ops.call import Axes, apply, axes_of, choice, constant, is_sequence, operator, real, sizes
from tileweld.graph.ops.elementwise import cast, equal, floor, maximum, minimum, round, where
from tileweld.graph.ops.ratios import combined, fraction_of, rounded
from tileweld.graph.ops.shapes import along, broadcast_to, gather, positions, reshape, take
from tileweld.graph.primitives import Materialize
from tileweld.graph.primitives.rules import require_type
from tileweld.graph.sizes import MAX_LENGTH, exact_quotient, is_empty, is_fixed, is_within, likely, same
from tileweld.graph.tensor import MAX_RANK, Array, Tensor, check_limits, check_table, counting

COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
#: Below this size, the nearest pixel by a scale is found in float32.
_SNAPPED = 2**16


@dataclass(frozen=True)
class Sampling:
    """The attributes of ONNX's Resize."""

    method: str
    coordinates: str
    rounding: str
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    extrapolation: float = 0.0


@dataclass(frozen=True)
class Stretch:
    """What becomes of one axis. With a scale, that and not the rounded size decides the positions."""

    axis: int
    size: int
    scale: float | None = None
    region: tuple[float, float] = (0.0, 1.0)


def scaled(extent: int, scale: float, dtype: np.dtype = FLOAT64) -> int:
    """Rounds down a product in that type."""
    if scale == int(scale):
        return extent * int(scale)
    product = combined(mul, extent, scale, dtype)
    return math.floor(float(product)) if (size := rounded(product, "floor", dtype)) is None else size


def _positions(extent: int, stretch: Stretch, sampling: Sampling) -> Array:
    # A float32 scale such as 1/3 would, in float64, put a position just beside the step between two nearest pixels.
    snaps = sampling.method == "nearest" and stretch.scale is not None and max(extent, stretch.size) < _SNAPPED
    size = stretch.size
    i: Array = counting(size).astype(np.float32 if snaps else np.float64)
    # Multiplying first keeps a position that is a tie exact.
    over, under = (extent, size) if stretch.scale is None else (1, stretch.scale)
    length = size if stretch.scale is None else extent * stretch.scale
    match sampling.coordinates:
        case "asymmetric":
            return i * over / under
        case "align_corners":
            return i * (extent - 1) / (size - 1) if size > 1 else i
        case "pytorch_half_pixel" if size == 1:
            return i
        case "half_pixel_symmetric":
            return extent / 2 * (1 - size / length) + (i + 0.5) * over / under - 0.5
        case "tf_half_pixel_for_nn":
            return (i + 0.5) * over / under
        case "tf_crop_and_resize":
            start, end = stretch.region
            return (start + i * (end - start) / (size - 1) if size > 1 else i + (start + end) / 2) * (extent - 1)
    return (i + 0.5) * over / under - 0.5


def _taps(positions: Array, extent: int, scale: float, sampling: Sampling) -> tuple[Array, Array]:
    """For each position, the indices that it reads and their weights."""
    narrowing = min(scale, 1.0) if sampling.antialias else 1.0
    reach = math.ceil((2 if sampling.method == "cubic" else 1) / narrowing)
    check_table(len(positions), 2 * reach)
    indices = np.floor(positions)[:, None] + np.arange(1 - reach, 1 + reach)
    d, a = np.abs(indices - positions[:, None]) * narrowing, sampling.cubic_coefficient
    if sampling.method == "cubic":
        weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a * (d < 2))
    else:
        weights = np.maximum(1 - d, 0)
    if sampling.exclude_outside:
        weights = weights * ((indices >= 0) & (indices < extent))
    total = weights.sum(1, keepdims=True)
    return indices.clip(0, extent - 1), weights / np.where(total == 0, 1, total)


def _pick(x: Tensor, axis: int, indices: Array) -> Tensor:
    factor = indices.size // (extent := int(x.shape[axis]))
    if x.ndim < MAX_RANK and factor and np.array_equal(indices, np.arange(extent * factor) // factor):
        return _repeated(x, axis, factor)
    return gather(x, indices, axis)


def _repeated(x: Tensor, axis: int, factor: int) -> Tensor:
    head, extent, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    repeated = broadcast_to(reshape(x, (*head, extent, 1, *tail)), (*head, extent, factor, *tail))
    return x if factor == 1 else reshape(repeated, (*head, extent * factor, *tail))


def _enlarged(x: Tensor, stretch: Stretch, sampling: Sampling) -> Tensor | None:
    """A symbolic axis by a whole factor. Each run of results then reads its neighbours alike, so no table is needed."""
    axis, extent = stretch.axis, x.shape[stretch.axis]
    if (factor := exact_quotient(stretch.size, extent)) is None or sampling.antialias:
        return None
    plain = sampling.coordinates in (*COORDINATES[:3], "asymmetric") and not sampling.exclude_outside
    if not (plain and is_fixed(factor) and stretch.scale in (None, factor)):
        return None
    phases = _positions(8, Stretch(axis, 8 * factor, stretch.scale), sampling)[4 * factor : 5 * factor]
    if sampling.method == "nearest":
        taps, weights = ROUNDINGS[sampling.rounding](phases)[:, None], None
        if (taps == 4).all():
            return _repeated(x, axis, factor)
    else:
        taps, weights = _taps(phases, 8, factor, sampling)
    spread, terms = positions(extent, 0, 2), []
    for at, offsets in enumerate(taps.T - 4):
        term = take(x, maximum(spread + offsets, 0), axis)
        terms.append(term if weights is None else term * along(constant(weights[:, at], FLOAT32), axis + 1, term.ndim))
    return reshape(sum(terms[1:], terms[0]), (*x.shape[:axis], stretch.size, *x.shape[axis + 1 :]))


def _line(extent: Any, stretch: Stretch, coordinates: str) -> tuple[Any, Any, Any] | None:
    """Position i as (slope × i + start) / divisor, in integers. A scale is taken for the fraction that is nearest."""
    size = stretch.size
    over, under = (extent, size) if stretch.scale is None else fraction_of(stretch.scale).as_integer_ratio()[::-1]
    match coordinates:
        case "asymmetric":
            return over, 0, under
        case "align_corners":
            return extent - 1, 0, size - 1
        case "half_pixel_symmetric" if stretch.scale is not None:
            return 2 * over, over - under + extent * under - size * over, 2 * under
        case "tf_half_pixel_for_nn":
            return 2 * over, over, 2 * under
        case "tf_crop_and_resize":
            return None
    return 2 * over, over - under, 2 * under


def _nearest(whole: Any, rest: Any, divisor: Any, rounding: str) -> Any:
    """Of arrays or tensors. The position is whole + rest / divisor."""
    twice = 2 * rest
    least = {"round_prefer_floor": divisor + 1, "round_prefer_ceil": divisor, "ceil": 1, "floor": 2 * divisor}[rounding]
    is_up = twice >= least
    return whole + (cast(is_up, INT32) if isinstance(is_up, Tensor) else is_up)


def _snaps_alike(extent: Any, stretch: Stretch, sampling: Sampling, line: tuple[Any, Any, Any]) -> bool:
    """Whether a scale's fraction finds the nearest pixels that the float does. Guards keep the sizes where it does."""
    if not is_fixed(*line):
        return False
    slope, start, divisor = line
    table = _positions(_SNAPPED - 1, replace(stretch, size=_SNAPPED - 1), sampling)
    whole, rest = np.divmod(slope * np.arange(len(table)) + start, divisor)
    found = _nearest(whole, rest, divisor, sampling.rounding)
    wrong = np.flatnonzero(found != ROUNDINGS[sampling.rounding](table))
    if not wrong.size and fraction_of(stretch.scale or 1) == stretch.scale:
        return True
    return is_within(stretch.size, 0, int(wrong.min(initial=len(table)))) and is_within(extent, 0, _SNAPPED - 1)


def _drift(i: Tensor, stretch: Stretch, coordinates: str) -> Tensor | float:
    """How far the scale itself puts each position from where its fraction does."""
    if stretch.scale is None or coordinates == "align_corners":
        return 0.0
    if not (slope := 1 / stretch.scale - 1 / fraction_of(stretch.scale)):
        return 0.0
    steps = cast(i, FLOAT32) + (0.0 if coordinates == "asymmetric" else 0.5)
    return (steps - constant(stretch.size, FLOAT32) * 0.5 if coordinates == "half_pixel_symmetric" else steps) * slope


def _resampled_live(x: Tensor, stretch: Stretch, sampling: Sampling) -> Tensor | None:
    """For symbolic sizes, kernels compute the tables. Integers keep a position exact however long the axis is."""
    axis, size, extent = stretch.axis, stretch.size, x.shape[stretch.axis]
    if (line := _line(extent, stretch, sampling.coordinates)) is None or (
        stretch.scale and not fraction_of(stretch.scale)
    ):
        return None
    is_nearest, by_scale = sampling.method == "nearest", stretch.scale and sampling.coordinates != "align_corners"
    if is_nearest and stretch.scale and not (by_scale and _snaps_alike(extent, stretch, sampling, line)):
        return None
    slope, start, divisor = line
    reach = slope * size + start
    dtype = INT32 if likely(reach) < MAX_LENGTH // 256 and is_within(reach, -MAX_LENGTH, MAX_LENGTH) else INT64
    i, under = cast(positions(size, 0, 1), dtype), maximum(constant(divisor, dtype), 1)
    over = i * slope + start
    whole, rest, under = cast(over // under, INT32), cast(over % under, INT32), cast(under, INT32)
    if is_nearest:
        whole = _nearest(whole, rest, under, sampling.rounding)
    part = cast(rest, FLOAT32) / cast(under, FLOAT32) + _drift(i, stretch, sampling.coordinates)
    if sampling.coordinates == "pytorch_half_pixel":
        is_alone = equal(constant(size, INT32), 1)
        whole, part = where(is_alone, 0, whole), where(is_alone, 0, part)
    if is_nearest:
        return take(x, apply(Materialize(), maximum(whole, 0)), axis)
    indices, weights = _live_taps(whole + cast(floor(part), INT32), part - floor(part), extent, stretch, sampling)
    if not is_fixed(count := indices.shape[1]) or count > 4:
        table = reshape(weights, weights.shape + (1,) * (x.ndim - axis - 1))
        return reductions.sum(take(x, indices, axis) * table, axis + 1)
    first, *others = (take(x, indices[:, at], axis) * along(weights[:, at], axis, x.ndim) for at in range(count))
    return sum(others, first)


def _live_taps(whole: Tensor, part: Tensor, extent: Any, stretch: Stretch, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """As `_taps`, for the positions whole + part."""
    reach, a = 2 if sampling.method == "cubic" else 1, sampling.cubic_coefficient
    narrowing: Any = 1.0
    if sampling.antialias and stretch.scale:
        narrowing = min(stretch.scale, 1.0)
        reach = math.ceil(reach / narrowing)
    elif sampling.antialias:
        narrowing = minimum(constant(stretch.size, FLOAT32) / constant(extent, FLOAT32), 1)
        reach += reach * extent // stretch.size
    offsets = positions(2 * reach, 1, 2) + (1 - reach)
    indices, d = whole[:, None] + offsets, abs(cast(offsets, FLOAT32) - part[:, None]) * narrowing
    if sampling.method == "cubic":
        weights = where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0))
    else:
        weights = maximum(1 - d, 0)
    if sampling.exclude_outside:
        weights = where((indices >= 0) & (indices < extent), weights, 0)
    if sampling.exclude_outside or sampling.antialias:
        total = reductions.sum(weights, 1, keepdims=True)
        weights = weights / where(equal(total, 0), 1, total)
    return apply(Materialize(), maximum(indices, 0)), apply(Materialize(), weights)


def _blend(x: Tensor, axis: int, indices: Array, weights: Array) -> Tensor:
    if np.isin(weights, (0, 1)).all():
        return _pick(x, axis, np.take_along_axis(indices, weights.argmax(1)[:, None], 1)[:, 0])
    if indices.shape[1] > 4 and x.ndim < MAX_RANK:
        table = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))
        return reductions.sum(gather(x, indices, axis) * table, axis + 1)
    first, *rest = (
        gather(x, index, axis) * along(constant(weight, FLOAT32), axis, x.ndim)
        for index, weight in zip(indices.T, weights.T, strict=True)
    )
    return sum(rest, first)


def resample(x: Tensor, stretches: Sequence[Stretch], sampling: Sampling) -> Tensor:
    wanted = {stretch.axis: stretch.size for stretch in stretches}
    shape = tuple(wanted.get(axis, extent) for axis, extent in enumerate(x.shape))
    check_limits(shape)
    if is_empty(shape):
        return broadcast_to(constant(0, x.dtype), shape)
    if is_empty(x.shape):
        raise GraphError(f"{x} is empty, so there is nothing to resize to shape {shape}")
    nearest = sampling.method == "nearest"
    if not nearest:
        require_type(x, FLOATS | BYTES)
    y = x if nearest else cast(x, FLOAT32)
    outside = []
    for stretch in stretches:
        axis, extent = stretch.axis, x.shape[stretch.axis]
        if same([stretch.size], [extent]) and (stretch.scale or 1, stretch.region) == (1, (0, 1)):
            continue
        if not is_fixed(extent) and (enlarged := _enlarged(y, stretch, sampling)) is not None:
            y = enlarged
            continue
        if not is_fixed(extent, stretch.size) and (live := _resampled_live(y, stretch, sampling)) is not None:
            y = live
            continue
        extent, stretch = int(extent), replace(stretch, size=int(stretch.size))
        places = _positions(extent, stretch, sampling)
        if sampling.coordinates == "tf_crop_and_resize":
            outside.append(along(constant((places < 0) | (places > extent - 1)), axis, x.ndim))
        if nearest:
            y = _pick(y, axis, ROUNDINGS[sampling.rounding](places).clip(0, extent - 1))
        else:
            y = _blend(y, axis, *_taps(places, extent, stretch.scale or stretch.size / extent, sampling))
    for mask in outside:
        y = where(mask, sampling.extrapolation, y)
    return y if nearest else cast(y if x.dtype in FLOATS else round(y), x.dtype)


@operator
def resize(
    x: Tensor,
    size: int | Sequence[int] | None = None,
    scale: float | Sequence[float] | None = None,
    method: str = "nearest",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    axes: Axes = (1, 2),
) -> Tensor:
    """Resizes an NHWC image to a size or by a scale: "nearest", "bilinear" or "bicubic", with ONNX's modes."""
    method = choice(method, "the method", ("nearest", "bilinear", "bicubic")).removeprefix("bi")
    coordinates = choice(coordinates, "coordinates", COORDINATES)
    sampling = Sampling(method, coordinates, choice(rounding, "rounding", list(ROUNDINGS)))
    axes = axes_of(x, axes)
    if (size is None) == (scale is None):
        raise GraphError(f"give either a size or a scale for {x}, not size={size!r} and scale={scale!r}")
    if size is not None:
        if len(wanted := sizes(size if is_sequence(size) else [size] * len(axes), least=0)) != len(axes):
            raise GraphError(f"the size must be one integer or {len(axes)}, but is {size!r}")
        return resample(x, list(map(Stretch, axes, wanted)), sampling)
    scales = [real(s, "the scale") for s in (np.ravel(np.array(scale)) if is_sequence(scale) else [scale] * len(axes))]
    if len(scales) != len(axes) or not all(0 < s < math.inf for s in scales):
        raise GraphError(f"the scale must be one positive number or {len(axes)}, but is {scale!r}")
    return resample(x, [Stretch(a, scaled(x.shape[a], s), s) for a, s in zip(axes, scales, strict=True)], sampling)
