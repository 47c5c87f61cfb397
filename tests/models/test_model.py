"""A loaded model: its shapes, its int64, its Programs, and the converters that plugins add."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import model, node
from tileweld.frontends.common.source import TensorInfo
from tileweld.plugin import OnnxNode, registry

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


def load(*args, **options):
    return tw.load(model(*args, **options), backend="vulkan-direct")


def rows(count):
    return np.arange(count * 3, dtype=np.float32).reshape(count, 3)


@pytest.fixture
def product():
    with load([node("MatMul", "x w")], {"x": ("float32", ["batch", 3])}, {"w": WEIGHTS}) as loaded:
        yield loaded


def test_each_shape_compiles_once(product):
    assert product.inputs == {"x": TensorInfo("x", np.dtype("float32"), ("batch", 3))}
    programs = [product.specialize({"x": rows(count)}) for count in (2, 5, 2)]
    assert programs[0] is programs[2] is product.specialize(shapes={"x": (2, 3)}) is not programs[1]
    for count in (2, 5, 0):
        np.testing.assert_array_equal(product.run({"x": rows(count)})["y"], rows(count) @ WEIGHTS)


def test_feeds_may_be_lists_or_device_arrays(product):
    want = rows(2) @ WEIGHTS
    np.testing.assert_array_equal(product.run({"x": rows(2).tolist()})["y"], want)
    resident = product.specialize({"x": rows(2)}).device.upload(rows(2))
    np.testing.assert_array_equal(product.run({"x": resident}, to_host=False)["y"].numpy(), want)


def test_wrong_feeds(product):
    for feeds, message in (
        ({}, "No value was given for 'x'"),
        ({"x": rows(1), "z": 1}, "no input 'z'"),
        ([rows(1)], "must be a dict"),
        ({"x": np.zeros((2, 4))}, r"shape \(2, 4\), but the model takes \('batch', 3\)"),
        ({"x": np.zeros(3)}, "lacks the batch axis"),
        ({"x": [["a", "b", "c"]]}, "holds text"),
    ):
        with pytest.raises(tw.InputError, match=message):
            product.run(feeds)
    with pytest.raises(tw.InputError, match="leaves the shape"):
        product.graph()
    with pytest.raises(tw.InputError, match="looks like NHWC where NCHW is wanted"):
        load([node("Relu", "x")], {"x": ("float32", ["n", 3, "h", "w"])}).run({"x": np.zeros((1, 8, 9, 3))})


def test_shapes_that_the_model_cannot_take_name_the_node():
    loaded = load([node("Add", "x w", name="shift")], {"x": ("float32", ["n"])}, {"w": WEIGHTS[0]})
    with pytest.raises(tw.ModelError, match=r"\(5,\).*Add node 'shift'.*sizes 5 and 4"):
        loaded.run({"x": np.zeros(5)})


def test_closing(product):
    feeds = {"x": rows(1)}
    product.specialize(feeds).close()
    np.testing.assert_array_equal(product.run(feeds)["y"], rows(1) @ WEIGHTS)
    program = product.specialize(feeds)
    product.close()
    for closed in (product, program):
        with pytest.raises(tw.TileweldError, match="was closed"):
            closed.run(feeds)


def test_threads_with_different_shapes(product):
    def right(number):
        x = rows(1 + number % 3) + number
        return np.array_equal(product.run({"x": x})["y"], x @ WEIGHTS)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(right, range(48)))


def test_an_initializer_listed_as_an_input_is_a_default():
    loaded = load([node("MatMul", "x w")], {"x": rows(2), "w": WEIGHTS}, {"w": WEIGHTS})
    assert list(loaded.inputs) == ["x"]
    np.testing.assert_array_equal(loaded.run({"x": rows(2)})["y"], rows(2) @ WEIGHTS)
    for factor in (-1, 2):
        np.testing.assert_array_equal(
            loaded.run({"x": rows(2), "w": WEIGHTS * factor})["y"], rows(2) @ WEIGHTS * factor
        )


def test_a_value_that_decides_a_shape_is_part_of_the_key():
    loaded = load([node("Reshape", "x shape")], {"x": rows(2), "shape": np.int64([0, 0])})
    shape = np.int64([3, 2])
    assert loaded.run({"x": rows(2), "shape": shape})["y"].shape == (3, 2)
    shape[:] = (1, 6)
    assert loaded.run({"x": rows(2), "shape": shape})["y"].shape == (1, 6)
    assert list(loaded.specialize({"x": rows(2), "shape": shape}).inputs) == ["x"]
    with pytest.raises(tw.InputError, match="value of input 'shape' decides a shape"):
        loaded.specialize()


def test_an_input_that_decides_a_shape_is_still_computed_with_on_the_device():
    nodes = [
        node("Identity", "mask", "same"),
        node("ReduceSum", "same", "count"),
        node("Slice", "x zero count"),
        node("Mul", "mask mask", "z"),
    ]
    loaded = load(nodes, {"x": rows(4), "mask": np.int64([0, 0])}, {"zero": [0]}, outputs="y z")
    feeds = {"x": rows(4), "mask": [1, 2]}
    assert loaded.run(feeds)["z"].tolist() == [1, 4]
    np.testing.assert_array_equal(loaded.run(feeds)["y"], rows(3))
    assert any("Mul" in kernel.ops for kernel in loaded.specialize(feeds).kernels)


@pytest.mark.parametrize(
    ("op_type", "a", "b", "want"),
    [
        ("Add", 2**31 - 1, 1, 2**31),
        ("Sub", -(2**31), 1, -(2**31) - 1),
        ("Mul", 2**16, -(2**46), -(2**62)),
        ("Div", -(2**31), -1, 2**31),
        ("Div", -7, 2, -3),
        ("Pow", -3, 39, -(3**39)),
        ("MatMul", 3037000499, 3037000499, 3037000499**2),
    ],
)
def test_int64_is_exact(op_type, a, b, want):
    got = load([node(op_type, "a b")], dict.fromkeys("ab", ("int64", [1, 1]))).run({"a": [[a]], "b": [[b]]})["y"]
    assert (got.dtype, got.item()) == (np.int64, want)


def test_other_ways_for_int64_to_pass_32_bits():
    x = {"x": np.int64([2**30] * 8)}
    doubled = load([node("Cast", "x", "f", to=1), node("Add", "f f", "g"), node("Cast", "g", to=7)], x)
    assert doubled.run(x)["y"].tolist() == [2**31] * 8
    assert load([node("Identity", "x")], x).run({"x": [2**63 - 1] * 8})["y"].tolist() == [2**63 - 1] * 8
    assert load([node("Max", "x big")], x, {"big": 2**40}).run(x)["y"].tolist() == [2**40] * 8
    clipped = load([node("Clip", "x low high")], x, {"low": 2**62 + 1, "high": 2**63 - 1})
    assert clipped.run(x)["y"].tolist() == [2**62 + 1] * 8
    with pytest.raises(tw.InputError, match=r"9223372036854775808.*doesn't fit int64"):
        clipped.run({"x": [2**63] * 8})


@pytest.mark.parametrize("on_device", [False, True])
def test_int64_inputs_take_one_word_until_they_need_two(on_device):
    loaded = load([node("Mul", "x x")], {"x": ("int64", ["n"])})
    narrow = loaded.specialize({"x": [1, 2, 3]})
    assert narrow.memory.inputs < loaded.specialize(shapes={"x": (4,)}).memory.inputs
    for values in ([1, 2, 3], [2**31, -5, 3], [7, 8, 9], [4] * 5, [5] * 6, [3] * 6 + [-(2**31) - 1], [2] * 9):
        x = narrow.device.upload(values) if on_device else values
        assert loaded.run({"x": x})["y"].tolist() == [n * n for n in values]
    with pytest.raises(tw.InputError, match=r"'x' passes 32 bits.*specialize with these feeds"):
        narrow.run({"x": [2**31, 0, 0]})
    loaded = load([node("Neg", "x")], {"x": ("int64", [1])})
    for value in (1, 2**40):
        assert loaded.specialize({"x": [value]}).run({"x": [value]})["y"] == -value


def test_constants_are_exact_in_int64_and_a_borrowed_type_decides_nothing():
    nodes = [
        node("MatMul", "big big", "square"),
        node("Div", "square big", "same"),
        node("Sub", "same big", "zero"),
        node("CastLike", "zero x", "start"),
        node("Reshape", "start one", "flat"),
        node("Slice", "x flat one"),
    ]
    loaded = load(nodes, {"x": np.int32([5, 6])}, {"big": [[2**20]], "one": [1]})
    assert loaded.specialize().run({"x": [7, 8]})["y"].tolist() == [7]


def test_int32_wraps_without_a_check():
    x = {"x": np.int32([2**31 - 1])}
    assert load([node("Add", "x x")], x).run(x)["y"].tolist() == [-2]


def test_a_gather_index_out_of_range_is_an_error(backend):
    loaded = tw.load(model([node("Gather", "w i")], {"i": ("int64", [2])}, {"w": WEIGHTS}), backend=backend)
    for index in (3, -4):
        with pytest.raises(tw.InputError, match=r"'i'.*out of range.*from -3 to 2"):
            loaded.run({"i": [0, index]})
    np.testing.assert_array_equal(loaded.run({"i": [2, -3]})["y"], WEIGHTS[[2, 0]])


def test_a_plugins_converter(monkeypatch):
    def scaled_pair(one):
        assert isinstance(one, OnnxNode) and (one.op_type, one.opset, one.inputs[1]) == ("Pair", 3, None)
        x = one.inputs[0] * one.graph.constant(one.attributes["table"])
        return x, x + one.attributes["shift"]

    converters = {("mine", "Pair"): scaled_pair, ("mine", "Broken"): lambda _: 1 / 0, ("mine", "Odd"): lambda _: 5}
    monkeypatch.setattr(registry.installed(), "converters", converters)
    x, table = {"x": rows(2)}, model([], {}, {"table": np.float32([1, 2, 3])}).graph.initializer[0]
    got = load([node("Pair", "x _", "y z", domain="mine", table=table, shift=0.5)], x, outputs="y z", mine=3).run(x)
    np.testing.assert_array_equal(got["z"], rows(2) * [1, 2, 3] + 0.5)
    for op_type, message in (("Broken", "plugin failed with ZeroDivisionError"), ("Odd", "must give tensors")):
        with pytest.raises(tw.ModelError, match=message):
            load([node(op_type, "x", domain="mine")], x, mine=3).graph()


def test_a_chain_of_ten_thousand_nodes_in_reverse_order():
    nodes = [node("Add", f"v{n} one", f"v{n + 1}") for n in range(10_000)]
    graph = load(nodes[::-1], {"v0": rows(1)}, {"one": np.float32(1)}, outputs="v10000").graph()
    np.testing.assert_array_equal(tw.reference(graph, {"v0": rows(1)})["v10000"], rows(1) + 10_000)
