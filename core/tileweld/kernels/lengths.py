"""The live lengths in a kernel: their values, and which elements lie within them."""

import functools
import operator
from collections.abc import Callable, Sequence

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.index import Index, unravel
from tileweld.blueprint.writer import Writer
from tileweld.errors import LimitError
from tileweld.fusion.body import BodyStep
from tileweld.graph.sizes import MAX_LENGTH, Size, dividends, unknowns
from tileweld.kernels.place import Place


class Lengths:
    def __init__(self, k: Writer, buffer: ir.Buffer | None) -> None:
        self.k, self.buffer = k, buffer

    def value(self, size: Size | int) -> Expr:
        k = self.k
        if not isinstance(size, Size):
            return k.constant(size, "i32")
        assert self.buffer is not None
        # Sums and products may wrap on the way to a size that fits. A dividend must not.
        if any(dividend.high > MAX_LENGTH for dividend in dividends(size)):
            raise LimitError(f"a step towards the size {size} doesn't fit the device's 32-bit integers")
        values = {x.name: k.read(self.buffer, ir.I32, Index(int(x.name))) for x in unknowns(size)}
        return size.at(values, lambda a, b: apply("index_div", a, a.like(b)))

    def below(self, coordinate: Index, size: Size | int, lanes: int = 1) -> Expr:
        """Whether a coordinate, lane by lane, is less than a size."""
        return by_lane(self.k, coordinate, lanes) < self.value(size)

    def has(self, step: BodyStep, place: Callable[[], Place], lanes: int) -> Expr:
        """Whether a step's elements at a place are needed."""
        inside = (self.below(place().coordinates[axis], size, lanes) for axis, size in step.live)
        return functools.reduce(operator.and_, inside, self.k.constant(True, "bool"))

    def skip_unless_needed(self, spans: Sequence[tuple[BodyStep, Index, Index]]) -> None:
        """Runs the rest of the kernel only if some step is needed from its first to its last row-major position.

        If a barrier follows, the spans must be those of the whole workgroup.
        """
        if all(step.live for step, _, _ in spans):
            self.k.only_if(functools.reduce(operator.or_, (self._any(*span) for span in spans)))

    def _any(self, step: BodyStep, first: Index, last: Index) -> Expr:
        k, (start, end) = self.k, (unravel(position, step.shape) for position in (first, last))
        wanted, wraps = k.constant(True, "bool"), k.constant(False, "bool")
        for axis, size in enumerate(map(dict(step.live).get, range(step.live[-1][0] + 1))):
            if size is not None:
                wanted &= wraps | self.below(start[axis], size)
            if start[axis] != end[axis]:
                wraps |= k.value(start[axis]).ne(k.value(end[axis]))
        return wanted


def by_lane(k: Writer, index: Index, lanes: int) -> Expr:
    return vector([k.value(index.at_lane(lane)) for lane in range(lanes if index.varies else 1)])
