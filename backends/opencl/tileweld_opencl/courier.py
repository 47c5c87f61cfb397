"""Hands commands to a thread in C, so that Python goes on while the driver takes its microseconds for each launch.

A thread in Python would need the GIL between launches. Where the machine has no C compiler, there is no courier.
"""

from __future__ import annotations

import ctypes
import logging
import subprocess
import tempfile
from array import array
from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import pyopencl as cl

from tileweld.plugin import Bytes, DeviceError
from tileweld_opencl import loader
from tileweld_opencl.launches import Call

log = logging.getLogger("tileweld")

#: In a command: a function, and nine arguments. Each command here that has an event takes that last.
_WORDS = 10
_FUNCTIONS = "clSetKernelArg", "clEnqueueNDRangeKernel", "clEnqueueWriteBuffer", "clEnqueueReadBuffer", "clFlush"


class _Counts(ctypes.Structure):
    _fields_ = (("sent", ctypes.c_uint64), ("done", ctypes.c_uint64), ("error", ctypes.c_int32))


@cache
def _library() -> Any:
    """It takes a tenth of a second to compile, so nothing is kept."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, path = Path(__file__).with_suffix(".c"), f"{folder}/courier.so"
            subprocess.run(
                ["cc", "-O1", "-shared", "-fPIC", "-pthread", source, "-o", path], check=True, capture_output=True
            )
            library: Any = ctypes.CDLL(path)
            library.courier_send = ctypes.PyDLL(path).courier_send  # It keeps the GIL.
    except (OSError, subprocess.CalledProcessError) as error:
        log.info("OpenCL's launches stay in the calling thread, because %s", error)
        return None
    library.courier_open.restype = ctypes.POINTER(_Counts)
    library.courier_wait.argtypes = ctypes.c_void_p, ctypes.c_uint64
    library.courier_send.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    return library


def _address(words: array[int]) -> int:
    return words.buffer_info()[0]


class Commands(NamedTuple):
    words: array[int]
    #: All that they point to.
    kept: Any


class Delivery:
    """Stands for the event of a list's last command. It holds the host's arrays, so keep it until that is over."""

    def __init__(self, courier: Courier, number: int, arrays: Sequence[Bytes]) -> None:
        self._courier, self._number, self._arrays = courier, number, arrays
        self.handle = array("Q", [0])
        self._event: cl.Event | None = None

    def wait(self) -> None:
        self._courier.wait(self._number)
        if handle := ctypes.c_ssize_t(self.handle[0]).value:
            self.handle[0] = 0  # First, or Ctrl-C could leave the event to be released twice.
            self._event = cl.Event.from_int_ptr(handle, retain=False)
        if self._event is not None:
            self._event.wait()


class Courier:
    """`wait` for it before any other use of the queue. A failure shows only then, so send only what is proven."""

    def __init__(self, queue: cl.CommandQueue, in_flight: deque[Any], counts: Any) -> None:
        """`in_flight` gets each delivery before the thread does, so that Ctrl-C frees none of its arrays."""
        self._owned_queue, self._in_flight = queue, in_flight
        self._library, self._queue, self._counts = _library(), queue.int_ptr, counts.contents
        self._handle = ctypes.addressof(self._counts)
        addresses = (ctypes.cast(loader.function(name), ctypes.c_void_p).value or 0 for name in _FUNCTIONS)
        self._bind, self._launch, self._write, self._read, flush = addresses
        self._flush = array("Q", [flush, self._queue, *[0] * 8])
        #: By number, the lists that the thread may still read.
        self._undone: deque[tuple[int, Any]] = deque()
        _open.add(self)

    @staticmethod
    def open(queue: cl.CommandQueue, in_flight: deque[Any]) -> Courier | None:
        is_possible = ctypes.sizeof(ctypes.c_void_p) == 8 and all(map(loader.function, _FUNCTIONS)) and _library()
        return Courier(queue, in_flight, counts) if is_possible and (counts := _library().courier_open()) else None

    @property
    def is_busy(self) -> bool:
        return bool(self._counts.done < self._counts.sent)

    def launches(self, calls: Sequence[Call], buffers: Sequence[Sequence[Any]], are_bound: bool) -> Commands:
        """Unless each call's kernel has its buffers already, that gets them just before its launch."""
        words, pointed = array("Q"), []
        for call, own in zip(calls, buffers, strict=True):
            handles = [] if are_bound else [buffer.memory.int_ptr for buffer in own]
            pointed.append(numbers := array("Q", [*call.size, *call.workgroup, *handles]))
            kernel, first = call.kernel.int_ptr, _address(numbers)
            for slot in range(len(handles)):
                words.extend([self._bind, kernel, slot, 8, first + 32 + 8 * slot, 0, 0, 0, 0, 0])
            words.extend([self._launch, self._queue, kernel, 2, 0, first, first + 16, 0, 0, 0])
        return Commands(words, (pointed, calls, buffers))

    def copies(self, buffers: Sequence[Any], arrays: Sequence[Bytes], to_host: bool) -> Commands:
        words, function = array("Q"), self._read if to_host else self._write
        for buffer, data in zip(buffers, arrays, strict=True):
            words.extend([function, self._queue, buffer.memory.int_ptr, 0, 0, data.size, data.ctypes.data, 0, 0, 0])
        return Commands(words, buffers)

    def send(self, parts: Sequence[Commands], arrays: Sequence[Bytes]) -> Delivery:
        words, counts = array("Q"), self._counts
        for part in parts:
            words += part.words
        self._in_flight.append(delivery := Delivery(self, counts.sent + 1, arrays))
        words[-1] = _address(delivery.handle)
        words += self._flush
        self._undone.append((counts.sent + 1, (words, parts)))
        self._library.courier_send(self._handle, _address(words), len(words) // _WORDS)
        self._forget()
        return delivery

    def wait(self, number: int | None = None) -> None:
        """Until the driver has the commands of that list, or of all."""
        counts = self._counts
        number = counts.sent if number is None else min(number, counts.sent)
        if counts.done < number:
            self._library.courier_wait(self._handle, number)
        self._forget()
        if counts.error:
            status = cast(Any, cl.status_code).to_string(counts.error, "%d")
            raise DeviceError(
                f"OpenCL failed while running a program: {status}. Close the device, and try another backend."
            )

    def _forget(self) -> None:
        while self._undone and self._undone[0][0] <= self._counts.done:
            self._undone.popleft()

    def close(self) -> None:
        self._counts = _Counts()
        self._library.courier_close(ctypes.c_void_p(self._handle))
        self._owned_queue.finish()
        _open.remove(self)


#: The collector must not free what a thread still reads.
_open: set[Courier] = set()
