"""Graphs whose kernels hold every primitive of the releases, and a device that is the same on every machine.

The releases' stored results in tests/compatibility are for these, so leave them as they are, and add others.
"""

import numpy as np

import tileweld as tw
from support.spy import spied
from tileweld.plugin import Capabilities

_CAPABILITIES = Capabilities(
    kind="gpu",
    compute_units=4,
    lockstep=8,
    max_workgroup=256,
    workgroup_memory=16 << 10,
    max_groups=65535,
    vector_width=4,
)


def device():
    return spied(name="a small GPU", driver="1", capabilities=_CAPABILITIES)


def _weights(g, *shape, dtype="float32"):
    return g.constant((np.sin(np.arange(1, 1 + np.prod(shape))) / 4).reshape(shape), dtype)


def _convolutions(g):
    x = tw.relu(tw.conv2d(g.input("x", (2, 12, 12, 8)), _weights(g, 16, 3, 3, 8), _weights(g, 16), padding=1))
    y = tw.clip(tw.conv2d(x, _weights(g, 16, 3, 3, 1), padding=1, groups=16), 0, 6)
    y = tw.max_pool(x + tw.conv2d(y, _weights(g, 16, 1, 1, 16)), 3, stride=2, padding=1)
    return tw.mean(y, (1, 2)) @ _weights(g, 16, 10)


def _encoder(g):
    x = tw.gather(_weights(g, 50, 32), g.input("x", (24,), "int32"), 0)
    x = tw.layer_norm(x, _weights(g, 32), _weights(g, 32))
    q, k, v = (tw.reshape(x @ (_weights(g, 32, 32) * scale), (24, 2, 16)) for scale in (1, 0.5, 2))
    attention = tw.softmax(tw.permute(q, (1, 0, 2)) @ tw.permute(k, (1, 2, 0)) * 0.25)
    x = tw.layer_norm(x + tw.reshape(tw.permute(attention @ tw.permute(v, (1, 0, 2)), (1, 0, 2)), (24, 32)))
    return tw.gelu(x @ _weights(g, 32, 64) + _weights(g, 64))


def _halves(g):
    x = g.input("x", (40, 64), "float16") @ _weights(g, 64, 48, dtype="float16")
    return tw.softmax(tw.layer_norm(x)) + tw.mean(x, -1, keepdims=True)


def _views(g):
    x = g.input("x", (30, 44), "uint8")
    y = tw.concat([tw.pad(x[::-1, 2:40:2], ((0, 0), (1, 2)), value=3), tw.broadcast_to(x[:, :1], (30, 6))], 1)
    return tw.argmax(tw.matmul_integer(y, tw.permute(y, (1, 0)), 3, 5, tw.GemmConfig(reshape_rhs=True)), 1)


#: How each is built and compiled.
GRAPHS = {
    "convolutions": (_convolutions, {}),
    "convolutions in float16": (_convolutions, {"precision": "float16"}),
    "encoder in float16": (_encoder, {"precision": "float16"}),
    "halves": (_halves, {}),
    "halves unfused": (_halves, {"fuse": False}),
    "views": (_views, {}),
}


def compiled(name, target, **more):
    (build, options), graph = GRAPHS[name], tw.Graph()
    graph.output("y", build(graph))
    return graph, tw.compile(graph, device=target, **options, **more)


def _product(g):
    return g.input("x", (1, 4)) @ np.full((4, 4), 100) @ np.full((4, 1), 0.001)


def _attention(g):
    x = g.input("x", (2, 24, 32))
    q, k = (tw.layer_norm(x) @ (_weights(g, 32, 32) * scale) for scale in (1, 0.5))
    mixed = tw.softmax(q @ tw.permute(k, (0, 2, 1)) * 0.25) @ (x @ _weights(g, 32, 32))
    return tw.gelu(mixed @ _weights(g, 32, 64)) @ _weights(g, 64, 16)


def _classifier(g):
    x = g.input("x", (32, 32)) @ _weights(g, 32, 48)
    return tw.log(tw.softmax(tw.layer_norm(x) @ _weights(g, 48, 16)))


def _perceptron(g):
    return tw.relu(g.input("x", (32, 32)) @ _weights(g, 32, 48)) @ _weights(g, 48, 16)


#: How each is built, and the size of the inputs that take one of its tensors out of float16's range.
OUT_OF_RANGE = {
    "product": (_product, 1e4),
    "convolutions": (_convolutions, 1e6),
    "attention": (_attention, 1e6),
    "classifier": (_classifier, 1e6),
    "tiny": (_perceptron, 1e-7),
}


def out_of_range(name, target):
    """Compiles it in float16. Gives the graph, the Program, and such an input."""
    (build, size), graph = OUT_OF_RANGE[name], tw.Graph()
    graph.output("y", build(graph))
    x = np.random.default_rng(0).standard_normal(graph.inputs["x"].shape) * size
    return graph, tw.compile(graph, device=target, precision="float16"), {"x": x.astype(np.float32)}
