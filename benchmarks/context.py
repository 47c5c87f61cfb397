"""What the processes of one run share: its settings, its folder, and the lock under which they use the device."""

import fcntl
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.workloads import Network, Operator

#: NVIDIA's Vulkan and OpenCL drivers, Mesa, PoCL and pyopencl each keep compiled kernels.
NO_DRIVER_CACHES = {
    "__GL_SHADER_DISK_CACHE": "0",
    "CUDA_CACHE_DISABLE": "1",
    "MESA_SHADER_CACHE_DISABLE": "true",
    "POCL_KERNEL_CACHE": "0",
    "PYOPENCL_NO_CACHE": "1",
}
#: Where the same drivers keep them.
DRIVER_CACHE_FOLDERS = (
    "__GL_SHADER_DISK_CACHE_PATH",
    "CUDA_CACHE_PATH",
    "MESA_SHADER_CACHE_DIR",
    "POCL_CACHE_DIR",
    "XDG_CACHE_HOME",
)


@dataclass(frozen=True)
class Settings:
    folder: str
    tiny: bool
    #: How long to sample each figure.
    seconds: float
    #: For one workload on one engine, not counting waits for other processes.
    limit: float
    device: str | None = None
    #: For tuning one workload; None for the mode's own.
    budget: float | None = None
    #: Whether the parent keeps the GPU's clock up.
    clock_held: bool = False


class Unavailable(Exception):
    """An engine can't run here. That is no fault of the run."""


@contextmanager
def untimed() -> Iterator[None]:
    """Stops the worker's time limit."""
    left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, left)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Gives a name to write to, so that other processes see the file whole or not at all."""
    partial = path.with_name(f"{os.getpid()}-{path.name}")
    yield partial
    partial.replace(path)


class Context:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.folder = Path(settings.folder)
        #: Seconds for which this process has held the lock, and has waited for it.
        self.held = self.waited = 0.0
        self._holding = False
        self._parent = os.getppid()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Excludes every other process's timing and large transfers. The system frees the lock if its holder dies."""
        if self._holding:
            yield
            return
        with open(self.folder / "lock", "w") as lock:
            asked = time.monotonic()
            with untimed():
                fcntl.flock(lock, fcntl.LOCK_EX)
            self._holding, start = True, time.monotonic()
            self.waited += start - asked
            try:
                yield
            finally:
                self._holding = False
                self.held += time.monotonic() - start

    def reference_file(self, name: str) -> Path:
        return self.folder / f"{name}.npy"

    def failure_file(self, name: str) -> Path:
        """Says why a workload has no reference."""
        return self.folder / f"{name}.failed"

    def network_file(self, network: Network, suffix: str) -> Path:
        return self.folder / f"{network.architecture}{suffix}"

    def reference(self, workload: Operator | Network) -> np.ndarray:
        """Waits for the expected result. A network's files are there by then too."""
        path, failure = self.reference_file(workload.name), self.failure_file(workload.name)
        with untimed():
            while not path.exists():
                if failure.exists():
                    raise Unavailable(f"no reference: {failure.read_text()}")
                if os.getppid() != self._parent:
                    raise SystemExit("the run was killed")
                time.sleep(0.02)
        return np.load(path, mmap_mode="r")
