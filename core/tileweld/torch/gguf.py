"""Loads a GGUF file as a model of `transformers`, with its weights still packed.

`transformers` knows each architecture's names, and how llama.cpp rearranges its matrices. It does that to row numbers
here, in place of the weights, so the blocks go from the mapped file to the device with only their rows reordered.
"""

import functools
import os
import re
import struct
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gguf
import numpy as np
import torch
import transformers
from accelerate import init_empty_weights
from torch.nn import Parameter
from transformers import modeling_gguf_pytorch_utils as by_processors
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.initialization import no_init_weights
from transformers.integrations.gguf import utils as by_converters

from tileweld.block_formats import GGUF_FORMATS, aligned
from tileweld.errors import ModelError, TileweldError
from tileweld.graph.tensor import Array
from tileweld.memo import page_out
from tileweld.progress import progress
from tileweld.torch import gguf_settings
from tileweld.torch.packing import from_blocks
from tileweld.torch.storage import DECODED, DEVICE

_PLAIN = ("F32", "F16", "BF16")
_LONG_ARRAY = 1024
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
#: It takes the file's tensors by name, and gives one of the model's.
Convert = Callable[[Mapping[str, Array]], Array]


class Source(NamedTuple):
    """Of one of the model's tensors."""

    tensors: list[gguf.ReaderTensor]
    convert: Convert


class _Reader(gguf.GGUFReader):
    """It reads a long array as one list, which `transformers` takes as it is. A vocabulary would take seconds."""

    def _get_field_parts(self, start: int, kind: int) -> Any:
        if kind != gguf.GGUFValueType.ARRAY or self._get(start + 4, np.uint64)[0] < _LONG_ARRAY:
            return super()._get_field_parts(start, kind)
        data, end = self.data.data, start + 12
        element, count = struct.unpack_from("<IQ", data, start)
        items: Any = []
        if element == gguf.GGUFValueType.STRING:
            for _ in range(count):
                first = end + 8
                end = first + struct.unpack_from("<Q", data, end)[0]
                items.append(str(data[first:end], "utf-8"))
        else:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[element], count, end)
            items, end = numbers.tolist(), end + numbers.nbytes
        return end - start, [items], [0], [gguf.GGUFValueType.ARRAY]


def load(path: str | os.PathLike[str], dtype: torch.dtype) -> Any:
    model, sources, _ = _planned(Path(path), dtype)
    return _filled(model, sources, path)


def load_with_tokenizer(path: Path, dtype: torch.dtype) -> tuple[Any, Any]:
    """The tokenizer is built while the weights are copied."""
    (model, sources, reader), first = _planned(path, dtype), shards(path)[0]
    # `transformers` would read the file again for each of its steps.
    with mock.patch.object(gguf, "GGUFReader", lambda _: reader), ThreadPoolExecutor(1) as pool:
        tokenizer = pool.submit(transformers.AutoTokenizer.from_pretrained, first.parent, gguf_file=first.name)
        return _filled(model, sources, path), tokenizer.result()


def _planned(path: Path, dtype: torch.dtype) -> tuple[Any, dict[str, Source], gguf.GGUFReader]:
    """A model with no weights yet, where they are, and the file."""
    if dtype not in DECODED:
        raise TileweldError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
    first, *others = shards(path)
    reader = _opened(first)
    reader.tensors += [x for other in others for x in _opened(other).tensors]
    if lacking := {x.tensor_type.name for x in reader.tensors} - {*GGUF_FORMATS, *_PLAIN}:
        known = ", ".join(GGUF_FORMATS)
        raise ModelError(f"{path} has weights in {', '.join(sorted(lacking))}. Tileweld reads {known}")
    metadata = gguf_settings.Metadata(reader)
    model = _empty_model(first, metadata, dtype)
    gguf_settings.scale_frequencies(model, metadata)

    wanted, sources = model.state_dict(keep_vars=True), _sources(model, metadata)
    placed = {id(wanted[name]) for name in sources.keys() & wanted.keys()}
    if missing := [name for name, x in wanted.items() if x.is_meta and id(x) not in placed]:
        raise ModelError(f"{path} has nothing that transformers takes for {missing[0]}, so it can't read this model")
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    if spare := [name for name in sources.keys() - wanted.keys() if not any(re.search(x, name) for x in ignored)]:
        raise ModelError(f"{path} has {min(spare)}, for which transformers' {type(model).__name__} has no place")
    return model, sources, reader


