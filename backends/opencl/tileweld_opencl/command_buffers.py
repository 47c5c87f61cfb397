"""Replays a list of launches with one call, through cl_khr_command_buffer.

The extension is provisional, so this keeps to what all its versions agree on: each launch waits for the one before it,
and a buffer is never queued while it is pending.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import pyopencl as cl

from tileweld_opencl import loader


def _function(queue: cl.CommandQueue, name: str, result: Any = c_int) -> Any:
    if find := loader.function("clGetExtensionFunctionAddressForPlatform"):
        find.restype = c_void_p
        if address := find(c_void_p(queue.device.platform.int_ptr), name.encode()):
            return ctypes.CFUNCTYPE(result)(address)
    raise LookupError(name)


class KhrCommandBuffer:
    def __init__(self, queue: cl.CommandQueue, calls: Sequence[Any]) -> None:
        """Raises LookupError where the driver won't record these."""
        self._enqueue = _function(queue, "clEnqueueCommandBufferKHR")
        self._last: cl.Event | None = None
        release, add = _function(queue, "clReleaseCommandBufferKHR"), _function(queue, "clCommandNDRangeKernelKHR")
        create = _function(queue, "clCreateCommandBufferKHR", c_void_p)
        self._handle = c_void_p(create(1, byref(c_void_p(queue.int_ptr)), None, byref(c_int())))
        if not self._handle:
            raise LookupError("no command buffer")
        weakref.finalize(self, release, self._handle).atexit = False
        before: tuple[int, Any] = 0, None
        for kernel, size, workgroup in calls:
            sizes, point = [(c_size_t * 2)(*each) for each in (size, workgroup)], byref(c_uint())
            if add(self._handle, None, None, c_void_p(kernel.int_ptr), 2, None, *sizes, *before, point, None):
                raise LookupError("a launch wasn't recorded")
            before = 1, point
        if _function(queue, "clFinalizeCommandBufferKHR")(self._handle):
            raise LookupError("the command buffer wasn't finalized")

    def replay(self) -> cl.Event | None:
        """Gives None if it queued nothing."""
        if self._last is not None and self._last.command_execution_status > cl.command_execution_status.COMPLETE:
            return None
        if self._enqueue(0, None, self._handle, 0, None, byref(event := c_void_p())):
            return None
        self._last = cl.Event.from_int_ptr(ctypes.c_ssize_t(event.value or 0).value, retain=False)
        return self._last
