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
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from benchmarks.schedules import cases
from tileweld import TileweldError, kernels
from tileweld.compiler.codegen import KernelCompiler, device_blueprint
from tileweld.compiler.fingerprint import describe
from tileweld.compiler.probe import fitted
from tileweld.executable import padded
from tileweld.fusion import Group
from tileweld.plugin import Launch
from tileweld.runtime import Device, select

_LAUNCHES = 4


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


def _launch(device: Device, group: Group, schedule: kernels.Schedule) -> Callable[[tuple[Any, ...]], Launch]:
    blueprint = device_blueprint(group, schedule, device)
    code = device._backend.lower(blueprint, device._info)
    return partial(Launch, device._session().open().build(code, blueprint.signature, None), blueprint.signature)


def _buffers(device: Device, group: Group) -> list[tuple[Any, ...]]:
    """For each launch. Each has weights of its own, and none finds data that rivals the cache left by the last."""
    runtime, body, buffers = device._session().open(), group.body, []
    for slot, (tensor, dtype) in enumerate(zip(group.slots, body.read_types + body.write_types, strict=True)):
        size = tensor.size * dtype.itemsize
        if slot < len(group.reads):
            size = kernels.layout(body, device.capabilities, slot).nbytes(tensor.shape)
        data = np.tile(_noise(dtype), -(-padded(size) // _noise(dtype).size))[: padded(size)]
        with _turn():
            copies = 2 if data.size > 24 << 20 else _LAUNCHES if tensor.constant else 1
            buffers.append([runtime.allocate(data.size) for _ in range(copies)])
            for buffer in buffers[-1]:
                runtime.write(buffer, data)
            runtime.synchronize()
    return [tuple(copies[turn % len(copies)] for copies in buffers) for turn in range(_LAUNCHES)]


@cache
def _open(backend: str) -> tuple[Device, Launch]:
    """Gives the device as its probes show it, and a launch that empties its cache, as a model's other layers would."""
    device = select(backend, None)
    with KernelCompiler(device, cache=False) as compiler:
        device = fitted(compiler, cases.plan("dense:float16:64:64:64", device.capabilities))
    flush = cases.group(f"chain:float32:{2**10 if device.software else 2**23}:1", device.capabilities)
    buffers = tuple(device._session().open().allocate(4 * max(4, each.size)) for each in flush.slots)
    return device, _launch(device, flush, kernels.default_schedule(flush.body, device.capabilities))(buffers)


def _measure(backend: str, name: str, part: int, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    device, flush = _open(backend)
    group = cases.group(name, device.capabilities)
    ranked, chosen = list(enumerate(kernels.schedules(group.body, device.capabilities))), []
    for kind in dict.fromkeys(schedule.kind for _, schedule in ranked):
        some = [each for each in ranked if each[1].kind == kind]
        share = 1 if some[0][0] == 0 else 3
        best, others = some[: options.best // share], some[options.best // share : options.among]
        chosen += best + random.Random(options.seed).sample(others, min(options.random // share, len(others)))
    buffers = _buffers(device, group)
    with ThreadPoolExecutor(8) as pool:
        launches = list(pool.map(lambda each: _launch(device, group, each[1]), chosen[part :: options.parts]))
    recordings = [device._session().open().record([flush, *map(launch, buffers)], [], []) for launch in launches]
    with _turn():
        times = [min(statistics.median(each.time().launches[2:]) for _ in range(2)) for each in recordings]
    for (rank, schedule), seconds in zip(chosen[part :: options.parts], times, strict=True):
        row = {"backend": backend, "case": name, "rank": rank, "schedule": schedule.to_json(), "us": seconds * 1e6}
        yield row | {"device": device.name, "capabilities": describe(device.capabilities)}


def _work(tasks: list[tuple[str, str, int]], taken: Any, options: argparse.Namespace) -> None:
    faulthandler.enable()
    while True:
        with taken.get_lock():
            number, taken.value = taken.value, taken.value + 1
        if number >= len(tasks):
            os._exit(0)
        try:
            lines = [json.dumps(row) + "\n" for row in _measure(*tasks[number], options)]
        except Exception:
            traceback.print_exc()
            continue
        with _turn(), open(options.file, "a") as file:
            file.writelines(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("backends", help="separated by commas")
    parser.add_argument("cases", nargs="+")
    parser.add_argument(
        "--best", type=int, default=12, help="how many of the best guesses to time; a third for each other kind"
    )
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
