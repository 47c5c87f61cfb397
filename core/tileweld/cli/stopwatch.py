"""Times whole runs of a model by the wall clock."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tileweld.dtypes import FLOAT64, carrier
from tileweld.runtime import Device

if TYPE_CHECKING:
    from tileweld.frontends.common.source import Source
    from tileweld.model import Model


def ways_to_run(model: Model, device: Device, feeds: Mapping[str, Any]) -> dict[str, Callable[[], object]]:
    """Calls that wait for their run, by the name of their figure. Without graph breaks, they are the Program's."""
    runs = model.specialize(feeds) if not model._has_breaks else model
    feeds = feeds if runs is model else {name: feeds[name] for name in runs.inputs}
    resident = {name: device.upload(x, _resident_type(model._open(), name)) for name, x in feeds.items()}

    def on_device() -> None:
        runs.run(resident, to_host=False)
        device.synchronize()

    return {"resident_seconds": on_device, "host_to_host_seconds": lambda: runs.run(feeds)}


def _resident_type(source: Source, name: str) -> np.dtype:
    dtype = source.inputs[name].dtype
    return dtype if dtype.kind in "iu" or (dtype == FLOAT64 and source.in_float64) else carrier(dtype)


def samples(work: Callable[[], object], repeats: int, seconds: float = 0) -> list[float]:
    """At least `repeats` times, over at least `seconds`. One run and as many seconds of warm-up come first."""

    def take(least: int) -> list[float]:
        end, times = time.perf_counter() + seconds, list[float]()
        while (start := time.perf_counter()) < end or len(times) < least:
            work()
            times.append(time.perf_counter() - start)
        return times

    take(1)
    return take(repeats)
