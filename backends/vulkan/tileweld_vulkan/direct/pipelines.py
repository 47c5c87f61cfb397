"""Compiles kernels, each through a pipeline cache of its own, so that the program cache can store them singly."""

import threading
from contextlib import ExitStack
from typing import Any, NamedTuple

from tileweld.plugin import Signature
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.api import NULL, check, create, ffi, struct, vk
from tileweld_vulkan.commands import Statistics
from tileweld_vulkan.direct.statistics import statistics
from tileweld_vulkan.spirv import with_settings

_ACTION = "compiling a kernel"


class PipelineLayout(NamedTuple):
    bindings: Any
    pipeline: Any


class DirectPipeline:
    def __init__(self, device: Any, handle: Any, layout: PipelineLayout, binary: bytes, statistics: Statistics) -> None:
        self._device = device
        self.handle, self.layout, self.binary, self.statistics = handle, layout, binary, statistics

    def destroy(self) -> None:
        vk.vkDestroyPipeline(self._device, self.handle, NULL)


class Compiler:
    def __init__(self, adapter: Adapter, device: Any) -> None:
        self._adapter, self._device = adapter, device
        self._layouts: dict[int, PipelineLayout] = {}
        self._lock = threading.Lock()

    def _layout(self, buffers: int) -> PipelineLayout:
        with self._lock:
            if buffers not in self._layouts:
                kind, stage = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.VK_SHADER_STAGE_COMPUTE_BIT
                slots = ffi.new("VkDescriptorSetLayoutBinding[]", [(slot, kind, 1, stage) for slot in range(buffers)])
                bindings = create("DescriptorSetLayout", self._device, _ACTION, bindingCount=buffers, pBindings=slots)
                sets = ffi.new("VkDescriptorSetLayout[]", [bindings])
                pipeline = create("PipelineLayout", self._device, _ACTION, setLayoutCount=1, pSetLayouts=sets)
                self._layouts[buffers] = PipelineLayout(bindings, pipeline)
            return self._layouts[buffers]

    def compile(self, code: bytes, signature: Signature, binary: bytes) -> DirectPipeline:
        device, layout = self._device, self._layout(signature.buffers)
        tells = "pipelineExecutableInfo" in self._adapter.features
        flags = vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR * tells
        code = with_settings(code, driver="direct", flags=flags, **self._adapter.settings(signature, features=True))
        with ExitStack() as cleanup:
            module = create(
                "ShaderModule", device, _ACTION, codeSize=len(code), pCode=ffi.from_buffer("uint32_t[]", code)
            )
            cleanup.callback(vk.vkDestroyShaderModule, device, module, NULL)
            data = ffi.from_buffer(binary) if binary else NULL
            cache = create("PipelineCache", device, _ACTION, initialDataSize=len(binary), pInitialData=data)
            cleanup.callback(vk.vkDestroyPipelineCache, device, cache, NULL)

            stage = self._stage(module, signature.subgroup_size)
            info = struct("ComputePipelineCreateInfo", flags=flags, stage=stage[0], layout=layout.pipeline)
            handle = ffi.new("VkPipeline*")
            check(vk.vkCreateComputePipelines(device, cache, 1, info, NULL, handle), _ACTION)
            told = statistics(device, handle[0]) if tells else Statistics()
            return DirectPipeline(device, handle[0], layout, self._contents(cache), told)

    def _stage(self, module: Any, subgroup_size: int) -> Any:
        flags, pinned = self._adapter.stage(subgroup_size)
        return struct(
            "PipelineShaderStageCreateInfo",
            pNext=pinned,
            flags=flags,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=ffi.new("char[]", b"main"),
        )

    def _contents(self, cache: Any) -> bytes:
        """A cache only saves time, so one that can't be read is left empty."""
        size = ffi.new("size_t*")
        if vk.vkGetPipelineCacheData(self._device, cache, size, NULL):
            return b""
        data = ffi.new("char[]", size[0])
        return b"" if vk.vkGetPipelineCacheData(self._device, cache, size, data) else ffi.buffer(data, size[0])[:]

    def close(self) -> None:
        for layout in self._layouts.values():
            vk.vkDestroyPipelineLayout(self._device, layout.pipeline, NULL)
            vk.vkDestroyDescriptorSetLayout(self._device, layout.bindings, NULL)
