"""Blueprints to OpenCL C. A vector of bools is an int vector of 0 and -1, as OpenCL's comparisons make it."""

import math
from collections.abc import Mapping

import tileweld.plugin as ir
from tileweld.plugin import Const, Fragment, Operand, Type
from tileweld_opencl import hopper
from tileweld_opencl.dialects import Dialect
from tileweld_opencl.helpers import c_type

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}
_RENAMED = {"abs": "fabs", "round": "rint", "greater": "fmax", "exp2": "quick_exp2"}
_IDS = {"local_id": "get_local_id(0)", "group_x": "get_group_id(0)", "group_y": "get_group_id(1)"}
_NARROW = {8: "uchar", 16: "ushort"}


def lower(blueprint: ir.Blueprint, dialect: Dialect) -> str:
    products = [each for each in ir.walk(blueprint.body) if isinstance(each, ir.SquadProduct)]
    in_subgroups = bool(blueprint.subgroup_size and dialect.subgroup_size)
    lowering = _OpenCLLowering(dialect.helpers, has_squads=bool(products), in_subgroups=in_subgroups, gpu=dialect.gpu)
    if products:
        lowering.used_helpers["descriptor"] = hopper.DESCRIPTOR
        lowering.lines += [f"  {line}" for line in hopper.declarations(blueprint, products)]
    for memory in blueprint.shared:
        name, type_ = memory.name, f"local {c_type(memory.type)}"
        declaration = f"*const {name} = ({type_} *)(size_t){name}_address" if products else f"{name}[{memory.length}]"
        lowering.lines.append(f"  {type_} {declaration};")
    lowering.block(blueprint.body, "  ")
    # NVIDIA moves a load that it knows to be constant down past barriers, to its use, which undoes a prefetch.
    restrict = "" if any(isinstance(each, ir.Barrier) for each in ir.walk(blueprint.body)) else "restrict "
    parameters = ",\n".join(
        f"    global {'const ' * (buffer.access == 'read')}uint *{restrict}{buffer.name}"
        for buffer in blueprint.buffers
    )
    head = f"kernel __attribute__((reqd_work_group_size({blueprint.workgroup}, 1, 1)))"
    if in_subgroups and dialect.pins_subgroups:
        head += f" __attribute__((intel_reqd_sub_group_size({blueprint.subgroup_size})))"
    body = "\n".join(lowering.lines)
    # The prefix keeps a kernel named after an operator, such as floor, apart from the built-in function.
    kernel = f"{head}\nvoid tw_{blueprint.name}(\n{parameters}) {{\n{body}\n}}\n"
    return "\n\n".join(["#pragma OPENCL FP_CONTRACT OFF", *lowering.used_helpers.values(), kernel])


def _name(variable: ir.Variable) -> str:
    return f"{variable.name}_t{variable.id}"


def _literal(constant: Const) -> str:
    type_, value = constant.type, constant.value
    if isinstance(type_, Fragment):
        return f"({c_type(type_)})(0)"
    if type_.scalar == "f32":
        text = f"{float(f'{value:.9g}')!r}f" if math.isfinite(value) else f"as_float({constant.bits:#x}u)"
    elif type_.scalar == "bool":
        text = str(value).lower() if type_.lanes == 1 else str(-value)
    elif type_.scalar == "u32":
        text = f"{value}u" if value < 256 else f"{value:#x}u"
    else:
        text = str(value) if value > -(2**31) else "INT_MIN"
    if type_.lanes > 1:
        return f"({c_type(type_)})({text})"
    return f"({text})" if text.startswith("-") else text


