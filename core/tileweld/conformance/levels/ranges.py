"""Values that float16 can't hold. With `precision="float16"`, each graph must still give its float32 result.

The first form of a case is the smallest that shows its fault, and "distinct" has values that show a wrong index too.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tileweld.conformance.bounds import exact
from tileweld.conformance.case import Case
from tileweld.conformance.trial import Trial
from tileweld.errors import InputError
from tileweld.graph import Graph, ops
from tileweld.graph.tensor import Array, Shape, Tensor
from tileweld.model.programs import program_of

#: Each element may be off by this share of the result's root mean square.
_SHARE = 2.0**-10 * 8


class _RangeRig:
    def __init__(self, trial: Trial, distinct: bool) -> None:
        self.trial, self.distinct, self.graph = trial, distinct, Graph()
        self.feeds: dict[str, Array] = {}

    def values(self, shape: Shape, size: float, plain: Any = 1.0) -> Array:
        values = self.trial.values(shape) if self.distinct else np.broadcast_to(plain, shape)
        return (values * size).astype(np.float32)

    def input(self, values: Array) -> Tensor:
        self.trial.note_input(values)
        self.feeds[name := f"x{len(self.feeds)}"] = values
        return self.graph.input(name, values.shape, values.dtype)

    def weights(self, rows: int, columns: int, size: float = 1.0) -> Array:
        """A matrix that scales what it multiplies by about `size`."""
        return self.values((rows, columns), size / rows**0.5, np.eye(rows, columns) * rows**0.5)


def _wide(values: Array) -> Array:
    return values.astype(np.float64)


def _rms_norm(x: Tensor) -> Tensor:
    return x / ops.sqrt(ops.mean(x * x, -1, keepdims=True) + 1e-6)


def _normalized(x: Array) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def _square(r: _RangeRig) -> tuple[Tensor, Array]:
    x, w = r.values((37, 64), 300), r.weights(64, 64)
    return _rms_norm(r.input(x) @ w), _normalized(_wide(x) @ w)


def _stored_value(r: _RangeRig) -> tuple[Tensor, Array]:
    values = r.values((37, 64), 1)
    x, want = r.input(values), _wide(values)
    for _ in range(4):
        w = r.weights(64, 64, 5e4)
        x, want = x + _rms_norm(x) @ w, want + _normalized(want) @ w
    return _rms_norm(x), _normalized(want)


def _angle(r: _RangeRig) -> tuple[Tensor, Array]:
    positions = np.array([[500], [4100], *([[2049], [3333], [7]] * r.distinct)], np.float32)
    frequencies = (1e4 ** -(np.arange(32) / 32)).astype(np.float32)[None]
    angles, want = r.input(positions) @ frequencies, _wide(positions) @ frequencies
    # The concatenation has the angles stored, as a rotary embedding's are.
    angles, want = ops.concat([angles, angles], 1), np.concatenate([want, want], 1)
    return ops.concat([ops.sin(angles), ops.cos(angles)], 0), np.concatenate([np.sin(want), np.cos(want)])


def _mask(r: _RangeRig, fill: float) -> tuple[Tensor, Array]:
    q, k, keep = r.values((19, 32), 0.25), r.values((32, 24), 0.5), np.tri(19, 24, dtype=np.float32)
    keep[3] = 0
    y = ops.softmax(r.input(q) @ r.input(k) + (1 - r.input(keep)) * fill)
    scores = _wide((_wide(q) @ k + (1 - keep) * fill).astype(np.float32))
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return y, powers / powers.sum(-1, keepdims=True)


def _small_value(r: _RangeRig) -> tuple[Tensor, Array]:
    x, w, bands = r.values((37, 64), 1e-5), r.weights(64, 40), np.abs(r.values((40, 9), 1))
    spectrum = r.input(x) @ w
    # With its usual size taken off, a logarithm shows the same error more clearly.
    return ops.log((spectrum * spectrum) @ bands) + 20, np.log((_wide(x) @ w) ** 2 @ bands) + 20


def _scaled_layers(r: _RangeRig, size: float, first: float, second: float) -> tuple[Tensor, Array]:
    x, a, b = r.values((37, 64), size), r.weights(64, 48, first), r.weights(48, 40, second)
    return ops.relu(r.input(x) @ a) @ b, np.maximum(_wide(x) @ a, 0) @ b


def _wide_table(r: _RangeRig) -> tuple[Tensor, Array]:
    table, rows = r.values((50, 24), 1e6), np.array([0, 49, 7], np.int32)
    return ops.gather(r.graph.constant(table), r.input(rows), 0), _wide(table)[rows]


def _uneven_weights(r: _RangeRig) -> tuple[Tensor, Array]:
    """No one scale brings both sizes into range, and each column counts."""
    x, w = r.values((37, 64), 1), r.weights(64, 40)
    sizes = np.where(np.arange(40) == 5, 1e9, 1e-4).astype(np.float32)
    return ops.relu(r.input(x) @ (w * sizes)) / sizes, np.maximum(_wide(x) @ w, 0)


def _tiny_weight_rows(r: _RangeRig) -> tuple[Tensor, Array]:
    """Half of the features are large, and their weights as small."""
    sizes = np.where(np.arange(64) % 2, 1e8, 1).astype(np.float32)
    x, w = r.values((37, 64), 1) * sizes, r.weights(64, 40) / sizes[:, None]
    return r.input(x) @ w, _wide(x) @ w


def _tiny_line(r: _RangeRig, axis: int) -> tuple[Tensor, Array]:
    """One row, or one column, of an input is tiny, and is scaled back up after two products."""
    x, a, b = r.values((137, 64), 1), r.weights(64, 48), r.weights(48, 40)
    sizes = np.where(np.indices(x.shape)[axis] == 37, 1e-8, 1).astype(np.float32)
    rows, columns = (sizes[:, :1], 1) if axis == 0 else (1, sizes[:1].T)
    y = ops.relu(r.input(x * sizes) @ (a / columns)) @ b
    return y / rows, np.maximum(_wide(x) @ a, 0) @ b


def _float16_norm(r: _RangeRig) -> tuple[Tensor, Array]:
    """The graph itself is float16. Its product is exact, so that all the error is the norm's."""
    values = np.round(r.values((37, 64), 8) * 4).astype(np.float16)
    values[:, 5] = 4000
    x = r.input(values) @ np.eye(64, dtype=np.float16)
    centred = x - ops.mean(x, -1, keepdims=True)
    y = centred / ops.sqrt(ops.mean(centred**2, -1, keepdims=True) + 1e-5)
    return y, _normalized(_wide(values) - _wide(values).mean(-1, keepdims=True))


