"""Allocates device and host memory."""

from typing import Any

import numpy as np

from tileweld.plugin import Bytes
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.api import NULL, check, create, failure, ffi, struct, vk

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
#: Properties of a memory type, best first. The CPU reads uncached memory several times more slowly.
_HOST_MEMORY = (_MAPPABLE | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT, _MAPPABLE)
_DEVICE_MEMORY = (vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0)


class DeviceBlock:
    """One allocation, and one VkBuffer over all of it."""

    def __init__(self, adapter: Adapter, device: Any, size: int, host: bool) -> None:
        action = f"allocating {size:,} bytes of {'host' if host else 'device'} memory"
        if size > adapter.max_allocation:
            raise failure("VK_ERROR_OUT_OF_DEVICE_MEMORY", action)
        self.device, self.size = device, size
        self.memory = self.address = NULL
        self.buffer = create("Buffer", device, action, size=size, usage=_USAGE)
        try:
            needs = struct("MemoryRequirements")
            vk.vkGetBufferMemoryRequirements(device, self.buffer, needs)
            # Drivers list the plainest of the types that match first.
            kind = next(
                kind
                for wanted in (_HOST_MEMORY if host else _DEVICE_MEMORY)
                for kind in range(adapter.memories.memoryTypeCount)
                if needs.memoryTypeBits >> kind & 1
                and adapter.memories.memoryTypes[kind].propertyFlags & wanted == wanted
            )
            if needs.size > adapter.memories.memoryHeaps[adapter.memories.memoryTypes[kind].heapIndex].size:
                raise failure("VK_ERROR_OUT_OF_DEVICE_MEMORY", action)
            memory = ffi.new("VkDeviceMemory*")
            info = struct("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=kind)
            check(vk.vkAllocateMemory(device, info, NULL, memory), action)
            self.memory = memory[0]
            check(vk.vkBindBufferMemory(device, self.buffer, self.memory, 0), action)
            if host:
                address = ffi.new("void**")
                check(vk.vkMapMemory(device, self.memory, 0, size, 0, address), action)
                self.address = address[0]
        except BaseException:
            self.destroy()
            raise

    def view(self) -> Bytes:
        return np.frombuffer(ffi.buffer(self.address, self.size), np.uint8)

    def destroy(self) -> None:
        vk.vkDestroyBuffer(self.device, self.buffer, NULL)
        vk.vkFreeMemory(self.device, self.memory, NULL)
