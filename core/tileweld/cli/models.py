"""Opens a model for a command, and makes up the inputs that the user didn't give."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tileweld.api import load
from tileweld.cli.output import note
from tileweld.cli.tensors import read_inputs, split_name
from tileweld.errors import InputError
from tileweld.graph.tensor import Array, Shape
from tileweld.runtime import Device, Program, select

if TYPE_CHECKING:
    from tileweld.model import Model


def open_model(path: Path, backend: str | None, device: str | None, **options: Any) -> tuple[Model, Device]:
    return load(path, backend, device=device, **options), select(backend, device)


def inputs_and_shapes(
    model: Model, inputs: Sequence[str], shapes: Sequence[str], dims: Sequence[str]
) -> tuple[dict[str, Array], dict[str, Shape]]:
    """Gives the inputs that were read from files, and the shapes of the others."""
    feeds = read_inputs(inputs, model.inputs)
    given = dict(_shape(text, model) for text in shapes)
    sizes = dict(_dim(text, model) for text in dims)
    known = given | {name: array.shape for name, array in feeds.items()}
    for name, info in model.inputs.items():
        for dim, size in zip(info.shape or (), known.get(name, ()), strict=False):
            if isinstance(dim, str):
                sizes.setdefault(dim, size)
    guessed: dict[str, None] = {}
    for name, info in model.inputs.items():
        if name in known:
            continue
        if info.shape is None:
            raise InputError(f"The model doesn't state the shape of input {name!r}. Give it with --shape or --input")
        unknown = [(axis, dim) for axis, dim in enumerate(info.shape) if not isinstance(dim, int) and dim not in sizes]
        guessed |= dict.fromkeys(dim or f"axis {axis} of {name}" for axis, dim in unknown)
        given[name] = tuple(dim if isinstance(dim, int) else sizes.get(dim or "", 1) for dim in info.shape)
    if guessed:
        note(f"Note: taking 1 for {', '.join(guessed)}. Choose other sizes with --dim or --shape")
    return feeds, {name: shape for name, shape in given.items() if name not in feeds}


def _shape(text: str, model: Model) -> tuple[str, Shape]:
    name, sizes = split_name(text, model.inputs)
    if name is None and (len(model.inputs) != 1 or "=" in text):
        raise InputError(f"--shape {text} names no input. The inputs are {', '.join(map(repr, model.inputs))}")
    parts = re.split(r"\s*[,x× ]\s*", sizes.strip("()[], ")) if sizes.strip("()[] ") else []
    if not all(part.isdecimal() for part in parts):
        raise InputError(f"--shape {text} is no shape. Write sizes with commas, such as 1,3,224,224")
    return name or next(iter(model.inputs)), tuple(map(int, parts))


def _dim(text: str, model: Model) -> tuple[str, int]:
    symbols = dict.fromkeys(dim for info in model.inputs.values() for dim in info.shape or () if isinstance(dim, str))
    name, size = split_name(text, symbols)
    if name is None or not size.isdecimal():
        listed = ", ".join(map(repr, symbols)) or "none"
        raise InputError(f"--dim {text} must be NAME=SIZE. The model's symbolic dimensions are: {listed}")
    return name, int(size)


def fill_feeds(program: Program, feeds: dict[str, Array]) -> dict[str, Array]:
    """Gives seeded values to the inputs that have none. int32 is 0 or 1, which suits indices and masks alike."""
    generator = np.random.default_rng(0)
    filled = {}
    for name, (shape, dtype) in program.inputs.items():
        if name in feeds:
            filled[name] = feeds[name]
        elif dtype.kind == "f":
            filled[name] = np.asarray(generator.standard_normal(shape, np.float32), dtype)
        else:
            filled[name] = np.asarray(generator.integers(0, 128 if dtype.name.endswith("int8") else 2, shape), dtype)
    return filled
