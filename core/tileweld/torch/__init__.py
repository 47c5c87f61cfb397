"""Importing this gives PyTorch the device "tileweld". It becomes the process's accelerator, so nothing else does."""

import os
import sys
import time
from types import ModuleType
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tileweld.api import PRECISIONS
from tileweld.errors import TileweldError
from tileweld.runtime import Device
from tileweld.runtime.selection import select
from tileweld.torch.settings import NAME, lock, settings
from tileweld.torch.unwinding import Guard

__all__ = ["configure", "load_gguf", "quantize", "wait_for_extension"]

if (_taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
    raise ImportError(f"PyTorch has room for one device from outside, and {_taken!r} has taken it")
# The other modules need the device's name as they are imported.
_functions = sys.modules[f"torch.{NAME}"] = ModuleType(f"torch.{NAME}")
_setup_privateuseone_for_python_backend(NAME, _functions, device_guard=(_guard := Guard()))

from tileweld.torch import (  # noqa: E402, F401
    complexes,
    compositions,
    convolutions,
    experts,
    fourier,
    gradients,
    libraries,
    module,
    norms,
    patches,
    phases,
    registration,
    scalers,
    sequences,
    solvers,
    storage,
)
from tileweld.torch.quantizing import quantize  # noqa: E402
from tileweld.torch.turns import turns  # noqa: E402

vars(_functions).update({name: x for name, x in vars(module).items() if not name.startswith("__")})
registration.register()
patches.apply()
libraries.teach()


def load_gguf(path: str | os.PathLike[str], dtype: torch.dtype = torch.float32) -> Any:
    """A model of `transformers` on the device, whose weights stay packed as the file has them.

    Args:
        path: A GGUF file, or any part of a split one.
        dtype: The type that it computes in, and that its unpacked weights have.
    """
    try:
        from tileweld.torch import gguf
    except ImportError as error:
        raise TileweldError(f'load_gguf needs the extra "chat": pip install ".[chat]". {error}') from None
    return gguf.load(path, dtype)


def wait_for_extension() -> bool:
    """Waits until the extension that speeds up each operator is built, and tells whether it is in use.

    Call it before other threads use the device.
    """
    while True:
        with lock:
            registration.adopt_extension()
            if not (registration.extension.is_awaited and turns.is_private):
                return registration.extension.is_loaded
        time.sleep(0.1)


def configure(
    backend: str | None = None,
    device: Device | int | str | None = None,
    precision: str | None = None,
    fallback: bool = True,
) -> None:
    """Chooses the device, before the first tensor is on it. Only `fallback` may change afterwards.

    Args:
        backend, device, precision: As in `tileweld.compile`. None keeps an earlier choice.
        fallback: Whether an operator that Tileweld lacks runs on the CPU. If not, it raises.
    """
    if precision is not None and precision not in PRECISIONS:
        raise TileweldError(
            f"precision must be 'float16', or 'float32' or None for each tensor's own, not {precision!r}"
        )
    chosen = None if backend is None and device is None else select(backend, device)
    with lock:
        if not storage.is_in_use():
            settings.chosen, settings.precision = chosen or settings.chosen, precision or settings.precision
        elif precision not in (None, settings.precision) or (chosen and str(chosen) != str(settings.device)):
            raise TileweldError(f"Tensors have been made on {settings.device}. Call configure before the first one")
        settings.fallback = bool(fallback)
