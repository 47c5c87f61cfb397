"""What PyTorch lets a device do only in C++. Each function here replaces one of PyTorch's own, for this device alone.

Without them it would call an allocator that doesn't exist, and crash.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import _tensor_str

from tileweld.torch import copies, module
from tileweld.torch.settings import NAME, lock
from tileweld.torch.storage import DEVICE, is_ours


def _names_ours(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == NAME


def _replace(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The function takes the original first."""

    def replace(function: Callable[..., Any]) -> None:
        if (original := getattr(owner, name, None)) is not None:
            setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: function(original, *args, **kwargs)))

    return replace


def _new_storage(kind: type, *args: Any, **kwargs: Any) -> Any:
    if not _names_ours(kwargs.get("device")):
        return torch._C.StorageBase.__new__(kind, *args, **kwargs)
    if args and not isinstance(args[0], int):
        return torch.tensor(args[0], dtype=torch.uint8, device=DEVICE).untyped_storage()
    with lock:
        return copies.empty_storage(args[0] if args else 0)


class _OfAnyGenerator(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch._C.Generator, metaclass=_OfAnyGenerator):
    """`torch.Generator`. One for this device is one for the CPU, which gives each call its key."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if cls is _Generator and not _names_ours(device):
            return torch._C.Generator(device)
        return super().__new__(cls, "cpu" if _names_ours(device) else device)

    @property
    def device(self) -> torch.device:
        return DEVICE if type(self) is _Generator else super().device

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.device,), super().__reduce__()[2]


def apply() -> None:
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
    torch.Generator = _Generator

    @_replace(torch.UntypedStorage, "new")
    def new(original: Any, storage: Any) -> Any:
        return torch.UntypedStorage(device=DEVICE) if storage.device.type == NAME else original(storage)

    @_replace(torch.UntypedStorage, "_write_file")
    def write_file(original: Any, storage: Any, *args: Any) -> None:
        original(storage.cpu() if storage.device.type == NAME else storage, *args)

    @_replace(torch.UntypedStorage, "_set_from_file")
    def set_from_file(original: Any, storage: Any, *args: Any) -> Any:
        if storage.device.type != NAME:
            return original(storage, *args)
        return storage.copy_(original(torch.UntypedStorage(storage.nbytes()), *args))

    @_replace(_tensor_str, "_tensor_str")
    def printed(original: Any, x: torch.Tensor, indent: int) -> str:
        """PyTorch would run dozens of small operators."""
        is_plain = is_ours(x) and type(x) in (torch.Tensor, torch.nn.Parameter)
        return original(x.cpu() if is_plain else x, indent)

    @_replace(torch.Tensor, "pin_memory")
    def pin_memory(original: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """An upload is as quick from any memory."""
        return x.clone() if x.is_cpu else original(x, *args, **kwargs)

    names = "synchronize empty_cache memory_allocated max_memory_allocated memory_reserved reset_peak_memory_stats"
    for name in names.split():
        for owner in (torch.accelerator, torch.accelerator.memory):
            if hasattr(owner, name):
                setattr(owner, name, getattr(module, name))
