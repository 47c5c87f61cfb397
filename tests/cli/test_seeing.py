"""devices, doctor, explain, bench, tune, and progress."""

import io
import os
import pty
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import tileweld as tw
from support.onnx_cases import model, node
from support.samples import affine, finish, save_model, start
from support.spy import Spy, raising
from tileweld import progress
from tileweld.cli import COMMANDS, doctor
from tileweld.compiler.tuning import search
from tileweld.plugin import registry


def test_version_help_and_wrong_usage(cli):
    assert finish(start("-m", "tileweld", "--version")) == (f"tileweld {tw.__version__}\n", "")
    assert all(name in cli("").out for name in COMMANDS)
    for name in COMMANDS:
        assert "--json" in cli("cache info --help" if name == "cache" else f"{name} --help").out
    for line in ("frobnicate", "run", "devices --colour", "cache", "bench model.onnx --repeats 0"):
        assert "--help" in cli(line, status=2).err


def test_ctrl_c_ends_a_command_without_a_traceback(cli, want, monkeypatch, capsys):
    from tileweld.cli import main

    spy = Spy()
    spy.faults["run"] = raising(KeyboardInterrupt())
    monkeypatch.setitem(registry.installed().backends, "spy", spy)
    assert main(["run", "model.onnx", "-i", "x.npy", "--backend", "spy"]) == 130
    assert capsys.readouterr().err.strip() == "Error: Interrupted"


def test_a_closed_pipe_is_quiet():
    process = start("-m", "tileweld", "cache", "info")
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait(60) == 1
    process.stderr.close()


def test_devices(cli):
    listed = cli("devices --json").json["devices"]
    assert {"opencl", "vulkan", "vulkan-direct"} <= {device["backend"] for device in listed}
    assert [device["backend"] for device in listed if device["selected"]] == ["vulkan-direct"]
    assert all(device["name"] in cli("devices").out for device in listed)


def test_doctor_passes_a_sound_backend(cli, backend):
    (report,) = cli("doctor --json --backend", backend).json["backends"]
    assert report["state"] == "ok" and report["devices"][0]["checks"] == {"round trip": "ok", "kernels": "ok"}


def test_a_missing_library_or_driver_is_listed_with_its_fix(tmp_path):
    (tmp_path / "pyopencl.py").write_text("raise ImportError('No module named pyopencl')")
    out, _ = finish(start("-m", "tileweld", "devices", PYTHONPATH=tmp_path))
    assert "opencl is unavailable" in out and "pip install" in out and "vulkan-direct" in out
    hidden = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), tmp_path / "absent.json")
    out, _ = finish(start("-m", "tileweld", "doctor", "--backend", "vulkan-direct", **hidden), status=1)
    assert "vulkan-direct: unavailable" in out and "Fix: " in out


