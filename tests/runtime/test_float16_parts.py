"""Float16's promise holds for each row, column and channel, and parts that don't matter cost nothing."""

import numpy as np
import pytest

import tileweld as tw
from support.gpus import LARGE
from support.sweeps import always_on
from tileweld import fusion
from tileweld.compiler import driver
from tileweld.conformance.switches import switched
from tileweld.fusion.body import Underflow

pytestmark = pytest.mark.usefixtures("cache_dir")


class Maker:
    def __init__(self):
        self.random, self.graph, self.feeds = np.random.default_rng(0), tw.Graph(), {}

    def values(self, *shape):
        return self.random.standard_normal(shape)

    def weights(self, rows=64, columns=64):
        return self.values(rows, columns) / rows**0.5

    def filters(self, outputs=16, inputs=16):
        return self.values(outputs, 3, 3, inputs) / (9 * inputs) ** 0.5

    def input(self, values):
        values = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        self.feeds[name := f"x{len(self.feeds)}"] = values
        return self.graph.input(name, values.shape, values.dtype)

    def layers(self, x):
        return tw.relu(x @ self.weights()) @ self.weights()

    def convolutions(self, x):
        return tw.conv2d(tw.relu(tw.conv2d(x, self.filters(), padding=1)), self.filters(), padding=1)


def sizes(count, where, size, others=1):
    found = np.full(count, others, np.float64)
    found[where] = size
    return found


def large_features(m, size, where=slice(32), before=lambda x: x):
    scale = sizes(64, where, size)
    return before(m.input(m.values(40, 64) * scale)) @ (m.weights() / scale[:, None]) + m.values(64)


def large_channels(m):
    scale = sizes(16, slice(3), 1e7)
    return tw.conv2d(m.input(m.values(2, 6, 6, 16) * scale), m.filters() / scale, padding=1)


def hidden_channels(m, size, bias=0):
    scale = sizes(64, slice(5, 25), size)
    hidden = tw.relu(m.input(m.values(40, 64)) @ (m.weights() * scale) + bias * m.values(64) * scale)
    return hidden @ (m.weights() / scale[:, None])


def hidden_image_channels(m, groups):
    scale = sizes(16, slice(2, 7), 1e-7)
    hidden = tw.conv2d(m.input(m.values(2, 6, 6, 16)), m.filters() * scale[:, None, None, None], padding=1)
    if groups:
        hidden = tw.conv2d(hidden, m.filters(16, 1), padding=1, groups=16)
    return tw.conv2d(hidden, m.filters() / scale, padding=1)


def scaled_channels(m):
    scale = sizes(64, slice(5, 25), 1e-7)
    return (tw.relu(m.input(m.values(40, 64)) @ m.weights()) * scale) @ (m.weights() / scale[:, None] * 1e-3)


def shut_channels(m, gate, bias, gain):
    hidden = gate(m.input(m.values(40, 64)) @ m.weights() + sizes(64, slice(32), bias, 0))
    return hidden @ (m.weights() * sizes(64, slice(32), gain)[:, None])


def table_row(m):
    table = m.graph.constant(m.values(300, 64) * sizes(300, 211, 1e-8)[:, None])
    return m.layers(tw.gather(table, m.input(np.arange(200, 240)), 0))


def both_given(m):
    scale = sizes(64, slice(7, 30), 1e4, 1e-3)
    return m.input(m.values(40, 64) * scale) @ m.input(m.values(64, 48) * 1e-3 / scale[:, None])


def one_row(m, others, row=301):
    return m.input(m.values(512, 64) * sizes(512, row, 1e-8, others)[:, None])


def one_element(m):
    return m.layers(m.input(sizes(512 * 64, 301 * 64 + 59, 1e-8, 0).reshape(512, 64)))


def row_under_a_bias(m):
    """The bias is no protection where later weights are large."""
    hidden = tw.relu(m.input(m.values(40, 64) * sizes(40, 33, 1e-7)[:, None]) @ m.weights())
    return hidden @ (m.weights() * 1e4) + m.values(64) * 1e-4


GRAPHS = {
    "features near 1e6": lambda m: large_features(m, 1e6),
    "features near 1e8": lambda m: large_features(m, 1e8),
    "one feature near 1e8": lambda m: large_features(m, 1e8, 41),
    "large features behind a diagonal": lambda m: large_features(m, 1e8, before=lambda x: x @ np.eye(64)),
    "tiny features": lambda m: large_features(m, 1e-7),
    "large channels": large_channels,
    "tiny hidden channels": lambda m: hidden_channels(m, 1e-7),
    "tiny hidden channels with a bias": lambda m: hidden_channels(m, 1e-7, 1),
    "large hidden channels": lambda m: hidden_channels(m, 1e7),
    "tiny channels of an image": lambda m: hidden_image_channels(m, False),
    "tiny channels through a depthwise convolution": lambda m: hidden_image_channels(m, True),
    "channels scaled down and up": scaled_channels,
    "a tiny column of results": lambda m: m.layers(m.input(m.values(40, 64))) @ (m.weights() * sizes(64, 9, 1e-8)),
    "channels that a bias shuts in a sigmoid": lambda m: shut_channels(m, tw.sigmoid, -17, 1e7),
    "in a softplus": lambda m: shut_channels(m, tw.softplus, -20, 1e8),
    "in a swish": lambda m: shut_channels(m, tw.swish, -20, 1e7),
    "behind a negation": lambda m: shut_channels(m, lambda x: tw.exp(-x), 17, 1e7),
    "a tiny row of a table": table_row,
    "two uneven inputs": both_given,
    "a tiny row among zeros": lambda m: m.layers(one_row(m, 0)),
    "a tiny row among others": lambda m: m.layers(one_row(m, 1)),
    "a tiny last row before a norm": lambda m: tw.layer_norm(m.layers(one_row(m, 1, 511)), epsilon=1e-30),
    "a tiny column on the right": lambda m: m.weights() @ tw.relu(m.weights() @ tw.permute(one_row(m, 1), (1, 0))),
    "one tiny element among zeros": one_element,
    "a tiny row under a bias": row_under_a_bias,
    "a tiny image": lambda m: m.convolutions(m.input(m.values(3, 6, 6, 16) * sizes(3, 1, 1e-8)[:, None, None, None])),
    "a gate that shuts a row": lambda m: m.layers(
        m.layers(m.input(m.values(40, 64))) * tw.sigmoid(m.input(sizes(40, 17, -18)[:, None]))
    ),
}


