"""The bytes of a model and of its external data. Reading and hashing them needs neither onnx nor PyTorch."""

from __future__ import annotations

import hashlib
import os
import stat
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tileweld.errors import ModelError

LFS_POINTER = b"version https://git-lfs"
#: So many bytes are hashed by one thread.
_CHUNK = 4 << 20


class Piece(NamedTuple):
    """Where a tensor keeps its data."""

    location: str
    offset: int
    size: int


class Contents:
    """They are read once, and kept. So the model is the one that was hashed, whatever then becomes of its files."""

    def __init__(self, data: bytes, path: Path | None) -> None:
        self.data, self.path, self.size = data, path, len(data)
        self.digest = _digest([data])
        #: The external data that has been read.
        self.pieces: dict[Piece, bytes] = {}

    @staticmethod
    def of(source: Path | bytes, most: int) -> Contents | None:
        """None for more than `most` bytes, and for a path that is no readable file."""
        if isinstance(source, bytes):
            return Contents(source, None) if len(source) <= most else None
        try:
            status = source.stat()
            is_suitable = stat.S_ISREG(status.st_mode) and status.st_size <= min(most, 2**31 - 1)
            return Contents(source.read_bytes(), source) if is_suitable else None
        except (OSError, ValueError):
            return None

    def piece(self, piece: Piece, tensor: str = "") -> bytes:
        if piece not in self.pieces:
            self.pieces[piece] = read_piece(self.path, piece, tensor)
        return self.pieces[piece]

    def external_digest(self, pieces: Sequence[Piece]) -> str:
        with ThreadPoolExecutor(os.cpu_count(), "tileweld") as pool:
            return _digest(pool.map(self.piece, pieces))


def _digest(parts: Iterable[bytes]) -> str:
    chunks = [memoryview(part)[at : at + _CHUNK] for part in parts for at in range(0, len(part), _CHUNK)]
    with ThreadPoolExecutor(os.cpu_count(), "tileweld") as pool:
        hashes = pool.map(hashlib.sha256, chunks) if sum(map(len, chunks)) > _CHUNK else map(hashlib.sha256, chunks)
        return hashlib.sha256(b"".join(each.digest() for each in hashes)).hexdigest()


def read_piece(source: Path | None, piece: Piece, tensor: str) -> bytes:
    """`source` is the model's path."""
    location, offset, size = piece
    what = f"Tensor {tensor!r} keeps its data in {location!r}"
    if source is None:
        raise ModelError(f"{what}, and a model in memory has no folder. Pass the model's path instead")
    folder = Path(os.path.realpath(source.parent))
    path = Path(os.path.realpath(folder / location))
    # A download cache links both the model and its data into one other folder.
    allowed = (folder, Path(os.path.realpath(source)).parent)
    escapes = os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] == ("..",)
    if escapes or not any(map(path.is_relative_to, allowed)):
        raise ModelError(f"{what}, which is outside the model's folder. Export the model with its data beside it")
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise ModelError(f"{what}, which is not a file. Put the data file beside the model")
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ModelError(f"{what}, which is a Git LFS pointer. Fetch the data with `git lfs pull`")
            if offset + size > status.st_size:
                raise ModelError(f"{what}, which is truncated to {status.st_size:,} bytes. Download it again")
            file.seek(offset)
            return file.read(size)
    except OSError as error:
        problem = "is missing" if isinstance(error, FileNotFoundError) else f"can't be read ({error.strerror})"
        raise ModelError(f"{what}, which {problem}. Put that file beside the model") from None
