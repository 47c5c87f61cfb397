"""The kernels that only a CPU gets, under every schedule and at other CPUs' vector widths."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tileweld as tw
from support.onnx_cases import relative_error
from tileweld import fusion, kernels
from tileweld.model.programs import program_of


def cpu(lanes=8, **changes):
    device = tw.devices("opencl")[0]
    return device.with_capabilities(replace(device.capabilities, kind="cpu", lockstep=1, vector_width=lanes, **changes))


def offered(graph, device):
    (group,) = fusion.plan(graph.computation(), device.capabilities).groups
    return kernels.schedules(group.body, device.capabilities)


def compiled(graph, device, schedule):
    return program_of(graph, device, cache=False, scheduler=lambda *_: [schedule])


def convolution(shape, outputs, window, padding, stride=(1, 1), dilation=(1, 1), groups=1, special=False):
    """Small whole numbers make the sums exact. Gives a graph, its feeds and its result."""
    random, graph = np.random.default_rng(0), tw.Graph()
    x = random.integers(-3, 4, shape).astype(np.float32)
    w = random.integers(-3, 4, (outputs, *window, shape[3] // groups)).astype(np.float32)
    if special:
        x[0, 0, 0, 0], x[0, 2, -1, 1], w[1, 0, 0, 2] = np.inf, np.nan, np.inf
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    graph.output("y", tw.conv2d(graph.input("x", shape), graph.constant(w), **options))
    padded = np.pad(x, ((0, 0), padding[::2], padding[1::2], (0, 0)))
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    taps = sliding_window_view(padded, spans, (1, 2))[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    taps = taps.reshape(*taps.shape[:3], groups, -1, *window)
    want = np.einsum("nyxgcij,goijc->nyxgo", taps, w.reshape(groups, -1, *w.shape[1:]))
    return graph, {"x": x}, want.reshape(*want.shape[:3], -1)


#: The arguments of `convolution`, and whether the kernel copies the taps that touch the padding.
CONVOLUTIONS = {
    "two images, ragged": (((2, 7, 5, 16), 19, (3, 3), (1, 1, 1, 1)), True),
    "copied in pieces": (((1, 4, 6, 520), 8, (2, 3), (1, 0, 0, 2), (2, 1)), True),
    "dilated groups": (((1, 9, 8, 40), 12, (3, 2), (2, 1, 0, 3), (1, 2), (2, 3), 2), True),
    "all border": (((1, 1, 2, 32), 16, (3, 3), (1, 1, 1, 1)), True),
    "few channels": (((2, 17, 23, 3), 16, (5, 5), (2, 2, 2, 2), (2, 2)), False),
    "odd channels": (((1, 8, 13, 17), 5, (3, 3), (0, 1, 2, 0), (1, 1), (1, 2)), False),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize("lanes", [8, *(pytest.param(lanes, marks=pytest.mark.full) for lanes in (4, 16))])
@pytest.mark.parametrize("count", [1, pytest.param(None, marks=pytest.mark.full)])
def test_padded_convolutions_are_exact(name, lanes, count):
    (arguments, copies), device = CONVOLUTIONS[name], cpu(lanes)
    graph, feeds, want = convolution(*arguments)
    for schedule in offered(graph, device)[:count]:
        program = compiled(graph, device, schedule)
        assert bool(program.kernels[0].blueprint.shared) == copies
        assert np.array_equal(program.run(feeds)["y"], want), schedule


@pytest.mark.parametrize("changes", [{}, {"max_workgroup": 1, "workgroup_memory": 0}], ids=["copied", "no memory"])
def test_padding_is_zeros_that_are_multiplied(changes):
    """An infinite weight makes NaN of the padding, and no pixel leaks into a window that doesn't hold it."""
    graph, feeds, want = convolution((1, 6, 7, 16), 8, (3, 3), (1, 1, 1, 1), special=True)
    assert np.isnan(want[0, 0, :, 1]).all() and np.isfinite(want).any()
    np.testing.assert_array_equal(tw.compile(graph, device=cpu(**changes)).run(feeds)["y"], want)


@pytest.mark.parametrize(("rows", "height"), [(3, 3), (25, 5), (54, 6), (64, 4), (1001, 4)])
def test_a_block_is_taller_where_that_leaves_fewer_rows_over(rows, height):
    graph = tw.Graph()
    graph.output("y", graph.input("x", (rows, 32)) @ np.ones((32, 32), np.float32))
    first, *others = (schedule.block for schedule in offered(graph, cpu()))
    assert first == (height, 16, 4)
    # Stored tuning results name these.
    assert {(min(rows, each), columns, 1) for each in (2, 4, 6, 8) for columns in (8, 16)} == set(others)


@pytest.mark.parametrize(
    ("lanes", "dtype", "causal", "shape"),
    [
        (8, "float32", False, (2, 2, 37, 75, 20, 7)),
        (8, "float16", True, (4, 2, 21, 90, 16, 24)),
        (4, "float32", True, (1, 1, 70, 70, 3, 10)),
        pytest.param(16, "float32", True, (2, 1, 35, 41, 24, 17), marks=pytest.mark.full),
    ],
)
def test_buffered_attention_matches_the_reference(lanes, dtype, causal, shape):
    (heads, shared, queries, keys, depth, width), random, graph = shape, np.random.default_rng(1), tw.Graph()
    shapes = {"q": (1, heads, queries, depth), "k": (1, shared, keys, depth), "v": (1, shared, keys, width)}
    feeds = {name: random.standard_normal(each).astype(dtype) for name, each in shapes.items()}
    feeds["bias"] = random.standard_normal((queries, keys)).astype(dtype)
    # The last query sees no key in the first tiles.
    feeds["bias"][-1, :-3] = -np.inf
    graph.output("y", tw.attention(*(graph.input(name, x.shape, dtype) for name, x in feeds.items()), causal=causal))
    device, want = cpu(lanes), tw.reference(graph, feeds)["y"]
    schedules = offered(graph, device)
    assert [schedule.kind for schedule in schedules] == ["buffered", "buffered", "streamed"]
    for schedule in schedules[:2]:
        got = compiled(graph, device, schedule).run(feeds)["y"]
        assert relative_error(got, want) < (1e-3 if dtype == "float16" else 1e-6), schedule
