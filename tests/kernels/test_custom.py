"""tw.kernel: a user's kernels, in graphs of all kinds, and their mistakes."""

import inspect
import pickle
import re

import numpy as np
import pytest

import tileweld as tw
from support.examples import example
from support.onnx_cases import relative_error
from tileweld.blueprint.capabilities import Capabilities
from tileweld.compiler.check import check
from tileweld.custom import simulation

RANDOM = np.random.default_rng(0)
mamba = example("selective_scan")


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def alike(x, *_, **__):
    return x.shape, x.dtype


def graph_of(function, *arrays):
    graph = tw.Graph()
    results = function(*(graph.input(f"x{at}", x.shape, x.dtype) for at, x in enumerate(arrays)))
    for at, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{at}", result)
    return graph, {f"x{at}": x for at, x in enumerate(arrays)}


def run(function, *arrays, backend="vulkan-direct", **options):
    graph, feeds = graph_of(function, *arrays)
    return [*tw.compile(graph, backend, **options).run(feeds).values()]


def running_max(k, x, y):
    row = k.grid(x.shape[0])
    peak = k.variable(-np.inf)
    with k.loop(x.shape[1]) as column:
        peak.set(tw.maximum(peak.get(), x[row, column]))
        y[row, column] = peak.get()


def running_max_reference(x):
    return np.maximum.accumulate(x, 1)


cummax = tw.kernel(running_max, alike, running_max_reference)


def test_the_example(backend, capsys):
    assert mamba.main(["--backend", backend, "--length", "45", "--channels", "19"]) == 0
    assert "selective_scan, sigmoid, multiply" in capsys.readouterr().out


@pytest.mark.parametrize("minimal", [False, True])
def test_selective_scan_against_its_closed_form(minimal):
    x, dt, a, b, c = normal(2, 13, 7), abs(normal(2, 13, 7)), -abs(normal(7, 5)), normal(2, 13, 5), normal(2, 13, 5)
    time = np.cumsum(dt, 1, np.float64)
    decay = np.exp(np.maximum(time[:, :, None] - time[:, None], 0)[..., None] * a)
    want = np.einsum("ts,btscn,bsc,bsn,btn->btc", np.tri(13), decay, dt * x, b, c)
    device = tw.devices("opencl")[0]
    device = device.with_capabilities(Capabilities()) if minimal else device
    assert relative_error(run(mamba.scan, x, dt, a, b, c, backend="opencl", device=device)[0], want) < 1e-5


@pytest.mark.parametrize(("precision", "size"), [(None, 1), ("float16", 1), ("float16", 1e6), ("float16", 1e-8)])
def test_it_gets_views_epilogues_and_the_float16_promise(backend, precision, size):
    x = normal(13, 5) * np.float32(size)
    graph, feeds = graph_of(lambda x: tw.sum(abs(cummax(tw.permute(x, (1, 0))[::-1])) * 2, 0), x)
    program = tw.compile(graph, backend, precision=precision)
    assert [kernel.ops[-3:] for kernel in program.kernels] == [("running_max", "abs", "multiply"), ("sum",)]
    outputs = program.run(feeds)
    np.testing.assert_allclose(outputs["y0"], 2 * abs(np.maximum.accumulate(x.T, 1)).sum(0), rtol=1e-3)
    assert not check(program, graph.computation(), feeds, outputs).fault


def test_float16_spoils_neither_an_angle_nor_a_large_result_of_bytes():
    def write(k, angles, y):
        i, j = k.grid(*y.shape)
        y[i, j] = tw.sin(angles[i, j])

    sine, x, w = tw.kernel(write, alike, np.sin), normal(9, 40) * 30, normal(40, 11)
    (got,) = run(lambda x: sine((x @ w) @ np.eye(11)), x, precision="float16")
    assert relative_error(got, np.sin(x.astype(np.float64) @ w)) < 1e-3

    def grow(k, x, y):
        i = k.grid(x.shape[0])
        y[i] = tw.cast(x[i], "float32") * -1e4

    grown = tw.kernel(grow, lambda x: (x.shape, "float32"), lambda x: x * -1e4)
    x = RANDOM.integers(0, 256, (9, 5), np.uint8)
    np.testing.assert_allclose(run(lambda x: tw.sum(grown(x), 0), x, precision="float16")[0], x.sum(0) * -1e4, 1e-3)


