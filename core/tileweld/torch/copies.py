"""Making tensors, copying them, and changing their sizes."""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from tileweld.errors import GraphError
from tileweld.frontends.torch.arrays import to_array
from tileweld.graph.tensor import Array
from tileweld.runtime import DeviceArray
from tileweld.torch import counters, failures, host
from tileweld.torch.recipes import Recipe, Result, Strided, on_meta, recipe_to_write
from tileweld.torch.record import record
from tileweld.torch.settings import NAME
from tileweld.torch.storage import (
    CPU,
    DECODED,
    Cell,
    Value,
    cell_of,
    check_fits,
    is_ours,
    layout_of,
    new_storage,
    new_tensor,
)
from tileweld.torch.turns import turns
from tileweld.torch.views import memory_order

aten = torch.ops.aten
#: Bytes of a value that are worth a kernel, to pick out the few that the host wants.
_LARGE = 1 << 18
_MOST_RECIPES = 4096
#: While it is a list, a copy to the host that needn't block only starts. The next event that is recorded finishes it.
put_off: ContextVar[list[Callable[[], object]] | None] = ContextVar("put_off", default=None)


def _check_index(device: torch.device | None) -> None:
    if device is not None and device.index:
        raise RuntimeError(f"There is no {device}: a process has one. Choose it with tileweld.torch.configure")


