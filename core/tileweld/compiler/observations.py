"""The sizes of tensors that runs found outside float16's range: one small file for each device and model."""

from __future__ import annotations

import contextlib
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tileweld.compiler.cache import cache_folder
from tileweld.compiler.fingerprint import digest
from tileweld.compiler.tuning.store import identity
from tileweld.files import atomic
from tileweld.runtime import Device

if TYPE_CHECKING:
    from tileweld.fusion import Plan

log = logging.getLogger("tileweld")

FORMAT = "tileweld-ranges"
VERSION = 1
_PREFIX = "model-"
NAME = re.compile(rf"(?:{_PREFIX})?[0-9a-f]{{32}}\.json")


def decode(data: bytes) -> dict[str, float]:
    """Gives nothing for a file that is damaged. Runs then find the same tensors again."""
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
        document = json.loads(data)
        if (document["format"], document["version"], document["checksum"]) == (
            FORMAT,
            VERSION,
            digest(document["sizes"]),
        ):
            return {name: float(size) for name, size in document["sizes"].items()}
    return {}


def file_name(plan: Plan, device: Device) -> str:
    return f"{_PREFIX}{digest(identity(device), plan.fingerprint)[:32]}.json"


class Observations:
    def __init__(self, root: Path | None = None) -> None:
        self.folder = (root or cache_folder()) / "ranges"

    def load(self, name: str) -> dict[str, float]:
        """The sizes in a model's own file, and in every file whose name lacks the prefix.

        An earlier release wrote those. It named a file by the model's whole plan, which any new simplification changes.
        A tensor's fingerprint covers only what it is computed from, so it still matches, and no unrelated tensor does.
        """
        sizes: dict[str, float] = {}
        for path in self.files():
            if not path.name.startswith(_PREFIX):
                sizes |= self._read(path.name)
        return sizes | self._read(name)

    def _read(self, name: str) -> dict[str, float]:
        try:
            return decode((self.folder / name).read_bytes())
        except OSError:
            return {}

    def write(self, name: str, sizes: Mapping[str, float]) -> None:
        """Adds to those that the file has."""
        sizes = self._read(name) | dict(sizes)
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        with atomic(self.folder / name) as file:
            document = {"format": FORMAT, "version": VERSION, "checksum": digest(sizes), "sizes": sizes}
            file.write(json.dumps(document, indent=1).encode())

    def save(self, name: str, sizes: Mapping[str, float]) -> None:
        try:
            self.write(name, sizes)
        except OSError as error:
            log.warning(
                "Can't store which tensors must stay float32 in %s (%s), so the next process will find them again. "
                "Set TILEWELD_CACHE_DIR to a folder with room",
                self.folder,
                error.strerror or error,
            )

    def files(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*.json") if NAME.fullmatch(path.name) and path.is_file())
