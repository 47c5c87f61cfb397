"""Long runs, by a clock that each submitted workgroup moves on."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from support.vulkan_rig import Body, Rig, add_constant, as_bytes, integer, new_backend
from tileweld import Device
from tileweld.compiler.fingerprint import toolchain
from tileweld.conformance import Target, cases
from tileweld.plugin import I32, Buffer, For, Launch, Store, Transfer
from tileweld_vulkan import backends, pacing
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.api import ffi, vk
from tileweld_vulkan.commands import DispatchCommand
from tileweld_vulkan.direct import batch, pipelines
from tileweld_vulkan.spirv import SpirvDialect, lower, steps_of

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
        monkeypatch.setattr(Adapter, "step_seconds", guess / 4 / steps_of(lower(counting(), SpirvDialect())))
        monkeypatch.setattr(backends, "_adapters", lambda: (adapter,))
        self.rig, self.each, self.submissions, self.launches = Rig(name), each, [], launches
        driver, groups = self.rig.runtime.queue.driver, {}
        encode, submit = driver.encode, driver.submit

        def encoding(commands):
            groups[made := encode(commands)] = sum(np.prod(x.grid) for x in commands if isinstance(x, DispatchCommand))
            return made

        def submitting(made, slot):
            self.submissions.append(groups[made] * self.each)
            self.now += self.submissions[-1]
            return submit(made, slot)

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
    once, often = (steps_of(lower(counting(repeats), SpirvDialect())) for repeats in (1, 1001))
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
def test_one_long_kernel_is_split_by_its_measured_time(name, monkeypatch, guess):
    gpu = Watched(name, monkeypatch, 0.007, guess, 2)
    first, _, last = (gpu.run() for _ in range(3))
    assert max(first) < 0.25 and max(last) == pytest.approx(14 * 0.007) and sum(last) == pytest.approx(sum(first))
    timing = gpu.recording.time()
    assert max(gpu.submissions) <= pacing.BUDGET_SECONDS
    assert [timing.seconds, *timing.launches] == pytest.approx(0.007 * COLUMNS * ROWS * np.array([2, 1, 1]))


class IgnoringBase:
    """Vulkan's functions, as they act on a pipeline that a cache has stripped of its flags."""

    def __getattr__(self, name):
        return getattr(vk, name)

    def vkCmdDispatchBase(self, commands, _x, _y, _z, *grid):
        vk.vkCmdDispatch(commands, *grid)


def test_a_slice_s_offset_needs_no_flag_of_the_pipeline(name, monkeypatch):
    monkeypatch.setattr(batch, "vk", IgnoringBase())
    gpu = Watched(name, monkeypatch, 0.007, 0.007, 1)
    for _ in range(4):
        assert sum(seconds > 0 for seconds in gpu.run()) > 20


def test_a_kernel_that_takes_every_binding_runs_whole(name, monkeypatch):
    monkeypatch.setattr(backends._adapters()[0], "max_bindings", 1)
    assert sum(seconds > 0 for seconds in Watched(name, monkeypatch, 0.007, 0.007, 1).run()) == 1


def test_pipelines_that_are_created_differently_never_share_a_module(monkeypatch):
    import kp

    modules, create, compile = [], pipelines.create, kp.OpCommands.compile

    def creating(kind, *args, **fields):
        if kind == "ShaderModule":
            modules.append(ffi.buffer(fields["pCode"])[:])
        return create(kind, *args, **fields)

    monkeypatch.setattr(pipelines, "create", creating)
    monkeypatch.setattr(kp.OpCommands, "compile", lambda *args: modules.append(args[2]) or compile(*args))
    monkeypatch.setattr(Adapter, "step_seconds", 1e-6)
    blueprint = replace(add_constant(64), workgroup=64)
    code, short = lower(blueprint, SpirvDialect()), blueprint.signature
    for name in ("vulkan", "vulkan/plain", "vulkan-direct"):
        rig = Rig(name)
        for changes in ({}, {"grid": (9999, 9)}, {"buffers": 3}, {"subgroup_size": rig.capabilities.lockstep}):
            rig.runtime.build(code, replace(short, **changes), None)
        rig.runtime.close()
    assert len(set(modules)) == len(modules) == 12


def test_the_program_cache_keeps_the_modes_apart_where_their_capabilities_are_equal():
    featured, plain = (Device(new_backend(name)) for name in ("vulkan", "vulkan/plain"))
    assert toolchain(featured.with_capabilities(plain.capabilities)) != toolchain(plain)


@pytest.mark.parametrize(
    "case",
    [
        "runtime/first_runs",
        "operator/pitfall/after_other_backends",
        pytest.param("operator/pitfall/sliced_runs", marks=pytest.mark.full),
    ],
)
def test_the_suite_finds_an_offset_that_is_dropped(case, monkeypatch):
    device = Device(new_backend("vulkan-direct"))
    if device.capabilities.max_iterations:
        monkeypatch.setattr(Adapter, "step_seconds", 1e-6)
    target, at = Target(device), pacing.Offsets.at
    assert target.run(*cases(case)).status == "passed"
    monkeypatch.setattr(pacing.Offsets, "at", lambda self, column, row: at(self, 0, 0))
    failures = target.run(*cases(case)).message
    target.close()
    assert "Run 1 of" in failures and ("Run 4 of" in failures or "sliced" not in case)
