"""tileweld doctor --report: what a maintainer needs to know of a device, and nothing of its owner."""

from __future__ import annotations

import contextlib
import getpass
import os
import platform
import re
import statistics
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import tileweld as tw
from tileweld.cli.stopwatch import samples
from tileweld.compiler.cache import cache_folder
from tileweld.compiler.fingerprint import describe
from tileweld.conformance import Target, catalog, workers
from tileweld.progress import progress

_CASE_SECONDS = 120
#: These stay whole even if the machine is named after its GPU.
_IMPERSONAL = ("backend", "state", "name", "capabilities", "schedules")
#: A path from its root, or from a drive, to its last part. Folders may have spaces in their names.
_FOLDERS = re.compile(r"""(?<![\w.<>)\]])(?:[A-Za-z]:[\\/]|~?/|\\\\)(?:[^\s\\/:"'][^\n\\/:"']*[\\/]+)+""")


def system() -> dict[str, str]:
    return {
        "tileweld": tw.__version__,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": platform.system(),
        # A kernel that was built at home may be named after it.
        "release": re.split(r"[^\d.]", platform.mac_ver()[0] or platform.release())[0],
        "machine": platform.machine(),
    }


def suite(device: tw.Device) -> dict[str, Any]:
    """Runs the quick suite, in a process of its own."""
    target, cases, results = Target(device), catalog.cases(quick=True), []
    with progress(f"Testing {device}", len(cases)) as bar:
        for result in workers.run([(target, case) for case in cases], 1, _CASE_SECONDS):
            results.append(result)
            bar.show(len(results), result.case)
    return {
        "passed": sum(result.status == "passed" for result in results),
        "unsupported": [result.case for result in results if result.status == "unsupported"],
        "failed": {result.case: result.message for result in results if result.status == "failed"},
    }


def description(device: tw.Device) -> dict[str, Any]:
    return {"memory": device.memory, "capabilities": describe(device.capabilities)}


def benchmark(device: tw.Device) -> dict[str, Any]:
    """Times one kernel of each kind that models spend their time in."""
    random, side = np.random.default_rng(0), 256 if device.software else 1024

    def weights(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32) / 32

    cases: dict[str, tuple[tuple[int, ...], Callable[[tw.Tensor], tw.Tensor]]] = {
        "launch": ((4,), lambda x: x + 1),
        "elementwise": ((4 * side, side), lambda x: x + 1),
        "softmax": ((4 * side, side), tw.softmax),
        "matmul": ((side, side), lambda x: x @ weights(side, side)),
        "matvec": ((1, 4 * side), lambda x: x @ weights(4 * side, 4 * side)),
        "conv2d": ((1, side // 8, side // 8, 64), lambda x: tw.conv2d(x, weights(64, 3, 3, 64), padding=1)),
        "attention": ((1, 8, side // 2, 64), lambda x: tw.attention(x, x, x)),
    }
    return {
        f"{name}/{dtype}": _time(device, shape, dtype, formula)
        for name, (shape, formula) in cases.items()
        for dtype in ("float32", "float16")
    }


def _time(
    device: tw.Device, shape: tuple[int, ...], dtype: str, formula: Callable[[tw.Tensor], tw.Tensor]
) -> dict[str, Any]:
    graph = tw.Graph()
    graph.output("y", formula(graph.input("x", shape, dtype)))
    feeds = {"x": np.random.default_rng(1).standard_normal(shape).astype(dtype)}
    try:
        with tw.compile(graph, device=device, cache=False) as program:
            return {
                "shape": shape,
                "schedules": [str(kernel.schedule) for kernel in program.kernels],
                "device_seconds": program.profile(feeds).seconds,
                "host_to_host_seconds": statistics.median(samples(lambda: program.run(feeds), 5)),
            }
    except tw.TileweldError as error:
        return {"shape": shape, "error": str(error)}


def anonymous(document: Any) -> Any:
    """Takes out of every message the folders, and the names of the user and the machine."""
    if isinstance(document, dict):
        return {key: value if key in _IMPERSONAL else anonymous(value) for key, value in document.items()}
    if isinstance(document, list):
        return [anonymous(item) for item in document]
    if not isinstance(document, str):
        return document
    for folder in sorted({os.path.expanduser("~"), sys.prefix, str(cache_folder())}, key=len, reverse=True):
        if os.path.dirname(folder) != folder:
            document = document.replace(folder, "/folder")
    document = _FOLDERS.sub("<folder>/", document)
    names = {platform.node(), platform.node().partition(".")[0]}
    with contextlib.suppress(OSError, KeyError, ImportError):  # A container's user may have no name.
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        document = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", document)
    return document
