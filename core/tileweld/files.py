"""Writes files so that a reader sees the old contents or the new, and never a part."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

#: What a writer that was killed leaves behind.
PARTIAL = re.compile(r"\.tileweld-[0-9a-f]{16}\.partial")
#: Seconds between attempts to replace a file that is open.
_PAUSES = (0.001, 0.004, 0.015, 0.06, 0.2, 0.7)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while a reader or a virus scanner has either file open, which is seldom for long."""
    for pause in _PAUSES if sys.platform == "win32" else ():
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(pause)
    return os.replace(source, target)


@contextlib.contextmanager
def atomic(path: Path, *, durable: bool = True, private: bool = False) -> Iterator[BinaryIO]:
    """Without `durable`, a power cut may leave the file damaged, so its reader must check it.

    A `private` file is for its owner alone.
    """
    partial = path.parent / f".tileweld-{os.urandom(8).hex()}.partial"
    try:
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600 if private else 0o666)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
