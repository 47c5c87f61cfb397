"""Published architectures, as PyTorch's default exporter writes them, against PyTorch itself."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tileweld as tw
from support import architectures
from support.onnx_cases import relative_error

pytestmark = pytest.mark.tools

QUICK = ("bert", "llama", "t5", "vit_tiny_patch16_224")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in architectures.NAMES]


@pytest.mark.parametrize("name", NAMES)
def test_matches_pytorch(name, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "LD_LIBRARY_PATH"}
    command = [Path(sys.prefix, "exporters/bin/python"), "-I", architectures.__file__, tmp_path, name]
    subprocess.run(command, env=environment, check=True)
    feeds = dict(np.load(tmp_path / f"{name}0.npz"))
    want = feeds.pop("y")
    for precision, bound in ((None, 1e-3), ("float16", 2e-2)):
        with tw.load(tmp_path / f"{name}.onnx", backend="vulkan-direct", precision=precision) as model:
            assert relative_error(model.run(feeds)["y"], want) < bound
