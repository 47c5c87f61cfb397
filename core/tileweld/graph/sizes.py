"""Sizes that show only when a graph runs: polynomials in its Dims, and in quotients of those by constants.

Operators compute with them as with integers. A question about a size (`==`, `<`, its truth, its value) has three ends:

- The bounds of the Dims prove the answer for all lengths.
- While an operator is applied, it gets one answer, and the graph a `Guard` that each run must meet.
- Anywhere else it raises.

`same`, `is_exactly` and `is_empty` ask only what is proved. They suit a shortcut whose general case is always right.

Once a graph is built, its sizes become `LiveSize`s, which fusion and the kernels compute with.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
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
    #: Its place among the lengths that kernels read, if it is one of a `LiveSize`.
    slot: int | None = None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Quotient:
    #: They have no negative coefficient.
    terms: Terms
    divisor: int

    @functools.cached_property
    def dividend(self) -> Size:
        return _size(self.terms)

    @functools.cached_property
    def _text(self) -> str:
        return f"(({self.dividend}) // {self.divisor})"

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)


Monomial = tuple[Unknown | Quotient, ...]
Terms = tuple[tuple[Monomial, Any], ...]


class Guard(NamedTuple):
    """That a size stands in this relation to 0."""

    size: Size
    relation: Relation

    def holds(self, lengths: Lengths) -> bool:
        return _RELATIONS[self.relation](self.size.at(lengths), 0)

    def __str__(self) -> str:
        left, right = (_polynomial((m, c * sign) for m, c in self.size.terms if c * sign > 0) for sign in (1, -1))
        return f"{left} {self.relation} {right}"


#: While an operator is applied: its graph's guards, each with the operator that needs it, and this one's label.
noting: ContextVar[tuple[dict[Guard, str], str] | None] = ContextVar("noting", default=None)


def _terms(size: Any) -> Terms:
    return size.terms if isinstance(size, Size) else (((), operator.index(size)),)


def _collected(terms: Iterable[tuple[Monomial, Any]]) -> Counter[Monomial]:
    totals: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        totals[tuple(sorted(monomial, key=str))] += coefficient
    return totals


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Any:
    totals = _collected(terms)
    kept = sorted((term for term in totals.items() if term[1]), key=lambda term: (-len(term[0]), [*map(str, term[0])]))
    return _size(tuple(kept)) if kept and kept[0][0] else totals[()]


@functools.lru_cache(4096)
def _size(terms: Terms) -> Size:
    first = terms[0][0][0]
    is_live = first.slot is not None if isinstance(first, Unknown) else isinstance(first.dividend, LiveSize)
    return LiveSize(terms) if is_live else Size(terms)


# A model's layers repeat the same few sums and products.
@functools.lru_cache(4096)
def _sum(a: Terms, b: Terms, sign: int = 1) -> Any:
    return _polynomial([*a, *((monomial, sign * coefficient) for monomial, coefficient in b)])


@functools.lru_cache(4096)
def _product(a: Terms, b: Terms) -> Any:
    return _polynomial((first + second, c * d) for first, c in a for second, d in b)


def _interval(terms: Iterable[tuple[Monomial, Any]]) -> tuple[Any, Any]:
    """Interval arithmetic. No factor is ever negative."""
    low = high = 0
    for monomial, coefficient in terms:
        ends = [coefficient * math.prod(_end(factor, end) for factor in monomial) for end in ("low", "high")]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _without_quotients(terms: Terms) -> Terms:
    """Writes each a // d as (a - r) / d, for an unknown remainder r. Then n - 4 * (n // 4) is seen to be just r."""
    expanded: list[tuple[Monomial, Any]] = []
    for monomial, coefficient in terms:
        product: list[tuple[Monomial, Any]] = [((), coefficient)]
        for factor in monomial:
            if isinstance(factor, Unknown):
                parts: Terms = (((factor,), 1),)
            else:
                remainder = Unknown(f"remainder of {factor}", 0, factor.divisor - 1)
                dividend = (*_without_quotients(factor.terms), ((remainder,), -1))
                parts = tuple((m, Fraction(c, factor.divisor)) for m, c in dividend)
            product = [(first + second, c * d) for first, c in product for second, d in parts]
        expanded += product
    return tuple(_collected(expanded).items())


