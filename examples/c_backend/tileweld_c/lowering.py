"""Blueprints as C. With workgroups of one invocation, a kernel is a loop over its grid."""

import math
from collections.abc import Iterator

from tileweld.plugin import (
    Assign,
    Atomic,
    Block,
    Blueprint,
    Const,
    Declare,
    For,
    If,
    Let,
    Load,
    Operand,
    Read,
    Store,
    Value,
    Variable,
)

PRELUDE = """\
#include <math.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

typedef float f32;
typedef int32_t i32;
typedef uint32_t u32;
typedef union { f32 f32; i32 i32; u32 u32; } word;
"""

#: C for each operation. `source` is the first argument's type, and `result` the result's.
OPERATIONS = {
    "local_id": "0",
    "group_x": "group_x",
    "group_y": "group_y",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "index_div": "(u32){0} / {1}",
    "index_mod": "(u32){0} % {1}",
    "fma": "{0} * {1} + {2}",
    "neg": "-{0}",
    "abs": "fabsf({0})",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "floor": "floorf({0})",
    "ceil": "ceilf({0})",
    "round": "rintf({0})",
    "sqrt": "sqrtf({0})",
    "rsqrt": "1.0f / sqrtf({0})",
    "exp": "expf({0})",
    "log": "logf({0})",
    "sin": "sinf({0})",
    "cos": "cosf({0})",
    "tanh": "tanhf({0})",
    "erf": "erff({0})",
    "pow": "powf({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "select": "{0} ? {1} : {2}",
    "convert": "({result}){0}",
    "bitcast": "(word){{.{source} = {0}}}.{result}",
}


def lower(blueprint: Blueprint) -> str:
    """Gives a function that runs the workgroups from `first` up to `last`, counted row by row."""
    columns = blueprint.grid[0]
    lines = [PRELUDE, f"// {blueprint.name}", "void kernel(void **buffers, int64_t first, int64_t last) {"]
    lines += [f"  void *{buffer.name} = buffers[{buffer.slot}];" for buffer in blueprint.buffers]
    lines += ["  for (int64_t group = first; group < last; group++) {"]
    lines += [f"    i32 group_x = group % {columns}, group_y = group / {columns};"]
    return "\n".join([*lines, *_block(blueprint.body, "    "), "  }", "}", ""])


def _block(block: Block, indent: str) -> Iterator[str]:
    for statement in block:
        match statement:
            case Let(result, op, args):
                template = "!{0}" if op == "not" and str(result.type) == "bool" else OPERATIONS[op]
                text = template.format(*map(_name, args), source=args and args[0].type, result=result.type)
                yield f"{indent}{result.type} {_name(result)} = {text};"
            case Load(result, memory, index, bits):
                yield f"{indent}{result.type} {_name(result)} = {_element(memory.name, index, result, bits)};"
            case Store(memory, index, value, bits):
                yield f"{indent}{_element(memory.name, index, value, bits)} = {_name(value)};"
            case Atomic(op, memory, index, value):
                yield f"{indent}atomic_fetch_{op}((_Atomic u32 *){memory.name} + {_name(index)}, {_name(value)});"
            case Declare(target, source) | Read(target, source):
                yield f"{indent}{target.type} {_name(target)} = {_name(source)};"
            case Assign(variable, value):
                yield f"{indent}{_name(variable)} = {_name(value)};"
            case For(index, count, body, stop=stop):
                end = _name(stop) if stop else count
                yield f"{indent}for (i32 {_name(index)} = 0; {_name(index)} < {end}; {_name(index)}++) {{"
                yield from _block(body, indent + "  ")
                yield f"{indent}}}"
            case If(condition, then, otherwise):
                yield f"{indent}if ({_name(condition)}) {{"
                yield from _block(then, indent + "  ")
                if otherwise:
                    yield f"{indent}}} else {{"
                    yield from _block(otherwise, indent + "  ")
                yield f"{indent}}}"
            case _:
                raise AssertionError(f"{statement} needs a capability that this backend doesn't state")


def _element(buffer: str, index: Operand, value: Operand, bits: int) -> str:
    element = value.type if bits == 32 else f"uint{bits}_t"
    return f"(({element} *){buffer})[{_name(index)}]"


def _name(item: Operand | Variable) -> str:
    match item:
        case Value():
            return f"v{item.id}"
        case Variable():
            return f"{item.name}_v{item.id}"
    return _literal(item)


def _literal(constant: Const) -> str:
    match str(constant.type), constant.value:
        case "f32", value if math.isfinite(value):
            # Hexadecimal is exact, and the brackets keep a minus sign from joining another.
            return f"({float(value).hex()}f)"
        case "f32", _:
            return f"(word){{.u32 = {constant.bits:#x}u}}.f32"
        case "i32", value:
            return "INT32_MIN" if value == -(2**31) else f"({value})" if value < 0 else str(value)
    return f"{constant.bits}u"
