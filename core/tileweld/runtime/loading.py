"""An Executable on a device, with all the buffers that don't change from run to run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tileweld.executable import Executable, Slot
from tileweld.plugin.backend import Launch
from tileweld.runtime.feeds import as_bytes
from tileweld.runtime.report import Kernel
from tileweld.runtime.session import Session, Weight


class Loaded:
    def __init__(
        self, session: Session, executable: Executable, weights: Sequence[Weight], kernels: Sequence[Kernel] = ()
    ) -> None:
        self.executable, self.weights = executable, weights
        #: What users are told of each dispatch.
        self.kernels = list(kernels)
        self._built = [session.kernel(dispatch.code) for dispatch in executable.dispatches]
        self._buffers = {Slot("weight", n): weight.buffer for n, weight in enumerate(weights)}
        offsets = {slot for each in executable.dispatches for slot in each.slots if slot.kind == "offset"}
        self._offsets = {slot: session.weight(as_bytes(np.array(slot.number, np.int32))) for slot in offsets}
        self._buffers |= {slot: offset.buffer for slot, offset in self._offsets.items()}
        self._buffers |= {Slot("scratch", n): session.allocate(size) for n, size in enumerate(executable.scratch)}

    def launches(self, external: Mapping[Slot, Any]) -> list[Launch]:
        """`external` gives the buffers of the inputs and the results."""
        bound = {**external, **self._buffers}
        return [
            Launch(built.handle, each.code.signature, tuple(bound[slot] for slot in each.slots), each.waits)
            for each, built in zip(self.executable.dispatches, self._built, strict=True)
        ]
