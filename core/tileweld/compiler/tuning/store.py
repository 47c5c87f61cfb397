"""Tuning results: one small JSON file for each device and kernel. docs/cache-and-tuning.md gives the format.

A file each means that processes never merge their writes, and that damage costs one kernel's result.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tileweld.compiler.cache import cache_folder
from tileweld.compiler.fingerprint import digest
from tileweld.files import PARTIAL, atomic
from tileweld.runtime.device import Device

log = logging.getLogger("tileweld")

FORMAT = "tileweld-tuning"
VERSION = 1
RESULT_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.json")
SET_ASIDE = re.compile(RESULT_NAME.pattern + r"\.damaged-[0-9a-f]{8}")


@dataclass(frozen=True)
class TuningResult:
    #: The backend, name and compute units of the device. A driver update keeps its results.
    device: dict[str, Any]
    #: A digest of the kernel's body.
    key: str
    #: The kernel's name, for readers.
    kernel: str
    #: None if nothing beat the default, so that a later release's better default applies.
    schedule: dict[str, Any] | None
    seconds: float
    default_seconds: float
    #: The deepest mode that has run to its end or its budget; "off" after an interrupted one.
    mode: str
    #: Digests of the schedules that have been measured, so that a longer search can skip them.
    tried: list[str]

    @property
    def file_name(self) -> str:
        return _file_name(self.device, self.key)

    def encode(self) -> bytes:
        content = asdict(self)
        document = {"format": FORMAT, "version": VERSION, "checksum": digest(content), "result": content}
        return json.dumps(document, indent=1).encode() + b"\n"

    @staticmethod
    def decode(data: bytes, file_name: str) -> TuningResult | None:
        """Gives None unless `data` is a whole result of this version that belongs under `file_name`."""
        try:
            document = json.loads(data)
            content = document["result"]
            if (document["format"], document["version"], document["checksum"]) != (FORMAT, VERSION, digest(content)):
                return None
            result = TuningResult(**{field.name: content[field.name] for field in fields(TuningResult)})
            return result if result.file_name == file_name and RESULT_NAME.fullmatch(file_name) else None
        except (ValueError, KeyError, TypeError, RecursionError):
            return None


def identity(device: Device) -> dict[str, Any]:
    return {"backend": device.backend, "name": device.name, "compute_units": device.capabilities.compute_units}


def kernel_key(body_key: str) -> str:
    return digest(body_key)[:32]


def _file_name(device: dict[str, Any], key: str) -> str:
    return f"{digest(device)[:16]}-{key}.json"


class TuningStore:
    def __init__(self, root: Path | None = None) -> None:
        self.folder = (root or cache_folder()) / "tuning" / f"v{VERSION}"

    def find(self, device: Device, body_key: str) -> TuningResult | None:
        return self.load(_file_name(identity(device), kernel_key(body_key)))

    def load(self, file_name: str) -> TuningResult | None:
        path = self.folder / file_name
        try:
            result = TuningResult.decode(path.read_bytes(), file_name)
        except OSError:
            return None
        if result is None:
            with contextlib.suppress(OSError):
                self._set_aside(path)
        return result

    def write(self, result: TuningResult) -> None:
        self.folder.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / result.file_name
        with contextlib.suppress(FileNotFoundError):
            if TuningResult.decode(path.read_bytes(), path.name) is None:
                self._set_aside(path)
        with atomic(path) as file:
            file.write(result.encode())

    def files(self) -> list[Path]:
        """Lists what Tileweld wrote here, damaged and partial files included, and nothing else."""
        try:
            paths = sorted(self.folder.iterdir())
        except OSError:
            return []
        patterns = (RESULT_NAME, SET_ASIDE, PARTIAL)
        return [path for path in paths if any(pattern.fullmatch(path.name) for pattern in patterns) and path.is_file()]

    def results(self) -> Iterator[TuningResult]:
        for path in self.files():
            if RESULT_NAME.fullmatch(path.name) and (result := self.load(path.name)):
                yield result

    def _set_aside(self, path: Path) -> None:
        aside = path.rename(f"{path}.damaged-{os.urandom(4).hex()}")
        log.warning("A tuning result was damaged, and is set aside as %s. Tune again to replace it", aside)
