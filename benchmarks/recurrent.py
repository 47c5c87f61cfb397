"""An LSTM through torch.export, beside cuDNN under a CUDA graph: python -m benchmarks.recurrent [BACKEND...]

Times are the wall clock's, in float16, with the data on the device.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import tileweld as tw

_RUNS, _ROUNDS = 20, 9


def microseconds(run: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(_RUNS):
            result = run()
        wait(result)
        return time.perf_counter() - start

    return 1e6 * statistics.median(seconds() for _ in range(_ROUNDS)) / _RUNS


def cudnn(module: torch.nn.Module, x: torch.Tensor) -> float:
    module, x, graph = copy.deepcopy(module).cuda(), x.cuda(), torch.cuda.CUDAGraph()
    module(x)
    with torch.cuda.graph(graph):
        module(x)
    return microseconds(graph.replay, lambda _: torch.cuda.synchronize())


def measure(program: torch.export.ExportedProgram, backend: str, x: torch.Tensor, want: torch.Tensor) -> str:
    with tw.load(program, backend) as model:
        compiled = model.specialize({"input": x.numpy()})
        feeds = {"input": compiled.device.upload(x.numpy())}
        taken = microseconds(lambda: compiled.run(feeds, to_host=False), lambda got: [*got.values()][-1].numpy())
        y = torch.from_numpy(next(iter(compiled.run(feeds).values())))
        return f"{taken:.0f} us, {len(compiled.kernels)} kernels, error {(y - want).norm() / want.norm():.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["opencl", "vulkan-direct"])
    for name, default in {"layers": 2, "units": 512, "batch": 16, "steps": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    module = torch.nn.LSTM(args.units, args.units, args.layers).half().eval().requires_grad_(False)
    x = torch.randn(args.steps, args.batch, args.units).half()
    want, _ = copy.deepcopy(module).double()(x.double())
    with tw.dynamic_steps():
        program = torch.export.export(module, (x,))
    for backend in args.backends:
        print(f"{backend}: {measure(program, backend, x, want)}", flush=True)
    if torch.cuda.is_available():
        print(f"cuDNN: {cudnn(module, x):.0f} us")


if __name__ == "__main__":
    main()
