"""Allocates device and host memory."""

from collections import Counter
from typing import Any

import numpy as np

from tileweld.plugin import Bytes
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.api import NULL, check, create, failure, ffi, struct, vk
from tileweld_vulkan.heaps import CACHED, MAPPABLE, MemoryType

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


class DeviceBlock:
    """One allocation, and one VkBuffer over all of it. It counts its bytes in `used`, by heap."""

    def __init__(self, adapter: Adapter, device: Any, used: Counter[int], size: int, host: bool) -> None:
        action = f"allocating {size:,} bytes of {'host' if host else 'device'} memory"
        if size > adapter.max_allocation:
            raise failure("VK_ERROR_OUT_OF_DEVICE_MEMORY", action)
        self.device, self.size = device, size
        self.memory = self.address = NULL
        self._used, self._taken = used, Counter[int]()
        self.buffer = create("Buffer", device, action, size=size, usage=_USAGE)
        try:
            needs = struct("MemoryRequirements")
            vk.vkGetBufferMemoryRequirements(device, self.buffer, needs)
            choices = adapter.heaps.choices(needs.size, host, needs.memoryTypeBits, used)
            kind = self._allocate(needs.size, choices, action)
            check(vk.vkBindBufferMemory(device, self.buffer, self.memory, 0), action)
            self.host_writes = kind.has(MAPPABLE) and (host or adapter.heaps.unified)
            self.host_reads = self.host_writes and kind.has(CACHED)
            if self.host_writes:
                address = ffi.new("void**")
                check(vk.vkMapMemory(device, self.memory, 0, size, 0, address), action)
                self.address = address[0]
        except BaseException:
            self.destroy()
            raise

    def _allocate(self, size: int, choices: list[MemoryType], action: str) -> MemoryType:
        memory = ffi.new("VkDeviceMemory*")
        for kind in choices:
            info = struct("MemoryAllocateInfo", allocationSize=size, memoryTypeIndex=kind.number)
            result = vk.vkAllocateMemory(self.device, info, NULL, memory)
            if result != vk.VK_ERROR_OUT_OF_DEVICE_MEMORY:
                check(result, action)
                self.memory, self._taken[kind.heap] = memory[0], size
                self._used.update(self._taken)
                return kind
        raise failure("VK_ERROR_OUT_OF_DEVICE_MEMORY", action)

    def view(self) -> Bytes:
        return np.frombuffer(ffi.buffer(self.address, self.size), np.uint8)

    def destroy(self) -> None:
        self._used.subtract(self._taken)
        vk.vkDestroyBuffer(self.device, self.buffer, NULL)
        vk.vkFreeMemory(self.device, self.memory, NULL)
