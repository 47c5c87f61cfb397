"""A Tileweld backend for a GPU: blueprints become WGSL, and wgpu runs them."""

from typing import Any

from tileweld.plugin import Backend, BackendUnavailable, Blueprint, Capabilities, DeviceInfo, Runtime, hookimpl
from tileweld_webgpu.lowering import lower

TILEWELD_INTERFACE = 1


def _adapter() -> Any:
    try:
        import wgpu

        return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (ImportError, RuntimeError) as error:
        raise BackendUnavailable(f"wgpu has no adapter ({error})", "Install wgpu and a GPU driver") from error


class WebGPUBackend(Backend):
    name = "webgpu"
    priority = -1

    def devices(self) -> list[DeviceInfo]:
        adapter = _adapter()
        info, limits = adapter.info, adapter.limits
        software = info["adapter_type"] == "CPU"
        capabilities = Capabilities(
            live_sizes=True,
            kind="cpu" if software else "gpu",
            # WebGPU tells neither of these.
            compute_units=16,
            lockstep=32,
            max_workgroup=min(256, limits["max-compute-invocations-per-workgroup"]),
            workgroup_memory=limits["max-compute-workgroup-storage-size"],
            max_groups=limits["max-compute-workgroups-per-dimension"],
            max_buffers=min(32, limits["max-storage-buffers-per-shader-stage"]),
            max_buffer_bytes=min(limits["max-storage-buffer-binding-size"], 2**31 - 16),
            max_iterations=65535 if software else 0,  # Older releases of lavapipe cut loops short there.
            vector_width=4,
            reassociates=True,  # WGSL's specification allows it.
        )
        return [DeviceInfo(name=info["device"], driver=info["description"] or "wgpu", capabilities=capabilities)]

    def lower(self, blueprint: Blueprint, device: DeviceInfo) -> bytes:
        return lower(blueprint).encode()

    def open(self, index: int) -> Runtime:
        from tileweld_webgpu.runtime import WebGPURuntime

        return WebGPURuntime(_adapter())


@hookimpl
def tileweld_backends() -> list[Backend]:
    return [WebGPUBackend()]
