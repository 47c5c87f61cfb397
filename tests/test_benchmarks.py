"""The benchmark harness on tiny sizes: that it checks, survives and reports. Nothing here depends on a speed."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks import results, tables, targets, workloads  # noqa: E402
from benchmarks.checking import WrongResult, check  # noqa: E402
from benchmarks.results import Results, Row, Run  # noqa: E402

TINY = workloads.workloads(tiny=True)


def python(*arguments):
    return subprocess.run([sys.executable, "-m", *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)


def bench(folder, *arguments):
    """Gives the process and its rows. Files in `folder/tiny` stand in for those that the run would make."""
    saved = folder / "results.json"
    done = python("benchmarks", "--tiny", "--seconds", 0.001, "--folder", folder, "--json", saved, *arguments)
    assert "Traceback" not in done.stderr, done.stderr
    return done, {(row.workload, row.engine, row.tune): row for row in results.load(saved)[-1].rows}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tiny").mkdir()
    return tmp_path


def test_operators_are_checked_timed_and_reported(folder):
    names = "operators,gemm-i8,gemm-f16-const,scores-b1,layernorm-b1"
    done, rows = bench(folder, "-k", names, "--backend", "vulkan-direct", "--peers", "none", "--kernels")
    assert done.returncode == 0, done.stdout
    assert {name for name, _, _ in rows} == {each.name for each in workloads.select(names.split(","), True)}
    assert all(row.status == "ok" and row.seconds["wall"] > 0 and row.kernels for row in rows.values())
    assert rows["chain", "vulkan-direct", "off"].bytes == 4 * (3 * 32 * 256 + 256)
    assert "80% of copy bandwidth" in done.stdout

    report = python("benchmarks.report", folder / "results.json", "--chart", folder / "chart.svg")
    assert "| srgan | ≥ 80% of copy bandwidth |" in report.stdout, report.stderr
    assert "<svg" in (folder / "chart.svg").read_text()


def test_a_model_runs_starts_up_and_tunes(folder):
    """A small network stands in for torchvision's, so that this needs no PyTorch."""
    weights = np.random.default_rng(0).standard_normal((8, 3, 1, 1)).astype(np.float32)
    steps = [("Conv", ["images", "w"], ["a"]), ("Relu", ["a"], ["b"]), ("GlobalAveragePool", ["b"], ["logits"])]
    ports = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])]
        for name, shape in (("images", (3, 32, 32)), ("logits", (8, 1, 1)))
    ]
    nodes = [helper.make_node(*step) for step in steps]
    graph = helper.make_graph(nodes, "small", *ports, [numpy_helper.from_array(weights, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), folder / "tiny/resnet50.onnx")
    names = ("resnet50-f16-b1", "startup-resnet50-f16")
    for name in names:
        features = np.einsum("nchw,oc->nohw", TINY[name].images().astype(np.float64), weights[:, :, 0, 0])
        np.save(folder / f"tiny/{name}.npy", np.maximum(features, 0).mean((2, 3), keepdims=True))

    options = ("--backend", "vulkan-direct", "--peers", "none", "--tune", "rapid", "--budget", 0.5)
    done, rows = bench(folder, "-k", ",".join([*names, "compile"]), *options)
    assert done.returncode == 0, done.stdout
    for mode in ("off", "rapid"):
        assert {"wall", "host", "prepare"} <= rows["resnet50-f16-b1", "vulkan-direct", mode].seconds.keys()
    for goal in ("memory ≤", "cold start", "warm start", "on but empty", "rapid tuning", "the time of 1,000"):
        assert goal in done.stdout


def test_cpu_peers_compute_the_same_chain(folder):
    done, rows = bench(folder, "-k", "cpu")
    assert {engine: row.status for (_, engine, _), row in rows.items()} == dict.fromkeys(
        ("opencl", "numpy", "onnxruntime"), "ok"
    ), done.stdout


def test_a_wrong_result_or_a_hang_costs_only_its_row(folder):
    want = np.maximum(TINY["overhead"].values(constant=False)["x"], 0)
    want[200] += 0.01
    np.save(folder / "tiny/overhead.npy", want)
    os.mkfifo(folder / "tiny/gemm-f32.npy")  # Opening it blocks for ever.
    options = ("--backend", "vulkan-direct", "--peers", "none", "--limit", 10)
    done, rows = bench(folder, "-k", "overhead,gemm-f32,gemm-i8", *options)
    wrong, hung, good = (rows[name, "vulkan-direct", "off"] for name in ("overhead", "gemm-f32", "gemm-i8"))
    assert (wrong.status, wrong.seconds) == ("wrong", {}) and "(200,)" in wrong.message
    assert hung.status == "failed" and "over the limit" in hung.message
    assert good.status == "ok"
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("name", "want", "right", "wrong"),
    [
        ("gemm-f32", [1.0, -2.0], [1.00001, -2.0], [1.001, -2.0]),
        ("gemm-f16", [1.0, -2.0], [1.001, -2.0], [1.0, np.nan]),
        ("gemm-i8", [2**30, 5], [2**30, 5], [2**30 + 1, 5]),
        ("chain", [0.0, 2.99999, 3.5], [0.0, 3.0, 3.0], [0.0, 3.0, 4.0]),
        ("resnet50-f16-b1", [3.0, 4.0], [3.01, 4.0], [3.1, 4.0]),
    ],
)
def test_the_check_draws_the_line(name, want, right, wrong):
    check(TINY[name], np.array(right), np.array(want))
    with pytest.raises(WrongResult):
        check(TINY[name], np.array(wrong), np.array(want))


