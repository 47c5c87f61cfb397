"""What sets one OpenCL driver apart from the rest. It is decided once for each device, here."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tileweld.plugin import DeviceInfo
from tileweld_opencl import extensions
from tileweld_opencl.helpers import POCL, PORTABLE, PTX, RECENT_PTX

if TYPE_CHECKING:
    import pyopencl as cl

_SUB_GROUP_SIZES_INTEL = 0x4108


@dataclass(frozen=True, kw_only=True)
class Dialect:
    gpu: bool = False
    #: NVIDIA's compute capability, where the compiler takes inline PTX.
    ptx: tuple[int, int] | None = None
    #: The functions that generated code may call, by name.
    helpers: Mapping[str, str] = field(default_factory=lambda: PORTABLE, compare=False, repr=False)
    parallel_builds: bool = True
    #: Whether the program cache keeps the driver's compiled form of a kernel.
    stores_binaries: bool = True
    #: The version of OpenCL C that declares what the helpers call.
    language: str = "1.2"
    #: A kernel's subgroups are this large, or unless they can be pinned, a multiple of it. 0 without shuffles.
    subgroup_size: int = 0
    pins_subgroups: bool = False
    command_buffers: bool = False


@dataclass(frozen=True, kw_only=True)
class OpenCLDeviceInfo(DeviceInfo):
    dialect: Dialect = field(default_factory=Dialect)


def is_gpu(device: cl.Device) -> bool:
    import pyopencl as cl

    # Simulators claim every type at once.
    return bool(device.type & (cl.device_type.CPU | cl.device_type.GPU) == cl.device_type.GPU)


def dialect_of(device: cl.Device) -> Dialect:
    gpu, platform = is_gpu(device), device.platform.name.strip()
    if platform.startswith("NVIDIA") and "cl_nv_device_attribute_query" in device.extensions:
        generation = (device.compute_capability_major_nv, device.compute_capability_minor_nv)
        if generation >= (6, 1):
            return Dialect(gpu=gpu, ptx=generation, helpers=RECENT_PTX if generation >= (8, 0) else PTX)
    helpers = POCL if platform == "Portable Computing Language" else PORTABLE
    if gpu:
        return _extended(device, dict(helpers))
    return Dialect(
        helpers=helpers,
        # Oclgrind 21.10 corrupts its heap when two builds overlap.
        parallel_builds="Oclgrind" not in platform,
        # PoCL and rusticl keep caches of their own, and PoCL would compile a kernel again to give its binary.
        stores_binaries=platform.startswith("Intel"),
    )


def _extended(device: Any, helpers: dict[str, str]) -> Dialect:
    """A GPU's, with the extensions that it has. A CPU's schedules would use none of them."""
    import pyopencl as cl

    has, major = set(device.extensions.split()), int(device.version.split()[1].partition(".")[0])
    # vload_half and vstore_half keep subnormals everywhere. The type half needn't.
    exact = cl.device_fp_config.DENORM | cl.device_fp_config.ROUND_TO_NEAREST
    if "cl_khr_fp16" in has and device.half_fp_config & exact == exact:
        helpers |= extensions.HALVES
    for name, dots in extensions.DOT_PRODUCTS.items():
        helpers |= dots if name in has else {}
    size = pinned = (
        narrowest_subgroup(device) if {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= has else 0
    )
    if pinned:
        helpers |= extensions.INTEL_SHUFFLES
        if "cl_intel_subgroup_matrix_multiply_accumulate" in has and pinned in (8, 16):
            helpers |= extensions.intel_matrices(pinned)
    elif "cl_khr_subgroup_shuffle" in has and major >= 3 and device.max_num_sub_groups:
        # The largest workgroup has room for no smaller ones.
        least = device.max_work_group_size // device.max_num_sub_groups
        size, helpers = min(least & -least, 32) // 2 * 2, helpers | extensions.SHUFFLES
    return Dialect(
        gpu=True,
        helpers=helpers,
        language="3.0" if major >= 3 else "1.2",
        subgroup_size=size,
        pins_subgroups=bool(pinned),
        command_buffers="cl_khr_command_buffer" in has,
    )


def narrowest_subgroup(device: cl.Device) -> int:
    """It has the most registers for each invocation, and is the one that matrices need. pyopencl can't ask for it."""
    from tileweld_opencl.loader import function

    sizes = (ctypes.c_size_t * 16)()
    if query := function("clGetDeviceInfo"):
        query(
            ctypes.c_void_p(device.int_ptr), _SUB_GROUP_SIZES_INTEL, ctypes.c_size_t(ctypes.sizeof(sizes)), sizes, None
        )
    return min(filter(None, sizes), default=0)
