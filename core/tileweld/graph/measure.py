"""Reads a run's lengths off its inputs."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from tileweld.errors import GraphError, InputError
from tileweld.graph.sizes import Size, Unknown, unknowns, value_of
from tileweld.graph.tensor import RUN_STATE, Computation, Shape, ancestors


def has_dims(value: Any) -> bool:
    """Whether a value that is built into a graph is a size in Dims, or an array with some."""
    return isinstance(value, Size) or (isinstance(value, np.ndarray) and value.dtype == object)


def nested(value: Any) -> Any:
    """An array as tuples of its elements. A number stays as it is."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(nested, value)) if isinstance(value, list) else value


def _elements(number: Any) -> Iterator[Any]:
    if type(number) is tuple:
        for each in number:
            yield from _elements(each)
    else:
        yield number


def _flat(value: Any) -> list[Any]:
    return value.ravel().tolist() if isinstance(value, np.ndarray) else [*_elements(value)]


class Measure:
    def __init__(self, computation: Computation, numbers: Mapping[str, Any] = MappingProxyType({})) -> None:
        """`numbers` has the integers that a run is given beside its arrays, in Dims. Each is one size, or `nested`."""
        self.numbers = numbers
        distinct: dict[Shape, Shape] = {}
        self._shapes = {
            name: distinct.setdefault(x.shape, x.shape) for name, x in computation.inputs.items() if name != RUN_STATE
        }
        self._conditions = computation.guards
        self.dims: dict[str, Unknown] = {}
        #: The input and the axis that give each Dim its length.
        self._sources: dict[str, tuple[str, int]] = {}
        for name, shape in self._shapes.items():
            for axis, size in enumerate(shape):
                if isinstance(size, Size) and size.name:
                    self._sources.setdefault(size.name, (name, axis))
        #: For a Dim that is no axis: the number that gives it its length, which of its elements, and that one's sign.
        self._counted: dict[str, tuple[str, int, int]] = {}
        #: For each number: its shape, its distinct sizes, and which of those each element is. It may have thousands.
        self._number_sizes: dict[str, tuple[Shape, list[Any], list[int]]] = {}
        for name, number in numbers.items():
            sizes = {repr(size): size for size in _elements(number)}
            places = dict(zip(sizes, range(len(sizes)), strict=True))
            layout = np.shape(np.array(number, object))
            self._number_sizes[name] = layout, [*sizes.values()], [places[repr(size)] for size in _elements(number)]
            for at, size in enumerate(_elements(number)):
                self.dims.update((dim.name, dim) for dim in unknowns(size))
                for sign in (1, -1) * isinstance(size, Size):
                    if (alone := (sign * size).name) and alone not in self._sources:
                        self._counted[alone] = name, at, sign
        for x in ancestors((*computation.inputs.values(), *computation.results)):
            for dim in unknowns(
                *x.shape, getattr(x.op, "start", 0), *getattr(x.op, "starts", ()), *getattr(x.op, "before", ())
            ):
                if (first := self.dims.setdefault(dim.name, dim)) != dim:
                    raise GraphError(f"two Dims are named {dim.name!r}, with a max of {first.high} and {dim.high}")
                if dim.name not in self._sources and dim.name not in self._counted:
                    raise GraphError(
                        f"no axis of an input is the Dim {dim.name!r} alone, so no run can tell its length"
                    )

    def lengths(self, shapes: Mapping[str, Shape], values: Mapping[str, Any] = MappingProxyType({})) -> dict[str, int]:
        """Raises unless the graph holds for inputs of these shapes."""
        lengths = {}
        for dim, (name, axis) in self._sources.items():
            lengths[dim] = length = shapes[name][axis] if axis < len(shapes[name]) else 0
            if not (limits := self.dims[dim]).low <= length <= limits.high:
                raise InputError(
                    f"Input {name!r} has shape {shapes[name]}, which makes {dim} = {length}, but the max of {dim} is "
                    f"{limits.high}. Pass a shorter input, or compile with a larger max"
                )
        given = {name: _flat(values.get(name)) for name in self.numbers}
        for dim, (name, at, sign) in self._counted.items():
            elements, limits = given[name], self.dims[dim]
            if at >= len(elements) or elements[at] is None or not limits.low <= sign * elements[at] <= limits.high:
                raise InputError(f"Input {name!r} is {nested(values.get(name))}, but must be {self.numbers[name]}")
            lengths[dim] = sign * elements[at]
        for name, (layout, sizes, places) in self._number_sizes.items():
            found = [value_of(size, lengths) for size in sizes]
            if [*map(found.__getitem__, places)] != given[name] or np.shape(values[name]) != layout:
                raise InputError(f"Input {name!r} is {nested(values[name])}, but must be {self.numbers[name]}")
        wanted: dict[int, Shape] = {}
        for name, shape in self._shapes.items():
            if id(shape) not in wanted:
                wanted[id(shape)] = tuple([value_of(size, lengths) for size in shape])
            if shapes[name] != wanted[id(shape)]:
                dims = dict.fromkeys(x.name for x in unknowns(*shape) if x.name in self._sources)
                others = [dim for dim in dims if self._sources[dim][0] != name] or dims
                told = "".join(f", and input {self._sources[dim][0]!r} makes {dim} = {lengths[dim]}" for dim in others)
                raise InputError(f"Input {name!r} has shape {shapes[name]}, but must have {shape}{told}")
        for guard, operator in self._conditions.items():
            if not guard.holds(lengths):
                told = ", ".join(sorted({f"{x.name} = {lengths[x.name]}" for x in unknowns(guard.size)}))
                raise InputError(f"{operator} needs {guard}, but the inputs make {told}")
        return lengths
