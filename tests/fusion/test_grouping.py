"""Which operators share a kernel. The conformance suite and the random graphs check the kernels' results."""

import itertools
import sys
from dataclasses import replace

import numpy as np
import pytest

import tileweld as tw
from support.gpus import BASELINE, LARGE
from support.random_graphs import RandomGraph
from tileweld import fusion, kernels
from tileweld.blueprint import ir

RNG = np.random.default_rng(0)


def groups(build, *shapes, capabilities=LARGE, **options):
    g = tw.Graph()

    def weights(*shape):
        return g.constant(RNG.standard_normal(shape, np.float32))

    results = build(weights, *(g.input(f"x{n}", shape, "float32") for n, shape in enumerate(shapes)))
    for n, result in enumerate(results if isinstance(results, tuple) else (results,)):
        g.output(f"y{n}", result)
    return fusion.plan(g.computation(), capabilities, **options).groups


def spelled_layer_norm(w, x, residual):
    x = x + residual
    mean = tw.mean(x, -1, keepdims=True)
    variance = tw.mean(x * x, -1, keepdims=True) - mean * mean
    return (x - mean) / tw.sqrt(variance + 1e-5) * w(24) + w(24)


def spelled_softmax(w, x):
    e = tw.exp(x - tw.max(x, 1, keepdims=True))
    return e / tw.sum(e, 1, keepdims=True)


def shared_value(w, x):
    y = tw.conv2d(x, w(8, 3, 3, 4), w(8), padding=1)
    return y, tw.relu(y) + y, tw.reshape(tw.floor(y), (-1,))


IMAGE, ROWS = (1, 6, 7, 4), (5, 24)
ONE_KERNEL = {
    "diamond": (lambda w, a, b, c, d: a * b + c * d, *[ROWS] * 4),
    "siblings": (lambda w, x: (tw.relu(x), tw.floor(x)), ROWS),
    "computed broadcast operand": (lambda w, x, a, b: x @ w(24, 8) * (a + b), ROWS, (8,), (8,)),
    "several outputs of a root": (shared_value, IMAGE),
    "views in between": (lambda w, x: tw.permute(tw.relu(tw.permute(x, (1, 0))[2:9]), (1, 0)) * 2, ROWS),
    "softmax with work around": (lambda w, x, mask: tw.softmax(x * 0.5 + mask, axis=-1) * 3, ROWS, (24,)),
    "spelled softmax": (spelled_softmax, (3, 10, 4)),
    "spelled layer norm": (spelled_layer_norm, ROWS, ROWS),
    "padding before a convolution": (
        lambda w, x: tw.conv2d(tw.pad(x, ((0, 0), (1, 2), (0, 1), (0, 0))), w(8, 3, 3, 4)),
        IMAGE,
    ),
    "prologue of a small product": (lambda w, x: tw.relu(x * 2) @ w(24, 8), ROWS),
    "bilinear resize": (lambda w, x: tw.relu(tw.resize(x, (9, 11), method="bilinear")), IMAGE),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(name):
    assert len(groups(*ONE_KERNEL[name])) == 1


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda w, x: x @ w(24, 8) @ w(8, 8), "matmul reads many elements for each result"),
        (lambda w, x: tw.permute(x @ w(24, 8), (1, 0)) + w(8, 5), "in another order"),
        (lambda w, x: x @ w(24, 1) + w(1, 4), "add broadcasts the result of matmul"),
        (lambda w, x: tw.softmax(x @ w(24, 8), axis=-1), "softmax reduces across the positions of matmul"),
    ],
)
def test_a_boundary_has_its_reason(build, reason):
    _, second = groups(build, ROWS)
    assert reason in second.reason


def test_a_residual_joins_the_later_convolution():
    def block(w, x):
        return tw.relu(tw.conv2d(x, w(8, 1, 1, 4)) + tw.conv2d(tw.relu(tw.conv2d(x, w(4, 1, 1, 4))), w(8, 1, 1, 4)))

    assert [group.ops for group in groups(block, IMAGE)][-1] == ("conv2d", "add", "relu")
    assert len(groups(block, IMAGE)) == 3


def test_without_fusion_each_operator_is_one_kernel():
    def build(w, x, addend):
        return tw.softmax(tw.permute(tw.conv2d(x, w(3, 1, 1, 4), w(3)) + addend, (0, 3, 1, 2)), axis=-1)

    unfused = groups(build, IMAGE, (7, 3), fuse=False)
    assert sorted(group.ops for group in unfused) == [("add",), ("conv2d",), ("permute",), ("softmax",)]


