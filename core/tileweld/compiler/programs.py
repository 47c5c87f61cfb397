"""The part of the program cache that holds whole Programs: their records, and their packed weights.

docs/cache-and-tuning.md gives the formats. No fault of the disk is an error here. It costs a recompile.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import struct
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tileweld.compiler import plain
from tileweld.compiler.cache import KernelCache
from tileweld.compiler.fingerprint import digest
from tileweld.compiler.observations import Observations
from tileweld.compiler.tuning.store import TuningResult, TuningStore
from tileweld.files import atomic

if TYPE_CHECKING:
    from tileweld.blueprint.capabilities import Capabilities
    from tileweld.executable import Executable
    from tileweld.plugin.backend import Bytes
    from tileweld.schedule import Schedule

MAGIC = b"TWRECORD"
VERSION = 1
_HEADER = struct.Struct("<8sI32s32s")


class Compiled(NamedTuple):
    """An Executable, and all that it was made from beside its graph."""

    executable: Executable
    #: The SHA-256 of each packed weight.
    weights: tuple[bytes, ...]
    #: By that digest, the weights that are too small for a file of their own.
    small: Mapping[bytes, bytes]
    #: As probing found them.
    capabilities: Capabilities
    schedules: tuple[Schedule, ...]
    #: Those of a general variant, encoded, since only specializing needs them.
    recipes: bytes
    #: As in `NotingStore`.
    tuning: Mapping[str, str]
    #: With float16: the name of the model's observations, and what they were.
    observations: str | None
    observed: dict[str, float]

    @property
    def is_current(self) -> bool:
        """Whether compiling now would meet the same tuning results and float16 decisions."""
        if self.observations is not None and Observations().load(self.observations) != self.observed:
            return False
        store = TuningStore()
        if not self.tuning:  # The tuner asks for nothing while there is no store.
            return not self.schedules or not store.folder.is_dir()
        return all(_state(store.load(name)) == state for name, state in self.tuning.items())


def _state(result: TuningResult | None) -> str:
    return "" if result is None else digest(asdict(result))


class NotingStore(TuningStore):
    def __init__(self, noted: Mapping[str, str]) -> None:
        super().__init__()
        #: By each file that was asked for or written: a digest of its result, which is empty if it had none.
        self.noted = dict(noted)

    def load(self, file_name: str) -> TuningResult | None:
        result = super().load(file_name)
        self.noted[file_name] = _state(result)
        return result

    def write(self, result: TuningResult) -> None:
        self.noted[result.file_name] = _state(result)
        super().write(result)


def _header(key: str, payload: bytes) -> bytes:
    return _HEADER.pack(MAGIC, VERSION, bytes.fromhex(key), hashlib.sha256(payload).digest())


def is_whole(name: str, data: bytes) -> bool:
    """Whether `data` is a record of this version or a weight, and belongs under that name."""
    key, _, kind = name.partition(".")
    if kind == "weight":
        return hashlib.sha256(data).hexdigest() == key
    return data[: _HEADER.size] == _header(key, data[_HEADER.size :])


class ProgramCache:
    def __init__(self, root: Path | None = None) -> None:
        self._kernels = KernelCache(root)
        self.folder = self._kernels.programs
        #: The most bytes that one Program may take, so that it leaves room for others.
        self.share = self._kernels.limit // 2

    def load(self, key: str) -> Any:
        """None unless there is a whole record for that key."""
        path = self.folder / f"{key}.record"
        with contextlib.suppress(OSError, plain.NotPlain):
            if is_whole(path.name, data := path.read_bytes()):
                _touch(path)
                return plain.decode(data[_HEADER.size :])
        return None

    def save(self, key: str, value: Any) -> None:
        with contextlib.suppress(OSError, plain.NotPlain):
            payload = plain.encode(value)
            self.write(f"{key}.record", _header(key, payload) + payload)

    def _weight_path(self, weight: bytes) -> Path:
        return self.folder / f"{weight.hex()}.weight"

    def has_weight(self, weight: bytes) -> bool:
        """It also counts as a use."""
        return _touch(path := self._weight_path(weight)) or os.path.isfile(path)

    def load_weight(self, weight: bytes) -> Bytes | None:
        """A damaged one is deleted, so that the next compile replaces it."""
        path = self._weight_path(weight)
        with contextlib.suppress(OSError):
            data = np.fromfile(path, np.uint8)
            if hashlib.sha256(data.data).digest() == weight:
                _touch(path)
                return data
            path.unlink()
        return None

    def save_weight(self, weight: bytes, data: Bytes) -> bool:
        try:
            if not self.has_weight(weight):
                self.write(self._weight_path(weight).name, data.data)
        except OSError:
            return False
        return True

    def write(self, name: str, data: bytes | memoryview) -> None:
        if len(data) > self.share:
            return
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with atomic(self.folder / name, durable=False, private=True) as file:
            file.write(data)
        self._kernels.count(len(data))


def _touch(path: Path) -> bool:
    """The least recently used go first."""
    try:
        os.utime(path)
    except OSError:
        return False
    return True
