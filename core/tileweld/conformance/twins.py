"""Graphs in which every tensor has a twin: the values that it should have, worked out apart from Tileweld."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tileweld.compiler.assembly import Scheduler
from tileweld.compiler.driver import plan_of
from tileweld.conformance.bounds import Bounded, exact, through
from tileweld.conformance.case import Case
from tileweld.conformance.result import Failure
from tileweld.conformance.trial import Trial
from tileweld.graph.graph import Graph
from tileweld.graph.tensor import Array, Shape, Tensor
from tileweld.model.programs import program_of
from tileweld.runtime import Program

FLOAT16 = np.dtype("float16")
FLOATS = ("float32", "float16")
BYTES = ("int8", "uint8")
NUMBERS = (*FLOATS, "int32", *BYTES)
TYPES = (*NUMBERS, "bool")


@dataclass(frozen=True)
class Twin:
    graph: TwinGraph
    tensor: Tensor
    #: As computed, before a store rounds it.
    want: Bounded

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype

    @functools.cached_property
    def seen(self) -> Bounded:
        """As the next operator may see it, fused with this one or not."""
        narrow = self.dtype == FLOAT16 or (self.dtype.kind == "f" and self.graph.precision == "float16")
        return self.want.maybe_rounded(FLOAT16) if narrow else self.want

    def derive(self, tensor: Tensor, want: Bounded) -> Twin:
        if tensor.dtype.kind in "iu":
            want = want.map(lambda x: x.astype(tensor.dtype))
        return Twin(self.graph, tensor, want)

    def _arithmetic(self, other: Twin | float, operation: Callable[[Any, Any], Any], ulps: float) -> Twin:
        operand, seen = (
            (other.tensor, other.seen) if isinstance(other, Twin) else (other, exact(self.dtype.type(other)))
        )
        tensor, want = operation(self.tensor, operand), through(operation, self.seen, seen)
        return self.derive(tensor, want.widen(ulps) if tensor.dtype.kind == "f" else want)

    def __add__(self, other: Twin | float) -> Twin:
        return self._arithmetic(other, lambda a, b: a + b, 0.5)

    def __sub__(self, other: Twin | float) -> Twin:
        return self._arithmetic(other, lambda a, b: a - b, 0.5)

    def __mul__(self, other: Twin | float) -> Twin:
        return self._arithmetic(other, lambda a, b: a * b, 0.5)

    def __truediv__(self, other: Twin | float) -> Twin:
        return self._arithmetic(other, lambda a, b: a / b, 2.5)

    def __lt__(self, other: Twin | float) -> Twin:
        return self._arithmetic(other, lambda a, b: a < b, 0)

    def __gt__(self, other: Twin | float) -> Twin:
        return self._arithmetic(other, lambda a, b: a > b, 0)

    def __getitem__(self, key: Any) -> Twin:
        return self.derive(self.tensor[key], self.seen.map(lambda x: x[key]))


class TwinGraph:
    def __init__(self, trial: Trial, precision: str | None = None) -> None:
        self.trial, self.precision = trial, precision
        self.graph = Graph()
        self.feeds: dict[str, Array] = {}
        self.wanted: dict[str, Bounded] = {}

    def _array(self, data: Shape | Array, dtype: DTypeLike, scale: float) -> Array:
        array = self.trial.values(data, dtype, scale) if isinstance(data, tuple) else data
        self.trial.note_input(array)
        limit = self.trial.capabilities.max_buffer_bytes
        self.trial.needs(array.nbytes < limit, f"buffers of {array.nbytes:,} bytes")
        return array

    def input(self, data: Shape | Array, dtype: DTypeLike = "float32", scale: float = 1.0) -> Twin:
        """Takes an array, or the shape and type of random values."""
        name, array = f"x{len(self.feeds)}", self._array(data, dtype, scale)
        self.feeds[name] = array
        return Twin(self, self.graph.input(name, array.shape, array.dtype), exact(array))

    def constant(self, data: Shape | Array, dtype: DTypeLike = "float32", scale: float = 1.0) -> Twin:
        array = self._array(data, dtype, scale)
        return Twin(self, self.graph.constant(array), exact(array))

    def output(self, *twins: Twin, **named: Twin) -> None:
        for name, twin in [*((f"y{len(self.wanted) + at}", twin) for at, twin in enumerate(twins)), *named.items()]:
            self.graph.output(name, twin.tensor)
            self.wanted[name] = twin.seen

    def expect(self, twin: Twin, values: Any) -> None:
        """Adds an output that must have exactly these values."""
        want = exact(np.broadcast_to(np.asarray(values, twin.dtype), twin.shape))
        assert np.all((twin.want.low <= want.value) & (want.value <= twin.want.high)), "the reference disagrees"
        self.output(Twin(self, twin.tensor, want))

    def run(self, *, fuse: bool = True, scheduler: Scheduler | None = None) -> None:
        options: dict[str, Any] = {"precision": self.precision, "fuse": fuse, "scheduler": scheduler}
        with program_of(self.graph, device=self.trial.device, cache=False, **options) as program:
            first, second = program.run(self.feeds), program.run(self.feeds)
            for name, want in self.wanted.items():
                source = functools.partial(_source, program, name)
                what = f"Output {name} ({self.graph.outputs[name].origin.operator}, {first[name].dtype})"
                self.trial.check(what, first[name], want, source, list(self.feeds.values())[:3])
                if first[name].tobytes() != second[name].tobytes():
                    raise Failure(f"{what} changed between two runs on the same inputs", source())


def _source(program: Program, output: str) -> str:
    """The kernels that an output depends on, the one that wrote it first."""
    plan = plan_of(program)
    needed, parts = {plan.outputs[output]}, []
    for kernel, group in zip(reversed(program.kernels), reversed(plan.groups), strict=True):
        if needed.intersection(group.writes):
            needed.update(group.reads)
            parts.append(f"Kernel {kernel.name} ({', '.join(kernel.ops)}), with {kernel.schedule}:\n{kernel.source}")
    return "\n".join(parts)


def graph_case(name: str, build: Callable[..., Twin | Iterable[Twin] | None], *args: Any, **options: Any) -> Case:
    """A case that calls `build(graph, *args)`, makes outputs of what that returns, and runs the graph.

    The options are `precision`, and those of `TwinGraph.run`.
    """
    precision = options.pop("precision", None)

    def body(trial: Trial) -> None:
        graph = TwinGraph(trial, precision)
        results = build(graph, *args)
        graph.output(*([results] if isinstance(results, Twin) else results or ()))
        graph.run(**options)

    return Case(name, body)