class _OpenCLLowering:
    def __init__(self, helpers: Mapping[str, str], has_squads: bool, in_subgroups: bool, gpu: bool) -> None:
        self.helpers, self.has_squads, self.in_subgroups, self.gpu = helpers, has_squads, in_subgroups, gpu
        self.used_helpers: dict[str, str] = {}
        self.lines: list[str] = []
        self.names: dict[int, str] = {}

    def text(self, operand: Operand) -> str:
        return _literal(operand) if isinstance(operand, Const) else self.names[operand.id]

    def call(self, function: str, *args: object) -> str:
        if function in self.helpers:
            self.used_helpers[function] = self.helpers[function]
        return f"{function}({', '.join(map(str, args))})"

    def define(self, result: ir.Value, text: str, stem: str = "v") -> str:
        self.names[result.id] = name = f"{stem}{result.id}"
        return f"const {c_type(result.type)} {name} = {text};"

    def element(self, memory: ir.Buffer | ir.Shared, index: Operand, type_: Type | Fragment, bits: int = 32) -> str:
        element = _NARROW.get(bits) or c_type(type_)
        if isinstance(memory, ir.Shared):
            array = memory.name if type_ == memory.type else f"((local {element} *){memory.name})"
        else:
            array = f"((global {'const ' * (memory.access == 'read')}{element} *){memory.name})"
        return f"{array}[{self.text(index)}]"

    def nested(self, block: ir.Block, indent: str) -> None:
        """PoCL miscompiles a loop or branch with barriers that ends in stores which only some invocations make."""
        waits = not self.gpu and any(isinstance(each, ir.Barrier) for each in ir.walk(block))
        self.block((*block, ir.Barrier()) if waits and block[-1] != ir.Barrier() else block, indent + "  ")

    def block(self, block: ir.Block, indent: str) -> None:
        for statement in block:
            match statement:
                case ir.For(index, count, body, unroll, stop):
                    end = self.text(stop) if stop else count
                    self.names[index.id] = name = f"i{index.id}"
                    if unroll:
                        self.lines.append(f"{indent}#pragma unroll")
                    self.lines.append(f"{indent}for (int {name} = 0; {name} < {end}; {name}++) {{")
                    self.nested(body, indent)
                    self.lines.append(indent + "}")
                case ir.If(condition, then, otherwise):
                    self.lines.append(f"{indent}if ({self.text(condition)}) {{")
                    self.nested(then, indent)
                    if otherwise:
                        self.lines.append(indent + "} else {")
                        self.nested(otherwise, indent)
                    self.lines.append(indent + "}")
                case ir.Let(result, "extract" | "bitcast"):
                    self.names[result.id] = self.expression(statement)  # These cost nothing, and read better in place.
                case ir.SquadProduct(totals, lhs=lhs, rhs=rhs):
                    lines = hopper.product(statement, [*map(_name, totals)], [*map(self.text, lhs)], self.text(rhs))
                    self.lines += [indent + line for line in lines]
                case ir.SquadWait(_, totals):
                    self.lines += [indent + line for line in hopper.wait(statement, [*map(_name, totals)])]
                case ir.Barrier() if self.has_squads:
                    self.lines += [indent + hopper.FENCE, indent + self.statement(statement)]
                case _:
                    self.lines.append(indent + self.statement(statement))

    def statement(self, statement: ir.Statement) -> str:
        text = self.text
        match statement:
            case ir.Let(result):
                return self.define(result, self.expression(statement))
            case ir.Load(result, memory, index, bits):
                return self.define(result, self.element(memory, index, result.type, bits), f"{memory.name}_v")
            case ir.Store(memory, index, value, bits):
                return f"{self.element(memory, index, value.type, bits)} = {text(value)};"
            case ir.Atomic(op, memory, index, value):
                return f"atomic_{op}({memory.name} + {text(index)}, {text(value)});"
            case ir.Declare(variable, value):
                return f"{c_type(variable.type)} {_name(variable)} = {text(value)};"
            case ir.Read(result, variable):
                return self.define(result, _name(variable))
            case ir.Assign(variable, value):
                return f"{_name(variable)} = {text(value)};"
            case ir.Barrier():
                return "barrier(CLK_LOCAL_MEM_FENCE);"
            case ir.FragmentLoad(ir.Value(_, Fragment(_, role)) as result, memory, index, stride, transposed):
                function = f"load_{role}{'_transposed' * transposed}"
                return self.define(result, self.call(function, f"{memory.name} + {text(index)}", stride), role)
            case ir.FragmentStore(memory, index, stride, value):
                place = f"{memory.name} + {text(index)}"
                return self.call("store_accumulator", place, stride, f"as_uint8({text(value)})") + ";"
            case ir.Copy(target, target_index, source, source_index, valid, once):
                origin = "&" + self.element(source, source_index, target.type)
                place = f"{target.name} + {text(target_index)}"
                return self.call("copy_once" if once else "copy_async", place, origin, text(valid)) + ";"
            case ir.CopyCommit():
                return 'asm volatile("cp.async.commit_group;" ::: "memory");'
            case ir.CopyWait(pending):
                return f'asm volatile("cp.async.wait_group {pending};" ::: "memory");'
        raise AssertionError(f"no lowering for {statement}")

    def expression(self, let: ir.Let) -> str:
        op, type_, args = let.op, let.result.type, [self.text(arg) for arg in let.args]
        if isinstance(type_, Fragment) and op == "fragment":
            if type_.role == "lhs":
                pack = "pack_half" if type_.shape.element == "f16" else "pack_bfloat"
                args = [self.call(pack, *args[at : at + 2]) for at in range(0, len(args), 2)]
            return f"({c_type(type_)})({', '.join(args)})"
        if op == "scale":
            return f"{args[0]} * {args[1]}"
        if isinstance(type_, Fragment):
            return self.call(f"mma_{type_.shape.element}", *args)
        if op in _INFIX:
            return f"{args[0]} {_INFIX[op]} {args[1]}"
        name = c_type(type_)
        match op:
            case "local_id" if self.in_subgroups:  # OpenCL doesn't say which invocations form a subgroup.
                return "get_sub_group_id() * get_max_sub_group_size() + get_sub_group_local_id()"
            case "local_id" | "group_x" | "group_y":
                return _IDS[op]
            case "index_div" | "index_mod":
                unsigned = c_type(Type("u32", type_.lanes))
                return (
                    f"as_{name}(as_{unsigned}({args[0]}) {'/' if op == 'index_div' else '%'} as_{unsigned}({args[1]}))"
                )
            case "fma":
                return self.call(f"fma_{name}", *args)
            case "round" | "floor" | "ceil" | "exp" if (helper := f"{_RENAMED.get(op, op)}_{name}") in self.helpers:
                return self.call(helper, *args)
            case "neg":
                return f"-{args[0]}"
            case "not":
                return f"{'!' if type_.scalar == 'bool' else '~'}{args[0]}"
            case "select":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "convert":
                return f"({name}){args[0]}" if type_.lanes == 1 else f"convert_{name}({args[0]})"
            case "bitcast":
                return f"as_{name}({args[0]})"
            case "vector":
                lanes = args[:1] if len(set(args)) == 1 else args
                if type_.scalar == "bool":
                    lanes = [f"-(int){lane}" for lane in lanes]
                return f"({name})({', '.join(lanes)})"
            case "extract" | "element":
                lane = f"{args[0]}.s{int(args[1]):x}"
                return f"({lane} != 0)" if type_.scalar == "bool" else lane
            case "shuffle_xor":
                return f"as_{name}({self.call(op, f'as_uint({args[0]})', args[1])})"
        return self.call(_RENAMED.get(op, op), *args)
