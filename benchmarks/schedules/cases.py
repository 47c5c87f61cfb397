"""One-kernel graphs, named by their shapes: `conv:float16:32:56:64:256:1:1:add` or `matmul:int8:512:512:512`."""

import random

import numpy as np

import tileweld as tw
from tileweld import fusion
from tileweld.blueprint.capabilities import Capabilities


def _resnet50() -> list[str]:
    layers, channels, size = ["224:3:64:7:2:"], 64, 56
    for width in (64, 128, 256, 512):
        stride = 1 if width == 64 else 2
        layers += [f"{size}:{channels}:{width}:1:1:", f"{size}:{width}:{width}:3:{stride}:"]
        layers += [f"{size}:{channels}:{4 * width}:1:{stride}:"]
        channels, size = 4 * width, size // stride
        layers += [f"{size}:{width}:{channels}:1:1:add", f"{size}:{channels}:{width}:1:1:"]
        layers += [f"{size}:{width}:{width}:3:1:"]
    return layers


def _mobilenet_v2() -> list[str]:
    layers, channels, size = ["224:3:32:3:2:", "112:32:32:3:1:depthwise", "112:32:16:1:1:"], 16, 112
    for width, stride in ((24, 2), (32, 2), (64, 2), (96, 1), (160, 2), (320, 1)):
        wide = 6 * channels
        layers += [f"{size}:{channels}:{wide}:1:1:", f"{size}:{wide}:{wide}:3:{stride}:depthwise"]
        channels, size = width, size // stride
        layers += [f"{size}:{6 * width}:{width}:1:1:add"]
    return [*layers[:-1], "7:320:1280:1:1:"]


