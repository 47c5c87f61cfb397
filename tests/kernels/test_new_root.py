"""A root is one primitive and one kernel family, and nothing else: this file adds one, as docs/architecture.md does."""

from dataclasses import dataclass

import numpy as np
import pytest

import tileweld as tw
from tileweld import kernels
from tileweld.blueprint.writer import Writer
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


def write(body, schedule, capabilities, name):
    (x,), length = body.root.inputs, body.root.shape[-1]
    k = Writer(name, x.size // length)
    tensors, peak = Tensors(k, body), k.variable(k.constant(-np.inf, "f32"))
    with k.loop(length) as column:
        place = Place(x.shape, k.group_id * length + column)
        peak.set(k.maximum(peak.get(), Evaluator(tensors, 1).at(x, place)))
        Point(tensors, place, 1).finish(peak.get()).store()
    return k.finish()


FAMILY = Family(
    lambda root: root is not None and isinstance(root.op, RunningMax),
    lambda body, capabilities: iter([Schedule(kind="running", workgroup=1)]),
    {"running": write},
)


@operator
def running_max(x):
    return apply(RunningMax(), x)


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
