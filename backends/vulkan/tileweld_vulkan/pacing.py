"""Cuts a long run into submissions that end before a watchdog resets the GPU, as Windows does after 2 s.

A kernel's time is first guessed from its steps, on the slow side. A run that may be long is timed part by part, which
corrects the guesses. Most turn out to be short, and are one submission from then on.

A kernel that may be long by itself is cut into slices of its workgroups. It reads the slice's offset from one more
buffer. `vkCmdDispatchBase` would need a pipeline flag, which a driver's cache may drop, and Kompute lacks it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tileweld.plugin import Launch
from tileweld_vulkan.commands import Command, DispatchCommand, MemoryBarrier, MemoryBlock, Pipeline
from tileweld_vulkan.queue import Handle, Queue
from tileweld_vulkan.transfers import Buffer, Stream

#: The time that a submission aims for. The rest is margin, for longer inputs and slower clocks.
BUDGET_SECONDS = 0.1
#: A first launch may also load code and page memory in, so a long time is believed only at the second.
_TRIALS = 2
#: A kernel's first workgroups may be its cheapest, so a slice is at most so many times the one before.
_GROWTH = 8


class PacedKernel(Handle[Pipeline]):
    __slots__ = ("least", "pace", "trials")

    def __init__(self, queue: Queue, pipeline: Pipeline, pace: float, least: int) -> None:
        super().__init__(queue, pipeline)
        #: Seconds of a launch for each of its workgroups and `Launch.passes`, and the runs that have timed that.
        self.pace, self.trials = pace, 0
        #: The fewest workgroups that keep the device busy, or 0 if it takes no offset, and so can't be divided.
        self.least = least


class GridSlice(NamedTuple):
    """Some of a launch's workgroups, counted row by row."""

    launch: Launch
    first: int
    groups: int


class Offsets:
    """The buffers that hold slices' offsets. It must outlive every submission of a batch that binds one."""

    def __init__(self, stream: Stream, allocate: Callable[[int], Buffer]) -> None:
        self._stream, self._allocate = stream, allocate
        self._buffers: dict[tuple[int, int], Buffer] = {}

    def at(self, column: int, row: int) -> MemoryBlock:
        if (column, row) not in self._buffers:
            words = np.array([column, row, 0, 0], np.uint32)
            buffer = self._allocate(words.nbytes)
            self._stream.write(buffer, words.view(np.uint8))
            self._stream.flush()
            self._buffers[column, row] = buffer
        return self._buffers[column, row].resource


def _groups(launch: Launch) -> int:
    return launch.signature.grid[0] * launch.signature.grid[1]


def _pace(launch: Launch) -> float:
    return launch.kernel.pace * launch.passes


def whole(launches: Sequence[Launch]) -> list[GridSlice]:
    return [GridSlice(launch, 0, _groups(launch)) for launch in launches]


def is_short(launches: Sequence[Launch]) -> bool:
    return sum(_pace(launch) * _groups(launch) for launch in launches) <= BUDGET_SECONDS


def is_timed(launches: Sequence[Launch]) -> bool:
    return all(launch.kernel.trials >= _TRIALS for launch in launches)


def parts(launches: Sequence[Launch]) -> Iterator[list[GridSlice]]:
    """What goes in each submission. Each is decided only when it is asked for, by the paces as they are then."""
    part: list[GridSlice] = []
    room = BUDGET_SECONDS
    for launch in launches:
        kernel, done = launch.kernel, 0
        while left := _groups(launch) - done:
            if part and (done or left * _pace(launch) > room):
                yield part
                part, room = [], BUDGET_SECONDS
            if kernel.least and left * _pace(launch) > room:
                left = min(left, max(kernel.least, int(room / _pace(launch))))
            part.append(GridSlice(launch, done, left))
            room -= left * _pace(launch)
            done += left
    if part:
        yield part


def commands(part: Sequence[GridSlice], offsets: Offsets) -> list[Command]:
    found: list[Command] = []
    for launch, at, groups in part:
        if launch.waits and found:
            found.append(MemoryBarrier.KERNELS)
        buffers, width, end = tuple(buffer.resource for buffer in launch.buffers), launch.signature.grid[0], at + groups
        while at < end:  # The rest of a row, whole rows, and the start of one.
            row, column = divmod(at, width)
            grid = (min(width - column, end - at), 1) if column or end - at < width else (width, (end - at) // width)
            offset = (offsets.at(column, row),) if launch.kernel.least else ()
            found.append(DispatchCommand(launch.kernel.resource, buffers + offset, grid))
            at += grid[0] * grid[1]
    return found


def run_timed(queue: Queue, launches: Sequence[Launch], offsets: Offsets) -> float:
    """Runs the launches, waiting for each part, and corrects their kernels' paces. Gives the seconds."""
    seconds, groups = defaultdict[PacedKernel, float](float), defaultdict[PacedKernel, int](int)
    for part in parts(launches):
        batch = Handle(queue, queue.driver.encode([MemoryBarrier.DEVICE, *commands(part, offsets)]))
        queue.wait(queue.submitted)
        start = perf_counter()
        queue.wait(queue.submit(batch.resource))
        taken = perf_counter() - start
        shares = [_pace(each.launch) * each.groups for each in part]
        scale = taken / (sum(shares) or 1)
        for (launch, first, count), share in zip(part, shares, strict=True):
            kernel = launch.kernel
            seconds[kernel] += share * scale
            groups[kernel] += count * launch.passes
            floor = kernel.pace / _GROWTH if first + count < _groups(launch) else 0
            kernel.pace = max(seconds[kernel] / groups[kernel], floor)
    for kernel in seconds:
        kernel.trials += 1
    return sum(seconds.values())
