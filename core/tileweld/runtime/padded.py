"""Runs a Program whose shapes are capacities, on arrays of their live shapes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tileweld.graph.tensor import LENGTHS, Array, Shape
from tileweld.runtime.copies import restride
from tileweld.runtime.device import DeviceArray
from tileweld.runtime.feeds import convert, live_part, with_capacity
from tileweld.runtime.program import Program
from tileweld.runtime.report import Profile

Arrays = Mapping[str, Array | DeviceArray]


class Padded(NamedTuple):
    program: Program
    lengths: Array
    #: The live shape of each output.
    shapes: Mapping[str, Shape]

    def run(self, arrays: Arrays, to_host: bool) -> dict[str, Any]:
        outputs = self.program.run(self._feeds(arrays, to_host), to_host=to_host)
        if to_host:
            return {name: live_part(array, self.shapes[name]) for name, array in outputs.items()}
        for name, array in outputs.items():
            array.shape = self.shapes[name]
        return outputs

    def profile(self, arrays: Arrays, repeats: int) -> Profile:
        return self.program.profile(self._feeds(arrays, False), repeats=repeats)

    def _feeds(self, arrays: Arrays, to_host: bool) -> dict[str, Any]:
        program, feeds, blocks = self.program, dict[str, Any](), list[object]()
        for name, capacity, _, shown, _ in program._inputs.ports:
            value = self.lengths if name == LENGTHS else arrays[name]
            if isinstance(value, DeviceArray):
                blocks.append(value._block)
                feeds[name] = value
            else:
                feeds[name] = with_capacity(convert(value, value.shape, shown, name), capacity)
        shared = len(set(blocks)) < len(blocks)
        for output, number in program._widening.launcher.appends.items():
            name, capacity, stored, _, _ = program._inputs.ports[number]
            past, longer = feeds[name], None
            if type(past) is not DeviceArray:
                if to_host:
                    continue
                past = program.device.upload(past)
            elif past._session is not program._session or past._stored != stored:
                continue  # The run refuses it.
            # A buffer that is written must not be bound as another input too.
            if past._capacity == capacity and not (shared and blocks.count(past._block) > 1):
                longer = past._extended(self.shapes[output])
            feeds[name] = restride(past, capacity)._extended(self.shapes[output]) if longer is None else longer
        return feeds
