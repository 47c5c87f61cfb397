"""NumPy, as one would write it: an array for each operator."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks import timing
from benchmarks.context import Context
from benchmarks.engines import Prepared
from benchmarks.workloads import Operator


class _Ops:
    clip, floor, tanh = staticmethod(np.clip), np.floor, np.tanh

    @staticmethod
    def sigmoid(x: np.ndarray) -> np.ndarray:
        return 1 / (1 + np.exp(-x))


class Engine:
    device, version, cpu = "CPU", f"NumPy {np.__version__}", True

    def __init__(self, name: str, context: Context) -> None:
        pass

    @contextmanager
    def prepare(self, operator: Operator) -> Iterator[Prepared]:
        count = timing.input_sets(operator.input_bytes)
        sets = [operator.values(constant=False) | operator.values(constant=True) for _ in range(count)]

        def run(number: int = 0) -> np.ndarray:
            return operator.apply(_Ops, sets[number % count])

        yield Prepared(lambda: [[run()]], lambda seconds: {"wall": timing.blocking(run, seconds)})
