"""Float64 is exact unless `precision` narrows it."""

import copy
import pickle
import re

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import tileweld as tw
from support.onnx_cases import feeds_of, model, node, node_cases
from tileweld.cli import main

TIMES = 1.7e9 + np.array([0, 1, 2.25])
ELAPSED = model([node("ReduceMin", "t", "first"), node("Sub", "t first")], {"t": TIMES})
DOUBLE, FLOAT = TensorProto.DOUBLE, TensorProto.FLOAT


def load(source, **options):
    return tw.load(source, "vulkan-direct", **options)


def test_differences_of_times_are_exact():
    loaded = pickle.loads(pickle.dumps(load(ELAPSED)))
    got = loaded.run({"t": TIMES})["y"]
    assert got.dtype == np.float64 and got.tolist() == [0, 1, 2.25]
    with pytest.raises(tw.ModelError, match='precision="float32"'):
        loaded.specialize({"t": TIMES})


def test_a_precision_narrows_it():
    assert load(ELAPSED, precision="float32").specialize().run({"t": TIMES})["y"].tolist() == [0, 0, 0]


def test_an_array_on_the_device_keeps_its_64_bits():
    loaded = load(model([node("Add", "t t")], {"t": TIMES}))
    once = loaded.run({"t": TIMES}, to_host=False)["y"]
    assert loaded.run({"t": once})["y"].tolist() == (4 * TIMES).tolist()
    with pytest.raises(tw.InputError, match="dtype='float64'"):
        loaded.run({"t": once.device.upload(TIMES)})


def test_explain_shows_what_runs_on_the_host(tmp_path, capsys):
    onnx.save(ELAPSED, path := tmp_path / "model.onnx")
    assert main(["explain", str(path)]) == 0
    assert "Sub node 'y' runs on the host, in float64" in capsys.readouterr().out


def test_values_that_no_node_computes_in_a_run_are_exact():
    nodes = [node("Shape", "x", "n"), node("Cast", "n", "count", to=DOUBLE), node("Add", "count times", "later")]
    loaded = load(model(nodes, {"x": (np.float32, ("n",)), "t": TIMES}, {"times": TIMES}, "later times t"))
    for length in (3, 5, 6):
        got = loaded.run({"x": np.ones(length), "t": TIMES})
        assert [x.tolist() for x in got.values()] == [(TIMES + length).tolist(), TIMES.tolist(), TIMES.tolist()]


def test_positions_from_a_changing_length_are_exact():
    nodes = [
        *(node("Size", "x", "n"), node("Range", "zero n one", "steps"), node("Cast", "steps", "wide", to=DOUBLE)),
        *(
            node("Add", "wide start", "angles"),
            node("Sin", "angles", "sines"),
            node("Cast", "sines", "short", to=FLOAT),
        ),
        node("Mul", "x short"),
    ]
    loaded = load(model(nodes, {"x": (np.float32, ("n",))}, {"zero": 0, "one": 1, "start": 1.7e9}))
    for length in (3, 70, 71):
        np.testing.assert_allclose(loaded.run({"x": np.ones(length)})["y"], np.sin(1.7e9 + np.arange(length)), 0, 1e-6)


@pytest.mark.parametrize("op_type", ["Loop", "Scan", "If"])
def test_subgraphs_are_exact(op_type):
    def body(nodes, inputs, outputs):
        return helper.make_graph(
            nodes, "body", *([onnx.ValueInfoProto(name=n) for n in x.split()] for x in (inputs, outputs))
        )

    add, inputs = node("Add", "total t", "next"), {"t": TIMES}
    if op_type == "Loop":
        outer = node("Loop", "two _ t", body=body([add, node("Identity", "go", "on")], "step go total", "on next"))
    elif op_type == "Scan":
        outer = node("Scan", "t steps", body=body([add], "total step", "next"), num_scan_inputs=1)
    else:
        thrice = body([node("Add", "t t", "total"), add], "", "next")
        outer = node("If", "yes", then_branch=thrice, else_branch=body([node("Neg", "t", "minus")], "", "minus"))
    loaded = load(model([outer], inputs, {"two": 2, "steps": np.zeros(2, np.float32), "yes": True}))
    assert loaded.run(inputs)["y"].tolist() == (3 * TIMES).tolist()


@pytest.mark.parametrize(
    ("middle", "constant", "stays"),
    [
        (["Mul"], 0.75, True),
        (["Sub"], 3.0, True),
        (["Sub"], 1 + 2.0**-30, False),
        (["Add", "Sub"], 2.0**30, False),
        (["Pow"], 2.0, False),
    ],
)
def test_a_float32_that_is_widened_for_one_basic_operation_stays_on_the_device(middle, constant, stays):
    x = np.array([1, 2.1, -3.7], np.float32)
    steps = [node(op_type, f"v{at} constant", f"v{at + 1}") for at, op_type in enumerate(middle)]
    nodes = [node("Cast", "x", "v0", to=DOUBLE), *steps, node("Cast", f"v{len(middle)}", to=FLOAT)]
    source = model(nodes, {"x": x}, {"constant": constant})
    loaded = load(source)
    assert loaded.run({"x": x})["y"].tolist() == ReferenceEvaluator(source).run(None, {"x": x})[0].tolist()
    assert loaded._has_breaks != stays


def test_a_wide_integer_is_not_rounded_on_its_way():
    x = np.array([2**24 + 1, 2**40 + 1])
    assert load(model([node("Cast", "x", to=DOUBLE)], {"x": x})).run({"x": x})["y"].tolist() == x.tolist()


def test_the_order_of_close_values_is_exact():
    loaded = load(model([node("TopK", "t three", "y places")], {"t": TIMES}, {"three": [3]}, "y places"))
    assert [x.tolist() for x in loaded.run({"t": TIMES}).values()] == [TIMES[::-1].tolist(), [2, 1, 0]]


def widened(case):
    """The case with float64 for each float32, if the operator takes that."""
    source = copy.deepcopy(case.model)
    for value in source.graph.input:
        if value.type.tensor_type.elem_type == FLOAT:
            value.type.tensor_type.elem_type = DOUBLE
    for value in source.graph.output:
        value.ClearField("type")
    try:
        inferred = onnx.shape_inference.infer_shapes(source, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return None
    return inferred if any(value.type.tensor_type.elem_type == DOUBLE for value in inferred.graph.output) else None


#: ONNX's own definition, or its reference, computes a part of these in float32.
INEXACT = (
    "attention|batchnorm|.*deform_conv|erf|gelu|gridsample|(group|layer|rms)_normalization|hardswish|resize.*cubic"
)
LACKING = "averagepool_3d_dilations_large|bitcast|maxroipool|scan_sum|scatter_with|scatter.*_mean"


@pytest.mark.full
@pytest.mark.filterwarnings("ignore")
def test_the_node_cases_in_float64():
    checked = 0
    for name, case in node_cases().items():
        if len(case.model.graph.node) > 1 or re.match(f"test_({INEXACT}|{LACKING}|bernoulli)", name):
            continue
        if (source := widened(case)) is not None:
            feeds = {name: x.astype(np.float64) if x.dtype == np.float32 else x for name, x in feeds_of(case).items()}
            wanted = ReferenceEvaluator(source).run(None, feeds)
            for got, want in zip(load(source).run(feeds).values(), wanted, strict=True):
                np.testing.assert_allclose(got, want, 1e-11, 1e-12, err_msg=name)
            checked += 1
    assert checked > 600
