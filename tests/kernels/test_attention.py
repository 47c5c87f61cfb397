"""Every schedule of fused attention, against NumPy in float64."""

import numpy as np
import pytest

import tileweld as tw
from support.gpus import LARGE
from support.onnx_cases import relative_error
from tileweld import fusion, kernels
from tileweld.conformance.switches import switched
from tileweld.graph.primitives import Attention
from tileweld.model.programs import program_of

LEAST = float(np.finfo(np.float32).min)


def attend(q, k, v, bias=0.0, causal=False):
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + bias
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], k.shape[2] - q.shape[2]), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights / weights.sum(3, keepdims=True) @ v


def operands(heads, shared, queries, keys, depth, width, dtype=np.float32):
    random = np.random.default_rng(keys)
    shapes = {"q": (2, heads, queries, depth), "k": (2, shared, keys, depth), "v": (2, shared, keys, width)}
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def graph_of(function, feeds):
    graph = tw.Graph()
    graph.output("y", function(*(graph.input(name, x.shape, x.dtype) for name, x in feeds.items())))
    return graph


def roots(graph, capabilities=LARGE):
    groups = fusion.plan(graph.computation(), capabilities).groups
    return [group.body.root.op for group in groups if group.body.root is not None]


def as_gpu(backend):
    device = tw.devices(backend)[0]
    return device.with_capabilities(switched(device.capabilities, "gpu"))


@pytest.mark.parametrize(
    ("backend", "switch", "dtype", "shape", "kinds"),
    [
        ("vulkan-direct", "gpu", "float16", (4, 2, 45, 70, 20, 16), {"fragments", "streamed"}),
        ("vulkan-direct", "gpu+no-layout", "float16", (4, 2, 45, 70, 20, 24), {"opaque", "streamed"}),
        ("vulkan-direct", "gpu", "float16", (6, 2, 1, 601, 16, 24), {"streamed"}),
        ("vulkan-direct", "gpu", "float32", (2, 2, 37, 37, 10, 7), {"streamed"}),
        ("opencl", "gpu", "float32", (3, 1, 2, 530, 6, 6), {"streamed"}),
        ("opencl", "native", "float32", (2, 1, 19, 23, 8, 5), {"buffered", "streamed"}),
    ],
)
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.full)])
def test_schedules_agree(backend, switch, dtype, shape, kinds, stride):
    device = tw.devices(backend)[0]
    device, feeds = device.with_capabilities(switched(device.capabilities, switch)), operands(*shape, dtype)
    feeds["bias"] = np.random.default_rng(0).standard_normal((shape[0], *shape[2:4])).astype(dtype)
    graph, want = graph_of(lambda *x: tw.attention(*x, causal=True), feeds), attend(**feeds, causal=True)
    offered = []

    def scheduler(plan, device):
        offered[:] = offered or kernels.schedules(plan.groups[0].body, device.capabilities)
        return [offered[number], *[None] * (len(plan.groups) - 1)]

    number = 0
    while number < max(1, len(offered)):
        got = program_of(graph, device, scheduler=scheduler).run(feeds)["y"]
        assert relative_error(got, want) < (1e-3 if dtype == "float16" else 1e-6), offered[number]
        number += stride
    assert {each.kind for each in offered} == kinds or not device.capabilities.fragments


@pytest.mark.parametrize("causal", [False, pytest.param(True, marks=pytest.mark.full)])
def test_peaks_that_jump_between_tiles_with_no_known_layout(causal):
    device = tw.devices("vulkan-direct")[0]
    device, feeds = (
        device.with_capabilities(switched(device.capabilities, "gpu+no-layout")),
        operands(2, 1, 41, 293, 16, 24, np.float16),
    )
    feeds["k"][0, 0, 101] = 6 * feeds["q"][0, 1, 7]
    feeds["k"][0, 0, 170] = 3 * feeds["q"][0, 0, 30]
    feeds["k"][1, 0, 200] = 4000 * np.sign(feeds["q"][1, 0, 3])
    feeds["q"][0, 0, 9, 2] = np.nan
    got = tw.compile(graph_of(lambda *x: tw.attention(*x, causal=causal), feeds), device=device).run(feeds)["y"]
    np.testing.assert_allclose(got, attend(**feeds, causal=causal), 2e-3, 1e-3)


