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
from tileweld.runtime.loading import Loaded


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


def test_an_executable_is_pickled_and_loaded_on_a_device_that_never_compiled():
    weights, x = [seeded(7, 9, seed=1), seeded(9, 4, seed=2)], seeded(5, 7)
    spy, device = spied()
    packed = []
    spy.faults["write"] = lambda data: packed.append(data.copy())
    program = tw.compile(layers(weights), device=device, cache=False)
    loaded = program._bindings.loaded
    data = [next(each for each in packed if device._session().weight(each) is weight) for weight in loaded.weights]

    other_spy, other = spied()
    session, executable = other._session(), pickle.loads(pickle.dumps(loaded.executable))
    again = tw.Program(
        other, session, Loaded(session, executable, list(map(session.weight, data))), program._compilation
    )
    np.testing.assert_array_equal(again.run({"x": x})["y"], layers_reference(x, weights))
    assert other_spy.calls["lower"] == 0
