"""The compiler ends in plain data, and a Program keeps nothing of the graph."""

import gc
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

import tileweld as tw
from support.samples import layers, layers_reference, seeded
from support.spy import spied
from tileweld.compiler import driver
from tileweld.runtime.loading import Loaded, upload


@pytest.mark.parametrize("options", [{}, {"precision": "float16"}, {"tune": "rapid"}])
def test_a_program_holds_no_graph_and_no_host_weights(monkeypatch, options):
    from tileweld.compiler.tuning import search

    monkeypatch.setitem(search.MODES, "rapid", search.Mode(1, 600))
    tw.compile(layers([seeded(8, 8)]), "vulkan-direct", cache=False, **options)
    tracemalloc.start()
    try:
        graph = layers([seeded(1024, 1024, seed=seed) / 128 for seed in range(3)])
        tensors = [weakref.ref(tensor) for tensor in (*graph.inputs.values(), *graph.outputs.values())]
        program = tw.compile(graph, "vulkan-direct", cache=False, **options)
        del graph
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 1 << 20 and not any(tensor() for tensor in tensors)
    assert program.run({"x": seeded(5, 1024)})["y"].any() and program.kernels[0].blueprint.body


def test_compiling_uploads_nothing_and_its_result_loads_on_a_device_that_never_compiled():
    weights, x = [seeded(7, 9, seed=1), seeded(9, 4, seed=2)], seeded(5, 7)
    spy, device = spied()
    compiled = driver.compile(layers(weights).computation(), device, cache=False)
    assert spy.calls["allocate"] == spy.calls["write"] == 0 and spy.calls["lower"] > 0

    other_spy, other = spied()
    executable, packed = pickle.loads(pickle.dumps((compiled.executable, compiled.weights)))
    loaded = Loaded(other._session(), executable, upload(other._session(), packed))
    program = tw.Program(other, loaded, compiled.compilation)
    np.testing.assert_array_equal(program.run({"x": x})["y"], layers_reference(x, weights))
    assert other_spy.calls["lower"] == 0