def _blank(meta: Tensor) -> Tensor:
    nbytes, order = meta.untyped_storage().nbytes(), memory_order(meta.shape, meta.stride())
    check_fits(nbytes)
    shape = [meta.shape[axis] for axis in order] if nbytes == meta.nbytes else [nbytes // meta.itemsize]
    return new_tensor(Value(layout_of(meta.dtype, shape)), nbytes, meta.dtype, meta.shape, meta.stride())


def empty(size: Sequence[int], dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any) -> Tensor:
    _check_index(device)
    return _blank(torch.empty(size, dtype=dtype, memory_format=memory_format, device="meta"))


def empty_strided(
    size: Sequence[int], stride: Sequence[int], dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    _check_index(device)
    return _blank(torch.empty_strided(size, stride, dtype=dtype, device="meta"))


def empty_storage(nbytes: int) -> torch.UntypedStorage:
    return empty([nbytes], torch.uint8).untyped_storage()


def computed(x: Tensor) -> Value:
    """Its storage's value, which then isn't in the record."""
    if (value := cell_of(x).value).slot is not None and value.data is None:
        record.flush()
    return value


def typed(x: Tensor) -> Value:
    """Its storage's value, with elements of its own type."""
    cell = cell_of(x)
    if cell.value.layout.dtype != x.dtype.to_real():
        old, new = cell.value, host.retyped(computed(x), x.dtype)
        # A few last bytes may make no whole element. They stay with the other type, for as long as nothing is written.
        cell.value = new if new.layout.nbytes == old.layout.nbytes else _with_tail(old, x.dtype.to_real())
    return cell.value


def _with_tail(value: Value, dtype: torch.dtype) -> Value:
    data = host.downloaded(value).view(torch.uint8)
    whole = torch.nn.functional.pad(data, (0, -len(data) % dtype.itemsize)).view(dtype)
    return host.uploaded(whole, layout_of(dtype, whole.shape))


def is_whole(x: Tensor) -> bool:
    """Whether it has each element of its storage's value once."""
    fills = x.nbytes == cell_of(x).value.layout.nbytes and not x.storage_offset()
    return fills and (x.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense.default(x))


def to_host(x: Tensor) -> Tensor:
    """Its elements, in a CPU tensor that may share memory with others. Don't write to it."""
    layout = cell_of(x).value.layout
    if _LARGE < layout.nbytes > 2 * x.nbytes > 0 and not layout.is_on_host:
        x = x.clone()
    elif layout.nbytes > _LARGE and layout.packing:
        x = torch.stack([x])[0]  # The device puts the channels first much faster.
    if not x.numel():
        return torch.empty(x.shape, dtype=x.dtype, device="cpu")
    (strided := Strided.of(x)).check_within((value := computed(x)).layout)
    turns.end()
    result = host.strided(host.downloaded(value), strided)
    result = torch._neg_view(result) if x.is_neg() else result
    return result.conj() if x.is_conj() else result


def to_device(x: Tensor) -> Tensor:
    """A copy of a CPU tensor, in the same order of memory."""
    result, x = Result.like(x), x.resolve_conj().resolve_neg()
    if not result.nbytes:
        return new_tensor(Value(result.layout), *result[1:])
    value = host.uploaded(x.permute(memory_order(x.shape, x.stride())), result.layout)
    counters.remember(value, x)
    return new_tensor(value, *result[1:])


def sent_along(x: Tensor) -> Tensor:
    """For a few numbers that are used once. They travel with the run that reads them."""
    result = Result.like(x)
    if result.layout.is_on_host or x.is_complex():
        return to_device(x)
    return new_tensor(Value(result.layout, to_array(x.detach()).copy()), *result[1:])


def copy_(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not is_ours(target) and non_blocking and (unfinished := put_off.get()) is not None:
        unfinished.append(start_copying(target, source))
        return target
    if not is_ours(target):
        return target.copy_(to_host(source))
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if source.shape != target.shape:
        source.expand(target.shape)  # It raises if they don't fit.
    if not target.numel():
        return target
    if any(not stride and size > 1 for size, stride in zip(target.shape, target.stride(), strict=True)):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory location. "
            "Please clone() the tensor before performing the operation."
        )
    if not is_ours(source):
        source = to_device(source.to("cpu", target.dtype))
    if target.is_conj() or target.is_neg() or source.is_conj() or source.is_neg():
        _copy_with_signs(target, source)
    elif is_whole(target) and _lie_alike(target, source) and is_whole(source):
        cell_of(target).value = cell_of(source).value
    else:
        _write(target, source)
    return target


def start_copying(target: Tensor, source: Tensor) -> Callable[[], object]:
    """To the host, right behind the next run of the record. Later writes to the source don't show."""
    value = cell_of(source := source.clone()).value

    @functools.cache
    def started() -> Callable[[], Array] | None:
        return failures.start_reading(value.data) if type(computed(source).data) is DeviceArray else None

    if value.data is None:
        record.after_flush.append(started)
    else:
        started()
    return lambda: target.copy_(host.strided(host.downloaded(computed(source), started()), Strided.of(source)))


def _lie_alike(a: Tensor, b: Tensor) -> bool:
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    return a.stride() == b.stride() or memory_order(a.shape, a.stride()) == memory_order(b.shape, b.stride())


def _bare(x: Tensor) -> Tensor:
    """Its memory as it is, which a conjugate or a negative view shows with other signs."""
    x = x.conj() if x.is_conj() else x
    return torch._neg_view(x) if x.is_neg() else x


def _copy_with_signs(target: Tensor, source: Tensor) -> None:
    values = _bare(source)
    values = -values if source.is_neg() != target.is_neg() else values
    if values.is_complex() and source.is_conj() != target.is_conj():
        values = torch.complex(values.real, -values.imag)
    copy_(_bare(target), values)


_writes: dict[Any, Recipe] = {}


def _write(target: Tensor, source: Tensor) -> None:
    if is_whole(target):  # Nothing of its old value stays.
        order = memory_order(target.shape, target.stride())
        source = source.expand(target.shape).permute(order)
        cell_of(target).value = cell_of(aten._to_copy.default(source, dtype=target.dtype, memory_format=_DENSE)).value
        return
    if target.is_complex() or source.is_complex():
        source = source.to(target.dtype)
        target, source = (torch.view_as_real(x) if x.is_complex() else x for x in (target, source))
    if typed(source).layout.is_on_host:
        source = source.to(target.dtype)
    values = [typed(target), typed(source)]
    try:
        if values[0].layout.is_on_host:
            return _write_on_host(target, source)
        if (recipe := _writes.get(key := (*map(Strided.of, (target, source)), *(x.layout for x in values)))) is None:
            if len(_writes) > _MOST_RECIPES:
                _writes.clear()
            recipe = _writes[key] = recipe_to_write(target, source)
    except GraphError as error:
        host.count_fallback(aten.copy_.default, str(error))
        return _write_on_host(target, source)
    record.add(recipe, values, [new := Value(recipe.results[0].layout)])
    cell_of(target).value = new


_DENSE = torch.contiguous_format


def _write_on_host(target: Tensor, source: Tensor) -> None:
    old = computed(target)
    flat = host.downloaded(old).clone()
    host.strided(flat, Strided.of(target)).copy_(to_host(source))
    cell_of(target).value = host.uploaded(flat, layout_of(old.layout.dtype, old.layout.shape))


def moved(x: Tensor, **options: Any) -> Tensor | None:
    """`_to_copy`, unless a kernel must compute it."""
    device, dtype = options.get("device") or x.device, options.get("dtype") or x.dtype
    order = options.get("memory_format") or torch.preserve_format
    if device.type == "meta":
        return on_meta(aten._to_copy.default, [x], options)
    if device.type != NAME:
        return to_host(x).to(device, dtype, copy=True, memory_format=order)
    _check_index(device)
    if not is_ours(x):
        if x.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        return to_device(x.cpu().to(dtype, memory_format=order))
    is_in_order = order == torch.preserve_format or x.is_contiguous(memory_format=order)
    if dtype == x.dtype and is_in_order and is_whole(x) and not (x.is_conj() or x.is_neg()):
        strides = (
            x.stride()
            if order == torch.preserve_format
            else torch.empty_like(x, device="meta", memory_format=order).stride()
        )
        return new_tensor(cell_of(x).value, x.nbytes, dtype, x.shape, strides)
    value = cell_of(x).value
    stays_packed = value.layout.format and dtype in DECODED and x.dtype == value.layout.dtype and not x.is_neg()
    if stays_packed and is_in_order and is_whole(x):
        layout = layout_of(dtype, value.layout.shape, format=value.layout.format)
        return new_tensor(Value(layout, value.data), layout.nbytes, dtype, x.shape, x.stride())
    if x.is_conj() or x.is_neg():
        return copy_(torch.empty_like(x, dtype=dtype, memory_format=order), x)
    return None


def item(x: Tensor) -> Any:
    value = cell_of(x).value
    if x.dtype != value.layout.dtype or x.is_neg() or (elements := counters.known(value)) is None:
        return to_host(x).item()
    (strided := Strided.of(x)).check_within(value.layout)
    return host.strided(elements, strided).item()


def resize_(x: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
    if x.shape == tuple(size) and memory_format is None:
        return x
    meta = torch.empty(size, dtype=x.dtype, memory_format=memory_format, device="meta")
    storage, offset = x.untyped_storage(), x.storage_offset()
    if meta.numel() and (needed := offset * x.itemsize + meta.nbytes) > storage.nbytes():
        storage = grown(storage, needed, x.dtype)
    return aten.set_.source_Storage_storage_offset.redispatch(CPU, x, storage, offset, meta.shape, meta.stride())


def grown(storage: Any, nbytes: int, dtype: torch.dtype) -> torch.UntypedStorage:
    """PyTorch can't resize these storages. A longer one shares the cell, so earlier views still see its writes."""
    cell: Cell = storage.cell
    if cell.value.layout.nbytes < nbytes:
        count, longer = cell.value.layout.nbytes // dtype.itemsize, empty([nbytes // dtype.itemsize], dtype)
        if count and (cell.value.data is not None or cell.value.slot is not None):
            longer[:count] = new_tensor(cell.value, count * dtype.itemsize, dtype, [count], [1])
        cell.value = cell_of(longer).value
    return new_storage(cell, nbytes)
