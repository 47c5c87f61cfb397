"""What sets one OpenCL driver apart from the rest. It is decided once for each device, here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tileweld.plugin import DeviceInfo
from tileweld_opencl.helpers import POCL, PORTABLE, PTX, RECENT_PTX

if TYPE_CHECKING:
    import pyopencl as cl


@dataclass(frozen=True, kw_only=True)
class Dialect:
    gpu: bool = False
    #: NVIDIA's compute capability, where the compiler takes inline PTX.
    ptx: tuple[int, int] | None = None
    #: The functions that generated code may call, by name.
    helpers: Mapping[str, str] = field(default_factory=lambda: PORTABLE, compare=False, repr=False)
    parallel_builds: bool = True


@dataclass(frozen=True, kw_only=True)
class OpenCLDeviceInfo(DeviceInfo):
    dialect: Dialect = field(default_factory=Dialect)


def dialect_of(device: cl.Device) -> Dialect:
    import pyopencl as cl

    # Simulators claim every type at once.
    gpu = device.type & (cl.device_type.CPU | cl.device_type.GPU) == cl.device_type.GPU
    platform = device.platform.name.strip()
    if platform.startswith("NVIDIA") and "cl_nv_device_attribute_query" in device.extensions:
        generation = (device.compute_capability_major_nv, device.compute_capability_minor_nv)
        if generation >= (6, 1):
            return Dialect(gpu=gpu, ptx=generation, helpers=RECENT_PTX if generation >= (8, 0) else PTX)
    helpers = POCL if platform == "Portable Computing Language" else PORTABLE
    # Oclgrind 21.10 corrupts its heap when two builds overlap.
    return Dialect(gpu=gpu, helpers=helpers, parallel_builds="Oclgrind" not in platform)
