"""An operator that writes in place, or to `out=`, is its functional twin and a copy."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from tileweld.torch import copies
from tileweld.torch.storage import DEVICE

_OPTIONS = ("dtype", "layout", "device", "pin_memory")


class Twin(NamedTuple):
    op: OpOverload
    #: The names of the `out=` arguments. With none, the first argument is written.
    outs: tuple[str, ...]
    #: Whether it takes the type and the device that `out=` has.
    is_factory: bool


def _signature(op: OpOverload, without: Sequence[str]) -> list[tuple[str, bool]]:
    formals = (formal for formal in op._schema.arguments if not (formal.is_out or formal.name in without))
    return [(str(formal.type), formal.kwarg_only) for formal in formals]


@functools.cache
def twin_of(op: OpOverload) -> Twin | None:
    name, formals = op.__name__.partition(".")[0], op._schema.arguments
    outs = tuple(formal.name for formal in formals if formal.is_out)
    written = [formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write]
    if op.namespace != "aten" or not written or written != list(outs or [formals[0].name]):
        return None
    plain = name if outs else f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, plain, None)
    others = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    for other in others:
        is_functional = not other._schema.is_mutable and not other.is_view
        if is_functional and len(other._schema.returns) == len(written) and _is_dispatched(other):
            for without in ((), _OPTIONS):
                if _signature(other, without) == _signature(op, ()):
                    return Twin(other, outs, bool(without))
    return None


def _is_dispatched(op: OpOverload) -> bool:
    """TorchScript has overloads of its own, for Python's numbers."""
    return torch._C._dispatch_has_kernel(op.name())


def through(twin: Twin, functional: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    targets = [kwargs[name] for name in twin.outs] or [args[0]]
    given = {name: x for name, x in kwargs.items() if name not in twin.outs}
    if twin.is_factory:
        given |= {"dtype": targets[0].dtype, "device": DEVICE}
    elif twin.outs and given.get("dtype") is None and _sums_in_its_outputs_type(twin.op):
        given["dtype"] = targets[0].dtype
    made = functional(*args, **given)
    for target, result in zip(targets, made if len(targets) > 1 else [made], strict=True):
        for pair in zip(target, result, strict=True) if isinstance(target, list | tuple) else [(target, result)]:
            _deliver(*pair, resizes=bool(twin.outs))
    return None if isinstance(targets[0], list | tuple) else tuple(targets) if len(targets) > 1 else targets[0]


def _sums_in_its_outputs_type(op: OpOverload) -> bool:
    kind = op.__name__.partition(".")[0]
    return kind in ("sum", "prod", "cumsum", "cumprod", "nansum", "mean")


def _deliver(target: torch.Tensor, result: torch.Tensor, resizes: bool) -> None:
    if result.dtype != target.dtype and not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {target.dtype}")
    if result.shape != target.shape:
        if not resizes:
            raise RuntimeError(
                f"output with shape {[*target.shape]} doesn't match the broadcast shape {[*result.shape]}"
            )
        if target.numel():
            message = f"An output with one or more elements was resized since it had shape {[*target.shape]}"
            warnings.warn(f"{message}, which does not match the required output shape {[*result.shape]}", stacklevel=2)
        copies.resize_(target, result.shape)
    copies.copy_(target, result)
