"""One WebGPU queue. A run's bind groups are made once, and each run is one submission."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu

from tileweld.plugin import Bytes, DeviceError, Launch, Recording, Runtime, Signature, Timing, Transfer

_RUNS_IN_FLIGHT = 16
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


class Kernel(NamedTuple):
    pipeline: Any
    layout: Any


class WebGPURuntime(Runtime):
    def __init__(self, adapter: Any) -> None:
        self.device = adapter.request_device_sync(required_limits=adapter.limits)
        self.in_flight = 0
        self._fence = self.allocate(16)

    def allocate(self, size: int) -> Any:
        try:
            return self.device.create_buffer(size=size, usage=_USAGE)
        except wgpu.GPUError as error:
            raise DeviceError(f"WebGPU can't allocate {size:,} bytes ({error}). Use smaller tensors") from error

    def write(self, buffer: Any, data: Bytes) -> None:
        # WebGPU copies whole words, and the rest of the last block may become anything.
        self.device.queue.write_buffer(buffer, 0, np.pad(data, (0, -len(data) % 4)))

    def read(self, buffer: Any, out: Bytes) -> None:
        words = self.device.queue.read_buffer(buffer, 0, len(out) + -len(out) % 4)
        out[:] = np.frombuffer(words, np.uint8, len(out))
        self.in_flight = 0

    def build(self, code: bytes, signature: Signature, binary: bytes | None) -> Kernel:
        kinds = ("storage" if slot in signature.written else "read-only-storage" for slot in range(signature.buffers))
        entries = [
            {"binding": slot, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for slot, kind in enumerate(kinds)
        ]
        try:
            layout = self.device.create_bind_group_layout(entries=entries)
            pipeline = self.device.create_compute_pipeline(
                layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self.device.create_shader_module(code=code.decode()), "entry_point": "main"},
            )
        except wgpu.GPUError as error:
            raise DeviceError(f"WebGPU refused a kernel: {error}") from error
        return Kernel(pipeline, layout)

    def record(
        self, launches: Sequence[Launch], uploads: Sequence[Transfer], downloads: Sequence[Transfer]
    ) -> Recording:
        return WebGPURecording(self, launches, uploads, downloads)

    def synchronize(self) -> None:
        self.read(self._fence, np.empty(4, np.uint8))

    def close(self) -> None:
        self.synchronize()


class WebGPURecording(Recording):
    runtime: WebGPURuntime

    def __init__(
        self,
        runtime: WebGPURuntime,
        launches: Sequence[Launch],
        uploads: Sequence[Transfer],
        downloads: Sequence[Transfer],
    ) -> None:
        super().__init__(runtime, launches, uploads, downloads)
        self.groups = [
            runtime.device.create_bind_group(
                layout=launch.kernel.layout,
                entries=[{"binding": slot, "resource": {"buffer": each}} for slot, each in enumerate(launch.buffers)],
            )
            for launch in launches
        ]

    def _submit(self, numbers: Sequence[int]) -> None:
        """WebGPU orders launches that share a buffer by itself, so `Launch.waits` isn't needed."""
        device = self.runtime.device
        encoder = device.create_command_encoder()
        commands = encoder.begin_compute_pass()
        for number in numbers:
            commands.set_pipeline(self.launches[number].kernel.pipeline)
            commands.set_bind_group(0, self.groups[number])
            commands.dispatch_workgroups(*self.launches[number].signature.grid)
        commands.end()
        device.queue.submit([encoder.finish()])

    def run(self, sources: Sequence[Bytes], targets: Sequence[Bytes]) -> None:
        runtime = self.runtime
        for upload, source in zip(self.uploads, sources, strict=True):
            runtime.write(upload.buffer, source)
        self._submit(range(len(self.launches)))
        runtime.in_flight += 1
        for download, target in zip(self.downloads, targets, strict=True):
            runtime.read(download.buffer, target)
        if runtime.in_flight >= _RUNS_IN_FLIGHT:
            runtime.synchronize()

    def time(self) -> Timing:
        """By the host's clock. A backend that has timestamps should use those."""

        def seconds(numbers: Sequence[int]) -> float:
            self.runtime.synchronize()
            start = time.perf_counter()
            self._submit(numbers)
            self.runtime.synchronize()
            return time.perf_counter() - start

        every = range(len(self.launches))
        return Timing(seconds(every), tuple(seconds([number]) for number in every))
