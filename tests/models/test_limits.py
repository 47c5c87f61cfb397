"""A result that is far too large is refused before any memory is taken for it."""

import tracemalloc

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import model, node

X = {"x": np.ones((1, 1, 4, 4), np.float32)}
FAR = 4 * 10**8
OVERSIZE = {
    **{
        f"Pad {mode}": (node("Pad", "x p", mode=mode), {"p": [0] * 7 + [FAR]})
        for mode in ("constant", "reflect", "wrap", "edge")
    },
    **{
        f"Resize {mode}": (node("Resize", "x _ s", mode=mode), {"s": np.float32([1, 1, 1, 1e8])})
        for mode in ("nearest", "linear", "cubic")
    },
    "Range": (node("Range", "a b c"), {"a": 0, "b": 2 * 10**9, "c": 1}),
    "Range of floats": (node("Range", "a b c"), {"a": np.float32(0), "b": np.float32(2e9), "c": np.float32(1)}),
    "Tile": (node("Tile", "c s"), {"c": [1, 2], "s": [10**9]}),
    "OneHot": (node("OneHot", "c d v"), {"c": [1, 2], "d": 10**9, "v": np.float32([0, 1])}),
    "HannWindow": (node("HannWindow", "d"), {"d": 2 * 10**9}),
    "DFT": (node("DFT", "z d"), {"z": np.ones((1, 4, 1), np.float32), "d": 10**9}),
    "AveragePool": (node("AveragePool", "x", kernel_shape=[1, FAR + 1], pads=[0, FAR, 0, FAR]), {}),
    "an outer sum": (node("Add", "a b"), {"a": np.arange(40000)[:, None], "b": np.arange(40000)}),
}


@pytest.mark.parametrize("name", OVERSIZE)
def test_it_is_refused(name):
    made, constants = OVERSIZE[name]
    loaded = tw.load(model([made], X, constants, opset=19), backend="vulkan-direct")
    tracemalloc.start()
    try:
        with pytest.raises(tw.LimitError):
            loaded.run(X)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()
