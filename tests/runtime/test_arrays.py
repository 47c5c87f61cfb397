"""Arrays that come early from the device, and constants that stay where their owner has them."""

import numpy as np
import pytest

import tileweld as tw
from support.onnx_cases import relative_error

RANDOM = np.random.default_rng(0)


def test_prefetched_arrays_keep_their_values_while_later_runs_go_on(backend):
    graph = tw.Graph()
    graph.output("x", graph.input("x", (3, tw.Dim("n", 30)), "int32") * 3 + 1)
    program, want = tw.compile(graph, backend), [RANDOM.integers(0, 99, (3, 7))]
    got = [program.run({"x": want[0]}, to_host=False)["x"]]
    for _ in range(6):
        got[-1].prefetch()
        got.append(program.run({"x": got[-1]}, to_host=False)["x"])
        want.append(want[-1] * 3 + 1)
    for number in (3, 0, 5, 3, 1):
        got[number].numpy().fill(0)
        np.testing.assert_array_equal(got[number].numpy(), want[number + 1])
        got[number].prefetch()
    program.device.close()
    with pytest.raises(tw.TileweldError, match="closed"):
        got[2].numpy()


@pytest.mark.parametrize("mode", ["r", "c", "r+"])
def test_weights_can_stay_in_a_mapped_file(mode, tmp_path):
    x = RANDOM.standard_normal((3, 70), np.float32)
    np.save(tmp_path / "w.npy", RANDOM.standard_normal((70, 90), np.float32))
    weights, programs = np.load(tmp_path / "w.npy", mmap_mode=mode), []
    for _ in range(2):
        if mode != "r":
            weights[:] = weights[::-1] * 2
        graph, want = tw.Graph(), x.astype(np.float64) @ weights
        graph.output("y", graph.input("x", x.shape) @ (constant := graph.constant(weights, copy=False)))
        programs.append(tw.compile(graph, "vulkan-direct", precision="float16"))
        assert relative_error(programs[-1].run({"x": x})["y"], want) < 1e-3
        assert np.shares_memory(constant.op.value, weights)
