"""A Program with most of its inputs given once, as weights are. A run then checks only the others."""

from collections.abc import Collection

from tileweld.runtime.device import DeviceArray
from tileweld.runtime.inputs import Feeds, Inputs
from tileweld.runtime.launcher import Arguments
from tileweld.runtime.program import Program


class Partial:
    def __init__(self, program: Program, feeds: Feeds, changing: Collection[str]) -> None:
        """`feeds` has the inputs that aren't `changing`. The others will be device arrays."""
        ports = program._inputs.ports
        self._run, self._places = program._widening.run, [at for at, port in enumerate(ports) if port.name in changing]
        self._changing = Inputs(program.device, program._session, [ports[at] for at in self._places])
        others = [port for port in ports if port.name not in changing]
        self._fixed = Inputs(program.device, program._session, others).arguments(
            {x.name: feeds[x.name] for x in others}
        )
        blocks = iter(self._fixed.blocks)
        self._blocks = [None if port.name in changing else next(blocks) for port in ports]

    def run(self, feeds: Feeds) -> dict[str, DeviceArray]:
        """Takes the changing inputs. Any that the Program doesn't read are left out."""
        given = self._changing.arguments({name: feeds[name] for name in self._changing.names})
        blocks = self._blocks.copy()
        for at, block in zip(self._places, given.blocks, strict=True):
            blocks[at] = block
        return self._run(Arguments(blocks, self._fixed.sources, given.resident), False)
