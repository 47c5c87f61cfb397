"""Reads a model's folder, as Hugging Face lays it out, for the other examples.

A setting that an example ignored would change its result with no sign. So each example lists the fields that it knows,
and any other field is an error.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
#: By a field's name or a pattern, the values that an example implements. None stands for any value.
Fields = dict[str, tuple[Any, ...] | None]


def any_value(names: str) -> Fields:
    """For fields that an example reads, or that can't change its result."""
    return dict.fromkeys(names.split())


#: Where a file comes from, and how the model was trained or is to be run.
BOOKKEEPING = any_value("""
    _name_or_path _commit_hash _from_model_config _attn_implementation* *_version transformers.js_config unsloth_*
    architectures dtype torch_dtype use_cache gradient_checkpointing initializer_range init_std *dropout *layerdrop
    id2label label2id return_dict output_attentions output_hidden_states processor_class
""")


class Settings(dict[str, Any]):
    """The fields of a JSON file. An error names the file."""

    def __init__(self, file: str, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self.file = file

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"{self.file} lacks {name}")

    def check(self, known: Fields) -> "Settings":
        """Refuses a field that `known` doesn't list, or lists with other values. A null is as good as no field."""
        for name, value in self.items():
            matches = (values for pattern, values in known.items() if fnmatchcase(name, pattern))
            values = known[name] if name in known else next(matches, ())
            if value is not None and values is not None and value not in values:
                shown = json.dumps(value)
                shown = shown if len(shown) <= 60 else f"{shown[:57]}..."
                raise ValueError(f"{self.file} sets {name} to {shown}, which this example doesn't implement")
        return self


def settings(path: Path, required: bool = False) -> Settings:
    if not required and not path.exists():
        return Settings(path.name, {})
    try:
        return Settings(path.name, json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} holds no JSON object: {error}") from None


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    files = ["model*.safetensors", "*.json", "*.jinja"]
    return Path(snapshot_download(model, allow_patterns=files, ignore_patterns="*/*"))


class Place(NamedTuple):
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


def places_in(path: Path) -> dict[str, Place]:
    """Where each tensor of a safetensors file lies."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            tensors = {name: file.get_slice(name) for name in file.offset_keys()}
    except SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). If it is a Git LFS pointer, run git lfs pull"
        ) from None
    # The library has checked that the tensors follow each other with no gap, up to the end of the file.
    places, offset = {}, path.stat().st_size
    for name, tensor in reversed(tensors.items()):
        dtype, shape = tensor.get_dtype(), tuple(tensor.get_shape())
        bits = 8 if dtype == "BOOL" else int(re.findall(r"\d+", dtype)[0])
        offset -= math.prod(shape) * bits // 8
        places[name] = Place(path, offset, dtype, shape)
    return places


class Weights(Mapping[str, np.ndarray]):
    """The tensors of some safetensors files, if they have one of `types`.

    They are memory-mapped, which lets Tileweld give up their pages once they are on the device. The library's own
    `get_tensor` would keep a copy of the whole model on the host.
    """

    def __init__(self, paths: list[Path], types: Mapping[str, str] = FLOATS) -> None:
        self.places: dict[str, Place] = {}
        self.types = types
        for path in paths:
            places = places_in(path)
            if twice := places.keys() & self.places.keys():
                raise ValueError(f"{path} holds the tensor {min(twice)!r}, which another of the model's files does too")
            self.places |= places

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.places:
            raise ValueError(f"The model's safetensors have no tensor {name!r}")
        path, offset, dtype, shape = self.places[name]
        if dtype not in self.types:
            raise ValueError(f"The tensor {name!r} is of type {dtype}, which this example doesn't implement")
        if dtype == "BF16":
            import ml_dtypes  # noqa: F401  It teaches NumPy that type, and takes half a second.
        return np.memmap(path, self.types[dtype], "r", offset, shape)

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def weights_in(folder: Path) -> Weights:
    """As in transformers: those of model.safetensors, or else of the files that the index lists."""
    if adapter := min(folder.glob("adapter_*"), default=None):
        raise ValueError(f"{adapter} belongs to an adapter, which this example doesn't apply. Merge it into the model")
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return Weights([whole])
    shards = set(dict(settings(index)["weight_map"]).values())
    return Weights([folder / name for name in sorted(shards)])
