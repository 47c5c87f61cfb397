import copy
import dataclasses
import sys

import numpy as np
import pytest

import tileweld as tw
from support.samples import affine, layers, layers_reference, seeded
from support.spy import spied
from tileweld.plugin import Capabilities, Timing


def test_a_program_describes_its_kernels(backend):
    weights = [seeded(7, 7, seed=seed) for seed in range(2)]
    with tw.compile(layers(weights), backend=backend) as program:
        x = seeded(5, 7)
        np.testing.assert_array_equal(program.run({"x": x})["y"], layers_reference(x, weights))
        assert program.inputs == {"x": ((5, 7), np.float32)} and program.outputs == {"y": ((5, 7), np.float32)}
        profile = program.profile({"x": x})
    assert program.device.backend == backend
    assert [kernel.ops for kernel in program.kernels] == [("matmul", "relu")] * 2
    assert all(kernel.source and kernel.blueprint.body for kernel in program.kernels)
    assert profile.seconds > 0 and all(row.seconds > 0 for row in profile)
    assert [(row.bytes, row.flops) for row in profile] == [(4 * (35 + 49 + 35), 2 * 35 * 7 + 35)] * 2
    assert program.kernels[0].name in str(profile)


def test_a_profile_is_of_medians():
    spy, device = spied()
    device = device.with_capabilities(dataclasses.replace(device.capabilities, kind="cpu"))  # No clock to raise.
    times = iter([100, 3, 1, 50])
    spy.clock = lambda *_: Timing(seconds := next(times), (seconds / 2,))
    profile = tw.compile(affine(), device=device).profile({"x": seeded(3, 5)}, repeats=3)
    assert (profile.seconds, profile.rows[0].seconds) == (3, 1.5)


def test_a_gpu_is_kept_busy_until_its_clock_has_risen():
    spy, device = spied()
    device = device.with_capabilities(dataclasses.replace(device.capabilities, kind="gpu"))
    spy.clock = lambda *_: Timing(seconds := max(1, 4 - spy.calls["run"] / 2), (seconds,))
    assert tw.compile(affine(), device=device).profile({"x": seeded(3, 5)}).seconds == 1


@pytest.mark.parametrize("to_host", [True, False])
def test_a_returned_array_is_never_overwritten(backend, to_host):
    with tw.compile(affine(), backend=backend) as program:
        x = np.empty((3, 5), np.float32)
        results = []
        for seed in range(6):
            x[:] = seeded(3, 5, seed=seed)  # The caller may reuse its array as soon as a run returns.
            results.append(copy.copy(program.run({"x": x}, to_host=to_host)["y"]))
    for seed, result in enumerate(results):
        np.testing.assert_array_equal(result, 2 * seeded(3, 5, seed=seed) + 1)


def test_outputs_can_be_fed_back_without_waiting(backend):
    program = tw.compile(affine(scale=-1.0), backend=backend)
    x = first = program.device.upload(seeded(3, 5))
    for _ in range(101):
        x = program.run({"x": x}, to_host=False)["y"]
    np.testing.assert_array_equal(x.numpy(), 1 - seeded(3, 5))
    np.testing.assert_array_equal(first.numpy(), seeded(3, 5))


def test_random_holding_and_dropping_never_corrupts_an_array():
    graph = tw.Graph()
    a, b = graph.input("a", (9,), "int32"), graph.input("b", (9,), "int32")
    graph.output("first", tw.maximum(a, b) + 1)
    graph.output("second", tw.minimum(a, b) - 2)
    programs = [tw.compile(graph, backend="vulkan-direct", fuse=fuse) for fuse in (True, False)]
    random, held = np.random.default_rng(0), []
    for _ in range(600):
        if len(held) < 2 or random.random() < 0.2:
            values = random.integers(-99, 99, 9)
            held.append((programs[0].device.upload(values), values))
        (x, xs), (y, ys) = (held[index] for index in random.integers(len(held), size=2))
        out = programs[random.integers(2)].run({"a": x, "b": y if random.random() < 0.8 else ys}, to_host=False)
        held += [(out["first"], np.maximum(xs, ys) + 1), (out["second"], np.minimum(xs, ys) - 2)]
        while len(held) > random.integers(1, 12):
            array, values = held.pop(random.integers(len(held)))
            np.testing.assert_array_equal(array.numpy(), values)


def test_steady_runs_record_and_allocate_nothing():
    spy, device = spied()
    program = tw.compile(affine(), device=device)
    rotating = [{"x": device.upload(seeded(3, 5, seed=seed))} for seed in range(4)]

    def cycle():
        for feeds in (*rotating, {"x": seeded(3, 5)}):
            program.run(feeds)
            program.run(feeds, to_host=False)
        program.run({"x": device.upload(seeded(3, 5))})

    for _ in range(10):
        cycle()
    before = spy.calls.copy()
    for _ in range(20):
        cycle()
    assert spy.calls - before == {"run": 220, "write": 20}


def test_a_run_makes_few_python_calls():
    """A count stands in for the clock: each call costs some tenths of a microsecond."""
    spy, device = spied()
    program = tw.compile(layers([seeded(7, 7)] * 8), device=device)
    for feeds, to_host in (({"x": seeded(5, 7)}, True), ({"x": device.upload(seeded(5, 7))}, False)):
        program.run(feeds, to_host=to_host)
        for recording in spy.recordings:
            recording.run = lambda *_: None
        calls = []
        sys.setprofile(lambda _, event, __, calls=calls: calls.append(event))
        program.run(feeds, to_host=to_host)
        sys.setprofile(None)
        assert calls.count("call") + calls.count("c_call") < 30


