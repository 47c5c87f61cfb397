"""ONNX Runtime with its default options, from host array to host array: on WebGPU, or on the CPU."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial, partialmethod
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from benchmarks import timing
from benchmarks.context import Context, Unavailable
from benchmarks.engines import Prepared
from benchmarks.workloads import Network, Operator


@dataclass
class _Tracer:
    """Writes the elementwise float32 operators of a formula as ONNX nodes."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)

    def __getattr__(self, name: str) -> Any:
        return partial(self.node, name.capitalize())

    def node(self, kind: str, *operands: Any) -> _Value:
        names = [each.name if isinstance(each, _Value) else self._constant(each) for each in operands]
        self.nodes.append(helper.make_node(kind, names, [f"value{len(self.nodes)}"]))
        return _Value(self, self.nodes[-1].output[0])

    def _constant(self, value: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value, np.float32), f"constant{len(self.constants)}"))
        return self.constants[-1].name


@dataclass
class _Value:
    tracer: _Tracer
    name: str

    def _apply(self, kind: str, other: Any) -> _Value:
        return self.tracer.node(kind, self, other)

    __add__ = partialmethod(_apply, "Add")
    __sub__ = partialmethod(_apply, "Sub")
    __mul__ = __rmul__ = partialmethod(_apply, "Mul")


def _model_of(operator: Operator) -> onnx.ModelProto:
    tracer, real = _Tracer(), onnx.TensorProto.FLOAT
    shapes = {name: each.shape for name, each in operator.operands.items() if not each.constant}
    result = operator.apply(tracer, {name: _Value(tracer, name) for name in shapes} | operator.values(constant=True))
    inputs = [helper.make_tensor_value_info(name, real, shape) for name, shape in shapes.items()]
    output = helper.make_tensor_value_info(result.name, real, None)
    graph = helper.make_graph(tracer.nodes, operator.name, inputs, [output], tracer.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@cache
def _webgpu() -> Any:
    """The provider picks its adapter by itself, and doesn't say which. The device only selects the provider."""
    import onnxruntime_ep_webgpu as webgpu

    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    ort.register_execution_provider_library("webgpu", webgpu.get_library_path())
    found = (each for each in ort.get_ep_devices() if each.ep_name == webgpu.get_ep_name())
    return max(found, key=lambda each: each.device.type == ort.OrtHardwareDeviceType.GPU, default=None)


class Engine:
    def __init__(self, name: str, context: Context) -> None:
        self._context, self._adapter = context, None
        self.device, self.version, self.cpu = "CPU", f"ONNX Runtime {ort.__version__}", True
        if name == "webgpu":
            if (adapter := _webgpu()) is None:
                raise Unavailable("WebGPU found no device")
            self._adapter, self.cpu = adapter, adapter.device.type != ort.OrtHardwareDeviceType.GPU
            self.device = "WebGPU's default adapter"
            self.version += f", WebGPU provider {version('onnxruntime-ep-webgpu')}"

    def _session(self, network: Network) -> ort.InferenceSession:
        options, path = ort.SessionOptions(), self._context.exported(network)
        options.add_free_dimension_override_by_name("batch", network.batch)
        if self._adapter is None:
            return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        from onnxruntime.transformers.float16 import convert_float_to_float16

        model = onnx.load(path)
        if network.dtype == "float16":
            model = convert_float_to_float16(model, keep_io_types=True)
        options.add_provider_for_devices([self._adapter], {})
        session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
        if session.get_providers()[0] != self._adapter.ep_name:
            raise Unavailable("the session fell back to the CPU")
        return session

    @contextmanager
    def prepare(self, workload: Operator | Network) -> Iterator[Prepared]:
        if isinstance(workload, Network):
            session, sets, figure = self._session(workload), [workload.feeds()], "host"
        else:
            session = ort.InferenceSession(_model_of(workload).SerializeToString(), providers=["CPUExecutionProvider"])
            sets = [workload.values(constant=False) for _ in range(timing.input_sets(workload.input_bytes))]
            figure = "wall"

        def run(number: int = 0) -> list[np.ndarray]:
            return session.run(None, sets[number % len(sets)])

        yield Prepared(lambda: [run()], lambda seconds: {figure: timing.from_host(run, seconds)["host"]})