def compiled(graph, backend, switch):
    device = tw.devices(backend)[0]
    return tw.compile(
        graph, device=device.with_capabilities(switched(device.capabilities, switch)), precision="float16"
    )


def assert_each_line_is_close(got, want):
    got, want = (each.reshape(-1, each.shape[-1]).astype(np.float64) for each in (got, want))
    # A column with one value may be a sum that cancels, which ordinary rounding spoils.
    for axis in (1, 0) if want.any(1).sum() > 1 else (1,):
        assert (np.linalg.norm(got - want, axis=axis) <= 0.005 * np.linalg.norm(want, axis=axis)).all()


@always_on("vulkan-direct")
@pytest.mark.parametrize("switch", ["gpu", pytest.param("native", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_tiny_part_that_matters_is_right(backend, switch, name):
    m = Maker()
    m.graph.output("y", GRAPHS[name](m))
    got = compiled(m.graph, backend, switch).run(m.feeds)["y"]
    assert_each_line_is_close(got, tw.reference(m.graph, m.feeds)["y"])


@pytest.mark.parametrize("rows", [7, 19])
def test_a_tiny_row_is_found_up_to_a_live_length_and_not_past_it(caplog, rows):
    m = Maker()
    a, b, x = m.weights(), m.weights(), m.values(rows, 64).astype(np.float32)
    # A host's array is padded with zeros, which makes the rows past the length tiny.
    m.graph.output("y", tw.relu((m.graph.input("x", (tw.Dim("n", 30), 64)) + 1e-9) @ a) @ b)
    program = tw.compile(m.graph, "vulkan-direct", precision="float16")
    for count in (0, 1):
        assert_each_line_is_close(program.run({"x": x})["y"], np.maximum((x + np.float64(1e-9)) @ a, 0) @ b)
        assert sum("too small" in record.getMessage() for record in caplog.records) == count
        x[-1] *= 1e-8


@pytest.mark.parametrize("activation", [tw.relu, lambda x: tw.gelu(4 * x)])
def test_zeros_and_stray_tiny_values_raise_no_alarm(caplog, activation):
    m = Maker()
    x = m.values(512, 64) * (m.random.random((512, 1)) < 0.7) * np.where(m.random.random((512, 64)) < 0.3, 1e-9, 1)
    m.graph.output("y", activation(m.input(x) @ m.weights()) @ m.weights())
    program = compiled(m.graph, "vulkan-direct", "gpu")
    assert_each_line_is_close(program.run(m.feeds)["y"], tw.reference(m.graph, m.feeds)["y"])
    assert any(
        isinstance(guard, Underflow) for group in driver.plan_of(program).groups for guard in group.body.range_checks
    )
    assert program._widening.compilation.revision == 0 and "too small" not in caplog.text


def test_dead_channels_keep_float16_and_need_no_guard():
    m, alive = Maker(), sizes(16, [3, 4, 11], [1e-7, 1e-12, 1e-30])
    x = tw.conv2d(m.input(m.values(1, 8, 8, 16)), m.filters() * alive[:, None, None, None]) + m.values(16) * alive
    for _ in range(12):
        filters = m.filters() * alive * alive[:, None, None, None]
        x = tw.relu(x + tw.conv2d(x, filters, padding=1) + m.values(16) * alive)
    m.graph.output("y", tw.conv2d(x, m.filters() * alive) + m.values(16))
    groups = fusion.plan(m.graph.computation(), LARGE, precision="float16").groups
    assert all(group.body.half and not group.wide for group in groups)
    assert not any(isinstance(guard, Underflow) for group in groups for guard in group.body.range_checks)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("order", "CF")
def test_a_constant_is_measured_in_full(dtype, order):
    values = np.zeros((700, 500), dtype, order)
    values[3, 7], values[698, 1], values[350, 499], values[5, 5] = -3, 2.0**-20, np.inf, np.nan
    extent = tw.graph.primitives.Constant(values).extent
    assert extent[:3] == (-3, np.inf, 3) and extent.typical == pytest.approx(3 / values.size**0.5)
    finite = np.abs(np.nan_to_num(values, posinf=0))
    assert [line.tolist() for line in extent.lines] == [finite.max(1).tolist(), finite.max(0).tolist()]
