"""Times what comes before the first run: a model's start-up, and the compile of a long chain."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tileweld as tw
from benchmarks.checking import WrongResult, check
from benchmarks.context import DRIVER_CACHE_FOLDERS, NO_DRIVER_CACHES, Context
from benchmarks.workloads import Chain, Network, Operand

#: Importing Tileweld and opening the device count. Starting Python and importing NumPy don't.
_START = """
import sys, time
import numpy as np
model, images, logits, backend, index, precision = sys.argv[1:]
feeds = {"images": np.load(images)}
start = time.perf_counter()
import tileweld as tw
outputs = tw.load(model, backend, device=int(index), precision=precision).run(feeds)
print(time.perf_counter() - start)
np.save(logits, outputs["logits"])
"""


def start_up(context: Context, device: tw.Device, network: Network) -> dict[str, float]:
    """From file to first result, each time in a new process.

    "cold" and "warm" have the drivers' caches off. "shipped" is a warm start with them on but empty, as on a new
    machine that was given Tileweld's cache.
    """
    (want,) = context.reference(network)
    with tempfile.TemporaryDirectory() as folder:
        images, logits = Path(folder, "images.npy"), Path(folder, "logits.npy")
        np.save(images, network.images())
        arguments = (context.exported(network), images, logits, device.backend, device.index, network.dtype)
        environment = {name: value for name, value in os.environ.items() if name not in NO_DRIVER_CACHES}
        environment["TILEWELD_CACHE_DIR"] = str(Path(folder, "cache"))
        empty_caches = {name: tempfile.mkdtemp(dir=folder) for name in DRIVER_CACHE_FOLDERS}

        def start(drivers: dict[str, str]) -> float:
            command = [sys.executable, "-c", _START, *map(str, arguments)]
            done = subprocess.run(command, env=environment | drivers, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"exit status {done.returncode}: {done.stderr[-200:]}")
            check(network, np.load(logits), want)
            return float(done.stdout.split()[-1])

        return {"cold": start(NO_DRIVER_CACHES), "warm": start(NO_DRIVER_CACHES), "shipped": start(empty_caches)}


def _chain(length: int) -> tw.Graph:
    """No constant repeats, so that no kernel stands in for another. Errors shrink along it, so it can be checked."""
    graph, rng = tw.Graph(), np.random.default_rng(length)
    x = y = graph.input("x", (64, 64), "float32")
    steps = (lambda y: y * float(rng.uniform(0.5, 0.9)), lambda y: y + x, tw.relu, lambda y: y - float(rng.random()))
    for number in range(length):
        y = steps[number % len(steps)](y)
    graph.output("y", y)
    return graph


def compile_time(context: Context, device: tw.Device, chain: Chain) -> dict[str, float]:
    """From graph to first result, since some drivers finish compiling only then."""
    graph, feeds = _chain(chain.length), {"x": Operand((64, 64), "float32").values("x")}
    # Imports and opening the device would pad the shorter chain's time, and flatter the ratio.
    tw.compile(_chain(3), device=device, cache=False).run(feeds)
    start = time.perf_counter()
    with tw.compile(graph, device=device, cache=False) as program:
        got = program.run(feeds)["y"]
        seconds = time.perf_counter() - start
    if not np.allclose(got, tw.reference(graph, feeds)["y"], rtol=1e-4, atol=1e-4):
        raise WrongResult("the result differs from the reference")
    return {"cold": seconds}
