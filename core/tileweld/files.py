"""Writes files so that a reader sees the old contents or the new, and never a part."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

#: What a writer that was killed leaves behind.
PARTIAL = re.compile(r"\.tileweld-[0-9a-f]{16}\.partial")


@contextlib.contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Without `durable`, a power cut may leave the file damaged, so its reader must check it."""
    partial = path.parent / f".tileweld-{os.urandom(8).hex()}.partial"
    try:
        with partial.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise
