"""Options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

MODES = ("rapid", "normal", "exhaustive")

backend = click.option("--backend", metavar="NAME", help="A backend, or auto. Default: TILEWELD_BACKEND, or auto.")
device = click.option("--device", metavar="DEVICE", help="An index or part of a name. Default: TILEWELD_DEVICE.")
precision = click.option(
    "--precision", type=click.Choice(("float32", "float16")), help="How float32 tensors are stored."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
tune = click.option(
    "--tune",
    type=click.Choice(("off", *MODES)),
    default="off",
    is_flag=False,
    flag_value="rapid",
    help="Search for faster schedules first. Alone, it means rapid.",
)
no_cache = click.option("--no-cache", is_flag=True, help="Neither read nor write the cache folder.")

_MODEL = (
    click.argument("model", type=click.Path(path_type=Path)),
    click.option(
        "--input",
        "-i",
        "inputs",
        multiple=True,
        metavar="[NAME=]FILE",
        help="An input's values: a .npy, .npz or .pb file, or a number or list, as in sr=16000. Repeat it for each.",
    ),
    backend,
    device,
    precision,
    click.option("--no-fuse", is_flag=True, help="Use one kernel for each operator."),
    as_json,
)
_SHAPES = (
    click.option("--shape", "shapes", multiple=True, metavar="[NAME=]1,3,224,224", help="An input's shape."),
    click.option(
        "--dim",
        "dims",
        multiple=True,
        metavar="NAME=SIZE",
        help="A symbolic dimension's size. Default: 1, or more if need be.",
    ),
)


def model(command: F) -> F:
    """Adds MODEL, its inputs, and how to compile it."""
    for option in reversed(_MODEL):
        command = option(command)
    return command


def shapes(command: F) -> F:
    """Adds ways to give inputs' shapes without their values."""
    for option in reversed(_SHAPES):
        command = option(command)
    return command