def _drawn(seed: int) -> str:
    """A product or a convolution of any size that a model might have. It takes a large GPU at most 0.2 ms."""
    draw = random.Random(seed)

    def size(least: int, most: int, *units: int) -> int:
        unit = draw.choice(units or (1,))
        return max(1, round(least * (most / least) ** draw.random() / unit)) * unit

    dtype = draw.choices(["float16", "float32", "int8"], (7, 2, 1))[0]
    kind = draw.choices(["dense", "conv", "matmul", "few"], (9, 8, 1, 2) if dtype != "int8" else (3, 0, 1, 0))[0]
    while True:
        if kind == "conv":
            batch, side, window, stride = (
                size(1, 64),
                size(6, 128),
                draw.choice((1, 1, 3, 3)),
                draw.choice((1, 1, 1, 2)),
            )
            channels, outputs = (size(16, 1536, 8, 32, 64) for _ in range(2))
            channels = 3 if side > 64 and window == 3 and draw.random() < 0.5 else channels
            m, n, k = batch * (side // stride) ** 2, outputs, channels * window**2
            name = f"conv:{dtype}:{batch}:{side}:{channels}:{outputs}:{window}:{stride}:{draw.choice(('', 'add'))}"
        else:
            m, n, k = size(12, 40000), size(64, 8192, 8, 64, 128), size(64, 8192, 16, 64, 128)
            m, n = (m, n) if kind != "few" else draw.choice(((size(1, 8), n), (size(1, 8), n), (m, size(1, 8))))
            ending = "" if dtype == "int8" else draw.choice(("", "add", "gelu", "qkv"))
            name = f"{'matmul' if kind == 'matmul' else 'dense'}:{dtype}:{m}:{n}:{k}:{ending}"
        if (1e5 if kind == "few" else 2e7) < m * n * k < (3e9 if dtype == "float32" else 2e10) and m * max(n, k) < 4e7:
            return name


def expand(name: str) -> list[str]:
    """`resnet50:float16:32` and `mobilenet_v2:float16:1` stand for their layers, `minilm:float32:128` for its own.

    `random:0:100` stands for a hundred shapes that are drawn from the seeds 0 to 99.
    """
    kind, dtype, *rest = name.split(":")
    if kind == "random":
        return [_drawn(seed) for seed in range(int(dtype), int(rest[0]))]
    if kind == "transformer":
        tokens, width = map(int, rest)
        layers = ((width, width, "qkv"), (width, width, "add"), (4 * width, width, "gelu"), (width, 4 * width, "add"))
        return [f"dense:{dtype}:{tokens}:{n}:{k}:{ending}" for n, k, ending in layers]
    if kind == "minilm":
        return [f"dense:{dtype}:{rest[0]}:{n}:{k}" for n, k in ((384, 384), (1536, 384), (384, 1536))]
    if kind in ("resnet50", "mobilenet_v2"):
        layers = _resnet50() if kind == "resnet50" else _mobilenet_v2()
        convolutions = (f"conv:{dtype}:{rest[0]}:{layer}" for layer in layers)
        return [*dict.fromkeys(convolutions), f"dense:{dtype}:{rest[0]}:1000:{2048 if kind == 'resnet50' else 1280}"]
    return [name]


def _graph(name: str) -> tw.Graph:
    kind, dtype, *rest = name.split(":")
    sizes, g = [int(each) for each in rest if each.isdigit()], tw.Graph()

    def weights(*shape: int) -> tw.Tensor:
        return g.constant(np.ones(shape, dtype))

    if kind in ("matmul", "dense"):
        m, n, k = sizes
        a, b = g.input("a", (m, k), dtype), weights(k, n) if kind == "dense" else g.input("b", (k, n), dtype)
        y = tw.matmul_integer(a, b) if "int" in dtype else a @ b
        if rest[-1] == "gelu":
            y = tw.gelu(y + weights(n))
        elif rest[-1] == "gate":
            y = tw.gelu(y + weights(n)) * (a @ (weights(k, n) * 2))
        elif rest[-1] == "qkv":
            for at in (1, 2):
                g.output(f"y{at}", a @ (weights(k, n) * (at + 1)) + weights(n))
        elif rest[-1] == "add":
            y = y + weights(n) + g.input("addend", y.shape, dtype)
    elif kind == "attention":
        batch, heads, shared, length, width = sizes
        q, k, v = (g.input(x, (batch, heads if x == "q" else shared, length, width), dtype) for x in "qkv")
        mask = g.input("mask", (batch, 1, length, length), dtype) if rest[-1] == "mask" else None
        y = tw.attention(q, k, v, mask, causal=rest[-1] == "causal")
    elif kind == "conv":
        batch, size, channels, outputs, window, stride = sizes
        groups = channels if rest[-1] == "depthwise" else 1
        x, w = g.input("x", (batch, size, size, channels), dtype), weights(outputs, window, window, channels // groups)
        y = tw.conv2d(x, w, weights(outputs), stride=stride, padding=window // 2, groups=groups)
        y = tw.relu(y + g.input("addend", y.shape, dtype) if rest[-1] == "add" else y)
    elif kind == "chain":
        x = g.input("x", sizes, dtype) * g.input("z", sizes, dtype) + weights(sizes[-1])
        y = tw.floor(8 * tw.clip(tw.tanh(3 * tw.sigmoid(x) - 1), 0, 0.9))
    else:
        x = g.input("x", sizes, dtype)
        y = {
            "softmax": lambda: tw.softmax(x * 0.125, axis=-1),
            "permute": lambda: tw.permute(x, (0, 2, 3, 1)),
            "mean": lambda: tw.mean(x, (1, 2)),
            "pool": lambda: tw.max_pool(x, 3, stride=2, padding=1),
        }[kind]()
    g.output("y", y)
    return g


def plan(name: str, capabilities: Capabilities) -> fusion.Plan:
    return fusion.plan(_graph(name).computation(), capabilities)


def group(name: str, capabilities: Capabilities) -> fusion.Group:
    """The case's heaviest kernel. Only shapes matter: a sweep fills every buffer with random data."""
    return max(plan(name, capabilities).groups, key=lambda each: each.body.flops)
