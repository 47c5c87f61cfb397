"""ONNX's standard backend interface, `onnx.backend.base`. Keyword arguments are the options of `tileweld.load`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tileweld.api import load
from tileweld.errors import InputError, LimitError, ModelError, TileweldError
from tileweld.frontends.onnx.schemas import LAST_OPSET
from tileweld.model import Model
from tileweld.ort.options import numbered
from tileweld.runtime import Device
from tileweld.runtime.selection import select

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _device(device: str, backend: str | None) -> Device:
    """ONNX knows two kinds. "CPU", its default, means Tileweld's default, and "CUDA:n" a GPU of any vendor."""
    kind, _, number = device.partition(":")
    if kind not in ("CPU", "CUDA"):
        raise TileweldError(f"device must be 'CPU', 'CUDA' or 'CUDA:n', not {device!r}")
    return select(backend) if kind == "CPU" else numbered(backend, number or 0)


def _by_name(inputs: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(arrays) != len(names):
        raise InputError(f"{len(arrays)} inputs were given, but the model takes {len(names)}: {', '.join(names)}")
    return dict(zip(names, arrays, strict=True))


class BackendRep(base.BackendRep):
    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", list(model.outputs))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list in the model's order, a dict, or one array. The result is indexed by position or by name."""
        outputs = self.model.run(_by_name(inputs, list(self.model.inputs)), **kwargs)
        return self._outputs(*(outputs[name] for name in self.model.outputs))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            _device(device, None)
        except TileweldError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether Tileweld has the model's operators and types. A run may still meet a limit."""
        try:
            load(model, **kwargs).close()
        except (ModelError, LimitError):
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        return BackendRep(load(model, device=_device(device, kwargs.get("backend")), **kwargs))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **kwargs)
        with prepared.model:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version` is the latest unless it is given. The outputs' types follow from the inputs."""
        arrays = {name: np.asarray(x) for name, x in _by_name(inputs, [*filter(None, node.input)]).items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        latest = min(LAST_OPSET, onnx.defs.onnx_opset_version())
        opsets = {node.domain: 1} | {"": kwargs.pop("opset_version", latest)}
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, outputs),
            opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
        )
        return cls.run_model(model, arrays, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
