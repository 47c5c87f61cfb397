"""PyTorch's own samples (OpInfo) for all operators, on the device. support/operator_samples.py compares them."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tileweld.torch
from support.operator_samples import SWEEPS, check, check_gradients

SHARES = 4
HANDFUL = "add as_strided diagonal index_put cummax median aminmax fft_rfft linalg_solve nn_functional_cross_entropy"


@pytest.mark.parametrize("name", HANDFUL.split())
def test_a_few_operators(name):
    tileweld.torch.configure(fallback=True)
    assert check(name, types=()) == ([], [])


@pytest.mark.parametrize("name", ["nn_functional_embedding", "nn_functional_max_pool2d", "nn_functional_group_norm"])
def test_a_few_gradients(name):
    assert check_gradients(name, types=[torch.float32]) == ([], [])


@functools.cache
def swept(sweep, share):
    """In a process of its own. After a crash, another takes the rest."""
    names, reports = SWEEPS[sweep][1][share::SHARES], []
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    while rest := names[len(reports) :]:
        command = [sys.executable, "-m", "support.operator_samples", sweep, *rest]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths})
        lines = done.stdout.splitlines()
        assert lines, done.stderr
        reports += [json.loads(line) for line in lines if line.startswith("{")]
        if len(reports) < len(names):
            fault = f"{lines[-1]} ended the process with {done.returncode}:\n{done.stderr[-2000:]}"
            reports.append({"name": names[len(reports)], "faults": [fault], "fallbacks": []})
    return reports


@pytest.mark.full
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("sweep", SWEEPS)
def test_no_sample_is_wrong_or_crashes(sweep, share):
    faults = [fault for report in swept(sweep, share) for fault in report["faults"]]
    assert not faults, "\n".join(faults)


@pytest.mark.full
@pytest.mark.parametrize("sweep", ["results", "gradients"])
def test_nine_operators_in_ten_need_no_fallback(sweep, capsys):
    reports = [report for share in range(SHARES) for report in swept(sweep, share)]
    lacking, count = sorted(report["name"] for report in reports if report["fallbacks"]), len(reports)
    with capsys.disabled():
        print(f"\n{count - len(lacking)} of {count} operators need no fallback. The others: {', '.join(lacking)}")
    assert len(lacking) <= count / 10
