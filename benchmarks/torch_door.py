"""Times a call through torch.compile(backend="tileweld") against the same model through ONNX, host to host.

    python -m benchmarks.torch_door [--backend NAME] [--precision float16] [MODEL ...]

It needs PyTorch, torchvision and onnx. The weights are random. The two take turns, and each figure is a median.
"""

import argparse
import io
import statistics
import time
import warnings

import numpy as np
import torch
from torch import nn

import tileweld as tw
from tileweld.dynamo.backend import backend
from tileweld.runtime.selection import select


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x):
        q, k, v = (f(x).view(*x.shape[:2], self.heads, -1).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = self.first(x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)))
        return self.second(x + self.mlp(x))


def resnet50():
    import torchvision

    return torchvision.models.resnet50(), torch.randn(1, 3, 224, 224)


def encoder():
    """The shape of MiniLM-L6, on 128 tokens."""
    layers = nn.Sequential(nn.Embedding(30522, 384), *(Block(384, 12) for _ in range(6)))
    return layers, torch.randint(30522, (1, 128))


def linear():
    """So small that it shows the cost of a call."""
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU()), torch.randn(1, 64)


MODELS = {make.__name__: make for make in (linear, resnet50, encoder)}


def medians(calls, seconds):
    times, end = [[] for _ in calls], time.perf_counter() + seconds
    while time.perf_counter() < end:
        for call, taken in zip(calls, times, strict=True):
            for _ in range(5):
                start = time.perf_counter()
                call()
                taken.append(time.perf_counter() - start)
    return [1e6 * statistics.median(taken[len(taken) // 4 :]) for taken in times]


def measure(name, options, seconds):
    torch.manual_seed(0)
    module, x = MODELS[name]()
    file, feeds = io.BytesIO(), {"x": x.numpy()}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (x,), file, input_names=["x"], output_names=["y"], dynamo=False)
    compiled = torch.compile(module, backend=backend, options={**options, "fallback": False})
    with tw.load(file.getvalue(), **options) as model, torch.no_grad():
        want, got = module(x).numpy(), compiled(x).numpy()
        model.run(feeds)
        onnx, door = medians([lambda: model.run(feeds), lambda: compiled(x)], seconds)
    error, limit = np.linalg.norm(got - want) / np.linalg.norm(want), 1.2 * onnx + 150
    print(f"| {name} | {onnx:,.0f} | {door:,.0f} | {limit:,.0f} | {error:.1e} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; all by default")
    parser.add_argument("--backend")
    parser.add_argument("--precision", choices=["float32", "float16"], default="float32")
    parser.add_argument("--seconds", type=float, default=0.7, help="how long each model is timed")
    given = parser.parse_args()
    if unknown := set(given.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}")
    device = select(given.backend, None)
    print(f"{device}, {given.precision}, PyTorch {torch.__version__}\n")
    print(
        "| model | ONNX, µs | torch.compile, µs | 1.2 × ONNX + 150 | error against eager |\n|---|---:|---:|---:|---:|"
    )
    for name in given.models or MODELS:
        measure(name, {"device": device, "precision": given.precision}, given.seconds)


if __name__ == "__main__":
    main()
