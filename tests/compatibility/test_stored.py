"""What the releases stored must open and apply. Each folder here is named for the commit that wrote it."""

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
from tileweld import fusion
from tileweld.cli import main
from tileweld.compiler.cache import KernelCache
from tileweld.compiler.tuning.store import TuningStore
from tileweld.conformance import comparison
from tileweld.graph.ops import products

FIRST, SECOND = RELEASES = [Path(__file__).with_name(commit) for commit in ("6e4ad75", "f5bba86")]
SCHEDULES = {release: json.loads((release / "schedules.json").read_text()) for release in RELEASES}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWELD_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def same_kernels(release, monkeypatch):
    """The first release didn't fuse attention. Wide heads still aren't fused, so those kernels' results count."""
    if release == FIRST:
        monkeypatch.setattr(fusion.attention, "_MAX_WIDTH", 0)


def schedules_of(program):
    return [str(kernel.schedule) for kernel in program.kernels]


def test_stored_results_apply_to_all_the_kernels_around_fused_attention(cache):
    shutil.copytree(FIRST / "tuning", cache / "tuning")
    _, program = tuned_graphs.compiled("encoder in float16", tuned_graphs.device()[1])
    # The others were the scores, their softmax, and its product with the values.
    kept = [each for at, each in enumerate(SCHEDULES[FIRST]["encoder in float16"]) if at not in (3, 4, 6)]
    assert sorted(str(kernel.schedule) for kernel in program.kernels if "attention" not in kernel.name) == sorted(kept)


@pytest.mark.parametrize(
    ("release", "name"),
    [pytest.param(release, name, id=f"{release.name}-{name}") for release in RELEASES for name in SCHEDULES[release]],
)
def test_a_tuning_store_still_applies(cache, same_kernels, release, name):
    shutil.copytree(release / "tuning", cache / "tuning")
    graph, program = tuned_graphs.compiled(name, tuned_graphs.device()[1])
    assert schedules_of(program) == SCHEDULES[release][name]
    (shape, dtype), random = program.inputs["x"], np.random.default_rng(0)
    feeds = {"x": random.standard_normal(shape).astype(dtype) if dtype.kind == "f" else random.integers(0, 50, shape)}
    assert relative_error(program.run(feeds)["y"], tw.reference(graph, feeds)["y"]) < 5e-3


@each_release
def test_a_tuning_store_opens_whole_and_is_left_as_it_is(cache, release):
    shutil.copytree(release / "tuning", cache / "tuning")
    files = {path.name: path.read_bytes() for path in (release / "tuning/v1").iterdir()}
    assert {result.file_name: result.encode() for result in TuningStore().results()} == files
    assert {path.name: path.read_bytes() for path in TuningStore().files()} == files


@each_release
def test_an_archive_opens_whole_and_still_applies(same_kernels, release, capsys):
    assert main(["cache", "import", str(release / "cache.zip"), "--json"]) == 0
    results = len(list((release / "tuning/v1").iterdir()))
    assert json.loads(capsys.readouterr().out) == {"kernels": 4, "tuning_results": results, "skipped": 0}
    _, program = tuned_graphs.compiled("encoder in float16", tuned_graphs.device()[1])
    assert schedules_of(program) == SCHEDULES[release]["encoder in float16"]
    assert not any(kernel.from_cache for kernel in program.kernels), "its compiled code is stale"


@each_release
def test_the_entries_of_a_program_cache_open(cache, release):
    """An archive's members are the folder's files, byte for byte."""
    with zipfile.ZipFile(release / "cache.zip") as archive:
        archive.extractall(cache, [name for name in archive.namelist() if name.startswith("kernels/")])
    paths = list((cache / "kernels").iterdir())
    assert len(paths) == 4
    for path in paths:
        assert KernelCache().load(path.stem).code in path.read_bytes()


@pytest.mark.parametrize("name", tuned_graphs.OUT_OF_RANGE)
@pytest.mark.parametrize("source", ["nothing", "folder", "archive"])
def test_a_float16_decision_still_applies(cache, caplog, source, name):
    """With it, the first run is right as it is. With nothing stored, that run must be repeated."""
    if source == "folder":
        shutil.copytree(SECOND / "ranges", cache / "ranges")
    elif source == "archive":
        assert main(["cache", "import", str(SECOND / "cache.zip")]) == 0
    graph, program, feeds = tuned_graphs.out_of_range(name, tuned_graphs.device()[1])
    assert relative_error(program.run(feeds)["y"], tw.reference(graph, feeds)["y"]) < 5e-3
    assert ("The run was repeated" in caplog.text) == (source == "nothing")


@each_release
def test_saved_conformance_outputs_compare_with_ours(cache, release):
    (theirs,) = comparison.load(release / "outputs.npz")
    selection = [f"-k{name}" for name in theirs.cases]
    files = ["--against", str(release / "outputs.npz"), "--save", str(cache / "ours.npz")]
    assert main(["conform", "--backend", "vulkan-direct", "--jobs", "0", *selection, *files]) == 0
    (ours,) = comparison.load(cache / "ours.npz")
    agreement = comparison.agreement(theirs, ours)
    assert len(agreement.identical + agreement.close) == len(theirs.cases) == 4


@each_release
def test_the_configurations_that_gemm_found_still_run(release):
    (shape,) = json.loads((release / "gemm.json").read_text())["shapes"]
    random = np.random.default_rng(0)
    a, b = (random.integers(0, 256, (shape[rows], shape[columns]), np.uint8) for rows, columns in ("MK", "KN"))
    for found in (shape, *shape["strategies"].values()):
        graph, config = tw.Graph(), tw.GemmConfig(**found["config"])
        graph.output(
            "y", tw.matmul_integer(graph.input("a", a.shape, "uint8"), graph.constant(b, "uint8"), 0, 0, config)
        )
        assert np.array_equal(tw.compile(graph, "vulkan-direct").run({"a": a})["y"], a.astype(int) @ b)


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
