"""Compiles a graph of fixed shapes, and then loads it."""

from typing import Any

from tileweld.compiler import driver
from tileweld.errors import DeviceError
from tileweld.graph import Graph
from tileweld.graph.tensor import Computation
from tileweld.runtime import Device, Program
from tileweld.runtime.loading import Loaded, upload


def program_of(graph: Graph | Computation, device: Device, **options: Any) -> Program:
    """The options are those of `driver.compile`."""
    computation = graph.computation() if isinstance(graph, Graph) else graph
    try:
        session = device._session()
        executable, weights, compilation = driver.compile(computation, device, **options)
        return Program(device, Loaded(session, executable, upload(session, weights)), compilation)
    except MemoryError as error:
        raise DeviceError("The host ran out of memory while compiling. Free some, or use a smaller graph") from error
