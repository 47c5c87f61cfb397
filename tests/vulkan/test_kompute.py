"""What is particular to Kompute, and what happens where a library or a driver is missing."""

import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tileweld as tw
from support.vulkan_rig import Rig, add_constant, as_bytes, new_backend
from tileweld.conformance import cases
from tileweld.conformance.target import Target
from tileweld.plugin import BackendUnavailable, Capabilities, DeviceError, Launch, Transfer
from tileweld_vulkan import build_kompute
from tileweld_vulkan.api import ffi, vk
from tileweld_vulkan.backends import DirectBackend, KomputeBackend
from tileweld_vulkan.kompute import driver
from tileweld_vulkan.kompute.unpatched import UnpatchedRuntime
from tileweld_vulkan.runtime import QueuedRuntime

X = np.arange(64, dtype=np.float32)


def is_plain(rig):
    least, features = Capabilities(), ("narrow_storage", "dot4", "fragments")
    same = all(getattr(rig.capabilities, feature) == getattr(least, feature) for feature in features)
    return same and not rig.info.dialect.rounds_halves


def test_the_installed_kompute_gets_all_that_the_direct_backend_does():
    rig = Rig("vulkan")
    assert isinstance(rig.runtime, QueuedRuntime)
    assert rig.info in DirectBackend().devices()


def test_the_switch_keeps_to_plain_vulkan(monkeypatch):
    import kp

    asked, manager = [], kp.Manager
    monkeypatch.setattr(kp, "Manager", lambda *args: asked.append(args) or manager(*args))
    rig = Rig("vulkan/plain")
    assert isinstance(rig.runtime, QueuedRuntime) and is_plain(rig)
    ((*_, extensions, version, features),) = asked
    assert (version, features) == (1 << 22 | 1 << 12, 0)
    assert set(extensions) <= {"VK_KHR_shader_float_controls", "VK_KHR_portability_subset"}


@pytest.fixture(scope="module")
def device():
    backend = new_backend("vulkan")
    index, info = min(enumerate(backend.devices()), key=lambda each: each[1].capabilities.kind == "cpu")
    yield (device := tw.Device(backend, index, info))
    Target(device).close()


@pytest.mark.parametrize(
    "case",
    cases(
        [
            "operator/matmul/ragged_tiles/int8",
            "operator/conv2d/aligned/float16",
            "operator/size/70001/float16",
            "operator/conv2d_integer/mixed_signs",
            "operator/softmax/rows/float32",
        ]
    ),
    ids=lambda case: case.name,
)
def test_kernels_that_need_the_features_conform(device, case):
    result = Target(device, "gpu").run(case)
    assert result.status == "passed", result.message


@pytest.mark.validators
def test_kompute_passes_the_subgroup_size_to_the_driver(validation, monkeypatch):
    """A driver whose subgroups have one size runs the same either way, so the layer is given faults to see."""
    rig = Rig("vulkan")
    size, pin = rig.capabilities.subgroup_size, rig.runtime.adapter.stage
    flags, pinned = pin(size)
    assert flags == vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT and pinned != ffi.NULL
    monkeypatch.setattr(rig.runtime.adapter, "stage", lambda size: pin(64 * size))
    rig.build(replace(add_constant(64), subgroup_size=size))
    complaints = validation.take()
    assert "requiredSubgroupSize" in complaints and "REQUIRE_FULL_SUBGROUPS" in complaints


def test_small_buffers_share_an_allocation():
    runtime = Rig("vulkan").runtime
    buffers = [runtime.allocate(256) for _ in range(5000)]
    assert len({buffer.resource.block for buffer in buffers}) == 1


@pytest.mark.parametrize("revision", [driver.PATCH_REVISION - 1, driver.PATCH_REVISION + 1])
def test_another_revision_of_the_patch_counts_as_none(monkeypatch, revision):
    import kp

    monkeypatch.setattr(kp, "tileweld_patch", revision)
    rig = Rig("vulkan")
    assert isinstance(rig.runtime, UnpatchedRuntime) and is_plain(rig)
    assert np.array_equal(rig.run(add_constant(64), X, np.zeros_like(X)), X + 1)
    rig.runtime.close()