def test_mandelbrot_from_constants_runs_on_the_device(backend):
    def escape(k, real, imaginary, counts, *, limit):
        i, j = k.grid(*counts.shape)
        x, y, count = k.variable(0.0), k.variable(0.0), k.variable(0)
        with k.loop(limit):
            u, v = x.get(), y.get()
            with k.when(u * u + v * v <= 4):
                x.set(u * u - v * v + real[j])
                y.set(2 * u * v + imaginary[i])
                count.set(count.get() + 1)
        counts[i, j] = count.get()

    def reference(real, imaginary, limit):
        c = real + 1j * imaginary[:, None]
        z, counts = np.zeros_like(c), np.zeros(c.shape, int)
        for _ in range(limit):
            counts += (inside := z.real**2 + z.imag**2 <= 4)
            z = np.where(inside, z * z + c, z)
        return counts

    op = tw.kernel(escape, lambda x, y, limit: ((*y.shape, *x.shape), "uint8"), reference)
    graph, real, imaginary = tw.Graph(), np.arange(-33, 10) / 16, np.arange(-18, 19) / 16
    graph.output("counts", op(graph.constant(real), imaginary, limit=12))
    program = tw.compile(graph, backend)
    assert program.kernels[0].ops == ("escape",)
    np.testing.assert_array_equal(program.run()["counts"], reference(real, imaginary, 12))


