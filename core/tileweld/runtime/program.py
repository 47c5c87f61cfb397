"""A compiled graph on a device, as users see it."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, NoReturn, overload

import numpy as np

from tileweld.errors import DeviceError, TileweldError
from tileweld.executable import Memory
from tileweld.graph.tensor import Array, Shape
from tileweld.runtime.device import Device, DeviceArray
from tileweld.runtime.inputs import Feeds, Inputs
from tileweld.runtime.loading import Loaded
from tileweld.runtime.report import Kernel, Profile
from tileweld.runtime.widening import Recompiler, Widening


class Spec(NamedTuple):
    """The shape and type of an input or an output."""

    shape: Shape
    dtype: np.dtype


class Program:
    """A graph compiled for one device, by `tileweld.compile`. Any number of threads may run it."""

    def __init__(self, device: Device, loaded: Loaded, compilation: Recompiler) -> None:
        self.device, self._session = device, loaded.session
        self._inputs = Inputs(device, loaded.session, loaded.executable.inputs)
        self._widening = Widening(device, loaded, compilation)

    @property
    def inputs(self) -> dict[str, Spec]:
        return {port.name: Spec(port.shape, port.shown) for port in self._inputs.ports}

    @property
    def outputs(self) -> dict[str, Spec]:
        return {port.name: Spec(port.shape, port.shown) for port in self._widening.executable.outputs}

    @property
    def kernels(self) -> list[Kernel]:
        """What a run launches, in order."""
        return self._widening.kernels

    @property
    def memory(self) -> Memory:
        return self._widening.memory

    @overload
    def run(self, feeds: Feeds | None = None, *, to_host: Literal[True] = True) -> dict[str, Array]: ...
    @overload
    def run(self, feeds: Feeds | None = None, *, to_host: Literal[False]) -> dict[str, DeviceArray]: ...
    @overload
    def run(self, feeds: Feeds | None = None, *, to_host: bool) -> dict[str, Any]: ...

    def run(self, feeds: Feeds | None = None, *, to_host: bool = True) -> dict[str, Any]:
        """Computes the outputs, by name. With `to_host=False` they are device arrays, and the call doesn't wait."""
        try:
            return self._widening.run(self._inputs.arguments(feeds), to_host)
        except MemoryError as error:
            raise DeviceError("The host ran out of memory during a run. Free some, or use smaller inputs") from error

    def profile(self, feeds: Feeds | None = None, *, repeats: int = 5) -> Profile:
        """Times the run and each kernel on the device, without transfers. Each figure is a median of `repeats`."""
        resident = self._inputs.uploaded({} if feeds is None else feeds)
        return self._widening.profile(self._inputs.arguments(resident), repeats)

    def close(self) -> None:
        """Frees the Program's device memory. Arrays that it returned stay valid."""
        self._widening.close()

    def __enter__(self) -> Program:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TileweldError("A Program can't be pickled or copied. Compile again: the program cache makes that quick")

    def __repr__(self) -> str:
        return f"<Program of {len(self.kernels)} kernels on {self.device}>"
