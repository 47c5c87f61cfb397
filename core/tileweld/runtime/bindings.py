"""A Program's recordings: one for each set of buffers that its inputs and results lie in."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tileweld.errors import LimitError
from tileweld.executable import Port, Slot
from tileweld.plugin.backend import Recording, Transfer
from tileweld.runtime.loading import Loaded
from tileweld.runtime.session import Block, FreeBlocks, Session

#: Whether results go to the host, then each input's block: None if it comes from the host or isn't read.
Key = tuple[Any, ...]
#: Launches in all of a device's recordings. Each takes the host some kilobytes.
_USUAL_RECORDED = 2**17


@dataclass(slots=True, weakref_slot=True, eq=False)
class Binding:
    recording: Recording
    #: The results' blocks, where they stay on the device.
    results: tuple[Block, ...]
    #: When it last ran, counted in runs.
    used: int


class Bindings:
    """Hold the session's lock round every call."""

    def __init__(self, session: Session, loaded: Loaded, max_launches: int) -> None:
        self.session, self.loaded = session, loaded
        self._launches = sum(each.launches for each in loaded.executable.dispatches)
        if self._launches > max_launches:
            raise LimitError(
                f"A run needs {self._launches:,} launches, and {session.label} takes {max_launches:,}. "
                "Use shorter inputs, or another backend"
            )
        self._most_recorded = min(max_launches, _USUAL_RECORDED)
        self.capacity = max(8, min(256, 16384 // max(1, self._launches)))
        self.by_key: dict[Key, list[Binding]] = {}
        self._runs = 0
        loaded.workspace.recorders.add(self)

    def drop_recordings(self) -> None:
        self.by_key = {}

    def find(self, key: Key) -> Binding:
        """Finds a recording for these inputs whose results nobody holds any more, or makes one."""
        self._runs += 1
        for binding in self.by_key.get(key, ()):
            for block in binding.results:
                if block.owner() is not None:
                    break
            else:
                binding.used = self._runs
                return binding
        bindings = [(binding, other) for other, some in self.by_key.items() for binding in some]
        if len(bindings) >= self.capacity:
            oldest, other = min(bindings, key=lambda entry: entry[0].used)
            self.by_key[other].remove(oldest)
            if not self.by_key[other]:
                del self.by_key[other]
        del bindings
        binding = self._record(key)
        self.by_key.setdefault(key, []).append(binding)
        return binding

    def _record(self, key: Key) -> Binding:
        (to_host, *blocks), executable = key, self.loaded.executable
        self.session.make_room_to_record(self._launches, self._most_recorded)
        bound: dict[Slot, Any] = {}
        uploads, downloads, results, appends = [], [], [], dict(executable.appends)
        for number, (port, block) in enumerate(zip(executable.inputs, blocks, strict=True)):
            slot = Slot("input", number)
            bound[slot] = self._staged(slot, port) if block is None else block.buffer
            if block is None and port.size:
                uploads.append(Transfer(bound[slot], port.size))
        for number, port in enumerate(executable.outputs + executable.checks + executable.report):
            slot, home = Slot("result", number), appends.get(number)
            if to_host:
                bound[slot] = self._staged(slot, port) if home is None else bound[Slot("input", home)]
                if port.size:
                    downloads.append(Transfer(bound[slot], port.size))
            elif home is None:
                # Kernels only add to a report, so its block is in no pool for others to take.
                if port in executable.report:
                    results.append(Block(self._cleared(self.session.allocate(port.size), port), FreeBlocks()))
                else:
                    results.append(self.loaded.workspace.result(number, port.size))
                bound[slot] = results[-1].buffer
        recording = self.session.open().record(self.loaded.launches(bound), uploads, downloads)
        for block in results:
            block.release()  # A run claims them before it lets go of the lock, and a profile never does.
        binding = Binding(recording, tuple(results), self._runs)
        self.session.recorded[binding] = self._launches
        return binding

    def _staged(self, slot: Slot, port: Port) -> Any:
        """The buffer for an input that comes from the host, or a result that goes there."""
        is_new, buffer = slot not in self.loaded.workspace, self.loaded.workspace.buffer(slot, port.size)
        return self._cleared(buffer, port) if is_new and port in self.loaded.executable.report else buffer

    def _cleared(self, buffer: Any, report: Port) -> Any:
        self.session.open().write(buffer, np.zeros(report.size, np.uint8))
        return buffer
