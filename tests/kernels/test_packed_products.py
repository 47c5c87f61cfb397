"""Every schedule for a few rows times packed weights, or for a row with a norm, against NumPy in float64."""

from dataclasses import replace

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import relative_error
from tileweld import kernels
from tileweld.conformance.switches import switched
from tileweld.model.programs import program_of
from tileweld.plugin import FragmentShape

STRIDES = pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.full)])


def packed(graph, random, lines, depth, bits=4, block=32, zero_type="uint8"):
    """A right operand, and its values."""
    codes = random.integers(0, 2**bits, (lines, depth))
    scales = random.standard_normal((lines, depth // block), np.float32)
    zeros = random.uniform(-128 * (zero_type != "uint8"), 127, scales.shape).astype(zero_type)
    words = (codes.reshape(lines, -1, 32 // bits) << np.arange(0, 32, bits)).sum(2).astype(np.uint32).view(np.int32)
    values = (codes - zeros.repeat(block, 1)) * scales.repeat(block, 1).astype(np.float64)
    return tw.permute(tw.dequantize_blocks(graph.constant(words), scales, zeros, bits), (1, 0)), values.T


def halves(graph, random, lines, depth):
    values = random.standard_normal((depth, lines)).astype(np.float16)
    return tw.cast(graph.constant(values), "float32"), values.astype(np.float64)


def check_schedules(graph, x, wanted, stride, **stated):
    """Gives the default schedule of the graph's one kernel."""
    device = tw.devices("vulkan-direct")[0]
    # These loops are far shorter than lavapipe's limit.
    capabilities = replace(switched(device.capabilities, "gpu+no-fragments"), max_iterations=0, **stated)
    device, offered, number = device.with_capabilities(capabilities), [], 0

    def scheduler(plan, device):
        (group,) = plan.groups
        offered[:] = kernels.schedules(group.body, device.capabilities)
        return [offered[number]]

    while number < max(1, len(offered)):
        got = program_of(graph, device, scheduler=scheduler).run({"x": x})
        for name, want in wanted.items():
            assert relative_error(got[name], want) < 1e-6, offered[number]
        number += stride
    return offered[0]


@pytest.mark.parametrize(
    ("bits", "rows", "depth", "block", "zero_type", "staged"),
    [
        (4, 1, 352, 32, "uint8", True),
        (4, 3, 120, 24, "int8", True),
        (8, 2, 176, 16, "int8", True),
        (2, 1, 192, 64, "float32", False),
    ],
)
@STRIDES
def test_schedules_agree(bits, rows, depth, block, zero_type, staged, stride):
    random, graph = np.random.default_rng(depth), tw.Graph()
    x = random.standard_normal((rows, depth), np.float32)
    matrix, values = packed(graph, random, 13, depth, bits, block, zero_type)
    graph.output("y", graph.input("x", x.shape) @ matrix)
    assert bool(check_schedules(graph, x, {"y": x @ values}, stride).tile) == staged


@pytest.mark.parametrize(("weights", "depth"), [(packed, 352), (packed, 2400), (halves, 200), (halves, 1096)])
@STRIDES
def test_products_share_a_row_and_its_norm(weights, depth, stride):
    random, graph = np.random.default_rng(depth), tw.Graph()
    x, gain = random.standard_normal((2, 1, depth), np.float32)
    row = tw.rms_norm(graph.input("x", x.shape), gain[0], epsilon=1e-5)
    exact = x / np.sqrt(np.mean(np.square(x, dtype=np.float64)) + 1e-5) * gain
    (gate, a), (up, b), (other, c) = (weights(graph, random, lines, depth) for lines in (37, 37, 11))
    graph.output("y", (row @ gate) * (row @ up))
    graph.output("z", row @ other)
    wanted = {"y": (exact @ a) * (exact @ b), "z": exact @ c}
    # Only GPUs with matrix units fold a norm into its products, though these schedules use none.
    assert check_schedules(graph, x, wanted, stride, fragments=(FragmentShape("f16", 16, 16, 16),)).tile
