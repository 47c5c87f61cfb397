"""Every schedule for a few rows times packed weights, or for a row with a norm, against NumPy in float64."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import tileweld as tw
from support.gpus import LARGE
from support.onnx_cases import relative_error
from tileweld import fusion, kernels
from tileweld.block_formats import GGUF_FORMATS
from tileweld.conformance.switches import switched
from tileweld.model.programs import program_of
from tileweld.plugin import FragmentShape

STRIDES = pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.full)])


def packed(graph, random, lines, depth, bits=4, block=32, zero_type="uint8"):
    """A right operand, and its values."""
    codes = random.integers(0, 2**bits, (lines, depth))
    scales = random.standard_normal((lines, depth // block), np.float32)
    zeros = random.uniform(-128 * (zero_type != "uint8"), 127, scales.shape).astype(zero_type)
    words = (codes.reshape(lines, -1, 32 // bits) << np.arange(0, 32, bits)).sum(2).astype(np.uint32).view(np.int32)
    values = (codes - zeros.repeat(block, 1)) * scales.repeat(block, 1).astype(np.float64)
    return tw.permute(tw.dequantize_blocks(graph.constant(words), scales, zeros, bits), (1, 0)), values.T


def in_blocks(graph, random, lines, depth, format):
    """Of random blocks, those whose weights are of a size."""
    kind, row = gguf.GGMLQuantizationType[format], GGUF_FORMATS[format]
    blocks = random.integers(0, 256, (4000, row.nbytes), np.uint8)
    with np.errstate(all="ignore"):
        peaks = abs(gguf.dequantize(blocks, kind)).max(1)
    blocks = random.choice(blocks[(peaks > 0.1) & (peaks < 10)], lines * depth // row.weights)
    values = gguf.dequantize(blocks, kind).reshape(lines, depth).astype(np.float64)
    return tw.permute(tw.decode_blocks(graph.constant(blocks), format, values.shape), (1, 0)), values.T


def halves(graph, random, lines, depth):
    values = random.standard_normal((depth, lines)).astype(np.float16)
    return tw.cast(graph.constant(values), "float32"), values.astype(np.float64)


def check_schedules(graph, x, wanted, stride, precision=None, **stated):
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
        got = program_of(graph, device, precision=precision, scheduler=scheduler).run({"x": x})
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
        (2, 1, 192, 64, "float32", True),
        (2, 1, 48, 16, "uint8", False),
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


@pytest.mark.parametrize(
    ("formats", "rows", "memory", "precision"),
    [
        (("Q6_K",), 1, 32 << 10, "float16"),
        (("Q4_K",), 2, 8 << 10, "float32"),
        *(
            pytest.param(formats, 1, 32 << 10, precision, marks=pytest.mark.full)
            for formats in (("Q4_K", "Q6_K"), *zip(GGUF_FORMATS))
            for precision in ("float32", "float16")
        ),
    ],
)
@pytest.mark.parametrize("stride", [100, pytest.param(7, marks=pytest.mark.full)])
def test_block_formats_are_streamed(formats, rows, memory, precision, stride):
    """The depth is ragged, and the smaller memory holds only part of it."""
    random, graph = np.random.default_rng(rows), tw.Graph()
    x, wanted = random.standard_normal((rows, 15 * 256), np.float32), {}
    given = graph.input("x", x.shape)
    for format in formats:
        matrix, values = in_blocks(graph, random, 45, x.shape[1], format)
        graph.output(format, given @ matrix)
        wanted[format] = x @ values
    assert check_schedules(graph, x, wanted, stride, precision, workgroup_memory=memory).kind == "streamed"


def test_a_weight_beyond_float16_is_caught(caplog):
    """Matrix units round the decoded weights, and the check sees only their scales."""
    random, graph = np.random.default_rng(0), tw.Graph()
    weights, x = random.standard_normal((2, 32, 64), np.float32)
    weights[21, 40] = -70000
    blocks = gguf.quantize(weights, kind := gguf.GGMLQuantizationType.Q8_0)
    graph.output(
        "y", graph.input("x", x.shape) @ tw.permute(tw.decode_blocks(graph.constant(blocks), "Q8_0", x.shape), (1, 0))
    )
    got = tw.compile(graph, device=on_matrix_units(), precision="float16", cache=False).run({"x": x})["y"]
    assert relative_error(got, x.astype(np.float64) @ gguf.dequantize(blocks, kind).T) < 1e-6
    assert "overflowed" in caplog.text


@pytest.mark.parametrize(("rows", "kinds"), [(40, ["fragments"]), (512, ["map", "squads"])])
def test_weights_are_unpacked_for_warpgroups_only_where_many_rows_share_them(rows, kinds):
    graph, capabilities = tw.Graph(), replace(LARGE, squad_memory=227 << 10, unit_memory=228 << 10)
    matrix = tw.decode_blocks(graph.input("w", (2048 * 8 * 36,), "int32"), "Q4_K", (2048, 2048), "float16")
    graph.output("y", graph.input("x", (rows, 2048), "float16") @ tw.permute(matrix, (1, 0)))
    groups = fusion.plan(graph.computation(), capabilities).groups
    assert [kernels.default_schedule(group.body, capabilities).kind for group in groups] == kinds


def test_an_outlier_whose_weights_are_zero_leaves_its_rounded_neighbours_alone():
    random, graph = np.random.default_rng(0), tw.Graph()
    weights, x = random.standard_normal((21, 256), np.float32), random.standard_normal((1, 256), np.float32)
    weights[:, 77], x[:, 77] = 0, 30000
    blocks = gguf.quantize(weights, kind := gguf.GGMLQuantizationType.Q4_0)
    matrix = tw.decode_blocks(graph.constant(blocks), "Q4_0", weights.shape)
    graph.output("y", graph.input("x", x.shape) @ tw.permute(matrix, (1, 0)))
    device = tw.devices("vulkan-direct")[0]
    device = device.with_capabilities(replace(switched(device.capabilities, "gpu"), max_iterations=0))
    with tw.compile(graph, device=device, precision="float16", cache=False) as program:
        assert "SDot" in program.kernels[0].source
        for scale in (1, 32767 / 30000, 2.0**-60):  # The second leaves the outlier just below a power of two.
            want = (scaled := x * np.float32(scale)).astype(np.float64) @ gguf.dequantize(blocks, kind).T
            assert relative_error(program.run({"x": scaled})["y"], want) < 2e-3
        x[:, 5] = np.nan
        assert np.isnan(program.run({"x": x})["y"]).all()


def on_matrix_units():
    device = tw.devices("vulkan-direct")[0]
    if not device.capabilities.fragments:
        pytest.skip("The device has no matrix units")
    return device.with_capabilities(switched(device.capabilities, "gpu"))


@pytest.mark.full
@pytest.mark.parametrize(("faint", "is_caught"), [(64, True), (32, False)])
def test_a_line_of_packed_weights_is_too_faint_only_if_all_of_it_is(faint, is_caught, caplog):
    random, graph = np.random.default_rng(0), tw.Graph()
    weights, x = random.standard_normal((2, 32, 64), np.float32)
    weights[21, :faint] *= 1e-5
    weights[21, :4] = 0
    blocks = gguf.quantize(weights, kind := gguf.GGMLQuantizationType.Q8_0)
    feeds = {"x": x, "w": blocks.ravel().view(np.int32)}
    matrix = tw.decode_blocks(graph.input("w", feeds["w"].shape, "int32"), "Q8_0", x.shape)
    graph.output("y", graph.input("x", x.shape) @ tw.permute(matrix, (1, 0)))
    got = tw.compile(graph, device=on_matrix_units(), precision="float16", cache=False).run(feeds)["y"]
    want = x.astype(np.float64) @ gguf.dequantize(blocks, kind).T
    assert relative_error(got[:, 21], want[:, 21]) < 1e-3
    assert ("repeated" in caplog.text) == is_caught


@pytest.mark.full
def test_packed_products_of_the_same_many_rows_share_a_kernel():
    random, graph = np.random.default_rng(0), tw.Graph()
    x, wanted = random.standard_normal((37, 256), np.float32), {}
    given = graph.input("x", x.shape)
    for format, lines in (("Q4_K", 72), ("Q6_K", 20), ("Q8_0", 9)):
        matrix, values = in_blocks(graph, random, lines, x.shape[1], format)
        graph.output(format, given @ matrix)
        wanted[format] = x @ values
    program = tw.compile(graph, device=on_matrix_units(), precision="float16", cache=False)
    assert len(program.kernels) == 1
    for name, got in program.run({"x": x}).items():
        assert relative_error(got, wanted[name]) < 1e-3
