"""Keeps a padded image's borders out of a CPU's innermost loop, where a choice for each element would halve its speed.

A block of rows reads a tap that lies wholly inside the image with no checks. It copies any other to workgroup memory, a
vector at a time, with the padding filled in. Either way the same terms are added in the same order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from tileweld.blueprint.capabilities import Capabilities
from tileweld.blueprint.expression import Expr, vector
from tileweld.blueprint.index import Index
from tileweld.blueprint.ir import Type
from tileweld.blueprint.sampler import bound, register_type
from tileweld.blueprint.writer import Writer
from tileweld.kernels.contraction.matrices import Matrix
from tileweld.kernels.contraction.problem import Side
from tileweld.kernels.place import any_indices
from tileweld.kernels.schedule import dividing_power

#: A tap of fewer channels is too little work for a test of its own, so one test covers the whole window.
_TESTED_CHANNELS = 16
#: The most elements in a row of such a window that are straight-line code.
_UNROLLED = 36
#: The most that a row copies at a time, so that the copy stays in the first-level cache.
_COPIED_CHANNELS = 256


class TapCopy:
    """Some channels of one tap, from depth `first`, for each of a block's rows."""

    def __init__(self, image: Matrix, rows: Sequence[Index], first: Index, count: int, lanes: int) -> None:
        self._k = k = image.tensors.k
        self._type = Type(register_type(image.side.step.dtype))
        self._memory = k.workgroup_memory("pixels", Type(self._type.scalar, lanes), len(rows) * count // lanes)
        self._first, self._starts = first, {row: number * count for number, row in enumerate(rows)}
        fill = k.constant(image.side.fill, self._type.scalar, lanes)
        for row, start in self._starts.items():
            with k.when(inside := _is_inside(image, [row], first)), k.loop(count // lanes) as iteration:
                k.write(
                    self._memory,
                    iteration + start // lanes,
                    _interior(image).values(row, first + iteration * lanes, lanes),
                )
            with k.when(~inside), k.loop(count // lanes) as iteration:
                k.write(self._memory, iteration + start // lanes, fill)

    def values(self, line: Index, depth: Index, lanes: int) -> Expr:
        start = depth - self._first + self._starts[line]
        return vector([self._k.read(self._memory, self._type, start + at) for at in range(lanes)])


class TapSource(Protocol):
    def values(self, line: Index, depth: Index, lanes: int) -> Expr: ...


class DepthRun(NamedTuple):
    """A stretch of a contraction's depth, and where to read the left operand there."""

    source: TapSource
    first: Index
    length: int
    unrolled: bool = False


class _Interior(Side):
    """An image, for code that runs only where `_is_inside` holds."""

    def __init__(self, k: Writer, side: Side) -> None:
        super().__init__(side.problem, side.step, side.is_lhs)
        self._k = k

    def coordinates(self, batch: Index, line: Index, depth: Index) -> Sequence[Index]:
        image, y, x, channel = super().coordinates(batch, line, depth)
        return image, self._k.assume(y, self.step.shape[1]), self._k.assume(x, self.step.shape[2]), channel


def _interior(image: Matrix) -> Matrix:
    return Matrix(image.tensors, _Interior(image.tensors.k, image.side), image.batch)


def _has_borders(side: Side) -> bool:
    if not side.is_image:
        return False
    _, y, x, _ = side.coordinates(*any_indices(side.problem.batch, side.lines, side.depth))
    return not (y.is_within(side.step.shape[1]) and x.is_within(side.step.shape[2]))


def _is_inside(image: Matrix, rows: Sequence[Index], *depths: Index) -> Expr:
    k, side = image.tensors.k, image.side
    inside = k.constant(True, "bool")
    for row in rows:
        for depth in depths:
            _, y, x, _ = side.coordinates(image.batch, k.clamp(row, side.lines), depth)
            inside &= bound(k, (y, x), side.step.shape[1:3], "constant")[1]
    return inside


def runs(image: Matrix, rows: Sequence[Index], step: int, capabilities: Capabilities) -> Iterator[DepthRun] | None:
    """The runs of a window, or None if they would gain nothing.

    The iterator opens loops and branches, so the caller writes each run's sums before it asks for the next.
    """
    k, side, channels = image.tensors.k, image.side, image.side.problem.inner
    # Invocations that run in step would take both sides of a branch, and a copy's loops count against a limit.
    alone = capabilities.kind == "cpu" and capabilities.lockstep == k.workgroup == 1 and not capabilities.max_iterations
    # Narrow elements spend their time on being widened, and a second copy of that code is slow to compile.
    if not alone or side.problem.element.itemsize < 4 or channels % step or not _has_borders(side):
        return None
    lanes = dividing_power(channels, capabilities.vector_width)
    count = max((n for n in range(lanes, _COPIED_CHANNELS + 1, lanes) if channels % n == n % step == 0), default=0)
    words = len(rows) * count + sum(each.length * each.type.lanes for each in k.shared)
    fits = capabilities.max_workgroup > 1 and 4 * words <= capabilities.workgroup_memory
    if channels >= _TESTED_CHANNELS and lanes >= 4 and count and fits:
        return _by_tap(image, rows, count, lanes)
    return _by_window(image, rows)


def _by_tap(image: Matrix, rows: Sequence[Index], count: int, lanes: int) -> Iterator[DepthRun]:
    k, channels = image.tensors.k, image.side.problem.inner
    with k.loop(image.side.depth // channels) as tap:
        with k.when(inside := _is_inside(image, rows, tap * channels)):
            yield DepthRun(_interior(image), tap * channels, channels)
        with k.when(~inside), k.loop(channels // count) as piece:
            first = tap * channels + piece * count
            yield DepthRun(TapCopy(image, rows, first, count, lanes), first, count)


def _by_window(image: Matrix, rows: Sequence[Index]) -> Iterator[DepthRun]:
    """A window lies inside if two opposite corners do."""
    k, (height, width, channels) = image.tensors.k, image.side.problem.rhs.step.shape[1:]
    inside, unrolled = _is_inside(image, rows, Index(), Index(image.side.depth - 1)), width * channels <= _UNROLLED
    with k.when(inside), k.loop(height) as i, k.loop(width, unrolled) as j:
        yield DepthRun(_interior(image), (i * width + j) * channels, channels, unrolled)
    with k.when(~inside), k.loop(height) as i, k.loop(width) as j:
        yield DepthRun(image, (i * width + j) * channels, channels)
