"""Tells whether a module's weights are still those that were uploaded.

For most that takes one bit (`marks.py`). Each call compares a storage in full if it refuses the mark (its memory is
NumPy's, shared, or a mapped file's), or if it has another holder, which could write behind PyTorch's back.
"""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch._C._dynamo.guards import TensorGuards

from tileweld.frontends.torch.arrays import bytes_of, to_array
from tileweld.frontends.torch.marks import is_marked, mark

Weights = Sequence[torch.Tensor]

_lock = threading.Lock()


class _Contents:
    """What a storage last held. There is one mark for all who watch the storage, so they share this too."""

    #: How often any storage has been found changed.
    edits = 0

    def __init__(self) -> None:
        self.version = 0
        self._address = 0
        #: It has a digest while it is marked, and otherwise a copy, which is quicker to compare.
        self._digest: bytes | None = None
        self.copy: bytearray | None = None

    def update(self, views: Weights) -> None:
        if self._digest is not None and is_marked(views[0]):
            return
        marked, data = mark(views), bytes_of(views[0])
        digest = hashlib.sha256(data.data).digest() if marked or self._digest is not None else None
        same = self.copy == data.data if self._digest is None else digest == self._digest
        if self._address != data.ctypes.data or not same:
            _Contents.edits += self.version > 0
            self.version, self._address, self.copy = self.version + 1, data.ctypes.data, None
        self._digest = digest if marked else None
        self.copy = None if marked else bytearray(data.data) if self.copy is None else self.copy


_contents: WeakKeyDictionary[torch.UntypedStorage, _Contents] = WeakKeyDictionary()


def _versions(weights: Weights) -> list[tuple[_Contents, int, int, Hashable]]:
    """For each weight: the contents of its storage, their version, its offset, and its layout."""
    views: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = defaultdict(dict)
    for weight in weights:
        views[weight.untyped_storage()][id(weight)] = weight
    for storage, own in views.items():
        _contents.setdefault(storage, _Contents()).update([*own.values()])
    found = (_contents[weight.untyped_storage()] for weight in weights)
    pairs = zip(found, weights, strict=True)
    return [(each, each.version, x.storage_offset(), (x.shape, x.stride(), x.dtype)) for each, x in pairs]


def _layout_guards(weights: Weights) -> TensorGuards:
    """Dynamo may skip its own for a parameter that is still the same object, though `t_()` or `.data` changed it."""
    sizes, strides = [[*x.shape] for x in weights], [[*x.stride()] for x in weights]
    return TensorGuards(*weights, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)


class Frozen:
    """Weights that the user has promised not to change."""

    def __init__(self, weights: Weights) -> None:
        #: They keep the storages alive, so that no others get their key.
        self.arrays = [*map(to_array, weights)]

    @staticmethod
    def key(weights: Weights) -> Hashable:
        return tuple(map(torch.Tensor.data_ptr, weights))

    def changed(self, weights: Weights) -> set[int]:
        """The positions of those that differ from the ones that it was made for."""
        pairs = enumerate(zip(self.arrays, weights, strict=True))
        return {at for at, (array, weight) in pairs if array.size and array.ctypes.data != weight.data_ptr()}

    def holds(self, weights: Weights) -> bool:
        """For weights with its key."""
        return True


class Watched(Frozen):
    def __init__(self, weights: Weights) -> None:
        with _lock:
            self._versions, self._edits = _versions(weights), _Contents.edits
        super().__init__(weights)
        self._layouts = _layout_guards(weights)
        #: Only a weight that is a part of its storage can move within it.
        self._parts = [at for at, x in enumerate(weights) if x.nbytes != x.untyped_storage().nbytes()]

    @property
    def compared_bytes(self) -> int:
        return sum(len(each.copy or b"") for each in {contents for contents, *_ in self._versions})

    @staticmethod
    def key(weights: Weights) -> Hashable:
        return tuple(map(torch.Tensor.untyped_storage, weights))

    def changed(self, weights: Weights) -> set[int]:
        with _lock:
            pairs = enumerate(zip(self._versions, _versions(weights), strict=True))
            if not (found := {at for at, (before, now) in pairs if before != now}):
                self._edits, self._layouts = _Contents.edits, _layout_guards(weights)
            return found

    def holds(self, weights: Weights) -> bool:
        with _lock:
            untouched = self._edits == _Contents.edits and all(map(is_marked, weights))
        untouched &= self._layouts.check(*weights)
        for at in self._parts:
            untouched &= weights[at].storage_offset() == self._versions[at][2]
        return untouched or not self.changed(weights)
