"""The kernels for warpgroups, on any device: the core's stand-in does their products."""

import random
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import relative_error
from tileweld import kernels
from tileweld.blueprint import warpgroups
from tileweld.compiler import probe
from tileweld.model.programs import program_of
from tileweld.plugin import FragmentShape


def run(graph, device, feeds, seed, persistent=False):
    """With one of the schedules for warpgroups, which takes its tiles in turn if asked."""

    def scheduler(plan, device):
        offered = [kernels.schedules(group.body, device.capabilities) for group in plan.groups]
        mine = [[x for x in some if x.kind == "squads" and bool(x.groups) == persistent] for some in offered]
        assert any(mine)
        return [random.Random(seed).choice(some or [None]) for some in mine]

    with program_of(graph, device, scheduler=scheduler, cache=False) as program:
        return program.run(feeds)["y"], [str(kernel.schedule) for kernel in program.kernels]


def seeds(quick, full):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.full) for n in range(quick, full))]


@pytest.mark.parametrize("seed", seeds(1, 4))
@pytest.mark.parametrize("constant", [True, pytest.param(False, marks=pytest.mark.full)])
def test_a_gate_shares_its_tiles(with_warpgroups, constant, seed):
    rng, graph = np.random.default_rng(seed), tw.Graph()
    x, w = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((331, 72), (72, 2 * 112)))
    graph._resident = True
    weights = graph.constant(w) if constant else graph.input("w", w.shape, w.dtype)
    both = graph.input("x", x.shape, x.dtype) @ weights
    graph.output("y", tw.relu(both[:, :112]) - 2 * both[:, 112:])
    feeds = {"x": x} | ({} if constant else {"w": w})
    device = with_warpgroups("opencl", 224 << 10, units=1)
    if not device.capabilities.fragments:  # Only such devices get gates.
        device = device.with_capabilities(replace(device.capabilities, fragments=(FragmentShape("f16", 16, 16, 16),)))
    got, schedules = run(graph, device, feeds, seed, persistent=bool(seed % 2))
    gate, up = np.split(x.astype(np.float64) @ w, 2, 1)
    assert len(schedules) == 1 and np.array_equal(got, np.maximum(gate, 0) - 2 * up), schedules


@pytest.mark.parametrize("seed", seeds(1, 6))
def test_concatenated_rows_are_read_where_they_lie(with_warpgroups, seed):
    rng, graph = np.random.default_rng(seed), tw.Graph()
    a, b, w = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((2, 331, 64), (331, 192), (320, 40)))
    heads = tw.reshape(tw.permute(graph.input("a", a.shape, a.dtype), (1, 0, 2)), (331, 128))
    graph.output("y", tw.concat([heads, graph.input("b", b.shape, b.dtype)], 1) @ graph.constant(w))
    device = with_warpgroups("opencl", 224 << 10, units=1)
    got, schedules = run(graph, device, {"a": a, "b": b}, seed, persistent=not seed % 2)
    assert len(schedules) == 1 and np.array_equal(got, np.hstack([*a, b]).astype(np.float64) @ w), schedules


@pytest.mark.parametrize("seed", seeds(1, 5))
@pytest.mark.parametrize(
    ("backend", "dtype", "sizes", "constant", "persistent"),
    [
        ("opencl", "float16", (384, 328, 96), True, True),
        ("opencl", "float16", (131, 24, 63), True, False),
        ("opencl", "float16", (384, 136, 128), False, True),
        ("opencl", "int8", (256, 400, 96), True, True),
        ("opencl", "uint8", (70, 144, 33), True, False),
        ("opencl", "float16", (300, 328, 90), True, False),
        ("vulkan-direct", "float16", (99, 200, 70), True, True),
        ("vulkan-direct", "float16", (150, 72, 40), False, True),
    ],
)
def test_products_are_exact(with_warpgroups, backend, dtype, sizes, constant, persistent, seed):
    (m, k, n), rng, graph = sizes, np.random.default_rng(seed), tw.Graph()
    low, high = (-2, 3) if dtype == "float16" else (np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
    a, b, c = (rng.integers(low, high, shape) for shape in ((2, m, k), (k, n), (2, m, n)))
    feeds = {"a": a.astype(dtype)} | ({} if constant else {"b": b.astype(dtype)})
    lhs = graph.input("a", a.shape, dtype)
    rhs = graph.constant(b.astype(dtype)) if constant else graph.input("b", b.shape, dtype)
    y = lhs @ rhs if dtype == "float16" else tw.matmul_integer(lhs, rhs)
    graph.output("y", y + graph.input("c", y.shape, y.dtype))
    device = with_warpgroups(backend, 224 << 10 if backend == "opencl" else None, units=1)
    got, schedules = run(graph, device, feeds | {"c": c.astype(y.dtype)}, seed, persistent)
    assert np.array_equal(got, a @ b + c), schedules


@pytest.mark.parametrize("seed", seeds(1, 4))
def test_a_convolution_is_exact(with_warpgroups, seed):
    rng, graph = np.random.default_rng(seed), tw.Graph()
    x, w = rng.integers(-2, 3, (2, 13, 11, 24)), rng.integers(-2, 3, (72, 3, 3, 24))
    image = graph.input("x", x.shape, "float16")
    graph.output("y", tw.conv2d(image, graph.constant(w.astype(np.float16)), padding=1))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
    got, schedules = run(graph, with_warpgroups("opencl", 224 << 10, 1), {"x": x.astype(np.float16)}, seed)
    assert np.array_equal(got, np.einsum("nyxcij,oijc->nyxo", windows, w)), schedules


@pytest.mark.parametrize("seed", seeds(1, 3))
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), [(70, 101, 24, 40), (45, 45, 13, 7)])
def test_attention(with_warpgroups, queries, keys, depth, width, seed):
    rng, graph = np.random.default_rng(seed), tw.Graph()
    shapes = {"q": (1, 2, queries, depth), "k": (1, 1, keys, depth), "v": (1, 1, keys, width), "bias": (queries, keys)}
    feeds = {name: rng.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}
    graph.output("y", tw.attention(*(graph.input(name, x.shape, x.dtype) for name, x in feeds.items()), causal=True))
    q, k, v, bias = (x.astype(np.float64) for x in feeds.values())
    weights = np.exp(q @ k.swapaxes(2, 3) / np.sqrt(depth) + bias) * np.tri(queries, keys, keys - queries)
    got, schedules = run(
        graph, with_warpgroups("vulkan-direct" if tw.devices("opencl")[0].software else "opencl"), feeds, seed
    )
    assert relative_error(got, weights / weights.sum(3, keepdims=True) @ v) < 1e-3, schedules


