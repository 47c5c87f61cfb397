"""Where the operands and the totals of a warpgroup's product (`ir.SquadProduct`, NVIDIA's `wgmma`) lie.

A panel is lines of 128 bytes, which is eight u32x4 chunks. A line runs along the sum, unless the operand is transposed.
It starts at a multiple of 64 chunks, and chunk c of its line l lies at 8 * l + (c ^ l % 8), to spread over the banks.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tileweld.blueprint import ir
from tileweld.blueprint.capabilities import FragmentLayout
from tileweld.blueprint.expression import Expr, apply
from tileweld.blueprint.index import Index
from tileweld.blueprint.writer import Writer

#: A warpgroup's invocations, and the rows of its product.
WARPGROUP, ROWS = 128, 64
#: Chunks in a line of a panel.
LINE = 8
#: Each subgroup of 32 invocations holds 16 rows of the product. An invocation's first eight totals lie in the first 16
#: columns as this layout says, its next eight in the next 16 columns, and so on.
LAYOUT = FragmentLayout(
    ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)), ((0, 0), (0, 1), (8, 0), (8, 1), (0, 8), (0, 9), (8, 8), (8, 9))
)


def place(k: Writer, line: Index, chunk: Index) -> Index:
    return line * LINE + k.index(apply("xor", k.value(chunk), k.value(line % LINE)), 0, LINE - 1)


def first_row(k: Writer) -> Index:
    """An invocation holds totals from two rows of its warpgroup's product: this one, and the one eight below."""
    return k.local_id % WARPGROUP // 32 * 16 + k.local_id % 32 // 4


def spread(column: Index) -> Index:
    """The line of the rhs that a column should take, for each invocation's totals to be eight columns in a row."""
    return column // 32 * 32 + column // 2 % 4 * 8 + column // 8 % 4 * 2 + column % 2


class ColumnRun(NamedTuple):
    """Columns side by side, which an invocation can store as one vector."""

    #: Its offsets from the invocation's first row, and from the product's first column.
    down: int
    across: Index
    #: The numbers of the totals that it is made of.
    totals: list[int]
    #: Takes the values of those totals, and gives the run's elements.
    of: Callable[[list[Expr]], list[Expr]] = list

    @property
    def length(self) -> int:
        return len(self.totals)


def runs(k: Writer, columns: int, is_spread: bool) -> Iterator[ColumnRun]:
    quarter = k.local_id % 4

    def swapped(own: list[Expr]) -> list[Expr]:
        """Neighbours swap one of two pairs, and then each has four columns."""
        even = k.inside(quarter % 2, 1)
        given = (k.select(even, b, a) for a, b in zip(own[:2], own[2:], strict=True))
        taken = [Expr(k, k.let("shuffle_xor", x.type, x.operand, ir.Const(ir.I32, 1))) for x in given]
        return [k.select(even, a, b) for a, b in zip(own[:2] + taken, taken + own[2:], strict=True)]

    pairs = 4 if is_spread else 2 if k.subgroup_size else 1
    for first, down in itertools.product(range(0, columns, 8 * pairs), (0, 8)):
        totals = [first // 2 + down // 4 + 4 * pair + at for pair in range(pairs) for at in range(2)]
        if pairs == 2:
            yield ColumnRun(down, quarter % 2 * 8 + quarter // 2 * 4 + first, totals, swapped)
        else:
            yield ColumnRun(down, quarter * 2 * pairs + first, totals)
