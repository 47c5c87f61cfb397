"""What the compiler ends in, and the runtime starts from: an Executable and its weights. Both are plain data."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from tileweld.blueprint.ir import Signature
from tileweld.graph.tensor import Array


def padded(size: int) -> int:
    """The size of a buffer that holds `size` bytes."""
    return max(16, -(-size // 16) * 16)


class WeightLayout(Protocol):
    """How a kernel wants a constant to lie in memory. It is hashable."""

    def pack(self, array: Array) -> Array: ...

    def nbytes(self, shape: tuple[int, ...]) -> int: ...


class PackedWeight(NamedTuple):
    """Its bytes are made as it is loaded, one weight at a time, so the host never holds a model twice."""

    values: Array
    packing: WeightLayout


class Port(NamedTuple):
    """An input, an output, or the flag of a check."""

    #: For a check, its message.
    name: str
    shape: tuple[int, ...]
    stored: np.dtype
    #: Its type on the host.
    shown: np.dtype
    #: Bytes to transfer; 0 if it is empty, or is an input that no kernel reads.
    size: int


class Slot(NamedTuple):
    """The n-th buffer of its kind. The results are the outputs, then the checks, then the report.

    An "offset" is a buffer that holds its number.
    """

    kind: Literal["input", "result", "scratch", "weight", "offset"]
    number: int


@dataclass(frozen=True)
class Code:
    """A kernel as a backend lowered it."""

    #: A digest of all that decided it.
    key: str
    signature: Signature
    text: bytes


@dataclass(frozen=True)
class Dispatch:
    code: Code
    slots: tuple[Slot, ...]
    #: False if it may overlap the dispatches since the last one that waited.
    waits: bool
    #: For a profile: its name and operators, the sizes of all that it reads and writes, and its arithmetic.
    name: str
    ops: tuple[str, ...]
    bytes: int
    flops: int
    schedule: Any = None
    #: Whether its code came from the program cache, with no lowering.
    from_cache: bool = False


class Watch(NamedTuple):
    """A tensor that kernels round to float16, with one word of a run's report that tells how large it was."""

    label: str
    #: Names it among the sizes that runs have observed.
    fingerprint: str
    #: Whether the word tells of values that were too small, and not of those that were too large.
    underflow: bool


@dataclass(frozen=True)
class Memory:
    """Bytes of device memory that a Program needs."""

    #: Packed constants, which it may share with other Programs.
    weights: int
    #: The buffers that intermediates share.
    scratch: int
    #: One set of inputs and outputs.
    inputs: int
    outputs: int
    #: The most that inputs, intermediates and outputs take at one launch, for comparison.
    largest_live_set: int

    @property
    def total(self) -> int:
        return self.weights + self.scratch + self.inputs + self.outputs


@dataclass(frozen=True)
class Executable:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    checks: tuple[Port, ...]
    dispatches: tuple[Dispatch, ...]
    #: The size of each scratch buffer.
    scratch: tuple[int, ...]
    #: Which weights are equal, and so share a buffer, shows for certain only when they are loaded.
    memory: Memory
    watches: tuple[Watch, ...] = ()
    #: Pairs of an output and the input that it extends, in the same buffer, by their numbers.
    appends: tuple[tuple[int, int], ...] = ()

    @property
    def report(self) -> tuple[Port, ...]:
        """One port if anything is watched. Its buffer must start as zeros."""
        size, word = padded(4 * len(self.watches)) if self.watches else 0, np.dtype(np.uint32)
        return (Port("report", (size // 4,), word, word, size),) if size else ()
