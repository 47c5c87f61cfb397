"""The geometry of sliding windows, and pooling."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tileweld.dtypes import BYTES, FLOAT32, FLOATS, INT32, extremes
from tileweld.errors import GraphError
from tileweld.graph.ops.call import apply, choice, integers, is_sequence, operator, size, tensor
from tileweld.graph.ops.elementwise import cast, elementwise, maximum, minimum, multiply, narrow
from tileweld.graph.ops.shapes import along, pad, reshape
from tileweld.graph.primitives import Iota, Pool
from tileweld.graph.primitives.rules import require_type
from tileweld.graph.sizes import bounds, is_fixed, larger, smaller
from tileweld.graph.tensor import MAX_ELEMENTS, Array, Tensor, counting

Sizes = int | Sequence[int]
#: One width, one per axis, (top, left, bottom, right), ((top, bottom), (left, right)), or a rule's name.
Padding = int | str | Sequence[int] | Sequence[Sequence[int]]


class Slide(NamedTuple):
    """How a window moves along one axis."""

    extent: int
    window: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def steps(self) -> int:
        return (self.before + self.extent + self.after - self.span) // self.stride + 1

    def padded_to_same(self, lower: bool) -> "Slide":
        """Pads so that there are ⌈extent / stride⌉ windows. An odd element goes at the end, or at the start."""
        total = larger(self.span - 1 - (self.extent - 1) % self.stride, 0)
        before = (total + lower) // 2
        return self._replace(before=before, after=total - before)

    def rounded_up(self) -> "Slide":
        """Pads for one more window if elements are left over, unless it would start beyond the input."""
        if not is_fixed(self.extent):
            return self._replace(after=larger(self.after, smaller(self.after + self.stride, self.span) - 1))
        left = (self.before + self.extent + self.after - self.span) % self.stride
        after = self.after + self.stride - left
        return self._replace(after=after) if left and after < self.span else self

    def coverage(self, low: int, high: int) -> Any:
        """How many of each window's elements have a position from `low` to below `high`."""
        if not is_fixed(self.steps, self.before, low, high):
            return self._live_coverage(low, high)
        first = counting(self.steps) * self.stride - self.before
        begin = np.clip(-((first - low) // self.dilation), 0, self.window)
        return np.clip(-((first - high) // self.dilation), begin, self.window) - begin

    def _live_coverage(self, low: int, high: int) -> Array | Tensor:
        if bounds(low + self.before)[1] <= 0 <= bounds(high - self.extent - self.after)[0]:
            return np.array([self.window])
        first = apply(Iota((self.steps,), -self.before, self.stride))
        begin, end = (minimum(maximum(-((first - edge) // self.dilation), 0), self.window) for edge in (low, high))
        return end - begin


def _pair(widths: Any) -> Any:
    return widths if len(widths) == 2 else integers(widths, "the padding", 2)


def padding_pairs(padding: Any, count: int, least: int | None = 0) -> list[tuple[int, ...]]:
    if is_sequence(padding) and len(padding) == count and all(map(is_sequence, padding)):
        return [tuple(size(width, "the padding", least) for width in _pair(pair)) for pair in padding]
    widths = integers(padding, "the padding", least=least)
    if len(widths) not in (1, count, 2 * count):
        raise GraphError(f"the padding must be one width, one per axis, or one per side, but is {padding!r}")
    widths *= 2 * count // len(widths)
    return [widths[axis::count] for axis in range(count)]


def slides(extents: Sequence[int], window: Sizes, stride: Sizes, padding: Padding, dilation: Sizes) -> list[Slide]:
    count = len(extents)
    named = {"the window": window, "the stride": stride, "the dilation": dilation}
    columns = [integers(value, what, count, least=1) for what, value in named.items()]
    bare = [Slide(*row) for row in zip(extents, *columns, strict=True)]
    if isinstance(padding, str):
        rule = choice(padding.lower(), "a padding rule", ("valid", "same", "same_upper", "same_lower"))
        found = bare if rule == "valid" else [slide.padded_to_same(rule == "same_lower") for slide in bare]
    else:
        found = [s._replace(before=p[0], after=p[1]) for s, p in zip(bare, padding_pairs(padding, count), strict=True)]
    if any(is_fixed(s.extent) and s.before + s.extent + s.after + s.stride + s.dilation > MAX_ELEMENTS for s in found):
        raise GraphError(f"the padded size, stride and dilation must add up to less than {MAX_ELEMENTS:,}")
    return found


def bordered(x: Tensor, axes: Sequence[Slide], fill: Any) -> tuple[Tensor, list[Slide]]:
    """The primitives take only fixed padding. So symbolic padding, as "same" may be, becomes part of the image."""
    pairs = [(0, 0) if is_fixed(s.before, s.after) else (s.before, s.after) for s in axes]
    if is_fixed(*(width for pair in pairs for width in pair)):
        return x, [*axes]
    rest = [
        s._replace(extent=s.extent + before + after, before=s.before - before, after=s.after - after)
        for s, (before, after) in zip(axes, pairs, strict=True)
    ]
    return pad(x, [(0, 0), *pairs, (0, 0)], value=fill), rest


def geometry(rows: Slide, columns: Slide) -> tuple[tuple[int, int], tuple[int, int, int, int], tuple[int, int]]:
    """The stride, padding and dilation, as the primitives take them."""
    padding = (int(rows.before), int(columns.before), int(rows.after), int(columns.after))
    return (rows.stride, columns.stride), padding, (rows.dilation, columns.dilation)


def _pool_slides(x: Tensor, window: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes) -> list[Slide]:
    if x.ndim not in (3, 4):
        raise GraphError(f"{x} has rank {x.ndim}, but must have rank 3 (NWC) or 4 (NHWC)")
    return slides(x.shape[1:-1], window, window if stride is None else stride, padding, dilation)


def _pool(kind: str, x: Tensor, axes: list[Slide]) -> Tensor:
    x, axes = bordered(x, axes, extremes(x.dtype)[0] if kind == "max" else 0)
    rows, columns = axes if len(axes) == 2 else (Slide(1, 1, 1, 1), axes[0])
    image = reshape(x, (x.shape[0], rows.extent, columns.extent, x.shape[-1]))
    pooled = apply(Pool(kind, (rows.window, columns.window), *geometry(rows, columns)), image)
    return reshape(pooled, (x.shape[0], *(slide.steps for slide in axes), x.shape[-1]))


@operator
def max_pool(
    x: Tensor,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The greatest element of each window of an NHWC or NWC tensor. The stride defaults to the window."""
    axes = _pool_slides(x, window, stride, padding, dilation)
    return _pool("max", x, [slide.rounded_up() for slide in axes] if ceil_mode else axes)


def _divisor(lines: Sequence[Any]) -> Any:
    """The product of each axis's coverage."""
    if any(isinstance(line, Tensor) for line in lines):
        counts = (along(tensor(line, INT32), axis, len(lines) + 1) for axis, line in enumerate(lines))
        return cast(functools.reduce(multiply, counts), FLOAT32)
    table = functools.reduce(np.multiply.outer, lines)
    return table.flat[0] if (table == table.flat[0]).all() else table[..., None]


@operator
def average_pool(
    x: Tensor,
    window: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Tensor:
    """The mean of each window, with padding left out or counted as zeros. That of bytes rounds to even."""
    require_type(x, FLOATS | BYTES)
    asked = _pool_slides(x, window, stride, padding, dilation)
    axes = [slide.rounded_up() for slide in asked] if ceil_mode else asked
    total = _pool("sum", cast(x, FLOAT32), axes)
    # What ceil mode adds is never counted.
    spans = [(-s.before, s.extent + s.after) if count_padding else (0, s.extent) for s in asked]
    divisor = _divisor([s.coverage(*span) for s, span in zip(axes, spans, strict=True)])
    return narrow(total / divisor if x.dtype in FLOATS else elementwise("round_divide", total, divisor), x.dtype)


def sum_pool(x: Tensor, window: Sizes, stride: Sizes, padding: Padding, dilation: Sizes, ceil_mode: bool) -> Tensor:
    axes = _pool_slides(x, window, stride, padding, dilation)
    return _pool("sum", x, [slide.rounded_up() for slide in axes] if ceil_mode else axes)
