"""Operators along a changing axis, and the stages of models with graph breaks, share one general variant."""

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import model, node, onnxruntime_run
from tileweld import ort
from tileweld.compiler import driver
from tileweld.ort.options import PROVIDER

#: The first is compiled exactly, and the second for all. The rest differ in their remainders, and in which is larger.
SIZES = (12, 17), (20, 14), (9, 9), (31, 10), (7, 45), (16, 33)
_RANDOM = np.random.default_rng(0)
CONSTANTS = {
    **{name: [n] for name, n in {"zero": 0, "one": 1, "two": 2, "three": 3, "four": 4}.items()},
    **{name: np.float32(n) for name, n in {"f0": 0, "f1": 1, "f3": 3, "f30": 30, "share": 0.7}.items()},
    "down": np.float32([1, 1, 0.7, 1 / 3]),
    "up": np.float32([1, 1, 1.5, 2.5]),
    "fixed": [1, 2, 8, 5],
    "widths": [0, 0, 3, 2, 0, 0, 1, 4],
    "line": [1, -1, 1],
    "hop": 3,
    "window": np.hanning(8).astype(np.float32),
    "w": _RANDOM.standard_normal((2, 2, 3, 4), np.float32),
    "w3": _RANDOM.standard_normal((1, 1, 3, 3, 2), np.float32),
    "gain": np.float32([0.5, 2]),
    "theta": np.float32([[[1.3, 0.2, 0.1], [-0.3, 1.2, 0.2]]]),
    "regions": np.float32([[1, 1, 6, 5], [0.5, 2, 4, 6]]),
    "images": [0, 0],
    "off_on": np.float32([0, 1]),
}
#: Each case may use these: "h" and "v" are the height and width, and "swapped" is the shape with those exchanged.
SHAPES = [
    *(node("Shape", "x", "shape"), node("Shape", "x", "front", end=2)),
    *(node("Gather", "shape two", "h"), node("Gather", "shape three", "v")),
    *(node("Concat", "front v h", "swapped", axis=0), node("Squeeze", "v", "count")),
]


def resize(inputs, output, coordinates="half_pixel", **attributes):
    return node("Resize", f"x _ {inputs}", output, coordinate_transformation_mode=coordinates, **attributes)


def pool(kind, output, window, stride, **attributes):
    return node(f"{kind}Pool", "x", output, kernel_shape=[window] * 2, strides=[stride] * 2, **attributes)


