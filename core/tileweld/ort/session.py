"""ONNX Runtime's session and its I/O binding, on a `Model`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tileweld.api import contents_of, load
from tileweld.compiler.fingerprint import digest, readers
from tileweld.compiler.programs import ProgramCache
from tileweld.frontends.common.contents import Contents
from tileweld.graph.tensor import Array
from tileweld.ort.description import Description, ModelMetadata, NodeArg
from tileweld.ort.errors import Fail, InvalidArgument, error, translated
from tileweld.ort.options import PROVIDER, RunOptions, SessionOptions, check_session_options, load_options
from tileweld.ort.values import OrtValue, at_pointer
from tileweld.runtime import DeviceArray
from tileweld.runtime.selection import select, warm_up

Names = Sequence[str] | None


class InferenceSession:
    """Whichever providers it is given, it runs on Tileweld's device. Any number of threads may run it."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        """Further keyword arguments, such as `disabled_optimizers`, only tune ONNX Runtime."""
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            message = f"A session takes a path or bytes, not {type(path_or_bytes).__name__}"
            raise error(InvalidArgument, message, TypeError)
        self._source = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        #: It is private in ONNX Runtime too, but Optimum reads it.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        self._options = SessionOptions() if sess_options is None else sess_options
        check_session_options(self._options)
        with translated():
            options = load_options(providers, provider_options)
            warm_up(options.get("backend"), options.get("device"))
            self._description = self._load_and_describe(options)

    def _load_and_describe(self, options: dict[str, Any]) -> Description:
        sizes = getattr(self._options, "_sizes", {})
        contents = contents_of(self._source) if options.get("cache", True) else None
        key = contents and digest("description", contents.digest, readers("onnx"), repr(sorted(sizes.items())))
        if key and isinstance(description := ProgramCache().load(key), Description):
            self._load(options, contents)
            return description
        from tileweld.ort.reading import describe, read_structure

        structure = read_structure(contents or self._source)
        self._load(options, contents)
        description = describe(structure, sizes)
        if key:
            ProgramCache().save(key, description)
        return description

    def _load(self, options: dict[str, Any], contents: Contents | None = None) -> None:
        replacements, copy = getattr(self._options, "_initializers", {}), self._options.optimized_model_filepath
        source: Any = contents or self._source
        if replacements or copy:
            from tileweld.ort.reading import whole_model

            source = whole_model(self._source, replacements)
        model = load(source, **options)
        self._model, self._device = model, select(options.get("backend"), options.get("device"))
        self._load_options = options
        if copy:
            try:
                Path(copy).write_bytes(source.SerializeToString())
            except OSError as cause:
                raise error(Fail, f"Can't write optimized_model_filepath {copy!r}: {cause.strerror}") from None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._description.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._description.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._description.overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._description.metadata

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        options = self._load_options | {"backend": self._device.backend, "device": self._device.index}
        return {PROVIDER: {name: str(value) for name, value in options.items() if value is not None}}

    def set_providers(
        self, providers: Sequence[Any] | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        with translated():
            if (options := load_options(providers, provider_options)) != self._load_options:
                self._load(options)

    def disable_fallback(self) -> None:
        """There is nothing to fall back to."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        return ""

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run(
        self, output_names: Names, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Array]:
        with translated():
            return self._run(output_names, input_feed, run_options, to_host=True)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        return [OrtValue(array) for array in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Array], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread calls back with the results, `user_data`, and an error's text or an empty one."""

        def work(feeds: dict[str, Any]) -> None:
            try:
                results, fault = self.run(output_names, feeds, run_options), ""
            except Exception as cause:
                results, fault = [], str(cause) or repr(cause)
            callback(results, user_data, fault)

        threading.Thread(target=work, args=(dict(input_feed),), name="tileweld").start()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        with translated(RuntimeError):
            if not (targets := iobinding._outputs):
                raise error(InvalidArgument, "No output is bound. Call bind_output first")
            to_host = all(target._on_host for target in targets.values())
            # An input whose OrtValue will get an output, as a shared KV buffer does, may be written in place.
            replaced = {id(targets[name]) for name in iobinding._buffered if not targets[name]._on_host}
            donated = frozenset(name for name, value in iobinding._inputs.items() if id(value) in replaced)
            arrays = self._run([*targets], iobinding._inputs, run_options, to_host, donated)
            for name, array in zip(targets, arrays, strict=True):
                if isinstance(array, DeviceArray):
                    array._settle()  # As in ONNX Runtime, a run's error comes from that run.
                if name in iobinding._buffered:
                    targets[name]._fill(array, f"Output {name!r}")
                else:
                    where = targets[name].device_name()
                    targets[name] = OrtValue(np.asarray(array) if where == "cpu" else array, where)

    def _run(
        self,
        names: Names,
        feeds: Mapping[str, Any],
        options: RunOptions | None,
        to_host: bool,
        donated: frozenset[str] = frozenset(),
    ) -> list[Any]:
        if isinstance(names, str) or not isinstance(feeds, Mapping):
            raise error(InvalidArgument, "run takes a list of output names or None, and a dict of inputs", TypeError)
        description = self._description
        if missing := [each.name for each in description.inputs if each.name not in feeds]:
            message = f"Required inputs ({missing}) are missing from input feed ({list(feeds)})."
            raise error(InvalidArgument, message, ValueError)
        arrays = {name: self._input(name, value) for name, value in feeds.items()}
        for name in (names := list(names or description.output_names)):
            if name not in self._model.outputs:
                raise error(InvalidArgument, f"Invalid output name: {name}. The model has {description.output_names}")
        if options is not None and options.terminate:
            raise error(Fail, "Exiting due to terminate flag being set to true.")
        outputs = self._model._run(arrays, to_host, donated)
        return [outputs[name] for name in names]

    def _input(self, name: str, value: Any) -> Any:
        if (dtype := self._description.input_types.get(name)) is None:
            known = list(self._description.input_types)
            raise error(InvalidArgument, f"Invalid input name: {name}. The model has {known}")
        if type(value).__name__ == "OrtValue":  # Perhaps one of ONNX Runtime's own.
            value = value._for(self._device) if isinstance(value, OrtValue) else value.numpy()
        if isinstance(value, np.ndarray | DeviceArray) and value.dtype != dtype and value.dtype.name != dtype.name:
            message = f"Unexpected input data type: {name!r} is {value.dtype}, but the model takes {dtype}. Convert it"
            raise error(InvalidArgument, message)
        for axis, size in self._description.fixed.get(name, {}).items():
            if (shape := np.shape(value))[axis : axis + 1] != (size,):
                raise error(InvalidArgument, f"Input {name!r} has shape {shape}, but the options fix a size at {size}")
        return value


class IOBinding:
    """Inputs and outputs that stay where they are, from one run to the next."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        #: The outputs that go into an OrtValue of the caller's. For the others, each run makes a new one.
        self._buffered: set[str] = set()

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(arr_on_cpu))

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.bind_ortvalue_input(name, at_pointer(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        if name not in (known := self._session._description.input_types):
            raise error(InvalidArgument, f"Invalid input name: {name}. The model has {list(known)}", RuntimeError)
        self._inputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = OrtValue(None, device_type)
            self._buffered.discard(name)
        elif element_type is None or shape is None:
            raise error(InvalidArgument, "With buffer_ptr, give element_type and shape too", ValueError)
        else:
            self.bind_ortvalue_output(name, at_pointer(device_type, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if not isinstance(ortvalue, OrtValue):  # One of ONNX Runtime's own, whose memory must get the result.
            theirs, pointer = ortvalue, ortvalue.data_ptr()
            ortvalue = at_pointer(theirs.device_name(), theirs.element_type(), theirs.shape(), pointer)
            vars(ortvalue)["_owner"] = theirs
        self._outputs[name] = ortvalue
        self._buffered.add(name)

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() if value._on_host else value.numpy() for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._buffered.clear()

    def synchronize_inputs(self) -> None:
        self._session._device.synchronize()

    synchronize_outputs = synchronize_inputs
