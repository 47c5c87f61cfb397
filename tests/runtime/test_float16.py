"""With precision="float16", a result is close to the float32 one, or the user is told which tensor is at fault."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import relative_error
from support.samples import script
from support.spy import spied
from tileweld.compiler import driver
from tileweld.conformance.switches import switched

pytestmark = pytest.mark.usefixtures("cache_dir")

RANDOM = np.random.default_rng(0)
A, B, X = (RANDOM.standard_normal(shape, np.float32) / 4 for shape in ((19, 24), (24, 7), (5, 19)))
LARGE = X * 1e6


def layers(rows=5):
    graph = tw.Graph()
    hidden = tw.relu(graph.input("x", (rows, 19)) @ A)
    graph.output("y", hidden @ B)
    return graph


def want(x):
    return np.maximum(x.astype(np.float64) @ A, 0) @ B


def is_right(program, x, **options):
    return relative_error(np.asarray(program.run({"x": x}, **options)["y"]), want(x)) < 2e-3


def warnings(caplog):
    found = [record.getMessage() for record in caplog.records if not hasattr(record, "device")]
    caplog.clear()
    return found


@pytest.mark.parametrize(("x", "fault"), [(LARGE, "overflowed"), (X * 1e-7, "was too small")])
@pytest.mark.parametrize("to_host", [True, False])
def test_a_run_is_mended_with_one_warning_that_names_the_tensor(backend, caplog, x, fault, to_host):
    program = tw.compile(layers(), backend, precision="float16")
    assert is_right(program, x, to_host=to_host)
    (warning,) = warnings(caplog)
    assert re.search(rf"(relu at test_float16\.py:\d+|'x' as an operand) \(kernel 0, matmul_relu\) {fault}", warning)
    assert is_right(program, x, to_host=to_host) and is_right(program, X) and not warnings(caplog)


def test_values_in_range_stay_narrow_and_silent(backend, caplog, cache_dir):
    program = tw.compile(layers(), backend, precision="float16")
    assert is_right(program, X) and is_right(program, X * 1e4) and is_right(program, X * 1e-2, to_host=False)
    assert not program.run({"x": 0 * X})["y"].any()
    assert program.memory.scratch == 2 * 5 * 24 and not warnings(caplog) and not (cache_dir / "ranges").exists()


@pytest.mark.parametrize(("value", "overflows"), [(65519.996, False), (65520, True), (-65520, True), (3e38, True)])
def test_the_very_edge_of_the_range(backend, caplog, value, overflows):
    graph, x = tw.Graph(), np.ones((3, 37), np.float32)
    graph.output("y", tw.abs(graph.input("x", x.shape)) * 0.5)
    x[2, 36] = value
    graph.output("z", tw.negative(graph.inputs["x"]) * 0.5)
    got = tw.compile(graph, backend, precision="float16", fuse=False).run({"x": x})
    np.testing.assert_allclose([got["y"], got["z"]], [abs(x) / 2, -x / 2], rtol=2.0**-11)
    assert len(warnings(caplog)) == overflows


def test_the_decision_reaches_other_batch_sizes_and_later_processes(caplog, cache_dir):
    tw.compile(layers(), "vulkan-direct", precision="float16", cache=False).run({"x": LARGE})
    assert warnings(caplog) and not cache_dir.exists()
    tw.compile(layers(), "vulkan-direct", precision="float16").run({"x": LARGE})
    assert warnings(caplog)
    _, err = script("""
        from runtime.test_float16 import *
        assert is_right(tw.compile(layers(3), "vulkan-direct", precision="float16"), LARGE[:3])
    """)
    assert "float16" not in err


def test_a_damaged_or_unwritable_record_costs_only_another_warning(caplog, cache_dir):
    def run():
        assert is_right(tw.compile(layers(), "vulkan-direct", precision="float16"), LARGE)
        return warnings(caplog)

    run()
    (path,) = (cache_dir / "ranges").iterdir()
    path.write_text(path.read_text().replace('"sizes": {', '"sizes": {"0": 1, '))
    assert [len(run()), len(run())] == [1, 0]
    path.unlink()
    path.mkdir()
    assert "Can't store" in run()[0]


def test_a_result_left_on_the_device_raises_and_the_next_run_is_right(backend, caplog):
    program, follower = tw.compile(layers(), backend, precision="float16"), tw.Graph()
    follower.output("y", follower.input("x", (5, 7)) + 1)
    first, good, bad, later = (program.run({"x": x}, to_host=False)["y"] for x in (X, X, LARGE, X))
    for waiting in (bad.numpy, bad.numpy, tw.compile(follower, backend).run({"x": bad}, to_host=False)["y"].numpy):
        with pytest.raises(tw.InputError, match=r"kernel 0, matmul_relu\) overflowed float16.*Run it again"):
            waiting()
    assert all(relative_error(each.numpy(), want(X)) < 2e-3 for each in (first, good, later))
    assert is_right(program, LARGE, to_host=False) and is_right(program, LARGE, to_host=False)
    assert not warnings(caplog)


def test_a_steady_loop_on_the_device_neither_allocates_nor_records():
    spy, device = spied()
    graph = tw.Graph()
    graph.output("x", tw.tanh(tw.relu(graph.input("x", (5, 19)) @ A) @ A.T))
    program, state = tw.compile(graph, device=device, precision="float16"), {"x": X}
    for turns in (300, 100):
        before = spy.calls.copy()
        for _ in range(turns):
            state = program.run(state, to_host=False)
    assert (spy.calls - before).keys() <= {"run", "read"} and np.isfinite(state["x"].numpy()).all()


@pytest.mark.parametrize("switch", ["native", "gpu"])
def test_real_infinities_and_nans_pass_through_and_hide_no_overflow(backend, caplog, switch):
    device = tw.devices(backend)[0]
    graph, x = tw.Graph(), np.abs(RANDOM.standard_normal((40, 32), np.float32))
    w = np.abs(RANDOM.standard_normal((32, 32), np.float32))
    graph.output("y", (tw.abs(graph.input("x", x.shape)) @ w) @ w)
    options = {"device": device.with_capabilities(switched(device.capabilities, switch)), "precision": "float16"}
    program = tw.compile(graph, **options)
    x[0, 0], x[1, 5] = np.inf, np.nan
    for count in (0, 1):
        for to_host in (True, False):
            np.testing.assert_allclose(program.run({"x": x}, to_host=to_host)["y"], (x @ w) @ w, rtol=2e-3)
        assert len(warnings(caplog)) == count
        x[:, 1] = 1e5


def test_an_operand_of_matrix_units_is_watched(caplog):
    device = tw.devices("vulkan-direct")[0]
    graph, x, w = tw.Graph(), RANDOM.standard_normal((33, 48), np.float32), RANDOM.standard_normal((48, 32)) * 1e-3
    graph.output("y", graph.input("x", x.shape) @ w)
    program = tw.compile(
        graph, device=device.with_capabilities(switched(device.capabilities, "gpu")), precision="float16"
    )
    rounds = program.kernels[0].schedule.kind == "fragments"
    x[32, 47] = -1e5
    assert relative_error(program.run({"x": x})["y"], x @ w) < 2e-3
    assert ["'x' as an operand" in warning for warning in warnings(caplog)] == [True] * rounds
    assert rounds == bool(device.capabilities.fragments)


def test_overflows_that_hide_one_another_take_a_bounded_number_of_compiles(caplog):
    graph, w = tw.Graph(), np.eye(8, dtype=np.float32) * 1000
    x = graph.input("x", (2, 8))
    for layer in range(20):
        x = tw.sigmoid(tw.reshape(x @ (w + layer), (8, 2))[::-1] * 1e-7) * 200
        x = tw.reshape(x, (2, 8))
    graph.output("y", x)
    feeds, program = {"x": np.full((2, 8), 100)}, tw.compile(graph, "vulkan-direct", precision="float16")
    assert relative_error(program.run(feeds)["y"], tw.reference(graph, feeds)["y"]) < 2e-3
    assert len(warnings(caplog)) == 1 and program._widening.compilation.revision <= 8


def test_a_device_with_no_buffer_to_spare_keeps_32_bits(caplog):
    device = tw.devices("vulkan-direct")[0]
    program = tw.compile(
        layers(), device=device.with_capabilities(replace(device.capabilities, max_buffers=4)), precision="float16"
    )
    assert is_right(program, LARGE) and not warnings(caplog)
    assert "too few buffers" in driver.plan_of(program).groups[0].wide[0][1]


def test_a_tensor_that_fits_the_device_only_in_float16_is_named():
    device, graph = tw.devices("vulkan-direct")[0], tw.Graph()
    graph.output("y", graph.input("x", (200, 4)) @ A[:4] @ B[:, :2])
    small = device.with_capabilities(replace(device.capabilities, max_buffer_bytes=2 * 200 * 24))
    with pytest.raises(tw.LimitError, match=r"matmul at .* overflowed float16, and float32 doesn't fit"):
        tw.compile(graph, device=small, precision="float16").run({"x": np.full((200, 4), 1e6)})


def test_threads_share_one_mending(backend, caplog):
    program = tw.compile(layers(), backend, precision="float16")
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda turn: is_right(program, LARGE if turn % 3 == 2 else X), range(60)))
    assert len(warnings(caplog)) == 1


def test_the_planned_bytes_include_the_report():
    spy, device = spied()
    program = tw.compile(layers(), device=device, precision="float16")
    for x in (X, LARGE):
        program.run({"x": x})
        assert spy.live_bytes == program.memory.total


def test_in_a_float16_graph_explicit_casts_still_round(backend):
    graph = tw.Graph()
    x = graph.input("x", (2, 3), "float16")
    graph.output("kept", tw.sqrt(tw.mean(x * x, 1)))
    graph.output("cast", tw.sqrt(tw.cast(tw.mean(x * x, 1), "float16")))
    for fuse in (True, False):
        got = tw.compile(graph, backend, fuse=fuse).run({"x": [[300] * 3, [3] * 3]})
        assert (got["kept"].tolist(), got["cast"].tolist()) == ([300, 3], [np.inf, 3])


def scaled_graph(seed):
    """Layers of many kinds, on inputs and weights whose sizes are anywhere from 1e-6 to 1e6."""
    random, graph, feeds = np.random.default_rng(seed), tw.Graph(), {}

    def values(*shape):
        return (random.standard_normal(shape) * 10 ** random.uniform(-6, 6)).astype(np.float32)

    def operand(*shape):
        if random.random() < 0.7:
            return graph.constant(values(*shape))
        feeds[name := f"x{len(feeds)}"] = values(*shape)
        return graph.input(name, shape)

    def image(x, operator):
        return tw.reshape(operator(tw.reshape(x, (1, 2, 3, 16))), (6, 16))

    moves = [
        *[lambda x: x @ operand(16, 16)] * 5,
        lambda x: x @ tw.permute(pick(), (1, 0)) @ pick(),
        lambda x: image(x, lambda x: tw.conv2d(x, operand(16, 3, 3, 16), padding=1)),
        lambda x: image(x, lambda x: tw.max_pool(x, 3, stride=1, padding=1)),
        lambda x: x + pick(),
        lambda x: x * pick(),
        lambda x: x + operand(16),
        lambda x: x * operand(6, 1),
        lambda x: x / pick(),
        lambda x: x / tw.sqrt(tw.sum(x * x, 1, keepdims=True)),
        lambda x: x * tw.rsqrt(tw.mean(x * x, 0, keepdims=True) + 1e-6),
        lambda x: tw.log(tw.abs(x)),
        lambda x: tw.sqrt(x),
        lambda x: tw.concat([x[:, 5:], x[::-1, :5]], 1),
        *(tw.relu, tw.gelu, tw.tanh, tw.sigmoid, tw.sin, tw.softmax, tw.layer_norm),
    ]
    feeds["x"] = values(6, 16)
    pool = [graph.input("x", (6, 16))]

    def pick():
        return pool[random.integers(len(pool))]

    for _ in range(random.integers(3, 8)):
        pool.append(moves[random.integers(len(moves))](pool[-1]))
    graph.output("y", pool[-1])
    return graph, feeds


@pytest.mark.parametrize("block", [0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 6))])
def test_no_scale_of_inputs_and_weights_is_silently_non_finite(caplog, block):
    device = tw.devices("vulkan-direct")[0]
    mended = 0
    for seed in range(40 * block, 40 * block + 40):
        (graph, feeds), options = scaled_graph(seed), {"device": device, "fuse": seed % 4 > 0, "cache": False}
        finite = np.isfinite(tw.compile(graph, **options).run(feeds)["y"])
        assert np.isfinite(tw.compile(graph, precision="float16", **options).run(feeds)["y"][finite]).all(), seed
        mended += len(warnings(caplog))
    assert 0 < mended < 40


def test_an_overflow_is_told_by_an_array_that_was_prefetched():
    program = tw.compile(layers(), "vulkan-direct", precision="float16")
    assert is_right(program, X, to_host=False)
    y = program.run({"x": LARGE}, to_host=False)["y"]
    y.prefetch()
    for _ in range(2):
        with pytest.raises(tw.InputError, match="overflowed"):
            y.numpy()
    assert is_right(program, LARGE, to_host=False)


def test_what_lies_past_a_live_length_is_no_overflow(caplog):
    graph, rows = tw.Graph(), np.rint(8 * X)
    # A host's array is padded with zeros, which makes these large.
    graph.output("y", tw.relu(tw.abs(1e6 - graph.input("x", (tw.Dim("n", 30), 19))) @ A) @ B)
    program = tw.compile(graph, "vulkan-direct", precision="float16")
    assert relative_error(program.run({"x": 1e6 - rows})["y"], want(abs(rows))) < 2e-3
    assert not warnings(caplog)
