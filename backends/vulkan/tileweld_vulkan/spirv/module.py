"""Assembles a SPIR-V module with one compute entry point: ids, sections, and types and constants made once."""

import re
import struct
from array import array
from dataclasses import dataclass

from tileweld.plugin import U32, Const, Fragment, Type
from tileweld_vulkan.spirv.grammar import ENUMS, EXTENSIONS, MAGIC, MATRIX_USES, OPCODES, SCOPE_SUBGROUP, VERSION

_DECORATIONS, _STORAGE, _GLSL = ENUMS["decoration"], ENUMS["storage"], ENUMS["glsl"]


@dataclass(frozen=True, kw_only=True)
class SpirvDialect:
    """What shapes a device's code without showing in its `Capabilities`. The defaults suit any Vulkan 1.1 device."""

    #: `SignedZeroInfNanPreserve` for float32.
    preserves_specials: bool = False
    #: Float16 values, with `RoundingModeRTE` and `SignedZeroInfNanPreserve`.
    rounds_halves: bool = False
    #: `DenormPreserve` for float16.
    preserves_tiny_halves: bool = False
    #: Whether `ConvertUToF` rounds to nearest. Vulkan allows either neighbour.
    rounds_unsigned: bool = True
    #: Whether `UnpackHalf2x16`'s second lane can be relied on, even for a word that the driver finds to be constant.
    unpacks_high_halves: bool = False
    #: `DontUnroll`. Mesa unrolls a row's sweeps, merges their loads, and then has no registers to hold the row.
    keeps_loops: bool = False
    #: `NoContraction`. Without it, the device must state `Capabilities.reassociates`.
    marks_exact: bool = True


def string(text: str) -> array:
    data = text.encode()
    return array("I", data + bytes(4 - len(data) % 4))


def append(section: list[int], name: str, *operands: int) -> None:
    section.append((len(operands) + 1) << 16 | OPCODES[name])
    section += operands


def steps_of(code: bytes) -> int:
    """What `Module.finish` was told. It is the name of the first block, so no driver sees it."""
    found = re.search(rb"steps_(\d+)\0", code)
    return int(found[1]) if found else 0


