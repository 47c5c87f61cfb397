import json
import os
import zipfile
from pathlib import Path

import pytest

import tileweld as tw
from support.samples import layers, seeded
from support.spy import spied
from tileweld import kernels
from tileweld.compiler.cache import KernelCache
from tileweld.compiler.tuning import search
from tileweld.compiler.tuning.store import TuningStore

VERSION_1 = Path(__file__).parent / "fixtures" / "cache-v1.zip"


@pytest.fixture
def filled(cli, monkeypatch):
    monkeypatch.setitem(search.MODES, "rapid", search.Mode(1, 600))
    return compiled(tune="rapid")


def compiled(**options):
    return tw.compile(layers([seeded(40, 50)], rows=30), device=spied()[1], **options).kernels[0]


def counts(cli):
    info = cli("cache info --json").json
    return info["kernels"], info["tuning_results"]


def test_an_empty_cache_is_not_created_by_looking_at_it(cli):
    assert counts(cli) == (0, 0) and "Deleted 0 kernels" in cli("cache clear --tuning").out
    assert not Path("cache").exists()


def test_clear_deletes_only_its_own_files_and_keeps_tuning_unless_asked(cli, filled):
    mine = [Path("cache", name) for name in ("notes.txt", "kernels/mine.kernel", "tuning/v1/mine.json")]
    for path in mine:
        path.write_text("mine")
    assert counts(cli) == (1, 1) and "1 for" in cli("cache info").out
    cli("cache clear")
    assert counts(cli) == (0, 1)
    cli("cache clear --tuning")
    assert {path for path in Path("cache").rglob("*") if path.is_file()} == set(mine)


def test_a_deployment_starts_warm_and_tuned_from_an_export(cli, filled, monkeypatch):
    assert cli("cache export shipped.zip --json").json == {"kernels": 1, "tuning_results": 1, "skipped": 0}
    monkeypatch.setenv("TILEWELD_CACHE_DIR", "elsewhere")
    assert "Imported 1 kernel and 1 tuning result" in cli("cache import shipped.zip").out
    monkeypatch.setattr(kernels, "write", None)
    kernel = compiled(tune="rapid")
    assert kernel.from_cache and kernel.schedule == filled.schedule


def test_import_takes_only_whole_entries_and_writes_only_in_the_cache(cli):
    with zipfile.ZipFile(VERSION_1) as source, zipfile.ZipFile("mixed.zip", "w") as mixed:
        for name in source.namelist():
            mixed.writestr(name, source.read(name)[: -9 if name.startswith("kernels") else None])
            mixed.writestr(name.replace("/", "/../../") + "x", source.read(name))
    assert cli("cache import mixed.zip --json").json == {"kernels": 0, "tuning_results": 1, "skipped": 4}
    assert sorted(os.listdir()) == ["cache", "mixed.zip"] and counts(cli) == (0, 1)


def test_import_refuses_what_it_cannot_read(cli):
    Path("cut.zip").write_bytes(VERSION_1.read_bytes()[:500])
    with zipfile.ZipFile("later.zip", "w") as later, zipfile.ZipFile("other.zip", "w") as other:
        later.writestr("manifest.json", json.dumps({"format": "tileweld-cache", "version": 2, "tileweld": "9"}))
        other.writestr("readme.txt", "hello")
    for name, words in {"cut": "damaged", "other": "no Tileweld", "later": "Upgrade", "absent": "No such"}.items():
        assert words in cli(f"cache import {name}.zip", status=1).err


def test_files_of_version_1_still_open(cli):
    """The archive was written by Tileweld 0.1.0. Never make it again: add one for each new version."""
    assert cli("cache import --json", VERSION_1).json == {"kernels": 1, "tuning_results": 1, "skipped": 0}
    ((path, _),) = KernelCache().files()
    entry = KernelCache().load(path.stem)
    assert entry.signature.buffers == 3 and entry.code.startswith(b"\x03\x02\x23\x07") and entry.binary
    (result,) = TuningStore().results()
    assert (result.kernel, result.mode) == ("matmul_relu", "rapid") and result.seconds < result.default_seconds
    assert kernels.Schedule.from_json(result.schedule).to_json().items() >= result.schedule.items()
