"""Graphs whose operators share kernels: epilogues, prologues, views, shared values and mixed types."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tileweld.conformance import mirror as m
from tileweld.conformance.case import Case
from tileweld.conformance.twins import FLOATS, Twin, TwinGraph, graph_case

Build = Callable[[TwinGraph, str], Twin | Sequence[Twin]]
_GRAPHS: dict[str, tuple[Build, tuple[str, ...]]] = {}
_VARIANTS: dict[str, dict[str, object]] = {"half_precision": {"precision": "float16"}, "unfused": {"fuse": False}}


def _graph(*types: str) -> Callable[[Build], Build]:
    """Adds a case for each type. "half_precision" is float32 stored as float16, and "unfused" is float32 unfused."""

    def add(build: Build) -> Build:
        _GRAPHS[build.__name__] = (build, types or FLOATS)
        return build

    return add


def _side_by_side(g: TwinGraph, dtype: str, operands: int, part: int, parts: int) -> list[Twin]:
    """Operators that all read the same computed operands, and so can share one kernel."""
    either = g.input((5, 208), "bool")
    a, b = map(g.input, g.trial.operands(2, (5, 208), dtype))
    args = [m.apply("where", either, a, a), m.apply("where", either, b, b)][:operands]
    names = [name for name, rule in m.RULES.items() if rule.operands == operands and dtype in rule.types]
    return [m.apply(name, *args) for name in names[part::parts] if name != "squared_difference"]


@_graph("float32", "float16", "unfused")
def chain(g: TwinGraph, dtype: str) -> Twin:
    x, y, bias = g.input((67, 64), dtype), g.input((67, 64), dtype), g.constant((64,), dtype)
    squashed = m.apply("tanh", m.apply("sigmoid", x * y + bias) * 3 - 1)
    return m.apply("floor", m.apply("bounded_relu", squashed) * 8)


@_graph("float32", "float16", "unfused")
def diamond(g: TwinGraph, dtype: str) -> list[Twin]:
    shared = g.input((9, 13, 5), dtype) * g.input((13, 1), dtype)
    left, right = m.apply("exp", shared * 0.25), m.apply("abs", shared) + g.constant((5,), dtype)
    return [m.apply("where", left > right, left, right - shared), shared, left]


@_graph("float32")
def outputs_of_two_shapes(g: TwinGraph, dtype: str) -> list[Twin]:
    small = m.apply("tanh", g.input((12,), dtype))
    return [small, small * g.input((7, 12), dtype), small]


@_graph("float32")
def casts_round(g: TwinGraph, dtype: str) -> list[Twin]:
    x = g.input((203,), dtype, 100)
    return [m.cast(m.cast(x, "float16"), dtype) - x, m.cast(m.cast(x, "int8"), dtype) - x]


@_graph("int8", "uint8")
def bytes_wrap(g: TwinGraph, dtype: str) -> list[Twin]:
    a, b = g.input((203,), dtype), g.input((203,), dtype)
    return [m.cast(m.apply("maximum", a * b, a + b), "int32"), m.apply("divide", a - b, b), a + b < b]


@_graph("float16")
def mixed_widths(g: TwinGraph, dtype: str) -> list[Twin]:
    total = m.cast(g.input((7, 48), "uint8"), dtype) * 0.125 + g.input((7, 48), dtype)
    chosen = m.apply("where", g.input((48,), "bool"), m.cast(total, "float32"), g.input((7, 1)))
    return [chosen, m.cast(chosen, "int8"), chosen > 3]


@_graph()
def views_around_arithmetic(g: TwinGraph, dtype: str) -> Twin:
    x = m.pad(m.apply("exp", g.input((6, 10, 8), dtype))[1:, ::2], [(0, 1), (1, 1), (0, 0)], value=2)
    return m.reshape(m.permute(x + g.input((7, 8), dtype), (1, 0, 2)), (21, 16)) * g.input((16,), dtype)


@_graph("float32", "uint8")
def transpose_and_add(g: TwinGraph, dtype: str) -> list[Twin]:
    x = g.input((80, 80), dtype)
    doubled = x + x
    return [m.permute(doubled, (1, 0)) + x, doubled]


@_graph()
def concat_of_results(g: TwinGraph, dtype: str) -> Twin:
    x = g.input((5, 7, 8), dtype)
    return m.relu(m.concat([x * 2, m.apply("sigmoid", x[..., :3]), g.constant((5, 7, 5), dtype)], 2) - 0.5)


@_graph()
def gated_halves(g: TwinGraph, dtype: str) -> Twin:
    value, gate = m.split(m.matmul(g.input((19, 24), dtype), g.constant((24, 40), dtype, 0.2)), [20], 1)
    return value * m.apply("sigmoid", gate)


@_graph()
def embedding(g: TwinGraph, dtype: str) -> Twin:
    tokens = g.input(g.trial.random.randint(0, 50, (2, 9)).astype(np.int32))
    summed = m.gather(g.constant((50, 48), dtype), tokens, 0) + g.constant((9, 48), dtype)
    return m.layer_norm(summed, g.constant((48,), dtype), g.constant((48,), dtype))


@_graph("float32", "float16", "half_precision", "unfused")
def conv_residual(g: TwinGraph, dtype: str) -> Twin:
    x = g.input((2, 11, 13, 32), dtype)
    y = m.conv2d(x, g.constant((80, 3, 3, 32), dtype, 0.1), g.constant((80,), dtype), padding=1)
    return m.relu(y + g.input(y.shape, dtype))


@_graph()
def conv_few_outputs_add(g: TwinGraph, dtype: str) -> Twin:
    y = m.conv2d(g.input((1, 20, 36, 64), dtype), g.constant((3, 1, 1, 64), dtype), g.constant((3,), dtype))
    return y + g.input((36, 3), dtype)


@_graph()
def conv_epilogue_dag(g: TwinGraph, dtype: str) -> list[Twin]:
    y = m.conv2d(g.input((2, 9, 7, 12), dtype), g.constant((21, 3, 3, 12), dtype, 0.1), stride=2, padding=1)
    gated = m.apply("swish", y) * g.input((2, 1, 1, 21), dtype)
    return [y, gated + g.input((5, 4, 1), dtype), gated > y]


@_graph()
def conv_prologue(g: TwinGraph, dtype: str) -> Twin:
    """The padding must stay zero, though the prologue maps zero to something else."""
    x = m.apply("sigmoid", g.input((1, 9, 10, 16), dtype) + g.constant((16,), dtype))
    return m.conv2d(x, g.constant((24, 3, 3, 16), dtype, 0.1), padding=1)


@_graph("float32", "half_precision")
def conv_between_permutes(g: TwinGraph, dtype: str) -> Twin:
    x = m.permute(g.input((2, 3, 14, 12), dtype), (0, 2, 3, 1))
    return m.permute(m.relu(m.conv2d(x, g.constant((16, 3, 3, 3), dtype), padding=1)), (0, 3, 1, 2))


@_graph("float32")
def conv_after_pad(g: TwinGraph, dtype: str) -> list[Twin]:
    x, w, border = g.input((1, 8, 9, 4), dtype), g.constant((8, 3, 3, 4), dtype), [(0, 0), (0, 1), (2, 1), (0, 0)]
    return [m.conv2d(m.pad(x, border, value=value), w, stride=2, padding=1) for value in (0, 1.5)]


@_graph("float32")
def conv_scale_and_shift(g: TwinGraph, dtype: str) -> Twin:
    y = m.conv2d(g.input((1, 9, 9, 8), dtype), g.constant((12, 3, 3, 8), dtype), g.constant((12,), dtype))
    return m.relu((y - g.constant((12,), dtype)) * g.constant((12,), dtype) + g.constant((12,), dtype))


@_graph()
def conv_pixel_shuffle(g: TwinGraph, dtype: str) -> Twin:
    y = m.conv2d(g.input((1, 7, 9, 8), dtype), g.constant((12, 3, 3, 8), dtype, 0.1), padding=1)
    return m.apply("tanh", m.depth_to_space(y, 2, "crd"))


@_graph("float32", "float16", "half_precision")
def depthwise_relu6(g: TwinGraph, dtype: str) -> Twin:
    w, bias = g.constant((40, 3, 3, 1), dtype), g.constant((40,), dtype)
    return m.apply("bounded_relu", m.conv2d(g.input((2, 15, 14, 40), dtype), w, bias, stride=2, padding=1, groups=40))


@_graph("float32", "float16", "half_precision")
def linear_gelu(g: TwinGraph, dtype: str) -> Twin:
    y = m.matmul(g.input((2, 75, 96), dtype), g.constant((96, 136), dtype, 0.1)) + g.constant((136,), dtype)
    return m.apply("gelu", y) + g.input((75, 1), dtype)


@_graph()
def deep_matmul_epilogue(g: TwinGraph, dtype: str) -> Twin:
    """If the depth is shared out, the epilogue must still run once, on the whole sum."""
    return m.relu(m.matmul(g.input((7, 3072), dtype), g.constant((3072, 40), dtype, 0.02)) + g.input((40,), dtype))


@_graph("float32", "float16", "half_precision")
def products_of_the_same_rows(g: TwinGraph, dtype: str) -> list[Twin]:
    x = g.input((2, 77, 72), dtype)
    q, k, v = (m.matmul(x, g.constant((72, n), dtype, 0.1)) + g.constant((n,), dtype) for n in (136, 40, 40))
    return [q, m.relu(k), v]


@_graph("float16", "half_precision")
def deep_product_before_a_norm(g: TwinGraph, dtype: str) -> Twin:
    """Workgroups may share the depth out, and leave their parts for the norm to add."""
    y = m.matmul(g.input((1, 19, 2048), dtype), g.constant((2048, 40), dtype, 0.02)) + g.input((1, 19, 40), dtype)
    return m.layer_norm(y, g.constant((40,), dtype), g.constant((40,), dtype))


@_graph()
def norm_before_products_of_one_row(g: TwinGraph, dtype: str) -> list[Twin]:
    y = m.layer_norm(g.input((1, 1, 328), dtype) + 1, g.constant((328,), dtype), g.constant((328,), dtype))
    return [m.matmul(y, g.constant((328, n), dtype, 0.1)) for n in (37, 10)]


@_graph("float32", "float16", "int8")
def matmul_of_transposes(g: TwinGraph, dtype: str) -> Twin:
    a, b = g.input((72, 136), dtype), g.input((88, 72), dtype)
    return m.permute(m.matmul(m.permute(a, (1, 0)), m.permute(b, (1, 0))), (1, 0))


@_graph()
def matmul_of_slices(g: TwinGraph, dtype: str) -> Twin:
    x = g.input((50, 64), dtype)
    return m.matmul(x[3:, 1:33], x[9:41, 30:62])


@_graph("float32")
def two_products_meet(g: TwinGraph, dtype: str) -> Twin:
    x = g.input((21, 21), dtype)
    return m.matmul(x, x) * m.matmul(x, g.constant((21, 21), dtype)) + x


@_graph()
def attention_scores(g: TwinGraph, dtype: str) -> Twin:
    q, k = (m.reshape(g.input((2, 19, 96), dtype), (2, 19, 3, 32)) for _ in range(2))
    scores = m.matmul(m.permute(q, (0, 2, 1, 3)), m.permute(k, (0, 2, 3, 1))) * 0.125
    mask = np.where(np.arange(19) < np.array([19, 11]).reshape(2, 1, 1, 1), 0, -np.inf).astype(dtype)
    return m.softmax(scores + g.input(mask))


@_graph("int8", "uint8")
def quantized_conv(g: TwinGraph, dtype: str) -> Twin:
    total = m.conv2d_integer(g.input((2, 9, 10, 32), dtype), g.constant((40, 3, 3, 32), "int8"), None, 9, 0, padding=1)
    scale = g.constant(g.trial.random.uniform(2e-4, 1e-3, 40).astype(np.float32))
    return m.requantize(
        total, scale, g.constant(np.array(20, dtype)), g.constant(g.trial.values((40,), "i4") >> 16), 20
    )


@_graph("int8", "uint8")
def quantized_linear(g: TwinGraph, dtype: str) -> Twin:
    scale, zero = g.constant(np.array(0.03, np.float32)), g.constant(np.array(11, dtype))
    total = m.matmul_integer(m.quantize(g.input((45, 67)), scale, zero), g.constant((67, 37), dtype), 11, 5)
    return m.relu(m.cast(total, "float32") * g.constant((37,), scale=1e-3) + g.constant((37,)))


@_graph()
def dequantized_weights(g: TwinGraph, dtype: str) -> Twin:
    scale = g.constant(g.trial.random.uniform(0.01, 0.02, 24).astype(dtype))
    return m.matmul(g.input((13, 40), dtype), m.dequantize(g.input((40, 24), "int8"), scale, g.constant((24,), "int8")))


@_graph("float32", "float16", "unfused")
def softmax_spelled_out(g: TwinGraph, dtype: str) -> Twin:
    x = g.input((21, 150), dtype) * 0.5 + g.input((150,), dtype)
    powers = m.apply("exp", x - m.reduce("max", x, 1, keepdims=True))
    return powers / m.reduce("sum", powers, 1, keepdims=True) * g.input((21, 1), dtype)


@_graph("float32", "float16", "half_precision")
def residual_layer_norm(g: TwinGraph, dtype: str) -> list[Twin]:
    total = g.input((2, 11, 384), dtype) + g.input((2, 11, 384), dtype)
    return [m.apply("gelu_tanh", m.layer_norm(total, g.constant((384,), dtype), g.constant((384,), dtype))), total]


@_graph("float32")
def layer_norm_spelled_out(g: TwinGraph, dtype: str) -> list[Twin]:
    x = g.input((17, 77), dtype)
    mean = m.reduce("mean", x, 1, keepdims=True)
    variance = m.reduce("mean", m.apply("squared_difference", x, mean), 1, keepdims=True)
    return [(x - mean) / m.apply("sqrt", variance + 1e-5) * g.constant((77,), dtype), mean, variance]


@_graph()
def reduction_prologue(g: TwinGraph, dtype: str) -> list[Twin]:
    """Lanes past the end must add nothing, though the prologue maps zero to one."""
    x = m.apply("exp", g.input((13, 101), dtype))
    return [m.apply("log", m.reduce("sum", x, 1)), m.reduce("min", x, 1), m.argument("argmin", x, 1)]


@_graph("float32")
def reductions_along_both_axes(g: TwinGraph, dtype: str) -> Twin:
    """The square shape lets a row's result pass for a column's."""
    x = g.input((33, 33), dtype)
    return x - m.reduce("max", x, 1) + m.reduce("sum", x, 0, keepdims=True) * m.reduce("min", x, 1, keepdims=True)


@_graph()
def squeeze_and_excite(g: TwinGraph, dtype: str) -> Twin:
    x = m.relu(g.input((2, 9, 9, 24), dtype))
    return x * m.apply("hard_sigmoid", m.reduce("mean", x, (1, 2), keepdims=True))


@_graph()
def pool_between_arithmetic(g: TwinGraph, dtype: str) -> Twin:
    x = g.input((2, 11, 12, 8), dtype) - 3
    return m.pool("max", x, 3, 2, 1) * m.pool("average", x, 3, 2, 1) + g.input((8,), dtype)


@_graph("float32", "uint8")
def buffers_reused(g: TwinGraph, dtype: str) -> Twin:
    """Dead operands' buffers take results, but never where another invocation has yet to read them."""
    x = m.pool("max", g.input((1, 40, 40, 4), dtype), 3, 1, 1)
    for _ in range(2):
        x = m.pool("max", m.permute(x, (0, 2, 1, 3)) - x[:, ::-1], 3, 1, 1) + x
    return x


def cases() -> Iterator[Case]:
    for dtype, operands, parts in (("float32", 1, 3), ("float32", 2, 1), ("int32", 2, 1), ("uint8", 2, 1)):
        for part in range(parts):
            name = f"fused/every_{'unary' if operands == 1 else 'binary'}/{dtype}" + f"/{part}" * (parts > 1)
            yield graph_case(name, _side_by_side, dtype, operands, part, parts)
    for name, (build, variants) in _GRAPHS.items():
        for variant in variants:
            options = _VARIANTS.get(variant, {})
            yield graph_case(f"fused/{name}/{variant}", build, "float32" if options else variant, **options)
