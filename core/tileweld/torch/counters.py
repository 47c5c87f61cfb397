"""The host works out single integers that follow from its own, so `item` needn't wait for the device.

A diffusion scheduler reads its timestep after each call of its model. The GPU would idle until the next call began.
"""

import math
from weakref import ref

import torch
from torch import Tensor

from tileweld.torch import host
from tileweld.torch.batches import slots_of
from tileweld.torch.programs import listeners
from tileweld.torch.recipes import Recipe
from tileweld.torch.record import record
from tileweld.torch.storage import Layout, Value

#: The elements of a line that it keeps a copy of, and the operators in a row that it repeats.
_MOST_ELEMENTS, _MOST_OPERATORS = 1024, 4
_INTEGERS = (torch.int64, torch.int32, torch.bool)
_copies: dict[ref[Value], Tensor] = {}


def remember(value: Value, x: Tensor) -> None:
    """For a value that has been uploaded from x."""
    if x.dtype in _INTEGERS and x.ndim <= 1 and x.numel() <= _MOST_ELEMENTS:
        _copies[ref(value, _copies.pop)] = x.clone(memory_format=torch.contiguous_format)


def known(value: Value) -> Tensor | None:
    """Its elements, if the host can tell them. A function that is being captured must be seen to read."""
    if listeners or value.layout.dtype not in _INTEGERS or value.error:
        return None
    host.reads.count += 1
    if value.data is not None or value.slot is None:
        return _copies.get(ref(value))
    record.end_stretch()  # A read often shows where a model ends.
    return _at(value.slot, _MOST_OPERATORS)


def _at(slot: int, operators: int) -> Tensor | None:
    if slot < 0:
        return _copies.get(ref(record.given[~slot]))
    entry = next((entry for entry in reversed(record.entries) if slot in slots_of(entry)[1]), None)
    if entry is None or not operators or not _is_counting(entry[0]):
        return None
    operands = [_at(each, operators - 1) for each in slots_of(entry)[0]]
    if any(x is None for x in operands):
        return None
    try:
        result = host.on_the_cpu(entry[0], operands)
    except RuntimeError:  # Such as a division by zero, which the device reports in its own way.
        return None
    return result if result.dtype == entry[0].results[0].dtype and not result.storage_offset() else None


def _is_counting(recipe: Recipe) -> bool:
    is_elementwise = torch.Tag.pointwise in recipe.call[0].tags or recipe.form.step.kind == "floor_divide"
    is_single = len(recipe.results) == 1 and not recipe.form.writes
    return is_elementwise and is_single and _is_one_integer(recipe.results[0].layout)


def _is_one_integer(layout: Layout) -> bool:
    return layout.dtype in _INTEGERS and math.prod(layout.shape) == 1
