"""Turns NVIDIA's "binaries", which are only PTX, into machine code for the program cache.

Loading PTX assembles it again, at about 70 ms a kernel and one kernel at a time. The same driver's `libcuda` assembles
it once, and OpenCL loads the result in a millisecond. No document promises that, so it is tried on a kernel with known
results first. Where anything is missing or fails, the PTX stays.
"""

from __future__ import annotations

import ctypes
import re
import sys
import threading
import weakref
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any, cast

import numpy as np
import pyopencl as cl
from pyopencl import _cl

_PCI_BUS_ID, _INPUT_PTX, _TARGET, _ACCELERATED = 33, 1, 9, 0x10000
#: Making a context takes longer than a small compile, and those come in runs.
_LINGER_SECONDS = 5

_PROBE = """
kernel __attribute__((reqd_work_group_size(32, 1, 1))) void probe(global const uint *x, global uint *y) {
  local uint turned[32];
  const int own = get_local_id(0), first = (get_group_id(1) * 3 + get_group_id(0)) * 32;
  turned[31 - own] = x[first + own];
  barrier(CLK_LOCAL_MEM_FENCE);
  y[first + own] = turned[own] * 3;
}
"""


class _Unusable(Exception):
    pass


def _check(status: int) -> None:
    if status:
        raise _Unusable


class _Context:
    """The CUDA context that the assembler needs. It takes device memory, so it ends soon after its threads do."""

    def __init__(self, cuda: Any, bus: int) -> None:
        count, device, found, self.handle = c_int(), c_int(), c_int(), c_void_p()
        _check(cuda.cuInit(0) or cuda.cuDeviceGetCount(byref(count)))
        for number in range(count.value):
            _check(cuda.cuDeviceGet(byref(device), number))
            _check(cuda.cuDeviceGetAttribute(byref(found), _PCI_BUS_ID, device))
            if found.value == bus:
                _check(cuda.cuDevicePrimaryCtxRetain(byref(self.handle), device))
                weakref.finalize(self, cuda.cuDevicePrimaryCtxRelease_v2, device)
                return
        raise _Unusable


class Assembler:
    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context, self._device = context, device
        self._lock, self._thread = threading.Lock(), threading.local()
        self._cuda: Any = None
        self._works: bool | None = None

    def _is_usable(self) -> bool:
        with self._lock:
            if self._works is None:
                self._works = False
                with suppress(_Unusable, OSError, AttributeError, cl.Error):
                    self._cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
                    self._works = self._passes_probe()
            return self._works

    def finish(self, binary: bytes) -> bytes:
        with suppress(_Unusable):
            if binary.startswith(b"//") and self._is_usable():
                return self._assemble(binary.rstrip(b"\0") + b"\0")
        return binary

    def _assemble(self, ptx: bytes) -> bytes:
        cuda, state, code, size = self._cuda, c_void_p(), c_void_p(), c_size_t()
        if not hasattr(self._thread, "context"):
            self._thread.context = _Context(cuda, self._device.pci_bus_id_nv)
            holder = threading.Timer(_LINGER_SECONDS, id, [self._thread.context])
            holder.daemon = True
            holder.start()
        # Unless it is told, the linker takes the plain architecture, and refuses more than 48 KiB of workgroup memory.
        targets = [_ACCELERATED + int(each) for each in re.findall(rb"^\.target sm_(\d+)a", ptx, re.MULTILINE)]
        options, values = (c_int * 1)(_TARGET), (c_void_p * 1)(*targets)
        _check(cuda.cuCtxPushCurrent_v2(self._thread.context.handle))
        try:
            _check(cuda.cuLinkCreate_v2(len(targets), options, values, byref(state)))
            _check(cuda.cuLinkAddData_v2(state, _INPUT_PTX, ptx, c_size_t(len(ptx)), b"kernel", 0, None, None))
            _check(cuda.cuLinkComplete(state, byref(code), byref(size)))
            return ctypes.string_at(code, size.value)
        finally:
            if state:
                cuda.cuLinkDestroy(state)
            cuda.cuCtxPopCurrent_v2(byref(c_void_p()))

    def _passes_probe(self) -> bool:
        context, devices = self._context, [self._device]
        program = _cl._Program(context, _PROBE)
        program._build(b"", devices)
        code = self._assemble(cast(list[bytes], program.get_info(cl.program_info.BINARIES))[0])
        program = _cl._Program(context, devices, [code])
        program._build(b"", devices)

        (kernel,), queue = program.all_kernels(), cl.CommandQueue(context)
        x, y = np.arange(6 * 32, dtype=np.uint32).reshape(6, 32), np.zeros((6, 32), np.uint32)
        buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for array in (x, y)]
        for slot, buffer in enumerate(buffers):
            kernel.set_arg(slot, buffer)
        cl.enqueue_nd_range_kernel(queue, kernel, (3 * 32, 2), (32, 1))
        _cl._enqueue_read_buffer(queue, buffers[1], y, is_blocking=True)
        return bool(np.array_equal(y, x[:, ::-1] * 3))
