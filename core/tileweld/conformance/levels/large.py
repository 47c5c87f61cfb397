"""Groups that fill a large GPU. Only at such sizes are the largest tiles, and their order on the grid, the default."""

from collections.abc import Iterator

from tileweld.conformance import mirror as m
from tileweld.conformance.case import Case
from tileweld.conformance.twins import Twin, TwinGraph, graph_case


def _matmul(g: TwinGraph, dtype: str) -> Twin:
    return m.matmul(g.input((2181, 208), dtype), g.input((208, 1168), dtype))


def _conv2d(g: TwinGraph, dtype: str) -> Twin:
    w, bias = g.constant((128, 3, 3, 16), dtype, 0.1), g.constant((128,), dtype)
    return m.relu(m.conv2d(g.input((6, 56, 57, 16), dtype), w, bias, padding=1))


def _odd_matmul(g: TwinGraph, dtype: str) -> Twin:
    """On matrix units, this and the next are large enough to have their rows padded first."""
    return m.matmul(g.input((1101, 383), dtype), g.constant((383, 260), dtype))


def _odd_conv2d(g: TwinGraph, dtype: str) -> Twin:
    return m.relu(m.conv2d(g.input((2, 29, 28, 61), dtype), g.constant((120, 3, 3, 61), dtype, 0.1), padding=1))


def _depthwise(g: TwinGraph, dtype: str) -> Twin:
    return m.relu(m.conv2d(g.input((3, 56, 57, 144), dtype), g.constant((144, 3, 3, 1), dtype), padding=1, groups=144))


def _softmax(g: TwinGraph, dtype: str) -> Twin:
    return m.softmax(g.input((2115, 512), dtype))


def cases() -> Iterator[Case]:
    for name, build, types in (
        ("matmul", _matmul, ("float32", "float16", "int8")),
        ("conv2d", _conv2d, ("float32", "float16")),
        ("odd_matmul", _odd_matmul, ("float16", "int8")),
        ("odd_conv2d", _odd_conv2d, ("float16",)),
        ("depthwise", _depthwise, ("float16",)),
        ("softmax", _softmax, ("float32",)),
    ):
        for dtype in types:
            yield graph_case(f"fused/large/{name}/{dtype}", build, dtype)