#: The outputs are the values whose names start with "y".
CASES = {
    "resize by scales": [
        resize("down", "y0", mode="linear"),
        resize("up", "y1", "asymmetric", nearest_mode="floor"),
        resize("up", "y2", "half_pixel_symmetric", mode="linear"),
        resize("down", "y3", "pytorch_half_pixel", mode="cubic"),
    ],
    "resize to sizes": [
        resize("_ swapped", "y0", "align_corners", mode="linear"),
        resize("_ fixed", "y1", mode="cubic", exclude_outside=1),
        resize("_ fixed", "y2", "asymmetric", nearest_mode="floor"),
        resize("_ fixed", "y3", mode="linear", antialias=1, exclude_outside=1),
    ],
    "windows": [
        node("Conv", "x w", "y0", auto_pad="SAME_UPPER", strides=[2, 3]),
        node("ConvTranspose", "x w", "y1", auto_pad="SAME_LOWER", strides=[2, 2]),
        pool("Max", "y2", 3, 2, auto_pad="SAME_LOWER"),
        pool("Average", "y3", 3, 2, auto_pad="SAME_UPPER"),
        pool("Average", "y4", 3, 3, pads=[1] * 4, ceil_mode=1),
        pool("Average", "y5", 3, 2, pads=[1] * 4, ceil_mode=1, count_include_pad=1),
        node("Unsqueeze", "x one", "volume"),
        node("Transpose", "volume", "deep", perm=[0, 1, 3, 4, 2]),
        node("Conv", "deep w3", "y6", pads=[1, 1, 0] * 2, strides=[2, 1, 1]),
    ],
    "borders and frames": [
        *(node("Pad", "x widths", f"y{mode}", mode=mode) for mode in ("reflect", "edge", "wrap")),
        node("InstanceNormalization", "x gain gain", "y0"),
        *(node("Reshape", "x line", "signal"), node("STFT", "signal hop window", "y1")),
        *(node("Concat", "one one one h", "repeats", axis=0), node("Tile", "x repeats", "y2")),
        node("Trilu", "x", "y3"),
    ],
    "sampling": [
        node("AffineGrid", "theta swapped", "grid"),
        node("GridSample", "x grid", "y0", padding_mode="reflection"),
        node("RoiAlign", "x regions images", "y1", output_height=2, output_width=2, sampling_ratio=2),
    ],
    "sizes through floats": [
        node("Cast", "count", "real", to=1),
        *(node("Mul", "real share", "part"), node("Floor", "part", "floor"), node("Range", "f0 floor f1", "y0")),
        *(node("Div", "real f3", "third"), node("Ceil", "third", "ceil"), node("Cast", "ceil", "whole", to=7)),
        *(node("Unsqueeze", "whole zero", "end"), node("Slice", "x zero end three", "y1")),
        *(node("Cast", "h", "rows", to=1), node("Mul", "rows real", "area"), node("Div", "area real", "again")),
        *(node("Cast", "again", "height", to=7), node("Expand", "real height", "y4")),
        *(node("Min", "h v", "least"), node("Cast", "least", "y2", to=1), node("Mul", "x third", "y3")),
    ],
    "sorting and scatter": [
        node("Reshape", "x line", "all"),
        node("TopK", "all four", "y0 y1", axis=1),
        node("TopK", "x v", "y2 order", largest=0),
        node("ScatterElements", "x order x", "y3", axis=3),
        node("ScatterElements", "x order x", "y4", axis=3, reduction="add"),
        *(node("ArgMax", "x", "best", axis=3), node("OneHot", "best count off_on", "y5")),
    ],
    "after NonZero": [
        *(node("Greater", "x f0", "mask"), node("NonZero", "mask", "places"), node("Transpose", "places", "rows")),
        *(node("GatherND", "x rows", "picked"), node("Softmax", "picked", "shares")),
        *(node("ScatterND", "x rows shares", "spread"), node("Reshape", "spread swapped", "y0")),
        *(node("Cast", "count", "real", to=1), node("Mul", "picked real", "y1"), node("Identity", "swapped", "y2")),
    ],
    "a scale from two sizes": [
        node("Concat", "h v", "sides", axis=0),
        *(
            node("ReduceMax", "sides", "most"),
            node("Cast", "most", "longer", to=1),
            node("Cast", "sides", "both", to=1),
        ),
        *(node("Div", "f30 longer", "scale"), node("Mul", "both scale", "exact"), node("Floor", "exact", "whole")),
        *(node("Cast", "whole", "new", to=7), node("Concat", "front new", "sizes", axis=0)),
        *(resize("_ sizes", "y0", mode="linear"), node("Mul", "x scale", "y1")),
        *(node("Greater", "x f0", "mask"), node("NonZero", "mask", "y2")),
    ],
    "after a predicted length": [
        *(node("Greater", "x f0", "mask"), node("Cast", "mask", "ones", to=1)),
        *(node("ReduceSum", "ones", "total", keepdims=0), node("Range", "f0 total f1", "steps")),
        *(node("Unsqueeze", "x four", "columns"), node("Mul", "columns steps", "y0")),
        *(node("Sin", "steps", "wave"), node("Greater", "wave f0", "high"), node("NonZero", "high", "y1")),
    ],
}


@pytest.fixture
def compiles(monkeypatch):
    calls, compile = [], driver.compile
    monkeypatch.setattr(driver, "compile", lambda *args, **options: calls.append(1) or compile(*args, **options))
    return calls


def assert_shared(source, calls, compiles):
    """Each call gives what ONNX Runtime does, and only the first two compile."""
    with tw.load(source, "vulkan-direct") as loaded:
        for number, feeds in enumerate(calls):
            before, wanted = len(compiles), onnxruntime_run(source, feeds)
            for name, got in loaded.run(feeds).items():
                assert got.shape == wanted[name].shape, f"{name} of call {number}"
                np.testing.assert_allclose(got, wanted[name], 1e-4, 1e-4, err_msg=f"{name} of call {number}")
            assert number < 2 or len(compiles) == before, f"call {number} compiled"


