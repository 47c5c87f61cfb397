"""int64 over its whole range, against Python's own integers."""

import itertools
import math

import numpy as np
import pytest

import tileweld as tw
from tileweld import fusion
from tileweld.fusion.legalize import legalize
from tileweld.graph.intervals import intervals
from tileweld.graph.ops.call import operator
from tileweld.graph.ops.elementwise import elementwise
from tileweld.graph.reference import trace
from tileweld.graph.tensor import ancestors

LEAST, GREATEST = -(2**63), 2**63 - 1
EDGES = [0, 1, 2, 3, 31, 32, 33, 63, 64, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 1, 2**53 + 1, 2**62, GREATEST]
EDGES += [-n for n in EDGES[1:]] + [LEAST]


def spread(*shape, seed=0):
    """Of every width."""
    random = np.random.default_rng([seed, *shape])
    return random.integers(LEAST, GREATEST, shape, endpoint=True) >> random.integers(0, 64, shape)


def wrapped(values):
    return np.array((np.asarray(values, object) + 2**63) % 2**64 - 2**63).astype(np.int64)


def quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def run(function, *arrays, backend="vulkan-direct"):
    graph = tw.Graph()
    feeds = {f"x{at}": x for at, x in enumerate(arrays)}
    made = function(*(graph.input(name, x.shape, x.dtype) for name, x in feeds.items()))
    for at, y in enumerate(made if isinstance(made, tuple) else (made,)):
        graph.output(f"y{at}", y)
    got = tuple(tw.compile(graph, backend).run(feeds).values())
    for each, want in zip(got, tw.reference(graph, feeds).values(), strict=True):
        assert want.dtype.kind == "f" or (each.dtype == want.dtype and np.array_equal(each, want))
    return got if isinstance(made, tuple) else got[0]


