"""Digests of all that decides a kernel's code, apart from the kernel itself."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from tileweld._version import __version__
from tileweld.blueprint.capabilities import Capabilities
from tileweld.runtime.device import Device
from tileweld.runtime.selection import registry

_IMPORTED = time.time()
#: Files of this size are known by their size and date.
_LARGE = 16 << 20


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def describe(capabilities: Capabilities) -> dict[str, Any]:
    """Gives capabilities as JSON data that is the same in every process."""
    return json.loads(json.dumps(dataclasses.asdict(capabilities), default=sorted))


def toolchain(device: Device) -> str:
    """Changes with the device, its driver and capabilities, and the versions and source of all that compiles for it."""
    backend, plugins = device._backend, registry()
    authors = [*type(backend).__mro__, *plugins.rewriters, *(getattr(r, "func", r) for r in plugins.rewrites)]
    return digest(
        __version__,
        backend.name,
        backend.version,
        device.name,
        device.driver,
        _described(device.capabilities),
        len(plugins.rewrites),
        _sources(authors),
    )


def readers(package: str) -> str:
    """Changes with all that turns a file into a graph: Tileweld, plugins' converters, NumPy, and onnx or torch."""
    converters = {repr(key): getattr(each, "func", each) for key, each in registry().converters.items()}
    names = {key: getattr(each, "__qualname__", "") for key, each in converters.items()}
    return digest(__version__, np.__version__, package, _release(package), names, _sources(converters.values()))


@functools.cache
def _release(package: str) -> str:
    """Importing it to ask would take longer than the rest of a warm start."""
    with contextlib.suppress(OSError, ValueError):
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            folder = Path(spec.origin).parent
            installed = sorted(path.name for path in folder.parent.glob(f"{package}[-_]*.dist-info"))
            return digest(installed, [path.read_text("utf-8") for path in folder.glob("version.py")])
    return ""


def _sources(authors: Iterable[Any]) -> dict[str, str]:
    names = {author.__name__ if isinstance(author, ModuleType) else author.__module__ for author in authors}
    packages = ({name.partition(".")[0] for name in names} | {"tileweld"}) - sys.stdlib_module_names
    return {package: source_digest(package) for package in packages}


_described = functools.lru_cache(maxsize=64)(describe)


@functools.cache
def source_digest(package: str) -> str:
    """Hashes a package's files. Where they may not be the code that is running, the digest is this process's own."""
    module = sys.modules.get(package)
    roots = list(getattr(module, "__path__", ())) or [getattr(module, "__file__", None) or ""]
    state = hashlib.sha256()
    try:
        for root in roots:
            for path in _files(root) if os.path.isdir(root) else [root]:
                with open(path, "rb", buffering=0) as file:
                    status = os.fstat(file.fileno())
                    if _IMPORTED < status.st_mtime <= time.time() and path.endswith(".py"):
                        return os.urandom(16).hex()
                    name = path.removeprefix(root).replace(os.sep, "/")
                    state.update(os.fsencode(f"{name}\0{status.st_size}\0"))
                    state.update(file.read() if status.st_size < _LARGE else b"%d" % status.st_mtime)
    except OSError:
        return os.urandom(16).hex()
    return state.hexdigest()


def _files(root: str) -> Iterator[str]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if name != "__pycache__" and not name.startswith("."))
        yield from (os.path.join(folder, name) for name in sorted(names) if not name.startswith("."))
