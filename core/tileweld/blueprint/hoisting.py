"""Starts loads early. A driver's compiler moves none up past a barrier, so each would wait for memory in its turn."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from tileweld.blueprint import ir
from tileweld.blueprint.builder import Builder
from tileweld.blueprint.dataflow import PURE, operands


@contextmanager
def loads_first(k: Builder) -> Iterator[None]:
    """Moves the block's loads from read-only buffers to its start. Loads in loops and branches stay where they are."""
    start = len(k.statements)
    yield
    written = k.statements[start:]
    #: How many loads a value waits for, one after another, or None if it depends on anything else.
    waits: dict[ir.Operand, int | None] = {}
    sources: dict[ir.Operand, ir.Statement] = {}
    for each in written:
        loads = isinstance(each, ir.Load) and isinstance(each.memory, ir.Buffer) and each.memory.access == "read"
        before = [waits.get(operand, 0) for operand in operands(each)]
        if isinstance(each, ir.Let | ir.Load) and (loads or isinstance(each, ir.Let)) and None not in before:
            waits[each.result], sources[each.result] = max(filter(None, before), default=0) + loads, each
        elif isinstance(each, (*PURE, ir.AllReduce)):
            waits |= dict.fromkeys(each.results if isinstance(each, ir.AllReduce) else [each.result])

    first: dict[int, ir.Statement] = {}

    def take(value: ir.Operand) -> None:
        if (source := sources.pop(value, None)) is not None:
            for operand in operands(source):
                take(operand)
            first[id(source)] = source

    for value in sorted((x for x, each in sources.items() if isinstance(each, ir.Load)), key=lambda x: waits[x] or 0):
        take(value)
    k.statements[start:] = itertools.chain(first.values(), (each for each in written if id(each) not in first))
