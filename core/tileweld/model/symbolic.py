"""The Program of a user's graph with Dims."""

from typing import Any

from tileweld.errors import TileweldError
from tileweld.executable import Memory
from tileweld.graph.tensor import RUN_STATE, Computation
from tileweld.model.trace import Trace
from tileweld.model.variants import Compile, Variant, Variants
from tileweld.runtime import Device, Kernel, Profile, Program
from tileweld.runtime.feeds import check_names
from tileweld.runtime.general import Arrays, GeneralRun
from tileweld.runtime.inputs import Feeds, as_arrays
from tileweld.runtime.program import Spec


class SymbolicProgram(Program):
    """The variants of one trace. `kernels` and `memory` tell of the latest run, or else of the greatest lengths."""

    def __init__(self, computation: Computation, device: Device, compile: Compile) -> None:
        self.device = device
        self._trace: Trace | None = Trace(computation)
        self._variants = Variants(compile, lambda: device)
        self._input_specs = {
            name: Spec(x.shape, x.dtype) for name, x in computation.inputs.items() if name != RUN_STATE
        }
        self._output_specs = {name: Spec(x.shape, x.dtype) for name, x in computation.outputs.items()}
        self._latest: Program | None = None

    @property
    def inputs(self) -> dict[str, Spec]:
        return dict(self._input_specs)

    @property
    def outputs(self) -> dict[str, Spec]:
        return dict(self._output_specs)

    @property
    def kernels(self) -> list[Kernel]:
        return self._shown().kernels

    @property
    def memory(self) -> Memory:
        return self._shown().memory

    def run(self, feeds: Feeds | None = None, *, to_host: bool = True) -> dict[str, Any]:
        found, arrays = self._find(feeds)
        return found.run(arrays, to_host)

    def profile(self, feeds: Feeds | None = None, *, repeats: int = 5) -> Profile:
        found, arrays = self._find(feeds)
        return found.profile(arrays, repeats)

    def close(self) -> None:
        self._trace = None
        self._variants.close()

    def __repr__(self) -> str:
        return f"<Program for inputs of shapes {[spec.shape for spec in self._input_specs.values()]} on {self.device}>"

    def _open(self) -> Trace:
        if (trace := self._trace) is None:
            raise TileweldError("This Program was closed. Compile it again")
        return trace

    def _shown(self) -> Program:
        if self._latest is None:
            greatest = {name: dim.high for name, dim in self._open().measure.dims.items()}
            self._latest = self._variants.at(self._open(), greatest).program
        assert self._latest is not None
        return self._latest

    def _find(self, feeds: Feeds | None) -> tuple[Variant | GeneralRun, Arrays]:
        feeds = {} if feeds is None else feeds
        if type(feeds) is not dict or feeds.keys() != self._input_specs.keys():
            check_names(feeds, self._input_specs)
        arrays, trace = as_arrays(feeds), self._open()
        lengths = trace.measure.lengths({name: array.shape for name, array in arrays.items()})
        found = self._variants.at(trace, lengths)
        self._latest = found.program
        return found, arrays