@pytest.fixture
def unpatched(monkeypatch):
    """Takes away all that the patch adds to the module."""
    import kp

    monkeypatch.delattr(kp, "tileweld_patch")
    monkeypatch.delattr(kp, "OpCommands")
    rig = Rig("vulkan")
    assert isinstance(rig.runtime, UnpatchedRuntime) and is_plain(rig)
    yield rig
    rig.runtime.close()


def test_without_the_patch_kernels_still_run_in_order(unpatched):
    blueprint, a, b = add_constant(64), unpatched.runtime.allocate(256), unpatched.runtime.allocate(256)
    kernel = unpatched.build(blueprint)
    assert "OpName" not in unpatched.backend.source(kernel)
    launches = [Launch(kernel, blueprint.signature, pair) for pair in [(a, b), (b, a), (a, b)]]
    recording = unpatched.runtime.record(launches, [Transfer(a, 256)], [Transfer(b, 256)])
    for n in range(2):
        recording.run([as_bytes(X + n)], [as_bytes(y := np.empty_like(X))])
        assert np.array_equal(y, X + n + 3)
    assert len(recording.time().launches) == 3
    unpatched.runtime.close()
    with pytest.raises(DeviceError, match="closed"):
        recording.run([as_bytes(X)], [as_bytes(y)])


def test_without_the_patch_a_short_write_keeps_what_a_kernel_wrote(unpatched):
    y = unpatched.runtime.allocate(256)
    unpatched.runtime.launch(unpatched.launch(add_constant(64), unpatched.upload(X), y))
    unpatched.runtime.write(y, as_bytes(-X[:4]))
    assert np.array_equal(unpatched.download(y, 64), [*-X[:4], *X[4:] + 1])


def test_a_build_that_repeats_the_first_element_is_refused(monkeypatch):
    def view(self):
        words = np.lib.stride_tricks.as_strided(self.tensor.data(), strides=(0,))
        return driver.host_bytes(SimpleNamespace(data=lambda: words))

    monkeypatch.setattr(driver._Tensor, "view", view)
    with pytest.raises(BackendUnavailable, match=r"wrong data.*build_kompute"):
        Rig("vulkan")


def test_a_failed_round_trip_is_refused(monkeypatch):
    monkeypatch.setattr(QueuedRuntime, "read", lambda self, buffer, out: out.fill(1))
    with pytest.raises(BackendUnavailable, match="wrong data"):
        Rig("vulkan")


def test_without_kompute_the_other_backend_works(monkeypatch):
    monkeypatch.setitem(sys.modules, "kp", None)
    with pytest.raises(BackendUnavailable, match="build_kompute"):
        KomputeBackend().devices()
    assert DirectBackend().devices()


NO_LOADER = """
import vulkan._vulkancache as declarations, types
def refuse(name):
    raise OSError(name)
for name in ("vulkan", "vulkan._vulkan"):
    del sys.modules[name]
declarations.ffi = types.SimpleNamespace(dlopen=refuse)
"""


@pytest.mark.parametrize(
    ("prelude", "remedy"),
    [("sys.modules['vulkan'] = None", "pip install vulkan"), (NO_LOADER, "libvulkan1"), ("", "mesa-vulkan-drivers")],
    ids=["package", "loader", "driver"],
)
def test_what_is_missing_is_named_with_its_remedy(prelude, remedy, tmp_path):
    script = f"""
import sys
{prelude}
from tileweld.plugin import BackendUnavailable
from tileweld_vulkan import tileweld_backends
for backend in tileweld_backends():
    try:
        backend.devices()
    except BackendUnavailable as error:
        print(error.remedy)
"""
    no_drivers = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | no_drivers, text=True)
    assert output.count(remedy) == 2


def test_the_build_names_the_tools_that_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["build_kompute"])
    with pytest.raises(SystemExit, match=r"needs .*cmake, patch.*apt-get install"):
        build_kompute.main()
