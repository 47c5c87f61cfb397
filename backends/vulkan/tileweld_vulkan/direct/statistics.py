"""What a driver's compiler tells of a kernel, through VK_KHR_pipeline_executable_properties."""

from typing import Any

from tileweld_vulkan.api import ffi, listed, struct, vk
from tileweld_vulkan.commands import Statistics

#: Each driver has its own words. AMD's spilled scalars go to vector registers, so they cost little.
_INSTRUCTIONS = {"instructions", "instruction count"}
_SPILLS = {"spills", "spill count", "spilled vgprs", "tmu spills", "stp count"}


def statistics(device: Any, pipeline: Any) -> Statistics:
    name = "vkGetPipelineExecutableStatisticsKHR"
    function = ffi.cast(f"PFN_{name}", vk.vkGetDeviceProcAddr(device, name.encode()))
    executable = struct("PipelineExecutableInfoKHR", pipeline=pipeline)
    counts = {
        ffi.string(each.name).decode(errors="replace").lower(): each.value.u64
        for each in listed(function, "PipelineExecutableStatisticKHR", device, executable)
        if each.format == vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR
    }
    return Statistics(*(max(counts.get(name, 0) for name in names) for names in (_INSTRUCTIONS, _SPILLS)))
