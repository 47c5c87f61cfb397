"""Compiles a graph of fixed shapes, and loads it. Its weights go to the device while its kernels are compiled."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from tileweld.compiler import driver
from tileweld.errors import DeviceError
from tileweld.executable import PackedWeight
from tileweld.graph import Graph
from tileweld.graph.tensor import Computation
from tileweld.runtime import Device, Program
from tileweld.runtime.loading import Loaded, upload
from tileweld.runtime.session import Keeper, Weight


class ChoosyKeeper(Keeper, Protocol):
    def accepts(self, size: int) -> bool:
        """Whether it will keep weights of so many bytes in all."""


def program_of(
    graph: Graph | Computation, device: Device, keeper: ChoosyKeeper | None = None, **options: Any
) -> Program:
    """The options are those of `driver.compile`."""
    computation = graph.computation() if isinstance(graph, Graph) else graph
    pool = ThreadPoolExecutor(1, "tileweld")
    uploads: list[Future[list[Weight]]] = []

    def start_upload(weights: Sequence[PackedWeight], size: int) -> None:
        uploads.append(pool.submit(upload, session, weights, keeper if keeper and keeper.accepts(size) else None))

    try:
        session = device._session()
        executable, _, compilation = driver.compile(computation, device, on_weights=start_upload, **options)
        return Program(device, Loaded(session, executable, uploads[-1].result()), compilation)
    except MemoryError as error:
        raise DeviceError("The host ran out of memory while compiling. Free some, or use a smaller graph") from error
    finally:
        pool.shutdown(cancel_futures=True)


def compilation_of(program: Program) -> driver.Compilation:
    """That of a Program from `program_of`."""
    compilation = program._widening.compilation
    assert isinstance(compilation, driver.Compilation)
    return compilation
