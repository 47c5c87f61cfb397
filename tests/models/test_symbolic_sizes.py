"""An ONNX file's symbolic sizes become Dims, with nothing to set."""

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import model, node, relative_error
from tileweld.compiler import driver

SOURCE = model(
    [node("Add", "a b", "sum"), node("Softmax", "sum", axis=0)], {name: (np.float32, ("n", 3)) for name in "ab"}
)


def test_the_first_shape_is_exact_and_later_ones_share_a_bucket(monkeypatch):
    calls, compile, random = [], driver.compile, np.random.default_rng(0)
    monkeypatch.setattr(driver, "compile", lambda *args, **options: calls.append(1) or compile(*args, **options))
    with tw.load(SOURCE, "vulkan-direct") as loaded:
        for length, compiles in ((7, 1), (7, 1), (20, 2), (5, 2), (32, 2), (7, 2), (33, 3), (9, 3)):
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
