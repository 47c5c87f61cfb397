"""A Program with most of its inputs given once, as weights are. A run then checks only the others."""

from collections.abc import Collection
from operator import call
from weakref import ref

from tileweld.runtime.device import DeviceArray
from tileweld.runtime.inputs import BeyondOneWord, Feeds, Inputs
from tileweld.runtime.launcher import Arguments
from tileweld.runtime.program import Program

_no_block = type(None)


class Partial:
    def __init__(self, program: Program, feeds: Feeds, changing: Collection[str]) -> None:
        """`feeds` has the inputs that aren't `changing`, and the caller keeps those alive for as long as it runs this.

        Only one of the two sorts may have arrays of the host.
        """
        ports = program._inputs.ports
        self._run, self._places = program._widening.run, [at for at, port in enumerate(ports) if port.name in changing]
        self._changing = Inputs(program.device, program._session, [ports[at] for at in self._places])
        others = [port for port in ports if port.name not in changing]
        given = {port.name: feeds[port.name] for port in others}
        blocks, self._sources, resident = Inputs(program.device, program._session, others).arguments(given)
        identities = {*map(id, given.values())}
        self._converted = [array for array in resident if id(array) not in identities]
        by_name = dict(zip(given, blocks, strict=True))
        self._blocks = [ref(block) if (block := by_name.get(port.name)) else _no_block for port in ports]

    def run(self, feeds: Feeds) -> dict[str, DeviceArray] | None:
        """Takes the changing inputs. It gives None, and does nothing, if an int64 is too large for this Program."""
        try:
            given = self._changing.arguments({name: feeds[name] for name in self._changing.names})
        except BeyondOneWord:
            return None
        blocks = [*map(call, self._blocks)]
        for at, block in zip(self._places, given.blocks, strict=True):
            blocks[at] = block
        return self._run(Arguments(blocks, self._sources + given.sources, given.resident), False)
