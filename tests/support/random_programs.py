"""Random programs whose pads, slices, reshapes and ranges are computed from their inputs' shapes.

A program is written against a small library of operators, so one program runs as a graph, as ONNX and in PyTorch.
"""

import math
import random
from typing import NamedTuple

import numpy as np

import tileweld as tw
from tileweld.graph.ops.call import acting_as, constant
from tileweld.graph.ops.shapes import positions
from tileweld.graph.sizes import larger, smaller
from tileweld.graph.tensor import Origin

#: Each length in turn. They grow, shrink and come back, around the edges of buckets.
SERIES = (
    (5, 6, 7, 8, 31, 32, 33, 9),
    (32, 17, 16, 15, 5, 4, 3, 2),
    (3, 4, 5, 33, 12, 2, 1, 20),
    (12, 64, 65, 30, 6, 29, 7, 8),
    (9, 3, 2, 4, 18, 24, 6, 1),
    (20, 257, 256, 40, 33, 10, 0, 11),
)
#: The inputs' shapes, for two lengths.
LAYOUTS = (
    lambda n, m: [(n,)],
    lambda n, m: [(n, 4)],
    lambda n, m: [(3, n)],
    lambda n, m: [(2, n, 6)],
    lambda n, m: [(n, m)],
    lambda n, m: [(n, 3), (m, 3)],
    lambda n, m: [(m, n, 2), (n, 1)],
    lambda n, m: [(1, 2, n, m)],
)
_MOST_ELEMENTS, _MOST_VALUE = 200_000, 100


class GraphLibrary:
    """The operators, in Tileweld's graph API. The other libraries have the same methods."""

    add, multiply, maximum = map(staticmethod, (tw.add, tw.multiply, tw.maximum))
    tanh, exp, softmax, cumsum, matmul = map(staticmethod, (tw.tanh, tw.exp, tw.softmax, tw.cumsum, tw.matmul))
    reshape, permute, concat, expand = map(staticmethod, (tw.reshape, tw.permute, tw.concat, tw.broadcast_to))
    larger, smaller = staticmethod(larger), staticmethod(smaller)

    def __init__(self, graph):
        self.graph, self.constant = graph, graph.constant

    def shape(self, x):
        return list(x.shape)

    def number(self, size):
        with acting_as(Origin("number", self.graph._scope)):
            return constant(size, np.dtype("float32"))

    def arange(self, start, count):
        with acting_as(Origin("arange", self.graph._scope)):
            return positions(larger(count, 0), 0, 1) + start

    def as_float(self, x):
        return tw.cast(x, "float32")

    def where_below(self, indices, size, x, fill):
        return tw.where(indices < size, x, fill)

    def wrapped_gather(self, x, indices, axis):
        return tw.gather(x, indices % x.shape[axis], axis)

    def reduce(self, kind, x, axis):
        return getattr(tw, kind)(x, axis, keepdims=True)

    def pad(self, x, axis, before, after, mode, fill):
        return tw.pad(x, [(before, after) if at == axis else (0, 0) for at in range(x.ndim)], mode, fill)

    def slice(self, x, axis, start, stop, step):
        return tw.slice(x, [start], [stop], [axis], [step])

    def flip(self, x, axis):
        return self.slice(x, axis, None, None, -1)

    def conv(self, lines, taps, stride, padding):
        """Along the last axis of (lines, 1, length), as `max_pool` is."""
        weights = taps.reshape(1, 1, -1, 1)
        return tw.conv2d(lines[..., None], weights, stride=(1, stride), padding=(0, padding))[..., 0]

    def max_pool(self, lines, window, stride, padding):
        return tw.max_pool(lines[..., None], (1, window), (1, stride), (0, padding))[..., 0]

    def average_pool(self, lines, window, stride, padding):
        return tw.average_pool(lines[..., None], (1, window), (1, stride), (0, padding))[..., 0]

    def conv_transpose(self, lines, taps, stride):
        return tw.conv2d_transpose(lines[..., None], taps.reshape(1, 1, -1, 1), stride=(1, stride))[..., 0]

    def resize(self, lines, size, align_corners):
        coordinates = "align_corners" if align_corners else "half_pixel"
        return tw.resize(lines, size, method="bilinear", coordinates=coordinates, axes=[2])

    def sort(self, x, axis):
        return tw.sort(x, axis)


def _put(shape, axis, *sizes):
    return [*shape[:axis], *sizes, *shape[axis + 1 :]]


def _along(lib, vector, axis, rank):
    return lib.reshape(vector, [lib.shape(vector)[0]] + [1] * (rank - axis - 1))


