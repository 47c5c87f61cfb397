"""The two backends. They import the Vulkan loader and Kompute only when asked for their devices."""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import TYPE_CHECKING

from tileweld.plugin import Backend, BackendUnavailable, Blueprint, DeviceInfo, Runtime
from tileweld_vulkan.remedies import BUILD_KOMPUTE
from tileweld_vulkan.spirv import Dialect, disassemble, lower

if TYPE_CHECKING:
    from tileweld_vulkan.adapters import Adapter


@dataclass(frozen=True, kw_only=True)
class VulkanDeviceInfo(DeviceInfo):
    dialect: Dialect = field(default_factory=Dialect)


class _VulkanBackend(Backend):
    version = "1"
    #: Whether the runtime can switch on optional device features.
    _features: bool

    def devices(self) -> Sequence[DeviceInfo]:
        return [
            VulkanDeviceInfo(
                name=adapter.name,
                driver=adapter.driver,
                memory=adapter.memory,
                capabilities=adapter.capabilities(self._features),
                dialect=adapter.dialect(self._features),
            )
            for adapter in _adapters()
        ]

    def lower(self, blueprint: Blueprint, device: DeviceInfo) -> bytes:
        return lower(blueprint, device.dialect if isinstance(device, VulkanDeviceInfo) else Dialect())

    def source(self, code: bytes) -> str:
        return disassemble(code)


class DirectBackend(_VulkanBackend):
    name = "vulkan-direct"
    priority = 30
    _features = True

    def open(self, index: int) -> Runtime:
        adapter = _adapters()[index]
        from tileweld_vulkan.direct.driver import DirectDriver
        from tileweld_vulkan.runtime import QueuedRuntime

        return QueuedRuntime(DirectDriver(adapter), adapter)


class KomputeBackend(_VulkanBackend):
    name = "vulkan"
    priority = 10
    _features = False

    def devices(self) -> Sequence[DeviceInfo]:
        devices = super().devices()
        _import_kompute()
        return devices

    def open(self, index: int) -> Runtime:
        adapter = _adapters()[index]
        from tileweld_vulkan.kompute import open_runtime

        return open_runtime(_import_kompute(), adapter)


def _adapters() -> Sequence[Adapter]:
    try:
        from tileweld_vulkan.adapters import adapters
    except ImportError as error:
        remedy = f"Run: {sys.executable} -m pip install vulkan"
        raise BackendUnavailable(f"The vulkan package can't be imported ({error})", remedy) from error
    except OSError as error:
        remedy = "Install it with a driver; on Debian or Ubuntu: sudo apt-get install libvulkan1 mesa-vulkan-drivers"
        raise BackendUnavailable("The Vulkan loader is not installed", remedy) from error
    return adapters()


def _import_kompute() -> ModuleType:
    # Importing kp calls logging.basicConfig(), which would disarm the application's own call. It does nothing while
    # the root logger has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        import kp
    except ImportError as error:
        raise BackendUnavailable(f"Kompute can't be imported ({error})", f"Build it: {BUILD_KOMPUTE}") from error
    finally:
        logging.root.removeHandler(placeholder)
    return kp
