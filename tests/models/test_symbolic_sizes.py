"""An ONNX file's symbolic sizes become Dims, with nothing to set."""

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import model, node, relative_error
from tileweld.compiler import driver

SOURCE = model(
    [node("Add", "a b", "sum"), node("Softmax", "sum", axis=0)], {name: (np.float32, ("n", 3)) for name in "ab"}
)


def test_the_first_shape_is_exact_and_later_ones_share_one_variant(monkeypatch):
    calls, compile, random = [], driver.compile, np.random.default_rng(0)
    monkeypatch.setattr(driver, "compile", lambda *args, **options: calls.append(1) or compile(*args, **options))
    with tw.load(SOURCE, "vulkan-direct") as loaded:
        for length, compiles in ((7, 1), (7, 1), (20, 2), (5, 2), (32, 2), (7, 2), (33, 2), (1, 2), (3001, 2)):
            a, b = random.standard_normal((2, length, 3))
            assert relative_error(loaded.run({"a": a, "b": b})["y"], np.exp(a + b) / np.exp(a + b).sum(0)) < 1e-6
            assert len(calls) == compiles


@pytest.mark.parametrize("earlier", [(), (4, 9)])
def test_inputs_that_disagree_about_a_size_are_named(earlier):
    with tw.load(SOURCE, "vulkan-direct") as loaded:
        for length in earlier:
            loaded.run({name: np.ones((length, 3)) for name in "ab"})
        with pytest.raises(tw.InputError, match="Input 'b' makes n = 6, but input 'a' makes it 5"):
            loaded.run({"a": np.ones((5, 3)), "b": np.ones((6, 3))})


def test_padding_up_to_a_multiple_leaves_zeros(poisoned):
    nodes = [
        *(node("Exp", "x", "powers"), node("Shape", "x", "n"), node("Mod", "n four", "rest")),
        *(node("Sub", "four rest", "gap"), node("Mod", "gap four", "width")),
        *(node("Concat", "zero width", "pads", axis=0), node("Pad", "powers pads")),
    ]
    with tw.load(model(nodes, {"x": (np.float32, ("n",))}, {"four": [4], "zero": [0]}), "vulkan-direct") as loaded:
        for length in (5, 6, 8, 31, 7):
            want = np.pad(np.full(length, np.e), (0, -length % 4))
            np.testing.assert_allclose(loaded.run({"x": np.ones(length)})["y"], want, 1e-6)


def test_a_symbolic_size_of_one_broadcasts(poisoned):
    nodes = [node("Slice", "x zero end zero eight", "few"), node("Add", "few table")]
    constants = {"zero": [0], "end": [2**63 - 1], "eight": [8], "table": np.arange(5, dtype=np.float32)}
    with tw.load(model(nodes, {"x": (np.float32, ("n",))}, constants), "vulkan-direct") as loaded:
        for length in (3, 6, 8, 35, 5):
            x = np.arange(length) + 10.0
            assert loaded.run({"x": x})["y"].tolist() == (x[::8] + np.arange(5)).tolist()


def test_arithmetic_on_shapes_never_wraps():
    square, inputs = [node("Shape", "x", "n"), node("Mul", "n n", "square")], {"x": (np.float32, ("n",))}
    with tw.load(model([*square, node("Cast", "square", to=1)], inputs), "vulkan-direct") as loaded:
        for length in (10, 20, 50_000, 70_001):
            assert loaded.run({"x": np.ones(length)})["y"] == np.float32(length**2)
    with tw.load(model(square, inputs, outputs="square"), "vulkan-direct") as loaded:
        for length in (10, 20, 46_340, 50_000, 70_001):
            assert loaded.run({"x": np.ones(length)})["square"] == length**2
