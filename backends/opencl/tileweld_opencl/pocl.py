"""PoCL's wheel has LLVM 14, which calls a later CPU, such as AMD's Zen 5, "generic", and refuses to compile for it.

That PoCL has no setting for the name, so this replaces it in PoCL's own record of the device.
"""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

import pyopencl as cl

#: Each goes with the library of built-ins that PoCL picks for that feature. PoCL keeps a pointer to it.
_NAMES = {"avx512f": b"skylake-avx512", "avx2": b"haswell"}
#: PoCL 3.0's record is a little longer.
_RECORD_BYTES = 1024


def name_the_cpu(device: cl.Device) -> None:
    if not (device.version.endswith("x86_64-unknown-linux-gnu-generic") and device.driver_version.startswith("3.0")):
        return
    flags = Path("/proc/cpuinfo").read_text().split()
    if not (name := next((name for flag, name in _NAMES.items() if flag in flags), None)):
        return
    record = (ctypes.c_size_t * (_RECORD_BYTES // 8)).from_address(device.int_ptr)
    # Reading through this file makes a wrong address an error, and no crash.
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for at, word in enumerate(record):
            with suppress(OSError, OverflowError):
                if os.pread(memory.fileno(), 8, word) == b"generic\0":
                    record[at] = ctypes.c_void_p.from_buffer(ctypes.c_char_p(name)).value or word
                    return
