"""A static KV cache for `transformers` whose state is all in tensors, so that a step with it can be replayed."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer, StaticLayer, StaticSlidingWindowLayer

from tileweld.torch.storage import Cell, cell_of


class _Layer(StaticLayer):
    """A key lies beside its value, and all layers share their positions. So a layer's write is one kernel.

    It serves as a sliding layer too, since the mask has the window.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self.pairs: Tensor | None = None
        #: During a call: the number of tokens before it, and the positions of its own.
        self.cumulative_length: Any = None
        self.positions: Any = None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        new, width = torch.cat([keys, values], -1), keys.shape[-1]
        if self.pairs is None:
            self.pairs = new.new_zeros((*new.shape[:2], self.max_cache_len, new.shape[3]))
            self.keys, self.values, self.is_initialized = self.pairs[..., :width], self.pairs[..., width:], True
        self.pairs.index_copy_(2, self.positions, new)
        self.cumulative_length = self.cumulative_length + new.shape[2]
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return 0 if self.pairs is None else self.cumulative_length


def serves(config: Any) -> bool:
    try:
        kinds = {type(layer) for layer in Cache(config, 1).layers}
    except KeyError:  # A kind of layer has no static form.
        return False
    return kinds - {LinearAttentionLayer} == {_Layer}


class Cache(transformers.StaticCache):
    def __init__(self, config: Any, capacity: int) -> None:
        super().__init__(config, capacity)
        usual = StaticLayer, StaticSlidingWindowLayer
        self.layers: list[Any] = [_Layer(capacity) if type(layer) in usual else layer for layer in self.layers]

    @contextmanager
    def after(self, past: Tensor | int, positions: Tensor) -> Iterator[None]:
        """Round each call of the model, with the number of tokens that the cache has, and the call's positions."""
        self._place(past, positions)
        try:
            yield
        finally:
            self._place(None, None)

    def _place(self, past: Tensor | int | None, positions: Tensor | None) -> None:
        for layer in self.layers:
            if type(layer) is _Layer:
                layer.cumulative_length, layer.positions = past, positions

    def state(self) -> list[Cell]:
        return [*dict.fromkeys(map(cell_of, _tensors_in([vars(layer) for layer in self.layers])))]


def _tensors_in(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, list | dict):
        yield from itertools.chain.from_iterable(map(_tensors_in, x.values() if isinstance(x, dict) else x))
