"""One-kernel graphs, named by their shapes: `conv:float16:32:56:64:256:1:1:add` or `matmul:int8:512:512:512`."""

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


def expand(name: str) -> list[str]:
    """`resnet50:float16:32` and `mobilenet_v2:float16:1` stand for their layers, `minilm:float32:128` for its own."""
    kind, dtype, *rest = name.split(":")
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
        elif rest[-1] == "add":
            y = y + weights(n) + g.input("addend", y.shape, dtype)
    elif kind == "attention":
        batch, heads, shared, length, width = sizes
        q, k, v = (g.input(x, (batch, heads if x == "q" else shared, length, width), dtype) for x in "qkv")
        y = tw.attention(q, k, v, causal=rest[-1] == "causal")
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


def group(name: str, capabilities: Capabilities) -> fusion.Group:
    """The case's last kernel. Only shapes matter: a sweep fills every buffer with random data."""
    return fusion.plan(_graph(name).computation(), capabilities).groups[-1]
