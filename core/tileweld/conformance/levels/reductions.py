"""Reductions, normalizations and pooling."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tileweld.conformance import mirror as m
from tileweld.conformance.case import Case
from tileweld.conformance.mirror.reductions import Axes
from tileweld.conformance.twins import BYTES, FLOATS, NUMBERS, TYPES, Twin, TwinGraph, graph_case
from tileweld.graph.tensor import Array, Shape

#: Each of these leads a kernel to share its work in another way.
_LAYOUTS: dict[str, tuple[Shape, Axes]] = {
    "rows": ((37, 203), 1),
    "aligned_rows": ((24, 1024), 1),
    "short_rows": ((301, 5), 1),
    "long_rows": ((3, 20011), 1),
    "columns": ((203, 37), 0),
    "aligned_columns": ((2, 7, 7, 256), (1, 2)),
    "long_columns": ((9001, 6), 0),
    "everything": ((61, 67, 33), (0, 1, 2)),
    "scattered": ((5, 6, 7, 8), (0, 2)),
    "rank8": ((2, 3, 2, 3, 2, 3, 2, 5), (1, 4, 7)),
    "single": ((9, 1, 4), 1),
}


def _values(g: TwinGraph, shape: Shape, axes: Axes, dtype: str, special: bool) -> Array:
    """With `special`, the first few reductions meet NaN, infinities, ties and the ends of the type's range."""
    values = g.trial.values(shape, dtype)
    if dtype == "bool":
        values = g.trial.random.uniform(size=shape) < np.where(np.arange(shape[0]) % 2, 0.005, 0.995)[:, None]
    if not special or dtype == "bool":
        return values
    rows = np.moveaxis(values, axes, -1)
    low, high = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    rows[0], rows[1], rows[2, -1], rows[3, 0], rows[4, 3::7], rows[5, 2::5] = low, high, high, low, high, low
    rows[6] = -np.abs(rows[6]) - 1 if dtype != "uint8" else rows[6] // 2 + 1
    if dtype in FLOATS:
        rows[7, 0], rows[8, -1], rows[9, 5::11], rows[10, :2] = np.nan, np.nan, np.nan, (low, high)
    return values


def _reduce(g: TwinGraph, kind: str, layout: str, dtype: str) -> Twin:
    shape, axes = _LAYOUTS[layout]
    x = g.input(_values(g, shape, axes, dtype, special=layout in ("rows", "columns")))
    if kind.startswith("arg"):
        return m.argument(kind.removesuffix("_last"), x, axes, last=kind.endswith("_last"))
    return m.reduce(kind, x, axes, keepdims=layout == "scattered")


def _empty_sum(g: TwinGraph) -> None:
    g.expect(m.reduce("sum", g.input((5, 0, 3)), 1), 0)


def _softmax(g: TwinGraph, logarithm: bool, layout: str, dtype: str) -> Twin:
    shape, axes = _LAYOUTS[layout]
    values = g.trial.values(shape, dtype, 3)
    if layout == "rows":
        # Far from zero in either direction, masked, and spoilt.
        values[0], values[1], values[2, 1:], values[3, :150] = values[0] + 1000, values[1] - 1000, -np.inf, -np.inf
        values[4, 7], values[5], values[6, -1] = np.nan, -np.inf, np.inf
    return (m.log_softmax if logarithm else m.softmax)(g.input(values), axes)


def _layer_norm(g: TwinGraph, shape: Shape, axes: tuple[int, ...], dtype: str) -> Twin:
    values = g.trial.values(shape, dtype, 2)
    # A large mean ruins a variance that is computed from the mean of the squares.
    values[0], values[1] = values[0] + 1000, 0
    scale, bias = (g.constant(shape[axes[0] :], dtype) for _ in range(2))
    return m.layer_norm(g.input(values), scale, bias, axes)


