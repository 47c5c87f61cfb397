"""Symbolic integer arithmetic for coordinates and addresses.

A chain of reshapes, permutes and slices usually folds to one sum of products. Any factor, divisor or bound may be a
`LiveSize`. It then folds as far as is proved for all lengths.

An index may mention the lane number of a vector. How the folded address depends on the lane decides the load:
`4 * n + lane` is one vector load, an address with no lane is one scalar for all lanes, and anything else, such as
`n + 8 * lane`, is a load for each lane.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Literal

from tileweld.blueprint.ir import Value
from tileweld.errors import LimitError
from tileweld.graph.sizes import LiveSize, at_most, common_factor, divide, exact_quotient, is_fixed, typical

#: A larger atom is known by a digest, so that hashing, comparing and sorting it take bounded time.
_MAX_SPELLED = 32


def _rank(number: int) -> int:
    return number.rank if isinstance(number, LiveSize) else number


def _is_positive(factor: int) -> bool:
    """A factor is a constant times some extents, and no extent is negative. So one example shows its sign."""
    if not isinstance(factor, LiveSize):
        return factor > 0
    return factor.typical > 0 if factor.typical else not at_most(factor, 0)


def _added(a: int, b: int) -> int:
    is_mixed = not is_fixed(total := a + b) and _is_positive(a) != _is_positive(b)
    if is_mixed and not (at_most(0, total) or at_most(total, 0)):
        raise LimitError(f"the stride {total} may have either sign")
    return total


def _common(a: int, b: int) -> int:
    """A divisor of both, which is the greatest where they are constants."""
    if not is_fixed(a, b):
        for part, whole in ((a, b), (b if _is_positive(b) else -b, a)):
            if exact_quotient(whole, part) is not None:
                return part
    return math.gcd(common_factor(a), common_factor(b))


def _least_quotient(low: int, divisor: int) -> int | None:
    """A number whose product with the divisor is at most `low`, if a near one can be proved."""
    if is_fixed(divisor):
        return low // divisor
    whole, rest = divide(low, divisor)
    return whole if at_most(0, rest) else whole - 1 if at_most(-divisor, rest) else None


def _greatest_quotient(high: int, divisor: int) -> int:
    if is_fixed(divisor):
        return high // divisor
    whole, rest = divide(high, divisor)
    return whole - 1 if at_most(rest, -1) else whole if at_most(rest, divisor - 1) else high


class Atom:
    """What an index is a sum of: a run-time value, the lane number, or a quotient or remainder that didn't fold."""

    __slots__ = ("_at_lane", "_hash", "divisor", "high", "inner", "key", "kind", "low", "size", "value", "varies")

    def __init__(
        self,
        kind: Literal["value", "lane", "div", "mod"],
        low: int,
        high: int,
        *,
        value: Value | None = None,
        inner: Index | None = None,
        divisor: int = 0,
    ) -> None:
        self.kind, self.low, self.high = kind, low, high
        self.value, self.inner, self.divisor = value, inner, divisor
        self.varies: bool = kind == "lane" or (inner is not None and inner.varies)
        # Sorting by this puts older values first, so a sum's loop-invariant part is a prefix that compilers can hoist.
        self.key: tuple = (value.id if value else -1, kind, _rank(high), ())
        #: How many quotients and remainders it would have, written out. Each view in a chain multiplies that.
        self.size = 0 if inner is None else 1 + inner.size
        if inner is not None:
            parts: tuple = (_rank(inner.offset), *((atom.key, _rank(factor)) for atom, factor in inner.terms))
            if self.size > _MAX_SPELLED:
                parts = (math.inf, hashlib.sha256(repr(parts).encode()).digest())
            # It has no terms if it is only a length that is known at run time.
            self.key = (inner.terms[-1][0].key[0] if inner.terms else -1, kind, _rank(divisor), parts)
        self._hash = hash(self.key)
        self._at_lane: dict[int, Index] = {}

    def at_lane(self, lane: int) -> Index:
        """Of an atom that varies. Addresses share their atoms, so each works this out once."""
        if self.inner is None:
            return Index(lane)
        if lane not in self._at_lane:
            inner = self.inner.at_lane(lane)
            self._at_lane[lane] = inner // self.divisor if self.kind == "div" else inner % self.divisor
        return self._at_lane[lane]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Atom) and self.key == other.key)

    def __repr__(self) -> str:
        if self.inner is not None:
            return f"({self.inner!r}){'//' if self.kind == 'div' else '%'}{self.divisor}"
        return f"v{self.value.id}" if self.value else "lane"


