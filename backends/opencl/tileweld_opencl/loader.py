"""Calls the OpenCL loader directly, for the few things that cost too much time through pyopencl.

Each of them falls back on pyopencl, where the loader can't be reached and wherever a call fails.
"""

from __future__ import annotations

import ctypes
import sys
from contextlib import suppress
from functools import cache
from typing import Any

import pyopencl as cl
from pyopencl import _cl


@cache
def function(name: str, keep_gil: bool = False) -> Any:
    """The one that pyopencl calls: a preloaded one, such as Oclgrind's, or else its own loader's. It may be None."""
    for library in (None, _cl.__file__) if sys.platform == "linux" else ():
        with suppress(OSError, AttributeError):
            return (ctypes.PyDLL if keep_gil else ctypes.CDLL)(library)[name]
    return None


def load_drivers() -> None:
    """pyopencl would hold the GIL meanwhile, and so stop the thread that reads a model."""
    if count_platforms := function("clGetPlatformIDs"):
        count_platforms(0, None, ctypes.byref(ctypes.c_uint()))


def create_context(device: cl.Device) -> cl.Context:
    """It takes NVIDIA's driver up to two seconds, in which other threads can plan and lower."""
    if create := function("clCreateContext"):
        create.restype = ctypes.c_void_p
        # Given a platform, a loader needn't guess which driver the device belongs to.
        properties = (ctypes.c_ssize_t * 3)(cl.context_properties.PLATFORM, device.platform.int_ptr, 0)
        if handle := create(properties, 1, (ctypes.c_ssize_t * 1)(device.int_ptr), None, None, None):
            return cl.Context.from_int_ptr(ctypes.c_ssize_t(handle).value, retain=False)
    return cl.Context([device])
