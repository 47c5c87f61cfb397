"""Control flow, sizes that depend on data, and random numbers."""

import numpy as np
import onnx
import pytest
from onnx import helper

import tileweld as tw
from support.onnx_cases import model, node, onnxruntime_run
from tileweld.cli import main
from tileweld.compiler import driver

X = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)


def body(nodes, inputs, outputs):
    types = {"step": onnx.TensorProto.INT64, "going": onnx.TensorProto.BOOL}
    declared = [
        helper.make_tensor_value_info(name, types[name], ()) if name in types else onnx.ValueInfoProto(name=name)
        for name in inputs.split()
    ]
    return helper.make_graph(nodes, "body", declared, [onnx.ValueInfoProto(name=name) for name in outputs.split()])


def growing():
    """Multiplies by a matrix until the sum passes a bound, and collects each step both ways."""
    steps = [
        node("MatMul", "state w", "next"),
        node("ReduceSum", "next", "total", keepdims=0),
        node("Less", "total bound", "more"),
        node("SequenceInsert", "kept next", "longer"),
    ]
    nodes = [
        node("Abs", "x", "start"),
        node("SequenceEmpty", "", "none"),
        node(
            "Loop",
            "_ yes start none",
            "y all totals",
            body=body(steps, "step going state kept", "more next longer total"),
        ),
        node("ConcatFromSequence", "all", "joined", axis=0),
    ]
    constants = {"w": abs(X.T @ X) + 1, "yes": True}
    return model(nodes, {"x": X, "bound": np.float32(0)}, constants, "y joined totals")


def selecting():
    nodes = [
        node("MatMul", "x w", "product"),
        node("Greater", "product zero", "positive"),
        node("NonZero", "positive", "where"),
        node("Transpose", "where", "pairs"),
        node("GatherND", "product pairs", "picked"),
        node("ReduceSum", "picked", "total", keepdims=0),
        node("Range", "zero total one", "ramp"),
        node("Greater", "total ten", "large"),
        node(
            "If",
            "large",
            "y",
            then_branch=body([node("Mul", "ramp total", "a")], "", "a"),
            else_branch=body([node("Neg", "picked", "b")], "", "b"),
        ),
    ]
    numbers = {"zero": np.float32(0), "one": np.float32(1), "ten": np.float32(10)}
    return model(nodes, {"x": X}, {"w": X.T, **numbers}, "y where")


@pytest.fixture
def compiles(monkeypatch):
    made, compile = [], driver.compile
    monkeypatch.setattr(driver, "compile", lambda graph, *a, **k: made.append(graph) or compile(graph, *a, **k))
    return made


def agrees(loaded, proto, feeds):
    on_device = loaded.run(feeds, to_host=False)
    for name, want in onnxruntime_run(proto, feeds).items():
        for got in (loaded.run(feeds)[name], on_device[name].numpy()):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(got, want, 1e-4)


def test_a_loop_compiles_its_body_once(backend, compiles):
    with tw.load(proto := growing(), backend) as loaded:
        for bound in (1e2, 1e12):
            agrees(loaded, proto, {"x": X, "bound": np.array(bound, np.float32)})
    # The start, the body, and the join of each of the two lengths.
    assert len(compiles) == 4


def test_sizes_and_branches_follow_the_data(backend):
    with tw.load(proto := selecting(), backend) as loaded:
        for x in (X, X[::-1] / 9, X * 3, X * 0):
            agrees(loaded, proto, {"x": x})


def test_the_commands_show_and_run_the_stages(tmp_path, capsys):
    onnx.save(selecting(), path := str(tmp_path / "model.onnx"))
    np.save(x := tmp_path / "x.npy", X)
    for command in (["explain"], ["run", "--check"], ["bench", "--repeats", "2"]):
        assert main([*command, path, "--input", f"x={x}"]) == 0
    said = capsys.readouterr().out
    assert "Cut: NonZero node 'where' runs on the host" in said
    assert "Cut: Range node 'ramp' needs the value of 'total'" in said
    assert "Check passed" in said


@pytest.mark.parametrize("condition", ["_", "yes"])
def test_an_endless_loop_is_stopped(condition, monkeypatch):
    monkeypatch.setattr("tileweld.frontends.onnx.converters.control.MAX_ITERATIONS", 20)
    steps = body([node("Identity", "going", "more"), node("Neg", "state", "next")], "step going state", "more next")
    loaded = tw.load(model([node("Loop", f"_ {condition} x", body=steps)], {"x": X}, {"yes": True}))
    with pytest.raises(tw.LimitError, match="doesn't end within 20 iterations"):
        loaded.run({"x": X})


def draws(op_type, backend=None, **attributes):
    with tw.load(model([node(op_type, "", shape=[199, 211], **attributes)], {}), backend) as loaded:
        return np.stack([loaded.run()["y"] for _ in range(2)]).astype(np.float64)


@pytest.mark.parametrize(
    ("op_type", "attributes", "moments"),
    [("RandomUniform", {"low": -1.0, "high": 3.0}, (1, 4 / 12**0.5)), ("RandomNormal", {"mean": 2.0}, (2, 1))],
)
def test_random_numbers_are_fresh_and_seedable(backend, op_type, attributes, moments):
    x = draws(op_type, backend, seed=5.0, **attributes)
    np.testing.assert_allclose((x.mean(), x.std()), moments, atol=0.02)
    for a, b in ((x[0], x[1]), (x[:, 1:], x[:, :-1]), (x[..., 1:], x[..., :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02
    np.testing.assert_array_equal(x, draws(op_type, backend, seed=5.0, **attributes))
    assert (draws(op_type, backend) != draws(op_type, backend)).mean() > 0.99


def test_drawing_by_probabilities():
    p = np.float32([[0.1, 0.6, 0, 0.3]])
    nodes = [node("Log", "p", "logits"), node("Multinomial", "logits", sample_size=9000, seed=1.0)]
    nodes += [node("Expand", "p shape", "many"), node("Bernoulli", "many", "coins", seed=2.0)]
    got = tw.load(model(nodes, {"p": p}, {"shape": [9000, 4]}, "y coins")).run({"p": p})
    np.testing.assert_allclose([np.bincount(got["y"][0]) / 9000, got["coins"].mean(0)], [p[0], p[0]], atol=0.02)
