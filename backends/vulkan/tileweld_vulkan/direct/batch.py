"""Records commands into a command buffer, once."""

from collections.abc import Iterator, Sequence
from typing import Any

from tileweld_vulkan.api import NULL, check, create, ffi, struct, vk
from tileweld_vulkan.commands import Command, CopyCommand, DispatchCommand, MemoryBarrier, Timestamp

_ACTION = "recording a run"
_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_STORAGE = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
_BARRIERS = {
    kind: struct("MemoryBarrier", srcAccessMask=kind.value[1], dstAccessMask=kind.value[3]) for kind in MemoryBarrier
}


class CommandBuffer:
    def __init__(self, device: Any, arena: Any, commands: Sequence[Command]) -> None:
        self._device, self._arena = device, arena
        self._handles = ffi.new("VkCommandBuffer[1]")
        self._descriptors = self._queries = NULL
        self._stamps = sum(isinstance(command, Timestamp) for command in commands)
        self.submission = struct("SubmitInfo", commandBufferCount=1, pCommandBuffers=self._handles)
        try:
            info = struct("CommandBufferAllocateInfo", commandPool=arena, commandBufferCount=1)
            check(vk.vkAllocateCommandBuffers(device, info, self._handles), _ACTION)
            self._record(commands)
        except BaseException:
            self.destroy()
            raise

    def _describe(self, dispatches: list[DispatchCommand]) -> Iterator[Any]:
        """Makes a descriptor set for each dispatch, and gives a pointer to each."""
        count, total = len(dispatches), sum(len(dispatch.buffers) for dispatch in dispatches)
        sizes = ffi.new("VkDescriptorPoolSize[]", [(_STORAGE, max(total, 1))])
        self._descriptors = create(
            "DescriptorPool", self._device, _ACTION, maxSets=count, poolSizeCount=1, pPoolSizes=sizes
        )
        layouts = ffi.new("VkDescriptorSetLayout[]", [dispatch.pipeline.layout.bindings for dispatch in dispatches])
        info = struct(
            "DescriptorSetAllocateInfo", descriptorPool=self._descriptors, descriptorSetCount=count, pSetLayouts=layouts
        )
        sets = ffi.new("VkDescriptorSet[]", count)
        check(vk.vkAllocateDescriptorSets(self._device, info, sets), _ACTION)

        bound = [
            (sets[number], slot, buffer)
            for number, dispatch in enumerate(dispatches)
            for slot, buffer in enumerate(dispatch.buffers)
        ]
        ranges = ffi.new("VkDescriptorBufferInfo[]", [(b.block.buffer, b.offset, b.size) for _, _, b in bound])
        kind = vk.VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET
        writes = [(kind, NULL, set, slot, 0, 1, _STORAGE, NULL, ranges + n) for n, (set, slot, _) in enumerate(bound)]
        vk.vkUpdateDescriptorSets(self._device, total, ffi.new("VkWriteDescriptorSet[]", writes), 0, NULL)
        return ([set] for set in sets)

    def _record(self, commands: Sequence[Command]) -> None:
        handle = self._handles[0]
        # A run may be queued again while the last is still in flight.
        begin = struct("CommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT)
        check(vk.vkBeginCommandBuffer(handle, begin), _ACTION)
        if self._stamps:
            kind = vk.VK_QUERY_TYPE_TIMESTAMP
            self._queries = create("QueryPool", self._device, _ACTION, queryType=kind, queryCount=self._stamps)
            vk.vkCmdResetQueryPool(handle, self._queries, 0, self._stamps)

        dispatches = [command for command in commands if isinstance(command, DispatchCommand)]
        sets = self._describe(dispatches) if dispatches else iter(())
        stamps, bound = iter(range(self._stamps)), None
        if dispatches:
            # Binding may cost the device time, which is then spent before the first timestamp.
            bound = dispatches[0].pipeline
            vk.vkCmdBindPipeline(handle, _COMPUTE, bound.handle)
        for command in commands:
            match command:
                case DispatchCommand(pipeline, _, (x, y)):
                    if pipeline is not bound:
                        bound = pipeline
                        vk.vkCmdBindPipeline(handle, _COMPUTE, pipeline.handle)
                    vk.vkCmdBindDescriptorSets(handle, _COMPUTE, pipeline.layout.pipeline, 0, 1, next(sets), 0, NULL)
                    vk.vkCmdDispatch(handle, x, y, 1)
                case MemoryBarrier():
                    before, _, after, _ = command.value
                    vk.vkCmdPipelineBarrier(handle, before, after, 0, 1, _BARRIERS[command], 0, NULL, 0, NULL)
                case CopyCommand(source, source_offset, target, target_offset, size):
                    region = (source.offset + source_offset, target.offset + target_offset, size)
                    vk.vkCmdCopyBuffer(handle, source.block.buffer, target.block.buffer, 1, [region])
                case Timestamp():
                    vk.vkCmdWriteTimestamp(handle, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, self._queries, next(stamps))
        check(vk.vkEndCommandBuffer(handle), _ACTION)

    def timestamps(self) -> list[int]:
        ticks, count = ffi.new("uint64_t[]", self._stamps), self._stamps
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        check(
            vk.vkGetQueryPoolResults(self._device, self._queries, 0, count, 8 * count, ticks, 8, flags), "timing a run"
        )
        return list(ticks)

    def destroy(self) -> None:
        vk.vkFreeCommandBuffers(self._device, self._arena, 1, self._handles)
        vk.vkDestroyDescriptorPool(self._device, self._descriptors, NULL)
        vk.vkDestroyQueryPool(self._device, self._queries, NULL)
