"""PyTorch's own samples (OpInfo) for all operators, on the device. support/operator_samples.py compares them."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tileweld.torch
from support.operator_samples import OPS, check

SHARES = 4
HANDFUL = "add as_strided diagonal index_put cummax median aminmax fft_rfft linalg_solve nn_functional_cross_entropy"


@pytest.mark.parametrize("name", HANDFUL.split())
def test_a_few_operators(name):
    tileweld.torch.configure(fallback=True)
    assert check(name, types=()) == ([], [])


@functools.cache
def swept(share):
    """In a process of its own. After a crash, another takes the rest."""
    names, reports = [*OPS][share::SHARES], []
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    while rest := names[len(reports) :]:
        command = [sys.executable, "-m", "support.operator_samples", *rest]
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
def test_no_sample_is_wrong_or_crashes(share):
    faults = [fault for report in swept(share) for fault in report["faults"]]
    assert not faults, "\n".join(faults)


@pytest.mark.full
def test_nine_operators_in_ten_need_no_fallback(capsys):
    lacking = sorted(report["name"] for share in range(SHARES) for report in swept(share) if report["fallbacks"])
    with capsys.disabled():
        print(f"\n{len(OPS) - len(lacking)} of {len(OPS)} operators need no fallback. The others: {', '.join(lacking)}")
    assert len(lacking) <= len(OPS) / 10
