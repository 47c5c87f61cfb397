"""The cache folder as a whole: its size, clearing it, and carrying it to another machine in one file."""

from __future__ import annotations

import contextlib
import json
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tileweld._version import __version__
from tileweld.compiler import observations
from tileweld.compiler.cache import ENTRY_NAME, PROGRAM_NAME, Entry, KernelCache
from tileweld.compiler.observations import Observations
from tileweld.compiler.programs import ProgramCache, is_whole
from tileweld.compiler.tuning.search import depth
from tileweld.compiler.tuning.store import RESULT_NAME, TuningResult, TuningStore
from tileweld.errors import TileweldError

FORMAT = "tileweld-cache"
VERSION = 1
_MAX_JSON = 1 << 22
_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError)


@dataclass
class Count:
    kernels: int = 0
    tuning_results: int = 0
    #: Left out: damaged, too large, or not Tileweld's.
    skipped: int = 0
    #: Of the records and the weights that let a model start without compiling.
    program_bytes: int = 0


def clear(root: Path, *, tuning: bool) -> Count:
    """Deletes files by their names' patterns, never a tree, since the folder may hold other things."""
    cache, store, count = KernelCache(root), TuningStore(root), Count()
    for path, _ in cache.files():
        path.unlink(missing_ok=True)
        count.kernels += bool(ENTRY_NAME.fullmatch(path.name))
    for path, status in cache.program_files():
        path.unlink(missing_ok=True)
        count.program_bytes += status.st_size
    for path in store.files() if tuning else ():
        path.unlink(missing_ok=True)
        count.tuning_results += bool(RESULT_NAME.fullmatch(path.name))
    for path in (observed := Observations(root)).files():
        path.unlink(missing_ok=True)
    for folder in (observed.folder, cache.folder, cache.programs, store.folder, store.folder.parent):
        with contextlib.suppress(OSError):
            folder.rmdir()
    return count


def export_archive(root: Path, target: BinaryIO, programs: bool = True) -> Count:
    count = Count()
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", json.dumps({"format": FORMAT, "version": VERSION, "tileweld": __version__}))
        cache = KernelCache(root)
        for path in sorted(path for path, _ in cache.files() if ENTRY_NAME.fullmatch(path.name)):
            if entry := cache.load(path.stem):
                archive.writestr(f"kernels/{path.name}", entry.encode())
                count.kernels += 1
            else:
                count.skipped += 1
        for path, _ in sorted(cache.program_files()) if programs else ():
            if PROGRAM_NAME.fullmatch(path.name):
                _export_program_file(archive, path, count)
        for result in TuningStore(root).results():
            archive.writestr(f"tuning/{result.file_name}", result.encode())
            count.tuning_results += 1
        for path in Observations(root).files():
            archive.writestr(f"ranges/{path.name}", path.read_bytes())
    return count


def _export_program_file(archive: zipfile.ZipFile, path: Path, count: Count) -> None:
    try:
        data = path.read_bytes()
    except OSError:
        data = b""
    if not is_whole(path.name, data):
        count.skipped += 1
        return
    # Weights hardly compress.
    archive.writestr(f"programs/{path.name}", data, zipfile.ZIP_STORED if path.suffix == ".weight" else None)
    count.program_bytes += len(data)


def import_archive(root: Path, source: Path) -> tuple[Count, str]:
    """Adds an archive's whole entries to the cache. Also gives the version of Tileweld that wrote it."""
    foreign = TileweldError(
        f"{source} is damaged, or is no Tileweld cache archive. Make one with `tileweld cache export`"
    )
    try:
        archive = zipfile.ZipFile(source)
    except _UNREADABLE:
        raise foreign from None
    with archive:
        try:
            manifest = json.loads(_read(archive, archive.getinfo("manifest.json"), _MAX_JSON))
            kind, version, writer = manifest["format"], manifest["version"], str(manifest["tileweld"])
        except (KeyError, TypeError, ValueError):
            raise foreign from None
        if kind != FORMAT:
            raise foreign
        if version != VERSION:
            raise TileweldError(f"{source} has format version {version}, and this reads {VERSION}. Upgrade Tileweld")
        cache, store, count = KernelCache(root), TuningStore(root), Count()
        programs = ProgramCache(root)
        for member in archive.infolist():
            # A member's name is only ever matched, and never used as a path.
            folder, _, name = member.filename.partition("/")
            if member.filename == "manifest.json" or member.is_dir():
                continue
            if folder == "kernels" and ENTRY_NAME.fullmatch(name):
                if entry := Entry.decode(_read(archive, member, cache.limit), name.partition(".")[0]):
                    cache.write(entry)
                    count.kernels += 1
                    continue
            elif folder == "programs" and PROGRAM_NAME.fullmatch(name):
                if is_whole(name, data := _read(archive, member, programs.share)):
                    programs.write(name, data)
                    count.program_bytes += len(data)
                    continue
            elif folder == "tuning" and (result := TuningResult.decode(_read(archive, member, _MAX_JSON), name)):
                own = store.load(name)
                if own is None or _effort(own) <= _effort(result):
                    store.write(result)
                count.tuning_results += 1
                continue
            elif (
                folder == "ranges"
                and observations.NAME.fullmatch(name)
                and (sizes := observations.decode(_read(archive, member, _MAX_JSON)))
            ):
                Observations(root).write(name, sizes)
                continue
            count.skipped += 1
    return count, writer


def _effort(result: TuningResult) -> tuple[int, int]:
    return len(result.tried), depth(result.mode)


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, limit: int) -> bytes:
    try:
        with archive.open(member) as file:
            return file.read(member.file_size) if member.file_size <= limit else b""
    except _UNREADABLE:
        return b""
