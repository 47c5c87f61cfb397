"""Einstein summation, as batched matrix products of two operands at a time."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tileweld.dtypes import NUMBERS
from tileweld.errors import GraphError
from tileweld.graph.ops import reductions
from tileweld.graph.ops.call import Operand, operands, operator
from tileweld.graph.ops.elementwise import cast
from tileweld.graph.ops.products import matmul
from tileweld.graph.ops.shapes import broadcast_to, permute, reshape, take
from tileweld.graph.primitives.rules import common_type, require_type
from tileweld.graph.sizes import is_exactly
from tileweld.graph.tensor import MAX_RANK, Tensor

#: A tensor, and a letter for each of its axes. Those of an ellipsis get digits, counted from the last.
Term = tuple[Tensor, str]
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_DIGITS = "".join(map(str, range(MAX_RANK)))


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[Term], str]:
    text = "".join(equation.split()) if isinstance(equation, str) else "?"
    left, arrow, result = text.partition("->")
    if not all(re.fullmatch(_TERM, term) for term in (*left.split(","), result)) or left.count(",") + 1 != len(tensors):
        raise GraphError(f"{equation!r} is no equation for {len(tensors)} operands, such as 'ij,jk->ik' is for two")
    terms = []
    for x, letters in zip(tensors, left.split(","), strict=True):
        spare = max(0, x.ndim - len(letters.replace("...", "")))
        terms.append((x, letters.replace("...", _DIGITS[MAX_RANK - spare :])))
        if len(terms[-1][1]) != x.ndim:
            raise GraphError(f"{letters!r} doesn't name the {x.ndim} axes of {x}")
    counts = Counter("".join(letters for _, letters in terms))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1 and letter.isalpha()))
    result = result.replace("...", "".join(digit for digit in _DIGITS if digit in counts))
    if len(set(result)) != len(result) or not counts.keys() >= set(result):
        raise GraphError(f"the result of {equation!r} must have distinct letters of its operands")
    return terms, result


def _diagonals(x: Tensor, letters: str) -> Term:
    while twice := next((letter for letter in letters if letters.count(letter) > 1), None):
        pair = [letters.index(twice), letters.rindex(twice)]
        if (size := x.shape[pair[0]]) != x.shape[pair[1]]:
            raise GraphError(f"the axes {twice!r} of {x} have different sizes")
        others = [axis for axis in range(x.ndim) if axis not in pair]
        square = permute(x, [*pair, *others])
        x = take(reshape(square, (size * size, *square.shape[2:])), np.arange(size) * (size + 1))
        letters = twice + "".join(letters[axis] for axis in others)
    return x, letters


def _arranged(term: Term, wanted: str) -> Tensor:
    """Sums the other axes, and orders these."""
    x, letters = term
    if summed := [axis for axis, letter in enumerate(letters) if letter not in wanted]:
        x = reductions.sum(x, summed)
    left = [letter for letter in letters if letter in wanted]
    return permute(x, [left.index(letter) for letter in wanted])


def _product(a: Term, b: Term, needed: str, sizes: dict[str, int]) -> Term:
    batch, depth = ("".join(c for c in a[1] if c in b[1] and (c in needed) == kept) for kept in (True, False))
    rows, columns = ("".join(c for c in one[1] if c not in other[1] and c in needed) for one, other in ((a, b), (b, a)))
    lhs, rhs = (
        reshape(_arranged(term, "".join(parts)), [math.prod(map(sizes.__getitem__, part)) for part in parts])
        for term, parts in ((a, (batch, rows, depth)), (b, (batch, depth, columns)))
    )
    product = matmul(lhs, rhs) if depth else lhs * rhs
    letters = batch + rows + columns
    return reshape(
        product if product.dtype == lhs.dtype else cast(product, lhs.dtype), [sizes[c] for c in letters]
    ), letters


@operator
def einsum(equation: str, *tensors: Operand) -> Tensor:
    """Einstein summation, as `numpy.einsum`. The operands are multiplied from left to right."""
    given = operands(*tensors)
    common_type(given)
    require_type(given[0], NUMBERS)
    terms, result = _parse(equation, given)
    terms = [_diagonals(*term) for term in terms]
    sizes: dict[str, int] = {}
    for x, letters in terms:
        sizes |= {c: size for c, size in zip(letters, x.shape, strict=True) if is_exactly(sizes.get(c, 1), 1)}
    total, *rest = ((broadcast_to(x, [sizes[letter] for letter in letters]), letters) for x, letters in terms)
    while rest:
        total = _product(total, rest.pop(0), result + "".join(letters for _, letters in rest), sizes)
    return _arranged(total, result)