def _filled(model: Any, sources: Mapping[str, Source], path: object) -> Any:
    wanted = model.state_dict(keep_vars=True)
    names = [name for name in wanted if name in sources]
    with progress("Loading", len(names)) as bar:
        for done, name in enumerate(names):
            bar.show(done)
            with reported(f"{path} has a {name} that doesn't fit its settings"):
                old, new = wanted[name], _on_device(sources[name], wanted[name])
            if new.shape != old.shape:
                raise ModelError(f"{path} has {name} as {[*new.shape]}, but by its settings that is {[*old.shape]}")
            # Tied weights are one object, so this fills them all.
            torch.utils.swap_tensors(old, Parameter(new, False) if isinstance(old, Parameter) else new)
    return model.to(DEVICE).eval()


@contextmanager
def reported(what: str) -> Iterator[None]:
    """For a bad file, `transformers` and the libraries below it raise exceptions of any type."""
    try:
        yield
    except (TileweldError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise ModelError(f"{what}: {textwrap.shorten(str(error), 300)}") from error


def shards(path: Path) -> list[Path]:
    """Any part of a split file stands for all."""
    if found := _SHARD.fullmatch(path.name):
        return [path.with_name(f"{found[1]}-{at + 1:05}-of-{found[2]}.gguf") for at in range(int(found[2]))] or [path]
    return [path]


def _opened(path: Path) -> gguf.GGUFReader:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{path} is not a GGUF file")
        return _Reader(path)
    except OSError as error:
        raise ModelError(f"Can't read {path}: {error.strerror}") from None
    except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
        raise ModelError(f"{path} is truncated or damaged, or newer than the package gguf: {error}") from None


def _empty_model(path: Path, metadata: gguf_settings.Metadata, dtype: torch.dtype) -> Any:
    with reported(f"transformers can't read {path}, a model of {metadata.architecture!r}"):
        # It would read the file again, and only the first part of a split file.
        with mock.patch.object(gguf, "GGUFReader", lambda _: metadata.for_transformers()):
            config = transformers.AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
        gguf_settings.complete(config, metadata)
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        with init_empty_weights(include_buffers=False), no_init_weights():
            model = kind.from_config(config, dtype=dtype)
    model.tie_weights()
    model.generation_config.update(**metadata.generation())
    return model


def _sources(model: Any, metadata: gguf_settings.Metadata) -> dict[str, Source]:
    """By the model's names. `transformers` has two mechanisms, each for some architectures."""
    find = _converters if by_converters.is_gguf_arch_supported(metadata.architecture) else _processors
    find = _gpt_oss if find is _processors and metadata.architecture == "gpt-oss" else find
    sources: dict[str, Source] = {}
    for tensor, name, convert in find(model, metadata.architecture, metadata.weights):
        sources.setdefault(name, Source([], convert)).tensors.append(tensor)
    return sources


def _processors(model: Any, architecture: str, tensors: Sequence[Any]) -> Iterator[tuple[Any, str, Convert]]:
    kind = by_processors.TENSOR_PROCESSORS.get(architecture, by_processors.TensorProcessor)
    processor = kind(
        model.config.to_dict() | {name: getattr(model.config, name) for name in model.config.attribute_map}
    )
    # It would build this table again for each module, which takes seconds.
    with mock.patch.object(gguf, "get_tensor_name_map", functools.cache(gguf.get_tensor_name_map)):
        names = by_processors.get_gguf_hf_weights_map(model, processor)

    def convert(target: str, arrays: Mapping[str, Array]) -> Array:
        joined: dict[str, torch.Tensor] = {}
        for name, x in arrays.items():
            result = processor.process(x, name, tensor_key_mapping=names, parsed_parameters={"tensors": joined})
        return joined[target].numpy() if target in joined else result.weights

    for x in tensors:
        target = names.get(x.name) or names.get(x.name.removesuffix(".weight"), x.name)
        yield x, target, functools.partial(convert, target)


def _gpt_oss(model: Any, architecture: str, tensors: Sequence[Any]) -> Iterator[tuple[Any, str, Convert]]:
    """Its processor expects other names than files have. Its experts are transposed, with gate and up interleaved."""

    def convert(arrays: Mapping[str, Array]) -> Array:
        parts = np.stack([arrays[name] for name in sorted(arrays)], 2)
        joined = parts.reshape(len(parts), -1, *parts.shape[3:])
        return joined.swapaxes(1, -1)

    for x, target, plain in _processors(model, architecture, tensors):
        if found := re.fullmatch(r"blk\.(\d+)\.ffn_(gate|up|down)_exps\.(weight|bias)", x.name):
            name = ("down_proj" if found[2] == "down" else "gate_up_proj") + "_bias" * (found[3] == "bias")
            yield x, f"model.layers.{found[1]}.mlp.experts.{name}", convert
        elif found := re.fullmatch(r"blk\.(\d+)\.post_attention_norm\.weight", x.name):
            yield x, f"model.layers.{found[1]}.post_attention_layernorm.weight", plain
        else:
            yield x, target, plain


def _converters(model: Any, architecture: str, tensors: Sequence[Any]) -> Iterator[tuple[Any, str, Convert]]:
    mapping = by_converters.get_gguf_conversion_mapping(architecture, model.config)
    renamings, converters = ([x for x in mapping if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter))
    renamed = {x.name: rename_source_key(x.name, renamings, converters) for x in tensors}

    def convert(arrays: Mapping[str, Array]) -> Array:
        given: dict[str, Any] = {renamed[name][1]: [torch.tensor(x)] for name, x in arrays.items()}
        for converter in (each for each in converters if given.keys() & each.source_patterns):
            patterns = {"source_patterns": converter.source_patterns, "target_patterns": converter.target_patterns}
            made = functools.reduce(lambda each, step: step.convert(each, **patterns), converter.operations, given)
            return made.popitem()[1].numpy()
        (unchanged,) = arrays.values()
        return unchanged

    return ((x, renamed[x.name][0], convert) for x in tensors)


def _on_device(source: Source, like: torch.Tensor) -> torch.Tensor:
    result = _packed(source, like)
    if result is None:
        dense = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in source.tensors}
        result = torch.from_numpy(np.array(source.convert(dense))).to(DEVICE, like.dtype)
    for x in source.tensors:
        page_out(x.data)
    return result


