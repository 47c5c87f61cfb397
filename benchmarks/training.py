"""A training step in mixed precision, on the device "tileweld" and on "cuda", with only that name changed.

    python -m benchmarks.training [--backend NAME] [--compiled] [--dtype TYPE] [--steps N] [--tiny] [WORKLOAD ...]

It needs transformers and torchvision. The weights and the data are random. A step is the forward pass, the backward
pass and a fused optimizer's update, with `GradScaler` in float16. CUDA is always eager. An error is that of the first
step's gradients, without dropout, against CUDA's in float32. Memory is the peak of all buffers in the timed steps.
"""

import argparse
import functools
import gc
import math
import multiprocessing
import statistics
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from tileweld.runtime.session import Session

#: With `--tiny`, the CPU takes CUDA's place where there is none.
PEER = "cuda" if torch.cuda.is_available() else "cpu"
#: OpenCL binds a recording's arguments for good only once that has run often.
WARM_UP, STEPS_IN_A_ROW = 40, 5
#: Low enough that no first step overflows.
LOSS_SCALE = 256.0


class Workload(NamedTuple):
    model: torch.nn.Module
    batch: tuple[torch.Tensor, ...]
    #: Takes the model and the batch.
    loss: Callable[..., torch.Tensor]
    optimizer: Callable[[Any], torch.optim.Optimizer]


def resnet50(tiny: bool) -> Workload:
    import torchvision

    model = torchvision.models.resnet18() if tiny else torchvision.models.resnet50()
    # At the default scale, rounding to float16 changes the first gradients beyond recognition, on any device.
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        torch.nn.init.constant_((block.bn2 if tiny else block.bn3).weight, 0.05)
    images, side = (4, 64) if tiny else (64, 224)
    return Workload(
        model,
        (torch.randn(images, 3, side, side), torch.randint(1000, (images,))),
        lambda model, x, labels: functional.cross_entropy(model(x), labels),
        lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=1e-4, fused=True),
    )


def gpt2(tiny: bool) -> Workload:
    import transformers

    sizes = {"n_layer": 1, "n_embd": 64, "n_head": 2, "vocab_size": 307} if tiny else {}
    config = transformers.GPT2Config(**sizes, use_cache=False)
    return Workload(
        transformers.GPT2LMHeadModel(config),
        (torch.randint(config.vocab_size, (2, 64) if tiny else (8, 1024)),),
        lambda model, tokens: model(tokens, labels=tokens).loss,
        lambda parameters: torch.optim.AdamW(parameters, 1e-4, fused=True),
    )


WORKLOADS = {make.__name__: make for make in (resnet50, gpt2)}