def test_warpgroups_that_fail_their_probe_are_left_alone(with_warpgroups, monkeypatch):
    trial = probe.warpgroup_trial
    monkeypatch.setattr(probe, "warpgroup_trial", lambda *args: (*trial(*args)[:2], trial(*args)[2] + 1))
    device, graph, a = with_warpgroups("opencl"), tw.Graph(), np.arange(64 * 64).reshape(64, 64) % 5
    monkeypatch.setattr(device._session(), "probed", {})
    graph.output("y", graph.input("a", a.shape, "float16") @ graph.constant(a.astype(np.float16)))
    seen = []

    def scheduler(plan, device):
        seen.append(device)
        return [
            next((x for x in kernels.schedules(plan.groups[0].body, device.capabilities) if x.kind == "squads"), None)
        ]

    with program_of(graph, device, scheduler=scheduler) as program:
        assert program.kernels[0].schedule.kind != "squads"
        assert np.array_equal(program.run({"a": a.astype(np.float16)})["y"], a @ a)
    assert device.capabilities.squad_memory and not seen[-1].capabilities.squad_memory


def test_bfloat16(with_warpgroups, monkeypatch):
    device, graph, rng = with_warpgroups("vulkan-direct"), tw.Graph(), np.random.default_rng(0)
    (shape, *_), layout = device.capabilities.fragments, warpgroups.LAYOUT
    shapes = (*device.capabilities.fragments, shape._replace(element="bf16"))
    device = device.with_capabilities(replace(device.capabilities, fragments=shapes, fragment_layout=layout))
    monkeypatch.setattr(device._session(), "probed", {"bfloat16": True})
    x, w = (rng.standard_normal(size).astype(ml_dtypes.bfloat16) for size in ((1, 1, 70, 24), (24, 40)))
    given = graph.input("x", x.shape, x.dtype)
    graph.output("y", tw.attention(given, given, given, causal=True) @ graph.constant(w, w.dtype))
    got, schedules = run(graph, device, {"x": x}, 0)
    x, w = x[0, 0].astype(np.float64), w.astype(np.float64)
    weights = np.exp(x @ x.T / np.sqrt(24)) * np.tri(70)
    assert relative_error(got[0, 0].astype(np.float64), weights / weights.sum(1, keepdims=True) @ x @ w) < 2**-8
    assert all(each.startswith("squads") for each in schedules)


def test_bfloat16_that_fails_its_probe_takes_ordinary_arithmetic(with_warpgroups, monkeypatch):
    device, graph, a = with_warpgroups("opencl"), tw.Graph(), np.arange(64 * 64).reshape(64, 64) % 3
    shapes = (FragmentShape("bf16", 16, 16, 16),)
    device = device.with_capabilities(replace(device.capabilities, fragments=shapes, fragment_layout=warpgroups.LAYOUT))
    monkeypatch.setattr(device._session(), "probed", {})
    monkeypatch.setattr(probe, "_fragment_layout", lambda *_: None)
    graph.output("y", graph.input("a", a.shape, "bfloat16") @ graph.constant(a, "bfloat16"))
    with program_of(graph, device, cache=False) as program:
        assert program.kernels[0].schedule.kind in ("tiled", "direct")
        assert np.array_equal(program.run({"a": a.astype(ml_dtypes.bfloat16)})["y"], a @ a)
