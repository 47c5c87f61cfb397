"""Remembers what has been worked out from a constant, for as long as its memory lives. Constants never change."""

import functools
import mmap
import threading
from collections.abc import Hashable
from typing import Any
from weakref import ref

import numpy as np

#: By the identity of the array that owns the memory.
_owners: dict[int, tuple[object, dict[Hashable, dict[Any, Any]]]] = {}
_lock = threading.Lock()


def notes_on(values: np.ndarray) -> dict[Any, Any]:
    """The same dict for each view of the same elements, however often a compile makes that view anew."""
    owner = values
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    with _lock:
        if id(owner) not in _owners:
            _owners[id(owner)] = ref(owner, functools.partial(_owners.pop, id(owner))), {}
        return _owners[id(owner)][1].setdefault((values.ctypes.data, values.shape, values.strides, values.dtype), {})


def borrowed(values: np.ndarray) -> np.ndarray:
    """A view with notes of its own, since the owner may change the memory once the view is gone."""
    return np.lib.stride_tricks.as_strided(values, writeable=False)


def page_out(values: np.ndarray) -> None:
    """If they lie in a file that is mapped for reading, the process gives up its pages until it reads them again."""
    owner: Any = values
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED") and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)