def _packed(source: Source, like: torch.Tensor) -> torch.Tensor | None:
    """None unless its tensors are in one block format, and converting them only moves whole rows, or transposes."""
    (format, *others), arrays = {x.tensor_type.name for x in source.tensors}, [x.data for x in source.tensors]
    if others or format not in GGUF_FORMATS or like.ndim < 2:
        return None
    starts = np.cumsum([0, *(x.size // x.shape[-1] for x in arrays)])
    #: In place of each row, its number and the complement of that. No arithmetic leaves them so.
    marks = {}
    for tensor, start, end in zip(source.tensors, starts, starts[1:], strict=False):
        numbers = np.arange(start, end).reshape(tensor.data.shape[:-1])
        marks[tensor.name] = np.stack([numbers, ~numbers], -1)
    try:
        moved = source.convert(marks)
    except (ValueError, IndexError, RuntimeError):  # It needs the columns.
        return None
    for is_transposed in (False, True):
        rows = moved.swapaxes(-1, -2) if is_transposed else moved
        if rows.dtype == starts.dtype and rows.shape[-1] == 2 and np.array_equal(rows[..., 0], ~rows[..., 1]):
            shape = (*rows.shape[:-1], int(source.tensors[0].shape[0]))
            blocks = _rows(arrays, starts, rows[..., 0].ravel())
            packed = from_blocks(*aligned(blocks, format), shape, like.dtype)
            return packed.mT if is_transposed else packed
    return None


def _rows(arrays: Sequence[Array], starts: Array, order: Array) -> Array:
    if len(arrays) == 1 and np.array_equal(order, np.arange(starts[-1])):
        return arrays[0]
    result = np.empty((len(order), arrays[0].shape[-1]), np.uint8)
    for x, start, end in zip(arrays, starts, starts[1:], strict=False):
        own = (start <= order) & (order < end)
        result[own] = x.reshape(end - start, -1)[order[own] - start]
    return result
