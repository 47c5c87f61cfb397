"""CUDA_VISIBLE_DEVICES and its twins, on machines that CI doesn't have."""

from types import SimpleNamespace

import pytest

from tileweld.plugin import BackendUnavailable
from tileweld_vulkan import visibility
from tileweld_vulkan.vendors import AMD, INTEL, NVIDIA


def gpu(name, vendor, bus, uuid="00", units=16, integrated=False):
    uuid, pci = bytes.fromhex(uuid.ljust(32, "0")), f"0000:{bus:02x}:00.0"
    return SimpleNamespace(name=name, vendor=vendor, uuid=uuid, pci=pci, compute_units=units, integrated=integrated)


CPU = gpu("cpu", 0x10005, 0)
NVIDIAS = [gpu("c", NVIDIA, 0xA0, "12345678abcd"), gpu("a", NVIDIA, 9, "12ff"), gpu("b", NVIDIA, 0x1B, "9e"), CPU]
AMDS = [gpu("b", AMD, 7), gpu("a", AMD, 3), gpu("b2", AMD, 7, "01"), gpu("c", AMD, 9)]
INTELS = [gpu("iris", INTEL, 0, integrated=True), gpu("a", INTEL, 3), gpu("b", INTEL, 5)]


def seen(adapters, **variables):
    return " ".join(adapter.name for adapter in visibility.visible(adapters, variables))


@pytest.mark.parametrize(
    "value, want",
    [
        ("0", "a cpu"),
        ("2, 1", "c b cpu"),
        ("GPU-12345678-abcd-0000-0000-000000000000", "c cpu"),
        ("GPU-9E,0", "b a cpu"),
        ("1,-1,0", "b cpu"),
        ("1,1", "b cpu"),
        *((value, "cpu") for value in ("", "-1", "3", "GPU-12", "GPU-", "NoDevFiles", "²")),
    ],
)
def test_cuda(value, want):
    assert seen(NVIDIAS, CUDA_VISIBLE_DEVICES=value) == want


def test_without_a_variable_nothing_changes():
    assert seen(NVIDIAS, HIP_VISIBLE_DEVICES="0") == "c a b cpu"


def test_cuda_counts_from_the_fastest_unless_told_not_to():
    mixed = [gpu("small", NVIDIA, 1, "01", 20), gpu("large", NVIDIA, 2, "02", 128)]
    assert seen(mixed, CUDA_VISIBLE_DEVICES="0") == "large"
    assert seen(mixed, CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == "small"


def test_a_guess_at_hips_numbers_never_hides_the_discrete_gpu():
    laptop = [gpu("apu", AMD, 9, integrated=True), gpu("radeon", AMD, 3), CPU]
    assert seen(laptop, HIP_VISIBLE_DEVICES="0") == "radeon cpu"
    assert seen(laptop, HIP_VISIBLE_DEVICES="1") == "radeon apu cpu"
    assert seen(laptop, HIP_VISIBLE_DEVICES="-1") == "cpu"


def test_amd(tmp_path, monkeypatch):
    assert seen(AMDS, ROCR_VISIBLE_DEVICES="1") == seen(AMDS, CUDA_VISIBLE_DEVICES="1") == "b b2"
    assert seen(AMDS, ROCR_VISIBLE_DEVICES="2,0", HIP_VISIBLE_DEVICES="0", CUDA_VISIBLE_DEVICES="1") == "c"
    assert seen([AMDS[1], *NVIDIAS], CUDA_VISIBLE_DEVICES="2") == "a c cpu"
    monkeypatch.setattr(visibility, "_PCI_DEVICES", tmp_path)
    (tmp_path / "0000:09:00.0").mkdir()
    (tmp_path / "0000:09:00.0/unique_id").write_text("deadbeef1234567\n")
    assert seen(AMDS, ROCR_VISIBLE_DEVICES="GPU-0DEADBEEF1234567,0") == "c a"


def test_intel():
    assert seen(INTELS, ZE_AFFINITY_MASK="1.0,1.1,2") == "b iris"
    assert seen(INTELS, ONEAPI_DEVICE_SELECTOR="opencl:0;level_zero:1") == "b"
    for value in ("level_zero:gpu", "*:*", "opencl:cpu", ""):
        assert seen(INTELS, ONEAPI_DEVICE_SELECTOR=value, ZE_AFFINITY_MASK="") == "a b iris"


def test_hiding_every_device_names_the_variable():
    with pytest.raises(BackendUnavailable, match="hidden by CUDA_VISIBLE_DEVICES='7'"):
        seen(NVIDIAS[:3], CUDA_VISIBLE_DEVICES="7")
