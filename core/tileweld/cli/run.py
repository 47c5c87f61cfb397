"""tileweld run"""

from __future__ import annotations

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import numpy as np

from tileweld.cli import options
from tileweld.cli.models import open_model
from tileweld.cli.output import counted, device_json, device_line, duration, say, say_json, table
from tileweld.cli.tensors import plan_outputs, read_inputs, write_file
from tileweld.errors import InputError, TileweldError
from tileweld.graph.tensor import Array
from tileweld.runtime.device import DeviceArray

_SHOWN = 4


@click.command()
@options.model
@click.option(
    "--output",
    "-o",
    "targets",
    multiple=True,
    metavar="[NAME=]FILE",
    help="Write all the outputs to a .npz file, or one to a .npy or .pb file.",
)
@options.tune
@options.no_cache
@click.option("--check", is_flag=True, help="Compare with the NumPy reference, and name the first kernel that differs.")
@click.option(
    "--tolerance",
    type=click.FloatRange(min=0, min_open=True),
    help="The relative error that --check allows a kernel. Default: 1e-4, or 5e-3 with float16.",
)
def command(
    model: Path,
    inputs: tuple[str, ...],
    backend: str | None,
    device: str | None,
    precision: str | None,
    no_fuse: bool,
    as_json: bool,
    targets: tuple[str, ...],
    tune: str,
    no_cache: bool,
    check: bool,
    tolerance: float | None,
) -> None:
    """Run an ONNX MODEL on tensor files."""
    start = time.perf_counter()
    loaded, chosen = open_model(
        model, backend, device, precision=precision, fuse=not no_fuse, tune=tune, cache=not no_cache
    )
    given = read_inputs(inputs, loaded.inputs)
    if missing := [name for name in loaded.inputs if name not in given]:
        unknown = "".join(f", and there is no input {name!r}" for name in list(given.keys() - loaded.inputs.keys())[:1])
        raise InputError(
            f"No value was given for {', '.join(map(repr, missing))}{unknown}. Add --input {missing[0]}=FILE"
        )
    files = plan_outputs(targets, loaded.outputs)
    if not loaded._has_breaks:
        loaded.specialize(given)
    ready = time.perf_counter()
    outputs, stages = loaded._recorded(given)
    done = time.perf_counter()
    for path, names in files.items():
        write_file(path, {name: outputs[name] for name in names})

    verdict = None
    if check:
        from tileweld.compiler.check import check as compare

        for _, graph, program, feeds in stages:
            if program is not None and not (verdict and verdict.fault):
                arrays = {name: x.numpy() if isinstance(x, DeviceArray) else x for name, x in feeds.items()}
                got = outputs if not loaded._has_breaks else program.run(arrays)
                verdict = compare(program, graph().computation(), arrays, got, tolerance, not no_fuse)
    kernels = [kernel for stage in stages if stage.program is not None for kernel in stage.program.kernels]
    restored = sum(kernel.from_cache for kernel in kernels)
    if as_json:
        say_json(
            {
                "device": device_json(chosen),
                "kernels": len(kernels),
                "kernels_from_cache": restored,
                "compile_seconds": ready - start,
                "run_seconds": done - ready,
                "outputs": {name: _summary(array) for name, array in outputs.items()},
                "files": [str(path) for path in files],
                "check": None if verdict is None else asdict(verdict) | {"passed": not verdict.fault},
            }
        )
    else:
        say(device_line(chosen))
        say(
            f"{counted(len(kernels), 'kernel')}, {restored} from the cache. "
            f"Ready in {duration(ready - start)}; the first run took {duration(done - ready)}"
        )
        rows = [(name, array.dtype, list(array.shape), _glimpse(array)) for name, array in outputs.items()]
        table(("output", "type", "shape", "values"), rows)
        for path in files:
            say(f"Wrote {path}")
        for name, error in verdict.errors.items() if verdict else ():
            say(f"Relative error of {name}: {error:.2g}")
        if verdict and not verdict.fault:
            say("Check passed: every kernel agrees with the NumPy reference")
        elif check and not verdict:
            say("There is no kernel to check: the host computes all of this model")
    if verdict and verdict.fault:
        where = "" if verdict.kernel is None else f". See `tileweld explain MODEL --kernel {verdict.kernel} --source`"
        raise TileweldError(verdict.fault + where)


def _summary(array: Array) -> dict[str, Any]:
    return {"dtype": str(array.dtype), "shape": array.shape, "first": array.ravel()[:_SHOWN].tolist()}


def _glimpse(array: Array) -> str:
    first = (f"{x:.6g}" if isinstance(x, np.floating) else str(x) for x in array.ravel()[:_SHOWN])
    return " ".join(first) + " ..." * (array.size > _SHOWN)