@pytest.mark.parametrize("case", CASES)
def test_only_the_first_two_sizes_compile(case, compiles, poisoned):
    outputs = " ".join(name for each in CASES[case] for name in each.output if name.startswith("y"))
    source = model([*SHAPES, *CASES[case]], {"x": (np.float32, (1, 2, "n", "m"))}, CONSTANTS, outputs, opset=20)
    random = np.random.default_rng(1)
    assert_shared(source, ({"x": random.standard_normal((1, 2, *size), np.float32)} for size in SIZES), compiles)


def test_what_follows_non_max_suppression_is_shared(compiles, poisoned):
    nodes = [
        *(node("Sigmoid", "logits", "scores"), node("NonMaxSuppression", "boxes scores most overlap", "kept")),
        *(node("Gather", "kept two", "numbers", axis=1), node("Gather", "boxes numbers", "found", axis=1)),
        node("Tanh", "found"),
    ]
    inputs = {"boxes": (np.float32, (1, "n", 4)), "logits": (np.float32, (1, 2, "n"))}
    source, random = model(nodes, inputs, {"most": [99], "overlap": np.float32([0.3]), "two": 2}), _RANDOM
    calls = (
        {"boxes": random.random((1, n, 4), np.float32), "logits": random.standard_normal((1, 2, n), np.float32)}
        for n in (10, 40, 25, 3, 70)
    )
    assert_shared(source, calls, compiles)


def test_an_input_that_decides_a_shape_may_change(compiles, poisoned):
    inputs = {"x": (np.float32, (1, 2, 5, 6)), "sizes": (np.int64, (4,))}
    source, x = (
        model([resize("_ sizes", "y", mode="linear")], inputs),
        _RANDOM.standard_normal((1, 2, 5, 6), np.float32),
    )
    assert_shared(source, ({"x": x, "sizes": np.array([1, 2, *size])} for size in SIZES), compiles)


@pytest.mark.parametrize("factor", [0.7, 0.1, 0.29, 1 / 3, 1.1])
def test_a_size_is_rounded_as_its_floats_are(factor):
    """In float32, some products fall just short of the whole number that the fraction gives."""
    nodes = [
        *(node("Shape", "x", "n"), node("Cast", "n", "real", to=1), node("Mul", "real factor", "part")),
        *(node("Cast", "part", "size", to=7), node("Expand", "one size")),
    ]
    source = model(nodes, {"x": (np.float32, ("n",))}, {"factor": np.float32(factor), "one": np.float32(1)})
    with tw.load(source, "vulkan-direct") as loaded:
        for n in (11, 13, 30, 90, 100, 200, 900, 1300):
            assert len(loaded.run({"x": np.ones(n)})["y"]) == int(np.float32(n) * np.float32(factor))


def test_random_numbers_take_a_changing_shape(compiles, poisoned):
    source = model([node("RandomUniformLike", "x", "noise"), node("Add", "x noise")], {"x": (np.float32, ("n",))})
    with tw.load(source, "vulkan-direct") as loaded:
        for n in (50, 90, 400, 70):
            noise = loaded.run({"x": np.arange(n)})["y"] - np.arange(n)
            assert 0 <= noise.min() < 0.2 and 0.8 < noise.max() <= 1
    assert len(compiles) == 2


def grouped_attention():
    shapes = {"q": (2, "s", 32), "k": (2, "s", 16), "v": (2, "s", 16), "keys": (2, 2, "p", 8), "values": (2, 2, "p", 8)}
    inputs = {name: (np.float32, shape) for name, shape in shapes.items()}
    inputs |= {"last": (np.int32, (2,)), "total": (np.int32, ())}
    attributes = {"num_heads": 4, "kv_num_heads": 2, "domain": "com.microsoft"}
    layer = node("GroupQueryAttention", " ".join(inputs), "y new_keys new_values", **attributes)
    return model([layer], inputs, outputs="y new_keys new_values", **{"com.microsoft": 1})