def test_dropping_an_array_runs_no_python_code():
    """Python ignores an exception in a finalizer, so one would swallow Ctrl-C."""
    array = tw.compile(affine(), backend="vulkan-direct").run({"x": seeded(3, 5)}, to_host=False)["y"]
    block, events = array._block, []
    sys.setprofile(lambda _, event, __: events.append(event))
    del array
    sys.setprofile(None)
    assert "call" not in events and block.owner() is None


def test_recordings_are_bounded():
    spy, device = spied()
    program = tw.compile(affine(), device=device)
    inputs = [device.upload(seeded(3, 5, seed=seed)) for seed in range(300)]
    for seed, x in enumerate(inputs):
        np.testing.assert_array_equal(program.run({"x": x})["y"], 2 * seeded(3, 5, seed=seed) + 1)
    assert len(spy.recordings) == 256


def test_inputs_constants_and_repeats_may_be_outputs(backend):
    graph = tw.Graph()
    x = graph.input("x", (5,))
    graph.input("unused", (2,))
    for name, tensor in {"same": x, "constant": graph.constant(seeded(3)), "one": (y := x + 1), "two": y}.items():
        graph.output(name, tensor)
    program = tw.compile(graph, backend=backend)
    want = {"same": seeded(5), "constant": seeded(3), "one": seeded(5) + 1, "two": seeded(5) + 1}
    for to_host in (True, False):
        got = program.run({"x": seeded(5), "unused": [1, 2]}, to_host=to_host)
        np.testing.assert_equal({name: np.asarray(array) for name, array in got.items()}, want)


def lookup():
    graph = tw.Graph()
    graph.output("y", tw.gather(graph.constant(seeded(4, 5)), graph.input("i", (3,), "int32")))
    return graph


def test_a_failed_check_is_raised_by_whatever_waits_for_it(backend):
    program, follower = tw.compile(lookup(), backend=backend), tw.compile(affine(), backend=backend)
    with pytest.raises(tw.InputError, match="out of range"):
        program.run({"i": [0, 4, 1]})
    bad = program.run({"i": [0, 4, 1]}, to_host=False)["y"]
    good = program.run({"i": [0, -1, 1]}, to_host=False)["y"]
    for waiting in (
        bad.numpy,
        bad.numpy,
        lambda: follower.run({"x": bad}),
        follower.run({"x": bad}, to_host=False)["y"].numpy,
    ):
        with pytest.raises(tw.InputError, match="out of range"):
            waiting()
    np.testing.assert_array_equal(follower.run({"x": good})["y"], 2 * seeded(4, 5)[[0, -1, 1]] + 1)


def test_unread_checks_do_not_pile_up():
    graph = tw.Graph()
    graph.output("y", tw.gather(graph.constant([1, 2, 0]), graph.input("i", (3,), "int32")))
    program = tw.compile(graph, backend="vulkan-direct")
    indices = [0, 1, 2]
    for _ in range(100):
        indices = program.run({"i": indices}, to_host=False)["y"]
        assert len(indices._pending) < 20
    assert indices.numpy().tolist() == [1, 2, 0]


def test_outputs_reach_the_host_in_their_host_type():
    graph = tw.Graph()
    graph.output("y", graph.input("x", (2,), "int32") - 1)
    computation = dataclasses.replace(graph.computation(), host_types={"y": np.dtype(np.int64)})
    program = tw.compile(computation, backend="vulkan-direct")
    resident = program.run({"x": [0, 5]}, to_host=False)["y"]
    for result, want in ((resident.numpy(), [-1, 4]), (program.run({"x": resident})["y"], [-2, 3])):
        assert result.dtype == np.int64 and result.tolist() == want


def test_equal_kernels_compile_once():
    spy, device = spied()
    first = tw.compile(layers([seeded(7, 7, seed=seed) for seed in range(3)]), device=device, cache=False)
    second = tw.compile(layers([seeded(7, 7, seed=9)]), device=device, cache=False)
    assert (len(first.kernels), len(second.kernels), spy.calls["lower"], spy.calls["build"]) == (3, 1, 1, 1)


def test_live_programs_share_equal_weights_and_only_those():
    spy, device = spied()
    weights = seeded(64, 64)
    first = tw.compile(layers([weights]), device=device)
    second = tw.compile(layers([weights.copy()], rows=9), device=device)
    assert spy.calls["write"] == 1
    first.close()
    np.testing.assert_array_equal(second.run({"x": seeded(9, 64)})["y"], layers_reference(seeded(9, 64), [weights]))
    others = []
    for column in (1, 2, 1):
        changed = weights.copy()
        changed[0, column] = 100
        others.append(tw.compile(layers([changed], rows=9), device=device))
        got = others[-1].run({"x": seeded(9, 64)})["y"]
        np.testing.assert_array_equal(got, layers_reference(seeded(9, 64), [changed]))
    assert spy.calls["write"] == 3


def test_a_view_with_other_capabilities_shares_the_runtime():
    spy, device = spied()
    program = tw.compile(affine(), device=device.with_capabilities(Capabilities()))
    np.testing.assert_array_equal(program.run({"x": device.upload(seeded(3, 5))})["y"], 2 * seeded(3, 5) + 1)
    assert program.kernels[0].blueprint.workgroup == 1 and spy.calls["open"] == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [({"precision": "bfloat16"}, "precision must be"), ({"tune": True}, "tune must be one of 'off', 'rapid'")],
)
def test_wrong_options(options, words):
    with pytest.raises(tw.TileweldError, match=words):
        tw.compile(affine(), backend="vulkan-direct", **options)


def test_compile_takes_only_a_graph():
    with pytest.raises(tw.TileweldError, match=r"tileweld\.load"):
        tw.compile("model.onnx")