_WINDOWS: dict[str, tuple[Shape, dict[str, Any]]] = {
    "padded": ((2, 13, 11, 5), {"window": 3, "stride": 2, "padding": 1}),
    "aligned": ((2, 12, 16, 32), {"window": 2, "stride": 2}),
    "overlapping": ((1, 9, 14, 16), {"window": 3, "stride": 1, "padding": 1}),
    "ceil_mode": ((1, 10, 9, 4), {"window": (3, 2), "stride": (2, 2), "padding": (1, 1, 1, 1), "ceil_mode": True}),
    "uneven": ((1, 11, 12, 3), {"window": (2, 4), "stride": (3, 1), "padding": (0, 2, 1, 3), "dilation": (2, 1)}),
    "large": ((2, 15, 17, 8), {"window": (13, 13), "stride": 1, "padding": 2}),
    "one_axis": ((2, 41, 6), {"window": 4, "stride": 3, "padding": 1, "ceil_mode": True}),
}


def _pool(g: TwinGraph, kind: str, layout: str, dtype: str, options: dict[str, bool]) -> Twin:
    shape, geometry = _WINDOWS[layout]
    values = g.trial.values(shape, dtype)
    if dtype in FLOATS:
        # Padding that is taken for zeros would win the first channel.
        values[..., 0] = -1 - np.abs(values[..., 0])
        values.flat[g.trial.random.randint(0, values.size, 3)] = np.nan, np.inf, -np.inf
    return m.pool(kind, g.input(values), **geometry, **options)


def cases() -> Iterator[Case]:
    everywhere = [layout for layout in _LAYOUTS if layout != "rows"]
    some = ["columns", "long_rows", "everything", "scattered"]
    plan: list[tuple[str, list[str], tuple[str, ...]]] = [
        ("sum", ["rows"], NUMBERS),
        ("sum", everywhere, FLOATS),
        ("sum", ["aligned_rows", "aligned_columns"], ("int32", "uint8")),
        ("mean", ["rows"], NUMBERS),
        ("mean", ["aligned_columns", "everything"], FLOATS),
        ("max", ["rows"], TYPES),
        ("max", some, ("float32",)),
        ("max", ["aligned_rows", "columns"], ("int8",)),
        ("min", ["rows"], TYPES),
        ("min", ["columns"], ("float16",)),
        ("argmax", ["rows"], NUMBERS),
        ("argmax", [*some, "aligned_rows", "short_rows"], ("float32",)),
        ("argmax", ["long_rows", "aligned_columns"], ("uint8",)),
        ("argmax_last", ["rows", "columns"], ("float32", "int8")),
        ("argmin", ["rows"], NUMBERS),
        ("argmin_last", ["rows"], ("float32", "uint8")),
    ]
    for kind, layouts, types in plan:
        for layout in layouts:
            for dtype in types:
                yield graph_case(f"operator/{kind}/{layout}/{dtype}", _reduce, kind, layout, dtype)
    yield graph_case("operator/sum/empty/float32", _empty_sum)

    for dtype in FLOATS:
        for layout in ("rows", "aligned_rows", "short_rows", "long_rows", "columns", "scattered"):
            yield graph_case(f"operator/softmax/{layout}/{dtype}", _softmax, False, layout, dtype)
        for layout in ("rows", "aligned_columns"):
            yield graph_case(f"operator/log_softmax/{layout}/{dtype}", _softmax, True, layout, dtype)
        for name, shape, axes in (
            ("ragged", (9, 77), (1,)),
            ("aligned", (13, 384), (1,)),
            ("image", (3, 9, 20), (1, 2)),
            ("pieces", (2, 70, 240), (1, 2)),
        ):
            yield graph_case(f"operator/layer_norm/{name}/{dtype}", _layer_norm, shape, axes, dtype)

    for layout in _WINDOWS:
        every_type = layout in ("padded", "aligned")
        for dtype in NUMBERS if every_type else ("float32",):
            yield graph_case(f"operator/max_pool/{layout}/{dtype}", _pool, "max", layout, dtype, {})
        for dtype in (*FLOATS, *BYTES) if every_type else ("float32",):
            yield graph_case(f"operator/average_pool/{layout}/{dtype}", _pool, "average", layout, dtype, {})
    for layout in ("padded", "ceil_mode"):
        name = f"operator/average_pool/{layout}/count_padding"
        yield graph_case(name, _pool, "average", layout, "float32", {"count_padding": True})
