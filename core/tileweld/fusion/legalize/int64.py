"""An int64 tensor becomes one int32 where its interval shows that it fits, and otherwise a pair of them."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace

from tileweld.dtypes import BOOL, FLOAT32, INT32, INT64, is_float
from tileweld.fusion.legalize import words
from tileweld.fusion.legalize.roots import root
from tileweld.fusion.legalize.words import Words
from tileweld.graph import ops
from tileweld.graph import primitives as p
from tileweld.graph.intervals import Interval, fits_int32, magnitude
from tileweld.graph.ops.call import apply
from tileweld.graph.tensor import Tensor

#: What an int64 tensor has become. Any other is still a tensor.
Legal = Tensor | Words

_ARITHMETIC: dict[str, Callable[..., Legal]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "abs": abs,
    "relu": lambda x: words.where(x.high < 0, Words.constant(0), x),
    "minimum": words.minimum,
    "maximum": words.maximum,
    "shift_left": words.shift_left,
    "shift_right": words.shift_right,
    "less": operator.lt,
    "less_equal": lambda a, b: ~(b < a),
    "equal": words.equal,
    "not_equal": lambda a, b: ~words.equal(a, b),
}


def legal(x: Tensor, operands: list[Legal], intervals: Mapping[Tensor, Interval]) -> Legal:
    """Rebuilds a tensor that is int64, or that has such an operand."""
    fits = x.dtype != INT64 or fits_int32(intervals[x])
    match x.op:
        case p.Input():
            return apply(replace(x.op, dtype=INT32), name=x.name) if fits else _read(x)
        case p.Constant() as constant:
            halves = (constant.core,) if fits else (constant.core, constant.core >> 32)
            made = [apply(constant.with_core(half.astype(INT32)), name=x.name) for half in halves]
            return made[0] if fits else Words(*made)
        case p.Require():  # It has become one of the computation's checks.
            return operands[0]
        case p.Gather():  # An index beyond int32 fails its check, so its low word will do.
            operands = [operands[0], low_word(operands[1])]
    if isinstance(x.op, p.Cast):
        result = _cast(x, operands[0])
    elif fits and all(isinstance(each, Tensor) for each in operands):
        result = apply(x.op, *map(low_word, operands))
    else:
        result = _in_pairs(x, operands, intervals)
    return low_word(result) if fits else result


def low_word(x: Legal) -> Tensor:
    return x.low if isinstance(x, Words) else x


def pair(x: Legal) -> Words:
    return x if isinstance(x, Words) else Words.extended(x)


def _read(x: Tensor) -> Words:
    """In memory, each element's low word comes before its high one."""
    assert isinstance(x.op, p.Input)
    both = apply(replace(x.op, shape=(x.size, 2), dtype=INT32), name=x.name)
    halves = (apply(p.Slice((0, word), (1, 1), (x.size, 1)), both) for word in (0, 1))
    return Words(*(apply(p.Reshape(x.shape), half) for half in halves))


def buffer_of(x: Words) -> Tensor:
    """The input that `_read` took these words from."""
    return x.low.inputs[0].inputs[0]


def interleaved(x: Words) -> Tensor:
    """As an output lies in memory."""
    column = functools.partial(apply, p.Reshape((x.low.size, 1)))
    return ops.where([True, False], column(x.low), column(x.high))


def _cast(x: Tensor, source: Legal) -> Legal:
    if isinstance(source, Words):
        if is_float(x.dtype):
            return ops.cast(words.to_float(source), x.dtype)
        if x.dtype == BOOL:
            return ~words.is_zero(source)
        return source if x.dtype == INT64 else ops.cast(source.low, x.dtype)
    if x.dtype != INT64:
        return ops.cast(source, x.dtype)
    return words.from_float(ops.cast(source, FLOAT32)) if is_float(source.dtype) else ops.cast(source, INT32)


def _in_pairs(x: Tensor, operands: list[Legal], intervals: Mapping[Tensor, Interval]) -> Legal:
    # A gather's indices are one word by now.
    is_data = [each.dtype == INT64 and not (at and isinstance(x.op, p.Gather)) for at, each in enumerate(x.inputs)]
    pairs = [pair(each) for each, data in zip(operands, is_data, strict=True) if data]
    bounds = [intervals[each] for each, data in zip(x.inputs, is_data, strict=True) if data]
    others = [low_word(each) for each, data in zip(operands, is_data, strict=True) if not data]
    match x.op:
        case p.Root():
            return root(x, pairs, bounds, others)
        case p.Elementwise("where"):
            return words.where(others[0], *pairs)
        case p.Elementwise("divide" | "fmod" as kind):
            a, b = pairs
            quotient = words.divide(a, b, magnitude(bounds[0]).bit_length())
            return quotient if kind == "divide" else a - quotient * b
        case p.Elementwise("pow"):
            return words.power(pairs[0], pairs[1], max(bounds[1][1], 0).bit_length())
        case p.Elementwise(kind) if kind in _ARITHMETIC:
            return _ARITHMETIC[kind](*pairs)
    # Views and bitwise operators treat each word apart.
    return pairs[0].each(lambda *word: apply(x.op, *word, *others), *pairs[1:])
