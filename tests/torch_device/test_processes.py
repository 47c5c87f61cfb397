"""What needs a process of its own: another backend, little memory, or a chance of crashing.

Each test runs one function of this file: python test_processes.py FUNCTION ARGUMENT...
"""

import contextlib
import gc
import io
import multiprocessing
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import tileweld

TESTS = Path(__file__).parents[1]
full = pytest.mark.full


def run(function, *args, backend="vulkan-direct"):
    paths = [str(TESTS), str(TESTS.parent / "examples/c_backend"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TILEWELD_BACKEND": backend}
    command = [sys.executable, "-X", "faulthandler", __file__, function.__name__, *args]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]


def registered(**options):
    import tileweld.torch

    tileweld.torch.configure(**{"fallback": False} | options)


def a_network(backend):
    if backend == "c":
        import tileweld_c

        registered(device=tileweld.Device(tileweld_c.CBackend()))
    else:
        registered()
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(36, 5)).requires_grad_(False)
    x = torch.randn(2, 3, 5, 5)
    want, got = model(x), model.to("tileweld")(x.to("tileweld"))
    assert_close((got.cpu(), got.argmax(1).cpu()), (want, want.argmax(1)))
    assert tileweld.torch.settings.device.backend == backend
    # The process ends with a gradient just found, work in flight, and more that is only recorded.
    got.requires_grad_().square().sum().backward()
    sys.kept = got.grad + 1


@pytest.mark.parametrize("backend", [pytest.param("opencl", marks=full), "c"])
def test_every_backend(backend):
    run(a_network, backend, backend=backend)


def with_a_compiler_named(compiler, folder, is_in_use):
    os.environ.update(CXX=compiler, TORCH_EXTENSIONS_DIR=folder)
    registered()
    x, count = torch.zeros(3, device="tileweld"), 0
    with ThreadPoolExecutor() as loaders:
        assert loaders.submit(lambda: (x + 1).sum().item()).result() == 3
    # The extension arrives in the middle of the program.
    while tileweld.torch.registration.extension.is_awaited or count < 3:
        x, count = (x.view(1, 3) + 1)[0].add_(2), count + 1
        assert x.tolist() == [3 * count] * 3
    assert tileweld.torch.wait_for_extension() == bool(is_in_use)
    assert (x + 1 + 1).tolist() == [3 * count + 2] * 3
    a_network("vulkan-direct")


def test_the_device_needs_no_compiler(tmp_path):
    run(with_a_compiler_named, "missing", tmp_path, "")


@full
def test_a_build_that_failed_is_not_repeated(tmp_path):
    run(with_a_compiler_named, "false", tmp_path, "")
    (log,) = tmp_path.glob("*/*.failed.log")
    before = log.stat().st_mtime_ns
    run(with_a_compiler_named, "false", tmp_path, "")
    assert log.stat().st_mtime_ns == before


@full
def test_the_extension_is_built_again_if_it_was_cut_short(tmp_path):
    run(with_a_compiler_named, "c++", tmp_path / "a folder", "yes")
    (library,) = tmp_path.glob("*/*/*.so")
    library.write_bytes(library.read_bytes()[:60000])
    run(with_a_compiler_named, "c++", tmp_path / "a folder", "yes")


def without_the_device():
    assert torch.compile(lambda x: x + 1, backend="tileweld")(torch.ones(2)).tolist() == [2, 2]
    assert "tileweld.torch" not in sys.modules and not hasattr(torch, "tileweld")
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"


def test_only_its_own_import_registers_the_device():
    run(without_the_device)


def small_device(memory):
    from support.spy import spied

    def allocate(size):
        if spy.live_bytes + size > memory:
            raise tileweld.DeviceError("out of memory")

    spy, device = spied(memory=memory)
    spy.faults["allocate"] = allocate
    registered(device=device)
    return spy


