"""A warpgroup's product in ordinary arithmetic. It is far too slow to choose, but lets any device run such kernels."""

from collections.abc import Sequence

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr, apply
from tileweld.blueprint.index import Index
from tileweld.blueprint.sampler import unpack
from tileweld.blueprint.warpgroups import LINE, first_row, place
from tileweld.blueprint.writer import Writer
from tileweld.dtypes import MATRIX_FLOATS, multiplied_as


def multiply(k: Writer, product: ir.SquadProduct, totals: Sequence[ir.Variable], lhs: list[Expr], rhs: Expr) -> None:
    """Takes the product's totals and operands as the writer knows them."""
    quarter, dtype = k.local_id % 4, multiplied_as(product.element)

    def word(panel: Expr, line: Index, number: Index) -> Expr:
        return k.read(product.memory, ir.U32, (k.index(panel, 0, 2**20) + place(k, line, number // 4)) * 4 + number % 4)

    def left(down: int, number: Index) -> Expr:
        if len(lhs) == 1:
            return word(lhs[0], first_row(k) + down * 8, number)
        own = lhs[down]
        for at, other in enumerate(lhs[down::2]):
            own = k.select(k.value(number // 4).eq(at), other, own)
        return k.all_reduce("add", [k.select(k.value(number % 4).eq(k.value(quarter)), own, 0)], 4)[0]

    def right(column: Index, number: Index) -> Expr:
        if not product.transposed:
            return word(rhs, column, number)
        panel = k.value(k.index(rhs, 0, 2**20) + column // (8 * LINE) * product.transposed)
        shift = 16 * (column % 2).offset
        low, high = (word(panel, number * 2 + at, column % (8 * LINE) // 2) >> shift for at in range(2))
        return low & 0xFFFF | high << 16

    for total in () if product.adds else totals:
        k.emit(ir.Assign(total, ir.Const(total.type, 0)))
    with k.loop(8 * product.depth) as number:
        rows = [left(down, number) for down in range(2)]
        for at, total in enumerate(totals):
            a, b = rows[at // 2 % 2], right(quarter * 2 + at // 4 * 8 + at % 2, number)
            k.emit(read := ir.Read(k.new_value(total.type), total))
            value = Expr(k, read.result)
            if product.element in MATRIX_FLOATS:
                for x, y in zip(*(unpack(k, [pair], dtype) for pair in (a, b)), strict=True):
                    value = k.fma(x, y, value)
            else:
                value = apply(f"dot4_{product.element}", a, b, value.bitcast("u32")).bitcast("i32")
            k.emit(ir.Assign(total, value.operand))
