"""A driver that reports spills gets smaller schedules."""

import math

import numpy as np
import pytest

import tileweld as tw
from support.spy import Spy, SpyRuntime
from tileweld.conformance.switches import switched


@pytest.mark.parametrize("spilling", [0, 2])
def test_it_steps_down_once_and_remembers(monkeypatch, tmp_path, spilling):
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path))
    random, graph = np.random.default_rng(0), tw.Graph()
    x, w = random.standard_normal((1500, 67), np.float32), random.standard_normal((67, 1100), np.float32)
    graph.output("y", graph.input("x", x.shape) @ w)

    def schedule(reports, cache=True):
        spy = Spy(capabilities=switched(tw.devices("vulkan-direct")[0].capabilities, "gpu"))
        monkeypatch.setattr(SpyRuntime, "spills", lambda self, kernel: reports.pop() if reports else 0)
        with tw.compile(graph, device=tw.Device(spy, 0, spy.info), cache=cache) as program:
            np.testing.assert_allclose(program.run({"x": x})["y"], x.astype(np.float64) @ w, atol=1e-4)
            return program.kernels[0].schedule, spy.calls["build"]

    (usual, _), (chosen, builds) = schedule([], cache=False), schedule([9] * spilling)
    assert builds == spilling + 1
    assert math.prod(chosen.block) < math.prod(usual.block) if spilling else chosen == usual
    assert schedule([]) == (chosen, 1)
