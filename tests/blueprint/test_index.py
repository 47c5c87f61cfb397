"""Symbolic indices against Python's own integers."""

import contextlib
import itertools
import math
import random

import numpy as np
import pytest

from tileweld.blueprint.index import Atom, Index, ravel, unravel
from tileweld.blueprint.ir import I32, Value
from tileweld.errors import LimitError
from tileweld.graph.sizes import unknown, value_of


def symbol(number, size):
    return Index.of(Atom("value", 0, size - 1, value=Value(number, I32)))


def evaluate(index, values, lengths=None):
    total = value_of(index.offset, lengths)
    for atom, size in index.terms:
        factor, divisor = value_of(size, lengths), value_of(atom.divisor, lengths)
        if atom.inner is None:
            total = total + factor * values[atom.value.id if atom.value else "lane"]
        else:
            inner = evaluate(atom.inner, values, lengths)
            assert np.all(inner >= 0), "generated code divides without a sign"
            total = total + factor * (inner // divisor if atom.kind == "div" else inner % divisor)
    return total


@pytest.mark.parametrize("seed", range(8))
def test_any_expression_keeps_its_value_and_its_bounds(seed):
    rng = random.Random(seed)
    for _ in range(150):
        sizes = {1: rng.randint(1, 13), 2: rng.randint(1, 40), "lane": rng.choice((2, 4, 8))}
        values = dict(zip(sizes, np.meshgrid(*map(np.arange, sizes.values())), strict=True))
        pool = [(symbol(1, sizes[1]), values[1]), (symbol(2, sizes[2]), values[2])]
        pool.append((Index.lane(sizes["lane"]), values["lane"]))
        for _ in range(12):
            (a, x), (b, y), n = rng.choice(pool), rng.choice(pool), rng.choice((1, 2, 3, 4, 6, 8, 12, 16, 49))
            index, want = rng.choice(
                [
                    (a * n + b, x * n + y),
                    (b - a, y - x),
                    (a - n, x - n),
                    (a // n, x // n),
                    (a % n, x % n),
                    ((a // n * n + a % n + b).recombined(), x + y),
                    ((a // n % 3 * n + a % n).recombined(), x % (3 * n)),
                ]
            )
            assert np.array_equal(evaluate(index, values) + 0 * want, want), index
            assert index.low <= want.min() and want.max() <= index.high, index
            assert np.array_equal((evaluate(index.at_lane(1), values) + 0 * want)[..., 1], want[..., 1]), index
            pool.append((index, want))


@pytest.mark.parametrize("seed", range(4))
def test_a_chain_of_views_with_symbolic_sizes_is_right_at_every_length(seed):
    rng, (n, m) = random.Random(seed), (unknown(name, 1, 999, 50, slot) for slot, name in enumerate("nm"))
    checked = 0
    for _ in range(60):
        factors = [n, m, rng.choice((n + 1, (m + 1) // 2, 1)), 2, rng.choice((1, 2, 3))]
        index, views = symbol(1, math.prod(factors)), []
        with contextlib.suppress(LimitError):  # Such a kernel is compiled for exact shapes.
            for _ in range(3):
                rng.shuffle(factors)
                shape = [
                    math.prod(factors[a:b]) for a, b in itertools.pairwise([0, *sorted(rng.sample(range(5), 2)), 5])
                ]
                order, flipped = rng.sample(range(3), 3), rng.randrange(4)
                places = [*unravel(index, shape)]
                places = [Index(shape[at] - 1) - places[at] if at == flipped else places[at] for at in order]
                index = ravel(places, [shape[at] for at in order])
                views.append((shape, order, flipped))
            for lengths in ({"n": 1, "m": 1}, {"n": 4, "m": 4}, {"n": 1, "m": 6}, {"n": 7, "m": 3}):
                want = positions = np.arange(value_of(math.prod(factors), lengths))
                for shape, order, flipped in views:
                    sizes = [value_of(size, lengths) for size in shape]
                    places = np.unravel_index(want, sizes)
                    places = [sizes[at] - 1 - places[at] if at == flipped else places[at] for at in order]
                    want = np.ravel_multi_index(places, [sizes[at] for at in order])
                assert np.array_equal(evaluate(index, {1: positions}, lengths), want), (index, lengths)
                assert value_of(index.low, lengths) <= 0 and want.max() <= value_of(index.high, lengths), index
            checked += 1
    assert checked > 50


@pytest.mark.parametrize("number", [0, 1, 7])
def test_a_constant_is_divided_by_a_size_that_may_be_zero(number):
    size = unknown("n", 1, 999, 50, 0) // 4
    for n in (4, 9, 40):
        got = [evaluate(index, {}, {"n": n}) for index in (Index(number) // size, Index(number) % size)]
        assert got == [*divmod(number, n // 4)]


@pytest.mark.parametrize("shape", [*itertools.permutations((4, 3, 5)), (2, 1, 6, 1, 5), (60,), (1, 30, 2)])
def test_a_reshape_and_back_leaves_a_vector_load(shape):
    number = symbol(1, 15)
    position = ravel(unravel(number * 4 + Index.lane(4), shape), shape)
    assert position.vector_number(4) == number


def test_a_broadcast_row_is_a_vector_load_and_a_broadcast_column_a_scalar():
    row, column = unravel(symbol(1, 30) * 4 + Index.lane(4), (10, 12))
    assert column.vector_number(4) is not None
    assert not row.varies
    row, column = unravel(symbol(1, 30) * 4 + Index.lane(4), (12, 10))
    assert column.vector_number(4) is None
    assert row.varies
