"""The reference of scans, sorting, scatter, bits and the rarer functions, against NumPy's own."""

import numpy as np
import pytest

import tileweld as tw
from tileweld.conformance.levels.composed import ROWS, expected


def graph_of(function, arrays):
    graph = tw.Graph()
    graph.output("y", function(*(graph.input(str(at), x.shape, x.dtype) for at, x in enumerate(arrays))))
    return graph, {str(at): x for at, x in enumerate(arrays)}


@pytest.mark.parametrize("name", ROWS)
def test_values(name):
    function, oracle, _, makers = ROWS[name]
    random = np.random.RandomState(0)
    graph, feeds = graph_of(function, arrays := [make(random) for make in makers])
    got, want = tw.reference(graph, feeds)["y"], expected(oracle, arrays)
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, 1e-6 * (want.dtype.kind == "f"))


@pytest.mark.parametrize("function", [tw.take_along_axis, tw.gather_nd, lambda x, i: tw.scatter(x, i, 0.5)])
@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_fails_the_run(function, index):
    graph, feeds = graph_of(function, [np.eye(3, dtype=np.float32), np.int32([[0, index]])])
    with tw.compile(graph) as program, pytest.raises(tw.InputError, match="out of range"):
        program.run(feeds)
