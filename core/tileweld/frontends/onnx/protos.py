"""ONNX's protobuf messages, without the rest of the onnx package.

`import onnx` takes longer than reading a large model does, nearly all of it in ml_dtypes, which isn't needed here.
The generated module stands alone, and protobuf gives the same classes to whoever loads it again later.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["AttributeProto", "ModelProto", "NodeProto", "TensorProto", "ValueInfoProto"]


def _messages() -> ModuleType:
    if "onnx" not in sys.modules and (package := importlib.util.find_spec("onnx")):
        spec = importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", package.submodule_search_locations)
        if spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    return importlib.import_module("onnx")


if TYPE_CHECKING:
    from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto
else:
    _module = _messages()
    AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto = (getattr(_module, name) for name in __all__)
