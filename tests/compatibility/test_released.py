"""Holds every change to release 0.1.0. It wrote stored/ and released.txt, and frozen/ is its C backend.

Never edit those. A later release adds files of its own.
"""

import hashlib
import json
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import tileweld as tw
from support import tuned_graphs
from support.onnx_cases import relative_error
from support.samples import finish, start
from support.surface import surface
from tileweld import fusion
from tileweld.cli import main
from tileweld.compiler.cache import KernelCache
from tileweld.compiler.tuning.store import TuningStore
from tileweld.graph.ops import products

HERE = Path(__file__).parent
STORED, FROZEN = HERE / "stored", HERE / "frozen"
SCHEDULES = json.loads((STORED / "schedules.json").read_text())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_the_public_surface_is_the_released_one_and_the_listed_additions():
    released, added = (set((HERE / name).read_text().splitlines()) for name in ("released.txt", "added.txt"))
    now = set(surface())
    assert released - now == set(), "a program may rely on these"
    assert now - released == added, "list what is public on purpose in added.txt"
    for line in added:
        owner = line.rpartition("(")[0] if "(" in line else line.removesuffix(" required").rpartition(" ")[0]
        assert not line.endswith(" required") or (owner or line.rpartition(".")[0]) not in released, line


@pytest.fixture
def attention_unfused(monkeypatch):
    """As in that release, and today for wide heads. So every kernel that it tuned is compiled."""
    monkeypatch.setattr(fusion.attention, "_MAX_WIDTH", 0)


def test_stored_results_apply_to_all_the_kernels_around_fused_attention(cache):
    shutil.copytree(STORED / "tuning", cache / "tuning")
    _, program = tuned_graphs.compiled("encoder in float16", tuned_graphs.device()[1])
    # The others were the scores, their softmax, and its product with the values.
    kept = [each for at, each in enumerate(SCHEDULES["encoder in float16"]) if at not in (3, 4, 6)]
    assert sorted(str(kernel.schedule) for kernel in program.kernels if "attention" not in kernel.name) == sorted(kept)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_tuning_store_still_applies(cache, attention_unfused, name):
    shutil.copytree(STORED / "tuning", cache / "tuning")
    graph, program = tuned_graphs.compiled(name, tuned_graphs.device()[1])
    assert [str(kernel.schedule) for kernel in program.kernels] == SCHEDULES[name]
    (shape, dtype), random = program.inputs["x"], np.random.default_rng(0)
    feeds = {"x": random.standard_normal(shape).astype(dtype) if dtype.kind == "f" else random.integers(0, 50, shape)}
    assert relative_error(program.run(feeds)["y"], tw.reference(graph, feeds)["y"]) < 5e-3


def test_a_tuning_store_opens_whole_and_is_left_as_it_is(cache):
    shutil.copytree(STORED / "tuning", cache / "tuning")
    files = {path.name: path.read_bytes() for path in (STORED / "tuning/v1").iterdir()}
    assert {result.file_name: result.encode() for result in TuningStore().results()} == files
    assert {path.name: path.read_bytes() for path in TuningStore().files()} == files


def test_an_archive_opens_whole_and_still_applies(cache, attention_unfused, capsys):
    assert main(["cache", "import", str(STORED / "cache.zip"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"kernels": 4, "tuning_results": 31, "skipped": 0}
    with zipfile.ZipFile(STORED / "cache.zip") as archive:
        for name in (name for name in archive.namelist() if name.startswith("kernels/")):
            assert KernelCache().load(Path(name).stem).code in archive.read(name)
    _, program = tuned_graphs.compiled("encoder in float16", tuned_graphs.device()[1])
    assert [str(kernel.schedule) for kernel in program.kernels] == SCHEDULES["encoder in float16"]
    assert not any(kernel.from_cache for kernel in program.kernels), "its compiled code is stale"


def test_a_new_field_of_a_primitive_changes_the_code_s_key_and_not_the_tuning_s(monkeypatch):
    def body():
        graph = tw.Graph()
        graph.output("y", graph.input("a", (3, 4)) @ graph.input("b", (4, 5)))
        return fusion.plan(graph.computation(), tw.plugin.Capabilities()).groups[0].body

    @dataclass(frozen=True)
    class Matmul(products.Matmul):
        later: int = 0

    before = body()
    monkeypatch.setattr(products, "Matmul", Matmul)
    assert body().key == before.key and body() != before


def test_the_frozen_backend_is_unedited():
    sources = b"".join(path.read_bytes() for path in sorted(FROZEN.glob("*/*.py")))
    assert hashlib.sha256(sources).hexdigest() == "8cda30b4df8db38faace459e8e32a8eb41b974be7e78f2f1402cb6c26600f9ce"


@pytest.mark.tools
@pytest.mark.parametrize(
    ("selection", "least"),
    [
        (["--quick"], 100),
        pytest.param(["-k", "lengths/ or cache/ or attention/ or packed/"], 30, marks=pytest.mark.full),
    ],
)
def test_the_frozen_backend_passes_the_suite(selection, least):
    """It goes ahead of the example's package on the path, and so takes its entry point."""
    where, _ = finish(start("-B", "-c", "import tileweld_c; print(tileweld_c.__file__)", PYTHONPATH=FROZEN))
    assert Path(where.strip()).is_relative_to(FROZEN)
    out, _ = finish(start("-m", "tileweld", "conform", "--backend", "c", *selection, "--json", PYTHONPATH=FROZEN))
    (target,) = json.loads(out)["targets"]
    assert target["counts"]["failed"] == 0 and target["counts"]["passed"] > least
