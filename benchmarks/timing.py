"""Clocks. Each takes a function of the call's number, which picks the set of inputs, and gives median seconds."""

import itertools
import math
import statistics
from collections.abc import Callable
from time import perf_counter, sleep

Call = Callable[[int], object]

#: Three times an H100's L2 cache.
_ROTATED_BYTES = 150_000_000
_MAX_SETS = 32
#: A network's own weights and intermediates pass through the cache between two reads of an input.
NETWORK_SETS = 3
#: Seconds between the runs of a paused loop: a camera's 30 frames a second.
PAUSE = 0.033
#: Durations, as multiples of `--seconds`. Runs from host to host are longer and vary more than others. A GPU raises
#: its clock within tenths of a second, and takes seconds to lower it.
_SETTLING, _HOST, _PAUSED_SETTLING, _PAUSED = 4, 4, 30, 15


def input_sets(input_bytes: int) -> int:
    """How many copies of the inputs to rotate. Below 2 MB a set they fit the cache, as they would within a model."""
    return max(2, min(_MAX_SETS, math.ceil(_ROTATED_BYTES / input_bytes)))


def median(sample: Callable[[int], float], seconds: float, warm_up: float = 0) -> float:
    """Samples for about `seconds`, after at least one call and `warm_up` seconds that don't count."""
    numbers = itertools.count()

    def take(least: int, duration: float) -> list[float]:
        end = perf_counter() + duration
        samples: list[float] = []
        while len(samples) < least or perf_counter() < end:
            samples.append(sample(next(numbers)))
        return samples

    take(1, warm_up)
    return statistics.median(take(5, seconds))


def blocking(call: Call, seconds: float, warm_up: float = 0, pause: float = 0) -> float:
    """The wall clock of a call that waits for its result."""

    def sample(number: int) -> float:
        if pause:
            sleep(pause)
        start = perf_counter()
        call(number)
        return perf_counter() - start

    return median(sample, seconds, warm_up)


def from_host(call: Call, seconds: float, paused: bool = False) -> dict[str, float]:
    """Each loop warms up under its own load, so that the clocks are those that its user would get."""
    figures = {"host": blocking(call, _HOST * seconds, _SETTLING * seconds)}
    if paused:
        figures["paused"] = blocking(call, _PAUSED * seconds, _PAUSED_SETTLING * seconds, PAUSE)
    return figures


def pipelined(call: Call, wait: Callable[[], object], seconds: float) -> float:
    """The wall clock per call, of many calls and one wait."""
    numbers = itertools.count()

    def batch(count: int) -> float:
        start = perf_counter()
        for _ in range(count):
            call(next(numbers))
        wait()
        return (perf_counter() - start) / count

    count = math.ceil(seconds / 5 / batch(2))
    return median(lambda _: batch(count), seconds)


def settled(call: Call, wait: Callable[[], object], seconds: float) -> float:
    """As `pipelined`, once the same load has run for a while: up to four times as long, if it still speeds up."""
    least, start, before = _SETTLING * seconds, perf_counter(), math.inf
    while (elapsed := perf_counter() - start) < 4 * least:
        if (now := pipelined(call, wait, seconds)) > 0.98 * before and elapsed + seconds >= least:
            break
        before = now
    return pipelined(call, wait, 2 * seconds)


def submission(call: Call, wait: Callable[[], object], seconds: float) -> float:
    """How long a call keeps the host, with an idle device."""

    def sample(number: int) -> float:
        start = perf_counter()
        call(number)
        elapsed = perf_counter() - start
        wait()
        return elapsed

    return median(sample, seconds)
