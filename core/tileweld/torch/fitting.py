"""Chooses a record's Dims. A record has only numbers, so it finds how they relate from the ones that it has seen."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tileweld.frontends.common.source import Shapes, Values
from tileweld.graph.sizes import unknowns
from tileweld.model.dims import Guess, History, dim_for

#: One number, in each of the calls that were seen.
Series = tuple[int, ...]

SIZES = "sizes"
_KEPT_CALLS = 8


class Fitting(History):
    """A number that has changed is a Dim, unless it has always followed from smaller ones. Each run checks that."""

    def __init__(self, names: Sequence[str]) -> None:
        """`names` has the inputs whose shapes may change."""
        self._inputs = names
        self._calls: deque[list[int]] = deque(maxlen=_KEPT_CALLS)

    def guesses(self, shapes: Shapes, values: Values) -> tuple[list[Guess], set[str]]:
        own = {name: shapes[name] for name in self._inputs}
        self._calls.append([*itertools.chain(*own.values()), *values[SIZES].tolist()])
        numbers = [*zip(*self._calls, strict=True)]
        # An input's axis comes first, since a cache grows in place only if its own length is a Dim.
        axes = set(numbers[: sum(map(len, own.values()))])
        sizes: dict[Series, Any] = {}
        for series in sorted(set(numbers), key=lambda each: (each not in axes, abs(each[-1]), each)):
            if len(set(series)) > 1 and series[-1]:
                found = next(_relations(series, sizes), None)
                sizes[series] = dim_for(f"n{len(sizes)}", series[-1]) if found is None else found
        if not (changed := {dim.name for dim in unknowns(*sizes.values())}):
            return [], set()
        fitted = (sizes.get(series, series[-1]) for series in numbers)
        general = {name: tuple(itertools.islice(fitted, len(shape))) for name, shape in own.items()}
        return [({**shapes, **general}, {**values, SIZES: np.array([*fitted], object)})], changed


def _relations(series: Series, known: dict[Series, Any]) -> Iterator[Any]:
    """The likeliest first."""
    for other, size in known.items():
        if len(gaps := {a - b for a, b in zip(series, other, strict=True)}) == 1:
            yield size + gaps.pop()
    for count in (1, 2):
        for first, second in itertools.combinations_with_replacement(known, 2):
            products = first if count == 1 else [a * b for a, b in zip(first, second, strict=True)]
            factor = series[-1] // products[-1]
            if all(a == factor * b for a, b in zip(series, products, strict=True)):
                yield factor * known[first] * (1 if count == 1 else known[second])
