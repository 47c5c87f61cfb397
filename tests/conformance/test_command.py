"""`tileweld conform` and the pytest collection, with an installed plugin that is wrong in several ways."""

import json
import os
import shlex
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from tileweld.cli import main

pytestmark = pytest.mark.tools

PLUGIN = """
import os, signal, time
from tileweld.plugin import DeviceError, hookimpl
from tileweld_c import CBackend

TILEWELD_INTERFACE = 1

class Shaky(CBackend):
    name = "shaky"

    def lower(self, blueprint, device):
        if blueprint.name == "min":
            os.kill(os.getpid(), signal.SIGKILL)
        if blueprint.name == "max":
            time.sleep(600)
        if blueprint.name == "xor":
            raise DeviceError("the device is lost \\x1b[2J")
        code = super().lower(blueprint, device).replace(b"rintf", b"roundf").replace(b"ceilf", b"ceilf ceilf")
        return code.replace(b"= sqrtf", b"= 1.0000001f * sqrtf")

@hookimpl
def tileweld_backends():
    return [Shaky()]
"""


def choose(*names):
    return [word for name in names for word in ("-k", f"instruction/{name}")]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python in an empty folder, with the plugin installed."""
    site, folder = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("elsewhere")
    (site / "shaky.py").write_text(PLUGIN)
    (site / "shaky-1.dist-info").mkdir()
    (site / "shaky-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: shaky\nVersion: 1\n")
    (site / "shaky-1.dist-info/entry_points.txt").write_text("[tileweld]\nshaky = shaky\n")
    environment = os.environ | {"PYTHONPATH": str(site), "TILEWELD_CACHE_DIR": str(folder / "cache")}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment, timeout=300)
        assert not (folder / "cache").exists()
        return done

    return run


@pytest.fixture
def conform(capsys):
    def run(*arguments):
        status = main(["conform", "--jobs", "0", *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def outcomes(done):
    return {case["name"].partition("/")[2]: case for case in json.loads(done.stdout)["targets"][0]["cases"]}


def test_each_kind_of_failure_costs_one_case(python, tmp_path):
    chosen = choose("min", "round", "ceil", "xor", "not", "barrier")
    options = ["--json", "--junit", tmp_path / "junit.xml", "-k", "operator/relu/int8", "--jobs", 2]
    done = python("-m", "tileweld", "conform", "--backend", "shaky", *chosen, *options)
    assert done.returncode == 1
    cases = outcomes(done)
    assert {name: case["status"] for name, case in cases.items()} == {
        **dict.fromkeys(("min", "round", "ceil", "xor"), "failed"),
        **{"not": "passed", "relu/int8": "passed", "barrier": "unsupported"},
    }
    assert cases["min"]["message"] == "The process died: Killed"
    assert "The kernel didn't build" in cases["ceil"]["message"] and "ceilf ceilf" in cases["ceil"]["source"]
    assert "DeviceError: the device is lost" in cases["xor"]["message"] and "\x1b" not in done.stderr

    (suite,) = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [suite.get(name) for name in ("name", "tests", "failures", "skipped")] == ["shaky", "7", "4", "1"]
    assert "roundf" in suite.find("testcase[@name='instruction/round']/failure").text

    again = python("-m", *shlex.split(cases["round"]["command"]))
    assert again.returncode == 1
    assert cases["round"]["message"] in again.stdout and cases["round"]["source"] in again.stdout


def test_a_hung_case_is_ended(python):
    done = python("-m", "tileweld", "conform", "--backend", "shaky", *choose("max"), "--timeout", 1, "--json")
    assert done.returncode == 1
    assert "It hung" in outcomes(done)["max"]["message"]


def test_expected_failures_pass_and_stale_ones_fail(python, tmp_path):
    listed = tmp_path / "expected.txt"
    command = ["-m", "tileweld", "conform", "--backend", "shaky", "--jobs", 0, *choose("round", "not")]
    listed.write_text("# Known\ninstruction/rou?d  # roundf\n\ninstruction/not opencl*\ninstruction/min\n")
    done = python(*command, "--expected-failures", listed, "--json")
    assert done.returncode == 0
    assert outcomes(done)["round"]["status"] == "expected"

    listed.write_text("instruction/round\ninstruction/not shaky\noperator/renamed\n")
    done = python(*command, "--expected-failures", listed)
    assert done.returncode == 1
    assert "STALE instruction/not on shaky" in done.stdout
    assert "operator/renamed names no case" in done.stdout


def test_an_authors_pytest_collects_the_suite(python, tmp_path):
    (tmp_path / "expected.txt").write_text("instruction/round\ninstruction/or\noperator/renamed\n")
    (tmp_path / "test_mine.py").write_text(
        "from tileweld.conformance import cases, pytest_suite\n"
        f"chosen = cases({choose('round', 'ceil', 'not', 'or', 'barrier')[1::2]})\n"
        f"test_shaky = pytest_suite('shaky', chosen, expected_failures={str(tmp_path / 'expected.txt')!r})\n"
    )
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", tmp_path / "test_mine.py")
    assert "3 failed, 1 passed, 1 skipped, 1 xfailed" in done.stdout


def test_backends_are_compared_through_a_saved_file(python, conform, tmp_path):
    chosen, saved = choose("round", "sqrt", "not"), tmp_path / "shaky.npz"
    python("-m", "tileweld", "conform", "--backend", "shaky", "--jobs", 0, *chosen, "--save", saved)
    status, out, _ = conform("--backend", "c", *chosen, "--against", saved, "--json")
    assert status == 1
    assert json.loads(out)["comparisons"] == [
        {
            "targets": ["c", "shaky (shaky.npz)"],
            "identical": ["instruction/not"],
            "close": ["instruction/sqrt"],
            "different": ["instruction/round"],
            "incomparable": [],
        }
    ]


def test_backends_and_switches_are_compared_in_a_matrix(conform):
    targets = ["--backend", "c", "--backend", "vulkan-direct", "--switch", "native", "--switch", "minimal"]
    status, out, _ = conform(*targets, *choose("not", "vector", "exp", "barrier"))
    assert status == 0
    assert "Unsupported (needs workgroups): instruction/barrier" in out
    rows = [line.split() for line in out.partition("different:\n")[2].splitlines()[1:5]]
    assert [row[1] for row in rows] == ["c", "c/minimal", "vulkan-direct", "vulkan-direct/minimal"]
    # Whatever their vectors' widths, exact operations agree to the bit.
    assert rows[0][2:5] == ["-", "2/1/0", "2/1/0"]


def test_each_switch_that_makes_a_difference_runs(conform):
    status, out, _ = conform("--backend", "c", "--switch", "each", *choose("store/u8"), "--json")
    assert status == 0
    switches = [target["switch"] for target in json.loads(out)["targets"]]
    assert switches == ["native", "gpu", "minimal", "no-narrow-storage", "no-functions", "no-live-sizes", "few-buffers"]


def test_listing(conform):
    assert conform("--list", "-k", "softmax/rows and not log_ and *16 or instruction/exp")[1].split() == [
        "instruction/exp",
        "instruction/exp2",
        "operator/softmax/rows/float16",
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-k", "nothing_like_it"], "No case matches"),
        (["--switch", "no-such"], "There is no switch 'no-such'"),
        (["--backend", "missing"], "There is no backend 'missing'"),
        (["--against", "text"], "is damaged, or is not from"),
        (["--against", "plain.npy"], "is damaged, or is not from"),
        (["--against", "future.npz"], "has format 2"),
        (["--against", "absent"], "No such file"),
        (["--expected-failures", "text"], "line 1"),
        (["--save", "absent/results.npz"], "There is no folder"),
    ],
)
def test_mistakes_get_one_line_before_anything_runs(conform, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text("a reason without its sign")
    np.save("plain.npy", np.zeros(3))
    np.savez("future.npz", manifest=np.frombuffer(b'{"format": 2}', np.uint8))
    status, out, err = conform("--backend", "c", *arguments)
    assert (status, out) == (1, "")
    assert words in err and err.count("\n") == 1
