"""Logarithms and ratios of exponentials that float32 can't hold as normal numbers, against NumPy in float64."""

import sys

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import model, node
from tileweld import fusion
from tileweld.plugin import Capabilities

X = np.float32([[0, -95, -3, -101], [-96, -92, -100, -99], [2, -1, 0.5, -88], [-90, -np.inf, -1, 9]])
WEIGHTS = np.float32([[0, 1, 0, 2], [0.5, -0.001, 3, 1], [1, 2, 3, 4], [1, 1, 2, 0]])
PICK = np.float32([[1, 0], [0, 1], [0, 0], [0, 2]])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


#: What the logarithm is taken of: in Tileweld, and in NumPy.
OPERANDS = {
    "softmax": (lambda x, w: tw.softmax(x), lambda x, w: softmax(x)),
    "exp": (lambda x, w: tw.exp(x), lambda x, w: np.exp(x)),
    "sigmoid": (lambda x, w: tw.sigmoid(x), lambda x, w: sigmoid(x)),
    "softplus": (lambda x, w: tw.softplus(x), lambda x, w: np.log1p(np.exp(x))),
    "log1p": (lambda x, w: tw.log1p(tw.exp(x)), lambda x, w: np.log1p(np.exp(x))),
    "a power of 2": (lambda x, w: tw.pow(2, x * 1.5), lambda x, w: 2 ** (x * 1.5)),
    "sum": (lambda x, w: tw.sum(tw.exp(x), 1), lambda x, w: np.exp(x).sum(1)),
    "mean": (lambda x, w: tw.mean(tw.softmax(x)[::2], 0), lambda x, w: softmax(x)[::2].mean(0)),
    "weighted sum": (lambda x, w: tw.sum(tw.exp(x) * w, 1), lambda x, w: (np.exp(x) * w).sum(1)),
    "signed product": (lambda x, w: tw.exp(x)[:3] * -w[:3] * -2, lambda x, w: np.exp(x)[:3] * w[:3] * 2),
    "two terms": (lambda x, w: tw.exp(x) + tw.sigmoid(x[::-1]) / 2, lambda x, w: np.exp(x) + sigmoid(x[::-1]) / 2),
    "a plain term": (lambda x, w: tw.exp(x) + abs(w[::-1]), lambda x, w: np.exp(x) + abs(w[::-1])),
    "difference": (lambda x, w: tw.exp(x) - tw.exp(x - 1), lambda x, w: np.exp(x) - np.exp(x - 1)),
    "odds": (lambda x, w: (p := tw.sigmoid(x[:3])) / (1 - p), lambda x, w: np.exp(x[:3])),
    "roots": (lambda x, w: tw.sqrt(tw.softmax(x)) ** 3, lambda x, w: softmax(x) ** 1.5),
    "views": (
        lambda x, w: tw.gather(tw.reshape(tw.permute(tw.softmax(x), (1, 0))[1:], -1), np.int32([0, 8, 3])),
        lambda x, w: softmax(x).T[1:].ravel()[[0, 8, 3]],
    ),
    "borders": (
        lambda x, w: tw.pad(tw.concat([tw.softmax(x), w]), 1),
        lambda x, w: np.pad(np.concatenate([softmax(x), w]), 1),
    ),
    "where": (lambda x, w: tw.where(w > 0, tw.softmax(x), 0.5), lambda x, w: np.where(w > 0, softmax(x), 0.5)),
    "clip": (lambda x, w: tw.clip(tw.softmax(x), 0, 0.5), lambda x, w: softmax(x).clip(0, 0.5)),
    "min": (lambda x, w: tw.min(tw.softmax(x), 1), lambda x, w: softmax(x).min(1)),
    "matmul": (lambda x, w: tw.softmax(x) @ PICK, lambda x, w: softmax(x) @ PICK),
    "cumsum": (lambda x, w: tw.cumsum(tw.exp(x)), lambda x, w: np.exp(x).cumsum(1)),
    "prod": (lambda x, w: tw.prod(tw.sigmoid(x / 3), 1), lambda x, w: sigmoid(x / 3).prod(1)),
}


def graph_of(functions, rows=4):
    graph = tw.Graph()
    x, w = graph.input("x", (rows, 4)), graph.input("w", (rows, 4))
    for name, function in functions.items():
        graph.output(name, function(x, w))
    return graph


def check(got, want, name=""):
    np.testing.assert_allclose(got, want, 1e-6, 1e-5, err_msg=name)


