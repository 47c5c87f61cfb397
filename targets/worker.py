"""Compiles workloads with one target's driver, in a process of its own, and tells of each step in a line of JSON."""

import json
import os
import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tileweld as tw
from targets.catalog import TARGETS, Target
from targets.compilers import COMPILERS
from targets.workloads import workloads
from tileweld.plugin import Backend, Blueprint, Bytes, DeviceInfo, Launch, Runtime, Signature


def tell(event: str, **facts: Any) -> None:
    print("\n" + json.dumps({"event": event, **facts}), flush=True)


@dataclass
class Compiled:
    name: str
    instructions: int
    spills: int
    seconds: float
    launched: bool = False


def _processor_seconds() -> float:
    """Unlike the clock's, these don't grow with the machine's load."""
    return time.thread_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


class Compiling(Backend):
    """Builds each kernel once, with the real compiler, and runs none."""

    name = "compiling"

    def __init__(self, target: Target) -> None:
        self._compiler = COMPILERS[target.compiler](target)
        self._names: dict[bytes, str] = {}
        self._built: dict[bytes, Compiled] = {}

    def devices(self) -> list[DeviceInfo]:
        return [self._compiler.device]

    def lower(self, blueprint: Blueprint, device: DeviceInfo) -> bytes:
        code = self._compiler.backend.lower(blueprint, device)
        self._names[code] = blueprint.name
        return code

    def source(self, code: bytes) -> str:
        return self._compiler.backend.source(code)

    def open(self, index: int) -> Runtime:
        return _Idle(self)

    def build(self, code: bytes, signature: Signature) -> Compiled:
        if (plain := self._compiler.plain(code)) not in self._built:
            name, start = self._names[code], _processor_seconds()
            tell("building", name=name)
            self._built[plain] = Compiled(name, *self._compiler.measure(code, signature), _processor_seconds() - start)
            tell("built", **vars(self._built[plain]))
        return self._built[plain]


class _Idle(Runtime):
    def __init__(self, backend: Compiling) -> None:
        self._backend = backend

    def allocate(self, size: int) -> Bytes:
        return np.zeros(size, np.uint8)

    def write(self, buffer: Bytes, data: Bytes) -> None:
        buffer[: len(data)] = data

    def read(self, buffer: Bytes, out: Bytes) -> None:
        out[:] = buffer[: len(out)]

    def build(self, code: bytes, signature: Signature, binary: bytes | None) -> Compiled:
        return self._backend.build(code, signature)

    def spills(self, kernel: Compiled) -> int:
        return kernel.spills

    def launch(self, launch: Launch) -> None:
        """Those that are built and never launched were given up for smaller ones."""
        if not launch.kernel.launched:
            launch.kernel.launched = True
            tell("launched", **vars(launch.kernel))


def main(target: Target, names: Sequence[str]) -> None:
    backend, known = Compiling(target), dict(workloads())
    device = tw.Device(backend, 0, backend.devices()[0])
    device._session().probed["access"] = True  # Nothing runs here, and the kernels that rely on it are the larger.
    tell("device", name=device.name, driver=device.driver)
    for name in names:
        tell("workload", name=name)
        try:
            known[name](device)
        except Exception as error:
            tell("failed", reason=f"{type(error).__name__}: {error}")
    os._exit(0)  # On its shim, v3dv crashes in destroying any device.


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]], sys.argv[2:])