_GRAPHS: dict[str, Callable[[_RangeRig], tuple[Tensor, Array]]] = {
    "square": _square,
    "stored_value": _stored_value,
    "angle": _angle,
    "mask": lambda r: _mask(r, float(np.finfo(np.float32).min)),
    "mild_mask": lambda r: _mask(r, -1e4),
    "small_value": _small_value,
    "large_operand": lambda r: _scaled_layers(r, 1e6, 1e-3, 1),
    "small_operand": lambda r: _scaled_layers(r, 1e-8, 1e3, 1e3),
    "large_weights": lambda r: _scaled_layers(r, 1e-3, 1e7, 1e-9),
    "uneven_weights": _uneven_weights,
    "large_table": _wide_table,
    "tiny_weight_rows": _tiny_weight_rows,
    "tiny_row": lambda r: _tiny_line(r, 0),
    "tiny_column": lambda r: _tiny_line(r, 1),
}


def _run(trial: Trial, build: Callable[[_RangeRig], tuple[Tensor, Array]], distinct: bool, **options: Any) -> None:
    rig = _RangeRig(trial, distinct)
    y, want = build(rig)
    rig.graph.output("y", y)
    bounds = exact(want).widen(0, _SHARE * np.sqrt(np.mean(want**2)))
    with program_of(rig.graph, trial.device, cache=False, **options) as program:
        for _ in range(2):
            got = program.run(rig.feeds)["y"]
            trial.check("The output", got, bounds, lambda: "\n".join(kernel.source for kernel in program.kernels))


def _on_the_device(trial: Trial) -> None:
    """A run that nothing waits for can't be repeated, so its result must be right or raise."""
    rig = _RangeRig(trial, distinct=True)
    y, want = _scaled_layers(rig, 1, 100, 1)
    rig.graph.output("y", y)
    with program_of(rig.graph, trial.device, precision="float16", cache=False) as program:
        for size in (1, 1e4, 1e4):
            feeds = {"x0": rig.feeds["x0"] * np.float32(size)}
            try:
                got = program.run(feeds, to_host=False)["y"].numpy()
            except InputError as error:
                trial.expect("overflowed" in str(error), f"The error should name an overflow: {error}")
                got = program.run(feeds, to_host=False)["y"].numpy()
            trial.check("The output", got / np.float32(size), exact(want).widen(0, _SHARE * np.sqrt(np.mean(want**2))))


def _quietly(body: Callable[[Trial], None], trial: Trial) -> None:
    log = logging.getLogger("tileweld")

    def others(record: logging.LogRecord) -> bool:
        return "precision='float16'" not in record.getMessage()

    log.addFilter(others)
    try:
        body(trial)
    finally:
        log.removeFilter(others)


def cases() -> Iterator[Case]:
    bodies: dict[str, Callable[[Trial], None]] = {"on_the_device": _on_the_device}
    for suffix, distinct in (("", False), ("/distinct", True)):
        for name, build in _GRAPHS.items():
            bodies[name + suffix] = functools.partial(_run, build=build, distinct=distinct, precision="float16")
        bodies[f"float16_norm{suffix}"] = functools.partial(_run, build=_float16_norm, distinct=distinct)
    bodies["float16_norm/unfused"] = functools.partial(_run, build=_float16_norm, distinct=True, fuse=False)
    bodies["square/unfused"] = functools.partial(_run, build=_square, distinct=True, precision="float16", fuse=False)
    for name, body in bodies.items():
        yield Case(f"fused/range/{name}", functools.partial(_quietly, body))
