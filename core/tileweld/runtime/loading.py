"""Puts an Executable and its weights on a device, with all the buffers that don't change from run to run."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from tileweld.executable import Executable, PackedWeight, Slot
from tileweld.plugin.backend import Launch
from tileweld.runtime.feeds import as_bytes
from tileweld.runtime.session import Session, Weight

#: Each thread holds one packed weight on the host.
_MOST_THREADS = 8


def upload(session: Session, weights: Sequence[PackedWeight]) -> list[Weight]:
    """Packs them side by side. One task for each weight would swamp a graph of tiny constants."""
    count = min(_MOST_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(count, "tileweld") as pool:
        shares = [*pool.map(lambda first: [session.packed(*each) for each in weights[first::count]], range(count))]
    return [shares[number % count][number // count] for number in range(len(weights))]


class Loaded:
    def __init__(self, session: Session, executable: Executable, weights: Sequence[Weight]) -> None:
        self.session, self.executable, self.weights = session, executable, weights
        self._built = [session.kernel(dispatch.code) for dispatch in executable.dispatches]
        offsets = {slot for each in executable.dispatches for slot in each.slots if slot.kind == "offset"}
        self._constants = {slot: session.weight(as_bytes(np.array(slot.number, np.int32))) for slot in offsets}
        self._constants |= {Slot("weight", number): weight for number, weight in enumerate(weights)}
        self._buffers = {slot: constant.buffer for slot, constant in self._constants.items()}
        self._buffers |= {Slot("scratch", n): session.allocate(size) for n, size in enumerate(executable.scratch)}
        self.memory = replace(executable.memory, weights=sum(each.size for each in {*self._constants.values()}))

    def launches(self, external: Mapping[Slot, Any]) -> list[Launch]:
        """`external` gives the buffers of the inputs and the results."""
        bound = {**external, **self._buffers}
        return [
            Launch(built.handle, each.code.signature, tuple(bound[slot] for slot in each.slots), each.waits)
            for each, built in zip(self.executable.dispatches, self._built, strict=True)
        ]
