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
from tileweld.dtypes import INT64, carrier
from tileweld.errors import InputError, LimitError, ModelError
from tileweld.graph.tensor import Array, Shape
from tileweld.runtime import Device, select

if TYPE_CHECKING:
    from tileweld.model import Model

#: For the sizes that a model leaves open and the user doesn't give, in turn until the model takes one.
_GUESSES = (1, 16, 224, 2)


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
    infos = [info for name, info in model.inputs.items() if name not in known]
    if unstated := [info.name for info in infos if info.shape is None]:
        raise InputError(f"The model doesn't state the shape of input {unstated[0]!r}. Give it with --shape or --input")
    given = {name: shape for name, shape in given.items() if name not in feeds}
    guessed: dict[str, None] = {}

    def size_of(dim: int | str | None, unnamed: str, guess: int) -> int:
        if isinstance(dim, int) or dim in sizes:
            return dim if isinstance(dim, int) else sizes[dim or ""]
        if dim and "+" in dim:  # Exporters name a decoder's mask for its parts, as in "past + length".
            parts = [part.strip() for part in dim.split("+")]
            return sum(size_of(int(part) if part.isdecimal() else part, unnamed, guess) for part in parts)
        guessed[dim or unnamed] = None
        return guess

    errors = []
    for guess in _GUESSES:
        for info in infos:
            # The first axis is nearly always the batch.
            axes = enumerate(info.shape or ())
            least = len(info.shape or ()) > 1 and guess != _GUESSES[-1]
            given[info.name] = tuple(
                size_of(d, f"axis {at} of {info.name}", 1 if least and not at else guess) for at, d in axes
            )
        if not guessed:
            return feeds, given
        try:
            model.graph(feeds, given) if not model._has_breaks else model.run(made_up(model, feeds, given))
        except (ModelError, LimitError) as error:
            errors.append(error)
            continue
        taken = ", ".join(f"{name} {list(given[name])}" for name in (info.name for info in infos))
        what = (
            f"1 for {', '.join(guessed)}"
            if guess == 1
            else f"the shapes {taken}, since the model fails with sizes of 1"
        )
        note(f"Note: taking {what}. Choose other sizes with --dim or --shape")
        return feeds, given
    raise InputError(
        f"The model leaves {', '.join(guessed)} open, and no guess works. Give them with --dim or --shape. {errors[0]}"
    )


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


def with_small_integers(
    model: Model, feeds: dict[str, Array], shapes: dict[str, Shape]
) -> tuple[dict[str, Array], dict[str, Shape]]:
    """Has the int64 inputs that weren't given fit 32 bits, so that the kernels are those of a usual run."""
    source, filled = model._open(), dict(feeds)
    for name, shape in model._shapes(feeds, shapes).items():
        if name not in feeds and name not in source.by_value and carrier(source.inputs[name].dtype) == INT64:
            filled[name] = np.zeros(shape, INT64)
    return filled, shapes


def made_up(model: Model, feeds: dict[str, Array], shapes: dict[str, Shape]) -> dict[str, Array]:
    """Gives seeded values to the inputs that have none. An int32 is 0 or 1, which suits indices and masks alike."""
    generator = np.random.default_rng(0)
    filled = dict(feeds)
    for name, shape in model._shapes(feeds, shapes).items():
        dtype = model._open().inputs[name].dtype
        if name not in feeds and "float" in dtype.name:
            filled[name] = np.asarray(generator.standard_normal(shape, np.float32), dtype)
        elif name not in feeds:
            filled[name] = np.asarray(generator.integers(0, 128 if dtype.name.endswith("int8") else 2, shape), dtype)
    return filled
