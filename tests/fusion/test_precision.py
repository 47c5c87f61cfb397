"""What keeps 32 bits under precision="float16", and what doesn't."""

import numpy as np
import pytest

import tileweld as tw
from support.gpus import LARGE
from tileweld import fusion
from tileweld.fusion.body import Overflow

RANDOM = np.random.default_rng(0)


def dense(x, size=1.0):
    return x @ (RANDOM.standard_normal((64, 64)) * size / 8)


def biased(x):
    return dense(x) + RANDOM.standard_normal(64)


def plan(build):
    graph = tw.Graph()
    graph.output("y", dense(build(graph.input("x", (64, 64)), graph)))
    return fusion.plan(graph.computation(), LARGE, precision="float16").groups


def turned(x):
    return tw.permute(x, (1, 0))


def scaled_both_ways(x, y):
    squares = y * y
    return x * tw.rsqrt(tw.mean(squares, 0, keepdims=True) + tw.mean(squares, 1, keepdims=True) + 1e-6)


def rms(x):
    return x * tw.rsqrt(tw.mean(x * x, 1, keepdims=True) + 1e-6)


@pytest.mark.parametrize(
    ("build", "reason", "halves"),
    [
        (lambda x, g: scaled_both_ways(x, dense(x)), "a square", 2),
        (lambda x, g: tw.sin(turned(dense(dense(x)))), "an angle", 1),
        (lambda x, g: tw.sin(turned(dense(tw.tanh(dense(x)) * 100))), "an angle", 2),
        (lambda x, g: tw.softmax(dense(x) + g.input("mask", (64, 64))) * x, "a mask", 2),
        (lambda x, g: tw.softmax(dense(x) + (1 - np.tri(64)) * -1e9) * x, "near 1e+09", 2),
        (lambda x, g: tw.log(turned(dense(dense(x)))), "a logarithm", 1),
        (lambda x, g: 1 / tw.sum(tw.relu(dense(x)), 0, keepdims=True) * x, "a division", 1),
        (
            lambda x, g: tw.gather(g.constant(np.arange(6400).reshape(100, 64) * 20.0), g.input("i", (64,), "int32")),
            "outside",
            0,
        ),
    ],
)
def test_kinds_of_use_that_stay_wide(build, reason, halves):
    groups = plan(build)
    assert any(reason in why for group in groups for _, why in group.wide)
    assert sum(group.body.half for group in groups) == halves


@pytest.mark.parametrize(
    "build",
    [
        lambda x, g: tw.layer_norm(biased(x) + tw.layer_norm(biased(x), epsilon=1e-12), epsilon=1e-12),
        lambda x, g: tw.softmax(dense(x) @ turned(dense(x)) * 0.125 + np.triu(np.full((64, 64), -np.inf), 1)),
        lambda x, g: tw.gelu(dense(x)) * tw.sigmoid(dense(x)),
        lambda x, g: 1 / (1 + tw.exp(-turned(biased(x)))),
        lambda x, g: tw.cos(turned(tw.tanh(dense(x))) * np.pi),
        lambda x, g: tw.relu(x + dense(dense(x), 1e-7)),
    ],
)
def test_ordinary_layers_stay_narrow(build):
    groups = plan(build)
    assert all(group.body.half for group in groups if "matmul" in group.ops)
    assert [wide for group in groups[2:] for wide in group.wide] == []


def test_only_what_could_leave_the_range_is_watched():
    first, second, third, last = plan(lambda x, g: tw.relu(biased(tw.clip(biased(biased(x)), 0, 6))))
    assert [(type(guard), guard.signed) for guard in first.body.range_checks] == [(Overflow, True)] * 2
    assert second.body.range_checks == third.body.range_checks == last.body.range_checks == ()
