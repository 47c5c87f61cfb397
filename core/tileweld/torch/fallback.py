"""Has PyTorch run an operator on the CPU: one that Tileweld lacks, or one in a type that kernels lack."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from tileweld.torch import copies, host
from tileweld.torch.recipes import mapped
from tileweld.torch.settings import NAME
from tileweld.torch.storage import is_ours


def tensors_in(given: Any) -> Iterator[torch.Tensor]:
    if isinstance(given, torch.Tensor):
        yield given
    elif isinstance(given, list | tuple):
        for each in given:
            yield from tensors_in(each)


@functools.cache
def _written(op: OpOverload) -> set[str]:
    """PyTorch also knows of those that the schema keeps quiet about, such as a batch norm's running mean."""
    known = torch._C._SchemaInfo(op._schema)
    return {formal.name for formal in op._schema.arguments if known.is_mutable(formal.name)}


def on_cpu(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], why: str | None) -> Any:
    """It counts as a fallback unless `why` is None. An error of PyTorch's own comes first."""
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def down(x: Any, is_written: bool) -> Any:
        if not is_ours(x):
            return torch.device("cpu") if isinstance(x, torch.device) and x.type == NAME else x
        if not is_written:
            return copies.to_host(x)
        own = copies.to_host(x).clone()
        originals[id(own)] = own, x
        return own

    def up(x: Any) -> Any:
        if isinstance(x, torch.Tensor) and x.layout != torch.strided:
            raise NotImplementedError(f"Tileweld's device has no {x.layout} tensors. Keep them on the CPU")
        return (
            x if not isinstance(x, torch.Tensor) else originals[id(x)][1] if id(x) in originals else copies.to_device(x)
        )

    names, written = [formal.name for formal in op._schema.arguments], _written(op)
    made = op(
        *[mapped(functools.partial(down, is_written=name in written), x) for name, x in zip(names, args, strict=False)],
        **{name: mapped(functools.partial(down, is_written=name in written), x) for name, x in kwargs.items()},
    )
    if why is not None:
        host.count_fallback(op, why)
    for own, x in originals.values():
        copies.copy_(copies.resize_(x, own.shape), own)
    return tuple(mapped(up, made)) if isinstance(made, tuple) else mapped(up, made)
