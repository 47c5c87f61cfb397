"""RNN, GRU and LSTM are loops: against their definitions in float64, on each kind of kernel, at changing lengths."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import ValueInfoProto, helper

import tileweld as tw
from support.differential import specialize
from support.onnx_cases import model, node, onnxruntime_run, relative_error
from support.spy import spied
from tileweld.compiler import driver
from tileweld.conformance.switches import switched

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
LAYERS = {
    "LSTM": ("LSTM", {}),
    "GRU": ("GRU", {}),
    "GRU as PyTorch's": ("GRU", {"linear_before_reset": 1}),
    "RNN": ("RNN", {}),
}


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


class Layer:
    """Both directions, with sequence lengths and first states."""

    def __init__(self, name, units, dtype=np.float32):
        (self.kind, self.attributes), self.units, self.dtype = LAYERS[name], units, dtype
        self.random, lines = np.random.default_rng(units), GATES[self.kind] * units
        shapes = {"w": (2, lines, 7), "r": (2, lines, units), "b": (2, 2 * lines)}
        self.weights = {name: self.normal(*shape) / dtype(shape[-1] ** 0.5) for name, shape in shapes.items()}
        self.states = "hc" if self.kind == "LSTM" else "h"

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(self.dtype)

    def proto(self):
        inputs = {"x": (self.dtype, ("steps", "rows", 7)), "lengths": (np.int32, ("rows",))}
        inputs |= {name: (self.dtype, (2, "rows", self.units)) for name in self.states}
        outputs = " ".join(["y", *(f"last_{name}" for name in self.states)])
        attributes = {"hidden_size": self.units, "direction": "bidirectional", **self.attributes}
        layer = node(self.kind, f"x w r b lengths {' '.join(self.states)}", outputs, **attributes)
        return model([layer], inputs, self.weights, outputs)

    def feeds(self, steps, rows):
        lengths = np.int32([steps, *self.random.integers(1, steps + 1, rows - 1)])
        states = {name: self.normal(2, rows, self.units) for name in self.states}
        return {"x": self.normal(steps, rows, 7), "lengths": lengths, **states}

    def step(self, side, x, h, c=None):
        w, r, b = (self.weights[name][side].astype(np.float64) for name in "wrb")
        (own, recalled), n = np.split(b, 2), self.units
        drive, back = w @ x + own, r @ h + recalled
        if self.kind == "RNN":
            return [np.tanh(drive + back)]
        if self.kind == "LSTM":
            admitted, shown, kept, new = np.split(drive + back, 4)
            c = sigmoid(kept) * c + sigmoid(admitted) * np.tanh(new)
            return [sigmoid(shown) * np.tanh(c), c]
        update, reset = np.split(sigmoid(drive + back)[: 2 * n], 2)
        memory = reset * back[2 * n :] if self.attributes else r[2 * n :] @ (reset * h) + recalled[2 * n :]
        return [(1 - update) * np.tanh(drive[2 * n :] + memory) + update * h]

    def check(self, loaded, feeds, tolerance=1e-5):
        (steps, rows, _), last = feeds["x"].shape, [feeds[name].astype(np.float64) for name in self.states]
        y = np.zeros((steps, 2, rows, self.units))
        for side, row in np.ndindex(2, rows):
            for t in range(feeds["lengths"][row])[:: -1 if side else 1]:
                new = self.step(side, feeds["x"][t, row], *(state[side, row] for state in last))
                for state, value in zip(last, new, strict=True):
                    state[side, row] = value
                y[t, side, row] = new[0]
        got = loaded.run(feeds)
        for result, want in zip(got.values(), [y, *last], strict=True):
            assert result.shape == want.shape
            assert relative_error(result, want) < tolerance
        return got


def device_of(backend, switch):
    device = tw.devices(backend)[0]
    return device.with_capabilities(switched(device.capabilities, switch))


@pytest.fixture
def compiles(monkeypatch):
    calls, compile = [], driver.compile
    monkeypatch.setattr(driver, "compile", lambda *args, **options: calls.append(1) or compile(*args, **options))
    return calls


@pytest.mark.parametrize(
    ("name", "units", "backend", "switch"),
    [
        ("LSTM", 20, "vulkan-direct", "native"),
        ("LSTM", 37, "vulkan-direct", "gpu"),
        ("GRU", 24, "vulkan-direct", "gpu+no-subgroups"),
        ("GRU", 19, "opencl", "native"),
        ("GRU as PyTorch's", 6, "vulkan-direct", "few-buffers"),
        ("RNN", 9, "vulkan-direct", "minimal"),
    ],
)
def test_one_compile_serves_all_steps_and_rows(name, units, backend, switch, compiles, poisoned):
    layer = Layer(name, units)
    with tw.load(layer.proto(), device=device_of(backend, switch)) as loaded:
        for steps, rows in ((5, 3), (9, 4), (1, 1), (43, 7), (2, 19), (5, 3)):
            layer.check(loaded, layer.feeds(steps, rows))
    assert len(compiles) == 2 or switch == "minimal"


@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, None), (np.float32, "float16")])
@pytest.mark.parametrize("switch", ["native", "gpu"])
def test_float16_keeps_its_states_wide(dtype, precision, switch):
    layer = Layer("LSTM", 32, dtype)
    with tw.load(layer.proto(), device=device_of("vulkan-direct", switch), precision=precision) as loaded:
        layer.check(loaded, feeds := layer.feeds(60, 3), 2e-3)
        if precision:
            layer.check(loaded, feeds | {"c": feeds["c"] * 1e6}, 2e-3)
            layer.check(loaded, feeds | {"x": feeds["x"] * np.float32([1e6, *[1] * 6])}, 2e-3)


@pytest.mark.parametrize(("name", "units"), [("GRU as PyTorch's", 128)])
def test_matrix_units_take_states_of_any_size(name, units, poisoned):
    layer = Layer(name, units)
    # Without biases nothing swamps a tiny state, and without signs no huge one cancels.
    layer.weights |= {"b": 0 * layer.weights["b"], "r": abs(layer.weights["r"]) / 9}
    with tw.load(layer.proto(), device=device_of("vulkan-direct", "gpu"), precision="float16") as loaded:
        for steps, rows, scale in ((3, 9, 1), (2, 19, 1e-9), (4, 17, 1e9)):
            feeds = layer.feeds(steps, rows)
            feeds |= {name: abs(feeds[name]) * np.float32(scale) for name in layer.states}
            layer.check(loaded, feeds | {"x": feeds["x"] * (scale == 1)}, 2e-3)
        (kernel,) = (each for each in loaded.specialize(feeds).kernels if len(each.schedule.tile) == 2)
        assert kernel.schedule.kind == "fragments"


def test_recordings_stay_within_the_launches_that_a_driver_takes():
    layer, (spy, device) = Layer("LSTM", 37), spied()
    limited = replace(switched(device.capabilities, "gpu"), max_launches=200)
    with tw.load(layer.proto(), device=device.with_capabilities(limited)) as loaded:
        with pytest.raises(tw.LimitError, match="launches"):
            loaded.run(layer.feeds(300, 2))
        for steps in range(20, 90, 9):
            layer.check(loaded, layer.feeds(steps, 2))
            assert sum(len(recording.launches) for recording in spy.recordings) <= 200


def test_float64_is_exact():
    layer = Layer("GRU", 5, np.float64)
    with tw.load(layer.proto(), "vulkan-direct") as loaded:
        layer.check(loaded, layer.feeds(6, 2), 1e-13)


def test_the_kernels_are_as_many_for_any_number_of_steps():
    layer = Layer("LSTM", 8)
    with tw.load(layer.proto(), "vulkan-direct") as loaded:
        short, long = (loaded.specialize(layer.feeds(steps, 2)) for steps in (3, 300))
        assert len(short.kernels) == len(long.kernels) == len(long.profile(layer.feeds(300, 2), repeats=1).rows)


def test_a_large_step_is_unrolled_with_the_same_results(monkeypatch):
    monkeypatch.setattr("tileweld.graph.ops.loops._LARGE_STEP", 1)
    layer = Layer("GRU", 6)
    with tw.load(layer.proto(), "vulkan-direct") as loaded:
        layer.check(loaded, layer.feeds(4, 3))


#: From the states h and c and the item x, to the states h2 and c2 and the output out.
STEPS = {
    "gated": [
        *(node("MatMul", "x w", "drive"), node("MatMul", "h r", "back"), node("Add", "drive back", "sums")),
        *(node("Split", "sums", "a b", axis=1), node("Sigmoid", "a", "gate"), node("Mul", "gate c", "kept")),
        *(node("Add", "kept b", "c2"), node("Tanh", "c2", "h2"), node("MatMul", "h r", "out")),
    ],
    "elementwise": [
        *(node("Softmax", "x", "decay"), node("Mul", "decay h", "kept"), node("Add", "kept x", "h2")),
        *(node("Less", "decay x", "is_less"), node("Where", "is_less h c", "c2")),
        *(node("Mul", "c2 x", "terms"), node("ReduceMax", "terms", "out", axes=[1])),
    ],
    "normalized": [
        *(node("Add", "h x", "sum"), node("Softmax", "sum", "h2")),
        *(node("Identity", "h", "c2"), node("Neg", "c", "out")),
    ],
}


@pytest.mark.parametrize(
    ("name", "switch", "count"),
    [("gated", "native", 2), ("elementwise", "native", 2), ("elementwise", "gpu", 2), ("normalized", "native", 4)],
)
def test_a_scan_is_a_loop_where_its_step_allows(name, switch, count, compiles, poisoned):
    random = np.random.default_rng(0)
    inputs, outputs = ([ValueInfoProto(name=each) for each in names.split()] for names in ("h c x", "h2 c2 out"))
    body = helper.make_graph(STEPS[name], "step", inputs, outputs)
    ways = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    scan = node("Scan", "h0 c0 xs", "last_h last_c y", body=body, num_scan_inputs=1, **ways)
    shapes = {"h0": ("rows", 5), "c0": ("rows", 5), "xs": ("rows", "steps", 5)}
    weights = {each: random.standard_normal((5, 10), np.float32) / 3 for each in "wr"}
    proto = model([scan], {each: (np.float32, shape) for each, shape in shapes.items()}, weights, "last_h last_c y")
    with tw.load(proto, device=device_of("vulkan-direct", switch)) as loaded:
        for rows, steps in ((3, 4), (2, 6), (7, 11), (1, 1))[: 4 if count == 2 else 3]:
            sizes = {"h0": (rows, 5), "c0": (rows, 5), "xs": (rows, steps, 5)}
            feeds = {each: random.standard_normal(shape, np.float32) for each, shape in sizes.items()}
            got = loaded.run(feeds)
            for output, want in onnxruntime_run(proto, feeds).items():
                np.testing.assert_allclose(got[output], want, 1e-4, 1e-5, strict=True)
    assert len(compiles) <= count


@pytest.mark.parametrize("switch", ["native", "gpu"])
def test_a_specialized_shape_keeps_its_bits(switch):
    layer = Layer("LSTM", 12)
    with tw.load(layer.proto(), device=device_of("vulkan-direct", switch)) as loaded:
        loaded.run(layer.feeds(3, 2))
        general = layer.check(loaded, feeds := layer.feeds(11, 5))
        specialize(lambda: loaded.run(feeds))
        for name, result in loaded.run(feeds).items():
            assert result.tobytes() == general[name].tobytes()
