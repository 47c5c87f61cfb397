"""Tileweld's Vulkan backends: one lowering to SPIR-V, run by Kompute (`vulkan`) or by the API (`vulkan-direct`)."""

from tileweld.plugin import Backend, hookimpl
from tileweld_vulkan.backends import DirectBackend, KomputeBackend

TILEWELD_INTERFACE = 2

__all__ = ["tileweld_backends"]


@hookimpl
def tileweld_backends() -> list[Backend]:
    return [KomputeBackend(), DirectBackend()]
