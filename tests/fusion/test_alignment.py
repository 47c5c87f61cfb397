"""A large product on matrix units has odd rows padded first, and its result stays exact."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tileweld as tw
from support.gpus import BASELINE, LARGE
from tileweld import fusion
from tileweld.fusion.prepare import contractions


def kernel_names(shape, outputs, window, dtype="float16", capabilities=LARGE, constant=True, groups=1, **options):
    g, size = tw.Graph(), (outputs, window, window, shape[3] // groups)
    weights = g.constant(np.ones(size, dtype)) if constant else g.input("w", size, dtype)
    convolve = tw.conv2d_integer if dtype == "int8" else tw.conv2d
    g.output("y", convolve(g.input("x", shape, dtype), weights, groups=groups))
    return [group.name for group in fusion.plan(g.computation(), capabilities, **options).groups]


@pytest.mark.parametrize(
    ("shape", "outputs", "window", "options", "padded"),
    [
        ((8, 30, 30, 127), 128, 3, {}, True),
        ((8, 30, 30, 126), 128, 3, {"dtype": "int8"}, True),
        ((8, 30, 30, 127), 128, 3, {"dtype": "float32", "precision": "float16"}, True),
        ((8, 30, 30, 127), 128, 3, {"dtype": "float32"}, False),
        ((8, 30, 30, 126), 128, 3, {}, False),
        ((1, 9, 9, 127), 128, 3, {}, False),
        ((64, 30, 30, 127), 64, 1, {}, False),
        ((8, 224, 224, 3), 64, 7, {}, False),
        ((8, 30, 30, 381), 384, 3, {"groups": 3}, False),
        ((8, 30, 30, 127), 128, 3, {"constant": False}, False),
        ((8, 30, 30, 127), 128, 3, {"fuse": False}, False),
        ((8, 30, 30, 127), 128, 3, {"capabilities": BASELINE}, False),
        ((8, 30, 30, 127), 96, 3, {"capabilities": replace(LARGE, max_buffer_bytes=8 * 900 * 127 * 2)}, False),
    ],
)
def test_rows_are_padded_only_where_it_pays_and_fits(shape, outputs, window, options, padded):
    assert kernel_names(shape, outputs, window, **options)[:-1] == ["pad"] * padded


@pytest.mark.parametrize("dtype", ["float16", "uint8"])
def test_padded_rows_give_the_exact_result(backend, dtype, monkeypatch):
    monkeypatch.setattr(contractions, "depth_padding", lambda op, x, *_: -x.shape[-1] % 16)
    rng, integer, g = np.random.default_rng(0), dtype == "uint8", tw.Graph()
    x, w, b = (rng.integers(0, 256 if integer else 4, shape) for shape in ((2, 6, 5, 13), (7, 3, 3, 13), (2, 1, 13, 9)))
    image, filters, matrix = g.input("x", x.shape, dtype), g.constant(w.astype(dtype)), g.constant(b.astype(dtype))
    zero = 5 * integer
    if integer:
        g.output("conv", tw.conv2d_integer(image, filters, padding=1, input_zero_point=zero))
        g.output("product", tw.matmul_integer(image, matrix))
    else:
        g.output("conv", tw.conv2d(image, filters, padding=1))
        g.output("product", image @ matrix)
    with tw.compile(g, backend=backend, cache=False) as program:
        assert any("pad" in kernel.ops for kernel in program.kernels)
        got = program.run({"x": x.astype(dtype)})
    taps = sliding_window_view(np.pad(x - zero, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    assert np.array_equal(got["conv"], np.einsum("nyxcij,oijc->nyxo", taps, w))
    assert np.array_equal(got["product"], x @ b)
