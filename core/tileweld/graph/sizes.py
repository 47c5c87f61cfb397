"""Sizes that show only when a graph runs: polynomials in its Dims, and in quotients of those by constants.

Operators compute with them as with integers. Where one branches on a size, the answer is that for an example, and is
noted as a `Condition` that the lengths of a run must meet. So no operator needs to know of them to be right.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tileweld.errors import GraphError

#: Kernels count with 32-bit integers.
MAX_LENGTH = 2**31 - 1

Lengths = Mapping[str, Any]
Relation = Literal["==", "!=", ">="]
_RELATIONS = {"==": operator.eq, "!=": operator.ne, ">=": operator.ge}


class Unknown(NamedTuple):
    name: str
    low: int
    high: int
    #: The length that a model is being read for. A user's Dim has none.
    example: int | None = None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    #: They have no negative coefficient.
    terms: Terms
    divisor: int

    @functools.cached_property
    def dividend(self) -> Size:
        return Size(self.terms)

    def __str__(self) -> str:
        return f"(({self.dividend}) // {self.divisor})"


Monomial = tuple[Unknown | Quotient, ...]
Terms = tuple[tuple[Monomial, int], ...]


class Condition(NamedTuple):
    """That a size stands in this relation to 0."""

    size: Size
    relation: Relation

    def holds(self, lengths: Lengths) -> bool:
        return _RELATIONS[self.relation](self.size.at(lengths), 0)

    def __str__(self) -> str:
        left, right = (_polynomial((m, c * sign) for m, c in self.size.terms if c * sign > 0) for sign in (1, -1))
        return f"{left} {self.relation} {right}"


#: While an operator is applied: its graph's conditions, each with the operator that needs it, and this one's label.
noting: ContextVar[tuple[dict[Condition, str], str] | None] = ContextVar("noting", default=None)


def _terms(size: Any) -> Terms:
    return size.terms if isinstance(size, Size) else (((), operator.index(size)),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Any:
    totals: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        totals[tuple(sorted(monomial, key=str))] += coefficient
    kept = sorted((term for term in totals.items() if term[1]), key=lambda term: (-len(term[0]), [*map(str, term[0])]))
    return Size(tuple(kept)) if kept and kept[0][0] else totals[()]


# A model's layers repeat the same few sums and products.
@functools.lru_cache(4096)
def _sum(a: Terms, b: Terms, sign: int = 1) -> Any:
    return _polynomial([*a, *((monomial, sign * coefficient) for monomial, coefficient in b)])


@functools.lru_cache(4096)
def _product(a: Terms, b: Terms) -> Any:
    return _polynomial((first + second, c * d) for first, c in a for second, d in b)


def _is_whole(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


class Size:
    """It is never a constant: arithmetic that ends in one gives an int."""

    __slots__ = ("high", "low", "terms")

    def __init__(self, terms: Terms) -> None:
        #: The highest degree first.
        self.terms = terms
        self.low = self.high = 0
        for monomial, coefficient in terms:
            ends = [coefficient * math.prod(_end(factor, end) for factor in monomial) for end in ("low", "high")]
            self.low, self.high = self.low + min(ends), self.high + max(ends)

    def at(self, lengths: Lengths, divide: Callable[[Any, int], Any] = operator.floordiv) -> Any:
        """Its value, for lengths by name. They may be numbers, other sizes, or a kernel's expressions."""
        total: Any = 0
        for monomial, term in self.terms:
            for x in monomial:
                term *= lengths[x.name] if isinstance(x, Unknown) else divide(x.dividend.at(lengths, divide), x.divisor)
            total += term
        return total

    @property
    def name(self) -> str:
        """That of the Dim, if it is only that. Otherwise it is empty."""
        match self.terms:
            case [([Unknown(name)], 1)]:
                return name
        return ""

    def __repr__(self) -> str:
        parts = ("*".join(map(str, (c,) * (abs(c) != 1 or not m) + m)) for m, c in self.terms)
        signed = ("-" * (c == -1 and bool(m)) + part for part, (m, c) in zip(parts, self.terms, strict=True))
        return " + ".join(signed).replace("+ -", "- ")

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Any) -> Any:
        return _sum(self.terms, _terms(other)) if _is_whole(other) else NotImplemented

    def __mul__(self, other: Any) -> Any:
        if not _is_whole(other):
            return int(self) * other if isinstance(other, float) else NotImplemented
        return _product(self.terms, _terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return _sum(self.terms, _terms(other), -1) if _is_whole(other) else NotImplemented

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, Size) and (exact := self._exact_quotient(other)) is not None:
            return exact
        if not _is_whole(other):
            return NotImplemented
        if (divisor := operator.index(other)) < 0:
            return -self // -divisor
        if all(coefficient < 0 for monomial, coefficient in self.terms if monomial):
            return -((divisor - 1 - self) // divisor)
        whole = _polynomial((monomial, coefficient // divisor) for monomial, coefficient in self.terms)
        if not isinstance(rest := self - whole * divisor, Size):
            return whole
        common = math.gcd(divisor, *(coefficient for monomial, coefficient in rest.terms if monomial))
        rest, divisor = _polynomial((m, c // common) for m, c in rest.terms), divisor // common
        match rest.terms:
            case [([Quotient(dividend=inner, divisor=first)], 1), *offset] if not any(
                monomial for monomial, _ in offset
            ):
                return whole + (inner + first * _polynomial(offset)) // (first * divisor)
        return whole + Size((((Quotient(rest.terms, divisor),), 1),))

    def _exact_quotient(self, divisor: Size) -> Any:
        (lead, scale), quotient, rest = divisor.terms[0], 0, self
        while isinstance(rest, Size):
            monomial, coefficient = rest.terms[0]
            if coefficient % scale or Counter(lead) - Counter(monomial):
                return None
            term = _polynomial([(tuple((Counter(monomial) - Counter(lead)).elements()), coefficient // scale)])
            quotient, rest = quotient + term, rest - term * divisor
        return None if rest else quotient

    def __rfloordiv__(self, other: Any) -> Any:
        return other // int(self) if other else 0

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other if _is_whole(other) else NotImplemented

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other if _is_whole(other) or isinstance(other, float) else NotImplemented

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __index__(self) -> int:
        if self._example() is None or noting.get() is None:
            raise GraphError(f"this needs the value of {self}, which shows only in a run. Give that axis a fixed size")
        value = self._example()
        assert self == value
        return value

    def __eq__(self, other: object) -> bool:
        if not _is_whole(other):
            return False
        if not isinstance(gap := self - other, Size):
            return not gap
        if noting.get() is None or not gap.low <= 0 <= gap.high:
            return False
        if gap._example() is not None:
            return gap._assumed("==", "!=")
        # With no example, an operator takes its general case, unless it asks whether a size divides evenly.
        divides = len({type(factor) for monomial, _ in gap.terms for factor in monomial}) > 1
        return divides and gap._assumed("==", "!=")

    def __bool__(self) -> bool:
        return self != 0

    def __ge__(self, other: Any) -> bool:
        if not _is_whole(other):
            return NotImplemented
        if not isinstance(gap := self - other, Size):
            return gap >= 0
        return gap.low >= 0 or (gap.high >= 0 and gap._assumed(">=", None))

    def __gt__(self, other: Any) -> bool:
        return (self - 1).__ge__(other)

    def __lt__(self, other: Any) -> bool:
        return not self >= other if _is_whole(other) else NotImplemented

    def __le__(self, other: Any) -> bool:
        return (self - 1).__lt__(other)

    def _example(self) -> Any:
        examples = {unknown.name: unknown.example for unknown in unknowns(self)}
        return None if None in examples.values() else self.at(examples)

    def _assumed(self, relation: Relation, opposite: Relation | None) -> bool:
        if (notes := noting.get()) is None:
            raise GraphError(f"{Condition(self, relation)} shows only in a run, so Python can't branch on it")
        lengths = {x.name: x.high if x.example is None else x.example for x in unknowns(self)}
        holds = (condition := Condition(self, relation)).holds(lengths)
        if not holds:
            condition = Condition(self, opposite) if opposite else Condition(-self - 1, ">=")
        notes[0].setdefault(condition, notes[1])
        return holds


def _end(factor: Unknown | Quotient, end: str) -> int:
    return getattr(factor, end) if isinstance(factor, Unknown) else getattr(factor.dividend, end) // factor.divisor


def unknown(name: str, low: int, high: int, example: int | None = None) -> Any:
    return Size((((Unknown(name, low, high, example),), 1),))


class Dim(Size):
    """A size from 0 to `max` that each run takes from its inputs. Dims of one name are one size."""

    __slots__ = ()

    def __init__(self, name: str, max: int) -> None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"a Dim's name must be a string that isn't empty, but is {name!r}")
        if not _is_whole(max) or not 1 <= max <= MAX_LENGTH:
            raise GraphError(f"the max of the Dim {name!r} must be an integer from 1 to {MAX_LENGTH:,}, but is {max!r}")
        super().__init__(unknown(name, 0, int(max)).terms)

    @property
    def max(self) -> int:
        return self.high


def is_at_most(a: Any, b: Any) -> bool:
    """a <= b. With no example to go by, it is taken for granted if any lengths allow it."""
    gap, notes = b - a, noting.get()
    if isinstance(gap, Size) and gap._example() is None and gap.low < 0 <= gap.high and notes is not None:
        notes[0].setdefault(Condition(gap, ">="), notes[1])
        return True
    return a <= b


def value_of(size: Any, lengths: Lengths) -> Any:
    return size.at(lengths) if isinstance(size, Size) else size


def unknowns(*sizes: Any) -> Iterator[Unknown]:
    for factor in (x for size in sizes if isinstance(size, Size) for monomial, _ in size.terms for x in monomial):
        yield from [factor] if isinstance(factor, Unknown) else unknowns(factor.dividend)


def is_fixed(*sizes: Any) -> bool:
    return not any(isinstance(size, Size) for size in sizes)


def mentions_lengths(op: object) -> bool:
    """Whether a primitive has a symbolic size as one of its attributes."""
    return not is_fixed(*vars(op).values())


def same(a: Iterable[Any], b: Iterable[Any]) -> bool:
    """Whether two shapes are equal at all lengths. It assumes nothing, so it suits a shortcut."""
    return [*map(_terms, a)] == [*map(_terms, b)]


class Room(int):
    """The capacity of an axis in a graph of fixed shapes, of which only the first `live` + `margin` are ever needed.

    That lets kernels skip work, and changes no result: arithmetic that forgets it is safe.
    """

    live: Size
    #: What a window reads past the live length, as its padding.
    margin: int

    def __new__(cls, capacity: int, live: Size, margin: int = 0) -> Room:
        room = super().__new__(cls, capacity)
        room.live, room.margin = live, margin
        return room

    def __add__(self, other: Any) -> Any:
        if type(other) is not int:
            return int(self) + other
        return Room(int(self) + other, self.live + other) if other else self

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __floordiv__(self, other: Any) -> Any:
        return Room(int(self) // other, self.live // other) if type(other) is int and other > 0 else int(self) // other


def needed(shape: Iterable[int]) -> tuple[tuple[int, Size], ...]:
    """The axes of which only a part is needed, each with that part's length."""
    return tuple((axis, n.live + n.margin) for axis, n in enumerate(shape) if type(n) is Room)