#: Sizes from an axis's length n, another axis's m, and a small constant k.
SIZES = (
    lambda lib, n, m, k: k,
    lambda lib, n, m, k: 0,
    lambda lib, n, m, k: n,
    lambda lib, n, m, k: m,
    lambda lib, n, m, k: n // k,
    lambda lib, n, m, k: n % k,
    lambda lib, n, m, k: m % k,
    lambda lib, n, m, k: (k - n % k) % k,
    lambda lib, n, m, k: (n + k - 1) // k * k - n,
    lambda lib, n, m, k: n - n % k,
    lambda lib, n, m, k: n - 1,
    lambda lib, n, m, k: n - k,
    lambda lib, n, m, k: 0 - n // k,
    lambda lib, n, m, k: -1,
    lambda lib, n, m, k: n + m,
    lambda lib, n, m, k: n * m // k,
    lambda lib, n, m, k: lib.smaller(n, m),
    lambda lib, n, m, k: lib.larger(k * 4 - n, 0),
)


class Choice(NamedTuple):
    """All that a step leaves to chance."""

    kind: str
    x: int
    y: int
    axis: int
    other_axis: int
    sizes: tuple[int, int]
    k: int
    option: int
    weights: np.ndarray


def _pad(lib, c, x, y, axis, first, second):
    return lib.pad(x, axis, 0 if c.option % 3 else first, second, "constant", c.option % 2 * 1.5)


