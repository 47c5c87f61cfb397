"""Integer reductions and bounds at the ends of their types' ranges, against Python's own integers."""

import math
import operator

import numpy as np
import pytest
from onnx import helper

import tileweld as tw
from support.onnx_cases import model, node

RANDOM = np.random.default_rng(0)


def run(nodes, x, backend="vulkan-direct", **constants):
    with tw.load(model(nodes, {"x": x}, constants), backend) as loaded:
        return loaded.run({"x": x})["y"]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("length", [3, 1001, 70_001])
def test_a_mean_does_not_wrap(backend, dtype, length):
    x = RANDOM.integers(-(2**31), 2**31, (6, length)).astype(dtype)
    x[0], x[1], x[2], x[3] = 2**30, -(2**31), abs(x[2] // 2), length - 1
    x[3, 0] = -1
    got = run([node("ReduceMean", "x", axes=[1], keepdims=0)], x, backend)
    totals = [sum(row) for row in x.tolist()]
    assert got.dtype == dtype and got.tolist() == [abs(total) // length * (-1 if total < 0 else 1) for total in totals]


def test_a_mean_of_many_bytes_does_not_wrap():
    graph = tw.Graph()
    graph.output("y", tw.mean(graph.input("x", (9_000_001,), "uint8")))
    assert tw.compile(graph, "opencl").run({"x": np.full(9_000_001, 255, np.uint8)})["y"] == 255


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_length_is_rounded_down_exactly(backend, dtype):
    scales = RANDOM.integers(1, 2 ** RANDOM.integers(1, 22, (300, 1)))
    x = np.concatenate([[[3, 4], [0, 0]], scales * [3, -4], scales * [3, 4] - [0, 1], scales * [1, 0] + [0, 1]]).astype(
        dtype
    )
    got = run([node("ReduceL2", "x", axes=[1], keepdims=0)], x, backend)
    assert got.dtype == dtype and got.tolist() == [math.isqrt(a * a + b * b) for a, b in x.tolist()]


@pytest.mark.parametrize(
    ("op_type", "function", "bounds"),
    [
        ("Min", min, [2**63 - 1, 2**31, 7]),
        ("Max", max, [-(2**63), -(2**31) - 1, 7]),
        *(
            (op_type, function, [2**63 - 1, -(2**63), 5])
            for op_type, function in (("Less", operator.lt), ("GreaterOrEqual", operator.ge), ("Equal", operator.eq))
        ),
    ],
)
def test_a_bound_may_be_beyond_32_bits(op_type, function, bounds):
    x = np.array([[2**31 - 1], [-(2**31)], [5]], np.int64)
    for order in (1, -1):
        got = run([node(op_type, " ".join(["x", "bounds"][::order]))], x, bounds=np.array(bounds))
        assert got.tolist() == [[function(*(a, b)[::order]) for b in bounds] for (a,) in x.tolist()]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_64_bits_are_exact(dtype):
    info = np.iinfo(dtype)
    a, b = RANDOM.integers(info.min, info.max, (2, 301), dtype, True) >> RANDOM.integers(0, 60, (2, 301)).astype(dtype)
    a[:3], b[b == 0] = (info.max, info.min, 2**63 - 1), 1
    whole = [abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    cases = {
        "Mul": ([node("Mul", "x b")], a * b),
        "Div": ([node("Div", "x b")], np.array(whole, dtype)),
        "Mod": ([node("Mod", "x b")], a % b),
        "Less": ([node("Less", "x b")], a < b),
        "Max": ([node("Max", "x b")], np.maximum(a, b)),
        "ReduceMin": ([node("ReduceMin", "x", keepdims=0)], a.min()),
        "ArgMax": ([node("ArgMax", "x", keepdims=0)], a.argmax()),
        "TopK": ([node("TopK", "x k", "y places")], np.sort(a)[:-6:-1]),
        "CumSum": ([node("CumSum", "x zero")], a.cumsum()),
        "to float": ([node("Cast", "x", to=1)], a.astype(np.float32)),
        "to uint32": ([node("Cast", "x", to=12)], a.astype(np.uint32)),
    }
    for name, (nodes, want) in cases.items():
        np.testing.assert_array_equal(run(nodes, a, b=b, k=[5], zero=0), want, name, strict=True)
    floats = (a[3:] // 2).astype(np.float32) * np.float32(1.75)
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    np.testing.assert_array_equal(run([node("Cast", "x", to=code)], floats), floats.astype(dtype), strict=True)


def test_a_wrong_type_blames_neither_shapes_nor_the_graph_api():
    with pytest.raises(
        tw.ModelError, match=r"^Sqrt node .* is int32, but must be float32, float16 or bfloat16\. Export"
    ) as raised:
        run([node("Sqrt", "x")], np.array([4], np.int32))
    assert "tw.cast" not in str(raised.value)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32"])
@pytest.mark.parametrize("op_type", ["Div", "Mod"])
def test_a_division_by_zero_is_an_error(op_type, dtype):
    with pytest.raises(tw.InputError, match="divided by zero"):
        run([node(op_type, "seven x")], np.array([2, 0], dtype), seven=np.array(7, dtype))


def reader_of(dtype, op_type="Identity"):
    return tw.load(model([node(op_type, "x")], {"x": np.zeros(2, dtype)}, {}), "vulkan-direct")


@pytest.mark.parametrize(
    ("dtype", "values"), [("uint64", [2**63 + 1, 1]), ("uint64", [2**64 - 1, 1]), ("int64", [2**53 + 1, 1.0])]
)
def test_a_list_of_large_integers_is_not_rounded(dtype, values):
    assert reader_of(dtype).run({"x": values})["y"].tolist() == values


@pytest.mark.parametrize(
    ("given", "value", "taken"),
    [
        ("int32", 70_000, "int16"),
        ("int32", -1, "uint16"),
        ("int32", -1, "uint32"),
        ("int64", -1, "uint32"),
        ("int64", -1, "uint64"),
        ("int64", 2**40, "int32"),
        ("uint32", 3 * 10**9, "int32"),
        ("uint64", 2**63 + 1, "int64"),
    ],
)
def test_bits_are_never_read_as_another_type(given, value, taken):
    x = np.array([value, 1], given)
    for array in (x, tw.devices("vulkan-direct")[0].upload(x)):
        with pytest.raises(tw.InputError, match=taken):
            reader_of(taken).run({"x": array})


def test_an_int64_result_that_fits_suits_an_input_of_int32():
    negate = reader_of("int64", "Neg")
    negate.run({"x": [2**40, 1]})
    y = negate.run({"x": [5, -7]}, to_host=False)["y"]
    assert reader_of("int32").run({"x": y})["y"].tolist() == [-5, 7]


def test_specializing_for_shapes_does_not_depend_on_earlier_runs():
    negate = reader_of("int64", "Neg")
    negate.run({"x": [1, 2]})
    assert negate.specialize(shapes={"x": (2,)}).run({"x": [2**40, 1]})["y"].tolist() == [-(2**40), -1]
