"""Times schedules on a device: `python -m benchmarks.schedules.sweep FILE BACKENDS CASE...`.

Workers compile in parallel and take turns on the device. FILE gets a line of JSON for each measurement.
"""

import argparse
import faulthandler
import fcntl
import json
import multiprocessing
import os
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import numpy as np

from benchmarks.schedules import cases
from tileweld import TileweldError, kernels
from tileweld.compiler.codegen import blueprint_of
from tileweld.compiler.fingerprint import describe
from tileweld.executable import padded
from tileweld.plugin import Launch
from tileweld.runtime import select


@contextmanager
def _turn() -> Iterator[None]:
    """A file lock, since a worker that a driver crashes must not keep it."""
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@lru_cache
def _noise(dtype: np.dtype) -> np.ndarray:
    rng = np.random.default_rng(0)
    values = rng.standard_normal(2**18) / 4 if dtype.kind == "f" else rng.integers(0, 256, 2**18)
    return values.astype(dtype).view(np.uint8)


@lru_cache(maxsize=1)
def _prepare(backend: str, name: str) -> tuple[Any, ...]:
    device = select(backend, None)
    runtime, group = device._session().open(), cases.group(name, device.capabilities)
    body, buffers = group.body, []
    for slot, (tensor, dtype) in enumerate(zip(group.slots, body.read_types + body.write_types, strict=True)):
        size = tensor.size * dtype.itemsize
        if slot < len(group.reads):
            size = kernels.layout(body, device.capabilities, slot).nbytes(tensor.shape)
        data = np.resize(_noise(dtype), padded(size))
        with _turn():
            # A buffer that rivals the cache comes in two copies, so that a launch doesn't find the last one's data.
            buffers.append([runtime.allocate(data.size) for _ in range(1 + (data.size > 24 << 20))])
            for buffer in buffers[-1]:
                runtime.write(buffer, data)
            runtime.synchronize()
    return device, runtime, group, [tuple(copies[turn % len(copies)] for copies in buffers) for turn in range(4)]


def _measure(backend: str, name: str, part: int, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    device, runtime, group, buffers = _prepare(backend, name)
    ranked = list(enumerate(kernels.schedules(group.body, device.capabilities)))
    others = ranked[options.best : options.among]
    chosen = ranked[: options.best] + random.Random(options.seed).sample(others, min(options.random, len(others)))
    for rank, schedule in chosen[part :: options.parts]:
        blueprint = blueprint_of(group, schedule, device.capabilities)
        kernel = runtime.build(device._backend.lower(blueprint, device._info), blueprint.signature, None)
        recording = runtime.record([Launch(kernel, blueprint.signature, each) for each in buffers], [], [])
        with _turn():
            seconds = min(statistics.median(recording.time().launches) for _ in range(2))
        row = {"backend": backend, "case": name, "rank": rank, "schedule": schedule.to_json(), "us": seconds * 1e6}
        yield row | {"device": device.name, "capabilities": describe(device.capabilities)}


def _work(tasks: list[tuple[str, str, int]], taken: Any, options: argparse.Namespace) -> None:
    faulthandler.enable()
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(tasks):
            os._exit(0)
        for row in _measure(*tasks[number], options):
            with open(options.file, "a") as file:
                file.write(json.dumps(row) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("backends", help="separated by commas")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--best", type=int, default=12, help="how many of the best guesses to time")
    parser.add_argument("--random", type=int, default=12, help="how many of the others")
    parser.add_argument("--among", type=int, default=1000, help="the rank that those lie below")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--parts", type=int, default=1, help="workers that share a case")
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    deadline = time.time() + options.seconds
    names = dict.fromkeys(name for each in options.cases for name in cases.expand(each))
    tasks = [
        (backend, name, part)
        for name in names
        for backend in options.backends.split(",")
        for part in range(options.parts)
    ]
    context = multiprocessing.get_context("fork")
    taken = context.Value("i", 0)
    workers = [context.Process(target=_work, args=(tasks, taken, options)) for _ in range(os.cpu_count() or 1)]
    for worker in workers:
        worker.start()
    # Between a sweep's short kernels NVIDIA's driver drops the clock to a quarter, unless an OpenCL context is open.
    with suppress(TileweldError):
        select("opencl", None).upload(np.zeros(1, np.float32))
    for worker in workers:
        worker.join(max(0, deadline - time.time()))
        worker.kill()

    results = defaultdict(list)
    with open(options.file) as file:
        for row in map(json.loads, file):
            results[row["case"], row["backend"]].append(row)
    for (name, backend), rows in sorted(results.items()):
        default, best = min(rows, key=lambda row: row["rank"]), min(rows, key=lambda row: row["us"])
        schedule = kernels.Schedule.from_json(best["schedule"])
        print(f"{name} {backend}: default {default['us']:.1f} µs, best of {len(rows)} {best['us']:.1f} µs, {schedule}")


if __name__ == "__main__":
    main()