class Training:
    def __init__(self, make: Callable[[], Workload], device: str, dtype: torch.dtype, compiled: bool = False) -> None:
        torch.manual_seed(0)
        self.workload, self.device, self.dtype = (workload := make()), device, dtype
        self.model, self.batch = workload.model.to(device).train(), [x.to(device) for x in workload.batch]
        self.call = torch.compile(self.model, backend="tileweld") if compiled else self.model
        self.optimizer = workload.optimizer(self.model.parameters())
        self.scaler = torch.amp.GradScaler(device, LOSS_SCALE, enabled=dtype == torch.float16)

    def forward(self) -> torch.Tensor:
        with torch.autocast(self.device, self.dtype, enabled=self.dtype != torch.float32):
            return self.workload.loss(self.call, *self.batch)

    def backward(self, loss: torch.Tensor) -> None:
        self.scaler.scale(loss).backward()

    def update(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.backward(self.forward())
            self.update()
        torch.get_device_module(self.device).synchronize()

    def gradients(self) -> np.ndarray:
        """Without dropout, whose numbers differ between devices."""
        self.model.train(not any(isinstance(each, torch.nn.Dropout) for each in self.model.modules()))
        self.backward(self.forward())
        found = torch.cat([each.grad.cpu().flatten() for each in self.model.parameters()]) / self.scaler.get_scale()
        self.model.train().zero_grad()
        return found.numpy()

    def median_seconds(self, budget: float = 1.5) -> float:
        times: list[float] = []
        while len(times) < 2 or sum(times) < budget:
            start = time.perf_counter()
            self.steps(STEPS_IN_A_ROW)
            times.append(time.perf_counter() - start)
        return statistics.median(times) / STEPS_IN_A_ROW


class Buffers:
    """Counts the bytes of Tileweld's buffers: those of tensors, of Programs' intermediates, and of pools."""

    def __init__(self) -> None:
        self.sizes, self.peak, allocate = dict[int, int](), 0, Session.allocate

        def counted(session: Session, size: int) -> Any:
            buffer = allocate(session, size)
            self.sizes[id(buffer)] = size
            weakref.finalize(buffer, self.sizes.pop, id(buffer))
            self.peak = max(self.peak, sum(self.sizes.values()))
            return buffer

        Session.allocate = counted

    def reset(self) -> None:
        self.peak = sum(self.sizes.values())


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int
    gradients: np.ndarray


def on_the_peer(make: Callable[[], Workload], dtype: torch.dtype) -> tuple[np.ndarray, Measured]:
    """Also gives the gradients in float32. PyTorch trains on one accelerator in a process, so this needs its own."""
    torch.backends.cudnn.allow_tf32 = False
    reference = Training(make, PEER, torch.float32).gradients()
    gc.collect()
    training = Training(make, PEER, dtype)
    gradients = training.gradients()
    training.steps(WARM_UP)
    if PEER != "cuda":
        return reference, Measured(training.median_seconds(), 0, gradients)
    torch.cuda.reset_peak_memory_stats()
    return reference, Measured(training.median_seconds(), torch.cuda.max_memory_allocated(), gradients)


def on_ours(make: Callable[[], Workload], dtype: torch.dtype, given: argparse.Namespace) -> tuple[int, Measured]:
    """Also gives the bytes by which its peak grows in any further steps."""
    import tileweld.torch

    tileweld.torch.configure(given.backend, fallback=False)
    tileweld.torch.wait_for_extension()
    buffers, training = Buffers(), Training(make, "tileweld", dtype, given.compiled)
    gradients = training.gradients()
    torch.tileweld.empty_cache()
    training.steps(WARM_UP)
    buffers.reset()
    measured = Measured(training.median_seconds(), buffers.peak, gradients)
    training.steps(given.steps)
    return buffers.peak - measured.peak_bytes, measured


def error(got: np.ndarray, want: np.ndarray) -> float:
    return math.sqrt(np.square(got - want).sum(dtype=np.float64) / np.square(want).sum(dtype=np.float64))


def in_a_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--backend")
    parser.add_argument("--compiled", action="store_true", help="with torch.compile, on Tileweld's device only")
    parser.add_argument("--dtype", choices=["float16", "bfloat16"], default="float16")
    parser.add_argument("--tiny", action="store_true", help="small copies of the models, to try it on a CPU driver")
    parser.add_argument("--steps", type=int, default=0, help="further steps, to see whether memory grows")
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    if PEER != "cuda" and not given.tiny:
        parser.error("PyTorch finds no CUDA device. With --tiny, the CPU takes its place")
    dtype = getattr(torch, given.dtype)
    print(f"| workload | tileweld, ms | {PEER}, ms | ratio | tileweld, MiB | {PEER}, MiB | error | {PEER}'s error |")
    print("|---|---:|---:|---:|---:|---:|---:|---:|")
    for name in given.workloads or WORKLOADS:
        make = functools.partial(WORKLOADS[name], given.tiny)
        reference, peer = in_a_process(on_the_peer, make, dtype)
        growth, ours = in_a_process(on_ours, make, dtype, given)
        times = f"{1e3 * ours.seconds:,.1f} | {1e3 * peer.seconds:,.1f} | {ours.seconds / peer.seconds:.2f}"
        later = f" (+{growth >> 20} in {given.steps} steps)" if given.steps else ""
        sizes = f"{ours.peak_bytes >> 20:,}{later} | {peer.peak_bytes >> 20:,}"
        errors = " | ".join(f"{error(each.gradients, reference):.1e}" for each in (ours, peer))
        print(f"| {name} | {times} | {sizes} | {errors} |", flush=True)


if __name__ == "__main__":
    main()
