"""The `vulkan` backend's runtimes: one for Kompute with kompute.patch, and a slow one for Kompute as it comes."""

from types import ModuleType

import numpy as np

from tileweld.plugin import BackendUnavailable, Runtime
from tileweld_vulkan.adapters import Adapter
from tileweld_vulkan.api import address, chain
from tileweld_vulkan.kompute.driver import KomputeDriver, is_patched, translated
from tileweld_vulkan.kompute.unpatched import UnpatchedRuntime
from tileweld_vulkan.remedies import BUILD_KOMPUTE
from tileweld_vulkan.runtime import QueuedRuntime


def open_runtime(kp: ModuleType, adapter: Adapter, features: bool) -> Runtime:
    patched, request = is_patched(kp), adapter.request(features)
    more = (request.api_version, address(chain(request.features))) if patched else ()
    with translated(f"opening {adapter.name}"):
        manager = kp.Manager(adapter.index, [adapter.queue_family], request.extensions, *more)
    # Kompute makes an instance of its own, which need not list the devices in the same order.
    if (opened := manager.get_device_properties()["device_name"].rstrip("\0")) != adapter.name:
        raise BackendUnavailable(f"Kompute opened {opened} in place of {adapter.name}", "Use the vulkan-direct backend")
    runtime: Runtime
    if patched:
        runtime = QueuedRuntime(KomputeDriver(kp, manager, adapter, features), adapter)
    else:
        runtime = UnpatchedRuntime(kp, manager)
    try:
        _check_round_trip(runtime)
    except BaseException:
        runtime.close()
        raise
    return runtime


def _check_round_trip(runtime: Runtime) -> None:
    """Under NumPy 2, a Kompute built with an old pybind11 silently repeats an array's first element."""
    sent, received = np.arange(1, 65, dtype=np.uint8), np.zeros(64, np.uint8)
    buffer = runtime.allocate(len(sent))
    runtime.write(buffer, sent)
    runtime.read(buffer, received)
    if not np.array_equal(sent, received):
        raise BackendUnavailable("This build of Kompute returns wrong data", f"Build it anew: {BUILD_KOMPUTE}")