def spelled(change, softmax=tw.softmax):
    return lambda q, k, v, *others: softmax(change(q @ tw.permute(k, (0, 1, 3, 2)), *others)) @ v


def by_hand(x):
    powers = tw.exp(x - tw.max(x, -1, keepdims=True))
    return powers / tw.sum(powers, -1, keepdims=True)


def without_nan(x):
    weights = tw.softmax(x)
    return tw.where(tw.not_equal(weights, weights), 0, weights)


def safe_softmax(x):
    return tw.where(tw.equal(tw.max(x, -1, keepdims=True), -np.inf), 0, tw.softmax(x))


GAPS = np.arange(70) - np.arange(70)[:, None]
#: How the scores are changed, the softmax, and the band and the number of changes that the root should have.
SPELLINGS = {
    "a soft cap": (lambda s, keep: tw.tanh(s / 3) * 3, by_hand, (None, None, 3)),
    "a triangle": (lambda s, keep: s * 0.3 + np.where(GAPS <= 0, 0, LEAST), tw.softmax, (None, 0, 1)),
    "a window": (lambda s, keep: tw.where((GAPS <= 2) & (GAPS > -9), s, -np.inf), tw.softmax, (-8, 2, 0)),
    "counted": (
        lambda s, keep: tw.where((tw.cast(s[0, 0, 0] * 0, "int32") + GAPS > 0) & keep, s, -np.inf),
        tw.softmax,
        None,
    ),
    "padding and a triangle": (lambda s, keep: tw.where(keep & (GAPS <= 0), s, -np.inf), tw.softmax, (None, 0, 1)),
    "finite padding": (lambda s, keep: s + tw.where(keep & (GAPS <= 0), 0.0, LEAST), tw.softmax, (None, None, 1)),
    "NaN zeroed": (lambda s, keep: s + tw.where(keep & (GAPS <= 0), 0.0, -np.inf), without_nan, (None, 0, 1)),
    "a safe softmax": (lambda s, keep: s + tw.where(keep & (GAPS <= 0), 0.0, -np.inf), safe_softmax, (None, 0, 1)),
    "a triangle with empty rows": (lambda s, keep: tw.where(GAPS < -3, s, LEAST), tw.softmax, (None, None, 1)),
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_spelling_is_found_and_a_row_with_no_key_is_what_it_is_unfused(name, precision):
    change, softmax, expected = SPELLINGS[name]
    feeds = operands(2, 2, 70, 70, 8, 8) | {"keep": np.arange(70) >= np.array([0, 5]).reshape(2, 1, 1, 1)}
    graph = graph_of(spelled(change, softmax), feeds)
    found = [(op.behind, op.ahead, len(op.modifiers)) for op in roots(graph) if isinstance(op, Attention)]
    assert found == ([expected] if expected else [])
    got = tw.compile(graph, device=as_gpu("vulkan-direct"), precision=precision).run(feeds)["y"]
    np.testing.assert_allclose(got, tw.reference(graph, feeds)["y"], atol=2e-2 if precision else 2e-5)


@pytest.mark.parametrize(
    ("backend", "switch", "dtype", "queries", "keys", "kinds"),
    [
        ("vulkan-direct", "gpu", "float16", 20, 70, {"fragments", "streamed"}),
        ("vulkan-direct", "gpu", "float32", 2, 601, {"streamed"}),
        ("opencl", "native", "float32", 19, 23, {"buffered", "streamed"}),
    ],
)
@pytest.mark.parametrize("softmax", [safe_softmax, pytest.param(without_nan, marks=pytest.mark.full)])
def test_each_family_gives_zeros_only_where_the_graph_does(backend, switch, dtype, queries, keys, kinds, softmax):
    device = tw.devices(backend)[0]
    device = device.with_capabilities(switched(device.capabilities, switch))
    feeds = operands(4, 4, queries, keys, 16, 16, dtype) | {"bias": np.zeros((4, queries, keys), dtype)}
    feeds["bias"][:, 0] = feeds["bias"][..., 5] = -np.inf
    feeds["k"][0, 0, -1, 0] = feeds["k"][0, 1, 5, 0] = feeds["q"][0, 2, 1, 0] = np.nan
    feeds["bias"][3, 1, 7] = np.inf
    want = attend(**feeds)
    want[1, :, 0] = want[0, 2:, 0] = 0
    want = want if softmax is safe_softmax else np.nan_to_num(want)
    attention = spelled(lambda s, bias: s / 4 + bias, softmax)
    graph = graph_of(lambda *inputs: attention(*(tw.cast(x, "float32") for x in inputs)), feeds)
    for kind in kinds if device.capabilities.fragments else kinds - {"fragments"}:

        def scheduler(plan, device, kind=kind):
            body = plan.groups[0].body
            assert isinstance(body.root.op, Attention) and len(plan.groups) == 1 + (keys > 512)
            chosen = next(each for each in kernels.schedules(body, device.capabilities) if each.kind == kind)
            return [chosen, None][: len(plan.groups)]

        got = program_of(graph, device, scheduler=scheduler).run(feeds)["y"]
        np.testing.assert_allclose(got, want, atol=2e-3 if dtype == "float16" else 2e-6, err_msg=kind)


def test_a_safe_softmax_keeps_the_tuning_results_of_one_that_zeroes_nan():
    feeds = operands(2, 2, 70, 70, 8, 8) | {"bias": np.zeros((70, 70), np.float32)}
    graphs = (graph_of(spelled(tw.add, softmax), feeds) for softmax in (safe_softmax, without_nan))
    safe, zeroing = (fusion.plan(graph.computation(), LARGE).groups[0].body for graph in graphs)
    assert safe.key == zeroing.key and safe.text != zeroing.text


def test_weights_that_are_an_output_too_are_left_in_memory():
    graph = tw.Graph()
    q, k, v = (graph.input(name, (1, 2, 9, 9)) for name in "qkv")
    graph.output("y", graph.output("weights", tw.softmax(q @ k)) @ v)
    assert not any(isinstance(op, Attention) for op in roots(graph))


def test_scores_too_many_for_any_tensor_take_no_memory():
    graph = tw.Graph()
    q, k, v = (
        graph.input(name, (1, heads, 32768, 64), "float16") for name, heads in zip("qkv", (32, 8, 8), strict=True)
    )
    graph.output("y", tw.attention(q, k, v, causal=True))
    (group,) = fusion.plan(graph.computation(), LARGE).groups
    assert group.body.root.op.ahead == 0 and len(group.reads) == 3
    with pytest.raises(tw.LimitError, match="34,359,738,368 elements"):
        fusion.plan(graph.computation(), LARGE, fuse=False)


@pytest.mark.parametrize("precision", [None, "float16"])
def test_lengths_of_queries_and_keys_vary_apart(precision):
    graph, queries, keys = tw.Graph(), tw.Dim("queries", 99), tw.Dim("keys", 700)
    q, k, v = graph.input("q", (2, 4, queries, 8)), graph.input("k", (2, 2, keys, 8)), graph.input("v", (2, 2, keys, 8))
    graph.output("y", tw.attention(q, k, v, causal=True))
    program = tw.compile(graph, device=as_gpu("vulkan-direct"), precision=precision)
    for lengths in ((30, 200), (9, 33), (1, 690), (1, 513)):
        feeds = operands(4, 2, *lengths, 8, 8)
        assert relative_error(program.run(feeds)["y"], attend(**feeds, causal=True)) < (2e-3 if precision else 1e-6)
        assert all("attention" in kernel.name for kernel in program.kernels)
        program.run({name: np.full_like(x, np.nan) for name, x in feeds.items()})


@pytest.mark.parametrize("size", [1, 30, 20_000])
def test_scores_of_any_size_that_keep_rising_or_falling(size):
    feeds = operands(1, 1, 40, 300, 8, 8)
    feeds["k"] += np.linspace(-3, 3, 300, dtype=np.float32)[:, None]
    feeds = {name: (x * (size if name != "v" else 1) / 4).astype(np.float16) for name, x in feeds.items()}
    got = tw.compile(graph_of(tw.attention, feeds), device=as_gpu("vulkan-direct")).run(feeds)["y"]
    assert relative_error(got, attend(**feeds)) < 1e-3


def test_keys_that_are_shared_out_leave_earlier_weights_in_float16():
    graph, random = tw.Graph(), np.random.default_rng(0)
    q = graph.input("x", (1, 4, 1, 64)) @ random.standard_normal((64, 64))
    graph.output("y", tw.attention(q, *(graph.input(name, (1, 4, 1024, 64)) for name in "kv")))
    product, attention, _ = fusion.plan(graph.computation(), LARGE, precision="float16").groups
    assert attention.body.root.op.splits > 1 and product.body.read_types[1] == np.float16


@pytest.mark.parametrize("softmax", [safe_softmax, pytest.param(without_nan, marks=pytest.mark.full)])
def test_wide_heads_take_float16_operands_and_keep_their_sums_in_float32(softmax):
    feeds, keep = operands(1, 1, 21, 37, 264, 260, np.float16), np.tri(21, 37, -1, bool)
    # Raw products pass float16's range, and so do the sums of values before their division.
    feeds = {"q": feeds["q"] * 100, "k": feeds["k"] * 100, "v": feeds["v"] * 1000 + 30_000}

    def attention(*x):
        change = spelled(lambda scores: tw.where(keep, scores * (1e-4 / np.sqrt(264)), -np.inf), softmax)
        return change(*(tw.cast(each, "float32") for each in x)) - 30_000

    with tw.compile(graph_of(attention, feeds), device=as_gpu("vulkan-direct")) as program:
        got, kinds = program.run(feeds)["y"], [kernel.schedule.kind for kernel in program.kernels]
    want = attend(feeds["q"] / np.float64(1e4), feeds["k"], feeds["v"], np.where(keep, 0, -np.inf))
    assert relative_error(got + 30_000, np.nan_to_num(want)) < 1e-3 and (got[:, :, 0] == -30_000).all()
    assert "tiled" not in kinds


@pytest.mark.parametrize(("length", "second", "modifiers"), [(70, 70, 1), (70, 31, 2), (3000, 3000, 1)])
def test_a_mask_for_packed_sequences_costs_nothing_if_there_is_one(length, second, modifiers):
    feeds, at = operands(1, 1, length, length, 8, 8), np.arange(length, dtype=np.int32)

    graph = tw.Graph()
    positions = graph.constant(at)
    documents = tw.cumsum(tw.cast(tw.equal(positions, second), "int32"), 0)
    mask = tw.less_equal(positions[None], positions[:, None]) & tw.equal(documents[None], documents[:, None])
    graph.output("y", tw.attention(*(graph.input(name, x.shape, x.dtype) for name, x in feeds.items()), mask))
    (root,) = (op for op in roots(graph) if isinstance(op, Attention))
    assert (root.ahead, len(root.modifiers)) == (0, modifiers)
    if length < 100:
        bias = np.where((at >= second) == (at >= second)[:, None], 0, -np.inf)
        assert relative_error(tw.compile(graph).run(feeds)["y"], attend(**feeds, bias=bias, causal=True)) < 1e-6
