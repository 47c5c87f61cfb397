"""The backend and the rewrite plugin that the released docs teach, installed as they stand there."""

import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import tileweld as tw
from support import gpus
from support.samples import finish, start
from tileweld import fusion, kernels
from tileweld.compiler.codegen import blueprint_of
from tileweld.plugin import For, SquadProduct, registry, walk

GUIDE = (Path(__file__).parent / "f5bba86/examples/plugins.md").read_text()
(REWRITER,) = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
SOME = (
    "runtime/ or instruction/constants or instruction/store or fused/diamond/float16 or operator/softmax/rows/float32"
)


@pytest.mark.tools
@pytest.mark.parametrize(
    "selection", [["-k", SOME], pytest.param(["--quick"], marks=pytest.mark.full)], ids=["some", "quick"]
)
def test_the_backend_conforms_with_the_rewrite_installed(tmp_path, selection):
    files = dict(re.findall(r"`([\w./]+)`:\n\n```py\n(.*?)```", GUIDE, re.DOTALL)) | {
        "unrolling.py": REWRITER,
        "guide-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: guide\nVersion: 1\n",
        "guide-1.dist-info/entry_points.txt": "[tileweld]\ntiny = tileweld_tiny\nunrolling = unrolling\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    out, err = finish(start("-m", "tileweld", "conform", "--backend", "tiny", *selection, PYTHONPATH=tmp_path))
    assert out.endswith("PASSED\n") and "Plugin" not in err


def test_the_rewrite_passes_on_instructions_that_are_newer_than_itself(monkeypatch):
    exec(REWRITER, vars(module := ModuleType("unrolling")))
    plugins = registry.Registry()
    plugins.add("unrolling", module)
    assert module.TILEWELD_INTERFACE == 1 and plugins.rewrites and plugins.converters
    monkeypatch.setattr(registry, "_installed", plugins)

    hopper = replace(gpus.LARGE, squad_memory=227 << 10, unit_memory=228 << 10)
    graph = tw.Graph()
    graph.output("y", graph.input("x", (512, 512), "float16") @ np.ones((512, 512), np.float16))
    (group,) = fusion.plan(graph.computation(), hopper).groups
    schedule = next(each for each in kernels.schedules(group.body, hopper) if each.kind == "squads")
    statements = list(walk(blueprint_of(group, schedule, hopper).body))
    assert any(isinstance(each, SquadProduct) for each in statements)
    assert all(each.unroll for each in statements if isinstance(each, For) and each.count <= 4)
