"""A GGUF file with random weights, through `tileweld.torch.load_gguf` and through llama.cpp's `llama-bench`.

    python -m benchmarks.gguf_models [--model 8b|30b] [--layers N] [--backend NAME] [PART ...]

The parts are `peer`, `device` (the device's time for a prompt and for a token) and `chat` (by the wall clock).
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import gguf_files
from tileweld.runtime.inputs import Inputs
from tileweld.runtime.launcher import Launcher
from tileweld.runtime.report import Profile

PROMPT = 512
#: It is entered round each timed stretch. A caller that shares the GPU may put a lock here.
timed: Callable[[], AbstractContextManager[Any]] = nullcontext


def report(what: str, **figures: float) -> None:
    print(f"{what:<24}", *(f"{name} {value:.4g}" for name, value in figures.items()), flush=True)


def llama_bench(path: Path, length: int, environment: Mapping[str, str] | None = None) -> tuple[float, float]:
    """Median seconds by the wall clock, for a prompt and for a token after it. The first runs raise the GPU's clock."""
    seconds = []
    for count, flags in ((1, f"-p {length} -n 0 -r {2 + 5120 // length}"), (32, f"-p 0 -n 32 -d {length} -r 9")):
        command = ["llama-bench", "-m", str(path), *f"-ngl 99 -fa 1 -o json {flags}".split()]
        with timed():
            output = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout
        seconds.append(statistics.median(json.loads(output)[0]["samples_ns"][1:]) / count / 1e9)
    return seconds[0], seconds[1]


def peer(path: Path, options: argparse.Namespace) -> None:
    prompt, token = llama_bench(path, PROMPT)
    report("llama.cpp", prompt_ms=1e3 * prompt, token_ms=1e3 * token, tokens_per_s=1 / token)


class Profiler:
    """A streamer for `generate`, which times each program on the device, with the buffers that it runs with."""

    def __init__(self) -> None:
        #: The programs that make each token.
        self.steps: list[list[Profile]] = [[]]

    def put(self, _: Any) -> None:
        self.steps.append([])

    def end(self) -> None:
        pass

    @contextmanager
    def listening(self) -> Iterator[None]:
        run, arguments_of = Launcher.on_device, Inputs.arguments

        def on_device(launcher: Launcher, arguments: Any) -> Any:
            results = run(launcher, arguments)
            self.steps[-1].append(launcher.profile(arguments, 3))
            return results

        def resident(inputs: Inputs, feeds: Any, *ports: Any) -> Any:
            return arguments_of(inputs, inputs.uploaded(feeds, *ports), *ports)

        with (
            timed(),
            mock.patch.object(Launcher, "on_device", on_device),
            mock.patch.object(Inputs, "arguments", resident),
        ):
            yield


def show_kernels(profiles: list[Profile]) -> None:
    total = sum(profile.seconds for profile in profiles)
    print(f"{total * 1e6:.0f} us in {len(profiles)} programs of {sum(map(len, profiles))} kernels")
    seconds, counts = Counter[Any](), Counter[Any]()
    for row in (row for profile in profiles for row in profile):
        key = row.name.rstrip("_0123456789"), row.bytes, row.flops
        seconds[key] += row.seconds  # type: ignore[assignment]
        counts[key] += 1
    for key, total in seconds.most_common(40):
        (name, nbytes, flops), each = key, total / counts[key]
        print(f"  {total * 1e6:9.1f} us = {counts[key]:3} x {each * 1e6:7.1f}", end="")
        print(f"  {nbytes / 1e6:8.2f} MB  {flops / 1e9:7.2f} GFLOP  {name}", flush=True)


def device(path: Path, options: argparse.Namespace) -> None:
    """A token must get the logits that it gets at the end of a prompt, whose kernels are others."""
    import torch

    import tileweld.torch

    tileweld.torch.configure(options.backend, precision=options.precision, fallback=False)
    model = tileweld.torch.load_gguf(path, getattr(torch, options.dtype))
    held = torch.get_device_module("tileweld").memory_allocated()
    tokens = torch.randint(model.config.vocab_size, (1, PROMPT), generator=torch.manual_seed(0)).to("tileweld")

    def generate(prompt: Any, count: int, **options: Any) -> Any:
        options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        return model.generate(prompt, min_new_tokens=count, max_new_tokens=count, **options)

    made = generate(tokens, 6)
    with (profiler := Profiler()).listening():
        generate(tokens, 4, streamer=profiler)
    prompt, token = profiler.steps[1], profiler.steps[4]
    times = {name: 1e3 * sum(x.seconds for x in each) for name, each in (("prompt_ms", prompt), ("token_ms", token))}
    report("on the device", **times, weights_to_file=held / path.stat().st_size)
    for profiles in (prompt, token) if options.kernels else ():
        show_kernels(profiles)
    got, want = made.logits[1].cpu(), generate(made.sequences[:, : PROMPT + 1].clone(), 1).logits[0].cpu()
    report("a token's logits", error=float((got - want).norm() / want.norm()))


def chat(path: Path, options: argparse.Namespace) -> None:
    """Runs `tileweld chat` with a cold cache and then with a warm one. The rate is that of each one's last answer."""
    command = [sys.executable, "-m", "tileweld", "chat", str(path), "--tokens", str(options.tokens)]
    command += [f"--{name}={value}" for name in ("backend", "precision") if (value := getattr(options, name))]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TILEWELD_CACHE_DIR": folder}
        for cache, timing in (("cold", nullcontext), ("warm", timed)):
            with timing():
                start, process = time.perf_counter(), subprocess.Popen(command, text=True, env=environment, **pipes)
                first = _turn(process)
            with process:
                _turn(process)  # A second length of prompt compiles for all lengths.
                with timing():
                    _, rate = _turn(process)
                status = Path(f"/proc/{process.pid}/status").read_text()
            private = int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) * 1024 / 1e9
            report(f"chat, {cache}", first_s=first[0] - start, first_rate=first[1], tokens_per_s=rate, host_GB=private)


def _turn(process: Any) -> tuple[float, float]:
    """When the answer's first token came, and the rate of the others. Random tokens may print nothing for long."""
    print("Why is the sky blue?", file=process.stdin, flush=True)
    said = ""
    for line in process.stderr:
        if found := re.search(r"([\d,]+) tokens: .* then ([\d.]+) tokens a second", said := said + line):
            later, rate = int(found[1].replace(",", "")) - 1, float(found[2])
            return time.perf_counter() - later / rate, rate
    raise RuntimeError(said)


PARTS = {part.__name__: part for part in (peer, device, chat)}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="all by default")
    parser.add_argument("--model", choices=gguf_files.DECODERS, default="8b")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--file", type=Path, help="it is written only if it doesn't exist, and then kept")
    parser.add_argument("--backend")
    parser.add_argument("--precision", choices=("float16", "float32"))
    parser.add_argument("--dtype", choices=("float16", "bfloat16", "float32"), default="float32")
    parser.add_argument("--kernels", action="store_true", help="list the kernels that take longest")
    parser.add_argument("--tokens", type=int, default=256, help="in each of the chat's answers")
    options = parser.parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        path, model = options.file or Path(folder, "model.gguf"), gguf_files.DECODERS[options.model]
        if not path.exists():
            gguf_files.write(path, replace(model, layers=options.layers or model.layers))
        for name in options.parts or PARTS:
            PARTS[name](path, options)


if __name__ == "__main__":
    main()