def token(last, total):
    feeds = {name: _RANDOM.standard_normal((2, 1, n), np.float32) for name, n in {"q": 32, "k": 16, "v": 16}.items()}
    return feeds | {"last": np.int32(last), "total": np.array(total, np.int32)}


def decoded(loaded, source, cache, last, total):
    """One token. Gives the new cache, on the device."""
    feeds = token(last, total)
    wanted = onnxruntime_run(source, feeds | {name: np.asarray(x) for name, x in cache.items()})
    got = loaded.run(feeds | cache, to_host=False)
    np.testing.assert_allclose(got["y"], wanted["y"], 1e-4, 1e-5)
    for name in ("new_keys", "new_values"):
        for row, end in enumerate(last):
            np.testing.assert_array_equal(got[name].numpy()[row, :, : end + 1], wanted[name][row, :, : end + 1])
    return {name: got[f"new_{name}"] for name in cache}


def test_grouped_attention_grows_its_cache_in_place_until_a_sequence_is_padded(compiles, poisoned):
    source, blocks = grouped_attention(), []
    cache = {name: _RANDOM.standard_normal((2, 2, 5, 8), np.float32) for name in ("keys", "values")}
    with tw.load(source, "vulkan-direct") as loaded:
        for held in range(5, 11):
            cache = decoded(loaded, source, cache, [held, held], held + 1)
            blocks.append(cache["keys"]._block)
        assert len(compiles) == 2 and len(set(blocks[1:])) == 1
        for held in range(11, 14):
            cache = decoded(loaded, source, cache, [held, held - 4], held + 1)
        assert len(compiles) == 3


def test_grouped_attention_takes_any_length_in_a_buffer_of_one_size(compiles, poisoned):
    source = grouped_attention()
    cache = {name: _RANDOM.standard_normal((2, 2, 16, 8), np.float32) for name in ("keys", "values")}
    with tw.load(source, "vulkan-direct") as loaded:
        for held in range(5, 11):
            old, before = cache["keys"], np.array(cache["keys"])
            cache = decoded(loaded, source, cache, [held, held], held + 1)
            np.testing.assert_array_equal(old, before)
    assert len(compiles) == 2


def test_a_buffer_that_is_bound_as_past_and_present_is_written_in_place(compiles, poisoned):
    source, blocks = grouped_attention(), []
    session = ort.InferenceSession(source.SerializeToString(), providers=[(PROVIDER, {"backend": "vulkan-direct"})])
    cache = {name: _RANDOM.standard_normal((2, 2, 16, 8), np.float32) for name in ("keys", "values")}
    binding, bound = session.io_binding(), {n: ort.OrtValue.ortvalue_from_numpy(x, "gpu") for n, x in cache.items()}
    binding.bind_output("y")
    for name, value in bound.items():
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(f"new_{name}", value)
    for last in ([5, 5], [6, 6], [7, 7], [8, 8], [9, 9], [10, 6], [11, 7]):
        feeds = token(last, last[0] + 1)
        wanted = onnxruntime_run(source, feeds | cache)
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], wanted["y"], 1e-4, 1e-5)
        cache = {name: wanted[f"new_{name}"] for name in cache}
        blocks.append(bound["keys"]._held()._block)
    assert len(set(blocks[:5])) == 1 and len(compiles) == 3


def test_a_scale_that_only_the_device_needs_makes_no_further_stage(compiles):
    nodes = [
        *(node("Size", "x", "n"), node("Cast", "n", "real", to=1), node("Sqrt", "real", "root")),
        *(node("Div", "x root", "scaled"), node("Round", "scaled", "whole")),
        *(node("ReduceSum", "whole", "total", keepdims=0), node("Range", "f0 total f1", "steps")),
        node("Mul", "steps total"),
    ]
    source = model(nodes, {"x": (np.float32, ("n",))}, CONSTANTS)
    assert_shared(source, ({"x": np.full(n, 9, np.float32)} for n in (5, 8, 11)), compiles)
    assert len(compiles) == 4
