"""Shows a module that the lowering wrote as SPIR-V assembly, which `spirv-as` reads back."""

import math
import re
import struct
from array import array
from collections.abc import Iterator

from tileweld_vulkan.spirv.grammar import ENUMS, INSTRUCTIONS

_INSTRUCTIONS = {opcode: (name, kinds.split()) for name, (opcode, kinds) in INSTRUCTIONS.items()}
_ENUMS = {kind: {value: name for name, value in values.items()} for kind, values in ENUMS.items()}

#: An operand is an id, or the text of anything else.
_Instruction = tuple[str, int | None, list[int | str]]


def disassemble(code: bytes) -> str:
    words = array("I", code)
    instructions = list(_parse(words))
    names = _Names()
    for name, result, operands in instructions:
        if name == "Constant" and names[int(operands[0])] == "f32":
            operands[1] = _float(int(operands[1]))
        if name == "Name":
            names.give(int(operands[0]), str(operands[1]))
        elif result is not None:
            names.give(result, _describe(name, [names[o] if isinstance(o, int) else o for o in operands]))

    lines = [f"; SPIR-V {words[1] >> 16}.{words[1] >> 8 & 255}"]
    for name, result, operands in instructions:
        target = "" if result is None else f"%{names[result]} ="
        texts = (f"%{names[operand]}" if isinstance(operand, int) else operand for operand in operands)
        lines.append(" ".join((f"{target:>24} Op{name}", *texts)))
    return "\n".join(lines) + "\n"


class _Names:
    """Distinct, readable names for ids. An id without one shows its number."""

    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._taken: set[str] = set()

    def __getitem__(self, id: int) -> str:
        return self._names.get(id) or str(id)

    def give(self, id: int, text: str) -> None:
        name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
        if name and id not in self._names:
            while name in self._taken or name.isdigit():
                name += f"_{id}"
            self._names[id] = name
            self._taken.add(name)


def _parse(words: array) -> Iterator[_Instruction]:
    start = 5
    while start < len(words):
        name, kinds = _INSTRUCTIONS[words[start] & 0xFFFF]
        position, start = start + 1, start + (words[start] >> 16)
        result, remaining = None, iter(kinds)
        operands: list[int | str] = []
        while position < start:
            kind, word = next(remaining, kinds[-1]), words[position]
            if operands[-1:] == ["BuiltIn"]:
                kind = "builtin"
            if kind == "result":
                result = word
            elif kind == "string":
                data = words[position:start].tobytes().partition(b"\0")[0]
                operands.append('"' + re.sub(r'(["\\])', r"\\\1", data.decode()) + '"')
                position += len(data) // 4
            else:
                operands.append(word if kind == "id" else str(word) if kind == "number" else _ENUMS[kind][word])
            position += 1
        yield name, result, operands


def _float(bits: int) -> str:
    (value,) = struct.unpack("<f", struct.pack("<I", bits))
    if math.isfinite(value):
        return f"{value:.9g}"
    # The assembler spells infinities and NaNs as hexadecimal floats with an exponent one too large.
    return f"{'-' if bits >> 31 else ''}0x1.{(bits & 0x7FFFFF) << 1:06x}p+128"


def _describe(name: str, operands: list[str]) -> str:
    """A name for a type or a constant; nothing for other results."""
    match name, operands:
        case "ExtInstImport", _:
            return "glsl"
        case "TypeVoid" | "TypeBool" | "TypeFunction" | "ConstantTrue" | "ConstantFalse", _:
            return name.removeprefix("Type").removeprefix("Constant").lower()
        case "TypeInt", [bits, signed]:
            return f"{'s' if signed == '1' else 'i'}{bits}"
        case "TypeFloat", [bits, *encoding]:
            return f"{'b' * len(encoding)}f{bits}"
        case "TypeVector", [element, lanes]:
            return f"{element}x{lanes}"
        case "TypeArray" | "TypeRuntimeArray", [element, *_]:
            return f"{element}_array"
        case "TypeStruct", [member]:
            return f"{member.removesuffix('_array')}_block"
        case "TypePointer", [storage, target]:
            return f"{storage}_{target}"
        case "TypeCooperativeMatrixKHR", [element, _, rows, columns, use]:
            role = ("lhs", "rhs", "accumulator")[int(use.partition("_")[2])]
            return f"{role}_{element}_{rows.partition('_')[2]}x{columns.partition('_')[2]}"
        case "Constant", [type, value]:
            if value.endswith("p+128"):
                value = value.partition("0x")[0] + ("inf" if ".000000p" in value else "nan")
            return f"{type}_{value.replace('-', 'n').replace('+', '')}"
        case "ConstantComposite", [type, lane, *_]:
            return f"{type}_{lane.partition('_')[2] or lane}"
    return ""