def run_of(started, *rows):
    return Run(started, "", "", False, [replace(row, run=started) for row in rows])


def judge(merged, workload):
    target = next(target for target in targets.TARGETS if target.workload == workload)
    found = targets.outcomes(merged, target)
    return [str(outcome) for outcome in found], targets.verdict(target, found)


def test_targets_compare_rows_of_one_run_where_they_can():
    def row(workload, engine, seconds, size=0):
        return Row(workload, engine, seconds={"device": seconds, "wall": seconds}, bytes=size)

    first = run_of(
        "1",
        row("copy", "torch", 1, 1000),
        row("chain", "vulkan-direct", 1, 900),
        row("chain", "opencl", 2, 900),
        row("conv3x3", "torch", 10),
        row("conv3x3", "opencl", 12),
        row("gemm-f16", "opencl", 2),
    )
    second = run_of(
        "2",
        row("conv3x3", "torch", 5),
        row("conv3x3", "vulkan", 50),
        row("gemm-f16", "torch", 1),
        Row("chain", "opencl", status="unavailable"),
        Row("srgan", "opencl", status="wrong"),
    )
    merged = Results([second, first])
    assert judge(merged, "chain") == (["90.0%", "45.0%"], "miss")
    assert judge(merged, "conv3x3") == (["1.20×", "10.00×"], "hit")
    assert judge(merged, "gemm-f16") == (["50.0%†"], "hit so far")
    assert judge(merged, "srgan") == (["failed"], "miss")
    assert judge(merged, "softmax") == ([], "not measured")
    assert "WRONG" in tables.measurements(merged)[0].text()


def test_slow_groups_run_only_when_named():
    def groups(*patterns):
        return {each.group for each in workloads.select(patterns, False)}

    assert groups().isdisjoint(workloads.SLOW_GROUPS)
    assert groups("resnet50") == {"models"}
    assert groups("all") >= set(workloads.SLOW_GROUPS)
    assert {target.workload for target in targets.TARGETS} <= workloads.workloads().keys()


def test_another_format_is_refused(tmp_path):
    (path := tmp_path / "results.json").write_text(json.dumps({"format": results.FORMAT + 1, "runs": []}))
    with pytest.raises(ValueError, match="has format"):
        results.load(path)
