"""Buffers are NumPy arrays, and kernels are shared libraries. Nothing is queued: each call finishes its work."""

import _ctypes
import ctypes
import os
import shlex
import subprocess
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tileweld.plugin import BackendUnavailable, Bytes, DeviceError, Launch, Runtime, Signature

FLAGS = (
    *("-O2", "-shared", "-fPIC", "-fno-math-errno"),
    "-ffp-contract=off",  # A blueprint's add and mul round once each.
    "-fno-strict-aliasing",  # It reads one buffer as several types.
    "-fno-builtin-powf",  # GCC 12 vectorizes powf(x, 0.5) as a square root, which is wrong for -infinity.
)


def _compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def describe_compiler() -> str:
    try:
        version = subprocess.run([*_compiler(), "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise BackendUnavailable(f"no C compiler runs ({error})", "Install gcc or clang, or name one in CC") from None
    return " ".join([version.partition("\n")[0], *_compiler()[1:]])


def _compile(code: bytes, library: Path) -> None:
    command = [*_compiler(), *FLAGS, "-x", "c", "-", "-o", str(library), "-lm"]
    result = subprocess.run(command, input=code, capture_output=True, check=False)
    if result.returncode:
        raise DeviceError(f"the C compiler refused a kernel:\n{result.stderr.decode(errors='replace')}")


class Kernel:
    def __init__(self, path: Path) -> None:
        library = ctypes.CDLL(str(path))
        weakref.finalize(self, _ctypes.dlclose, library._handle).atexit = False
        self.binary = path.read_bytes()
        self.function = library.kernel
        self.function.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self.function.restype = None


class CRuntime(Runtime):
    parallel_builds = True

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.pool = ThreadPoolExecutor(threads)

    def allocate(self, size: int) -> Bytes:
        try:
            return np.empty(size, np.uint8)
        except MemoryError:
            raise DeviceError(f"out of memory for a buffer of {size:,} bytes. Use smaller tensors") from None

    def write(self, buffer: Bytes, data: Bytes) -> None:
        buffer[: len(data)] = data

    def read(self, buffer: Bytes, out: Bytes) -> None:
        out[:] = buffer[: len(out)]

    def build(self, code: bytes, signature: Signature, binary: bytes | None) -> Kernel:
        with tempfile.TemporaryDirectory(prefix="tileweld-c-") as folder:
            library = Path(folder, "kernel.so")
            if binary is not None:
                library.write_bytes(binary)
                try:
                    return Kernel(library)
                except OSError:
                    library.unlink()
            _compile(code, library)
            return Kernel(library)

    def binary(self, kernel: Kernel) -> bytes:
        return kernel.binary

    def launch(self, launch: Launch) -> None:
        pointers = (ctypes.c_void_p * len(launch.buffers))(*(buffer.ctypes.data for buffer in launch.buffers))
        groups = launch.signature.grid[0] * launch.signature.grid[1]
        share = -(-groups // self.threads)
        # ctypes lets go of the interpreter's lock, so the threads run side by side.
        starts = range(0, groups, share)
        list(self.pool.map(lambda first: launch.kernel.function(pointers, first, min(first + share, groups)), starts))

    def close(self) -> None:
        self.pool.shutdown()
