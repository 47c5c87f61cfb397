"""The two backends. They import the Vulkan loader and Kompute only when asked for their devices."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING

from tileweld.plugin import Backend, BackendUnavailable, Blueprint, DeviceInfo, Runtime
from tileweld_vulkan.remedies import BUILD_KOMPUTE, install_driver
from tileweld_vulkan.spirv import SpirvDialect, disassemble, lower

if TYPE_CHECKING:
    from tileweld_vulkan.adapters import Adapter


@dataclass(frozen=True, kw_only=True)
class VulkanDeviceInfo(DeviceInfo):
    dialect: SpirvDialect = field(default_factory=SpirvDialect)


class _VulkanBackend(Backend):
    version = "1"

    def _describe(self, adapters: Sequence[Adapter], features: bool) -> Sequence[DeviceInfo]:
        return [
            VulkanDeviceInfo(
                name=adapter.name,
                # The program cache keeps the two modes' code apart by this, even where their capabilities are equal.
                driver=adapter.driver if features else f"{adapter.driver}, plain Vulkan 1.1",
                integrated=adapter.integrated,
                memory=adapter.heaps.size,
                capabilities=adapter.capabilities(features),
                dialect=adapter.dialect(features),
            )
            for adapter in adapters
        ]

    def lower(self, blueprint: Blueprint, device: DeviceInfo) -> bytes:
        return lower(blueprint, device.dialect if isinstance(device, VulkanDeviceInfo) else SpirvDialect())

    def source(self, code: bytes) -> str:
        return disassemble(code)


class DirectBackend(_VulkanBackend):
    name = "vulkan-direct"
    priority = 30

    def devices(self) -> Sequence[DeviceInfo]:
        return self._describe(_adapters(), features=True)

    def open(self, index: int) -> Runtime:
        adapter = _adapters()[index]
        from tileweld_vulkan.direct.driver import DirectDriver
        from tileweld_vulkan.runtime import QueuedRuntime

        return QueuedRuntime(DirectDriver(adapter), adapter)


class KomputeBackend(_VulkanBackend):
    name = "vulkan"
    priority = 10

    @cached_property
    def _features(self) -> bool:
        """Decided once, since a device must be opened with the features that its kernels were lowered for."""
        from tileweld_vulkan.kompute.driver import is_patched

        return is_patched(_import_kompute()) and os.environ.get("TILEWELD_VULKAN_FEATURES") != "0"

    def devices(self) -> Sequence[DeviceInfo]:
        return self._describe(_adapters(), self._features)

    def open(self, index: int) -> Runtime:
        adapter = _adapters()[index]
        from tileweld_vulkan.kompute import open_runtime

        return open_runtime(_import_kompute(), adapter, self._features)


def _adapters() -> Sequence[Adapter]:
    try:
        from tileweld_vulkan.adapters import adapters
    except ImportError as error:
        remedy = f"Run: {sys.executable} -m pip install vulkan"
        raise BackendUnavailable(f"The vulkan package can't be imported ({error})", remedy) from error
    except OSError as error:
        raise BackendUnavailable("The Vulkan loader is not installed", install_driver()) from error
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
