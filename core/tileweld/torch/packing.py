"""Weights that the device holds otherwise than PyTorch sees them: in a block format, or with the channels last."""

import torch
from torch.nn import Parameter

from tileweld.graph.ops.quantized import as_words
from tileweld.graph.tensor import Array, Shape
from tileweld.torch.copies import computed, is_whole
from tileweld.torch.host import put
from tileweld.torch.programs import drop_recordings
from tileweld.torch.recipes import on_meta, recipe_of
from tileweld.torch.record import Record
from tileweld.torch.settings import lock
from tileweld.torch.storage import CHANNELS_LAST, Value, cell_of, layout_of, new_tensor


def from_blocks(blocks: Array, format: str, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    """A float tensor that kernels decode from those bytes whenever they read it. A write unpacks it for good."""
    layout = layout_of(dtype, shape, format=format)
    with lock:
        return new_tensor(put(as_words(blocks), layout), layout.nbytes, dtype, shape, ())


def pack_filters(weights: torch.Tensor) -> None:
    """Convolutions read their filters with the channels last. One is put in that order once, in place of the old."""
    if type(weights) is not Parameter or weights.is_cpu:
        return
    with lock:
        value = cell_of(weights).value
        if (layout := value.layout).packing or layout.format or layout.shape != weights.shape or value.slot is not None:
            return
        if weights.ndim != 4 or weights.shape[1] == 1 or weights.shape[2:] == (1, 1) or layout.dtype != weights.dtype:
            return
        if not (weights.is_contiguous() and is_whole(weights) and weights.numel()) or computed(weights).data is None:
            return
        # In a record of its own, so that the model's first step is like its later ones.
        permuted = weights.detach().permute(CHANNELS_LAST)
        call = torch.ops.aten._to_copy.default, [permuted], {"memory_format": torch.contiguous_format}
        recipe, own = recipe_of(*call, on_meta(*call)), Record()
        own.add(recipe, [value], [packed := Value(recipe.results[0].layout)])
        own.flush()
        drop_recordings()
        if packed.error is None:
            cell_of(weights).value = Value(layout_of(layout.dtype, layout.shape, CHANNELS_LAST), packed.data)
