"""Stands in for the `onnxruntime` module: `import tileweld.ort as ort`. docs/onnx-runtime.md has the differences."""

from tileweld._version import __version__
from tileweld.ort.description import ModelMetadata, NodeArg
from tileweld.ort.errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile
from tileweld.ort.options import (
    PROVIDER,
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from tileweld.ort.session import InferenceSession, IOBinding
from tileweld.ort.values import OrtValue
from tileweld.runtime.selection import select

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def get_available_providers() -> list[str]:
    """Programs look for the CPU's before they ask for it. A session that is given it still runs on Tileweld."""
    return [PROVIDER, "CPUExecutionProvider"]


def get_device() -> str:
    return "CPU" if select().software else "GPU"


def _accepted(*arguments: object, **options: object) -> None:
    """It concerns only ONNX Runtime itself, so there is nothing to do."""


disable_telemetry_events = preload_dlls = set_default_logger_severity = set_default_logger_verbosity = _accepted
