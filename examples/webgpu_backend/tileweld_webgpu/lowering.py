"""Blueprints as WGSL. Its memory is typed, so every array holds words, and an access converts them lane by lane."""

from collections.abc import Iterator

import tileweld.plugin as ir

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "index_div": "/", "index_mod": "%", "and": "&", "or": "|"}
_INFIX |= {"xor": "^", "lt": "<", "le": "<=", "eq": "=="}
#: WGSL for each operation, unless it is a function of that name. `type` is the result's, and `words` its u32 twin.
OPERATIONS = {op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()} | {
    "local_id": "i32(invocation)",
    "group_x": "i32(group.x)",
    "group_y": "i32(group.y)",
    "ne": "!({0} == {1})",  # != may be false for a NaN.
    "neg": "-{0}",
    "not": "~{0}",
    "shl": "{0} << {1}",
    "shr": "{0} >> {words}({1})",
    "rsqrt": "inverseSqrt({0})",
    "select": "select({2}, {1}, {0})",
    "convert": "{type}({0})",
    "bitcast": "bitcast<{type}>({0})",
    "vector": "{type}({all})",
}
ON_BOOLS = {"not": "!{0}", "xor": "{0} != {1}"}


def _type(type_: ir.Type | ir.Fragment, scalar: str = "") -> str:
    assert isinstance(type_, ir.Type)
    return f"vec{type_.lanes}<{scalar or type_.scalar}>" if type_.lanes > 1 else scalar or type_.scalar


class _Lowering:
    def __init__(self, blueprint: ir.Blueprint) -> None:
        #: Either all accesses to an array are atomic, or none.
        self.atomic = {each.memory for each in ir.walk(blueprint.body) if isinstance(each, ir.Atomic)}
        #: Constants are named, since WGSL refuses a constant expression that overflows or is infinite.
        self.constants: dict[ir.Const, str] = {}

    def name(self, item: ir.Operand | ir.Variable) -> str:
        if isinstance(item, ir.Const):
            return self.constants.setdefault(item, f"c{len(self.constants)}")
        return f"v{item.id}"

    def words(self, memory: ir.Buffer | ir.Shared, index: ir.Operand, type_: ir.Type | ir.Fragment) -> list[str]:
        """An index counts whole values of the access's type. Each lane is a word of its own, and is stored alone."""
        assert isinstance(type_, ir.Type)
        return [f"{memory.name}[{self.name(index)} * {type_.lanes} + {lane}]" for lane in range(type_.lanes)]

    def block(self, block: ir.Block) -> Iterator[str]:
        return (f"  {line}" for statement in block for line in self.statement(statement))

    def statement(self, statement: ir.Statement) -> Iterator[str]:
        name = self.name
        match statement:
            case ir.Let(result, "extract", (vector, ir.Const(_, lane))):
                yield f"let {name(result)} = {name(vector)}[{lane}];"
            case ir.Let(result, op, args):
                template = OPERATIONS.get(op, f"{op}({{all}})")
                template = ON_BOOLS.get(op, template) if "bool" in _type(result.type) else template
                names, types = list(map(name, args)), {"type": _type(result.type), "words": _type(result.type, "u32")}
                yield f"let {name(result)} = {template.format(*names, all=', '.join(names), **types)};"
            case ir.Load(result, memory, index):
                words = self.words(memory, index, result.type)
                lanes = ", ".join(f"atomicLoad(&{word})" if memory in self.atomic else word for word in words)
                yield f"let {name(result)} = bitcast<{_type(result.type)}>({_type(result.type, 'u32')}({lanes}));"
            case ir.Store(memory, index, value):
                words = self.words(memory, index, value.type)
                for lane, word in enumerate(words):
                    bits = f"bitcast<u32>({name(value)}{f'[{lane}]' * (len(words) > 1)})"
                    yield f"atomicStore(&{word}, {bits});" if memory in self.atomic else f"{word} = {bits};"
            case ir.Atomic(op, memory, index, value):
                yield f"atomic{op.title()}(&{memory.name}[{name(index)}], {name(value)});"
            case ir.Declare(variable, value):
                yield f"var {name(variable)} = {name(value)};"
            case ir.Read(result, variable):
                yield f"let {name(result)} = {name(variable)};"
            case ir.Assign(variable, value):
                yield f"{name(variable)} = {name(value)};"
            case ir.For(index, count, body, stop=stop):
                yield from (
                    f"for (var {name(index)} = 0; {name(index)} < {name(stop) if stop else count}; {name(index)}++) {{",
                    *self.block(body),
                    "}",
                )
            case ir.If(condition, then, otherwise):
                yield from (f"if ({name(condition)}) {{", *self.block(then), "} else {", *self.block(otherwise), "}")
            case ir.Barrier():
                yield "workgroupBarrier();"
            case _:
                raise AssertionError(f"{statement} needs a capability that this backend doesn't state")


def lower(blueprint: ir.Blueprint) -> str:
    lowering, lines = _Lowering(blueprint), []
    for buffer in blueprint.buffers:
        access = "read" if buffer.access == "read" else "read_write"
        word = "atomic<u32>" if buffer in lowering.atomic else "u32"
        lines.append(f"@group(0) @binding({buffer.slot}) var<storage, {access}> {buffer.name}: array<{word}>;")
    lines += [f"var<workgroup> {each.name}: array<u32, {each.length * each.type.lanes}>;" for each in blueprint.shared]
    lines.append(f"@compute @workgroup_size({blueprint.workgroup})")
    lines.append("fn main(@builtin(local_invocation_index) invocation: u32, @builtin(workgroup_id) group: vec3<u32>) {")
    body = list(lowering.block(blueprint.body))
    for constant, name in lowering.constants.items():
        type_, bits = _type(constant.type), f"{_type(constant.type, 'u32')}({constant.bits}u)"
        convert = type_ if "bool" in type_ else f"bitcast<{type_}>"
        lines.append(f"  let {name}_bits = {bits}; let {name} = {convert}({name}_bits);")
    return "\n".join([*lines, *body, "}", ""])
