"""A model as bytes: ONNX's own, and a pickled Model."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper

import tileweld as tw
from support.onnx_cases import model, node
from tileweld.frontends.onnx.converters import CONVERTERS

WEIGHTS = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)
X = np.random.default_rng(1).standard_normal((7, 3)).astype(np.float32)
PRODUCT = model([node("MatMul", "x w")], {"x": ("float32", ["batch", 3])}, {"w": WEIGHTS})


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_loading_bytes(kind):
    got = tw.load(kind(PRODUCT.SerializeToString())).run({"x": X})["y"]
    np.testing.assert_allclose(got, X.astype(float) @ WEIGHTS, atol=1e-5)


def test_bad_bytes():
    for data, message in ((b"", "The data is empty"), (PRODUCT.SerializeToString()[:40], "The data is truncated")):
        with pytest.raises(tw.ModelError, match=message):
            tw.load(data)


def test_a_model_compiles_in_the_process_where_it_lands():
    """It has a subgraph, a cut, and an operator that ONNX defines by a function."""

    def branch(op_type):
        result = helper.make_tensor_value_info(op_type, TensorProto.FLOAT, None)
        return helper.make_graph([helper.make_node(op_type, ["m"], [op_type])], op_type, [], [result])

    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["p"]),
        helper.make_node("MeanVarianceNormalization", ["p"], ["m"], axes=[0]),
        helper.make_node("ReduceSum", ["x"], ["s"], keepdims=0),
        helper.make_node("Less", ["s", "limit"], ["c"]),
        helper.make_node("If", ["c"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")),
    ]
    loaded = tw.load(model(nodes, {"x": ("float32", ["batch", 3])}, {"w": WEIGHTS, "limit": np.float32(99)}))
    loaded.run({"x": X})
    script = "import pickle, sys; m, x = pickle.load(sys.stdin.buffer); pickle.dump(m.run(x), sys.stdout.buffer)"
    sent = pickle.dumps((loaded, {"x": X}))
    done = subprocess.run([sys.executable, "-c", script], input=sent, stdout=subprocess.PIPE, check=True)
    product = X.astype(float) @ WEIGHTS
    np.testing.assert_allclose(pickle.loads(done.stdout)["y"], (product.mean(0) - product) / product.std(0), atol=1e-4)


def test_every_converter_pickles():
    for converter in CONVERTERS.values():
        again = pickle.loads(pickle.dumps(converter))
        assert vars(again) | {"lacks": converter.lacks} == vars(converter)


def test_a_copy_keeps_the_options_and_outlives_the_original():
    device = tw.devices("vulkan-direct")[0]
    with tw.load(PRODUCT, device=device, precision="float16") as loaded:
        want = loaded.run({"x": X})["y"]
        copies = [pickle.loads(pickle.dumps(loaded)), copy.deepcopy(loaded)]
    for again in copies:
        assert again.specialize({"x": X}).device is device
        np.testing.assert_array_equal(again.run({"x": X})["y"], want)
    with pytest.raises(tw.TileweldError, match="was closed"):
        pickle.dumps(loaded)
