"""A loop for `transformers`' `generate`, for one sequence. It replays the model's step, and reads each token late.

With a static cache every step is the same, so `capturing.py` can repeat it. The host then queues the next step while
the device is still at this one.
"""

import inspect
from collections.abc import Callable, Generator
from contextlib import closing, nullcontext
from typing import Any

import torch
from torch import Tensor

from tileweld.torch import caches, copies
from tileweld.torch.capturing import Replayer
from tileweld.torch.settings import lock
from tileweld.torch.storage import cell_of

#: A cache has room for so many tokens, or for a power of two above that.
_LEAST_CAPACITY = 2048
#: It takes the tokens so far and the logits after them, and gives the next token.
Choose = Callable[[Tensor, Tensor], Tensor]


def suits(model: Any) -> bool:
    """Whether a static cache serves it, with all of its state in tensors."""
    wanted = {_cache_argument(model), "position_ids", "logits_to_keep"}
    if not wanted <= inspect.signature(model.forward).parameters.keys() or not model._supports_default_dynamic_cache():
        return False
    # ALiBi takes its biases from the length of a mask, and these rotary embeddings change with the sequence's.
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    if getattr(model.config, "alibi", False) or "dynamic" in rope or "longrope" in rope:
        return False
    return caches.serves(model.config) and (model._can_compile_fullgraph or getattr(model, "_is_stateful", False))


def _cache_argument(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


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
    cache, tokens = caches.Cache(model.config, capacity), sequence.to(model.device)
    options = {_cache_argument(model): cache, "logits_to_keep": 1, "use_cache": True}

    def forward(tokens: Tensor, past: Tensor | int, positions: Tensor) -> Tensor:
        with cache.after(past, positions):
            return model(input_ids=tokens, position_ids=positions[None], **options).logits[:, -1]

    def step(token: Tensor) -> Tensor:
        return forward(token, position.add_(1)[0], position)

    token = choose(tokens, forward(tokens, 0, torch.arange(length, device=model.device)))
    yield token.cpu()
    position = torch.tensor([length - 1], device=model.device)
    state = [cell_of(position), *cache.state()]
    unread: list[Callable[[], Tensor]] = []
    with getattr(model, "_optimize_model_for_decode", nullcontext)():  # Newer releases choose in each layer of experts.
        for _ in range(length + 1, min(capacity, most or capacity)):
            tokens = torch.cat([tokens, token], 1)
            token = choose(tokens, replayer(step, token, state))
            unread.append(_start_reading(token))
            # A step that isn't replayed keeps the host busy for longer than the device.
            while len(unread) > replayer.replays:
                yield unread.pop(0)()
    yield from (finish() for finish in unread)


def _start_reading(x: Tensor) -> Callable[[], Any]:
    with lock:
        finish = copies.start_copying(torch.empty(x.shape, dtype=x.dtype, device="cpu"), x)

    def finished() -> Any:
        with lock:
            return finish()

    return finished