@functools.lru_cache(4096)
def _bounds(terms: Terms) -> tuple[int, int]:
    low, high = _interval(terms)
    least, most = _interval(_without_quotients(terms))
    low, high = max(low, math.ceil(least)), min(high, math.floor(most))
    # The size moves in steps: 4 * (n // 4) is a multiple of 4.
    step, offset = math.gcd(*(c for m, c in terms if m)), sum(c for m, c in terms if not m)
    return low + (offset - low) % step, high - (high - offset) % step


def _is_whole(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


class Size:
    """It is never a constant: arithmetic that ends in one gives an int."""

    def __init__(self, terms: Terms) -> None:
        #: The highest degree first.
        self.terms = terms

    @functools.cached_property
    def low(self) -> int:
        return _bounds(self.terms)[0]

    @functools.cached_property
    def high(self) -> int:
        return _bounds(self.terms)[1]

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

    @property
    def offset(self) -> int:
        """Its constant term."""
        monomial, coefficient = self.terms[-1]
        return 0 if monomial else coefficient

    def __repr__(self) -> str:
        parts = ("*".join(map(str, (c,) * (abs(c) != 1 or not m) + m)) for m, c in self.terms)
        signed = ("-" * (c == -1 and bool(m)) + part for part, (m, c) in zip(parts, self.terms, strict=True))
        return " + ".join(signed).replace("+ -", "- ")

    def __hash__(self) -> int:
        # Sizes that hash alike get compared, which is a question. Python gives -1 and -2 one hash.
        return hash(tuple([(monomial, 2 * coefficient) for monomial, coefficient in self.terms]))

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
        if isinstance(other, Size) and (exact := exact_quotient(self, other)) is not None:
            return exact
        if noting.get() is not None and len({*unknowns(other)}) > 1 and None not in (self._example(), other._example()):
            # Of anchors / (height × width), the quotient is likelier to stay than the divisor.
            quotient, rest = divmod(self._example(), other._example() or 1)
            if not rest and other != 0 and self == quotient * other:
                return quotient
        if not _is_whole(other):
            return NotImplemented
        if (small := _small_quotient(self, other)) is not None:
            return small
        if (divisor := operator.index(other)) < 0:
            return -self // -divisor
        uneven = [coefficient for monomial, coefficient in self.terms if monomial and coefficient % divisor]
        if uneven and max(uneven) < 0:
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
        return whole + _size((((Quotient(rest.terms, divisor),), 1),))

    def __rfloordiv__(self, other: Any) -> Any:
        if (small := _small_quotient(other, self) if other else 0) is not None:
            return small
        return other // int(self)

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
        _note(Guard(self - value, "=="))
        return value

    def __eq__(self, other: object) -> bool:
        if isinstance(other, float) and other.is_integer():
            other = int(other)
        if not _is_whole(other):
            return False
        if not isinstance(gap := self - other, Size):
            return not gap
        if not gap.low <= 0 <= gap.high or gap.low == gap.high:
            return gap.low == gap.high == 0
        # With no example, sizes are taken to differ, unless the question is whether one divides evenly.
        divides = len({type(factor) for monomial, _ in gap.terms for factor in monomial}) > 1
        equal = (divides or gap._example() is not None) and gap._likely() == 0
        _note(Guard(gap, "==" if equal else "!="))
        return equal

    def __bool__(self) -> bool:
        return self != 0

    def __ge__(self, other: Any) -> bool:
        if not _is_whole(other):
            return NotImplemented
        if not isinstance(gap := self - other, Size):
            return gap >= 0
        if gap.low >= 0 or gap.high < 0:
            return gap.low >= 0
        holds = gap._likely() >= 0
        _note(Guard(gap if holds else -gap - 1, ">="))
        return holds

    def __gt__(self, other: Any) -> bool:
        return (self - 1).__ge__(other)

    def __lt__(self, other: Any) -> bool:
        return not self >= other if _is_whole(other) else NotImplemented

    def __le__(self, other: Any) -> bool:
        return (self - 1).__lt__(other)

    def _example(self) -> Any:
        examples = {unknown.name: unknown.example for unknown in unknowns(self)}
        return None if None in examples.values() else self.at(examples)

    def _likely(self) -> int:
        """Its value at the example, or else at the greatest lengths."""
        return self.at({x.name: x.high if x.example is None else x.example for x in unknowns(self)})


def _small_quotient(a: Any, b: Any) -> int | None:
    """An index that wraps round a size once, as in a roll, needs only guards on their order."""
    if type(b) not in (Size, Dim) or noting.get() is None or b._example() is None or not _is_whole(a) or not b > 0:
        return None
    return next((count for count in (0, -1, 1) if count * b <= a < (count + 1) * b), None)


def _remembered(step: Callable[[Any, Any], Any]) -> Any:
    """Kernels repeat the same few steps many times over."""
    cached = functools.lru_cache(2**14)(step)
    return lambda size, other: cached(size, other) if type(other) in (int, LiveSize) else step(size, other)


class LiveSize(Size):
    """A size in a graph that is being compiled for all lengths. It records no guard, so it answers only what is proved.

    Two are equal if they are the same polynomial, and it is true since it may be other than 0. Code that is right for
    sizes that differ is right where they happen to agree. `<` and `>` raise unless the bounds decide: ask `at_most` for
    a proof, or compare `typical` values where only speed depends on the answer.
    """

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Size) and self.terms == other.terms)

    def __hash__(self) -> int:
        return self.rank

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveSize, (self.terms,)

    @functools.cached_property
    def rank(self) -> int:
        """Tells it from other sizes of its graph, and sorts it after any integer."""
        return 1 << 128 | int.from_bytes(hashlib.sha256(repr(self).encode()).digest()[:16])

    __add__ = __radd__ = _remembered(Size.__add__)
    __sub__ = _remembered(Size.__sub__)
    __mul__ = __rmul__ = _remembered(Size.__mul__)
    __floordiv__ = _remembered(Size.__floordiv__)

    @functools.cached_property
    def typical(self) -> int:
        return self._example()


