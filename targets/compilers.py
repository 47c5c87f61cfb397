"""The ways to compile a kernel with no GPU. Each gives a backend that lowers, its device, and a measure of a kernel."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from targets.catalog import Target
from targets.drivers import OCLOC, ROOT
from tileweld.plugin import Backend, DeviceInfo, Signature
from tileweld_opencl import OpenCLBackend, devices, dialects
from tileweld_vulkan.adapters import adapters
from tileweld_vulkan.api import vk
from tileweld_vulkan.backends import DirectBackend
from tileweld_vulkan.spirv import without_names


class Compiler(NamedTuple):
    backend: Backend
    device: DeviceInfo
    #: Gives instructions and spills. Where a compiler tells no instructions, statements stand for them.
    measure: Callable[[bytes, Signature], tuple[int, int]]
    #: Takes out of code what tells equal kernels apart.
    plain: Callable[[bytes], bytes] = without_names


def _driver(target: Target) -> Compiler:
    runtime = (backend := DirectBackend()).open(0)

    def measure(code: bytes, signature: Signature) -> tuple[int, int]:
        kernel = runtime.build(code, signature, None)
        if not kernel.resource.statistics.instructions:
            raise RuntimeError("The driver gave no statistics, so spills would go unseen")
        return kernel.resource.statistics

    return Compiler(backend, backend.devices()[0], measure)


def _metal(target: Target) -> Compiler:
    """Translates as MoltenVK does. The driver only lends a device, which gets the properties that MoltenVK states."""
    adapter = adapters()[0]
    adapter.driver_id, adapter.max_bindings = vk.VK_DRIVER_ID_MOLTENVK, 31
    adapter._sizes.minSubgroupSize, adapter._sizes.requiredSubgroupSizeStages = 4, 0
    adapter._floats.roundingModeIndependence = vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE
    command = [*target.loader(), str(ROOT / "usr/bin/spirv-cross"), "--msl", "--msl-version", "20300", "-"]

    def measure(code: bytes, signature: Signature) -> tuple[int, int]:
        done = subprocess.run(command, input=without_names(code), capture_output=True)
        if done.returncode or b"optnone" in done.stdout:
            raise RuntimeError(done.stderr.decode() or "The kernel calls a function that Metal doesn't optimize")
        return done.stdout.count(b";"), 0

    return Compiler(backend := DirectBackend(), backend.devices()[0], measure)


def _ocloc(target: Target) -> Compiler:
    """Intel's offline compiler lists no device, so this describes one."""
    arc = SimpleNamespace(
        **dict.fromkeys(("name", "vendor", "driver_version"), "Arc A770, by ocloc"),
        **dict.fromkeys(("max_mem_alloc_size", "global_mem_size"), 2**31),
        platform=SimpleNamespace(name="Intel"),
        version="OpenCL 3.0",
        vendor_id=0x8086,
        type=4,
        extensions="cl_khr_fp16 cl_intel_subgroups cl_intel_required_subgroup_size "
        "cl_intel_subgroup_matrix_multiply_accumulate",
        half_fp_config=0x3F,
        max_compute_units=512,
        max_work_group_size=1024,
        max_work_item_sizes=[1024],
        local_mem_size=2**16,
        local_mem_type=1,
        max_parameter_size=2048,
        address_bits=64,
        host_unified_memory=False,
    )
    dialects.narrowest_subgroup = lambda device: 8
    options = "-cl-std=CL3.0 -Dcl_intel_subgroup_matrix_multiply_accumulate"  # A driver defines that itself.

    def measure(code: bytes, signature: Signature) -> tuple[int, int]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cl").write_bytes(code)
            command = [OCLOC / "usr/bin/ocloc", "-file", "kernel.cl", "-device", "acm-g10", "-options", options]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"ocloc ended with status {done.returncode}. {done.stdout}{done.stderr}")
        return code.count(b";"), sum(map(int, re.findall(r"spilled around (\d+)", done.stdout)[-1:]))

    return Compiler(OpenCLBackend(), devices.describe(arc), measure, bytes)


COMPILERS = {"driver": _driver, "metal": _metal, "ocloc": _ocloc}
