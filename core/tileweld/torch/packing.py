"""Convolutions read their filters with the channels last. A weight is put in that order once, in place of the old."""

import torch
from torch.nn import Parameter

from tileweld.torch.copies import computed, is_whole
from tileweld.torch.programs import drop_recordings
from tileweld.torch.recipes import on_meta, recipe_of
from tileweld.torch.record import Record
from tileweld.torch.settings import lock
from tileweld.torch.storage import Value, cell_of, layout_of

_CHANNELS_LAST = (0, 2, 3, 1)


def pack_filters(weights: torch.Tensor) -> None:
    if type(weights) is not Parameter or weights.is_cpu:
        return
    with lock:
        value = cell_of(weights).value
        if (layout := value.layout).packing or layout.shape != weights.shape or value.slot is not None:
            return
        if weights.ndim != 4 or weights.shape[1] == 1 or weights.shape[2:] == (1, 1) or layout.dtype != weights.dtype:
            return
        if not (weights.is_contiguous() and is_whole(weights) and weights.numel()) or computed(weights).data is None:
            return
        # In a record of its own, so that the model's first step is like its later ones.
        call = torch.ops.aten._to_copy.default, [weights], {"memory_format": torch.channels_last}
        recipe, own = recipe_of(*call, on_meta(*call)), Record()
        own.add(recipe, [value], [packed := Value(recipe.results[0].layout)])
        own.flush()
        drop_recordings()
        if packed.error is None:
            value.layout, value.data = layout_of(layout.dtype, layout.shape, _CHANNELS_LAST), packed.data
