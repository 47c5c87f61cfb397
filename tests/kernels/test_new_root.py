"""A root is one primitive and one kernel family, and nothing else: this file adds one, as docs/architecture.md does."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

import tileweld as tw
from tileweld import kernels
from tileweld.blueprint.writer import Writer
from tileweld.compiler import driver
from tileweld.graph.ops.call import apply, operator
from tileweld.graph.primitives import Root
from tileweld.kernels.evaluate import Evaluator, Point, Tensors
from tileweld.kernels.family import Family
from tileweld.kernels.place import Place
from tileweld.kernels.schedule import Schedule


@dataclass(frozen=True)
class RunningMax(Root):
    KEY = "RunningMax()"

    def infer(self, x):
        return x.shape, x.dtype

    def reference(self, x):
        return np.maximum.accumulate(x, -1)

    def terms(self, x):
        return 1


def write(body, schedule, capabilities, name, backwards=False):
    (x,), length = body.root.inputs, body.root.shape[-1]
    k = Writer(name, x.size // length)
    tensors, peak = Tensors(k, body), k.variable(k.constant(-np.inf, "f32"))
    with k.loop(length) as column:
        place = Place(x.shape, k.group_id * length + (column * -1 + length - 1 if backwards else column))
        peak.set(k.maximum(peak.get(), Evaluator(tensors, 1).at(x, place)))
        Point(tensors, place, 1).finish(peak.get()).store()
    return k.finish()


FAMILY = Family(
    lambda root: root is not None and isinstance(root.op, RunningMax),
    lambda body, capabilities: iter([Schedule(kind="running", workgroup=1)]),
    {"running": write},
)


@operator
def running_max(x, root=RunningMax):
    return apply(root(), x)


@pytest.fixture
def compiles(monkeypatch):
    """Lists the family, and gives the graphs that get compiled."""
    seen, compile = [], driver.compile
    monkeypatch.setattr(kernels, "FAMILIES", [*kernels.FAMILIES, FAMILY])
    monkeypatch.setattr(driver, "compile", lambda graph, *rest, **kw: seen.append(graph) or compile(graph, *rest, **kw))
    return seen


def run_at_lengths(root, backend, shapes):
    graph, rng = tw.Graph(), np.random.default_rng(0)
    x = graph.input("x", (tw.Dim("rows", max=4), tw.Dim("columns", max=32)))
    graph.output("y", running_max(x * 2, root) + 1)
    with tw.compile(graph, backend, cache=False) as program:
        for number, shape in enumerate(shapes):
            # Each run's values are below those that earlier runs left in the buffers.
            values = rng.standard_normal(shape, np.float32) - 10 * number
            np.testing.assert_array_equal(program.run({"x": values})["y"], root().reference(values * 2) + 1)


SHAPES = [(2, 5), (3, 17), (4, 32), (3, 9), (2, 5), (4, 6)]


def test_it_compiles_once_for_all_lengths(backend, compiles):
    run_at_lengths(RunningMax, backend, SHAPES)
    assert len(compiles) == 1


def test_one_that_walks_backwards_starts_at_the_live_length(backend, compiles, monkeypatch):
    class FromTheEnd(RunningMax):
        KEY = "FromTheEnd()"

        def reference(self, x):
            return np.maximum.accumulate(x[..., ::-1], -1)[..., ::-1]

    family = FAMILY._replace(writers={"running": partial(write, backwards=True)})
    monkeypatch.setattr(kernels, "FAMILIES", [family, *kernels.FAMILIES])
    run_at_lengths(FromTheEnd, backend, SHAPES)
    assert len(compiles) == 1


@pytest.mark.parametrize(("precision", "size"), [(None, 1), ("float16", 1), ("float16", 1e6)])
def test_it_gets_views_prologues_epilogues_and_the_float16_promise(backend, monkeypatch, precision, size):
    monkeypatch.setattr(kernels, "FAMILIES", [*kernels.FAMILIES, FAMILY])
    graph, x = tw.Graph(), np.random.default_rng(0).standard_normal((13, 5), np.float32) * size
    graph.output("y", tw.sum(tw.abs(running_max(-tw.permute(graph.input("x", x.shape), (1, 0)))) * 2, 0))
    program = tw.compile(graph, backend, precision=precision, cache=False)
    assert [kernel.ops for kernel in program.kernels] == [
        ("permute", "negative", "running_max", "abs", "multiply"),
        ("sum",),
    ]
    np.testing.assert_allclose(program.run({"x": x})["y"], 2 * abs(np.maximum.accumulate(-x.T, 1)).sum(0), rtol=1e-3)
