"""Gives PyTorch's dispatcher the device's kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel
from torch._ops import OpOverload

from tileweld.frontends.torch.composed import DECOMPOSED
from tileweld.frontends.torch.converters import CONVERTERS
from tileweld.torch import autocast, copies, dispatch, layers, optimizers, storage
from tileweld.torch.dispatch import COMPLEX, COMPOSITIONS, SPELLINGS, kernel_of
from tileweld.torch.extension import Extension
from tileweld.torch.opaque import opaque
from tileweld.torch.record import record
from tileweld.torch.replays import Observation
from tileweld.torch.settings import counts, lock
from tileweld.torch.storage import CPU, Cell, Value
from tileweld.torch.turns import turns

aten = torch.ops.aten
KEY = "PrivateUse1"

#: The other views follow from these.
_VIEWS = (
    "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to "
    "set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor"
)
#: They have converters, but PyTorch spells them out with no need to read their operand.
_LEFT_TO_PYTORCH = ("_unsafe_view", "copy", "fill", "full_like", "empty_permuted", "sym_size", "sym_numel")
#: Python's own functions, and the operators of a library that may never be imported.
_NOT_REGISTERED = (".python", ".transformers")
_libraries: dict[str, torch.library.Library] = {}
extension = Extension()
#: The operators with kernels of their own that the extension may replay.
_replayed: set[str] = set()


def overload(name: str) -> OpOverload:
    """As `CONVERTERS` names it."""
    kind, _, which = name.partition(".")
    space, which = (which, "") if which in ("prims", "tileweld") else ("aten", which)
    return getattr(getattr(getattr(torch.ops, space), kind), which or "default")


def library_of(namespace: str) -> torch.library.Library:
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    return _libraries[namespace]


def implement(op: OpOverload, kernel: Callable[..., Any], key: str = KEY, **options: Any) -> None:
    library_of(op.namespace).impl(op, opaque(kernel), key, **options)


def _locked(function: Callable[..., Any]) -> Callable[..., Any]:
    """A thread that only loads data records nothing, and so doesn't wait for its turn."""
    source = {_to_copy: 0, copies.copy_: 1}.get(function)
    may_record = function not in (copies.empty, copies.empty_strided)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if may_record and (source is None or not args[source].is_cpu):
            turns.take()
        with lock:
            return function(*args, **kwargs)

    return kernel


_converted = kernel_of(aten._to_copy.default)


def _to_copy(x: Tensor, **options: Any) -> Tensor:
    if (result := copies.moved(x, **options)) is not None:
        return result
    return _converted(x, **{name: options[name] for name in ("dtype", "memory_format") if name in options})


def _fill(x: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.ndim:
        raise RuntimeError(f"fill_ only supports 0-dimension value tensor but got tensor with {value.ndim} dimensions.")
    shape = [size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
    source = value if isinstance(value, Tensor) else aten.full.default(shape, value, dtype=x.dtype, device=x.device)
    copies.copy_(x if shape == [*x.shape] else x.as_strided(shape, x.stride()), source)
    return x


_OWN: dict[str, Callable[..., Any]] = {
    "empty.memory_format": copies.empty,
    "empty_strided": copies.empty_strided,
    "copy_": copies.copy_,
    "_to_copy": _to_copy,
    "clone": _to_copy,
    "fill_.Scalar": _fill,
    "fill_.Tensor": _fill,
    "zero_": functools.partial(_fill, value=0),
    "_local_scalar_dense": copies.item,
    "resize_": copies.resize_,
    "set_": lambda x: x.set_(copies.empty_storage(0), 0, [0], [1]),
    "record_stream": lambda x, stream: None,
}
_NEVER_REPLAYED = {"_local_scalar_dense", "resize_", "set_", "record_stream"}


def _aten_names() -> list[str]:
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]


def _taken_whole() -> set[OpOverload]:
    """Left alone, PyTorch would turn many into `empty` and a call of their twin that writes."""
    names = [name.removeprefix("aten::") for name in _aten_names()]
    structured = {
        name
        for name in names
        if has_kernel(f"aten::{name}", "CompositeExplicitAutogradNonFunctional") and has_kernel(f"aten::{name}", "CPU")
    }
    converted = (
        name for name in CONVERTERS if not (name.endswith(_NOT_REGISTERED) or name.startswith(_LEFT_TO_PYTORCH))
    )
    ops = {*map(overload, (*structured, *converted)), *COMPOSITIONS, *SPELLINGS, *COMPLEX, *DECOMPOSED}
    ops |= {aten.mode.values, aten.cummax.out, aten.cummin.out}  # PyTorch's own don't come by way of their twins.
    return {op for op in ops if not op.is_view and not has_kernel(op.name(), "CompositeImplicitAutograd")}


def register() -> None:
    own = {overload(name): _locked(function) for name, function in _OWN.items()}
    own |= {op: _locked(kernel) for op, kernel in optimizers.KERNELS.items()}
    own |= {op: functools.partial(op._handle.redispatch_boxed, CPU) for op in map(overload, _VIEWS.split())}
    whole = _taken_whole() - own.keys()
    for op in whole:
        dispatch.register(op)
    for op, kernel in (own | {op: kernel_of(op) for op in whole}).items():
        implement(op, kernel)
    for op, kernel in layers.KERNELS.items():
        for key in (KEY, f"Autograd{KEY}"):
            implement(op, kernel, key, with_keyset=True)
    library_of("_").fallback(opaque(lambda op, *args, **kwargs: kernel_of(op)(*args, **kwargs)), KEY)
    library_of("_").fallback(torch.library.fallthrough_kernel, f"Autocast{KEY}")
    for op, kernel in autocast.kernels():
        implement(op, kernel, f"Autocast{KEY}")
    _replayed.update(op.name() for op in (*whole, *map(overload, _OWN.keys() - _NEVER_REPLAYED)))
    extension.start_building()
    adopt_extension()


def adopt_extension() -> None:
    """Once it is built. PyTorch's tables have no lock, so no other thread may be using the device."""
    if turns.is_private and (module := extension.load()):
        module.start(Observation, Cell, Value, torch.nn.Parameter, record, counts, turns, lock)
        storage.values_of = module.values_of
        for name in _replayed.union(filter(_takes_the_fallback, _aten_names())):
            module.replay_operator(name)
        for op in layers.KERNELS:
            module.replay_layer(op.name(), op in layers.WITH_GRADIENT)
        for op, lowers in autocast.plain_rules():
            module.autocast(op.name(), lowers)
    if extension.is_awaited and adopt_extension not in record.after_flush:
        record.after_flush.append(adopt_extension)


def _takes_the_fallback(name: str) -> bool:
    others = (KEY, "CompositeImplicitAutograd", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has_kernel(name, "CPU") and not any(has_kernel(name, key) for key in others)
