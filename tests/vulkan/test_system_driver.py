"""The distribution's own lavapipe, which is older than the one that the other tests run on."""

import os
import subprocess
import sys

import pytest
from onnx import parser

pytestmark = pytest.mark.tools

POSITIONS = """
<ir_version: 8, opset_import: ["": 17]>
positions (float[n] x) => (float[n] y) <int64 zero = {0}, int64 one = {1}> {
    shape = Shape(x)
    length = Gather(shape, zero)
    numbers = Range(zero, length, one)
    halves = Cast<to = 10>(numbers)
    y = Cast<to = 1>(halves)
}
"""
RUN = """
import sys, numpy, tileweld
model = tileweld.load(sys.argv[1], backend="vulkan-direct", cache=False)
for length in (5, 4):
    print(model.run({"x": numpy.zeros(length, "f4")})["y"].tolist())
"""


def python(*arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("VK_")}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_folds_every_instruction_rightly():
    assert "PASSED" in python("-m", "tileweld", "conform", "--backend", "vulkan-direct", "-k", "folding", "--jobs", "0")


def test_positions_that_it_can_work_out_survive_float16(tmp_path):
    (path := tmp_path / "positions.onnx").write_bytes(parser.parse_model(POSITIONS).SerializeToString())
    assert python("-c", RUN, path).splitlines() == ["[0.0, 1.0, 2.0, 3.0, 4.0]", "[0.0, 1.0, 2.0, 3.0]"]
