"""Finds OpenCL devices and states what each can do."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from tileweld.plugin import (
    OPTIONAL_FUNCTIONS,
    BackendUnavailable,
    Capabilities,
    DeviceInfo,
    FragmentLayout,
    FragmentShape,
)
from tileweld_opencl import extensions, hopper
from tileweld_opencl.dialects import Dialect, OpenCLDeviceInfo, dialect_of, is_gpu

if TYPE_CHECKING:
    import pyopencl as cl

#: As the PTX manual gives it for `mma.m16n8k16`, twice side by side.
_LAYOUT = FragmentLayout(
    ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)), ((0, 0), (0, 1), (8, 0), (8, 1), (0, 8), (0, 9), (8, 8), (8, 9))
)
_AMD, _ARM, _INTEL, _QUALCOMM = 0x1002, 0x13B5, 0x8086, 0x5143
#: Of an invocation on a GPU, by its maker. Intel's is that of its narrowest subgroup.
_REGISTERS = {_AMD: 256, 0x10DE: 255, _INTEL: 112, _ARM: 64, _QUALCOMM: 64}
_INSTALL_DRIVER = "Install your GPU vendor's OpenCL driver" + (
    ", or one for the CPU: `pip install 'tileweld[cpu]'` or `apt install pocl-opencl-icd`."
    if sys.platform == "linux"
    else "."
)


def find_devices() -> list[cl.Device]:
    """Lists the devices of all platforms, GPUs first."""
    try:
        import pyopencl as cl
    except (ImportError, OSError) as error:
        raise BackendUnavailable(f"pyopencl can't be imported: {error}", "Run `pip install pyopencl`.") from error
    from tileweld_opencl.loader import load_drivers

    load_drivers()
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise BackendUnavailable("no OpenCL driver is installed", _INSTALL_DRIVER) from error
    devices = []
    for platform in platforms:
        try:
            devices += [device for device in platform.get_devices() if device.available and device.compiler_available]
        except cl.Error:
            continue  # A driver whose hardware is absent.
    if not devices:
        raise BackendUnavailable("no OpenCL driver has a usable device", _INSTALL_DRIVER)
    return sorted(devices, key=lambda device: not is_gpu(device))


def _for_other_gpus(capabilities: Capabilities, device: cl.Device, dialect: Dialect) -> Capabilities:
    import pyopencl as cl

    # Arm's own driver gives the GPU's model for its maker's number.
    maker = {"ARM": _ARM, "QUALCOMM": _QUALCOMM}.get(device.vendor.strip(), device.vendor_id)
    registers, dedicated = _REGISTERS.get(maker, 128), device.local_mem_type == cl.device_local_mem_type.LOCAL
    return replace(
        capabilities,
        lockstep=dialect.subgroup_size if dialect.pins_subgroups else 32,
        registers=registers,
        fast_workgroup_memory=dedicated and maker not in (_ARM, _QUALCOMM),
        subgroup_size=dialect.subgroup_size,
        dot4="dot4_i8" in dialect.helpers,
        fragments=extensions.intel_fragments(dialect.subgroup_size) if "mma_f16" in dialect.helpers else (),
        fragment_scaling="load_accumulator" in dialect.helpers,
    )


def describe(device: cl.Device) -> DeviceInfo:
    dialect = dialect_of(device)
    gpu = dialect.gpu
    capabilities = Capabilities(
        kind="gpu" if gpu else "cpu",
        compute_units=device.max_compute_units,
        lockstep=32 if gpu else 1,
        # A kernel that uses many registers may get less than the device's own maximum, but gets this much.
        max_workgroup=min(device.max_work_group_size, device.max_work_item_sizes[0], 256),
        workgroup_memory=min(device.local_mem_size, 64 * 1024),
        # PoCL compiles a kernel again when one axis of its launch first passes this.
        max_groups=Capabilities.max_groups if gpu else 65534,
        live_sizes=True,
        max_buffers=min(64, device.max_parameter_size // (device.address_bits // 8)),
        max_buffer_bytes=device.max_mem_alloc_size,
        vector_width=4 if gpu else min(16, max(4, device.native_vector_width_float)),
        narrow_storage=True,
        # On a CPU, the core's arithmetic converts whole vectors, and PoCL compiles it ten times as fast.
        half_conversion=gpu,
        # PoCL's vector sin and cos are wrong for a tiny lane beside a huge one, and the core's functions are faster.
        functions=OPTIONAL_FUNCTIONS if gpu else frozenset(),
    )
    if gpu and not dialect.ptx:
        capabilities = _for_other_gpus(capabilities, device, dialect)
    driver = f"{device.platform.name.strip()} {device.driver_version.strip()}, {device.version.strip()}"
    if generation := dialect.ptx:
        # NVIDIA's compiler fits a kernel's registers to its workgroup.
        capabilities = replace(capabilities, subgroup_size=32, dot4=True, max_workgroup=device.max_work_group_size)
        if generation >= (8, 0):
            shapes = (
                FragmentShape("f16", 16, 16, 16),
                FragmentShape("bf16", 16, 16, 16),
                FragmentShape("i8", 16, 16, 32),
                FragmentShape("u8", 16, 16, 32),
            )
            # CUDA's programming guide gives each generation's shared memory; OpenCL has no query for it.
            memory = {(8, 0): 164, (8, 7): 164, (9, 0): 228, (10, 0): 228}.get(generation, 100) * 1024
            capabilities = replace(
                capabilities,
                fragments=shapes,
                fragment_access=True,
                fragment_scaling=True,
                fragment_layout=_LAYOUT,
                async_copy=True,
                unit_memory=memory,
            )
        if generation == (9, 0):
            # The assemblers of earlier drivers refuse a larger array.
            memory = hopper.MEMORY if int(device.driver_version.split(".")[0]) >= 580 else device.local_mem_size
            capabilities = replace(capabilities, squad_memory=memory)
    return OpenCLDeviceInfo(
        name=device.name.strip(),
        driver=driver,
        capabilities=capabilities,
        memory=device.global_mem_size,
        integrated=gpu and bool(device.host_unified_memory),
        dialect=dialect,
    )
