"""Scans, sorting, scatter, bits and the rarer functions, each against NumPy's own."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tileweld.conformance.bounds import exact
from tileweld.conformance.case import Case
from tileweld.conformance.twins import BYTES, Twin, TwinGraph, graph_case
from tileweld.graph import ops
from tileweld.graph.tensor import Array, Shape, Tensor

#: Makes an operand from a case's random numbers.
Maker = Callable[[np.random.RandomState], Array]
#: The operator, its reference, the ULP that a float result may be off, and the operands.
Row = tuple[Callable[..., Any], Callable[..., Any], float, list[Maker]]


def _floats(low: float, high: float, *shape: int) -> Maker:
    return lambda random: random.uniform(low, high, shape).astype(np.float32)


def _whole(low: int, high: int, shape: Shape, dtype: str = "int32") -> Maker:
    return lambda random: random.randint(low, high, shape).astype(dtype)


def _of_all_sizes(random: np.random.RandomState) -> Array:
    sizes = np.concatenate([10 ** random.uniform(-20, 0, 101), random.uniform(0, 1, 100), random.uniform(1, 9, 100)])
    return (sizes * random.choice([-1, 1], len(sizes))).astype(np.float32)


def _tied(random: np.random.RandomState) -> Array:
    return np.where(random.rand(3, 1001) < 0.01, np.inf, random.randint(-40, 40, (3, 1001))).astype(np.float32)


def _scattered(combine: Callable[[Array, Array], Array], x: Array, indices: Array, updates: Array) -> Array:
    for index, update in zip(indices, updates, strict=True):
        x[tuple(index)] = combine(x[tuple(index)], update)
    return x


def _put(x: Array, indices: Array, updates: Array) -> Array:
    np.put_along_axis(x, indices, updates, 0)
    return x


def _rows() -> Iterator[tuple[str, Row]]:
    bind = functools.partial
    for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "expm1", "log1p", "sign", "sinh"):
        function = getattr(np, f"arc{name[1:]}" if name[0] == "a" else name)
        yield f"{name}/float32", (getattr(ops, name), function, 32, [_of_all_sizes])
    yield "tan/float32", (ops.tan, np.tan, 64, [_floats(-1.4, 1.4, 67)])
    for dtype in ("int32", *BYTES):
        operands = [_whole(-99, 99, (301,), dtype), _whole(-12, 40, (301,), dtype)]
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "floor_divide", "left_shift", "right_shift"):
            yield f"{name}/{dtype}", (getattr(ops, name), getattr(np, name), 0, operands)
        yield f"remainder/{dtype}", (ops.remainder, np.remainder, 0, [operands[0], _whole(-12, 0, (301,), dtype)])
        yield f"bitwise_not/{dtype}", (ops.bitwise_not, np.invert, 0, operands[:1])
    yield "remainder/float32", (ops.remainder, np.remainder, 1, [_floats(-1e4, 1e4, 99), _floats(-2, 2, 99)])
    yield "floor_divide/float32", (ops.floor_divide, np.floor_divide, 0, [_floats(-99, 99, 99), _floats(-2, 2, 99)])
    yield "cumsum/float32", (bind(ops.cumsum, axis=1), bind(np.cumsum, axis=1), 32, [_floats(0, 1, 3, 301, 4)])
    yield "cumsum/three_levels", (ops.cumsum, np.cumsum, 0, [_whole(-9, 99, (20011,))])
    backwards = bind(ops.cumsum, axis=0, exclusive=True, reverse=True)
    yield "cumsum/backwards", (backwards, lambda x: np.cumsum(x[::-1], 0)[::-1] - x, 0, [_whole(-9, 9, (131, 3))])
    yield "cumprod/float32", (ops.cumprod, bind(np.cumprod, axis=1), 64, [_floats(0.8, 1.2, 2, 259)])
    yield "prod/float32", (bind(ops.prod, axis=(0, 2)), bind(np.prod, axis=(0, 2)), 16, [_floats(-2, 2, 3, 5, 7)])
    yield "logsumexp/float32", (bind(ops.logsumexp, axis=0), np.logaddexp.reduce, 8, [_floats(200, 209, 7, 5)])
    yield "rms_norm/float32", (ops.rms_norm, lambda x: x / np.sqrt(np.mean(x * x) + 1e-5), 16, [_floats(-2, 2, 37)])
    yield (
        "sort/with_nan",
        (
            lambda x: ops.sort(ops.where(x > 2, np.nan, x)),
            lambda x: np.sort(np.where(x > 2, np.nan, x)),
            0,
            [_floats(-3, 3, 3, 77)],
        ),
    )
    yield "argsort/ties", (ops.argsort, bind(np.argsort, kind="stable"), 0, [_tied])
    yield "topk/ties", (lambda x: ops.topk(x, 37)[1], lambda x: np.argsort(-x, kind="stable")[:, :37], 0, [_tied])
    cube = _floats(0.9, 1.1, 5, 5, 3)
    yield (
        "take_along_axis/float32",
        (ops.take_along_axis, bind(np.take_along_axis, axis=2), 0, [cube, _whole(-3, 3, (5, 5, 9))]),
    )
    yield (
        "gather_nd/float32",
        (ops.gather_nd, lambda x, i: x[i[..., 0], i[..., 1]], 0, [cube, _whole(-5, 5, (2, 7, 2))]),
    )
    yield (
        "scatter/float32",
        (bind(ops.scatter, axis=0), _put, 0, [cube, _whole(-5, 5, (9, 5, 3)), _floats(2, 3, 9, 5, 3)]),
    )
    ways: dict[str | None, Any] = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}
    for kind, combine in (ways | {None: lambda _, update: update}).items():
        operands = [cube, _whole(-1, 1, (701, 2)), _floats(0.9, 1.1, 701, 3)]
        yield (
            f"scatter_nd/{kind or 'last'}",
            (bind(ops.scatter_nd, reduction=kind), bind(_scattered, combine), 64, operands),
        )
    yield "one_hot/float32", (lambda i: ops.one_hot(i, 5, 0), lambda i: np.eye(5)[:, i], 0, [_whole(-5, 5, (3, 2))])
    yield "stack/float32", (lambda *pair: ops.stack(pair, 1), lambda *pair: np.stack(pair, 1), 0, [cube, cube])
    for name, equation, shapes in (
        ("heads", "bhqd,bhkd->bhqk", [(2, 3, 5, 7), (2, 3, 4, 7)]),
        ("diagonal", "...ii,...j,jk", [(2, 3, 3), (1, 5), (5, 4)]),
        ("outer", "ij,k->kj", [(3, 5), (2,)]),
    ):
        operands = [_floats(0, 1, *shape) for shape in shapes]
        yield f"einsum/{name}", (bind(ops.einsum, equation), bind(np.einsum, equation), 16, operands)


def _hashed(a: Any, b: Any) -> Any:
    """Wraps at 64 bits, and takes every kind of arithmetic on pairs of words."""
    mixed = a * b * 6364136223846793005 + (b << 21)
    return mixed % 1_000_003 + (mixed >> 47) + mixed // (a * 977 | 1) % 1009


def _in_int64(function: Callable[..., Tensor], result: str) -> Callable[..., Tensor]:
    return lambda *operands: ops.cast(function(*(ops.cast(x, "int64") for x in operands)), result)


def _to_bfloat16(x: Array) -> Array:
    bits = x.astype(np.float32).view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32).astype(np.float64)


def _types() -> Iterator[tuple[str, Row]]:
    """The types that the core builds from a backend's words."""
    words = [_whole(-(2**31), 2**31, (7, 143))] * 2
    yield (
        "int64/arithmetic",
        (
            _in_int64(_hashed, "int32"),
            lambda a, b: _hashed(a.astype(np.int64), b.astype(np.int64)).astype(np.int32),
            0,
            words,
        ),
    )
    yield (
        "int64/to_float",
        (_in_int64(ops.multiply, "float32"), lambda a, b: (a.astype(np.int64) * b).astype(np.float32), 0, words),
    )
    yield (
        "int64/sum",
        (
            _in_int64(lambda a, b: ops.sum(a * b, 1) >> 32, "int32"),
            lambda a, b: ((a.astype(np.int64) * b).sum(1) >> 32).astype(np.int32),
            0,
            words,
        ),
    )
    for shape in ((2, 6, 4, 8), (1, 2, 6, 3)):
        pooled = (shape[0], shape[1] // 2, 2, shape[2] // 2, 2, shape[3])
        yield (
            f"bfloat16/stored/{shape[3]}",
            (
                lambda x: ops.cast(ops.max_pool(ops.cast(x, "bfloat16"), 2, 2), "float32"),
                functools.partial(lambda pooled, x: _to_bfloat16(x).reshape(pooled).max((2, 4)), pooled),
                0,
                [_floats(-1e30, 1e30, *shape)],
            ),
        )


ROWS = dict(_rows()) | dict(_types())


def expected(reference: Callable[..., Any], arrays: list[Array]) -> Array:
    with np.errstate(all="ignore"):
        return reference(*(x.astype(np.float64 if x.dtype.kind == "f" else x.dtype) for x in arrays))


def _case(g: TwinGraph, row: Row) -> Twin:
    operator, reference, ulps, makers = row
    arrays = [make(g.trial.random) for make in makers]
    tensor, want = operator(*(g.input(x).tensor for x in arrays)), exact(expected(reference, arrays))
    return Twin(g, tensor, want.widen(ulps) if ulps else want)


def cases() -> Iterator[Case]:
    for name, row in ROWS.items():
        yield graph_case(f"operator/{name}", _case, row)
