"""Times launches on the device, apart from the time that the host takes to hand them over."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyopencl as cl
from pyopencl import _cl

from tileweld.plugin import Timing
from tileweld_opencl.launches import Call

_DELAY = """
kernel void delay(global uint *y, uint steps) {
  uint x = steps;
  for (uint i = 0; i < steps; i++) x = (x ^ x >> 7) * 2654435761u;
  *y = x;
}
"""
#: About 40 µs on a GPU, which is four times what a launch costs the host.
_STEPS_PER_LAUNCH = 5000
_MAX_LAUNCHES = 200


class Timer:
    """It has a queue of its own, since timestamps slow every launch down.

    A device that catches up with the host takes a launch's first timestamp, and then waits microseconds for its kernel.
    With `head_start`, one invocation keeps the device busy while the launches are queued behind it.
    """

    def __init__(self, context: cl.Context, device: cl.Device, head_start: bool) -> None:
        self._queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self._delay: cl.Kernel | None = None
        if head_start:
            program = _cl._Program(context, _DELAY)
            program._build(b"", [device])
            (self._delay,), self._sink = program.all_kernels(), cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 4)
            self._delay.set_arg(0, self._sink)

    def time(self, calls: Sequence[Call]) -> Timing:
        queue = self._queue
        if self._delay:
            self._delay.set_arg(1, np.uint32(_STEPS_PER_LAUNCH * (min(len(calls), _MAX_LAUNCHES) + 2)))
            cl.enqueue_nd_range_kernel(queue, self._delay, (1,), (1,))
        events = [cl.enqueue_nd_range_kernel(queue, *call) for call in calls]
        queue.finish()
        each = tuple((event.profile.end - event.profile.start) * 1e-9 for event in events)
        return Timing((events[-1].profile.end - events[0].profile.start) * 1e-9, each)