def test_each_input_is_loaded_once_and_only_outputs_are_stored():
    (group,) = groups(lambda w, x, y: (tw.tanh(x * y + x) * y, x - y), (64, 64), (64, 64))
    blueprint = kernels.write(group.body, kernels.default_schedule(group.body, LARGE), LARGE, group.name)
    accesses = [each.memory.slot for each in ir.walk(blueprint.body) if isinstance(each, ir.Load | ir.Store)]
    assert sorted(accesses) == [0, 1, 2, 3]


def test_layers_that_differ_only_in_their_weights_are_equal():
    first, second, third, _ = groups(lambda w, x: tw.relu(x @ w(24, 24)) @ w(24, 24) @ w(24, 24) @ w(24, 3), (4096, 24))
    assert second.body == third.body != first.body


def test_float16_precision_narrows_weights_and_intermediates_only():
    first, second = groups(lambda w, x: (x @ w(24, 8) + w(8)) @ w(8, 8), ROWS, precision="float16")
    assert (first.body.read_types, first.body.write_types) == (("float32", "float16", "float32"), ("float16",))
    assert (second.body.read_types, second.body.write_types) == (("float16", "float16"), ("float32",))


def test_a_long_reduction_is_spread_over_the_device():
    first, second = groups(lambda w, x: tw.sum(x * x), (2**22 + 1,))
    assert first.writes[0].size >= LARGE.compute_units
    assert second.writes[0].size == 1


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_choice_among_a_vocabulary_is_spread_over_a_large_device(dtype):
    x = np.random.default_rng(1).standard_normal((4, 70003)).astype(dtype)
    x[1, [5, 69000]], x[2, [40000, 70002]], x[3] = 9, np.nan, -np.inf
    found = tw.devices("vulkan-direct")[0]
    g = tw.Graph()
    g.output("y", tw.argmax(g.input("x", x.shape, dtype), 1))
    with tw.compile(g, device=found.with_capabilities(replace(found.capabilities, compute_units=132))) as program:
        assert program.run({"x": x})["y"].tolist() == x.argmax(1).tolist()
        assert len(program.kernels) == 4


def test_a_window_that_covers_the_image_is_a_reduction():
    (group,) = groups(lambda w, x: tw.max_pool(x, (6, 7)), IMAGE)
    assert kernels.default_schedule(group.body, LARGE).kind == "rows"


def test_a_tensor_beyond_the_buffer_limit_is_refused():
    with pytest.raises(tw.LimitError, match="hold at most 256"):
        groups(lambda w, x: x + 1, ROWS, capabilities=replace(LARGE, max_buffer_bytes=256))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("capabilities", [BASELINE, LARGE], ids=["four-buffers", "large"])
def test_any_plan_can_run_in_its_order_within_the_limits(capabilities, fuse):
    for seed in range(120):
        plan = fusion.plan(RandomGraph(seed, steps=24).graph.computation(), capabilities, fuse=fuse)
        written = set()
        for group in plan.groups:
            assert len(group.slots) <= capabilities.max_buffers, seed
            assert all(each in written or each.constant or each in plan.inputs.values() for each in group.reads), seed
            assert group.writes and written.isdisjoint(group.writes), seed
            written.update(group.writes)
        assert all(result in written for result in plan.results if result.size), seed


def test_a_chain_of_views_compiles_with_linear_work(backend):
    def work(pairs):
        g, want = tw.Graph(), (values := RNG.standard_normal((3, 5, 7, 11), np.float32))
        x = g.input("x", values.shape)
        for _ in range(pairs):
            x, want = tw.reshape(tw.permute(x, (3, 2, 1, 0)), values.shape), want.T.reshape(values.shape)
        g.output("y", x)
        events = itertools.count()
        sys.setprofile(lambda *_: next(events))
        try:
            program = tw.compile(g, backend, cache=False)
        finally:
            sys.setprofile(None)
        np.testing.assert_array_equal(program.run({"x": values})["y"], want)
        return next(events)

    work(1)
    assert work(100) < 25 * work(4)


def test_a_result_is_copied_before_later_layers_run():
    """As a forward pass gives its activations to autograd. Otherwise each would wait in a buffer until the end."""

    def layers(w, x):
        activations = [x := tw.relu(x @ w(24, 24)) for _ in range(4)]
        return *(tw.permute(each, (1, 0)) for each in activations), x @ w(24, 24)

    is_product = [group.body.root is not None for group in groups(layers, (40, 24))]
    assert is_product[:7] == [True, False] * 3 + [True]
