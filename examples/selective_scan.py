"""Mamba's selective scan as one kernel of your own, for any length and on any backend.

python examples/selective_scan.py --length 1000
"""

import argparse
import sys

import numpy as np

import tileweld as tw


def selective_scan(k, x, dt, a, b, c, y):
    """x, dt and y are (batch, length, channels), a is (channels, states), and b and c are (batch, length, states).

    Each invocation walks one channel of one sequence. Its state stays in registers, and never reaches memory.
    """
    batches, length, channels = x.shape
    batch, channel = k.grid(batches, channels)
    decay = a[channel]
    state = k.variable(np.zeros(decay.shape))
    with k.loop(length) as t:
        step = dt[batch, t, channel]
        state.set(tw.exp(step * decay) * state.get() + step * x[batch, t, channel] * b[batch, t])
        y[batch, t, channel] = tw.sum(state.get() * c[batch, t])


def infer(x, dt, a, b, c):
    if dt.shape != x.shape or a.shape[0] != x.shape[2] or not b.shape == c.shape == (*x.shape[:2], a.shape[1]):
        raise ValueError(f"the shapes of {x}, {dt}, {a}, {b} and {c} don't fit together")
    return x.shape, x.dtype


def reference(x, dt, a, b, c):
    state, y = np.zeros((len(x), *a.shape)), np.empty(x.shape)
    for t in range(x.shape[1]):
        state = np.exp(dt[:, t, :, None] * a) * state + (dt[:, t] * x[:, t])[..., None] * b[:, t, None]
        y[:, t] = np.einsum("bcs,bs->bc", state, c[:, t])
    return y


scan = tw.kernel(selective_scan, infer, reference)


def mamba_layer(channels: int, states: int) -> tw.Graph:
    """The scan among ordinary operators, with random weights. The gate after it joins its kernel."""
    random, graph = np.random.default_rng(0), tw.Graph()
    x = graph.input("x", (1, tw.Dim("length", max=4096), channels))

    def project(width: int) -> tw.Tensor:
        return x @ (random.standard_normal((channels, width)) / np.sqrt(channels))

    a = -random.uniform(0.1, 2, (channels, states))
    graph.output("y", scan(x, tw.softplus(project(channels)), a, project(states), project(states)) * tw.sigmoid(x))
    return graph


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=200)
    parser.add_argument("--channels", type=int, default=128)
    parser.add_argument("--backend", help="a backend, or auto")
    parser.add_argument("--device", help="an index, or part of a name")
    args = parser.parse_args(arguments)

    graph = mamba_layer(args.channels, states=16)
    feeds = {"x": np.random.default_rng(1).standard_normal((1, args.length, args.channels), np.float32)}
    with tw.compile(graph, args.backend, device=args.device) as program:
        got, want = program.run(feeds)["y"], tw.reference(graph, feeds)["y"]
        print(f"Device: {program.device}")
        for kernel in program.kernels:
            print(f"Kernel: {', '.join(kernel.ops)}")
    error = np.linalg.norm(got - want) / (np.linalg.norm(want) or 1)
    print(f"Relative error against NumPy: {error:.1e}")
    return 0 if error < 1e-4 else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except tw.TileweldError as error:
        sys.exit(f"Error: {error}")
