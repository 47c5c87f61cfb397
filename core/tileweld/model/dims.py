"""Chooses which sizes become Dims.

A model that only ever sees one shape is compiled for exactly that. At the first change, every size that the model
leaves open becomes a Dim, so that later changes find their variant ready. Where the model doesn't allow that, those
that have changed do. A size of 0 never is a Dim.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tileweld.frontends.common.source import VARYING, Shapes, Source, TensorInfo, Values
from tileweld.graph.sizes import MAX_LENGTH, Guard, Size, is_fixed, unknown, unknowns, value_of
from tileweld.graph.tensor import MAX_RANK, Computation, Shape

#: A call with Dims.
Guess = tuple[Shapes, Values]
#: An array of up to so many integers may be a shape, or the widths of a padding.
_MOST_SIZES = 2 * MAX_RANK


class History:
    """The sizes of a model's calls, each known by a key."""

    def __init__(self) -> None:
        self._first: dict[Any, int] = {}
        self._changed: set[Any] = set()
        #: Whether the open sizes are known to change, from calls that went elsewhere.
        self.has_changed = False

    def guesses(self, shapes: Shapes, values: Values) -> tuple[list[Guess], set[str]]:
        """Takes note of a call. Gives it with ever fewer Dims, and the names of those that have changed."""
        lengths = self._lengths(shapes, values)
        self._changed.update(key for key, length in lengths.items() if self._first.setdefault(key, length) != length)
        if self.has_changed:
            self._changed.update(self._open(lengths))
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
        return self._at(
            {key: dim_for(names[key], n) if key in keys else n for key, n in lengths.items()}, shapes, values
        )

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


def history_of_stage(inputs: Mapping[str, TensorInfo]) -> History:
    """Only the model's `inputs` are declared. Their names for sizes are dropped, to match those of earlier results."""

    def unnamed(info: TensorInfo) -> TensorInfo:
        return replace(info, shape=tuple(size if isinstance(size, int) else None for size in info.shape or ()))

    return _OfAxes({name: unnamed(info) for name, info in inputs.items()})


def dim_for(name: str, length: int) -> Any:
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


def _integers(value: Any) -> list[int]:
    """Those of a value that may be sizes."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "i" and value.size <= _MOST_SIZES:
        return value.ravel().tolist()
    return [value] if type(value) is int else []


class _OfAxes(History):
    """For a model that names its sizes too loosely. A key is an input and an axis, or a value and an element."""

    def __init__(self, inputs: Mapping[str, TensorInfo]) -> None:
        super().__init__()
        self._declared = {(name, at): size for name, x in inputs.items() for at, size in enumerate(x.shape or ())}

    def _lengths(self, shapes: Shapes, values: Values) -> dict[Any, int]:
        axes = {(name, at): length for name, shape in shapes.items() for at, length in enumerate(shape)}
        return axes | {(name, str(at)): n for name, value in values.items() for at, n in enumerate(_integers(value))}

    def _open(self, lengths: Mapping[Any, int]) -> set[Any]:
        axes = {axis for axis in lengths if axis in self._declared and not isinstance(self._declared[axis], int)}
        return axes | {(name, at) for name, at in lengths if name.endswith(VARYING)}

    def _names(self, lengths: Mapping[Any, int]) -> dict[Any, str]:
        """Axes of different inputs share a Dim if they are named alike, were alike at first, and are now."""
        names, dims, seen = {}, dict[Hashable, str](), Counter[Hashable]()
        for (name, at), length in lengths.items():
            called = self._declared.get((name, at))
            kind = called, abs(self._first.get((name, at), 0)), abs(length)
            seen[name, kind] += 1
            fresh = called if isinstance(called, str) and called not in dims.values() else f"{name}[{at}]"
            names[name, at] = dims.setdefault((kind, seen[name, kind]), fresh)
        return names

    def _at(self, sizes: Mapping[Any, Any], shapes: Shapes, values: Values) -> Guess:
        def sized(name: str, value: Any) -> Any:
            if is_fixed(*(elements := [sizes[name, str(at)] for at in range(len(_integers(value)))])):
                return value
            return np.array(elements, object).reshape(value.shape) if isinstance(value, np.ndarray) else elements[0]

        return (
            {name: tuple(sizes[name, at] for at in range(len(shape))) for name, shape in shapes.items()},
            {name: sized(name, value) for name, value in values.items()},
        )


def with_cache_totals(computation: Computation) -> Computation:
    """A Dim that is as long as a KV cache will be, as a mask's is, then shares its buckets. A guard says that it is."""
    from tileweld.graph.lengths import appends  # It imports the operators, which a warm start does without.

    dims = set(unknowns(*(size for x in computation.inputs.values() for size in x.shape)))
    examples, guards = {dim.name: dim.example for dim in dims}, dict(computation.guards)
    for total in {x.shape[axis] for x, _, axis in appends(computation)}:
        for dim in dims.difference(unknowns(total)):
            if dim.example == value_of(total, examples):
                guards[Guard(unknown(*dim) - total, "==")] = "the cache"
    return replace(computation, guards=guards)
