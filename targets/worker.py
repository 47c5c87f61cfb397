"""Compiles workloads with one target's driver, in a process of its own, and tells of each step in a line of JSON."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tileweld as tw
from targets.catalog import TARGETS, Target
from targets.drivers import ROOT
from targets.workloads import workloads
from tileweld.plugin import Blueprint, Bytes, DeviceInfo, Launch, Runtime, Signature
from tileweld_vulkan.adapters import adapters
from tileweld_vulkan.api import vk
from tileweld_vulkan.backends import DirectBackend
from tileweld_vulkan.spirv import without_names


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


class Compiling(DirectBackend):
    """Builds each kernel once, with the real compiler, and runs none."""

    def __init__(self, target: Target) -> None:
        self.target = target
        if target.metal:
            adapters()[0].driver_id = vk.VK_DRIVER_ID_MOLTENVK
        self._runtime = super().open(0)
        self._names: dict[bytes, str] = {}
        self._built: dict[bytes, Compiled] = {}

    def lower(self, blueprint: Blueprint, device: DeviceInfo) -> bytes:
        code = super().lower(blueprint, device)
        self._names[code] = blueprint.name
        return code

    def open(self, index: int) -> Runtime:
        return _Idle(self)

    def build(self, code: bytes, signature: Signature) -> Compiled:
        if (plain := without_names(code)) not in self._built:
            name, start = self._names[code], _processor_seconds()
            tell("building", name=name)
            instructions, spills = self._translate(plain) if self.target.metal else self._compile(code, signature)
            self._built[plain] = Compiled(name, instructions, spills, _processor_seconds() - start)
            tell("built", **vars(self._built[plain]))
        return self._built[plain]

    def _compile(self, code: bytes, signature: Signature) -> tuple[int, int]:
        kernel = self._runtime.build(code, signature, None)
        if not kernel.resource.statistics.instructions:
            raise RuntimeError("The driver gave no statistics, so spills would go unseen")
        return kernel.resource.statistics

    def _translate(self, code: bytes) -> tuple[int, int]:
        """Gives Metal's statements for instructions."""
        command = [*self.target.loader(), str(ROOT / "usr/bin/spirv-cross"), "--msl", "--msl-version", "20300", "-"]
        done = subprocess.run(command, input=code, capture_output=True)
        if done.returncode or b"optnone" in done.stdout:
            raise RuntimeError(done.stderr.decode() or "The kernel calls a function that Metal doesn't optimize")
        return done.stdout.count(b";"), 0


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
    tell("device", name=device.name, driver=device.driver)
    for name in names:
        tell("workload", name=name)
        try:
            known[name](device)
        except Exception as error:
            tell("failed", reason=f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]], sys.argv[2:])
