"""Chooses which sizes become Dims.

A model that only ever sees one shape is compiled for exactly that. At the first change, every size that the model
leaves open becomes a Dim, so that later changes find their variant ready. Where the model doesn't allow that, those
that have changed do. A size of 0 never is a Dim.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

from tileweld.frontends.common.source import Shapes, Source, TensorInfo, Values
from tileweld.graph.lengths import appends
from tileweld.graph.sizes import MAX_LENGTH, Guard, Size, unknown, unknowns, value_of
from tileweld.graph.tensor import Computation, Shape

#: A call with Dims.
Guess = tuple[Shapes, Values]


class History:
    """The sizes of a model's calls, each known by a key."""

    def __init__(self) -> None:
        self._first: dict[Any, int] = {}
        self._changed: set[Any] = set()

    def guesses(self, shapes: Shapes, values: Values) -> tuple[list[Guess], set[str]]:
        """Takes note of a call. Gives it with ever fewer Dims, and the names of those that have changed."""
        lengths = self._lengths(shapes, values)
        self._changed.update(key for key, length in lengths.items() if self._first.setdefault(key, length) != length)
        changed = {key for key in self._changed if lengths.get(key)}
        if not changed:
            return [], set()
        # A model may treat a length of 1 apart.
        choices = changed | self._open(lengths), changed, {key for key in changed if abs(lengths[key]) > 1}
        names = self._names(lengths)
        guesses = [self._with(keys, shapes, values) for keys in dict.fromkeys(map(frozenset, choices)) if keys]
        return guesses, {names[key] for key in changed}

    def with_all_open(self, shapes: Shapes, values: Values) -> Guess:
        return self._with(self._open(self._lengths(shapes, values)), shapes, values)

    def _with(self, keys: Collection[Any], shapes: Shapes, values: Values) -> Guess:
        lengths = self._lengths(shapes, values)
        names = self._names(lengths)
        return self._at({key: _dim(names[key], n) if key in keys else n for key, n in lengths.items()}, shapes, values)

    def _lengths(self, shapes: Shapes, values: Values) -> dict[Any, int]:
        raise NotImplementedError

    def _open(self, lengths: Mapping[Any, int]) -> set[Any]:
        """The keys of the sizes that the model leaves open."""
        raise NotImplementedError

    def _names(self, lengths: Mapping[Any, int]) -> dict[Any, str]:
        """The Dim that each would be."""
        raise NotImplementedError

    def _at(self, sizes: Mapping[Any, Any], shapes: Shapes, values: Values) -> Guess:
        raise NotImplementedError


def history_of(source: Source) -> History:
    return _OfAxes(source.inputs) if source.dims is None else _OfDims(source.dims)


def _dim(name: str, length: int) -> Any:
    """An integer may be negative, and is then minus a Dim. The graph is built as if 1 were 2, which asks less of it."""
    if not 1 <= abs(length) <= MAX_LENGTH:
        return length
    dim = unknown(name, 1, MAX_LENGTH, max(2, abs(length)))
    return dim if length > 0 else -dim


class _OfDims(History):
    """For a model that has Dims of its own. A key is a Dim's name."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        super().__init__()
        self._declared = declared

    def _lengths(self, shapes: Shapes, values: Values) -> dict[Any, int]:
        """None, if the call doesn't fit. Building for exactly its shapes will tell what is wrong with them."""
        given = [(self._declared[name], value) for name, value in values.items() if name in self._declared]
        for name, shape in shapes.items():
            given += zip(self._declared.get(name, ()), shape, strict=False)
        pairs = [(size, length) for size, length in given if isinstance(size, Size)]
        lengths = {size.name: length for size, length in pairs if size.name}
        has_all = all(dim.name in lengths for size, _ in pairs for dim in unknowns(size))
        return lengths if has_all and all(size.at(lengths) == length for size, length in pairs) else {}

    def _open(self, lengths: Mapping[Any, int]) -> set[Any]:
        return set(lengths)

    def _names(self, lengths: Mapping[Any, int]) -> dict[Any, str]:
        return {name: name for name in lengths}

    def _at(self, sizes: Mapping[Any, Any], shapes: Shapes, values: Values) -> Guess:
        def sized(declared: Any, given: Any) -> Any:
            return declared.at(sizes) if isinstance(declared, Size) and sizes else given

        def shaped(declared: Shape, given: Shape) -> Shape:
            return tuple(map(sized, declared, given)) if len(declared) == len(given) else given

        return (
            {name: shaped(self._declared.get(name, ()), shape) for name, shape in shapes.items()},
            {name: sized(self._declared.get(name), value) for name, value in values.items()},
        )


class _OfAxes(History):
    """For a model that names its sizes too loosely. A key is an input and an axis."""

    def __init__(self, inputs: Mapping[str, TensorInfo]) -> None:
        super().__init__()
        self._declared = {(name, at): size for name, x in inputs.items() for at, size in enumerate(x.shape or ())}

    def _lengths(self, shapes: Shapes, values: Values) -> dict[Any, int]:
        return {(name, at): length for name, shape in shapes.items() for at, length in enumerate(shape)}

    def _open(self, lengths: Mapping[Any, int]) -> set[Any]:
        return {axis for axis in lengths if axis in self._declared and not isinstance(self._declared[axis], int)}

    def _names(self, lengths: Mapping[Any, int]) -> dict[Any, str]:
        """Axes of different inputs share a Dim if they are named alike, were alike at first, and are now."""
        names, dims, seen = {}, dict[Hashable, str](), Counter[Hashable]()
        for (name, at), length in lengths.items():
            called = self._declared.get((name, at))
            kind = called, self._first.get((name, at)), length
            seen[name, kind] += 1
            fresh = called if isinstance(called, str) and called not in dims.values() else f"{name}[{at}]"
            names[name, at] = dims.setdefault((kind, seen[name, kind]), fresh)
        return names

    def _at(self, sizes: Mapping[Any, Any], shapes: Shapes, values: Values) -> Guess:
        return {name: tuple(sizes[name, at] for at in range(len(shape))) for name, shape in shapes.items()}, values


def with_cache_totals(computation: Computation) -> Computation:
    """A Dim that is as long as a KV cache will be, as a mask's is, then shares its buckets. A guard says that it is."""
    dims = set(unknowns(*(size for x in computation.inputs.values() for size in x.shape)))
    examples, guards = {dim.name: dim.example for dim in dims}, dict(computation.guards)
    for total in {x.shape[axis] for x, _, axis in appends(computation)}:
        for dim in dims.difference(unknowns(total)):
            if dim.example == value_of(total, examples):
                guards[Guard(unknown(*dim) - total, "==")] = "the cache"
    return replace(computation, guards=guards)