class Index:
    """A sum of atoms with factors, plus an offset. It lies in [low, high]. `//` and `%` round down.

    Where a divisor is symbolic, they are right only for an index that isn't negative.
    """

    __slots__ = ("_bounds", "offset", "terms", "varies")

    def __init__(self, offset: int = 0, terms: tuple[tuple[Atom, int], ...] = ()) -> None:
        self.offset, self.terms = offset, terms
        self._bounds: tuple[int, int] | None = None
        #: Whether it depends on the lane.
        self.varies = any([atom.varies for atom, _ in terms])

    def _found_bounds(self) -> tuple[int, int]:
        low = high = self.offset
        for atom, factor in self.terms:
            least, most = (atom.low, atom.high) if _is_positive(factor) else (atom.high, atom.low)
            low, high = low + factor * least, high + factor * most
        self._bounds = low, high
        return self._bounds

    @property
    def low(self) -> int:
        return (self._bounds or self._found_bounds())[0]

    @property
    def high(self) -> int:
        return (self._bounds or self._found_bounds())[1]

    @property
    def constant(self) -> int:
        """The part of its offset that depends on no length."""
        return self.offset.offset if isinstance(self.offset, LiveSize) else self.offset

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index(atom.low) if atom.low == atom.high else Index(0, ((atom, 1),))

    @staticmethod
    def lane(lanes: int) -> Index:
        return Index.of(Atom("lane", 0, lanes - 1))

    def __hash__(self) -> int:
        return hash((self.offset, self.terms))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.offset == other.offset and self.terms == other.terms

    def __repr__(self) -> str:
        return " + ".join([*(f"{factor}*{atom!r}" for atom, factor in self.terms), str(self.offset)])

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + other, self.terms) if other else self
        if not other.terms or not self.terms:
            return Index(self.offset + other.offset, self.terms or other.terms)
        factors = dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = _added(factors[atom], factor) if atom in factors else factor
        terms = sorted((term for term in factors.items() if term[1]), key=lambda term: term[0].key)
        return Index(self.offset + other.offset, tuple(terms))

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        if factor in (0, 1):
            return self if factor else Index()
        return Index(self.offset * factor, tuple((atom, old * factor) for atom, old in self.terms))

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._separate(divisor)
        if at_most(rest.high, divisor - 1):
            return whole
        if split := rest._split_below(divisor):
            unit, upper, _ = split
            return whole + upper // (divisor // unit)
        atom = rest._sole_atom()
        if atom and atom.inner is not None:
            if atom.kind == "div":
                return whole + atom.inner // (atom.divisor * divisor)
            if (count := exact_quotient(atom.divisor, divisor)) is not None:
                return whole + atom.inner // divisor % count
        return whole + Index.of(Atom("div", 0, _greatest_quotient(rest.high, divisor), inner=rest, divisor=divisor))

    def __mod__(self, divisor: int) -> Index:
        _, rest = self._separate(divisor)
        if at_most(rest.high, divisor - 1):
            return rest
        if split := rest._split_below(divisor):
            unit, upper, lower = split
            return upper % (divisor // unit) * unit + lower
        atom = rest._sole_atom()
        if atom and atom.inner is not None and atom.kind == "mod" and exact_quotient(atom.divisor, divisor):
            return atom.inner % divisor
        return Index.of(Atom("mod", 0, divisor - 1, inner=rest, divisor=divisor))

    def _sole_atom(self) -> Atom | None:
        return self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.offset else None

    def _separate(self, divisor: int) -> tuple[Index, Index]:
        """Writes this as whole * divisor + rest, where the least value of rest lies in [0, divisor).

        If that can't be proved, all of it is the rest.
        """
        shares = [exact_quotient(factor, divisor) for _, factor in self.terms]
        whole = tuple([(atom, share) for (atom, _), share in zip(self.terms, shares, strict=True) if share])
        rest = Index(self.offset, tuple([term for term, share in zip(self.terms, shares, strict=True) if not share]))
        if (carry := _least_quotient(rest.low, divisor)) is None:
            return Index(), self
        return Index(carry, whole), rest + -carry * divisor

    def _split_below(self, divisor: int) -> tuple[int, Index, Index] | None:
        """Finds a factor `unit` of the divisor such that this is upper * unit + lower, with lower in [0, unit)."""
        unit = divisor
        for _, factor in sorted(self.terms, key=lambda term: -abs(typical(term[1]))):
            unit = _common(unit, factor)
            if unit == 1:
                break
            upper, lower = self._separate(unit)
            if at_most(lower.high, unit - 1):
                return unit, upper, lower
        return None

    def is_multiple(self, unit: int) -> bool:
        return all(common_factor(number) % unit == 0 for number in (self.offset, *(factor for _, factor in self.terms)))

    def is_within(self, size: int) -> bool:
        return at_most(0, self.low) and at_most(self.high, size - 1)

    def at_lane(self, lane: int) -> Index:
        if not self.varies:
            return self
        result = Index(self.offset, tuple(term for term in self.terms if not term[0].varies))
        for atom, factor in self.terms:
            if atom.varies:
                result += atom.at_lane(lane) * factor
        return result

    def vector_number(self, lanes: int) -> Index | None:
        """Gives n if this is exactly n * lanes + lane: one whole, aligned vector."""
        base = self - Index.lane(lanes)
        return base // lanes if not base.varies and base.is_multiple(lanes) else None

    def recombined(self) -> Index:
        """Undoes splits into quotient and remainder, such as x // 3 * 3 + x % 3."""
        factors = dict(self.terms)
        for atom, factor in self.terms:
            if atom.kind != "mod" or atom.inner is None:
                continue
            whole, step = atom.inner, atom.divisor
            quotient = whole // step
            uppers = [(quotient, whole)]
            for other, other_factor in self.terms:
                if other.kind == "mod" and other_factor == factor * step:
                    uppers.append((quotient % other.divisor, whole % (step * other.divisor)))
            for upper, joined in uppers:
                if upper.terms and all(factors.get(a) == f * factor * step for a, f in upper.terms):
                    result = self + (joined - upper * step - Index.of(atom)) * factor
                    if result.size < self.size:
                        return result.recombined()
        return self

    @property
    def size(self) -> int:
        return sum(atom.size for atom, _ in self.terms)


def ravel(coordinates: Iterable[Index], shape: Iterable[int]) -> Index:
    """The row-major position of an element."""
    position = Index()
    for coordinate, size in zip(coordinates, shape, strict=True):
        position = position * size + coordinate
    return position.recombined()


def unravel(position: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The coordinates of a row-major position. Past the end, the first axis longer than 1 overflows."""
    first = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    coordinates = [Index()] * len(shape)
    for axis in reversed(range(first, len(shape))):
        coordinates[axis] = position % shape[axis] if axis > first else position
        position //= shape[axis]
    return tuple(coordinates)
