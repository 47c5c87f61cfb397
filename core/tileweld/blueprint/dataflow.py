"""What each statement reads and defines."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tileweld.blueprint import ir
from tileweld.blueprint.ir import Operand, Statement

_OPERAND_FIELDS: dict[type, tuple[str, ...]] = {
    ir.Load: ("index",),
    ir.Store: ("index", "value"),
    ir.Atomic: ("index", "value"),
    ir.Declare: ("value",),
    ir.Assign: ("value",),
    ir.For: ("stop",),
    ir.If: ("condition",),
    ir.FragmentLoad: ("index",),
    ir.FragmentStore: ("index", "value"),
    ir.Copy: ("target_index", "source_index", "valid"),
    ir.SquadProduct: ("rhs",),
}
#: Statements that do nothing but define their `result`.
PURE = (ir.Let, ir.Load, ir.Read, ir.FragmentLoad)


def operands(statement: Statement) -> tuple[Operand, ...]:
    if isinstance(statement, ir.Let):
        return statement.args
    if isinstance(statement, ir.AllReduce):
        return statement.values
    if isinstance(statement, ir.SquadProduct):
        return (*statement.lhs, statement.rhs)
    return tuple(filter(None, (getattr(statement, name) for name in _OPERAND_FIELDS.get(type(statement), ()))))


def with_operands(statement: Statement, translate: Callable[[Operand], Operand], **changes: Any) -> Statement:
    """Copies a statement other than a `Let` or an `AllReduce`, with each operand translated."""
    for name in _OPERAND_FIELDS.get(type(statement), ()):
        changes[name] = translate(getattr(statement, name))
    return replace(statement, **changes)


def iterations(block: ir.Block) -> Any:
    """The most passes through loops that one invocation can make. It may depend on a run's lengths.

    The pass that leaves a loop counts too. A driver that runs it with all lanes masked enters each inner loop again.
    """
    total = 0
    for statement in block:
        if isinstance(statement, ir.For):
            exits = 1 + sum(isinstance(inner, ir.For) for inner in ir.walk(statement.body))
            total += (statement.count if statement.stop is None else statement.length) * (
                1 + iterations(statement.body)
            ) + exits
        elif isinstance(statement, ir.If):
            total += iterations(statement.then) + iterations(statement.otherwise)
    return total
