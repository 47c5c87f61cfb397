"""Enqueues a fixed list of kernels, with as little of the host's time as possible.

pyopencl asks for an event with every launch, which makes one a quarter dearer. Where the loader can be reached, only
the last launch goes through pyopencl, and the others ask for none.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import pyopencl as cl

from tileweld_opencl import loader
from tileweld_opencl.command_buffers import KhrCommandBuffer


class Call(NamedTuple):
    """A kernel whose arguments are set, with its global and local sizes."""

    kernel: cl.Kernel
    size: tuple[int, int]
    workgroup: tuple[int, int]


class Enqueuer:
    def __init__(self, queue: cl.CommandQueue, calls: Sequence[Call], command_buffers: bool = False) -> None:
        self._queue, self._calls = queue, calls
        self._recorded: KhrCommandBuffer | None = None
        if command_buffers and len(calls) > 1:
            with suppress(LookupError):
                self._recorded = KhrCommandBuffer(queue, calls)
        # Giving up the GIL would let any busy thread stall a run, for 5 ms a kernel.
        self._enqueue = loader.function("clEnqueueNDRangeKernel", keep_gil=True)
        # ctypes passes these as they are, where it would convert a pointer or an array anew on every call.
        handle = ctypes.c_void_p.from_param

        def pair(*sizes: int) -> object:
            return ctypes.byref((ctypes.c_size_t * 2)(*sizes))

        self._arguments = [
            (handle(queue.int_ptr), handle(kernel.int_ptr), 2, None, pair(*size), pair(*workgroup), 0, None, None)
            for kernel, size, workgroup in calls[:-1]
        ]

    def __call__(self) -> cl.Event | None:
        """Gives the last launch's event, if there is a launch."""
        if self._recorded and (event := self._recorded.replay()) is not None:
            return event
        done, last = 0, None
        if enqueue := self._enqueue:
            for arguments in self._arguments:
                if enqueue(*arguments):
                    break  # Nothing was queued, so pyopencl tries the same launch, and raises its error.
                done += 1
        for call in self._calls[done:]:
            last = cl.enqueue_nd_range_kernel(self._queue, *call)
        return last
