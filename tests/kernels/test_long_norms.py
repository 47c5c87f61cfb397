"""A variance over many elements is taken in pieces, in one sweep. It must lose as little as two sweeps do."""

import numpy as np
import pytest

import tileweld as tw
from support.gpus import LARGE
from support.onnx_cases import relative_error
from tileweld import fusion
from tileweld.conformance.switches import switched


def normalized(shape, axes, dtype="float32"):
    graph = tw.Graph()
    graph.output("y", tw.layer_norm(graph.input("x", shape, dtype), axis=axes))
    return graph


@pytest.mark.parametrize(("shape", "axes"), [((2, 5, 3, 4200), (1, 3)), ((2, 3, 150, 114), (2, 3)), ((3, 2**15), (1,))])
def test_far_means_and_outliers_cost_no_accuracy(shape, axes):
    program, noise = tw.compile(normalized(shape, axes), "vulkan-direct"), np.random.default_rng(0).normal(size=shape)
    first_is_far = noise + 1e4 * (np.arange(shape[-1]) == 0)
    for x, bound in ((noise, 1e-6), (noise + 1000, 1e-4), (first_is_far, 1e-5), (noise * 0 + 7, 0)):
        exact = (x := x.astype(np.float32)).astype(np.float64)
        want = (exact - exact.mean(axes, keepdims=True)) / np.sqrt(exact.var(axes, keepdims=True) + 1e-5)
        got = program.run({"x": x})["y"]
        assert relative_error(got, want) < bound if bound else not got.any()


def test_no_intermediate_is_as_large_as_the_input():
    plan = fusion.plan(normalized((2, 32, 4, 2**16), (2, 3), "float16").computation(), LARGE)
    assert max(edge.size for group in plan.groups[:-1] for edge in group.writes) == 2**17


@pytest.mark.parametrize("channels", [(24, 16), pytest.param((40, 56), marks=pytest.mark.full)])
def test_a_gpu_keeps_a_group_in_one_kernel_which_also_copies_a_concatenation(channels):
    random, graph, total = np.random.default_rng(1), tw.Graph(), sum(channels)
    feeds = {str(n): (random.normal(size=(2, 33, 31, n)) + 3).astype(np.float32) for n in channels}
    scale, filters = random.normal(size=(4, total // 4)), random.normal(size=(8, 1, 1, total))
    x = tw.concat([graph.input(name, x.shape, x.dtype) for name, x in feeds.items()], 3)
    graph.output(
        "y", tw.layer_norm(tw.reshape(x, (2, -1, 4, total // 4)), graph.constant(scale, "float32"), axis=(1, 3))
    )
    graph.output("z", tw.conv2d(x, graph.constant(filters, "float32")))
    device = tw.devices("vulkan-direct")[0]
    device = device.with_capabilities(switched(device.capabilities, "gpu"))
    assert len(fusion.plan(graph.computation(), LARGE).groups) == 2
    got, exact = tw.compile(graph, device=device).run(feeds), np.concatenate([*feeds.values()], 3, dtype=np.float64)
    groups = exact.reshape(2, -1, 4, total // 4)
    want = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5) * scale
    assert relative_error(got["y"], want) < 1e-6 and relative_error(got["z"], exact @ filters[:, 0, 0].T) < 1e-6
