"""A whole Tileweld backend: blueprints become C, which the system's compiler builds and the host's cores run."""

import os
import platform

from tileweld.plugin import OPTIONAL_FUNCTIONS, Backend, Blueprint, Capabilities, DeviceInfo, Runtime, hookimpl
from tileweld_c.lowering import lower
from tileweld_c.runtime import CRuntime, describe_compiler

TILEWELD_INTERFACE = 1


class CBackend(Backend):
    name = "c"
    version = "1.0"
    # `auto` should prefer any of the built-in backends.
    priority = -1

    def devices(self) -> list[DeviceInfo]:
        # The defaults are the least that a backend must run. Bytes, and the functions of math.h, come free with C.
        capabilities = Capabilities(
            live_sizes=True, compute_units=os.cpu_count() or 1, narrow_storage=True, functions=OPTIONAL_FUNCTIONS
        )
        return [DeviceInfo(name=f"{platform.machine()} host", driver=describe_compiler(), capabilities=capabilities)]

    def lower(self, blueprint: Blueprint, device: DeviceInfo) -> bytes:
        return lower(blueprint).encode()

    def open(self, index: int) -> Runtime:
        return CRuntime(threads=os.cpu_count() or 1)


@hookimpl
def tileweld_backends() -> list[Backend]:
    return [CBackend()]
