"""One variant for all lengths: its tiers, its stand-in on devices without live sizes, and what is specialized later."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest

import tileweld as tw
from support.differential import settle, specialize
from support.samples import layers, layers_reference, seeded
from support.spy import spied
from support.sweeps import always_on
from tileweld.compiler import background, builds, drafts, pool
from tileweld.conformance.switches import switched

WEIGHTS = np.random.default_rng(0).standard_normal((24, 20), np.float32) / 5


def graph(most=4000):
    graph = tw.Graph()
    x = graph.input("x", (tw.Dim("batch", 8), tw.Dim("length", most), 24))
    graph.output("y", tw.softmax(x @ WEIGHTS, 1))
    return graph


def check(program, batch, length, tolerance=1e-5):
    x = np.random.default_rng(length).standard_normal((batch, length, 24), np.float32)
    got, powers = program.run({"x": x})["y"], np.exp(x.astype(np.float64) @ WEIGHTS)
    np.testing.assert_allclose(got, powers / powers.sum(1, keepdims=True), tolerance)
    return got.tobytes()


def is_specialized(program):
    """Whether its latest run was."""
    widening = program._latest._widening
    return widening._latest in widening.specialized


def with_switch(switch):
    device = tw.devices("vulkan-direct")[0]
    return device.with_capabilities(switched(device.capabilities, switch))


@always_on("opencl", "vulkan-direct")
def test_a_shape_that_keeps_coming_is_specialized_and_keeps_its_bits(backend, poisoned):
    with tw.compile(graph(), backend) as program:
        first, other = check(program, 3, 37), check(program, 3, 38)
        assert not is_specialized(program)
        specialize(lambda: check(program, 3, 37))
        assert check(program, 3, 37) == first and is_specialized(program)
        assert check(program, 3, 38) == other and not is_specialized(program)


def test_runs_on_other_threads_go_on_through_the_change():
    settle()
    with tw.compile(graph(), "vulkan-direct") as program:
        seen, done = {check(program, 2, 19)}, threading.Event()

        def repeat():
            while not done.wait(0.005):
                seen.add(check(program, 2, 19))

        (thread := threading.Thread(target=repeat)).start()
        specialize(lambda: check(program, 2, 19))
        done.set(), thread.join()
        assert seen == {check(program, 2, 19)} and is_specialized(program)


def test_shapes_that_come_once_start_no_process():
    settle()
    with tw.compile(graph(), "vulkan-direct") as program:
        for length in range(2, 60):
            check(program, 2, length)
            assert background.Job.running is None


def test_a_specialized_shape_still_notices_that_float16_overflows():
    with tw.compile(graph(), device=with_switch("gpu+no-fragments"), precision="float16") as program:
        specialize(lambda: check(program, 2, 9, 0.02))
        x = np.full((2, 9, 24), 1e6, np.float32)
        np.testing.assert_allclose(program.run({"x": x})["y"], 1 / 9, 0.02)
        check(program, 2, 9, 0.02)


def test_where_no_process_can_start_the_general_kernels_go_on(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    with tw.compile(graph(), "vulkan-direct") as program:
        specialize(lambda: check(program, 2, 5))
        check(program, 2, 5)
        assert not is_specialized(program)


#: The other process would never finish.
STUCK = """
import time
import numpy as np, tileweld as tw
from tileweld.compiler import background

background.specialize, background.request_for = time.sleep, lambda *_: 600
graph = tw.Graph()
graph.output("y", tw.exp(graph.input("x", (tw.Dim("n", 99),))))
program = tw.compile(graph, "vulkan-direct")
for _ in range(8):
    program.run({"x": np.ones(5)})
while (job := background.Job.running)._worker is None:
    time.sleep(0.01)
print(job._worker._process.pid, flush=True)
"""


@pytest.mark.parametrize("ending", ["", "program.close(); job.wait()", "time.sleep(600)"], ids=["exit", "close", "^C"])
def test_nothing_waits_for_a_shape_that_is_being_specialized(ending):
    command = [sys.executable, "-c", STUCK + ending]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        worker = int(process.stdout.readline())
        if "sleep" in ending:
            process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert errors.endswith("KeyboardInterrupt\n") if "sleep" in ending else process.returncode == 0
    assert "Error" not in errors
    with contextlib.suppress(ProcessLookupError), open(os.pidfd_open(worker)) as ended:
        assert select.select([ended], [], [], 120)[0]


def test_a_gpu_has_a_schedule_for_little_work_and_one_for_much(poisoned):
    with tw.compile(graph(), device=with_switch("gpu+no-fragments")) as program:
        schedules = set()
        for batch, length in ((1, 3), (2, 301), (8, 3999), (1, 1), (5, 1000)):
            check(program, batch, length)
            schedules.add(program.kernels[0].schedule)
        assert len(schedules) > 1


def test_without_live_sizes_a_variant_serves_a_range_of_lengths(poisoned):
    spy, device = spied()
    device = device.with_capabilities(switched(device.capabilities, "no-live-sizes"))
    with tw.compile(graph(), device=device, cache=False) as program:
        for length, is_new in ((5, True), (32, False), (2, False), (33, True), (128, False), (7, False)):
            lowered = spy.calls["lower"]
            check(program, 2, length)
            assert (spy.calls["lower"] > lowered) == is_new


def test_kernels_that_other_processes_lower_are_the_same(monkeypatch):
    def compiled():
        graph = tw.Graph()
        x = graph.input("x", (tw.Dim("n", 99), 5))
        for width in range(6, 10):
            x = tw.relu(x @ seeded(x.shape[1], width))
        graph.output("y", x)
        with tw.compile(graph, "vulkan-direct", cache=False) as program:
            return program.run({"x": seeded(7, 5)})["y"].tobytes(), [kernel.source for kernel in program.kernels]

    alone, answers = compiled(), []
    monkeypatch.setattr(pool, "cores", lambda: 4)

    def from_a_worker(waiting, done):
        answers.append(done.get(timeout=120))
        return answers[-1]

    for name, value in {"_TRIAL_SECONDS": -1, "_WORTH_SECONDS": 0, "_next": from_a_worker}.items():
        monkeypatch.setattr(drafts, name, value)
    assert compiled() == alone
    assert len(answers) == 4 and all(draft.code for _, draft in answers)


def test_other_processes_build_for_a_driver_that_compiles_in_turn(monkeypatch):
    device, binaries, weights = tw.devices("vulkan-direct")[0], [], [seeded(5, 6), seeded(6, 7), seeded(7, 3)]
    runtime = device._session().open()
    build = runtime.build
    monkeypatch.setattr(runtime, "build", lambda *args: binaries.append(args[2]) or build(*args))
    monkeypatch.setattr(runtime, "compiles_in_turn", True)
    monkeypatch.setattr(pool, "cores", lambda: 4)
    monkeypatch.setattr(builds, "_LEAST_MEMORY", 0)
    monkeypatch.setattr(builds, "_BACKLOG", 3)
    monkeypatch.setattr(builds, "ThreadPoolExecutor", mock.Mock())  # This process builds none.
    with tw.compile(layers(weights, rows=11), device=with_switch("gpu+no-fragments"), cache=False) as program:
        np.testing.assert_array_equal(program.run({"x": (x := seeded(11, 5))})["y"], layers_reference(x, weights))
    assert len(binaries) == 3 and all(binaries)
