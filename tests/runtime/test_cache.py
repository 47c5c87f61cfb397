import contextlib
import errno
import os
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest

import tileweld as tw
from support.samples import affine, finish, layers, script, seeded, start
from support.spy import Spy, spied
from support.sweeps import always_on
from tileweld import files, kernels
from tileweld.compiler import codegen
from tileweld.compiler.cache import Entry, KernelCache
from tileweld.plugin import Signature

pytestmark = pytest.mark.usefixtures("cache_dir")

RUN = """
from support.samples import *
program = tw.compile(affine(), backend=BACKEND)
assert (program.run({"x": seeded(3, 5)})["y"] == 2 * seeded(3, 5) + 1).all()
print(program.kernels[0].from_cache)
"""


def restored(spy=None, scale=2.0, **options):
    """Compiles on a device of its own, so that only the disk can help, and checks the result."""
    program = tw.compile(affine(scale=scale), device=tw.Device(spy or Spy()), **options)
    np.testing.assert_array_equal(program.run({"x": seeded(3, 5)})["y"], np.float32(scale) * seeded(3, 5) + 1)
    return program.kernels[0].from_cache


def test_a_warm_start_writes_and_lowers_nothing(backend, monkeypatch):
    assert not restored(cold := Spy(backend))
    monkeypatch.setattr(kernels, "write", None)
    spy, binaries = Spy(backend), []
    spy.faults["build"] = lambda _, binary: binaries.append(binary)
    assert restored(spy) and spy.calls["lower"] == 0
    assert binaries == cold.binaries and (backend != "vulkan-direct" or binaries[0])


def test_the_cache_can_be_switched_off(cache_dir):
    assert not restored(cache=False) and not cache_dir.exists()
    assert [restored(), restored(), restored(cache=False)] == [False, True, False]


def test_a_live_kernel_reaches_a_cache_that_lacks_it():
    _, device = spied()
    programs = [tw.compile(affine(), device=device, cache=cache) for cache in (False, True, True)]
    assert [program.kernels[0].from_cache for program in programs] == [False, False, True] and restored()


def test_all_that_decides_the_code_is_in_the_key():
    restored()
    newer, renamed = Spy(), Spy()
    newer.version, renamed.name = "2", "other"
    narrower = Spy(capabilities=replace(Spy().info.capabilities, vector_width=2))
    assert not any(map(restored, (Spy(driver="another driver"), Spy(name="another device"), newer, renamed, narrower)))
    assert not restored(scale=0.5) and not restored(scale=float(np.nextafter(np.float32(2**-20), 1)))
    assert not restored(scale=2**-20) and restored()


