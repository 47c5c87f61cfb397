"""Long runs, by a clock that each submitted workgroup moves on."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from support.vulkan_rig import Body, Rig, as_bytes, integer
from tileweld.plugin import I32, Buffer, For, Launch, Store, Transfer
from tileweld_vulkan import backends, pacing
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.commands import Dispatch
from tileweld_vulkan.spirv import Dialect, lower, steps_of

COLUMNS, ROWS = 37, 11
SIZE = 4 * COLUMNS * ROWS


def counting(repeats=1):
    """x = 3x + its position, in place, so that a workgroup shows if it is run twice, late or never."""
    body, x = Body(), Buffer(0, "update", "steps_1")
    row = body.let("mul", I32, body.let("group_y", I32), integer(4 * COLUMNS))
    at = body.let("add", I32, row, body.global_id(4))
    with body.nested(lambda block: For(body.value(I32), repeats, block)):
        body.add(Store(x, at, body.let("add", I32, body.let("mul", I32, body.load(x, I32, at), integer(3)), at)))
    return replace(body.blueprint([x], 4), grid=(COLUMNS, ROWS))


class Watched:
    """A GPU whose workgroups take `each` seconds, and are guessed to take `guess`."""

    def __init__(self, name, monkeypatch, each, guess, launches):
        adapter = copy.copy(backends._adapters()[0])
        adapter.compute_units = 2
        monkeypatch.setattr(Adapter, "step_seconds", guess / 4 / steps_of(lower(counting(), Dialect())))
        monkeypatch.setattr(backends, "_adapters", lambda: (adapter,))
        self.rig, self.each, self.submissions, self.launches = Rig(name), each, [], launches
        driver, groups = self.rig.runtime.queue.driver, {}
        encode, submit = driver.encode, driver.submit

        def encoding(commands):
            groups[batch := encode(commands)] = sum(np.prod(x.grid) for x in commands if isinstance(x, Dispatch))
            return batch

        def submitting(batch, slot):
            self.submissions.append(groups[batch] * self.each)
            self.now += self.submissions[-1]
            return submit(batch, slot)

        self.now = 0.0
        monkeypatch.setattr(pacing, "perf_counter", lambda: self.now)
        driver.encode, driver.submit = encoding, submitting
        self.kernel = self.rig.build(counting())
        self.recording = self.record()

    def record(self):
        ends = [Transfer(self.rig.runtime.allocate(4 * SIZE), 4 * SIZE)]
        launch = Launch(self.kernel, counting().signature, (ends[0].buffer,))
        return self.rig.runtime.record([launch] * self.launches, ends, ends)

    def run(self):
        """Checks a run's values, and gives the seconds of its submissions."""
        want = np.random.default_rng(len(self.submissions)).integers(0, 99, SIZE, np.int32)
        self.submissions = []
        self.recording.run([as_bytes(want)], [as_bytes(got := np.empty_like(want))])
        for _ in range(self.launches):
            want = 3 * want + np.arange(SIZE, dtype=np.int32)
        assert np.array_equal(got, want)
        return self.submissions


def test_steps_count_every_pass_through_a_loop():
    once, often = (steps_of(lower(counting(repeats), Dialect())) for repeats in (1, 1001))
    assert often - once == 4 * 1000


def test_a_run_that_is_surely_short_is_one_submission(name, monkeypatch):
    assert len(Watched(name, monkeypatch, 1e-6, 1e-5, 12).run()) == 1


@pytest.mark.parametrize("hiccup", [1, 1000])
def test_a_run_that_proves_short_becomes_one_submission(name, monkeypatch, hiccup):
    gpu = Watched(name, monkeypatch, 1e-6 * hiccup, 1e-3, 12)
    assert len(gpu.run()) > 1
    gpu.each = 1e-6
    gpu.run()
    assert len(gpu.run()) == 1
    gpu.recording = gpu.record()
    assert len(gpu.run()) == 1


def test_many_kernels_are_split_by_their_measured_time(name, monkeypatch):
    gpu = Watched(name, monkeypatch, 0.03 / (COLUMNS * ROWS), 2e-4, 30)
    runs = [gpu.run() for _ in range(4)]
    assert max(map(max, runs)) <= pacing.BUDGET_SECONDS
    assert [seconds for seconds in runs[-1] if seconds] == pytest.approx([0.09] * 10)


@pytest.mark.parametrize("guess", [0.003, 0.007, 0.5])
def test_one_long_kernel_is_split_by_its_measured_time(monkeypatch, guess):
    gpu = Watched("vulkan-direct", monkeypatch, 0.007, guess, 2)
    first, _, last = (gpu.run() for _ in range(3))
    assert max(first) < 0.25 and max(last) == pytest.approx(14 * 0.007) and sum(last) == pytest.approx(sum(first))
    timing = gpu.recording.time()
    assert max(gpu.submissions) <= pacing.BUDGET_SECONDS
    assert [timing.seconds, *timing.launches] == pytest.approx(0.007 * COLUMNS * ROWS * np.array([2, 1, 1]))