@pytest.mark.parametrize("name", OPERANDS)
@pytest.mark.parametrize("fuse", [True, pytest.param(False, marks=pytest.mark.full)])
def test_the_logarithm_of(name, fuse):
    operand, reference = OPERANDS[name]
    graph = graph_of({"y": lambda x, w: tw.log(operand(x, w))})
    got = tw.compile(graph, backend="vulkan-direct", fuse=fuse).run({"x": X, "w": WEIGHTS})["y"]
    with np.errstate(all="ignore"):
        check(got, np.log(reference(X.astype(np.float64), WEIGHTS.astype(np.float64))))


def test_lengths_that_change(backend):
    functions = {
        "softmax": lambda x, w: tw.log(tw.softmax(x, 0)),
        "mean": lambda x, w: tw.log(tw.mean(tw.exp(x) * abs(w), 0)),
        "product": lambda x, w: tw.log(tw.permute(tw.exp(x), (1, 0)) @ abs(w)),
    }
    program = tw.compile(graph_of(functions, tw.Dim("rows", 9)), backend=backend)
    for rows in (3, 2):
        program.run({"x": np.full((4, 4), np.nan, np.float32), "w": WEIGHTS})
        got, x, w = program.run({"x": X[:rows], "w": WEIGHTS[:rows]}), X[:rows].astype(np.float64), abs(WEIGHTS[:rows])
        check(got["softmax"], np.log(softmax(x.T).T))
        check(got["mean"], np.log((np.exp(x) * w).mean(0)))
        check(got["product"], np.log(np.exp(x).T @ w))


def test_a_softmax_that_subtracts_no_peak(backend):
    graph = graph_of({"y": lambda x, w: tw.exp(x) / tw.sum(tw.exp(x), 1, keepdims=True)})
    x = np.concatenate([X[:3], np.float32([[-87, -88, -89, -np.inf]])])
    check(tw.compile(graph, backend=backend).run({"x": x, "w": WEIGHTS})["y"], softmax(x.astype(np.float64)))


def test_an_input_that_is_subnormal_already(backend):
    x = np.float32([1e-45, 3e-42, 1e-38, 0, -1e-40, 2.0**-126, -0.0, np.nan] * 2).reshape(4, 4)
    got = tw.compile(graph_of({"y": lambda x, w: tw.log(x)}), backend=backend).run({"x": x, "w": WEIGHTS})["y"]
    with np.errstate(all="ignore"):
        check(got, np.log(x.astype(np.float64)))


def test_far_outside_float32_s_range():
    functions = {"y": lambda x, w: tw.log(tw.softmax(x)), "z": lambda x, w: tw.log(tw.sum(tw.exp(x) * w, 1))}
    got = tw.compile(graph_of(functions), backend="vulkan-direct").run({"x": X * 4, "w": abs(WEIGHTS)})
    with np.errstate(all="ignore"):
        check(got["y"], np.log(softmax(X.astype(np.float64) * 4)))
        check(got["z"], np.log((np.exp(X.astype(np.float64) * 4) * abs(WEIGHTS)).sum(1)))


def test_onnx():
    nodes = [node("Softmax", "x", "p"), node("Log", "p"), node("Sigmoid", "x", "s"), node("Log", "s", "z")]
    source = model(nodes, {"x": X[0, :2]}, outputs="y z")
    got = tw.load(source, backend="vulkan-direct").run({"x": X[0, :2]})
    check(got["y"], [0, -95])
    check(got["z"], [-np.log(2), -95])


def kinds(function):
    groups = fusion.plan(graph_of({"y": function}).computation(), Capabilities()).groups
    return [[getattr(step.op, "kind", "") for step in group.body.steps] for group in groups]


def test_it_costs_no_more_than_log_softmax():
    assert kinds(lambda x, w: tw.log(tw.softmax(x))) == kinds(lambda x, w: tw.log_softmax(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: tw.log_softmax(x),
        lambda x, w: tw.logsumexp(x, 1),
        lambda x, w: tw.log(tw.softmax(x) + 1e-9),
        lambda x, w: tw.log(tw.clip(tw.sigmoid(x), 1e-7, 1)),
        lambda x, w: tw.log(1 + tw.exp(x)),
        lambda x, w: tw.log(w + x * tw.sigmoid(x)),
        lambda x, w: (powers := tw.exp(x - tw.max(x, 1, keepdims=True))) / tw.sum(powers, 1, keepdims=True),
    ],
)
def test_what_is_safe_already_keeps_its_kernels(function, monkeypatch):
    with_the_pass = kinds(function)
    monkeypatch.setattr(sys.modules["tileweld.fusion.simplify"], "avoid_underflow", list)
    assert kinds(function) == with_the_pass
