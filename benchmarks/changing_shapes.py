"""Jobs whose inputs rarely repeat a shape, from a cold cache, beside ONNX Runtime on the CPU.

    python -m benchmarks.changing_shapes run --detector det.onnx --recognizer rec.onnx --kokoro model.onnx
    python -m benchmarks.changing_shapes strip model.onnx small.onnx

A job's time counts making the session and every call, with inputs and outputs on the host. `strip` leaves out a file's
large weights, so that it can travel. `run` refills those with random numbers of the same mean and spread.
"""

import argparse
import json
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

Feeds = dict[str, np.ndarray]
Random = np.random.Generator

#: A float tensor of more elements is stripped.
_LARGE = 2048
#: One result in so many is compared with ONNX Runtime's.
_CHECKED = 20
#: How long speech takes for each phoneme.
_SAMPLES_PER_TOKEN = 1600


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    yield from (each.t for node in model.graph.node for each in node.attribute if each.HasField("t"))


def strip(model: onnx.ModelProto) -> None:
    for tensor in _tensors(model):
        if tensor.data_type == tensor.FLOAT and math.prod(tensor.dims) > _LARGE:
            values = numpy_helper.to_array(tensor)
            tensor.doc_string = json.dumps([float(values.mean()), float(values.std())])
            tensor.ClearField("raw_data")
            tensor.ClearField("float_data")


def refill(model: onnx.ModelProto, random: Random) -> None:
    for tensor in _tensors(model):
        if tensor.data_type == tensor.FLOAT and tensor.doc_string and not (tensor.raw_data or tensor.float_data):
            mean, spread = json.loads(tensor.doc_string)
            tensor.raw_data = (random.standard_normal(math.prod(tensor.dims), np.float32) * spread + mean).tobytes()


def _normal(random: Random, *shape: Any) -> np.ndarray:
    return random.standard_normal(shape, np.float32)


def detector(random: Random, pace: float) -> Feeds:
    """RapidOCR scales an image's shorter side to 736, and rounds the other to a multiple of 32."""
    return {"x": _normal(random, 1, 3, *random.permutation([736, 32 * random.integers(23, 46)]))}


def recognizer(random: Random, pace: float) -> Feeds:
    """RapidOCR reads up to six lines at once."""
    return {"x": _normal(random, random.integers(1, 7), 3, 48, random.integers(320, 1200))}


def voice(random: Random, pace: float) -> Feeds:
    """faster-whisper's voice detector, on 1 to 60 s of sound."""
    state = np.zeros((1, 1, 128), np.float32)
    return {"input": _normal(random, random.integers(31, 1876), 576) / 10, "h": state, "c": state}


def embedder(random: Random, pace: float) -> Feeds:
    """A batch of sentences for a model like BERT, padded to the longest."""
    lengths = random.integers(4, random.integers(12, 129), random.integers(1, 33))
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    tokens = random.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}


def kokoro(random: Random, pace: float) -> Feeds:
    tokens = np.pad(random.integers(43, 100, random.integers(15, 100)), 1)
    return {"input_ids": tokens[None], "style": _normal(random, 1, 256) / 10, "speed": np.array([pace], np.float32)}


def piper(random: Random, pace: float) -> Feeds:
    """Without noise, so that both engines say the same."""
    tokens = random.integers(1, 60, (1, count := random.integers(15, 100)))
    return {"input": tokens, "input_lengths": np.array([count]), "scales": np.array([0, 1 / pace, 0], np.float32)}


JOBS = {job.__name__: job for job in (detector, recognizer, voice, embedder, kokoro, piper)}


def _reference(data: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    return onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])


def _pace(name: str, data: bytes) -> float:
    """Random weights predict any durations. This speed makes them those of speech."""
    if name not in ("kokoro", "piper"):
        return 1.0
    drawn = (JOBS[name](np.random.default_rng(seed), 1.0) for seed in range(20))
    feeds = min(drawn, key=lambda feeds: next(iter(feeds.values())).size)
    return _reference(data).run(None, feeds)[0].size / next(iter(feeds.values())).size / _SAMPLES_PER_TOKEN


class Timed(NamedTuple):
    #: Making the session, and then each call.
    seconds: list[float]
    #: The numbers of the calls that compiled, from 1.
    compiled: list[int]
    results: list[np.ndarray]


def timed(open_session: Callable[[], Any], calls: Iterator[Feeds], compiles: Callable[[], int]) -> Timed:
    start = time.perf_counter()
    session = open_session()
    found = Timed([time.perf_counter() - start], [], [])
    for number, feeds in enumerate(calls, 1):
        before, start = compiles(), time.perf_counter()
        result = session.run(None, feeds)[0]
        found.seconds.append(time.perf_counter() - start)
        if compiles() > before:
            found.compiled.append(number)
        if number % _CHECKED == 3:
            found.results.append(result)
    return found


def _error(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1)) if got.shape == want.shape else math.inf


def measure(name: str, path: Path, count: int, seed: int) -> str:
    from tileweld import ort
    from tileweld.compiler import driver

    refill(model := onnx.load(path), np.random.default_rng(seed))
    data = model.SerializeToString()
    pace = _pace(name, data)

    def calls() -> Iterator[Feeds]:
        random = np.random.default_rng(seed)
        return (JOBS[name](random, pace) for _ in range(count))

    theirs = timed(lambda: _reference(data), calls(), lambda: 0)
    compiles, compile = [], driver.compile

    def counted(*args: Any, **options: Any) -> Any:
        compiles.append(None)
        return compile(*args, **options)

    with mock.patch.object(driver, "compile", counted):
        ours = timed(lambda: ort.InferenceSession(data), calls(), compiles.__len__)
    later, error = ours.seconds[4:], np.max([*map(_error, ours.results, theirs.results)])
    cells = (
        name,
        f"{sum(ours.seconds):.1f} s",
        f"{sum(theirs.seconds):.1f} s",
        f"{sum(ours.seconds[:4]):.1f} s",
        f"{len(ours.compiled)}: {ours.compiled}",
        f"{1e3 * np.median(later):.1f} ms",
        f"{1e3 * max(later):.1f} ms",
        f"{error:.0e}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    stripping, running = commands.add_parser("strip"), commands.add_parser("run")
    stripping.add_argument("source", type=Path)
    stripping.add_argument("target", type=Path)
    for name in JOBS:
        running.add_argument(f"--{name}", type=Path, metavar="FILE")
    running.add_argument("--count", type=int, default=200, help="inputs in each job, at least 4")
    running.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.command == "strip":
        strip(model := onnx.load(arguments.source))
        onnx.save(model, arguments.target)
        return
    if arguments.count < 4:
        parser.error("--count must be at least 4")
    print(
        "| job | Tileweld | ONNX Runtime | to the third result | calls that compiled | then: median | slowest | error |"
    )
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # The drivers have caches of their own.
        for cache in ("TILEWELD_CACHE_DIR", "CUDA_CACHE_PATH", "__GL_SHADER_DISK_CACHE_PATH", "XDG_CACHE_HOME"):
            os.environ[cache] = tempfile.mkdtemp(dir=folder)
        for name in JOBS:
            if path := getattr(arguments, name):
                print(measure(name, path, arguments.count, arguments.seed), flush=True)


if __name__ == "__main__":
    main()
