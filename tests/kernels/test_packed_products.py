"""Every schedule for a few rows times packed weights, against NumPy in float64."""

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import relative_error
from tileweld import kernels
from tileweld.compiler import driver
from tileweld.conformance.switches import switched


@pytest.mark.parametrize(
    ("bits", "rows", "depth", "block", "zero_type"),
    [(4, 1, 352, 32, "uint8"), (4, 3, 120, 24, "int8"), (8, 2, 176, 16, "int8"), (2, 1, 192, 64, "float32")],
)
@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.full)])
def test_schedules_agree(bits, rows, depth, block, zero_type, stride):
    random, device = np.random.default_rng(depth), tw.devices("vulkan-direct")[0]
    device = device.with_capabilities(switched(device.capabilities, "gpu+no-fragments"))
    codes, x = random.integers(0, 2**bits, (13, depth)), random.standard_normal((rows, depth), np.float32)
    scales = random.standard_normal((13, depth // block), np.float32)
    zeros = random.uniform(-128 * (zero_type != "uint8"), 127, scales.shape).astype(zero_type)
    words = (codes.reshape(13, -1, 32 // bits) << np.arange(0, 32, bits)).sum(2).astype(np.uint32).view(np.int32)
    want = x @ ((codes - zeros.repeat(block, 1)) * scales.repeat(block, 1).astype(np.float64)).T
    graph = tw.Graph()
    matrix = tw.dequantize_blocks(graph.constant(words), scales, zeros, bits)
    graph.output("y", graph.input("x", x.shape) @ tw.permute(matrix, (1, 0)))
    offered = []

    def scheduler(plan, device):
        (group,) = plan.groups
        offered[:] = kernels.schedules(group.body, device.capabilities)
        return [offered[number]]

    number = 0
    while number < max(1, len(offered)):
        got = driver.compile(graph, device, scheduler=scheduler).run({"x": x})["y"]
        assert relative_error(got, want) < 1e-6, offered[number]
        number += stride
