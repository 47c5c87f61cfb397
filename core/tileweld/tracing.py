"""Reads a model's graph for symbolic sizes, once it has been run at more than one shape."""

import logging
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace

from tileweld.buckets import MAX_PROGRAMS, Buckets
from tileweld.errors import InputError
from tileweld.graph import Graph
from tileweld.graph.padding import appends
from tileweld.graph.sizes import MAX_LENGTH, Guard, is_fixed, unknown, unknowns, value_of
from tileweld.graph.tensor import Computation, Shape
from tileweld.runtime import Program
from tileweld.runtime.padded import Padded

Shapes = Mapping[str, Shape]
#: By input, what the file calls each axis.
Names = Mapping[str, tuple[int | str | None, ...] | None]

log = logging.getLogger("tileweld")


def symbolic(shapes: Shapes, first: Shapes, names: Names, varying: Collection[tuple[str, int]]) -> dict[str, Shape]:
    """Axes that were alike at first, and are now, share a Dim: files name them too loosely to go by.

    Those of 0 or 1 get none, since a model may treat them apart.
    """
    dims: dict[object, str] = {}

    def size(name: str, axis: int, length: int) -> int:
        if length < 2 or (name, axis) not in varying:
            return length
        called = "".join(each for each in (names[name] or ())[axis : axis + 1] if isinstance(each, str))
        fresh = called if called and called not in dims.values() else f"{name}[{axis}]"
        return unknown(dims.setdefault((first[name][axis : axis + 1], length), fresh), 2, MAX_LENGTH, length)

    return {name: tuple(size(name, *pair) for pair in enumerate(shape)) for name, shape in shapes.items()}


def _with_totals(computation: Computation) -> Computation:
    """A Dim that is as long as a cache will be, as a mask's is, then shares its buckets. Each run checks that it is."""
    dims = set(unknowns(*(size for x in computation.inputs.values() for size in x.shape)))
    examples, guards = {dim.name: dim.example for dim in dims}, dict(computation.guards)
    for total in {x.shape[axis] for x, _, axis in appends(computation)}:
        for dim in dims.difference(unknowns(total)):
            if dim.example == value_of(total, examples):
                guards[Guard(unknown(*dim) - total, "==")] = "the cache"
    return replace(computation, guards=guards)


class Traces:
    """Each trace holds for the lengths that meet its guards. Call it under a lock."""

    def __init__(self, names: Names, compile: Callable[[Computation], Program]) -> None:
        self._names, self._compile = names, compile
        self._first: dict[str, Shape] = {}
        self._changed: set[tuple[str, int]] = set()
        #: The most recently used comes first, each with all else that it was read for.
        self._traces: list[tuple[Hashable, Buckets]] = []

    def find(self, shapes: Shapes, rest: Hashable, build: Callable[[Shapes], Graph]) -> Padded | None:
        """None if these shapes had better be compiled exactly."""
        for at, (key, buckets) in enumerate(self._traces):
            try:
                if key != rest or not (lengths := buckets.measure.lengths(shapes)):
                    continue
            except InputError:
                continue
            self._traces.insert(0, self._traces.pop(at))
            return buckets.find(lengths)
        for name, shape in shapes.items():
            pairs = enumerate(zip(shape, self._first.setdefault(name, shape), strict=False))
            self._changed.update((name, axis) for axis, (now, first) in pairs if now != first)
        wanted = symbolic(shapes, self._first, self._names, self._changed)
        if all(is_fixed(*shape) for shape in wanted.values()):
            return None
        found, notes = self.trace(wanted, build)
        for note in notes:
            log.info("%s", note)
        if found is None or not found.free:
            return None
        self._traces = [(rest, found), *self._traces[: MAX_PROGRAMS - 1]]
        return found.find(found.measure.lengths(shapes))

    def trace(self, shapes: Shapes, build: Callable[[Shapes], Graph]) -> tuple[Buckets | None, list[str]]:
        """Also tells what ties a size to its value."""
        try:
            buckets = Buckets(_with_totals(build(shapes).computation()), self._compile)
        except Exception as error:  # NumPy, in a converter, takes no symbolic size. Exact shapes show any real fault.
            where = "; ".join(getattr(error, "__notes__", ())) or str(error)
            return None, [f"Each shape is compiled apart, because of {where}"]
        return buckets, [f"Each {dim} is compiled apart, because of {why}" for dim, why in buckets.forced.items()]

    def close(self) -> None:
        for _, buckets in self._traces:
            buckets.close()
        self._traces.clear()