def check_one_copy(spy, dtype):
    model = nn.Sequential(nn.Conv2d(96, 256, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 500), nn.Linear(500, 700))
    x = torch.randn(1, 96, 4, 4)
    want, size = model(x), sum(each.numel() * dtype.itemsize for each in model.parameters())
    on_host = [StorageWeakRef(each.untyped_storage()) for each in model.parameters()]
    model.to("tileweld").to(dtype)
    torch.tileweld.synchronize()
    assert all(each.expired() for each in on_host)
    for _ in range(3):
        assert size <= torch.tileweld.memory_allocated() <= 1.15 * size
        assert spy.live_bytes <= 1.15 * size, (spy.live_bytes, size)
        assert_close(model(x.to("tileweld", dtype)).float().cpu(), want, atol=8 * torch.finfo(dtype).eps + 1e-5, rtol=0)
    del model
    gc.collect()
    assert torch.tileweld.memory_allocated() == 0
    torch.tileweld.empty_cache()
    assert spy.live_bytes < 0.01 * size


@torch.no_grad()
def with_little_memory():
    spy = small_device(16 << 20)
    for dtype in (torch.float32, torch.float16):
        check_one_copy(spy, dtype)
    x = torch.arange(1 << 20, dtype=torch.float32)
    there = x.to("tileweld")
    for make in (lambda _: x.to("tileweld"), lambda count: there + count):
        with pytest.raises(torch.OutOfMemoryError):
            kept = [*map(make, range(5))]
            torch.tileweld.synchronize()
        kept = None  # noqa: F841
        assert_close((there * 2).cpu(), x * 2)


def test_one_copy_of_the_weights_and_running_out_of_memory():
    run(with_little_memory)


#: Each may raise. x is on the device, s is its storage, and c is on the CPU.
RISKS = """
    s.resize_(48); s[1:5].tolist(); s.byteswap(torch.float32); s.fill_(1); s.share_memory_(); s.new(); s.clone()
    s.pin_memory(); bytes(s); torch.frombuffer(s, dtype=torch.uint8); torch.UntypedStorage(8, device=0).tolist()
    x.new(s); x.set_(s, 0, (100,), (1,)); c.set_(s); x.set_(c); x.resize_(9, 9); x.as_strided((100,), (1,))
    np.asarray(x); np.from_dlpack(x); torch.from_dlpack(torch.to_dlpack(x)) + 1; x.__cuda_array_interface__
    x.share_memory_(); x._lazy_clone() + 1; x.apply_(abs); c.map_(x, max); torch.empty(3, pin_memory=True)
    x.to_sparse(); c.to_sparse().to(x.device); x.to_mkldnn(); torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)
    x.view(torch.qint32); torch.nested.nested_tensor([x, x[:1]]); torch.nested.as_nested_tensor(x)
    torch.jit.trace(torch.neg, x)(x); torch.save(x, io.BytesIO(), _use_new_zipfile_serialization=False)
    torch.choose_qparams_optimized(x.view(-1), 6, 2, 0.1, 8); torch.fbgemm_pack_gemm_matrix_fp16(x)
    torch.fbgemm_linear_quantize_weight(x); torch.tensor_split(x, x[0].long()); torch.set_rng_state(x.byte())
    torch.gru(x, x[:, 0].long() * 0 + 1, x[None, :1], nn.GRU(3, 3).to(0)._flat_weights, True, 1, 0.0, False, False)
"""


def doubled(x):
    return x * 2


def in_a_fork(x):
    with pytest.raises(tileweld.TileweldError, match="spawn"):
        (x + 1).cpu()


def risks():
    registered(fallback=True)
    warnings.simplefilter("ignore")
    for risk in RISKS.strip().replace("\n", ";").split(";"):
        c = torch.arange(6.0).view(2, 3)
        x = c.to("tileweld")
        print(risk, flush=True)
        with contextlib.suppress(Exception):
            repr(eval(risk.strip(), {"x": x, "s": x.untyped_storage(), "c": c, "np": np, "io": io, **globals()}))
    child = multiprocessing.get_context("fork").Process(target=in_a_fork, args=[x])
    child.start()
    child.join()
    assert child.exitcode == 0 and (x + 1).sum().item() == 21


def test_nothing_reads_a_made_up_address():
    run(risks)


def in_a_pool():
    registered()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        y = pool.apply(doubled, [torch.arange(4.0, device="tileweld")[1:]])
    assert y.is_tileweld and y.tolist() == [2, 4, 6]


@full
def test_another_process_gets_a_copy():
    run(in_a_pool)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
