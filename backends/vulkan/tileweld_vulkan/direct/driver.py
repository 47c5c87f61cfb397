"""Opens a device with every optional feature that blueprints can use, and submits to its queue."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from tileweld.plugin import Signature
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.allocator import Allocator, Range
from tileweld_vulkan.api import NULL, chain, check, create, ffi, strings, struct, vk
from tileweld_vulkan.commands import IN_FLIGHT, Command
from tileweld_vulkan.direct.batch import CommandBuffer
from tileweld_vulkan.direct.memory import DeviceBlock
from tileweld_vulkan.direct.pipelines import Compiler, DirectPipeline


class DirectDriver:
    def __init__(self, adapter: Adapter) -> None:
        action, family = f"opening {adapter.name}", adapter.queue_family
        _, extensions, features = adapter.request(features=True)
        priority = ffi.new("float*", 1)
        self._device = device = create(
            "Device",
            adapter.handle,
            action,
            pNext=chain(features),
            queueCreateInfoCount=1,
            pQueueCreateInfos=struct(
                "DeviceQueueCreateInfo", queueFamilyIndex=family, queueCount=1, pQueuePriorities=priority
            ),
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=strings(extensions),
        )
        queue = ffi.new("VkQueue*")
        vk.vkGetDeviceQueue(device, family, 0, queue)
        self._queue = queue[0]
        self.allocator = Allocator(adapter, partial(DeviceBlock, adapter, device, Counter()))
        self._compiler = Compiler(adapter, device)
        self._arena = create("CommandPool", device, action, queueFamilyIndex=family)
        self._fences = [ffi.new("VkFence*", create("Fence", device, action)) for _ in range(IN_FLIGHT)]

    def allocate(self, size: int, host: bool) -> Range:
        return self.allocator.allocate(size, host)

    def compile(self, code: bytes, signature: Signature, binary: bytes) -> DirectPipeline:
        return self._compiler.compile(code, signature, binary)

    def encode(self, commands: Sequence[Command]) -> CommandBuffer:
        return CommandBuffer(self._device, self._arena, commands)

    def submit(self, batch: CommandBuffer, slot: int) -> Any:
        fence = self._fences[slot]
        result = vk.vkResetFences(self._device, 1, fence) or vk.vkQueueSubmit(
            self._queue, 1, batch.submission, fence[0]
        )
        if result:
            check(result, "starting a run")
        return fence

    def finished(self, ticket: Any, nanoseconds: int) -> bool:
        if nanoseconds:
            result = vk.vkWaitForFences(self._device, 1, ticket, 1, nanoseconds)
        else:
            result = vk.vkGetFenceStatus(self._device, ticket[0])
        if result < 0:
            check(result, "waiting for a run")
        return not result

    def wait_idle(self) -> None:
        check(vk.vkQueueWaitIdle(self._queue), "waiting for a run")

    def close(self) -> None:
        for fence in self._fences:
            vk.vkDestroyFence(self._device, fence[0], NULL)
        vk.vkDestroyCommandPool(self._device, self._arena, NULL)
        self._compiler.close()
        self.allocator.close()
        vk.vkDestroyDevice(self._device, NULL)
