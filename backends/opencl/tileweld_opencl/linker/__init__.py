"""A stand-in linker, so that the PoCL wheel runs on a machine that has no compiler.

The wheel holds a compiler but no linker. It ends each build by calling `ld` with GCC's libraries, and aborts the whole
process if that fails.
"""

import os
import platform
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_lock = threading.Lock()


def is_needed(pyopencl_folder: Path) -> bool:
    """Whether the wheel is installed, and the system's tools are not."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not (pyopencl_folder / ".libs/pocl.icd").exists():
        return False
    return not (shutil.which("ld") and shutil.which("gcc") and os.path.exists("/usr/include/stdlib.h"))


@contextmanager
def offered() -> Iterator[None]:
    """Shows PoCL's Clang the `ld` in this folder. Clang takes that only from the environment, which is put back."""
    with _lock:
        folders = [*filter(None, [os.environ.get("COMPILER_PATH")]), str(Path(__file__).parent)]
        wanted = {"TILEWELD_LINKER_PYTHON": sys.executable, "COMPILER_PATH": os.pathsep.join(folders)}
        before = {name: os.environ[name] for name in wanted if name in os.environ}
        try:
            os.environ.update(wanted)
            yield
        finally:
            for name in wanted:
                os.environ.pop(name, None)
            os.environ.update(before)
