"""The program cache: one checksummed file for each kernel. docs/cache-and-tuning.md gives the format.

No fault of the disk is an error here. It costs a recompile.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
import struct
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tileweld.blueprint.ir import Signature
from tileweld.errors import TileweldError
from tileweld.files import PARTIAL, atomic
from tileweld.graph import sizes

log = logging.getLogger("tileweld")

MAGIC = b"TWKERNEL"
VERSION = 1
DEFAULT_LIMIT = 1 << 30
ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.kernel")
PROGRAM_NAME = re.compile(r"[0-9a-f]{64}\.(?:record|weight)")
_HEADER = struct.Struct("<8sI32s")
_LENGTHS = struct.Struct("<III")
#: Seconds after which a partial file's writer is taken for dead.
_ABANDONED = 3600

Files = list[tuple[Path, os.stat_result]]


def cache_folder() -> Path:
    if chosen := os.environ.get("TILEWELD_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    import platformdirs

    return platformdirs.user_cache_path("tileweld", appauthor=False)


def cache_limit() -> int:
    text = os.environ.get("TILEWELD_CACHE_SIZE", "").strip()
    if not text:
        return DEFAULT_LIMIT
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMG])i?)?B?", text, re.IGNORECASE)):
        raise TileweldError(f"TILEWELD_CACHE_SIZE is {text!r}, which is no size. Give bytes, or a size such as 500M")
    return int(float(match[1]) * 1024 ** " KMG".index((match[2] or " ").upper()))


@dataclass(frozen=True)
class Entry:
    key: str
    signature: Signature
    code: bytes
    binary: bytes | None
    #: As in `Code`.
    groups: Any = None
    passes: Any = 1

    def encode(self) -> bytes:
        live = {"groups": sizes.to_json(self.groups), "passes": sizes.to_json(self.passes)}
        live = {} if live == {"groups": None, "passes": 1} else live
        facts = json.dumps({"key": self.key, "signature": asdict(self.signature), **live}).encode()
        binary = self.binary or b""
        payload = b"".join([_LENGTHS.pack(len(facts), len(self.code), len(binary)), facts, self.code, binary])
        return _HEADER.pack(MAGIC, VERSION, hashlib.sha256(payload).digest()) + payload

    @staticmethod
    def decode(data: bytes, key: str) -> Entry | None:
        """Gives None unless `data` is a whole entry of this version, written for `key`."""
        try:
            payload = data[_HEADER.size :]
            if _HEADER.unpack_from(data) != (MAGIC, VERSION, hashlib.sha256(payload).digest()):
                return None
            facts, code, binary = struct.unpack("{}s{}s{}s".format(*_LENGTHS.unpack_from(payload)), payload[12:])
            facts = json.loads(facts)
            fields: Any = {name: tuple(x) if type(x) is list else x for name, x in facts["signature"].items()}
            signature = Signature(**fields)
            live = sizes.from_json(facts.get("groups")), sizes.from_json(facts.get("passes", 1))
            return Entry(key, signature, code, binary or None, *live) if facts["key"] == key else None
        except (struct.error, ValueError, KeyError, TypeError, AttributeError):
            return None


class KernelCache:
    #: By folder, the bytes that this process may write before it looks at the folder's size again.
    _allowance: dict[Path, int] = {}  # noqa: RUF012
    _warned: set[Path] = set()  # noqa: RUF012
    _lock = threading.Lock()

    def __init__(self, root: Path | None = None) -> None:
        self.folder = (root or cache_folder()) / "kernels"
        #: Where `ProgramCache` writes. The two share the limit.
        self.programs = self.folder.with_name("programs")
        self.limit = cache_limit()

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.kernel"

    def load(self, key: str) -> Entry | None:
        try:
            entry = Entry.decode(self.path(key).read_bytes(), key)
        except OSError:
            return None
        if entry is not None:
            with contextlib.suppress(OSError):
                os.utime(self.path(key))  # The least recently used go first.
        return entry

    def save(self, entry: Entry) -> None:
        try:
            self.write(entry)
        except OSError as error:
            if self.folder not in self._warned:
                self._warned.add(self.folder)
                log.warning(
                    "Can't write to the program cache in %s (%s), so kernels will be compiled again next time. "
                    "Set TILEWELD_CACHE_DIR to a folder with room",
                    self.folder,
                    error.strerror or error,
                )

    def write(self, entry: Entry) -> None:
        data = entry.encode()
        if len(data) > self.limit:
            return
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        with atomic(self.path(entry.key), durable=False) as file:
            file.write(data)
        self.count(len(data))

    def count(self, written: int) -> None:
        with self._lock:
            left = min(self._allowance.get(self.folder, 0), self.limit // 16) - written
            self._allowance[self.folder] = left if left >= 0 else self.limit - self.trim()

    def files(self) -> Files:
        return _files(self.folder, ENTRY_NAME)

    def program_files(self) -> Files:
        return _files(self.programs, PROGRAM_NAME)

    def trim(self) -> int:
        """Gives the bytes left. Programs get the room that kernels leave, so that no weight displaces a kernel."""
        kernels = _trim(self.files(), self.limit)
        return kernels + _trim(self.program_files(), self.limit - kernels)


def _files(folder: Path, name: re.Pattern[str]) -> Files:
    """Lists what Tileweld wrote there, partial files included, and nothing else."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as items:
        for item in items:
            if name.fullmatch(item.name) or PARTIAL.fullmatch(item.name):
                with contextlib.suppress(OSError):
                    if item.is_file(follow_symlinks=False):
                        found.append((Path(item.path), item.stat()))
    return found


def _trim(files: Files, limit: int) -> int:
    """Deletes abandoned files, and the oldest entries if there are too many. Gives the bytes left."""
    size = sum(status.st_size for _, status in files)
    goal = limit if size <= limit else limit * 7 // 8
    now = time.time()
    for path, status in sorted(files, key=lambda file: file[1].st_mtime_ns):
        if now - status.st_mtime > _ABANDONED if PARTIAL.fullmatch(path.name) else size > goal:
            with contextlib.suppress(OSError):
                path.unlink(missing_ok=True)
                size -= status.st_size
    return size
