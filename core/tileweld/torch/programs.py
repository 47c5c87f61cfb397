"""Compiles and runs graphs with the device's settings, and counts what that takes."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any
from weakref import ref

import numpy as np

from tileweld import api
from tileweld.compiler.fingerprint import digest, readers
from tileweld.graph.tensor import Computation
from tileweld.model.dims import History
from tileweld.model.store import Store
from tileweld.model.variants import Call, Variant, Variants
from tileweld.runtime import DeviceArray, Program
from tileweld.runtime.general import GeneralRun
from tileweld.runtime.inputs import Feeds
from tileweld.torch.settings import counts, settings

#: The bytes of each array that is alive. An entry's own callback removes it, with no Python code to swallow Ctrl-C.
held: dict[ref[DeviceArray], int] = {}
#: Each is told of every run: its variants, call and donated inputs, what ran it, and its results.
listeners: list[Callable[..., None]] = []


def hold(array: DeviceArray) -> DeviceArray:
    held[ref(array, held.pop)] = math.prod(array.shape) * array._stored.itemsize
    return array


def drop_recordings() -> None:
    """A recording keeps the buffers that it binds, though their arrays have died."""
    settings.device._session().drop_recordings()


class _CountingStore(Store):
    def compile(self, identity: Any, computation: Computation | None, notes: Any) -> Program | None:
        counts.compiles += 1
        return super().compile(identity, computation, notes)


def _compiled(options: api.Options, computation: Computation) -> Program:
    counts.compiles += 1
    return options.compile(computation)


def new_variants(
    history: History,
    identity: str,
    precision: str | None = None,
    fuse: bool = True,
    tune: str = "off",
    cache: bool = True,
) -> Variants:
    """Weights are inputs, so the program cache holds none of them, and all models of one shape share a Program."""
    precision = precision or settings.precision
    options = api.Options(None, settings.device, {"precision": precision, "fuse": fuse, "tune": tune, "cache": cache})
    model = digest(identity, readers("torch"))
    store = _CountingStore(model, lambda: settings.device, precision, fuse, tune) if cache else None
    return Variants(functools.partial(_compiled, options), lambda: settings.device, history, store)


def run_variants(
    variants: Variants, call: Call, is_first: bool = False, donated: frozenset[str] = frozenset()
) -> tuple[dict[str, DeviceArray], Variant | GeneralRun]:
    """A first run keeps no recording, nor the buffers that that binds. It may be the only one, as a model's cast is."""
    results, found = variants.run(call, False, donated)
    assert found.program is not None
    launcher = found.program._widening.launcher
    # Nobody could repeat a run that turns out later to have left float16's range, so each one waits for its report.
    launcher.proven = not launcher.executable.watches
    if is_first:
        with found.program._session.lock:
            launcher.drop_recordings()
    count_run(call.arrays, results)
    for listener in listeners:
        listener(variants, call, donated, found, results)
    return results, found


def count_run(arrays: Feeds, results: Mapping[str, DeviceArray]) -> None:
    counts.bytes_to_device += sum([array.nbytes for array in arrays.values() if type(array) is np.ndarray])
    for array in results.values():
        if ref(array) not in held:  # One that was written in place is.
            hold(array)


def settled_program(found: Variant | GeneralRun) -> Program | None:
    """What made a run, if a repeat has nothing to decide again: no length, and no range of float16."""
    program = found.program if type(found) is Variant else None
    return None if program is None or program._widening.executable.watches else program