BINARY = {
    "add": (tw.add, lambda a, b: a + b),
    "subtract": (tw.subtract, lambda a, b: a - b),
    "multiply": (tw.multiply, lambda a, b: a * b),
    "divide": (tw.divide, quotient),
    "floor_divide": (tw.floor_divide, lambda a, b: a // b if b else 0),
    "remainder": (tw.remainder, lambda a, b: a % b if b else a),
    "minimum": (tw.minimum, min),
    "maximum": (tw.maximum, max),
    "less": (tw.less, lambda a, b: a < b),
    "less_equal": (tw.less_equal, lambda a, b: a <= b),
    "equal": (tw.equal, lambda a, b: a == b),
    "bits": (lambda a, b: (a & b) ^ ~(a | 5), lambda a, b: (a & b) ^ ~(a | 5)),
    "signs": (
        lambda a, b: abs(a) + tw.relu(-b) * tw.sign(a),
        lambda a, b: abs(a) + max(int(wrapped(-b)), 0) * int(np.sign(a)),
    ),
    "left_shift": (tw.left_shift, lambda a, b: a << b if 0 <= b < 64 else 0),
    "right_shift": (tw.right_shift, lambda a, b: a >> (b if 0 <= b < 64 else 63)),
    "small power": (
        lambda a, b: a ** tw.clip(b, -3, 7),
        lambda a, b: pow(a, min(b, 7), 2**64) if b >= 0 else a ** (max(b, -3) & 1) if abs(a) == 1 else 0,
    ),
}


@pytest.mark.parametrize("name", BINARY)
def test_elementwise(name, backend):
    pairs = np.array([*itertools.product(EDGES, EDGES), *spread(4001, 2).tolist()]).T
    function, exact = BINARY[name]
    got = run(function, *pairs, backend=backend)
    np.testing.assert_array_equal(got, wrapped([exact(a, b) for a, b in pairs.T.tolist()]))


@pytest.mark.full
def test_any_power():
    base, exponent = spread(2, 301)
    want = [
        pow(a, b, 2**64) if b >= 0 else a ** (b & 1) * (abs(a) == 1)
        for a, b in zip(base.tolist(), exponent.tolist(), strict=True)
    ]
    np.testing.assert_array_equal(run(tw.pow, base, exponent), wrapped(want))


def test_casts(backend):
    ties = [(2**24 + odd << shift) + nudge for odd in (1, 3) for shift in (8, 23, 24, 38) for nudge in (-1, 0, 1)]
    x = np.array([*EDGES, *ties, *(-n for n in ties), *spread(999)])
    got = run(lambda x: tuple(tw.cast(x, to) for to in ("float32", "int32", "int8", "bool")), x, backend=backend)
    for each in got:
        np.testing.assert_array_equal(each, x.astype(each.dtype))
    floats = np.float32([*x, 0.9, -0.9, -2.5, 1e30, -1e30, np.inf, -np.inf, np.nan])
    want = [0 if math.isnan(f) else int(min(max(f, LEAST), GREATEST)) for f in floats.tolist()]
    np.testing.assert_array_equal(run(lambda x: tw.cast(x, "int64"), floats, backend=backend), want)


@pytest.mark.parametrize("shape", [(3, 5), (2, 1031)])
def test_reductions_and_scans(shape):
    x = spread(*shape)
    x[0, 1] = x[0, 3] = GREATEST
    x[1, 0], x[1, 2] = x[1].min() | 1, x[1].min() & -2
    exact, odd = x.astype(object), x | 1
    got = run(lambda x: (tw.sum(x, 1), tw.cumsum(x), tw.cumprod(x | 1), tw.mean(x, 1)), x)
    sums = [exact.sum(1), exact.cumsum(1), np.cumprod(odd, 1), [quotient(n, shape[1]) for n in exact.sum(1)]]
    for each, want in zip(got, sums, strict=True):
        np.testing.assert_array_equal(each, wrapped(want))
    got = run(lambda x: (tw.max(x, 1), tw.min(x, 0), tw.argmax(x, 1, last=True), tw.argmin(x, 1), tw.argsort(x)), x)
    last = shape[1] - 1 - x[:, ::-1].argmax(1)
    for each, want in zip(got, [x.max(1), x.min(0), last, x.argmin(1), x.argsort(kind="stable")], strict=True):
        np.testing.assert_array_equal(each, want)


def test_products_and_windows():
    a, b, image = spread(3, 7), spread(7, 5, seed=1), spread(1, 5, 4, 2)
    product, pooled = run(lambda a, b, image: (a @ b, tw.max_pool(image, 2, 2, 1)), a, b, image)
    np.testing.assert_array_equal(product, wrapped(a.astype(object) @ b.astype(object)))
    padded = np.pad(image, [(0, 0), (1, 0), (1, 1), (0, 0)], constant_values=LEAST)
    np.testing.assert_array_equal(pooled, padded.reshape(1, 3, 2, 3, 2, 2).max((2, 4)))


@pytest.mark.parametrize(("reduction", "function"), [("sum", np.add), ("max", np.maximum), ("product", np.multiply)])
def test_scatter(reduction, function):
    x, places, updates = spread(5), np.int64([4, 0, 4, -1, 2, 0, 4]), spread(7)
    function.at(want := x.copy(), places, updates)
    np.testing.assert_array_equal(run(lambda *args: tw.scatter(*args, 0, reduction), x, places, updates), want)


@pytest.mark.parametrize("index", [2**32, 2**32 + 1, -(2**32), LEAST, 3])
@pytest.mark.parametrize("function", [tw.gather, tw.take_along_axis])
def test_an_index_does_not_wrap_into_range(function, index):
    with pytest.raises(tw.InputError, match="out of range"):
        run(function, np.float32([1, 2, 3]), np.int64([1, index]))


def test_changing_lengths_and_arrays_on_the_device(backend):
    graph, n = tw.Graph(), tw.Dim("n", max=100_000)
    x = graph.input("x", (n, 2), "int64")
    graph.output("x", tw.concat([x, tw.max(x, 0, keepdims=True) + n * n * n]))
    graph.output("places", tw.cast(tw.cast(x < 0, "int32"), "int64"))
    program = tw.compile(graph, backend)
    for length in (3, 20, 9, 2000):
        want = spread(length, 2) >> 2
        got = program.run({"x": program.device.upload(want)}, to_host=False)
        again = program.run({"x": got["x"]})["x"]
        for _ in range(2):
            want = np.vstack([want, want.max(0) + len(want) ** 3])
        np.testing.assert_array_equal(again, want)
        # One word holds these, and the next run takes them all the same.
        signs = (want[:length] < 0).astype(np.int64)
        np.testing.assert_array_equal(program.run({"x": got["places"]})["x"], [*signs, signs.max(0) + length**3])


def test_what_provably_fits_makes_the_kernels_of_int32():
    def kernels(dtype):
        graph = tw.Graph()
        x = graph.input("x", (5, 300))
        best, count = tw.cast(tw.argmax(x, 1), dtype), tw.cumsum(tw.cast(x > 0, dtype))
        graph.output("y", tw.gather(x, (best * 7 + 3) % 300, 1))
        graph.output("z", tw.sort(count // 3 - tw.sum(count, keepdims=True)))
        plan = fusion.plan(graph.computation(), tw.devices("vulkan-direct")[0].capabilities)
        return [group.body.key for group in plan.groups]

    assert kernels("int64") == kernels("int32")


KINDS = "add subtract multiply divide fmod pow shift_left shift_right minimum maximum and or xor".split()  # noqa: SIM905


@pytest.mark.parametrize("seed", range(8))
def test_intervals_hold_and_legalizing_changes_no_value(seed):
    """Random chains from small values, so that tensors of one word and of two meet in every way."""
    random = np.random.default_rng(seed)
    for _ in range(25):
        graph = tw.Graph()
        feeds = {
            name: random.integers(np.iinfo(name).min, np.iinfo(name).max, 40, name, True)
            for name in ("int8", "uint8", "int32")
        }
        for array in feeds.values():
            array[random.integers(0, 40, 8)] = random.choice(
                [np.iinfo(array.dtype).min, np.iinfo(array.dtype).max, 0, 1], 8
            )
        pool = [tw.cast(graph.input(name, (40,), name), "int64") for name in feeds]
        for _ in range(6):
            kind, (a, b) = KINDS[random.integers(len(KINDS))], random.choice(len(pool), 2)
            other = int(random.choice([*EDGES[:9], -1, -7, 2**31])) if random.random() < 0.4 else pool[b]
            other = other & 7 if kind == "pow" else other
            made = operator(elementwise)(kind, pool[a], other)
            pool.append([made, -made, abs(made), ~made, tw.cumsum(made), made + tw.max(made)][random.integers(6)])
        graph.output("y", pool[-1])
        computation = graph.computation()
        known, bounds = (
            {x: feeds[name] for name, x in computation.inputs.items()},
            intervals(ancestors(computation.results)),
        )
        for x, values in trace(computation.results, known):
            assert bounds[x][0] <= int(values.min()) and int(values.max()) <= bounds[x][1], x.op
        legal = legalize(computation, False)
        (*_, (_, got)) = trace(legal.results, {x: feeds[name] for name, x in legal.inputs.items()})
        got = np.ascontiguousarray(got).view(np.int64).ravel() if legal.paired_outputs else got
        np.testing.assert_array_equal(got, values)