def _note(guard: Guard) -> None:
    if (notes := noting.get()) is None:
        raise GraphError(f"whether {guard} shows only in a run, so Python can't branch on it")
    notes[0].setdefault(guard, notes[1])


def _end(factor: Unknown | Quotient, end: str) -> int:
    return getattr(factor, end) if isinstance(factor, Unknown) else getattr(factor.dividend, end) // factor.divisor


def unknown(name: str, low: int, high: int, example: int | None = None, slot: int | None = None) -> Any:
    return _size((((Unknown(name, low, high, example, slot),), 1),))


class Dim(Size):
    """A size from 0 to `max` that each run takes from its inputs. Dims of one name are one size."""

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
    """a <= b, as a check of an operator's operands. With no example, it is assumed if any lengths allow it."""
    if isinstance(gap := b - a, LiveSize):
        return True  # It was checked when the graph was built.
    if isinstance(gap, Size) and gap._example() is None and gap.low < 0 <= gap.high:
        _note(Guard(gap, ">="))
        return True
    return a <= b


def at_most(a: Any, b: Any) -> bool:
    """Whether a <= b is proved for all lengths."""
    return _is_never_negative(gap) if isinstance(gap := b - a, Size) else gap >= 0


@functools.lru_cache(2**14)
def _is_never_negative(size: LiveSize) -> bool:
    """Beyond the bounds: n * m - m is (n - 1) * m. So it writes each factor as its least value plus something."""
    if size.typical < 0:
        return False
    shifted: Counter[Monomial] = Counter()
    for monomial, coefficient in size.terms:
        for kept in itertools.product((False, True), repeat=len(monomial)):
            least = math.prod(_end(x, "low") for x, keeps in zip(monomial, kept, strict=True) if not keeps)
            shifted[tuple(itertools.compress(monomial, kept))] += coefficient * least
    return min(shifted.values()) >= 0 or size.low >= 0


def typical(size: Any) -> int:
    """Its value at the lengths that schedules are chosen for. No result may depend on that."""
    return size.typical if isinstance(size, LiveSize) else size


def likely(size: Any) -> int:
    """Its value at the example of a graph that is being built, or else at the greatest lengths."""
    return size._likely() if isinstance(size, Size) else size


def is_within(size: Any, low: int, high: int) -> bool:
    """Only a yes costs a guard, so it suits a shortcut whose general case is always right."""
    return low <= likely(size) <= high and low <= size <= high


def common_factor(size: Any) -> int:
    """The greatest number that is proved to divide it."""
    return math.gcd(*(coefficient for _, coefficient in size.terms)) if isinstance(size, Size) else size


