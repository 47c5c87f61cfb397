"""A loop for `transformers`' `generate`, for one sequence. It replays the model's step, and reads each token late.

With a static cache every step is the same, so `capturing.py` can repeat it. The host then queues the next step while
the device is still at this one.
"""

import inspect
import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer, StaticLayer, StaticSlidingWindowLayer

from tileweld.torch import copies
from tileweld.torch.capturing import Replayer
from tileweld.torch.settings import lock
from tileweld.torch.storage import cell_of

#: A cache has room for so many tokens, or for a power of two above that.
_LEAST_CAPACITY = 2048
#: It takes the tokens so far and the logits after them, and gives the next token.
Choose = Callable[[Tensor, Tensor], Tensor]


def suits(model: Any) -> bool:
    """Whether a static cache serves it, with all of its state in tensors."""
    wanted = {"past_key_values", "position_ids", "logits_to_keep"}
    if not wanted <= inspect.signature(model.forward).parameters.keys() or not model._supports_default_dynamic_cache():
        return False
    if getattr(model.config, "alibi", False):  # It takes its biases from the length of a mask.
        return False
    try:
        kinds = {type(layer) for layer in _new_cache(model, 1).layers}
    except KeyError:  # A kind of layer has no static form.
        return False
    return kinds == {StaticLayer, LinearAttentionLayer} or (kinds == {StaticLayer} and model._can_compile_fullgraph)


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    stream: Any,
    replayer: Replayer,
    **_: Any,
) -> Tensor:
    """For `generate`'s `custom_generate`. It gives the whole sequence on the CPU, and each new token to `stream`.

    A model's later calls replay from their first step, if they get the same `replayer`.
    """

    def choose(tokens: Tensor, logits: Tensor) -> Tensor:
        scores = logits_processor(tokens, logits.float())
        return scores.softmax(-1).multinomial(1) if generation_config.do_sample else scores.argmax(-1, keepdim=True)

    sequence = input_ids.cpu()
    while True:
        with closing(_until_full(model, replayer, sequence, choose, stopping_criteria.max_length)) as tokens:
            for token in tokens:
                stream.put(token[0])
                sequence = torch.cat([sequence, token], 1)
                if stopping_criteria(sequence, None):
                    stream.end()
                    return sequence


def _until_full(
    model: Any, replayer: Replayer, sequence: Tensor, choose: Choose, most: int | None
) -> Generator[Tensor, None, None]:
    """Reads the sequence into a new cache, and gives the tokens that follow it, on the CPU."""
    length = sequence.shape[1]
    capacity = max(_LEAST_CAPACITY, 1 << (length + length // 4).bit_length())
    cache, tokens = _new_cache(model, capacity), sequence.to(model.device)

    def forward(tokens: Tensor, positions: Tensor) -> Tensor:
        given = {"past_key_values": cache, "position_ids": positions, "logits_to_keep": 1, "use_cache": True}
        return model(input_ids=tokens, **given).logits[:, -1]

    def step(token: Tensor) -> Tensor:
        return forward(token, position.add_(1))

    token = choose(tokens, forward(tokens, torch.arange(length, device=model.device)[None]))
    yield token.cpu()
    position = torch.tensor([[length - 1]], device=model.device)
    state = [*map(cell_of, _tensors_in([position, *map(vars, cache.layers)]))]
    unread: list[Callable[[], Tensor]] = []
    with model._optimize_model_for_decode():
        for _ in range(length + 1, min(capacity, most or capacity)):
            tokens = torch.cat([tokens, token], 1)
            token = choose(tokens, replayer(step, token, state))
            unread.append(_start_reading(token))
            # A step that isn't replayed keeps the host busy for longer than the device.
            while len(unread) > replayer.replays:
                yield unread.pop(0)()
    yield from (finish() for finish in unread)


def _new_cache(model: Any, capacity: int) -> Any:
    """A sliding layer counts its tokens in Python. A full one serves in its place, since the mask has the window."""
    cache = transformers.StaticCache(model.config, capacity)
    cache.layers = [StaticLayer(capacity) if type(x) is StaticSlidingWindowLayer else x for x in cache.layers]
    return cache


def _tensors_in(x: Any) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    elif isinstance(x, list | dict):
        yield from itertools.chain.from_iterable(map(_tensors_in, x.values() if isinstance(x, dict) else x))


def _start_reading(x: Tensor) -> Callable[[], Any]:
    with lock:
        finish = copies.start_copying(torch.empty(x.shape, dtype=x.dtype, device="cpu"), x)

    def finished() -> Any:
        with lock:
            return finish()

    return finished
