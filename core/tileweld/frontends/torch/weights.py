"""Tells whether a module's weights are still those that were uploaded."""

import operator
from collections.abc import Sequence

import numpy as np
import torch

from tileweld.frontends.torch.arrays import to_array

#: The bytes that each call compares: of a few weights in all, and of each one among more.
_FEW, _SAMPLE, _LEAST = 64, 2**16, 64
_version = operator.attrgetter("_version")


def addresses(weights: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.data_ptr, weights))


def _middle(array: np.ndarray, length: int) -> memoryview:
    """An embedding's first row may be all zeros."""
    data = array.ravel("K").view(np.uint8).data
    return data[max(len(data) - length, 0) // 128 * 64 :][:length]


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
        length = _SAMPLE // len(weights) if 0 < len(weights) <= _FEW else _LEAST
        self._pieces = [_middle(array, length) for array in self.arrays]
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
        for at, piece in enumerate(self._pieces):
            if at not in found and piece != self._sample[start : start + len(piece)]:
                found.add(at)
            start += len(piece)
        return found
