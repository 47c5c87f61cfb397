"""The tuner runs real kernels here, but against a scripted clock, so that no test depends on speed."""

import errno
import itertools
import json
import os
from dataclasses import replace

import numpy as np
import pytest

import tileweld as tw
from support.samples import layers, layers_reference, seeded
from support.spy import spied
from tileweld import files, fusion, kernels
from tileweld.compiler.tuning import search
from tileweld.compiler.tuning.search import Mode, Tuner
from tileweld.compiler.tuning.store import TuningResult, TuningStore
from tileweld.model.programs import program_of
from tileweld.plugin import Timing

pytestmark = pytest.mark.usefixtures("cache_dir")

WEIGHTS, X = [seeded(40, 50)], seeded(30, 40)
GRAPH = layers(WEIGHTS, rows=30)


class Rig:
    """A device on which a kernel's n-th schedule takes `times[n]` seconds."""

    def __init__(self, monkeypatch, times, graph=GRAPH):
        monkeypatch.setitem(search.MODES, "rapid", Mode(2, 600))
        monkeypatch.setitem(search.MODES, "normal", Mode(4, 600))
        self.spy, self.device = spied()
        self.graph, self.times, self.ranks, self.written, self.faults = graph, times, {}, [], {}
        capabilities = self.device.capabilities
        self.groups = fusion.plan(graph.computation(), capabilities).groups
        self.schedules = kernels.schedules(self.groups[0].body, capabilities)
        write, lower = kernels.write, self.spy.lower

        def writing(body, schedule, *rest):
            self.written.append((body, kernels.schedules(body, capabilities).index(schedule)))
            return write(body, schedule, *rest)

        def lowering(blueprint, device):
            rank = self.written[-1][1]
            code = lower(self.faults.get(rank, lambda same: same)(blueprint), device)
            self.ranks[code] = rank
            return code

        def clock(_, launches):
            seconds = self.times[self.ranks[launches[0].kernel.code]]
            seconds = seconds() if callable(seconds) else seconds
            return Timing(seconds * len(launches), (seconds,) * len(launches))

        monkeypatch.setattr(kernels, "write", writing)
        self.spy.lower, self.spy.clock = lowering, clock

    def chosen(self, **options):
        """Compiles, checks the result, and gives the rank of the schedule that was used."""
        program = tw.compile(GRAPH, device=self.device, **options)
        np.testing.assert_array_equal(program.run({"x": X})["y"], layers_reference(X, WEIGHTS))
        return self.schedules.index(program.kernels[0].schedule)


def test_the_fastest_is_kept_and_later_compiles_use_it_without_tuning(monkeypatch):
    rig = Rig(monkeypatch, [5, 4, 3, 9, 1])
    assert rig.chosen() == 0 and rig.spy.calls["time"] == 0
    assert rig.chosen(tune="rapid") == 2
    timed = rig.spy.calls["time"]
    assert [rig.chosen(), rig.chosen(tune="rapid"), rig.chosen(cache=False)] == [2, 2, 0]
    assert rig.spy.calls["time"] == timed

    rig.written.clear()
    assert rig.chosen(tune="normal") == 4
    assert 1 not in [rank for _, rank in rig.written], "a deeper search skips what was tried"
    (result,) = TuningStore().results()
    assert (result.seconds, result.default_seconds, result.mode, len(result.tried)) == (1, 5, "normal", 4)


def test_results_belong_to_one_device_and_outlive_its_driver(monkeypatch):
    rig = Rig(monkeypatch, [5, 4, 3])
    rig.chosen(tune="rapid")
    for info, rank in (({"name": "another device"}, 0), ({"driver": "a newer driver"}, 2)):
        assert tw.compile(GRAPH, device=spied(**info)[1]).kernels[0].schedule == rig.schedules[rank]


def test_nothing_slower_than_the_default_is_kept(monkeypatch):
    lucky = itertools.chain([1, 1, 1, 1], itertools.repeat(6)).__next__
    assert Rig(monkeypatch, [5, 4.95, lucky]).chosen(tune="rapid") == 0
    (result,) = TuningStore().results()
    assert result.schedule is None


def test_a_clock_that_slows_down_hides_no_winner(monkeypatch):
    rig = Rig(monkeypatch, [])
    rig.times += [lambda base=base: base * (1 + rig.spy.calls["time"] / 10) for base in (5, 9, 3)]
    assert rig.chosen(tune="rapid") == 2


def test_tuning_works_as_it_does_on_a_gpu(monkeypatch, caplog):
    monkeypatch.setitem(search.MODES, "rapid", Mode(3, 600))
    _, device = spied()
    device = device.with_capabilities(replace(device.capabilities, kind="gpu"))
    program = tw.compile(GRAPH, device=device, tune="rapid")
    np.testing.assert_array_equal(program.run({"x": X})["y"], layers_reference(X, WEIGHTS))
    (result,) = TuningStore().results()
    assert len(result.tried) == 3 and "wrong result" not in caplog.text


def test_a_stored_winner_that_has_become_slower_is_dropped(monkeypatch):
    rig = Rig(monkeypatch, [5, 4, 9, 9, 9])
    assert rig.chosen(tune="rapid") == 1
    rig.times[1] = 6
    assert [rig.chosen(tune="normal"), rig.chosen()] == [0, 0]


def test_a_fast_schedule_with_a_wrong_result_is_left_out(monkeypatch, caplog):
    rig = Rig(monkeypatch, [5, 4, 1])
    rig.faults[2] = lambda blueprint: replace(blueprint, body=())
    assert rig.chosen(tune="rapid") == 1 and "wrong result" in caplog.text