def test_doctor_survives_a_driver_that_crashes(cli, tmp_path, monkeypatch):
    (tmp_path / "pyopencl.py").write_text("import os; os._exit(139)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert "crashed with status 139" in cli("doctor --backend opencl", status=1).out


def test_doctor_catches_a_read_back_that_repeats_an_element(monkeypatch):
    def repeating(_, out):
        out.reshape(-1, 4)[:] = (1, 0, 0, 0)

    monkeypatch.setitem(registry.installed().backends, "spy", Spy())
    tw.devices("spy")[0]._session().open().read = repeating
    report = doctor._examine("spy", None)
    assert report["state"] == "failed" and report["devices"][0]["checks"] == {"round trip": "wrong values"}


def test_explain_gives_groups_reasons_and_savings(cli, want):
    report = cli("explain model.onnx --dim batch=4 --json").json
    groups = report["groups"]
    assert any({"Conv", "Relu"} <= set(group["ops"]) for group in groups)
    assert all(group["reason"] for group in groups[1:]) and groups[-1]["writes"][0]["shape"] == [4, 5]
    assert report["unfused_bytes"] > report["bytes"] == sum(group["bytes"] for group in groups)
    outcome = cli("explain model.onnx")
    assert "saved" in outcome.out and groups[-1]["reason"] in outcome.out and "taking 1 for batch" in outcome.err
    assert len(cli("explain model.onnx --shape 4x3x8x8 --no-fuse --json").json["groups"]) > len(groups)


@pytest.mark.parametrize(("backend", "word"), [("opencl", "reqd_work_group_size"), ("vulkan-direct", "OpEntryPoint")])
def test_explain_shows_the_code_that_runs(cli, want, backend, word):
    (group,) = cli("explain model.onnx -i x.npy -k 1 --blueprint --source --json --backend", backend).json["groups"]
    kernel = tw.load("model.onnx", backend=backend).specialize(shapes={"x": (2, 3, 8, 8)}).kernels[1]
    assert word in group["source"] and group["source"] == kernel.source and kernel.name in group["blueprint"]
    assert word in cli("explain model.onnx --source --backend", backend, "--kernel", kernel.name).out


def test_names_cannot_alter_a_picture_or_code(cli, want):
    name = '</text><script>"];\\\x01*/\n#error'
    save_model("model.onnx", x=name, y=name + "&")
    code = cli("explain model.onnx --picture plan.svg --source --backend opencl --json").json["groups"]
    assert not any("#error" in group["source"] for group in code)
    elements = list(ElementTree.parse("plan.svg").iter())
    tags = {element.tag.split("}")[1] for element in elements}
    assert tags <= {"svg", "defs", "marker", "path", "rect", "g", "title", "text"}
    texts = [element.text or "" for element in elements]
    assert "Relu" in texts and any(text.startswith("input </text><script>") for text in texts)
    cli("explain model.onnx --picture plan.dot")
    for line in Path("plan.dot").read_text().splitlines()[2:-1]:
        outside = line.replace("\\\\", "").replace('\\"', "").split('"')[::2]
        assert "script" not in "".join(outside) and outside[-1] == "];"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--kernel 99", "no kernel '99'"),
        ("--picture plan.png", ".svg or .dot"),
        ("--dim width=3", "'batch'"),
        ("--shape 1,three", "no shape"),
        ("--shape z=1", "'x'"),
        ("--shape 1,3,9,9", "(1, 3, 9, 9)"),
    ],
)
def test_explain_refuses(cli, want, options, words):
    assert words in cli(f"explain model.onnx {options}", status=1).err


def test_bench(cli, want):
    report = cli("bench model.onnx --dim batch=2 --repeats 2 --json").json
    assert report["device_seconds"] > 0 and report["host_to_host_seconds"] > 0
    for row in report["kernels"]:
        assert row["bytes_per_second"] == row["bytes"] / row["seconds"] > 0
    assert report["kernels"][-1]["flops"] == 2 * 2 * 4 * 5
    out = cli("bench model.onnx -i x.npy --repeats 1").out
    assert "GB/s" in out and all(row["name"] in out for row in report["kernels"])


def test_tune_stores_its_results_and_does_not_repeat_them(cli, want, monkeypatch):
    monkeypatch.setitem(search.MODES, "rapid", search.Mode(2, 600))
    report = cli("tune model.onnx --dim batch=2 --mode rapid --json").json
    assert report["measured"] > 0 == report["untried"] and 0 < report["seconds"] <= report["default_seconds"]
    assert cli("cache info --json").json["tuning_results"] == sum(kernel["tried"] > 0 for kernel in report["kernels"])
    assert "Measured 0 schedules" in cli("tune model.onnx --dim batch=2 --mode rapid").out
    assert "untried" in cli("tune model.onnx --dim batch=2 --mode exhaustive --budget 1e-9").out
    assert cli("run model.onnx -i x.npy --check --json").json["check"]["passed"]


def test_progress_shows_on_a_terminal_and_not_in_a_pipe(monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setenv("TERM", "xterm")
    device = tw.devices("vulkan-direct")[0]
    monkeypatch.setattr(sys, "stderr", pipe := io.StringIO())
    tw.compile(affine(), device=device)
    assert pipe.getvalue() == ""
    screen, line = pty.openpty()
    with open(line, "w") as terminal, open(screen, "rb", buffering=0) as reader:
        monkeypatch.setattr(sys, "stderr", terminal)
        tw.compile(affine(), device=device)
        print("end", file=terminal, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += reader.read(4096)
    assert b"Compiling " in shown and b"%" in shown and b"\x1b[2Kend" in shown


def test_explain_names_a_size_that_is_compiled_apart(cli):
    nodes = [node("Relu", "x", "rows"), node("Det", "rows")]
    onnx.save(model(nodes, {"x": (np.float32, ("batch", "side", "side"))}), "det.onnx")
    rows, columns = cli("explain det.onnx --dim batch=5 --dim side=3 --json").json["exact_lengths"]
    assert all("compiled apart" in note and "Det" in note for note in (rows, columns))
