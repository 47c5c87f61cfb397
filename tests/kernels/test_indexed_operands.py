"""Kernels that read through an index, and what makes that index: paged attention, tiles of experts, and a router."""

import numpy as np
import pytest

import tileweld as tw
from support.gpus import LARGE
from support.onnx_cases import relative_error
from tileweld import fusion
from tileweld.conformance.switches import switched
from tileweld.graph.ops.experts import grouped_matmul
from tileweld.graph.primitives import Attention, Matmul
from tileweld.kernels.attention.problem import AttentionProblem
from tileweld.kernels.contraction.problem import GemmProblem

full = pytest.mark.full
SWITCHES = ["native", *(pytest.param(each, marks=full) for each in ("gpu", "gpu+no-layout", "gpu+no-fragments"))]


def inputs_of(graph, feeds):
    return [graph.input(name, x.shape, x.dtype) for name, x in feeds.items()]


def run(graph, feeds, switch):
    device = tw.devices("vulkan-direct")[0]
    return tw.compile(graph, device=device.with_capabilities(switched(device.capabilities, switch))).run(feeds)


def groups_with(graph, kind):
    groups = fusion.plan(graph.computation(), LARGE).groups
    return groups, [each.body for each in groups if each.body.root and isinstance(each.body.root.op, kind)]


@pytest.mark.parametrize("switch", SWITCHES)
@pytest.mark.parametrize("queries", [3, pytest.param(37, marks=full)])
def test_attention_reads_pages_where_they_lie(queries, switch):
    random, graph = np.random.default_rng(0), tw.Graph()
    shapes = {"q": (1, 4, queries, 16), "k": (200, 2, 16), "v": (200, 2, 16)}
    feeds = {name: random.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}
    feeds["slots"] = random.permutation(200)[:71].astype(np.int32)
    q, *caches, slots = inputs_of(graph, feeds)
    graph.output("y", tw.attention(q, *(tw.permute(tw.gather(x, slots), (1, 0, 2))[None] for x in caches)))

    k, v = (feeds[name][feeds["slots"]].astype(np.float64).swapaxes(0, 1).repeat(2, 0) for name in "kv")
    weights = np.exp(feeds["q"] @ k.swapaxes(1, 2) / 4)
    assert relative_error(run(graph, feeds, switch)["y"], weights / weights.sum(3, keepdims=True) @ v) < 1e-3
    groups, (body,) = groups_with(graph, Attention)
    assert not [edge for group in groups for edge in group.writes if edge.size % (71 * 16) == 0]
    assert AttentionProblem(body).sharing == 2


@pytest.mark.parametrize("switch", SWITCHES)
def test_tiles_that_the_routing_leaves_empty_are_skipped(switch):
    random, graph = np.random.default_rng(0), tw.Graph()
    shapes, choices = {"x": (150, 72), "experts": (5, 72, 40)}, np.repeat([0, 3, 4], [128, 21, 1])
    feeds = {name: random.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}
    feeds["ends"] = np.bincount(choices).cumsum(dtype=np.int32)
    graph.output("y", grouped_matmul(*inputs_of(graph, feeds)))
    want = np.einsum("rk,rkn->rn", feeds["x"].astype(np.float64), feeds["experts"][choices])
    assert relative_error(run(graph, feeds, switch)["y"], want) < 1e-3
    assert GemmProblem(*groups_with(graph, Matmul)[1], LARGE).batch_mask is not None


@full
@pytest.mark.parametrize("switch", SWITCHES)
def test_a_product_that_has_another_use_is_not_skipped(switch):
    random, graph = np.random.default_rng(0), tw.Graph()
    feeds = {name: random.standard_normal((3, 20, 20), np.float32) for name in "ab"}
    feeds["mask"] = np.array([True, False, True])[:, None, None]
    a, b, mask = inputs_of(graph, feeds)
    graph.output("y", tw.where(mask, product := a @ b, 2 * product))
    want = feeds["a"].astype(np.float64) @ feeds["b"] * (2 - feeds["mask"])
    assert relative_error(run(graph, feeds, switch)["y"], want) < 1e-6


@pytest.mark.parametrize("switch", SWITCHES)
def test_the_greatest_few_of_a_short_row_are_selected_in_order(switch):
    """There are ties, NaNs, and a row with hardly anything above the least float of all."""
    random, graph = np.random.default_rng(0), tw.Graph()
    x = random.integers(-9, 9, (5, 61)).astype(np.float32)
    x[1], x[1, 40], x[2, 7::20] = -np.inf, -3, np.nan
    graph.output("y", tw.topk(graph.input("x", x.shape), 6)[1])
    want = np.argsort(np.where(np.isnan(x), -np.inf, -x), 1, "stable")[:, :6]
    assert np.array_equal(run(graph, {"x": x}, switch)["y"], want)
