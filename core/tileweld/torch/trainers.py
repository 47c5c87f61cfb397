"""What the `Trainer` of `transformers` learns of the device. It has a closed list of accelerators."""

import functools
from pathlib import Path
from typing import Any

import torch

from tileweld.torch import module
from tileweld.torch.patches import replaces
from tileweld.torch.settings import NAME
from tileweld.torch.storage import DEVICE

_GENERATOR_FILE = f"rng_state_{NAME}.pth"


def teach_arguments(library: Any) -> None:
    """Where they would settle for the CPU, they take this device."""
    chosen = library.TrainingArguments._setup_devices.func

    def device_of(arguments: Any) -> torch.device:
        device = chosen(arguments)
        return DEVICE if device.type == "cpu" and arguments.distributed_state.device.type == NAME else device

    library.TrainingArguments._setup_devices = cached = functools.cached_property(device_of)
    cached.__set_name__(library.TrainingArguments, "_setup_devices")
    replaces(library, "is_torch_bf16_gpu_available")(lambda original: original() or module.is_available())


def teach_trainer(library: Any) -> None:
    """A checkpoint gets the device's generator, so that a resumed run drops out as the whole one would have."""

    @replaces(library.Trainer, "_save_rng_state")
    def save(original: Any, trainer: Any, folder: str) -> None:
        original(trainer, folder)
        if trainer.args.device.type == NAME:
            torch.save(module.get_rng_state(), Path(folder, _GENERATOR_FILE))

    @replaces(library.Trainer, "_load_rng_state")
    def load(original: Any, trainer: Any, folder: str | None) -> None:
        original(trainer, folder)
        if folder is not None and (path := Path(folder, _GENERATOR_FILE)).exists():
            module.set_rng_state(torch.load(path, weights_only=True))