def test_tiles_take_products_views_and_reductions(backend):
    def write(k, a, b, y):
        i, j = k.grid(a.shape[0] // 2, (b.shape[1] + 2) // 3)
        rows, columns, total = 2 * i + np.arange(2), 3 * j + np.arange(3), k.variable(np.zeros((2, 3)))
        with k.loop((a.shape[1] + 3) // 4) as step:
            depth = 4 * step + np.arange(4)  # The last tile reads past the edge, and gets zeros.
            total.set(total.get() + a[rows[:, None], depth] @ b[depth[:, None], columns])
        mixed = tw.concat([tw.softmax(total.get()[1:], -1), tw.gather(total.get(), [0]) - tw.max(total.get())])
        for at in range(3):
            with k.when(columns[at] < y.shape[1]):
                y[rows, columns[at]] = mixed[:, at]

    def reference(a, b):
        blocks = np.pad(a @ b, ((0, 0), (0, 2))).reshape(3, 2, 3, 3)
        powers = np.exp(blocks[:, 1])
        rows = powers / powers.sum(-1, keepdims=True), blocks[:, 0] - blocks.max((1, 3))[..., None]
        return np.stack(rows, 1).reshape(6, 9)[:, :7]

    a, b = normal(6, 10), normal(10, 7)
    (got,) = run(tw.kernel(write, lambda a, b: ((6, 7), "float32"), reference), a, b, backend=backend)
    assert relative_error(got, reference(a.astype(np.float64), b)) < 1e-5


@pytest.mark.parametrize(
    "key", [1, (-1, 2), (slice(None), 3), (slice(2, None, -2), 0, slice(1, 4)), (1, [3, 0]), ([[2], [0]], [1, 3, 0])]
)
def test_indexing_is_numpy_s(key):
    def write(k, x, y):
        y[()] = x[key]

    x = normal(3, 4, 5)
    (got,) = run(tw.kernel(write, lambda _: (x[key].shape, "float32"), lambda x: x[key]), x)
    np.testing.assert_array_equal(got, x[key])


@pytest.mark.parametrize("dtype", ["float16", "int32", "int8", "uint8", "bool"])
def test_types(backend, dtype):
    def write(k, x, y):
        i = k.grid(x.shape[0])
        y[i] = x[i] ^ x[(i + 3) % 37] if dtype == "bool" else x[i] * 100 - x[(i + 3) % 37]

    def reference(x):
        return x ^ np.roll(x, -3) if dtype == "bool" else x * 100 - np.roll(x, -3)

    x = RANDOM.integers(0, {"bool": 2, "float16": 20}.get(dtype, 2**31), 37).astype(dtype)
    (got,) = run(tw.kernel(write, alike, reference), x, backend=backend)
    np.testing.assert_array_equal(got, reference(x), strict=True)


def test_no_index_leaves_a_buffer(backend):
    def write(k, x, where, y):
        i = k.grid(y.shape[0])
        y[i] = x[where[i]]
        with k.when(abs(where[i] // 2) > 50):
            y[where[i]] = 7.0

    op, x = tw.kernel(write, alike, lambda x, where: x[where]), normal(6)
    (got,) = run(op, x, np.int32([5, -1, 6, 2**31 - 1, -(2**31), 0]), backend=backend)
    np.testing.assert_array_equal(got, [x[5], 0, 0, 0, 0, x[0]])


def smooth(k, x, first, y, last, *, scale):
    """Reads one past the end, uses the length as a number, and has a result even if x is empty."""
    length, column = x.shape[0], k.grid(x.shape[1])
    total = k.variable(first[column])
    with k.loop(length) as t:
        total.set(total.get() + x[t, column] + x[t + 1, column])
        y[t, column] = total.get() + x[-1, column]
    last[column] = total.get() + tw.cast(column + scale, "float32")


def smooth_reference(x, first, scale):
    pairs = x + np.concatenate([x[1:], 0 * x[:1]])
    return first + pairs.cumsum(0) + x[-1:], first + pairs.sum(0) + np.arange(x.shape[1]) + scale


smoothed = tw.kernel(smooth, lambda x, first, scale: [alike(x), alike(first)], smooth_reference)


@pytest.mark.parametrize("fuse", [True, False])
def test_dims_and_several_results(backend, fuse):
    graph, n, m = tw.Graph(), tw.Dim("n", 100), tw.Dim("m", 30)
    # Past the live length, the logarithm leaves something other than zeros.
    y, last = smoothed(tw.log(graph.input("x", (n, m))), graph.input("first", (m,)), scale=2 * n + 1)
    graph.output("y", y - 1), graph.output("total", tw.sum(last))
    program = tw.compile(graph, backend, fuse=fuse)
    for length, width in [(32, 30), (7, 5), (20, 11), (0, 5), (1, 5)][: 5 if fuse else 2]:
        feeds = {"x": abs(normal(length, width)) + 1, "first": normal(width)}
        y, last = smooth_reference(np.log(feeds["x"].astype(np.float64)), feeds["first"], 2 * length + 1)
        for outputs in (program.run(feeds), tw.reference(graph, feeds)):
            np.testing.assert_allclose(outputs["y"], y - 1, 1e-5, 1e-5, strict=False)
            np.testing.assert_allclose(outputs["total"], last.sum(), 1e-5)


def test_work_that_is_needed_past_the_length_stays_out_of_the_kernel():
    graph, n = tw.Graph(), tw.Dim("n", 20)
    table = graph.output("table", tw.exp(graph.input("w", (20, 3))))
    graph.output("y", cummax(graph.input("x", (n, 3))) + table[:n])
    feeds = {"x": normal(9, 3), "w": normal(20, 3)}
    outputs, table = tw.compile(graph, "vulkan-direct").run(feeds), np.exp(feeds["w"].astype(np.float64))
    np.testing.assert_allclose(outputs["table"], table, 1e-5)
    np.testing.assert_allclose(outputs["y"], running_max_reference(feeds["x"]) + table[:9], 1e-5, 1e-6)


def test_the_cache_follows_what_the_kernel_does_and_not_its_text():
    def scaled(table):
        def write(k, x, y):
            i = k.grid(x.shape[0])
            y[i] = x[i] * table["factor"]

        return tw.kernel(write, alike, lambda x: x * table["factor"])

    x, table, cached = normal(11), {}, []
    for op, factor in [(same := scaled(table), 1.25), (same, 1.5), (scaled(table), 1.25)]:
        table["factor"] = factor
        graph, feeds = graph_of(op, x)
        with tw.compile(graph, "vulkan-direct") as program:
            np.testing.assert_array_equal(program.run(feeds)["y0"], x * np.float32(factor))
            cached.append(program.kernels[0].from_cache)
    assert cached == [False, False, True]
    first, second = run(lambda x: (scaled({"factor": 2})(x), scaled({"factor": 3})(x)), x)
    np.testing.assert_array_equal([first, second], [x * 2, x * 3])


def test_it_can_be_tuned_and_pickled():
    graph, feeds = graph_of(pickle.loads(pickle.dumps(cummax)), normal(70, 9))
    program = tw.compile(pickle.loads(pickle.dumps(graph)), "vulkan-direct", tune="rapid")
    np.testing.assert_array_equal(program.run(feeds)["y0"], np.maximum.accumulate(feeds["x0"], 1))


def test_a_large_kernel_is_checked_once_at_a_small_size(monkeypatch):
    shapes, graph = [], tw.Graph()
    op = tw.kernel(running_max, alike, lambda x: shapes.append(x.shape) or running_max_reference(x))
    monkeypatch.setattr("tileweld.custom.operator._AFFORDABLE", 2**22)
    op(op(graph.input("x", (30_001, 50_000))))
    ((rows, columns),) = shapes
    assert rows * columns < 2**20 and (rows % 16, columns % 16) == (1, 0)

    def whole(k, x, y):
        i = k.grid(1000)
        y[i] = x[999 - i]

    monkeypatch.setattr(simulation, "cost", lambda script: 2**40)
    assert tw.kernel(whole, alike, lambda x: x[::-1])(graph.input("y", (1000,))).shape == (1000,)


def test_the_check_can_be_given_its_data_loosened_or_left_out():
    def write(k, x, order, y):
        i = k.grid(x.shape[0])
        y[order[i]] = x[i] * 1.001

    def reference(x, order):
        return x[np.argsort(order)]

    def apply(**options):
        return graph_of(tw.kernel(write, alike, reference, **options), normal(9), np.zeros(9, np.int32))

    def shuffled(x, order):
        return x, RANDOM.permutation(len(order))

    with pytest.raises(tw.GraphError, match="so does another"):
        apply()
    with pytest.raises(tw.GraphError, match="differ"):
        apply(example=shuffled)
    apply(example=shuffled, tolerance=0.01), apply(check=False)


def wrong_value(k, x, y):
    i = k.grid(7)
    y[i] = x[i]
    with k.when(i > 5):
        y[i] = x[i + 1]  # differ .* 5 of 35 elements .* reads outside an operand


def wrong_only_where_defined(k, x, y):
    i = k.grid(7)
    y[i] = x[i] + 0 * tw.log(x[i])  # differ


def short_grid(k, x, y):
    i = k.grid(6)
    y[i] = x[i]  # 5 elements .* never written. The first is \[6, 0\]


def long_grid(k, x, y):
    i = k.grid(8)
    y[i] = x[i]  # invocation \[7\] writes element \[7, 0\] .* outside


def race(k, x, y):
    i, _ = k.grid(7, 2)
    y[i] = x[i]  # so does another


def escaped(k, x, y):
    total = 0.0
    with k.loop(7) as i:
        total = total + x[i]
    y[0] = total  # block has ended. Make a k.variable


def branches(k, x, y):
    if x[0, 0] > 0:  # can't branch
        y[0] = 1


def python_equality(k, x, y):
    with k.when(k.grid(7) == 0):  # tw.equal
        y[0] = 1


def no_with(k, x, y):
    k.when(x[0, 0] > 0)  # never entered
    y[()] = x[()]


def mixed_types(k, x, y):
    y[0] = x[0] * k.grid(7)  # float32 and int32. Convert with tw.cast


def wrong_type(k, x, y):
    y[0] = k.grid(7)  # is int32, but must be float32


def wrong_shape(k, x, y):
    y[0] = x[:, 0]  # shape \(7,\) doesn't fit shape \(5,\)


def float_index(k, x, y):
    y[0] = x[x[0, 0]]  # an index must be an integer


def out_of_range(k, x, y):
    y[0] = x[7]  # index 7 is out of range for axis 0


def too_many_indices(k, x, y):
    y[0] = x[0, 0, 0]  # has 2 axes


def writes_operand(k, x, y):
    x[0] = 1  # can only be read


def reads_result(k, x, y):
    y[0] += x[0]  # can only be written


def forgets_get(k, x, y):
    y[0] = k.variable(0.0)  # Take one with .get


def two_grids(k, x, y):
    k.grid(7), k.grid(5)  # one grid


def tile_as_count(k, x, y):
    with k.loop(k.grid(7)):  # can't be a tile
        y[0] = 1


def lacking(k, x, y):
    y[0] = tw.cumsum(x[0], 0)  # a kernel lacks


def misspelled(k, x, y):
    k.barrier()  # AttributeError


def unrolled(k, x, y):
    for _ in range(10_000):
        y[()] = 0  # over 50,000 operations


def idle(k, x, y):  # nothing is written
    pass


MISTAKES = [
    value
    for value in globals().copy().values()
    if inspect.isfunction(value) and value.__code__.co_firstlineno >= wrong_value.__code__.co_firstlineno
    if value.__module__ == __name__
]


@pytest.mark.parametrize("write", MISTAKES, ids=lambda write: write.__name__)
def test_a_mistake_has_the_user_s_line(write):
    source, first = inspect.getsourcelines(write)
    ((number, text),) = ((number, text) for number, text in enumerate(source, first) if "  # " in text)
    with pytest.raises(tw.GraphError) as caught:
        tw.kernel(write, alike, lambda x: x)(tw.Graph().input("x", (7, 5)))
    head, shown = str(caught.value).split("\n")
    assert head.startswith(f"{write.__name__}: {__file__}:{number}: ") and shown.strip() == text.strip()
    assert re.search(text.split("  # ")[1].strip(), head)


@pytest.mark.parametrize(
    ("infer", "reference", "message"),
    [
        (lambda x: x.shape[0], None, "infer must give"),
        (lambda x: (x.shape, "int64"), None, "has no int64"),
        (lambda x: (x.shape, "int16"), None, "can't have type int16"),
        (alike, lambda x: x.T, r"reference gives shape \(5, 7\)"),
        (alike, lambda x: (x, x), "a tuple of 1"),
        (alike, lambda x: x[9], "IndexError.* example"),
    ],
)
def test_a_mistake_in_the_other_functions(infer, reference, message):
    with pytest.raises(tw.GraphError, match=f"test_custom.py:.*{message}"):
        tw.kernel(running_max, infer, reference or running_max_reference)(tw.Graph().input("x", (7, 5)))


def test_a_tile_can_t_span_a_dim():
    with pytest.raises(tw.GraphError, match=r"shape \(n,\). Walk a long axis with k.loop"):
        tw.kernel(short_grid, alike, lambda x: x)(tw.Graph().input("x", (7, tw.Dim("n", 9))))