def divide(a: Any, b: Any) -> tuple[Any, Any]:
    """The quotient and the remainder of two polynomials, as far as whole terms divide."""
    return _divide(_terms(a), _terms(b))


@functools.lru_cache(4096)
def _divide(a: Terms, b: Terms) -> tuple[Any, Any]:
    (lead, scale), divisor, quotient, rest = b[0], _polynomial(b), 0, _polynomial(a)
    while isinstance(rest, Size):
        monomial, coefficient = rest.terms[0]
        if coefficient % scale or Counter(lead) - Counter(monomial):
            break
        term = _polynomial([(tuple((Counter(monomial) - Counter(lead)).elements()), coefficient // scale)])
        quotient, rest = quotient + term, rest - term * divisor
    return quotient, rest


def exact_quotient(a: Any, b: Any) -> Any:
    """a / b, or None unless that is proved to leave no remainder."""
    if not isinstance(b, Size):
        return None if common_factor(a) % b else a // b
    quotient, rest = divide(a, b)
    return None if isinstance(rest, Size) or rest else quotient


def greatest(size: Any, lows: Lengths, highs: Lengths) -> int:
    """A bound on its value for lengths between those."""
    if not isinstance(size, Size):
        return size

    def factor(x: Unknown | Quotient, ends: Lengths) -> int:
        return ends[x.name] if isinstance(x, Unknown) else x.dividend.at(ends) // x.divisor

    return sum(c * math.prod([factor(x, highs if c > 0 else lows) for x in monomial]) for monomial, c in size.terms)


def substituted(value: Any, lengths: Lengths) -> Any:
    """A size, or nested tuples with sizes among them, at these lengths."""
    if type(value) is tuple:
        return tuple([substituted(each, lengths) for each in value])
    return value_of(value, lengths)


def to_json(size: Any) -> Any:
    def factor(x: Unknown | Quotient) -> Any:
        return [*x] if isinstance(x, Unknown) else {"dividend": to_json(x.dividend), "divisor": x.divisor}

    return [[[*map(factor, m)], c] for m, c in size.terms] if isinstance(size, Size) else size


def from_json(data: Any) -> Any:
    def factor(x: Any) -> Unknown | Quotient:
        return Unknown(*x) if isinstance(x, list) else Quotient(from_json(x["dividend"]).terms, x["divisor"])

    return _polynomial((tuple(map(factor, m)), c) for m, c in data) if isinstance(data, list) else data


def bounds(size: Any) -> tuple[int, int]:
    return (size.low, size.high) if isinstance(size, Size) else (size, size)


def larger(a: Any, b: Any) -> Any:
    """As `max`, which would need a guard wherever the two may be equal."""
    return b if bounds(b - a)[0] >= 0 else a if a >= b else b


def smaller(a: Any, b: Any) -> Any:
    return -larger(-a, -b)


def value_of(size: Any, lengths: Lengths) -> Any:
    return size.at(lengths) if isinstance(size, Size) else size


def unknowns(*sizes: Any) -> Iterator[Unknown]:
    for factor in (x for size in sizes if isinstance(size, Size) for monomial, _ in size.terms for x in monomial):
        yield from [factor] if isinstance(factor, Unknown) else unknowns(factor.dividend)


def is_fixed(*sizes: Any) -> bool:
    return not any(isinstance(size, Size) for size in sizes)


def sizes_in(op: object) -> list[Size]:
    """The symbolic sizes among a primitive's attributes."""
    values = (each for value in vars(op).values() for each in (value if type(value) is tuple else (value,)))
    return [value for value in values if isinstance(value, Size)]


def same(a: Iterable[Any], b: Iterable[Any]) -> bool:
    """Whether two shapes are equal at all lengths. It assumes nothing, so it suits a shortcut."""
    return [*map(_terms, a)] == [*map(_terms, b)]


def is_exactly(size: Any, number: int) -> bool:
    """Whether a size is that number at all lengths."""
    return bounds(size) == (number, number)


def is_empty(shape: Iterable[Any]) -> bool:
    """Whether a shape has no elements at any lengths."""
    return any(is_exactly(size, 0) for size in shape)


def dividends(size: Size) -> Iterator[Size]:
    for factor in (x for monomial, _ in size.terms for x in monomial if isinstance(x, Quotient)):
        yield factor.dividend
        yield from dividends(factor.dividend)
