"""A graph with Dims gives what the same graph gives when it is built for the exact shapes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tileweld as tw
from tileweld.conformance.switches import switched
from tileweld.graph.sizes import Size, value_of

N, M = tw.Dim("n", max=300), tw.Dim("m", max=40)


def weights(*shape):
    return (np.random.default_rng(len(shape)).standard_normal(shape) / 4).astype(np.float32)


def images(x):
    y = tw.relu(tw.conv2d(x, weights(8, 3, 3, 4), weights(8), padding=1))
    y = tw.max_pool(tw.conv2d(y, weights(8, 3, 3, 1), groups=8, padding=1) - 9, 3, 2, 1)
    return y, tw.mean(tw.conv2d(y, weights(5, 3, 3, 8), stride=2, padding=1), (1, 2))


#: By name: the inputs' shapes for two lengths, and the outputs.
GRAPHS = {
    "elementwise": (lambda n, m: [(n, m), (m,), (n, 1)], lambda a, b, c: tw.tanh(a * b) + c),
    "three operands": (lambda n, m: [(n, m), (m,), (n, 1)], lambda a, b, c: tw.clip(a, b, c)),
    "reductions": (
        lambda n, m: [(3, n, m)],
        lambda x: (tw.sum(x, 1), tw.max(x - 9, (1, 2)), tw.min(x + 9, 2), tw.mean(x), tw.logsumexp(x, 1)),
    ),
    "extremes": (
        lambda n, m: [(m, n, 3)],
        lambda x: (tw.argmax(x - 9, (1, 2)), tw.argmin(x * 0 + np.inf, 1, last=True)),
    ),
    "norms": (lambda n, m: [(m, n, 8)], lambda x: (tw.softmax(x, 1), tw.layer_norm(x), tw.rms_norm(x, axis=1))),
    "products": (lambda n, m: [(2, n, 8), (2, m, 8)], lambda a, b: (a @ tw.permute(b, (0, 2, 1))) @ b @ weights(8, 5)),
    "merged axes": (
        lambda n, m: [(m, n, 6)],
        lambda x: (
            tw.reshape(tw.reshape(x, (-1, 6)) @ weights(6, 4), (*x.shape[:2], 2, 2)),
            tw.reshape(x, (x.shape[1], 2, x.shape[0], 3)),
            tw.reshape(tw.permute(x, (2, 1, 0)), -1),
        ),
    ),
    "slices": (lambda n, m: [(n, 4, m)], lambda x: (x[-1], x[1:, :, ::-1], x[::3, 1:3], x[:, :, -1:] * x[0])),
    "a table": (
        lambda n, m: [(n, 4), (m, 4)],
        lambda a, b: a + tw.slice(tw.tanh(a[:1]) * weights(340, 4), [b.shape[0]], [b.shape[0] + a.shape[0]]),
    ),
    "joins": (
        lambda n, m: [(n, 3), (m, 3)],
        lambda a, b: (tw.concat([a, b]), tw.concat([weights(2, 3), a * 2, weights(1, 3), b]), tw.concat([a, -a], 1)),
    ),
    "borders": (lambda n, m: [(n, m)], lambda x: (tw.pad(x, [(2, 3), (0, 1)], value=7), tw.pad(x, [(1, -1), (1, 0)]))),
    "gathers": (
        lambda n, m: [(n, 5), (m,)],
        lambda x, i: (tw.gather(x, -tw.cast(i > 0, "int32")), tw.gather(x, [-1, 0]), tw.gather(x, [4, 1], 1)),
    ),
    "scans": (lambda n, m: [(m, n)], lambda x: (tw.cumsum(x), tw.cumsum(x, 0, exclusive=True, reverse=True))),
    "rows sorted": (lambda n, m: [(n, 7)], lambda x: tw.topk(x, 3)),
    "along an axis": (lambda n, m: [(n, m)], lambda x: tw.take_along_axis(x, tw.argmax(x, 1, keepdims=True), 1)),
    "sizes as values": (lambda n, m: [(n, m)], lambda x: x * (x.shape[0] // 2 + x.shape[1])),
    "enlarged": (
        lambda n, m: [(1, n, m, 2)],
        lambda x: (
            tw.resize(x, scale=2),
            tw.resize(x, scale=(3, 2), method="bicubic"),
            tw.resize(x, scale=2, rounding="floor"),
        ),
    ),
    "images": (lambda n, m: [(2, n, m, 4)], images),
}
LENGTHS = [(33, 5), (2, 2), (256, 32), (1, 1), (257, 33), (5, 4)]


def build(name, n, m):
    shapes, function = GRAPHS[name]
    graph = tw.Graph()
    results = function(*(graph.input(f"x{at}", shape) for at, shape in enumerate(shapes(n, m))))
    for at, result in enumerate(results if isinstance(results, tuple) else [results]):
        graph.output(f"y{at}", result)
    return graph


def check(name, run, lengths):
    for n, m in lengths:
        random = np.random.default_rng(n)
        feeds = {f"x{at}": random.standard_normal(shape, np.float32) for at, shape in enumerate(GRAPHS[name][0](n, m))}
        for output, want in tw.reference(build(name, n, m), feeds).items():
            got = np.asarray(run(feeds)[output])
            assert got.shape == want.shape
            np.testing.assert_allclose(got, want, 2e-4, 2e-4, err_msg=f"{output} at {n}, {m}")


@pytest.mark.parametrize("name", GRAPHS)
def test_the_reference_takes_the_lengths_from_the_feeds(name):
    graph = build(name, N, M)
    check(name, lambda feeds: tw.reference(graph, feeds), LENGTHS)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize(
    ("backend", "lengths"),
    [
        ("vulkan-direct", [(30, 7), (5, 32), (32, 5)]),
        *(pytest.param(name, LENGTHS, marks=pytest.mark.full) for name in ("opencl", "vulkan")),
    ],
)
def test_nan_past_the_live_length_changes_nothing(backend, lengths, name):
    program = tw.compile(build(name, N, M), backend)

    def run(feeds):
        # Whatever a run leaves in its buffers is padding for the next, which is why the lengths shrink.
        spoilt = {name: np.full_like(value, np.nan) for name, value in feeds.items()}
        outputs = program.run({name: program.device.upload(value) for name, value in feeds.items()}, to_host=False)
        assert all(np.array_equal(outputs[name], value, True) for name, value in program.run(feeds).items())
        program.run(spoilt)
        return outputs

    check(name, run, lengths)


EXPRESSIONS = st.recursive(
    st.sampled_from(["n", "m"]) | st.integers(-9, 9).map("({})".format),
    lambda inner: (
        st.tuples(inner, st.sampled_from("+-*"), inner).map(lambda parts: "({} {} {})".format(*parts))
        | st.tuples(inner, st.sampled_from(["//", "%"]), st.sampled_from([-3, 1, 2, 4, 6, 32])).map(
            lambda parts: "({} {} {})".format(*parts)
        )
    ),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(EXPRESSIONS, st.integers(0, 300), st.integers(0, 40))
def test_sizes_compute_as_integers_do_and_stay_within_their_bounds(text, n, m):
    size, want = eval(text, {"n": N, "m": M}), eval(text, {"n": n, "m": m})
    assert value_of(size, {"n": n, "m": m}) == want
    assert not isinstance(size, Size) or size.low <= want <= size.high


def test_what_a_graph_cannot_know_is_refused_when_it_is_built():
    x = tw.Graph().input("x", (N, M))
    with pytest.raises(tw.GraphError, match="split: this needs the value of m, which shows only in a run"):
        tw.split(x, M)
    with pytest.raises(tw.GraphError, match="sizes n and m"):
        x + tw.permute(x, (1, 0))
    with pytest.raises(tw.GraphError, match="can't branch"):
        bool(N > 3)
    for bad in (lambda: tw.Dim("", 3), lambda: tw.Dim("n", 0), lambda: tw.Dim("n", 2.5), lambda: tw.Dim("n", 2**31)):
        with pytest.raises(tw.GraphError, match="Dim"):
            bad()


@pytest.mark.parametrize(
    ("shapes", "message"),
    [([(N,), (tw.Dim("n", 7),)], "two Dims are named 'n'"), ([(N + M,), (N,)], "no axis of an input is the Dim 'm'")],
)
def test_dims_that_no_run_could_tell_are_refused_at_compile_time(shapes, message):
    graph = tw.Graph()
    for at, shape in enumerate(shapes):
        graph.output(f"y{at}", -graph.input(f"x{at}", shape))
    with pytest.raises(tw.GraphError, match=message):
        tw.compile(graph)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        ((301, 2), (301, 2), "makes n = 301, but the max of n is 300"),
        ((5, 2), (6, 2), r"Input 'b' has shape \(6, 2\), but must have \(n, 2\), and input 'a' makes n = 5"),
        ((5, 3), (5, 2), r"Input 'a' has shape \(5, 3\), but must have \(n, 2\)"),
        ((), (5, 2), r"Input 'a' has shape \(\)"),
        ((2, 2), (2, 2), r"index at test_lengths.py:\d+ needs n >= 3, but the inputs make n = 2"),
    ],
)
def test_lengths_that_the_graph_does_not_take_get_a_clear_error(a, b, message):
    graph = tw.Graph()
    graph.output("y", (graph.input("a", (N, 2)) + graph.input("b", (N, 2)))[2])
    with pytest.raises(tw.InputError, match=message):
        tw.compile(graph).run({"a": np.zeros(a), "b": np.zeros(b)})


@pytest.mark.parametrize("name", GRAPHS)
def test_four_buffers_are_enough_with_one_taken_by_the_lengths(name):
    device = tw.devices("vulkan-direct")[0]
    device = device.with_capabilities(switched(device.capabilities, "few-buffers"))
    check(name, tw.compile(build(name, N, M), device=device).run, [(30, 7), (9, 5)])


@pytest.mark.parametrize(
    "question", ["N == 3", "N != M", "bool(N % 4)", "N % 2 == 0", "N == 1.0", "N in (1, 2)", "max(N, M)", "not N"]
)
def test_a_question_that_only_a_run_could_answer_raises(question):
    with pytest.raises(tw.GraphError, match="only in a run"):
        eval(question)


def test_a_question_that_the_bounds_settle_is_answered():
    assert all([N + 1, N != 301, N % 4 < 4, (4 - N % 4) % 4 >= 0, N + -N % 4 <= 300, N // 2 * 2 <= N, (N, 2) == (N, 2)])


@pytest.mark.parametrize("most", [300, 299])
def test_a_border_of_a_symbolic_width_holds_its_value_at_every_length(most, poisoned):
    n, graph = tw.Dim("n", most), tw.Graph()
    x = tw.exp(graph.input("x", (n, 2)))
    graph.output("after", tw.pad(x, ((0, (4 - n % 4) % 4), (0, 0))))
    graph.output("both", tw.pad(x, ((n % 3, -n % 16), (n // 8, 1)), value=7))
    program = tw.compile(graph, "vulkan-direct")
    for length in (5, 6, 8, 32, 7, 1, 0):
        x = np.random.default_rng(length).standard_normal((length, 2))
        got = program.run({"x": x})
        np.testing.assert_allclose(got["after"], np.pad(np.exp(x), ((0, -length % 4), (0, 0))), 1e-5)
        widths = ((length % 3, -length % 16), (length // 8, 1))
        np.testing.assert_allclose(got["both"], np.pad(np.exp(x), widths, constant_values=7), 1e-5)


def test_arithmetic_on_sizes_never_wraps():
    n, graph = tw.Dim("n", 2**20), tw.Graph()
    x = graph.input("x", (n,))
    graph.output("cube", x[:1] * (n * n * n))
    graph.output("rest", x[:1] * (n * 99_999 % 100_003))
    program = tw.compile(graph, "vulkan-direct")
    for length in (10, 2000, 30_000):
        got = program.run({"x": np.ones(length)})
        assert (got["cube"][0], got["rest"][0]) == (np.float32(length**3), length * 99_999 % 100_003)
    graph.output("whole", tw.cast(x[:1], "int32") * (n * n))
    with pytest.raises(tw.LimitError, match="2,500,000,000"):
        tw.compile(graph, "vulkan-direct").run({"x": np.ones(50_000)})


def test_padding_on_the_left_up_to_a_fixed_length(poisoned):
    graph, n = tw.Graph(), tw.Dim("n", max=40)
    graph.output("y", tw.pad(tw.exp(graph.input("x", (n, 3))), ((64 - n, n // 4), (0, 0)), value=1.5))
    program = tw.compile(graph, "vulkan-direct")
    for length in (30, 9, 17):
        x = np.random.default_rng(length).normal(size=(length, 3))
        want = np.pad(np.exp(x), ((64 - length, length // 4), (0, 0)), constant_values=1.5)
        np.testing.assert_allclose(program.run({"x": x})["y"], want, 1e-6)


def test_the_reference_sorts_a_symbolic_axis():
    graph, x = tw.Graph(), np.random.default_rng(0).standard_normal((2, 77), np.float32)
    graph.output("y", tw.argsort(graph.input("x", (2, tw.Dim("n", 500)))))
    np.testing.assert_array_equal(tw.reference(graph, {"x": x})["y"], np.argsort(x))
