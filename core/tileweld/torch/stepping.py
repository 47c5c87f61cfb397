"""Loops whose steps are alike, so that one is compiled and the others repeat it."""

from collections.abc import Callable

import torch
from torch import Tensor

from tileweld.torch.copies import sent_along
from tileweld.torch.record import record


def repeated(count: int, step: Callable[..., tuple[Tensor, ...]], *state: Tensor) -> tuple[Tensor, ...]:
    """`step` takes its number, as a tensor of one element, and the state. It gives the next state."""
    state = tuple(x.contiguous() for x in state)
    for number in range(count):
        record.flush()
        state = step(sent_along(torch.tensor([number], dtype=torch.int32, device="cpu")), *state)
        state = tuple(x.contiguous() for x in state)
    record.flush()
    return state
