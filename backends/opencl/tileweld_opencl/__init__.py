"""Tileweld's OpenCL backend: blueprints become OpenCL C, and pyopencl runs them."""

from collections.abc import Sequence

from tileweld.plugin import Backend, Blueprint, DeviceInfo, Runtime, hookimpl

TILEWELD_INTERFACE = 2


class OpenCLBackend(Backend):
    name = "opencl"
    version = "1"
    priority = 20

    def devices(self) -> Sequence[DeviceInfo]:
        from tileweld_opencl.devices import describe, find_devices

        return [describe(device) for device in find_devices()]

    def lower(self, blueprint: Blueprint, device: DeviceInfo) -> bytes:
        from tileweld_opencl.dialects import Dialect, OpenCLDeviceInfo
        from tileweld_opencl.lowering import lower

        return lower(blueprint, device.dialect if isinstance(device, OpenCLDeviceInfo) else Dialect()).encode()

    def open(self, index: int) -> Runtime:
        from tileweld_opencl.devices import find_devices

        device = find_devices()[index]
        from tileweld_opencl.runtime import OpenCLRuntime

        return OpenCLRuntime(device)


@hookimpl
def tileweld_backends() -> list[Backend]:
    return [OpenCLBackend()]
