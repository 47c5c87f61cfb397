"""Tells whether a module's weights are still those that were uploaded, in a few microseconds for each hundred."""

import operator
from collections.abc import Sequence

import numpy as np
import torch

from tileweld.frontends.torch.arrays import to_array

#: The bytes of all the weights that each call compares, and the least for each one.
_SAMPLE, _LEAST = 2**16, 64
_version = operator.attrgetter("_version")


def addresses(weights: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.data_ptr, weights))


class Watch:
    """It keeps the weights' memory alive, so that no others get their addresses.

    PyTorch counts the edits of a tensor, but not those through `.data` or NumPy, nor any of an inference tensor.
    A sample of the bytes shows those.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.arrays = [*map(to_array, weights)]
        self.addresses = addresses(weights)
        self._counted = [not each.is_inference() for each in weights]
        self._all_counted = all(self._counted)
        self._versions = self._versions_of(weights)
        self._pieces: list[memoryview] = []
        self._owners: list[int] = []
        share = _SAMPLE
        for left, at in enumerate(sorted(range(len(weights)), key=lambda at: self.arrays[at].nbytes), -len(weights)):
            data, length = self.arrays[at].ravel("K").view(np.uint8).data, max(share // -left, _LEAST)
            if len(weights) > _SAMPLE // 1024 and len(data) > _LEAST:
                length = _LEAST
            middle = len(data) // 128 * 64
            pieces = [data] if len(data) <= length else [data[: length // 2], data[middle : middle + length // 2]]
            self._pieces += pieces
            self._owners += [at] * len(pieces)
            share -= sum(map(len, pieces))
        self._sample = b"".join(self._pieces)

    def _versions_of(self, weights: Sequence[torch.Tensor]) -> list[int]:
        if self._all_counted:
            return list(map(_version, weights))
        return [each._version if counted else 0 for each, counted in zip(weights, self._counted, strict=True)]

    def holds(self, weights: Sequence[torch.Tensor]) -> bool:
        """For weights at its `addresses`."""
        return self._versions_of(weights) == self._versions and b"".join(self._pieces) == self._sample

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        marks = zip(self.addresses, addresses(weights), self._versions, self._versions_of(weights), strict=True)
        found, start = {at for at, (was, now, old, new) in enumerate(marks) if (was, old) != (now, new)}, 0
        for at, piece in zip(self._owners, self._pieces, strict=True):
            if at not in found and piece != self._sample[start : start + len(piece)]:
                found.add(at)
            start += len(piece)
        return found
