"""What `configure` chose, what `stats` counts, and the device's errors."""

import os
import threading
from collections import Counter
from dataclasses import dataclass, field

import torch

from tileweld.errors import InputError, LimitError, ModelError
from tileweld.runtime import Device
from tileweld.runtime.selection import select

NAME = "tileweld"
#: Held round every use of a storage's value, and of the record.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # The thread that holds it may not be among a child's.
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class Lacking(ModelError, NotImplementedError):
    """An operator would run on the CPU, and the user has forbidden that."""


class OutOfMemory(LimitError, torch.OutOfMemoryError):
    pass


class RunFailure(InputError, IndexError, RuntimeError):
    """A kernel met a value that PyTorch refuses. For an index, PyTorch raises either of those two types."""


@dataclass
class Settings:
    precision: str | None = None
    fallback: bool = True
    chosen: Device | None = None

    @property
    def device(self) -> Device:
        if self.chosen is None:
            self.chosen = select(None, None)
        return self.chosen


@dataclass
class Counts:
    compiles: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)


settings, counts = Settings(), Counts()
