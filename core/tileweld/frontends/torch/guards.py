"""What an exported program assumes of its inputs' sizes, as steps that check it.

PyTorch keeps the conditions that the module branched on as Python source. They come from a file, so they are parsed,
and never executed.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from tileweld.errors import ModelError
from tileweld.frontends.torch.reader import is_number, value_of
from tileweld.frontends.torch.steps import CONVERTERS, Ref, Step

#: A number, a `Ref`, or an operator's name and then its operands.
Term = Any
#: The keys that lead from the arguments of `forward` to an input.
Path = tuple[Any, ...]

_OPERATORS: dict[Any, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Pow: "pow"},
    **{ast.USub: "neg", ast.Not: "sym_not", ast.And: "and_", ast.Or: "or_", ast.BitAnd: "and_", ast.BitOr: "or_"},
}
_FUNCTIONS = {"max": "sym_max", "min": "sym_min", "float": "sym_float", "int": "sym_int", "sqrt": "_sym_sqrt"}


def guard_steps(program: torch.export.ExportedProgram, given: Sequence[fx.Node], own: Sequence[str]) -> list[Step]:
    """`given` has the user's inputs. `own` has the guards from before the program was decomposed."""
    sizes = [*_symbolic_sizes(given)]
    steps = [step for term, size in sizes if (step := _range(term, size, program.range_constraints))]
    conditions = [*_relations(sizes)]
    paths = _paths(program, given)
    for guard in dict.fromkeys([*own, *program._guards_code]):
        # Neither strides nor an axis of 1 change what an operator means, only how PyTorch would lay its result out.
        is_about_layout = guard not in own and guard.endswith(" != 1") and "%" not in guard
        if not (is_about_layout or ".stride()" in guard or ".storage_offset()" in guard):
            conditions.append((_parsed(guard, paths), guard))
    return [*steps, *(Step(f"guard.{at}", "guard.python", each, {}) for at, each in enumerate(conditions))]


def _symbolic_sizes(given: Sequence[fx.Node]) -> Iterator[tuple[Term, Any]]:
    for node in given:
        if isinstance(value := value_of(node), torch.SymInt):
            yield Ref(node.name), value.node.expr
        elif not is_number(node):
            for axis, size in enumerate(getattr(value, "shape", ())):
                if isinstance(size, torch.SymInt):
                    yield ("sym_size.int", Ref(node.name), axis), size.node.expr


def _range(term: Term, size: Any, ranges: Mapping[Any, Any]) -> Step | None:
    if (bounds := ranges.get(size)) is None:
        return None
    source, axis = (term, None) if isinstance(term, Ref) else term[1:]
    low, high = (int(end) if end.is_Integer else None for end in (bounds.lower, bounds.upper))
    # PyTorch gives each size a least value of 2, and then runs 0 and 1 too.
    low = None if low is None or (axis is not None and low <= 2) else low
    return Step(f"{source.name}.{axis}", "within.python", (source, axis, low, high), {})


def _relations(sizes: Sequence[tuple[Term, Any]]) -> Iterator[tuple[Term, str]]:
    """The first size that has a symbol gives its value, and the others must agree."""
    symbols: dict[Path, Term] = {}
    for term, size in sorted(sizes, key=lambda pair: (len(pair[1].free_symbols), not pair[1].is_Symbol)):
        unknown = [symbol for symbol in size.free_symbols if (symbol.name,) not in symbols]
        if len(unknown) == 1 and (slope := size.diff(unknown[0])).is_Integer and len(size.free_symbols) == 1:
            offset = int(size.subs(unknown[0], 0))
            symbols[unknown[0].name,] = ("floordiv.python", ("sub.python", term, offset), int(slope))
        elif unknown:
            continue
        if not (unknown and size.is_Symbol):
            where = f"input {term.name!r}" if isinstance(term, Ref) else f"axis {term[2]} of input {term[1].name!r}"
            yield ("eq.python", term, _parsed(PythonPrinter().doprint(size), symbols)), f"{where} is {size}"


def _paths(program: torch.export.ExportedProgram, given: Sequence[fx.Node]) -> dict[Path, Term]:
    args, kwargs = program.example_inputs or program.call_spec.in_spec.unflatten(range(len(given)))
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    leaves = pytree.tree_leaves_with_path((args, kwargs))
    paths: dict[Path, Term] = {}
    for at, (node, (keys, _)) in enumerate(zip(given, leaves, strict=False)):
        group, first, *rest = (astuple(key)[0] for key in keys)
        paths["L", "flat_args", at] = Ref(node.name)
        if group == 1:
            paths["L", first, *rest] = paths["L", "**", first, *rest] = Ref(node.name)
        elif first < len(names):
            stem, _, number = names[first].rpartition("_")
            paths["L", names[first], *rest] = Ref(node.name)
            if number.isdecimal():  # One of *args.
                paths.setdefault(("L", stem, int(number), *rest), Ref(node.name))
    return paths


def _parsed(source: str, paths: Mapping[Path, Term]) -> Term:
    def path(node: ast.expr) -> Path:
        match node:
            case ast.Subscript(base, ast.Constant(key)) | ast.Attribute(base, key):
                return (*path(base), key)
            case ast.Name(name):
                return (name,)
        raise KeyError(node)

    def applied(name: str, first: ast.expr, *others: ast.expr) -> Term:
        if (operator := f"{name}.python") not in CONVERTERS:
            raise KeyError(name)
        if len(others) > 1 and name != "sym_ite":
            return operator, term(first), applied(name, *others)
        return operator, *map(term, (first, *others))

    def term(node: ast.expr) -> Term:
        match node:
            case ast.Constant(int(number) | float(number)):
                return number
            case ast.Subscript(ast.Call(ast.Attribute(x, "size"), []), ast.Constant(int(axis))):
                return "sym_size.int", term(x), axis
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return applied(_OPERATORS[type(op)], left, right)
            case ast.BoolOp(op, operands):
                return applied(_OPERATORS[type(op)], *operands)
            case ast.UnaryOp(op, operand):
                return applied(_OPERATORS[type(op)], operand)
            case ast.IfExp(test, body, otherwise):
                return applied("sym_ite", test, body, otherwise)
            case ast.Call(function, [_, *_] as operands, []):
                name: str = path(function)[-1]
                return applied(_FUNCTIONS.get(name, name), *operands)
        keys = path(node)
        return paths[keys] if keys in paths else paths["L", "**", *keys[2:]]

    try:
        return term(ast.parse(source, mode="eval").body)
    except (KeyError, SyntaxError):
        raise ModelError(
            f"The program holds only where {source}, which Tileweld can't check. Export it with those sizes static"
        ) from None
