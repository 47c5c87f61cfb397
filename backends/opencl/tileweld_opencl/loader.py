"""Calls the OpenCL loader directly, for the few things that cost too much time through pyopencl.

Each of them falls back on pyopencl, where the loader can't be reached and wherever a call fails.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from typing import Any

import pyopencl as cl
from pyopencl import _cl

_DRIVERS = "OCL_ICD_FILENAMES"
_lock = threading.Lock()


@cache
def function(name: str, keep_gil: bool = False) -> Any:
    """The one that pyopencl calls: a preloaded one, such as Oclgrind's, or else its own loader's. It may be None."""
    for library in (None, _cl.__file__) if sys.platform == "linux" else ():
        with suppress(OSError, AttributeError):
            return (ctypes.PyDLL if keep_gil else ctypes.CDLL)(library)[name]
    return None


@cache
def load_drivers() -> None:
    """Has the loader find its drivers, which it does once in a process.

    The `cpu` extra's driver isn't registered with the system, so the loader is given its path meanwhile.
    pyopencl would hold the GIL throughout, and so stop the thread that reads a model.
    """
    if not (count_platforms := function("clGetPlatformIDs")):
        return
    with _lock, _also_loading(_cpu_driver()):
        count_platforms(0, None, ctypes.byref(ctypes.c_uint()))


def _cpu_driver() -> list[str]:
    """The library of the `cpu` extra, if that is installed."""
    files = (file for package in metadata.distributions(name="intel-opencl-rt") for file in package.files or ())
    return [os.path.realpath(file.locate()) for file in files if file.name == "libintelocl.so"][:1]


@contextmanager
def _also_loading(drivers: list[str]) -> Iterator[None]:
    """Adds to the loader's variable for further drivers, and puts it back afterwards."""
    before = os.environ.get(_DRIVERS, "")
    if drivers:
        os.environ[_DRIVERS] = os.pathsep.join(filter(None, [before, *drivers]))
    try:
        yield
    finally:
        if before:
            os.environ[_DRIVERS] = before
        else:
            os.environ.pop(_DRIVERS, None)


def create_context(device: cl.Device) -> cl.Context:
    """It takes NVIDIA's driver up to two seconds, in which other threads can plan and lower."""
    if create := function("clCreateContext"):
        create.restype = ctypes.c_void_p
        # Given a platform, a loader needn't guess which driver the device belongs to.
        properties = (ctypes.c_ssize_t * 3)(cl.context_properties.PLATFORM, device.platform.int_ptr, 0)
        if handle := create(properties, 1, (ctypes.c_ssize_t * 1)(device.int_ptr), None, None, None):
            return cl.Context.from_int_ptr(ctypes.c_ssize_t(handle).value, retain=False)
    return cl.Context([device])