def test_editing_a_backend_never_gives_stale_code(tmp_path):
    code = "from mine import Mine\n" + RUN.replace("backend=BACKEND", "device=tw.Device(Mine())")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("from support.spy import Spy\nclass Mine(Spy): pass\n")
    answers = []
    for text in ("A = 1", "A = 1", "A = 2"):
        (tmp_path / "mine/lowering.py").write_text(text)
        answers.append(script(code, PYTHONPATH=tmp_path)[0].strip())
    assert answers == ["False", "True", "False"]


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "one bit": lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    "zeros": lambda data: bytes(len(data)),
    "longer": lambda data: data + b"\0",
    "a later version": lambda data: data[:8] + b"\2" + data[9:],
    "another kernel's": lambda data: Entry("0" * 64, Signature(2, 1, (1, 1)), b"code", None).encode(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_costs_one_recompile(cache_dir, damage):
    restored()
    (path,) = cache_dir.rglob("*.kernel")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert [restored(), restored()] == [False, True]


def test_an_entry_that_the_driver_rejects_is_replaced(cache_dir):
    restored()
    (path,) = cache_dir.rglob("*.kernel")
    path.write_bytes(replace(Entry.decode(path.read_bytes(), path.stem), code=b"rejected").encode())
    spy = Spy()

    def build(code, _):
        if code == b"rejected":
            raise tw.DeviceError("Invalid code")

    spy.faults["build"] = build
    assert [restored(spy), restored(spy)] == [False, True]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_disk_costs_a_recompile_and_one_warning(cache_dir, monkeypatch, caplog, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    restored(scale=4.0)
    monkeypatch.setattr(files.os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert [restored(), restored(), restored(scale=4.0)] == [False, False, True]
    assert caplog.text.count(os.strerror(number)) == 1 and len(list((cache_dir / "kernels").iterdir())) == 1


def test_a_disk_that_fills_in_mid_write_leaves_nothing(cache_dir):
    # The limit holds only while an entry is saved, since lavapipe keeps device memory in files too.
    limit = """
import resource, tileweld
from tileweld.compiler.cache import KernelCache
def save(self, entry, save=KernelCache.save):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with tileweld.devices("vulkan-direct")[0]._session().lock:
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1]))
        save(self, entry)
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
KernelCache.save = save
"""
    code = limit + RUN.replace("BACKEND", "'vulkan-direct'")
    out, err = script(code, MESA_SHADER_CACHE_DISABLE="true", PYTHONDONTWRITEBYTECODE=1)
    assert out == "False\n" and "Can't write" in err and not list((cache_dir / "kernels").iterdir())


def test_a_cache_folder_that_is_a_file(cache_dir):
    cache_dir.write_text("mine")
    assert [restored(), restored()] == [False, False] and cache_dir.read_text() == "mine"


def test_a_kill_in_mid_write_leaves_no_entry_and_its_remains_are_swept(cache_dir):
    kill = "import os; os.replace = lambda *_: os.kill(os.getpid(), 9)\n"
    script(kill + RUN.replace("BACKEND", "'vulkan-direct'"), status=-signal.SIGKILL)
    (remains,) = (cache_dir / "kernels").iterdir()
    assert remains.suffix == ".partial"
    os.utime(remains, (0, 0))
    assert [restored(), restored()] == [False, True] and not remains.exists()


@always_on("vulkan-direct")
def test_eight_processes_share_an_empty_cache(backend):
    code = RUN.replace("BACKEND", repr(backend))
    for process in [start("-c", code) for _ in range(8)]:
        finish(process)
    assert script(code)[0] == "True\n"


def test_the_size_is_bounded_and_the_least_recently_used_go_first(cache_dir, monkeypatch):
    monkeypatch.setenv("TILEWELD_CACHE_SIZE", "10K")
    cache, keys = KernelCache(), [f"{number:064x}" for number in range(40)]
    cache.folder.mkdir(parents=True)
    (cache.folder / "notes.txt").write_bytes(bytes(20_000))
    for age, key in enumerate(keys):
        cache.save(Entry(key, Signature(1, 1, (1, 1)), bytes(1000), None))
        os.utime(cache.path(key), (age, age))
        assert cache.load(keys[0]) and sum(status.st_size for _, status in cache.files()) <= 10 << 10
    assert cache.load(keys[-1]) and not cache.load(keys[1]) and (cache.folder / "notes.txt").exists()
    monkeypatch.setenv("TILEWELD_CACHE_SIZE", "lots")
    with pytest.raises(tw.TileweldError, match="TILEWELD_CACHE_SIZE"):
        restored()


@pytest.mark.parametrize("parallel", [True, False])
def test_kernels_build_in_parallel_only_where_the_driver_allows(parallel, monkeypatch):
    monkeypatch.setattr(codegen, "cores", lambda: 4)
    spy, device = spied()
    device._session().open().parallel_builds = parallel
    meeting, met = threading.Barrier(2), []

    def meet(*_):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(meeting.wait(60 if parallel else 1))

    spy.faults["build"] = meet
    tw.compile(layers([seeded(7, 9), seeded(9, 4)]), device=device)
    assert len(met) == (2 if parallel else 0)
