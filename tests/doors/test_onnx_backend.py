"""ONNX's standard backend interface, by ONNX's own runner too."""

import unittest
import warnings

import numpy as np
import onnx.backend.test
import pytest

import tileweld as tw
from support.onnx_cases import model, node
from tileweld import onnx_backend

X, Y = np.float32([[1, -2, 3], [-4, 5, 6]]), np.float32([7, 8, 10])
MODEL = model([node("Sub", "x y", "a.b"), node("ArgMax", "x", "top")], {"x": X, "y": Y}, outputs="a.b top")


def test_a_prepared_model_takes_a_list_or_a_dict(backend):
    prepared = onnx_backend.prepare(MODEL, backend=backend)
    for inputs in ([X, Y], {"y": Y, "x": X}):
        difference, top = outputs = prepared.run(inputs)
        np.testing.assert_array_equal(difference, X - Y, strict=True)
        np.testing.assert_array_equal(top, np.int64([[0, 1, 1]]), strict=True)
        assert outputs["a.b"] is outputs[0] and outputs.top is top
    with pytest.raises(tw.InputError, match="takes 2: x, y"):
        prepared.run(X)


def test_one_model_or_one_node():
    np.testing.assert_array_equal(onnx_backend.run_model(MODEL, [X, Y])[0], X - Y)
    np.testing.assert_array_equal(onnx_backend.run_node(node("Clip", "x _ most"), [X, Y[0] / 2])[0], X.clip(None, 3.5))
    (old,) = onnx_backend.run_node(node("Squeeze", "x", axes=[0]), X[None].astype(np.int64), opset_version=11)
    np.testing.assert_array_equal(old, X.astype(np.int64), strict=True)


def test_what_it_supports():
    has_gpu = any(not device.software for device in tw.devices())
    answers = map(onnx_backend.supports_device, ("CPU", "CUDA", "CUDA:99", "TPU"))
    assert list(answers) == [True, has_gpu, False, False]
    assert onnx_backend.is_compatible(MODEL)
    assert not onnx_backend.is_compatible(model([node("StringNormalizer", "x")], {"x": X}))
    with pytest.raises(tw.TileweldError, match="no GPU number 99"):
        onnx_backend.prepare(MODEL, "CUDA:99")


@pytest.mark.full
def test_onnx_s_own_runner(monkeypatch):
    monkeypatch.setenv("TILEWELD_BACKEND", "vulkan-direct")
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = onnx.backend.test.BackendTest(onnx_backend, __name__).test_cases["OnnxBackendNodeModelTest"]
    names = [name for name in dir(cases) if name.startswith(("test_gemm", "test_top_k", "test_if_cpu", "test_nonzero"))]
    result = unittest.TestResult()
    unittest.TestSuite(cases(name) for name in names if name.endswith("_cpu")).run(result)
    assert result.testsRun > 15 and not (result.errors or result.failures or result.skipped)