class Module:
    def __init__(self, dialect: SpirvDialect) -> None:
        self.dialect = dialect
        self.capabilities = {"Shader"}
        self._main, self._glsl, self._bound = 1, 2, 3
        self._modes: set[tuple[str, int]] = set()
        self._inputs: dict[str, int] = {}
        self._names: list[int] = []
        self._decorations: list[int] = []
        self._globals: list[int] = []
        self._locals: list[int] = []
        self._code: list[int] = []
        self._declared: dict[tuple[object, ...], int] = {}
        self._types: dict[Type | Fragment, int] = {}
        self._constants: dict[Const, int] = {}
        if dialect.preserves_specials:
            self.float_control("SignedZeroInfNanPreserve", 32)

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def emit(self, name: str, *operands: int) -> None:
        """Appends an instruction to the function."""
        append(self._code, name, *operands)

    def compute(self, name: str, type_id: int, *operands: int) -> int:
        """Appends an instruction that has a result to the function."""
        result = self._bound
        self._bound = result + 1
        self._code += ((len(operands) + 3) << 16 | OPCODES[name], type_id, result, *operands)
        return result

    def exact(self, result: int) -> int:
        """Forbids the driver to fuse or reorder the arithmetic that gave `result`."""
        if self.dialect.marks_exact:
            self._decorations += (3 << 16 | OPCODES["Decorate"], result, _DECORATIONS["NoContraction"])
        return result

    def glsl(self, name: str, type_id: int, *operands: int) -> int:
        return self.compute("ExtInst", type_id, self._glsl, _GLSL[name], *operands)

    def name(self, target: int, text: str) -> None:
        if text:
            append(self._names, "Name", target, *string(text[:200]))

    def decorate(self, target: int, decoration: str, *operands: int) -> None:
        append(self._decorations, "Decorate", target, _DECORATIONS[decoration], *operands)

    def float_control(self, mode: str, bits: int) -> None:
        self.capabilities.add(mode)
        self._modes.add((mode, bits))

    def declare(self, name: str, *operands: int) -> int:
        """A type, by its instruction."""
        key = (name, *operands)
        if key not in self._declared:
            self._declared[key] = self.new_id()
            append(self._globals, name, self._declared[key], *operands)
        return self._declared[key]

    def type(self, type: Type | Fragment) -> int:
        known = self._types.get(type)
        if known is None:
            known = self._types[type] = self._declare_type(type)
        return known

    def _declare_type(self, type: Type | Fragment) -> int:
        if isinstance(type, Fragment):
            self.capabilities |= {"CooperativeMatrixKHR", "VulkanMemoryModel"}
            _, m, n, k = type.shape
            rows, columns = {"lhs": (m, k), "rhs": (k, n), "accumulator": (m, n)}[type.role]
            operands = (SCOPE_SUBGROUP, rows, columns, MATRIX_USES[type.role])
            return self.declare("TypeCooperativeMatrixKHR", self.component(type), *map(self.integer, operands))
        if type.lanes > 1:
            return self.declare("TypeVector", self.type(Type(type.scalar)), type.lanes)
        if type.scalar == "bool":
            return self.declare("TypeBool")
        # Instructions decide signedness, so one type serves i32 and u32, and no cast stands between them.
        return self.declare("TypeFloat", 32) if type.scalar == "f32" else self.declare("TypeInt", 32, 0)

    def component(self, fragment: Fragment) -> int:
        if fragment.element == "bf16":
            self.capabilities |= {"BFloat16TypeKHR", "BFloat16CooperativeMatrixKHR"}
            return self.declare("TypeFloat", 16, ENUMS["encoding"]["BFloat16KHR"])
        bits = {"f16": 16, "i8": 8, "u8": 8}.get(fragment.element, 32)
        if bits < 32:
            self.capabilities.add("Float16" if bits == 16 else "Int8")
        if fragment.element in ("f16", "f32"):
            return self.declare("TypeFloat", bits)
        # Drivers list matrix shapes by the signedness of their components, the accumulator's included.
        return self.declare("TypeInt", bits, int(fragment.shape.element == "i8"))

    def pointer(self, storage: str, type_id: int) -> int:
        return self.declare("TypePointer", _STORAGE[storage], type_id)

    def block(self, element: int, stride: int, read_only: bool) -> int:
        """The type of a storage buffer that holds an array of `element`."""
        key = ("block", element, read_only)
        if key not in self._declared:
            if ("TypeRuntimeArray", element) not in self._declared:
                self.decorate(self.declare("TypeRuntimeArray", element), "ArrayStride", stride)
            block = self._declared[key] = self.new_id()
            append(self._globals, "TypeStruct", block, self.declare("TypeRuntimeArray", element))
            self.decorate(block, "Block")
            append(self._decorations, "MemberDecorate", block, 0, _DECORATIONS["Offset"], 0)
            if read_only:
                append(self._decorations, "MemberDecorate", block, 0, _DECORATIONS["NonWritable"])
        return self._declared[key]

    def constant(self, constant: Const) -> int:
        known = self._constants.get(constant)
        if known is None:
            known = self._constants[constant] = self._declare_constant(constant)
        return known

    def _declare_constant(self, constant: Const) -> int:
        type, bits = constant
        if isinstance(type, Fragment):
            return self._literal(
                "ConstantComposite", self.type(type), self._literal("Constant", self.component(type), 0)
            )
        if type.lanes > 1:
            lane = self.constant(Const(Type(type.scalar), bits))
            return self._literal("ConstantComposite", self.type(type), *[lane] * type.lanes)
        if type.scalar == "bool":
            return self._literal("ConstantTrue" if bits else "ConstantFalse", self.type(type))
        return self._literal("Constant", self.type(type), bits)

    def _literal(self, name: str, type_id: int, *operands: int) -> int:
        key = (name, type_id, *operands)
        if key not in self._declared:
            self._declared[key] = self.new_id()
            append(self._globals, name, type_id, self._declared[key], *operands)
        return self._declared[key]

    def integer(self, value: int, lanes: int = 1) -> int:
        return self.constant(Const(Type("u32", lanes), value))

    def real(self, value: float, lanes: int = 1) -> int:
        return self.constant(Const(Type("f32", lanes), int.from_bytes(struct.pack("<f", value), "little")))

    def variable(self, storage: str, type_id: int, name: str) -> int:
        pointer, variable = self.pointer(storage, type_id), self.new_id()
        section = self._locals if storage == "Function" else self._globals
        append(section, "Variable", pointer, variable, _STORAGE[storage])
        self.name(variable, name)
        return variable

    def builtin(self, name: str, axis: int | None = None) -> int:
        """Reads a built-in integer, or one axis of a built-in vector."""
        type_id = self.type(U32 if axis is None else Type("u32", 3))
        if name not in self._inputs:
            self._inputs[name] = self.variable("Input", type_id, name)
            self.decorate(self._inputs[name], "BuiltIn", ENUMS["builtin"][name])
        value = self.compute("Load", type_id, self._inputs[name])
        return value if axis is None else self.compute("CompositeExtract", self.type(U32), value, axis)

    def finish(self, name: str, workgroup: int, steps: int) -> bytes:
        void = self.declare("TypeVoid")
        signature, entry = self.declare("TypeFunction", void), self.new_id()
        self.name(self._main, name)
        self._names, names = [], self._names
        self.name(entry, f"steps_{steps}")  # Ahead of any name that a user chose.
        self._names += names
        words = [MAGIC, VERSION, 0, self._bound, 0]
        for capability in sorted(self.capabilities):
            append(words, "Capability", ENUMS["capability"][capability])
        for extension in sorted({EXTENSIONS[name] for name in self.capabilities & EXTENSIONS.keys()}):
            append(words, "Extension", *string(extension))
        append(words, "ExtInstImport", self._glsl, *string("GLSL.std.450"))
        model = "Vulkan" if "VulkanMemoryModel" in self.capabilities else "GLSL450"
        append(words, "MemoryModel", ENUMS["addressing"]["Logical"], ENUMS["model"][model])
        append(words, "EntryPoint", ENUMS["stage"]["GLCompute"], self._main, *string("main"), *self._inputs.values())
        append(words, "ExecutionMode", self._main, ENUMS["mode"]["LocalSize"], workgroup, 1, 1)
        for mode, bits in sorted(self._modes):
            append(words, "ExecutionMode", self._main, ENUMS["mode"][mode], bits)
        words += self._names + self._decorations + self._globals
        append(words, "Function", void, self._main, ENUMS["control"]["None"], signature)
        append(words, "Label", entry)
        words += self._locals + self._code
        append(words, "Return")
        append(words, "FunctionEnd")
        return array("I", words).tobytes()
