"""A variance over many elements is taken in pieces, in one sweep. It must lose as little as two sweeps do."""

import numpy as np
import pytest

import tileweld as tw
from support.gpus import LARGE
from support.onnx_cases import relative_error
from tileweld import fusion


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
    plan = fusion.plan(normalized((2, 32, 4, 2**14), (2, 3), "float16").computation(), LARGE)
    assert max(edge.size for group in plan.groups[:-1] for edge in group.writes) == 2**15
