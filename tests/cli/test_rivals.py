"""`tileweld bench` comparing backends. Where a verdict is asserted, the times are given, not measured."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tileweld.cli import bench, rivals
from tileweld.cli.rivals import DeviceIdentity, TimingJob

WAYS = ("resident_seconds", "host_to_host_seconds")
STEADY = [1.0] * 8


@pytest.fixture(autouse=True)
def own_device(monkeypatch):
    """A comparison closes the device, which other tests share."""
    monkeypatch.setattr(bench.Device, "close", lambda device: None)


def given(monkeypatch, **times):
    """Has each named backend take those times, and gives the list of the backends that were timed."""
    asked = []

    def apart(trial, backend):
        asked.append(backend)
        if (own := times.get(backend.replace("-", "_"))) is not None:
            return {"backend": backend, "index": 0, "name": "A GPU", "samples": dict.fromkeys(WAYS, own)}

    monkeypatch.setattr(TimingJob, "apart", apart)
    return asked


def test_other_backends_are_measured(cli, want):
    others = cli("bench model.onnx -i x.npy --repeats 1 --compare --json").json["other_backends"]
    by_name = {each["backend"]: each for each in others}
    assert {"opencl", "vulkan"} <= by_name.keys() and "vulkan-direct" not in by_name
    assert all(by_name[name][way] > 0 for name in ("opencl", "vulkan") for way in WAYS)


@pytest.mark.parametrize(
    ("theirs", "again", "faster"),
    [
        ([0.5] * 8, STEADY, True),
        ([0.95] * 8, None, False),  # Within the margin, so nothing is measured again.
        ([0.5] * 8, [0.52] * 8, False),  # The first measurement was disturbed.
        ([0.5] * 5 + [1.5] * 3, STEADY, False),  # The spreads overlap.
    ],
)
def test_noise_is_not_reported(monkeypatch, theirs, again, faster):
    asked = given(monkeypatch, opencl=theirs, vulkan_direct=again)
    trial = TimingJob(Path(), {}, {}, DeviceIdentity("A GPU", False, 0, True), 1)
    (found,) = rivals.compare(trial, "vulkan-direct", dict.fromkeys(WAYS, 1.0))
    assert found["faster"] == list(WAYS) * faster
    assert asked.count("vulkan-direct") == (again is not None)


def test_the_fastest_is_named_in_a_note(cli, want, monkeypatch):
    given(monkeypatch, opencl=[1e-9] * 8, vulkan=[2e-9] * 8, vulkan_direct=STEADY)
    said = cli("bench model.onnx -i x.npy --repeats 1 --compare")
    assert said.out.splitlines()[-1].startswith("Device memory")
    assert said.err.count("Note: opencl is faster for this model on A GPU") == said.err.count("is faster") == 2
    assert "--backend opencl --device 0" in said.err


def test_a_gpu_is_compared_unless_that_is_declined(cli, want, monkeypatch):
    asked = given(monkeypatch)
    assert cli("bench model.onnx -i x.npy --repeats 1 --json").json["other_backends"] == asked == []
    monkeypatch.setattr(bench.Device, "software", False)
    cli("bench model.onnx -i x.npy --repeats 1 --no-compare")
    assert asked == []
    cli("bench model.onnx -i x.npy --repeats 1")
    assert "opencl" in asked


class Crash:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (3,)


@pytest.mark.parametrize(
    ("feeds", "patience", "said"),
    [({"x": Crash()}, 60, "crashed with status 3"), ({}, 1e-3, "no result within"), ({}, 60, "missing.onnx")],
)
def test_a_failing_backend_is_only_noted(tmp_path, feeds, patience, said):
    found = TimingJob(tmp_path / "missing.onnx", {}, feeds, DeviceIdentity("", True, 0, True), patience).apart(
        "vulkan-direct"
    )
    (line,) = rivals.advice([found], {})
    assert line.startswith("Note: vulkan-direct couldn't be compared") and said in line


@pytest.mark.parametrize(
    ("own", "index", "other", "match"),
    [
        ("A A", 1, "cpu A A", 2),
        ("A B", 1, "B A", 0),
        ("Radeon cpu", 0, "gfx1100", 0),
        ("A B", 0, "B", None),
        ("A A", 1, "A", None),
        ("A", 0, "cpu", None),
    ],
)
def test_the_same_device_is_found_on_another_backend(own, index, other, match):
    own, other = (
        [SimpleNamespace(name=name, index=at, software=name == "cpu") for at, name in enumerate(names.split())]
        for names in (own, other)
    )
    assert getattr(DeviceIdentity.of(own[index], own).among(other), "index", None) == match
