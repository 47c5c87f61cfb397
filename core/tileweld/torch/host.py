"""Moves values between the host and the device, and counts what PyTorch computes in Tileweld's place."""

import logging
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload

from tileweld.dtypes import FLOAT32, carrier
from tileweld.errors import DeviceError, LimitError
from tileweld.frontends.torch.arrays import to_array, type_of
from tileweld.graph.primitives import Decode
from tileweld.graph.tensor import Array
from tileweld.torch import failures, structures
from tileweld.torch.programs import hold
from tileweld.torch.recipes import Recipe, Strided, mapped
from tileweld.torch.settings import Lacking, OutOfMemory, counts, settings
from tileweld.torch.storage import Layout, Value, layout_of
from tileweld.torch.views import inverse, memory_order

log = logging.getLogger("tileweld")
#: How often the host has read a value, wherever that lay, or computed one. No replay could do the same.
reads = SimpleNamespace(count=0)


def uploaded(x: torch.Tensor, layout: Layout) -> Value:
    """x is a CPU tensor whose elements, in order, are those of the layout."""
    x = torch.view_as_real(x) if x.is_complex() else x
    if layout.is_on_host:
        return Value(layout, x.detach().clone(memory_format=torch.contiguous_format).view(-1))
    array = to_array(x.detach().contiguous()).reshape(layout.shape)
    return put(array.transpose(layout.packing) if layout.packing else array, layout)


def put(array: Array, layout: Layout) -> Value:
    """The array is as the device holds that layout."""
    for is_last in (False, True):
        try:
            resident = settings.device._put(array, array.dtype, carrier(array.dtype))
            break
        except (DeviceError, LimitError) as error:
            if is_last or isinstance(error, LimitError):
                raise OutOfMemory(f"Out of memory: {error}") from None
            structures.forget_all()
    counts.bytes_to_device += array.nbytes
    return Value(layout, hold(resident))


def downloaded(value: Value, read: Callable[[], Array] | None = None) -> torch.Tensor:
    """A value that isn't waiting in the record, as a flat CPU tensor. Don't write to it. `read` has been started."""
    layout, data = value.layout, value.data
    reads.count += 1
    if data is not None and not isinstance(data, torch.Tensor | np.ndarray):
        data = read() if read else failures.settle(data)
        counts.bytes_to_host += data.nbytes
    failures.raise_if_failed(value)
    if data is None:
        return torch.zeros(math.prod(layout.shape), dtype=layout.dtype, device="cpu")
    if isinstance(data, torch.Tensor):
        return data
    if layout.format:
        decode = Decode(layout.format, 1, math.prod(layout.shape), FLOAT32)
        return torch.from_numpy(decode.reference(data).ravel()).to(layout.dtype)
    data = data if layout.packing is None else data.transpose(inverse(layout.packing))
    return torch.from_numpy(data.ravel().view(np.uint8)).view(layout.dtype)


def strided(flat: torch.Tensor, x: Strided) -> torch.Tensor:
    """A view of those bytes."""
    if not math.prod(x.shape):
        return torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device="cpu")
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(flat.untyped_storage(), x.offset, x.shape, x.strides)


def retyped(value: Value, dtype: torch.dtype) -> Value:
    """The same bytes, as elements of another type. The value isn't waiting in the record."""
    dtype = dtype.to_real()
    reads.count += 1
    layout, old, new = layout_of(dtype, [value.layout.nbytes // dtype.itemsize]), value.data, type_of(dtype)
    if old is None and value.error is None:
        return Value(layout)
    is_dense = (
        hasattr(old, "_block") and old._capacity == old.shape and not (value.layout.packing or value.layout.format)
    )
    if is_dense and new is not None and carrier(new) == new and old._stored == old.dtype:
        failures.settle()
        failures.raise_if_failed(value)
        return Value(layout, old._as(new, layout.shape))
    return uploaded(downloaded(value).view(torch.uint8)[: layout.nbytes].view(dtype), layout)


def count_fallback(op: OpOverload, why: str = "") -> None:
    name = str(op).removesuffix(".default")
    lacks = f"Tileweld lacks {name}{why and f' where {why}'}"
    reads.count += 1
    if not settings.fallback:
        raise Lacking(f"{lacks}. Without fallback=False, that runs in PyTorch, on the CPU")
    if name not in counts.fallbacks:
        log.warning("%s. That runs in PyTorch, on the CPU", lacks)
    counts.fallbacks[name] += 1


def on_the_cpu(recipe: Recipe, flats: Sequence[Any]) -> Any:
    """Calls a recorded operator, with a CPU tensor in place of each value."""
    (op, args, kwargs), given = recipe.call, iter(flats)

    def down(x: Any) -> Any:
        if isinstance(x, Strided):
            return strided(next(given) if math.prod(x.shape) else torch.empty(0, device="cpu"), x)
        return torch.device("cpu") if isinstance(x, torch.device) else x

    return op(*mapped(down, args), **{name: mapped(down, x) for name, x in kwargs.items()})


def repeat(recipe: Recipe, inputs: Sequence[Value], results: Sequence[Value | None], why: str) -> None:
    """Gives the results of a recorded operator, as PyTorch computes them on the CPU."""
    made = on_the_cpu(recipe, flats := [downloaded(value).clone() for value in inputs])
    count_fallback(recipe.call[0], why)
    made = flats[:1] if recipe.form.writes else made if isinstance(made, list | tuple) else [made]
    pairs = [pair for pair in zip(made, recipe.results, strict=True) if pair[1].nbytes]
    for value, (x, result) in zip(results, pairs, strict=True):
        if value is not None:
            x = x if recipe.form.writes else x.permute(memory_order(result.shape, result.strides))
            value.data = uploaded(x, value.layout).data
