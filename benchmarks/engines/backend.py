"""One of Tileweld's backends."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

import tileweld as tw
from benchmarks import timing
from benchmarks.context import Context, Unavailable, untimed
from benchmarks.engines import Prepared
from benchmarks.workloads import Network, Operator
from tileweld import runtime
from tileweld.compiler import driver
from tileweld.compiler.tuning.search import Tuner


class _Ops:
    def __getattr__(self, name: str) -> Any:
        return getattr(tw, name)

    def copy(self, x: tw.Tensor) -> tw.Tensor:
        """An input that is also an output is copied."""
        return x


def graph_of(operator: Operator, reference: bool = False) -> tw.Graph:
    graph = tw.Graph()
    operands = {
        name: graph.constant(each.values(name)) if each.constant else graph.input(name, each.shape, each.dtype)
        for name, each in operator.operands.items()
    }
    graph.output("result", operator.formula(_Ops(), **operands) if reference else operator.apply(_Ops(), operands))
    return graph


def find_device(backend: str, name: str | None, on_cpu: bool = False) -> tw.Device:
    try:
        if not on_cpu:
            return runtime.select(backend, name)
        for device in tw.devices(backend):
            if device.software:
                return device
    except tw.BackendUnavailable as error:
        raise Unavailable(str(error)) from error
    raise Unavailable(f"{backend} has no CPU device")


class Engine:
    def __init__(self, device: tw.Device, tune: str, context: Context) -> None:
        self.target, self._tune, self._context = device, tune, context
        self.device, self.cpu = device.name, device.software
        self.version = f"Tileweld {tw.__version__}, driver {device.driver.partition(' (')[0]}"
        if context.settings.clock_held:
            # Or `profile` would load the device for 0.15 s a row, to raise a clock that is already up.
            device._session().clock_raised = math.inf

    def _compile(self, graph: tw.Graph, precision: str | None) -> tw.Program:
        if self._tune == "off":
            return tw.compile(graph, device=self.target, precision=precision)
        # With no store, each mode starts from the default schedules, and leaves nothing for other rows to find.
        tuner = Tuner(self._tune, None, self._context.settings.budget)
        with self._context.turn(), untimed():
            return driver.compile(graph, device=self.target, precision=precision, cache=False, scheduler=tuner)

    @contextmanager
    def prepare(self, workload: Operator | Network) -> Iterator[Prepared]:
        if isinstance(workload, Operator):
            feeds = workload.values(constant=False)
            sets = timing.input_sets(workload.input_bytes)
            with self._compile(graph_of(workload), None) as program:
                yield self._prepared(program, feeds, sets, workload.name == "overhead")
            return
        feeds, path = {"images": workload.images()}, self._context.network_file(workload, ".onnx")
        with tw.load(path, device=self.target, precision=workload.dtype) as model:
            tuned = self._tune != "off"
            with self._compile(model.graph(feeds), workload.dtype) if tuned else model.specialize(feeds) as program:
                yield self._prepared(program, feeds, timing.NETWORK_SETS, from_host=True, network=True)

    def _prepared(
        self, program: tw.Program, feeds: dict[str, np.ndarray], count: int, from_host: bool, network: bool = False
    ) -> Prepared:
        device = self.target
        sets: list[dict[str, tw.DeviceArray]] = []
        details: dict[str, Any] = {"memory": asdict(program.memory) | {"total": program.memory.total}}

        def run(number: int) -> dict[str, tw.DeviceArray]:
            return program.run(sets[number % count], to_host=False)

        def result() -> np.ndarray:
            sets.extend({name: device.upload(array) for name, array in feeds.items()} for _ in range(count))
            for number in range(count):
                run(number)  # Each set has its own recording, which no timed run should have to make.
            (output,) = run(0).values()
            if not from_host:
                return output.numpy()
            (direct,) = program.run(feeds).values()
            # Both paths are timed, so both are checked: where they differ, the NaN fails.
            return np.where(direct == output.numpy(), direct, np.nan)

        def measure(seconds: float) -> dict[str, float]:
            profiles: list[tw.Profile] = []

            def sample(number: int) -> float:
                profiles.append(program.profile(sets[number % count], repeats=1))
                return profiles[-1].seconds

            figures = {"device": timing.median(sample, seconds)}
            figures["wall"] = timing.pipelined(run, device.synchronize, 2 * seconds if network else seconds)
            if from_host:
                figures["latency"] = timing.blocking(lambda n: (run(n), device.synchronize()), seconds)
                figures["call"] = timing.submission(run, device.synchronize, seconds / 2)
                figures["host"] = timing.blocking(lambda _: program.run(feeds), timing.HOST_FACTOR * seconds)
            details["kernels"] = [
                {
                    "name": kernel.name,
                    "schedule": str(kernel.schedule),
                    "seconds": float(np.median([row.seconds for row in rows])),
                    "bytes": rows[0].bytes,
                    "flops": rows[0].flops,
                }
                for kernel, *rows in zip(program.kernels, *(each.rows for each in profiles), strict=True)
            ]
            return figures

        return Prepared(result, measure, details)