def test_a_schedule_that_will_not_build_or_run_is_left_out(monkeypatch):
    def refuse(*_):
        raise tw.DeviceError("Too many registers")

    rig = Rig(monkeypatch, [5, 1, refuse, 1, 4])
    rig.faults[1] = refuse
    rig.spy.faults["build"] = lambda code, _: rig.ranks[code] == 3 and refuse()
    assert rig.chosen(tune="normal") == 4


def test_an_interrupted_search_keeps_what_it_found_and_goes_on_later(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    rig = Rig(monkeypatch, [5, 4, interrupt])
    with pytest.raises(KeyboardInterrupt):
        rig.chosen(tune="rapid")
    assert rig.chosen() == 1
    rig.times[2] = 3
    assert rig.chosen(tune="rapid") == 2


def test_the_budget_goes_to_the_costliest_kernel_first_and_then_ends(monkeypatch):
    rig = Rig(monkeypatch, [5, 4, 3, 2, 1], layers([seeded(40, 50), *[seeded(50, 50)] * 9], rows=30))
    tuner = Tuner("normal", TuningStore(), budget=3)
    monkeypatch.setattr(tuner, "_elapsed", lambda: sum(one.measured for one in tuner.searches))
    program_of(rig.graph, device=rig.device, scheduler=tuner)
    assert [(one.launches, one.measured) for one in tuner.searches] == [(1, 0), (9, 3)]

    timed = rig.spy.calls["time"]
    tw.compile(rig.graph, device=rig.device, tune="normal")
    assert rig.spy.calls["time"] == timed, "a compile tunes once in each mode"
    program_of(rig.graph, device=rig.device, scheduler=(tuner := Tuner("normal", TuningStore(), resume=True)))
    assert [one.measured for one in tuner.searches] == [4, 1]


@pytest.mark.parametrize("damage", [b"", b"\xff\xfe{", b"[]", "edited", "later"])
def test_a_damaged_result_is_set_aside_and_never_overwritten(monkeypatch, caplog, damage):
    rig, store = Rig(monkeypatch, [5, 4, 3]), TuningStore()
    rig.chosen(tune="rapid")
    (path,) = store.files()
    edits = {"edited": (b'"rapid"', b'"normal"'), "later": (b'"version": 1', b'"version": 2')}
    path.write_bytes(damaged := path.read_bytes().replace(*edits[damage]) if damage in edits else damage)
    assert [rig.chosen(), rig.chosen(tune="rapid")] == [0, 2] and "set aside" in caplog.text
    (aside,) = set(store.files()) - {path}
    assert aside.read_bytes() == damaged and json.loads(path.read_text())["version"] == 1


def test_a_stored_schedule_that_is_not_valid_here_is_ignored(monkeypatch):
    rig, store = Rig(monkeypatch, [5, 4, 3]), TuningStore()
    rig.chosen(tune="rapid")
    (result,) = store.results()
    huge = {name: 10**6 if type(value) is int else value for name, value in result.schedule.items()}
    for schedule in (huge, {"family": "of a later release"}, {}):
        store.write(replace(result, schedule=schedule))
        assert rig.chosen() == 0
    assert rig.chosen(tune="rapid") == 2


def test_a_full_disk_loses_only_the_record(monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files.os, "replace", refuse)
    assert Rig(monkeypatch, [5, 4, 3]).chosen(tune="rapid") == 2
    assert caplog.text.count("Can't store tuning results") == 1 and not TuningStore().files()


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_tuning_an_odd_sized_product_on_a_real_clock(backend, monkeypatch, caplog, dtype):
    monkeypatch.setitem(search.MODES, "rapid", Mode(3, 600))
    graph = tw.Graph()
    graph.output("c", graph.input("a", (10, 64), dtype) @ graph.input("b", (64, 500), dtype))
    program = tw.compile(graph, backend=backend, tune="rapid")
    assert (program.run({"a": np.ones((10, 64)), "b": np.ones((64, 500))})["c"] == 64).all()
    a, b = abs(seeded(10, 64)), abs(seeded(64, 500))
    np.testing.assert_array_equal(program.run({"a": a, "b": b})["c"], a @ b)
    (result,) = TuningStore().results()
    assert isinstance(result, TuningResult) and len(result.tried) == 3 and 0 < result.seconds <= result.default_seconds
    assert "wrong result" not in caplog.text


def test_a_kernel_with_lengths_is_tuned_for_all_of_them(monkeypatch, caplog):
    monkeypatch.setitem(search.MODES, "rapid", Mode(3, 600))
    spy, device = spied()
    graph = layers(WEIGHTS, rows=tw.Dim("rows", 300))
    times = itertools.count(1000, -1)
    spy.clock = lambda _, launches: Timing((seconds := 0.9 ** -next(times)) * len(launches), (seconds,) * len(launches))
    tw.compile(graph, device=device, tune="rapid").run({"x": X})
    (result,) = TuningStore().results()
    assert len(result.tried) == 3 and "wrong result" not in caplog.text

    timed, program = spy.calls["time"], tw.compile(graph, device=device)
    for rows in (30, 2, 257):
        x = seeded(rows, 40)
        np.testing.assert_array_equal(program.run({"x": x})["y"], layers_reference(x, WEIGHTS))
        assert program.kernels[0].schedule.to_json() == result.schedule
    assert spy.calls["time"] == timed
