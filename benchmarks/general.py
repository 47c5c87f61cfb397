"""A general variant beside the same model compiled for each exact shape: python -m benchmarks.general [MODEL...]

Each size that the model's published ONNX file leaves open is a Dim. Times are the device's, in float16.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import tileweld as tw
from tileweld.compiler import background

RANDOM = np.random.default_rng(0)
POOL = RANDOM.standard_normal(2**22, np.float32)
_REPEATS = 30


def weights(*shape: int, inputs: int = 100) -> np.ndarray:
    count = int(np.prod(shape))
    start = RANDOM.integers(POOL.size - count)
    return POOL[start : start + count].reshape(shape) * np.float32(inputs**-0.5)


def bert(graph: tw.Graph, layers: int, batch: Any, length: Any) -> tw.Tensor:
    def linear(x: tw.Tensor, width: int) -> tw.Tensor:
        return x @ weights(x.shape[-1], width, inputs=x.shape[-1]) + weights(width)

    def norm(x: tw.Tensor) -> tw.Tensor:
        return tw.layer_norm(x, 1 + weights(768), weights(768))

    def heads(x: tw.Tensor) -> tw.Tensor:
        return tw.permute(tw.reshape(linear(x, 768), (batch, length, 12, 64)), (0, 2, 1, 3))

    tokens, mask = (graph.input(name, (batch, length), "int32") for name in ("tokens", "mask"))
    x = norm(tw.gather(graph.constant(weights(4096, 768)), tokens) + graph.constant(weights(512, 768))[:length])
    bias = tw.where(tw.reshape(mask, (batch, 1, 1, length)) > 0, 0.0, float(np.finfo(np.float32).min))
    for _ in range(layers):
        attended = tw.permute(tw.attention(heads(x), heads(x), heads(x), bias), (0, 2, 1, 3))
        x = norm(x + linear(tw.reshape(attended, (batch, length, 768)), 768))
        x = norm(x + linear(tw.gelu(linear(x, 3072)), 768))
    return x


def resnet(graph: tw.Graph, layers: int, batch: Any, height: Any, width: Any) -> tw.Tensor:
    def conv(x: tw.Tensor, channels: int, side: int = 1, stride: int = 1) -> tw.Tensor:
        filters = weights(channels, side, side, x.shape[3], inputs=side * side * x.shape[3])
        return tw.conv2d(x, filters, weights(channels), stride=stride, padding=side // 2)

    x = tw.permute(graph.input("images", (batch, 3, height, width)), (0, 2, 3, 1))
    x = tw.max_pool(tw.relu(conv(x, 64, 7, 2)), 3, 2, 1)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(min(blocks, layers)):
            channels, stride = 64 << stage, 2 if stage and not block else 1
            inner = tw.relu(conv(tw.relu(conv(x, channels)), channels, 3, stride))
            x = tw.relu(conv(inner, 4 * channels) + (x if block else conv(x, 4 * channels, 1, stride)))
    return tw.mean(x, (1, 2)) @ weights(2048, 1000, inputs=2048) + weights(1000)


class Model(NamedTuple):
    build: Callable[..., tw.Tensor]
    dims: Sequence[tw.Dim]
    shapes: Sequence[tuple[int, ...]]


BATCH = tw.Dim("batch", 2**20)
MODELS = {
    "bert": Model(bert, (BATCH, tw.Dim("length", 512)), ((1, 128), (8, 77), (32, 128))),
    "resnet": Model(
        resnet, (BATCH, *(tw.Dim(name, 2**20) for name in "hw")), ((1, 224, 224), (8, 200, 264), (32, 224, 224))
    ),
}


def compiled(model: Model, sizes: Sequence[Any], args: argparse.Namespace) -> tuple[tw.Graph, tw.Program]:
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state
    graph = tw.Graph()
    graph.output("y", model.build(graph, args.layers, *sizes))
    return graph, tw.compile(graph, args.backend, precision="float16")


def feeds_for(graph: tw.Graph) -> dict[str, np.ndarray]:
    return {name: RANDOM.uniform(1, 9, x.shape).astype(x.dtype) for name, x in graph.inputs.items()}


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def measure(name: str, args: argparse.Namespace) -> None:
    model = MODELS[name]
    _, general = compiled(model, model.dims, args)
    for shape in args.shapes or model.shapes:
        (graph, exact), exact_seconds = timed(lambda shape=shape: compiled(model, shape, args))
        feeds = feeds_for(graph)
        got, first_seconds = timed(lambda feeds=feeds: general.run(feeds)["y"])
        error = np.linalg.norm(got - (want := exact.run(feeds)["y"])) / np.linalg.norm(want)
        profiles = [program.profile(feeds, repeats=_REPEATS) for program in (exact, general)]
        while background.Job.running is None:
            general.run(feeds)
        _, waited = timed(background.Job.running.wait)
        profiles.append(general.profile(feeds, repeats=_REPEATS))
        assert general.run(feeds)["y"].tobytes() == got.tobytes()
        exact_us, general_us, specialized_us = (1e6 * profile.seconds for profile in profiles)
        print(
            f"{name} {'x'.join(map(str, shape))} on {args.backend}: exact {exact_us:.0f} us, "
            f"general {general_us / exact_us:.2f}x, specialized {specialized_us / exact_us:.2f}x, error {error:.0e}. "
            f"Seconds: exact compile {exact_seconds:.1f}, first general run {first_seconds:.3f}, "
            f"specializing {waited:.1f}",
            flush=True,
        )
        for profile in profiles * args.kernels:
            print(*(f"{row.name}:{1e6 * row.seconds:.1f}" for row in profile.rows))
        exact.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*MODELS])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--shape", dest="shapes", action="append", type=lambda text: tuple(map(int, text.split("x"))))
    parser.add_argument("--layers", type=int, default=12, help="at most so many of each kind")
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's microseconds")
    args = parser.parse_args()
    for name in args.models:
        measure(name, args)


if __name__ == "__main__":
    main()
