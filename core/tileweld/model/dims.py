"""Chooses which sizes become Dims: those that have changed since the first call.

So a model that only ever sees one shape is compiled for exactly that. A size of 0 or 1 never is a Dim, since a model
may treat it apart.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Protocol

from tileweld.frontends.common.source import Shapes, Source, TensorInfo, Values
from tileweld.graph.padding import appends
from tileweld.graph.sizes import MAX_LENGTH, Guard, Size, unknown, unknowns, value_of
from tileweld.graph.tensor import Computation, Shape

Axis = tuple[str, int]


class History(Protocol):
    def symbolic(self, shapes: Shapes, values: Values) -> tuple[Shapes, Values]:
        """Takes note of a call, and gives it with Dims."""

    def as_if_all_changed(self, shapes: Shapes, values: Values) -> tuple[Shapes, Values]:
        """Gives a call with a Dim for every size that the model leaves open. It takes a size of 1 as 2."""


def history_of(source: Source) -> History:
    return _OfAxes(source.inputs) if source.dims is None else _OfDims(source.dims)


def _dim(name: str, length: int) -> Any:
    """An integer may be negative, and is then minus a Dim."""
    if not 2 <= abs(length) <= MAX_LENGTH:
        return length
    dim = unknown(name, 2, MAX_LENGTH, abs(length))
    return dim if length > 0 else -dim


class _OfDims:
    """For a model that has Dims of its own."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        self._declared = declared
        self._first: dict[str, int] = {}
        self._changed: set[str] = set()

    def symbolic(self, shapes: Shapes, values: Values) -> tuple[Shapes, Values]:
        pairs = self._pairs(shapes, values)
        lengths = {size.name: length for size, length in pairs if size.name}
        has_all = all(dim.name in lengths for size, _ in pairs for dim in unknowns(size))
        if not has_all or any(size.at(lengths) != length for size, length in pairs):
            return shapes, values  # Building for exactly these shapes will tell what is wrong with them.
        self._changed.update(name for name, length in lengths.items() if self._first.setdefault(name, length) != length)
        return self._at(
            {name: _dim(name, n) if name in self._changed else n for name, n in lengths.items()}, shapes, values
        )

    def as_if_all_changed(self, shapes: Shapes, values: Values) -> tuple[Shapes, Values]:
        dims = {size.name: _dim(size.name, max(length, 2)) for size, length in self._pairs(shapes, values) if size.name}
        return self._at(dims, shapes, values)

    def _pairs(self, shapes: Shapes, values: Values) -> list[tuple[Size, int]]:
        """Each symbolic size, with its length in this call."""
        pairs = [(self._declared[name], value) for name, value in values.items() if name in self._declared]
        for name, shape in shapes.items():
            pairs += zip(self._declared.get(name, ()), shape, strict=False)
        return [(size, length) for size, length in pairs if isinstance(size, Size)]

    def _at(self, lengths: Mapping[str, Any], shapes: Shapes, values: Values) -> tuple[Shapes, Values]:
        def sized(declared: Any, given: Any) -> Any:
            return declared.at(lengths) if isinstance(declared, Size) else given

        def shaped(declared: Shape, given: Shape) -> Shape:
            return tuple(map(sized, declared, given)) if len(declared) == len(given) else given

        return (
            {name: shaped(self._declared.get(name, ()), shape) for name, shape in shapes.items()},
            {name: sized(self._declared.get(name), value) for name, value in values.items()},
        )


class _OfAxes:
    """For a model that names its sizes too loosely. Axes that were alike at first, and are now, share a Dim."""

    def __init__(self, inputs: Mapping[str, TensorInfo]) -> None:
        self._names = {name: info.shape or () for name, info in inputs.items()}
        self._first: dict[Axis, int] = {}
        self._changed: set[Axis] = set()

    def symbolic(self, shapes: Shapes, values: Values) -> tuple[Shapes, Values]:
        lengths = {(name, at): length for name, shape in shapes.items() for at, length in enumerate(shape)}
        self._changed.update(axis for axis, length in lengths.items() if self._first.setdefault(axis, length) != length)
        return self._with_dims(shapes, self._first, self._changed), values

    def as_if_all_changed(self, shapes: Shapes, values: Values) -> tuple[Shapes, Values]:
        names = {(name, at): size for name in shapes for at, size in enumerate(self._names[name])}
        open_axes = {axis for axis, size in names.items() if not isinstance(size, int)}
        tried = {
            name: tuple(max(length, 2) if (name, at) in open_axes else length for at, length in enumerate(shape))
            for name, shape in shapes.items()
        }
        return self._with_dims(tried, names, open_axes), values

    def _with_dims(self, shapes: Shapes, first: Mapping[Axis, Any], changed: Collection[Axis]) -> Shapes:
        dims: dict[object, str] = {}

        def size(name: str, at: int, length: int) -> int:
            if length < 2 or (name, at) not in changed:
                return length
            called = self._names[name][at] if at < len(self._names[name]) else None
            fresh = called if isinstance(called, str) and called not in dims.values() else f"{name}[{at}]"
            return _dim(dims.setdefault((first[name, at], length), fresh), length)

        return {name: tuple(size(name, *pair) for pair in enumerate(shape)) for name, shape in shapes.items()}


def with_cache_totals(computation: Computation) -> Computation:
    """A Dim that is as long as a KV cache will be, as a mask's is, then shares its buckets. A guard says that it is."""
    dims = set(unknowns(*(size for x in computation.inputs.values() for size in x.shape)))
    examples, guards = {dim.name: dim.example for dim in dims}, dict(computation.guards)
    for total in {x.shape[axis] for x, _, axis in appends(computation)}:
        for dim in dims.difference(unknowns(total)):
            if dim.example == value_of(total, examples):
                guards[Guard(unknown(*dim) - total, "==")] = "the cache"
    return replace(computation, guards=guards)
