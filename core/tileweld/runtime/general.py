"""Runs a general variant, which is a Program whose kernels read their sizes, at one set of lengths.

The grids and the buffers of a recording must be numbers. So each is made for a bucket of lengths, and is a little too
large. Tensors lie densely at the start of their buffers.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tileweld.errors import LimitError
from tileweld.executable import Bucket, Port
from tileweld.graph.sizes import substituted
from tileweld.graph.tensor import LENGTHS, Array, Shape
from tileweld.runtime.copies import restride
from tileweld.runtime.device import DeviceArray
from tileweld.runtime.feeds import convert, live_part, with_capacity
from tileweld.runtime.launcher import Launcher
from tileweld.runtime.program import Program
from tileweld.runtime.report import Profile

Arrays = Mapping[str, Array | DeviceArray]


class GeneralRun:
    #: A stage's, at these lengths.
    findings: Any = None

    def __init__(self, program: Program, lengths: tuple[int, ...], bucket: Bucket, shapes: Mapping[str, Shape]) -> None:
        """`shapes` has each output's. It raises a LimitError if the kernels or the device can't take the lengths."""
        self.program, self._widening, self._shapes = program, program._widening, shapes
        self._revision = self._widening.revision
        self._lengths = np.array(lengths, np.int32)
        self.exact = Bucket(lengths, lengths, bucket.tiers)
        self.bucket = self.exact if self.exact in self._widening.specialized else bucket
        try:
            self.launcher = self._widening.launcher_for(self.bucket)
        except LimitError:
            self.bucket, self.launcher = self.exact, self._widening.launcher_for(self.exact)
        self._caches = self._caches_of(self.launcher, lengths) if self.launcher.appends else {}

    @property
    def is_current(self) -> bool:
        """Whether its Program is open, with the same kernels."""
        return not self._widening.is_closed and self._widening.revision == self._revision

    def _caches_of(self, launcher: Launcher, lengths: tuple[int, ...]) -> dict[str, "_Cache"]:
        """By input."""
        general, caches, known = self._widening.executable, {}, dict[Shape, Shape]()
        named = general.named(lengths)
        for output, number in launcher.appends.items():
            name, shape, *_ = general.inputs[number]
            capacity = known.get(shape) or known.setdefault(shape, substituted(shape, named))
            caches[name] = _Cache(output, capacity)
        return caches

    def run(self, arrays: Arrays, to_host: bool) -> dict[str, Any]:
        arguments = self.program._inputs.arguments(self._feeds(arrays, to_host), self.launcher.executable.inputs)
        outputs = self._widening.run(arguments, to_host, self.bucket)
        capacities = {output: capacity for output, capacity in self._caches.values()}
        for name, array in outputs.items():
            shape = self._shapes[name]
            capacity = capacities.get(name, shape)
            if not to_host:
                array.shape, array._capacity = shape, capacity
            elif array.shape != shape:
                outputs[name] = live_part(array.ravel()[: math.prod(capacity)].reshape(capacity), shape)
        return outputs

    def profile(self, arrays: Arrays, repeats: int) -> Profile:
        ports = self.launcher.executable.inputs
        resident = self.program._inputs.uploaded(self._feeds(arrays, False), ports)
        return self._widening.profile(self.program._inputs.arguments(resident, ports), repeats, self.bucket)

    def _feeds(self, arrays: Arrays, to_host: bool) -> dict[str, Any]:
        feeds, program = dict[str, Any](), self.program
        blocks = [x._block for x in arrays.values() if type(x) is DeviceArray] if self._caches else []
        is_shared = len(set(blocks)) < len(blocks)
        for port in self.launcher.executable.inputs:
            if (name := port.name) not in program._inputs.names:
                continue
            value: Any = self._lengths if name == LENGTHS else arrays[name]
            cache = self._caches.get(name)
            if cache and not to_host and type(value) is not DeviceArray:
                value = program.device.upload(convert(value, value.shape, port.shown, name))
            if not isinstance(value, DeviceArray):
                value = _in_room(value, port, cache.capacity if cache else value.shape)
            elif value._session is not program._session or (cache and value._stored != port.stored):
                pass  # The run refuses it.
            elif cache:
                # A buffer that is written must not be bound as another input too.
                is_free = value._capacity == cache.capacity and not (is_shared and blocks.count(value._block) > 1)
                shape = self._shapes[cache.output]
                if not (is_free and value.shape == shape):
                    value = (is_free and value._extended(shape)) or restride(value, cache.capacity)._extended(shape)
            elif value._capacity != value.shape:
                value = restride(value, value.shape)
            feeds[name] = value
        return feeds


class _Cache(NamedTuple):
    output: str
    capacity: Shape


def _in_room(value: Array, port: Port, capacity: Shape) -> Array:
    """A recording copies all of a port, so the elements are followed by filling."""
    value = with_capacity(convert(value, value.shape, port.shown, port.name), capacity)
    return value if value.shape == port.shape else with_capacity(value.ravel(), port.shape)