def _mirror(lib, c, x, y, axis, first, second):
    return lib.pad(x, axis, c.option % 2, second, ("edge", "reflect")[c.option // 2 % 2], 0)


def _windows(lib, c, x, y, axis, first, second):
    """Pads up to a multiple, and then splits the axis into windows."""
    shape = lib.shape(x)
    width = (c.k - shape[axis] % c.k) % c.k
    padded = lib.pad(x, axis, 0, width, "constant", 0.0)
    return lib.reshape(padded, _put(shape, axis, (shape[axis] + width) // c.k, c.k))


def _slice(lib, c, x, y, axis, first, second):
    start, stop = ((first, None), (None, first), (first, second))[c.option % 3]
    return lib.slice(x, axis, start, stop, 1 + (c.option > 8) * (c.k - 1))


def _roll(lib, c, x, y, axis, first, second):
    return lib.concat([lib.slice(x, axis, first, None, 1), lib.slice(x, axis, None, first, 1)], axis)


def _merge(lib, c, x, y, axis, first, second):
    shape = lib.shape(x)
    merged = -1 if c.option % 2 else shape[axis] * shape[axis + 1]
    return lib.reshape(x, [*shape[:axis], merged, *shape[axis + 2 :]])


def _regroup(lib, c, x, y, axis, first, second):
    return lib.reshape(x, lib.shape(x)[::-1])


def _transpose(lib, c, x, y, axis, first, second):
    rank = len(lib.shape(x))
    return lib.permute(x, [*range(axis + 1, rank), *range(axis + 1)])


def _repeat(lib, c, x, y, axis, first, second):
    shape = lib.shape(x)
    return lib.expand(lib.reshape(x, _put(shape, axis, 1, shape[axis])), _put(shape, axis, first, shape[axis]))


def _wave(lib, c, x, y, axis, first, second):
    shape = lib.shape(x)
    places = lib.multiply(lib.as_float(lib.arange(first, shape[axis])), lib.constant(0.03))
    return lib.add(x, _along(lib, places, axis, len(shape)))


def _mask(lib, c, x, y, axis, first, second):
    shape = lib.shape(x)
    return lib.where_below(_along(lib, lib.arange(0, shape[axis]), axis, len(shape)), first, x, -2.0)


def _scale(lib, c, x, y, axis, first, second):
    return lib.add(x, lib.multiply(lib.number(first * second), lib.constant(0.001)))


def _table(lib, c, x, y, axis, first, second):
    shape = lib.shape(x)
    return lib.add(
        x, _along(lib, lib.slice(lib.constant(c.weights), 0, first, first + shape[axis], 1), axis, len(shape))
    )


def _swapped(lib, x):
    rank = len(lib.shape(x))
    return lib.permute(x, [*range(rank - 2), rank - 1, rank - 2])


def _gram(lib, c, x, y, axis, first, second):
    products = lib.matmul(x, _swapped(lib, y)) if c.option % 2 else lib.matmul(_swapped(lib, x), y)
    return lib.multiply(products, lib.constant(0.125))


def _attend(lib, c, x, y, axis, first, second):
    return lib.matmul(lib.softmax(lib.matmul(lib.tanh(x), _swapped(lib, lib.tanh(y))), -1), y)


def _lines(lib, x):
    shape = lib.shape(x)
    return lib.reshape(x, [math.prod(shape[:-1]), 1, shape[-1]])


def _slide(lib, c, x, y, axis, first, second):
    lines, stride, padding = _lines(lib, x), 1 + c.option % 3, c.option // 6
    if c.k % 2:
        return lib.max_pool(lines, 3, stride, padding)
    return lib.conv(lines, c.weights[:3], stride, padding)


STEPS = {
    "exp": lambda lib, c, x, *_: lib.exp(lib.tanh(x)),
    "add": lambda lib, c, x, y, *_: lib.add(x, y),
    "multiply": lambda lib, c, x, y, *_: lib.multiply(x, y),
    "maximum": lambda lib, c, x, y, *_: lib.maximum(x, y),
    "reduce": lambda lib, c, x, y, axis, *_: lib.reduce(("sum", "mean", "max", "min")[c.option % 4], x, axis),
    "softmax": lambda lib, c, x, y, axis, *_: lib.softmax(x, axis),
    "cumsum": lambda lib, c, x, y, axis, *_: lib.cumsum(lib.multiply(x, lib.constant(0.25)), axis),
    "concat": lambda lib, c, x, y, axis, *_: lib.concat([x, y, x][: 2 + c.option % 2], axis),
    "sort": lambda lib, c, x, y, axis, *_: lib.sort(x, axis),
    "average": lambda lib, c, x, *_: lib.average_pool(_lines(lib, x), 3, 1 + c.option % 3, 1),
    "spread": lambda lib, c, x, *_: lib.conv_transpose(_lines(lib, x), c.weights[: 3 + c.k % 2], 1 + c.option % 3),
    "resize": lambda lib, c, x, y, axis, first, second: lib.resize(_lines(lib, x), first + 2, c.option % 2),
    "flip": lambda lib, c, x, y, axis, *_: lib.flip(x, axis),
    "gather": lambda lib, c, x, y, axis, first, second: lib.wrapped_gather(x, lib.arange(first, second), axis),
    **{
        step.__name__[1:]: step
        for step in (
            _pad,
            _mirror,
            _windows,
            _slice,
            _roll,
            _merge,
            _regroup,
            _transpose,
            _repeat,
            _wave,
            _mask,
            _scale,
            _table,
            _gram,
            _attend,
            _slide,
        )
    },
}
_KINDS = [*STEPS, "pad", "pad", "slice", "slice", "windows", "exp", "reduce", "concat", "add"]


def _apply(lib, c, values):
    x, y = values[c.x], values[c.y]
    n, m = lib.shape(x)[c.axis], lib.shape(y)[c.other_axis]
    return STEPS[c.kind](lib, c, x, y, c.axis, SIZES[c.sizes[0]](lib, n, m, c.k), SIZES[c.sizes[1]](lib, n, m, c.k))


class RandomProgram:
    """Its steps are valid at all of its lengths."""

    def __init__(self, seed):
        self.seed, chance = seed, random.Random(seed)
        self.layout = chance.choice(LAYOUTS)
        self.lengths = list(zip(chance.choice(SERIES), chance.choice(SERIES[:3]), strict=True))
        self.steps = []
        self._feeds = [self.feeds(*pair) for pair in self.lengths]
        known, count = [list(feeds.values()) for feeds in self._feeds], chance.randint(3, 7)
        for _ in range(200):
            step = self._choose(chance, known[0])
            if len(self.steps) < count and all(results := [_tried(step, values) for values in known]):
                self.steps.append(step)
                known = [values + result for values, result in zip(known, results, strict=True)]
        used = {at for step in self.steps for at in (step.x, step.y)}
        self.results = [at for at in range(len(self._feeds[0]), len(known[0])) if at not in used or at % 3 == 0]

    def _choose(self, chance, values):
        x, y = (len(values) - 1 if chance.random() < 0.6 else chance.randrange(len(values)) for _ in "xy")
        axes = (chance.randrange(values[at].ndim) for at in (x, y))
        sizes = chance.randrange(len(SIZES)), chance.randrange(len(SIZES))
        weights = np.random.default_rng(chance.randrange(99)).standard_normal(600, np.float32)
        return Choice(
            chance.choice(_KINDS), x, y, *axes, sizes, chance.choice((2, 3, 4, 7, 16)), chance.randrange(12), weights
        )

    def feeds(self, n, m):
        generator = np.random.default_rng((self.seed, n, m))
        return {f"x{at}": generator.standard_normal(shape, np.float32) for at, shape in enumerate(self.layout(n, m))}

    def __call__(self, lib, *inputs):
        values = list(inputs)
        for step in self.steps:
            values.append(_apply(lib, step, values))
        return [values[at] for at in self.results]

    def graph(self, n, m):
        graph = tw.Graph()
        inputs = [graph.input(f"x{at}", shape) for at, shape in enumerate(self.layout(n, m))]
        for at, result in enumerate(self(GraphLibrary(graph), *inputs)):
            graph.output(f"y{at}", result)
        return graph

    def __repr__(self):
        return "\n".join([f"seed {self.seed}, {self.layout('n', 'm')}", *(str(step[:-1]) for step in self.steps)])


def _tried(step, values):
    """A list of the step's result, unless the step fails or gives something extreme."""
    graph = tw.Graph()
    inputs = [graph.input(str(at), x.shape) for at, x in enumerate(values)]
    try:
        y = graph.output("y", _apply(GraphLibrary(graph), step, inputs))
        if y.size > _MOST_ELEMENTS or y.ndim > 5 or not (y.size or not values[0].size):
            return []
        y = tw.reference(graph, {str(at): x for at, x in enumerate(values)})["y"]
    except (tw.TileweldError, IndexError, ValueError):
        return []
    return [y] * bool((abs(y) < _MOST_VALUE).all())


def assert_close(got, want, what):
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape, what
    np.testing.assert_allclose(got, want, 0, 1e-4 * (1 + abs(want).max(initial=0)), err_msg=what)
