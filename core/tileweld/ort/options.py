"""Session and run options, and the choice of providers. Most only tune ONNX Runtime, and so are merely kept."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from tileweld.ort.errors import Fail, InvalidArgument, error
from tileweld.runtime.selection import devices, select

PROVIDER = "TileweldExecutionProvider"
_OWN_OPTIONS = ("backend", "device", "precision", "tune", "fuse", "cache")
#: Entries that change what a session reads, writes or computes, each with the values that change nothing.
_REFUSED_ENTRIES = {
    "ep.context_enable": ("0",),
    "session.compile_only": ("0",),
    "session.gqa_value_layout": ("BNSH",),
    "session.load_model_format": ("ONNX",),
    "session.model_external_initializers_file_folder_path": (),
    "session.save_model_format": ("ONNX",),
}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise error(Fail, f"The options have no entry {key!r}", RuntimeError)
    return entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions:
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False)
    _initializers: dict[str, Any] = field(default_factory=dict, init=False)
    #: Sizes by a field of ONNX's Dimension, and its value.
    _sizes: dict[tuple[str, str], int] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes["dim_param", name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._sizes["denotation", denotation.lower()] = size

    def add_initializer(self, name: str, value: Any) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._initializers.update(zip(names, values, strict=True))

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise error(Fail, f"Tileweld can't run the operators in {path!r}. Add their converters with a plugin")


@dataclass(slots=True, eq=False)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict, init=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        raise error(Fail, "Tileweld has no LoRA adapters. Pass the adapter's weights as inputs, or merge them")


def check_session_options(options: Any) -> None:
    """They may be ONNX Runtime's own, whose entries can only be asked for one by one."""
    if not hasattr(options, "get_session_config_entry"):
        raise error(InvalidArgument, f"sess_options must be SessionOptions, not {type(options).__name__}", TypeError)
    for key, harmless in _REFUSED_ENTRIES.items():
        try:
            value = options.get_session_config_entry(key)
        except RuntimeError:
            continue
        if value and value not in harmless:
            raise error(Fail, f"Tileweld can't honour the session entry {key}={value!r}. Leave it out")
    if str(options.optimized_model_filepath).endswith(".ort"):
        raise error(Fail, "Tileweld can't write the .ort format. Leave optimized_model_filepath out")
    if options.enable_profiling:
        warnings.warn("Tileweld writes no ONNX Runtime profile. Use `tileweld bench` for kernel times", stacklevel=3)


def load_options(providers: Sequence[Any] | None, provider_options: Sequence[Any] | None) -> dict[str, Any]:
    """The options of `tileweld.load` that a list of providers asks for."""
    chosen: dict[str, Mapping[str, Any]] = {}
    providers = [providers] if isinstance(providers, str) else list(providers or ())
    if provider_options and len(provider_options) != len(providers):
        raise error(InvalidArgument, "provider_options must have one dict for each provider", ValueError)
    for entry, given in zip(providers, provider_options or [{}] * len(providers), strict=True):
        name, given = entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, given)
        if not isinstance(name, str) or not isinstance(given, Mapping):
            raise error(InvalidArgument, f"A provider is a name, or a name and a dict, but not {entry!r}", ValueError)
        if not name.endswith("ExecutionProvider"):
            warnings.warn(f"{name!r} is not a provider. The session runs on {PROVIDER}", stacklevel=3)
        chosen.setdefault(name, given)
    options = dict(chosen.get(PROVIDER, {}))
    if unknown := sorted(options.keys() - _OWN_OPTIONS):
        message = f"{PROVIDER} has no option {unknown[0]!r}. Choose from {', '.join(_OWN_OPTIONS)}"
        raise error(InvalidArgument, message, ValueError)
    # ONNX Runtime's provider options are often strings.
    options |= {key: str(options[key]).lower() not in ("0", "false") for key in ("fuse", "cache") if key in options}
    number = next((str(given["device_id"]) for given in chosen.values() if "device_id" in given), "0")
    if "device" not in options and number != "0":
        options["device"] = numbered(options.get("backend"), number)
    return options


def numbered(backend: str | None, number: int | str) -> Any:
    """What another library's GPU number means: that place among the GPUs of the backend that would be chosen."""
    gpus = [device for device in devices(select(backend).backend) if not device.software]
    if not str(number).isdecimal() or int(number) >= len(gpus):
        raise error(InvalidArgument, f"There is no GPU number {number}: Tileweld finds {len(gpus)}", ValueError)
    return gpus[int(number)]
