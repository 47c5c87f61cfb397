"""Installs Tileweld as a user would: in a new environment outside the checkout, on a machine with no compiler."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import tileweld as tw

pytestmark = pytest.mark.tools

CHECKOUT = Path(__file__).parents[1]
MODEL = """
<ir_version: 8, opset_import: ["": 17]>
square (float[5, 5] x) => (float[5, 5] y) {
    product = MatMul(x, x)
    y = Relu(product)
}
"""
ENVIRONMENT_IS_LEFT_ALONE = """
import os, numpy as np, tileweld as tw
for scale in (2, 3):
    graph, x = tw.Graph(), {"x": np.arange(5)}
    graph.output("y", graph.input("x", (5,)) * scale)
    program = tw.compile(graph, "opencl")
    program.profile(x) if scale == 2 else None
    assert program.run(x, to_host=False)["y"].numpy()[-1] == 4 * scale
assert "OCL_ICD_FILENAMES" not in os.environ
"""
DOORS = """
import onnx, torch, tileweld, tileweld.onnx_backend, tileweld.ort
x, square = torch.arange(-12.0, 13).view(5, 5), lambda x: (x @ x).relu()
results = [
    torch.compile(square, backend="tileweld", options={"fallback": False})(x),
    *tileweld.ort.InferenceSession("model.onnx").run(None, {"x": x.numpy()}),
    *tileweld.onnx_backend.run_model(onnx.load("model.onnx"), [x.numpy()]),
]
assert [y.tolist() for y in results] == [square(x).tolist()] * 3
import tileweld.torch
tileweld.torch.configure(fallback=False)
assert square(x.to("tileweld")).tolist() == square(x).tolist()
print(tileweld.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=CHECKOUT)
    return next(folder.glob("*.whl"))


class Environment:
    def __init__(self, folder, requirement):
        self.folder, self.bin = folder, folder / "env/bin"
        run(sys.executable, "-m", "venv", folder / "env")
        (self.bin / "git").symlink_to(shutil.which("git"))
        (folder / "no-drivers").mkdir()
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PATH": str(self.bin),
            "OCL_ICD_VENDORS": str(folder / "no-drivers"),
            "TILEWELD_CACHE_DIR": str(folder / "cache"),
        }
        self.run("pip", "install", "--no-compile", requirement)

    def run(self, command, *args, **variables):
        return run(self.bin / command, *args, cwd=self.folder, env=self.variables | variables)

    def check_model(self, backend):
        x = np.arange(-12, 13, dtype=np.float32).reshape(5, 5)
        np.save(self.folder / "x.npy", x)
        onnx.save(onnx.parser.parse_model(MODEL), self.folder / "model.onnx")
        self.run(
            "tileweld", "run", "model.onnx", "--backend", backend, "--input", "x=x.npy", "--output", f"{backend}.npy"
        )
        assert np.array_equal(np.load(self.folder / f"{backend}.npy"), np.maximum(x @ x, 0))


@pytest.fixture
def install(tmp_path):
    yield lambda requirement: Environment(tmp_path, requirement)
    shutil.rmtree(tmp_path / "env", ignore_errors=True)  # Hundreds of megabytes, which pytest would keep.


def test_the_wheel_is_pure_typed_and_licensed(wheel):
    assert wheel.name == f"tileweld-{tw.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as contents:
        names, info = set(contents.namelist()), f"tileweld-{tw.__version__}.dist-info"
        assert {"tileweld/py.typed", "tileweld_opencl/py.typed", "tileweld_vulkan/py.typed"} <= names
        assert {"tileweld_vulkan/kompute.patch", "tileweld_opencl/courier.c", "tileweld/torch/record.h"} <= {*names}
        assert b"Apache License" in contents.read(f"{info}/licenses/LICENSE")
        assert b"License-Expression: Apache-2.0" in contents.read(f"{info}/METADATA")


@pytest.mark.full
def test_the_wheel_runs_a_model_and_one_command_adds_kompute(install, wheel):
    environment = install(f"tileweld[cpu] @ {wheel.as_uri()}")
    assert tw.__version__ in environment.run("tileweld", "--version")
    environment.check_model("opencl")
    environment.run("python", "-c", ENVIRONMENT_IS_LEFT_ALONE)
    environment.run("python", "-m", "tileweld_vulkan.build_kompute", PATH=os.environ["PATH"])
    environment.check_model("vulkan")


def test_the_repository_installs_and_runs_a_model(install):
    """This installs the last commit, not the working tree. The wheel's test has the `cpu` extra, which is large."""
    # An older pip refuses such a URL if it names no host.
    url = CHECKOUT.as_uri().replace("file://", "git+file://localhost")
    install(f"tileweld @ {url}").check_model("vulkan-direct")


def test_the_examples_hold_transformers_back_at_no_older_version(wheel):
    def transformers_beside(requirement):
        pins = run(sys.executable, "-m", "uv", "pip", "compile", "-", input=f"{requirement}\ntransformers")
        return re.search(r"^transformers==(.+)", pins, re.MULTILINE)[1]

    assert transformers_beside(f"tileweld[examples] @ {wheel.as_uri()}") == transformers_beside("")


@pytest.mark.full
@pytest.mark.parametrize("platform", ["aarch64-apple-darwin", "x86_64-pc-windows-msvc", "aarch64-manylinux_2_28"])
def test_the_dependencies_resolve_to_wheels_elsewhere(wheel, platform):
    options = ["--python-platform", platform, "--python-version", "3.12", "--only-binary", ":all:", "--no-header"]
    pins = run(sys.executable, "-m", "uv", "pip", "compile", *options, "-", input=f"tileweld[cpu] @ {wheel.as_uri()}")
    assert "pyopencl==" in pins and "vulkan==" in pins and "intel" not in pins


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_the_doors_open_outside_the_checkout(wheel, source, tmp_path):
    """The environment that has PyTorch lends its packages, and the installed Tileweld comes before its own."""
    python, site = Path(sys.prefix, "exporters/bin/python"), tmp_path / "site"
    url = CHECKOUT.as_uri().replace("file://", "git+file://localhost")
    run(python, "-m", "pip", "install", "--no-deps", "-t", site, wheel if source == "wheel" else url)
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    environment = os.environ | {"PYTHONPATH": str(site), "TILEWELD_BACKEND": "vulkan-direct"}
    assert run(python, "-c", DOORS, cwd=tmp_path, env=environment).startswith(str(site))
    run(python, shutil.copy(CHECKOUT / "examples/selective_scan.py", tmp_path), cwd=tmp_path, env=environment)
