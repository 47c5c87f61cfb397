"""The onnx package's node tests, and small models of our own."""

import functools
import warnings

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from tileweld.dtypes import is_float
from tileweld.frontends.onnx.types import NAMES


@functools.cache
def node_cases():
    """By name: all those of the standard domain whose inputs and outputs are number tensors, training apart."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return {
        case.name: case
        for case in cases
        if all(not node.domain for node in case.model.graph.node)
        and all(v.type.tensor_type.elem_type in NAMES for v in (*case.model.graph.input, *case.model.graph.output))
        and not case.name.startswith("test_training_")
    }


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def feeds_of(case):
    return {v.name: _array(value) for v, value in zip(case.model.graph.input, case.data_sets[0][0], strict=True)}


def expected_of(case):
    return {v.name: _array(value) for v, value in zip(case.model.graph.output, case.data_sets[0][1], strict=True)}


def compare(case, outputs, exact_types=True):
    for name, want in expected_of(case).items():
        got, what = outputs[name], f"{case.name}: {name}"
        assert got.shape == want.shape, what
        assert got.dtype == want.dtype or (not exact_types and is_float(got.dtype) and is_float(want.dtype)), what
        if is_float(want.dtype):
            # The rule of the onnx package's own runner.
            rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
            got, want = got.astype(want.dtype).astype(np.float64), want.astype(np.float64)
            np.testing.assert_allclose(got, want, rtol, case.atol, err_msg=what)
        else:
            np.testing.assert_array_equal(got, want, err_msg=what)


def node(op_type, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and "_" is an input that is left out."""
    return helper.make_node(op_type, [name.strip("_") for name in inputs.split()], outputs.split(), **attributes)


def model(nodes, inputs, constants=None, outputs="y", opset=17, **opsets):
    """An input is an array, or a type and a shape. Outputs are declared without types."""

    def declare(name, value):
        dtype, shape = value if isinstance(value, tuple) else (value.dtype, value.shape)
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, value) for name, value in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )
    imports = [helper.make_opsetid(domain, version) for domain, version in {"": opset, **opsets}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def onnxruntime_run(source, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Without VNNI, its products of uint8 and int8 otherwise saturate at 16 bits.
    options.add_session_config_entry("session.x64quantprecision", "1")
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def relative_error(got, want):
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)
