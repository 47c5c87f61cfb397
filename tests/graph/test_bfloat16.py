"""bfloat16 lies in 16 bits, and is computed in 32."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tileweld as tw
from support.onnx_cases import model, node, relative_error


def normal(*shape, scale=1.0):
    return (np.random.default_rng(shape).normal(size=shape) * scale).astype(bfloat16)


def test_every_value_is_read_and_every_tie_rounds_to_even(backend):
    every = np.arange(2**16, dtype=np.uint32) << 16
    floats = np.concatenate([every + low for low in (0, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(np.float32)[:-3]
    graph = tw.Graph()
    graph.output("wide", tw.cast(graph.input("x", (2**16,), "bfloat16"), "float32"))
    graph.output("narrow", narrow := tw.cast(graph.input("f", floats.shape), "bfloat16"))
    graph.output("back", tw.cast(narrow, "float32"))
    got = tw.compile(graph, backend).run({"x": np.arange(2**16, dtype=np.uint16).view(bfloat16), "f": floats})
    with np.errstate(invalid="ignore"):
        want = floats.astype(bfloat16).astype(np.float32)
    assert got["narrow"].dtype == bfloat16
    np.testing.assert_array_equal(got["wide"], every.view(np.float32))
    np.testing.assert_array_equal(got["narrow"].astype(np.float32), want)
    np.testing.assert_array_equal(got["back"], want)


def block(dtype, length):
    graph = tw.Graph()
    x = graph.input("x", (1, length, 64), dtype)
    weights = [graph.constant(normal(64, 3 * 64 + at, scale=0.2)[:, :192], dtype) for at in range(2)]
    q, k, v = (
        tw.permute(tw.reshape(part, (1, length, 2, 32)), (0, 2, 1, 3))
        for part in tw.split(tw.layer_norm(x) @ weights[0], 3, 2)
    )
    y = x + tw.reshape(tw.permute(tw.attention(q, k, v, causal=True), (0, 2, 1, 3)), x.shape)
    image = tw.reshape(tw.gelu(tw.rms_norm(y) @ weights[1]), (1, length, 12, 16))
    graph.output("y", tw.conv2d(image, graph.constant(normal(5, 3, 3, 16, scale=0.1), dtype), padding=1))
    return graph


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_model_is_stored_and_fused_as_in_float16(backend, precision):
    feeds = {"x": normal(1, 37, 64)}
    program = tw.compile(block("bfloat16", 37), backend, precision=precision)
    got = program.run(feeds)["y"]
    assert got.dtype == bfloat16
    assert relative_error(got.astype(np.float32), tw.reference(block("float32", 37), feeds)["y"]) < 1e-2
    twin = tw.compile(block("float16", 37), backend)
    assert program.memory.weights <= twin.memory.weights + 256 and program.memory.inputs == twin.memory.inputs
    assert precision or (program.memory, len(program.kernels)) == (twin.memory, len(twin.kernels))


def test_its_range_is_float32_s():
    graph, x, w = tw.Graph(), normal(9, 33, scale=1e20), normal(33, 7, scale=1e-30)
    graph.output("y", tw.relu(graph.input("x", x.shape, "bfloat16") @ w) @ graph.constant(w.T, "bfloat16") * 1e30)
    w, x64 = w.astype(np.float64), x.astype(np.float64)
    got = tw.compile(graph, "vulkan-direct").run({"x": x * bfloat16(1e10)})["y"].astype(np.float64)
    assert relative_error(got, np.maximum(x64 * 1e10 @ w, 0) @ w.T * 1e30) < 2e-2


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_cache_grows_on_the_device(precision):
    graph, past = tw.Graph(), tw.Dim("past", max=1000)
    rows = tw.concat([graph.input("rows", (past, 3), "bfloat16"), graph.input("new", (1, 3), "bfloat16") * 2])
    graph.output("rows", rows), graph.output("total", tw.sum(tw.cast(rows, "float32"), 0))
    program, new = tw.compile(graph, "vulkan-direct", precision=precision), normal(5, 1, 3)
    state = {"rows": program.device.upload(np.empty((0, 3), bfloat16))}
    for each in new:
        state = program.run({"rows": state["rows"], "new": each}, to_host=False)
    assert state["rows"].dtype == bfloat16
    np.testing.assert_array_equal(state["rows"].numpy().astype(np.float32), new[:, 0].astype(np.float32) * 2)
    np.testing.assert_allclose(state["total"].numpy(), 2 * new.astype(np.float64).sum((0, 1)), 1e-6)


def test_an_onnx_model_s_weights_stay_in_16_bits():
    x, w = normal(3, 256), normal(256, 512)
    program = tw.load(model([node("MatMul", "x w")], {"x": x}, {"w": w}), "vulkan-direct").specialize()
    assert program.memory.weights == w.nbytes
    assert relative_error(program.run({"x": x})["y"].astype(np.float32), x.astype(float) @ w.astype(float)) < 4e-3


def test_a_graph_without_it_does_not_import_ml_dtypes():
    script = """if True:
        import sys, tileweld as tw
        graph = tw.Graph()
        graph.output("y", tw.softmax(tw.cast(graph.input("x", (3,), "int64"), "float16")))
        program = tw.compile(graph, "vulkan-direct")
        program.run({"x": program.device.upload([1, 2, 3])})
        assert "ml_dtypes" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
