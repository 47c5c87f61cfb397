"""Reads and writes tensor files: .npy, .npz and ONNX's .pb. Nothing is ever unpickled."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from tileweld.errors import InputError, TileweldError
from tileweld.files import atomic
from tileweld.graph.tensor import Array
from tileweld.runtime.feeds import as_array

if TYPE_CHECKING:
    from tileweld.frontends.common.source import TensorInfo

#: What begins so is meant as values, unless a file has that name.
_LITERAL = re.compile(r"\[.*|[-+.]*\d[-+.,\de ]*|true|false", re.IGNORECASE)
_DAMAGE = (ValueError, EOFError, SyntaxError, MemoryError, OverflowError, RuntimeError, TypeError)


def split_name(text: str, names: Collection[str]) -> tuple[str | None, str]:
    """Splits NAME=VALUE. A model's names, and a path, may hold "=" themselves."""
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, text[len(name) + 1 :]
    return None, text


def read_inputs(arguments: Sequence[str], names: Mapping[str, TensorInfo]) -> dict[str, Array]:
    """Reads each [NAME=]FILE or VALUE. A name that the model doesn't list is passed on: it may have a default there."""
    feeds: dict[str, Array] = {}
    listed = ", ".join(map(repr, names)) or "none"
    for argument in arguments:
        name, file = split_name(argument, names)
        if name is None and "=" in file and not Path(file).exists():
            name, _, file = file.partition("=")
        if not file:
            raise InputError(f"--input {argument} names no file. Write --input NAME=FILE")
        if _LITERAL.fullmatch(file) and not os.path.exists(file):
            info = next(iter(names.values())) if name is None and len(names) == 1 else names.get(name or "")
            found = {"": read_literal(file, info)}
        else:
            found = read_file(Path(file).expanduser())
        if name is None and len(found) == len(names) == 1:
            name = next(iter(names))
        if name is not None:
            if name not in found and len(found) != 1:
                held = ", ".join(map(repr, found)) or "no arrays"
                raise InputError(f"{file} has no array {name!r}: it holds {held}. Save the array under that name")
            found = {name: found[name] if name in found else next(iter(found.values()))}
        elif "" in found:
            raise InputError(f"{file} doesn't say which input it is. Write --input NAME={file}; the names are {listed}")
        if twice := found.keys() & feeds.keys():
            raise InputError(f"Input {min(twice)!r} is given twice. Give it once")
        feeds |= found
    return feeds


def read_literal(text: str, info: TensorInfo | None) -> Array:
    """Reads a number, a truth value or a list of them, in JSON. The input's type must be able to hold it."""
    try:
        values = as_array(json.loads(text.lower()), text)
    except (ValueError, InputError):
        raise InputError(f"{text} is neither a file nor a value. Write one such as 16000, 0.5, true or [1,2]") from None
    if info is None:
        return values
    if not values.shape and info.shape and all(size == 1 or not isinstance(size, int) for size in info.shape):
        values = values.reshape((1,) * len(info.shape))  # Exporters often give a scalar the shape [1].
    with np.errstate(all="ignore"):
        typed = values.astype(info.dtype)
    fits = np.isfinite(typed).all() if "float" in info.dtype.name else typed.tolist() == values.tolist()
    if not fits:
        raise InputError(f"Input {info.name!r} is {info.dtype}, which can't hold {text}. Give a value of that type")
    return typed


def read_file(path: Path) -> dict[str, Array]:
    """Gives a file's arrays by name, which is empty where the file has none. The contents decide the format."""
    try:
        with path.open("rb") as file:
            magic = file.read(6)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Give a .npy, .npz or .pb file") from None
    if magic == np.lib.format.MAGIC_PREFIX or magic.startswith(b"PK"):
        try:
            loaded = np.load(path, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"": loaded}
            with loaded:
                arrays = {name: loaded[name] for name in loaded.files}
        except (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
            if "allow_pickle" in str(error):
                raise InputError(f"{path} holds pickled objects, which are never loaded. Save plain arrays") from None
            raise InputError(f"{path} is damaged or cut short ({error}). Save it again") from None
        if all(isinstance(array, np.ndarray) for array in arrays.values()):
            return arrays
    elif magic == b"versio":
        raise InputError(f"{path} is a Git LFS pointer, not the tensor itself. Run `git lfs pull`")
    elif magic and path.suffix.lower() not in (".npy", ".npz") and not magic.startswith(b"\x80"):
        from tileweld.frontends.onnx.files import read_tensor

        return {"": read_tensor(path)}
    raise InputError(f"{path} is no .npy, .npz or .pb tensor file. Save the array with numpy.save")


def plan_outputs(arguments: Sequence[str], names: Collection[str]) -> dict[Path, list[str]]:
    """Checks each [NAME=]FILE before any work is done, and gives the outputs that each file will hold."""
    files: dict[Path, list[str]] = {}
    for argument in arguments:
        name, file = split_name(argument, names)
        if name is None and "=" in file.partition("/")[0]:
            listed = ", ".join(map(repr, names))
            raise TileweldError(f"There is no output {file.partition('=')[0]!r}. The outputs are {listed}")
        path = Path(file).expanduser()
        if path.suffix.lower() not in (".npy", ".npz", ".pb"):
            raise TileweldError(f"Can't tell the format of --output {argument}. End it with .npy, .npz or .pb")
        check_target(path)
        held = files[path] = list(dict.fromkeys([*files.get(path, ()), *(names if name is None else [name])]))
        if len(held) > 1 and path.suffix.lower() != ".npz":
            raise TileweldError(
                f"{path} can hold one tensor, but the outputs are {', '.join(map(repr, held))}. "
                "Use a .npz file, or write --output NAME=FILE"
            )
    return files


def check_target(path: Path) -> None:
    if not path.parent.is_dir():
        raise TileweldError(f"Can't write {path}: there is no folder {path.parent}. Create it first")
    if path.exists() and not path.is_file():
        raise TileweldError(f"Can't write {path}: it is not a regular file. Name another")


@contextlib.contextmanager
def writing(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Replaces a file that the user named, all at once, or the file that a link of that name points to."""
    check_target(path)
    try:
        with atomic(path.resolve(), private=private) as file:
            yield file
    except OSError as error:
        raise TileweldError(f"Can't write {path}: {error.strerror or error}. Choose another place") from None


def _in_numpys_types(array: Array) -> Array:
    """Its files have no name for bfloat16 and the like. float32 holds each of their values."""
    return array if hasattr(np, array.dtype.name) else array.astype(np.float32)


def write_file(path: Path, arrays: Mapping[str, Array]) -> None:
    with writing(path) as file:
        if path.suffix.lower() == ".npz":
            # numpy.savez would take an output called "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy".replace("\0", "\\0"), "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, _in_numpys_types(array), allow_pickle=False)
            return
        ((name, array),) = arrays.items()
        if path.suffix.lower() == ".npy":
            np.save(file, _in_numpys_types(array), allow_pickle=False)
        else:
            from onnx import numpy_helper

            file.write(numpy_helper.from_array(array, name).SerializeToString())
