"""Blueprints as text, for people to read. Nothing parses it."""

from collections.abc import Iterator

from tileweld.blueprint import ir


def show(blueprint: ir.Blueprint) -> str:
    buffers = ", ".join(f"{buffer.access} {buffer.name}" for buffer in blueprint.buffers)
    launch = f"grid {blueprint.grid[0]} x {blueprint.grid[1]}, workgroup {blueprint.workgroup}"
    if blueprint.live_groups is not None:
        launch += f", {blueprint.live_groups} workgroups live"
    if blueprint.subgroup_size:
        launch += f", subgroup {blueprint.subgroup_size}"
    lines = [f"kernel {blueprint.name}({buffers}): {launch}"]
    lines += [f"  shared {memory.name}: {memory.type}[{memory.length}]" for memory in blueprint.shared]
    return "\n".join([*lines, *_lines(blueprint.body, "  ")]) + "\n"


def _lines(block: ir.Block, indent: str) -> Iterator[str]:
    for statement in block:
        yield indent + show_statement(statement)
        if isinstance(statement, ir.For):
            yield from _lines(statement.body, indent + "  ")
        elif isinstance(statement, ir.If):
            yield from _lines(statement.then, indent + "  ")
            if statement.otherwise:
                yield indent + "else:"
                yield from _lines(statement.otherwise, indent + "  ")


def _text(*items: ir.Operand | ir.Variable) -> str:
    def one(item: ir.Operand | ir.Variable) -> str:
        if isinstance(item, ir.Const):
            return str(item.value)
        return f"{item.name}{item.id}" if isinstance(item, ir.Variable) else f"%{item.id}"

    return ", ".join(map(one, items))


def _place(memory: ir.Memory, index: ir.Operand, bits: int = 32) -> str:
    return f"{memory.name}[{_text(index)}]" + (f" as u{bits}" if bits < 32 else "")


def show_statement(statement: ir.Statement) -> str:
    match statement:
        case ir.Let(result, op, args):
            return f"{_text(result)}: {result.type} = {op}({_text(*args)})"
        case ir.Load(result, memory, index, bits):
            return f"{_text(result)}: {result.type} = {_place(memory, index, bits)}"
        case ir.Store(memory, index, value, bits):
            return f"{_place(memory, index, bits)} = {_text(value)}"
        case ir.Atomic(op, memory, index, value):
            return f"atomic_{op}({_place(memory, index)}, {_text(value)})"
        case ir.Declare(variable, value):
            return f"var {_text(variable)}: {variable.type} = {_text(value)}"
        case ir.Read(result, variable):
            return f"{_text(result)}: {result.type} = {_text(variable)}"
        case ir.Assign(variable, value):
            return f"{_text(variable)} = {_text(value)}"
        case ir.For(index, count, _, unroll, stop):
            return f"for {_text(index)} in range({_text(stop) if stop else count}){', unrolled' * unroll}:"
        case ir.If(condition):
            return f"if {_text(condition)}:"
        case ir.FragmentLoad(result, memory, index, stride, transposed):
            layout = f"stride {stride}{', transposed' * transposed}"
            return f"{_text(result)}: {result.type} = {_place(memory, index)}, {layout}"
        case ir.FragmentStore(memory, index, stride, value):
            return f"{_place(memory, index)}, stride {stride} = {_text(value)}"
        case ir.Copy(target, target_index, source, source_index, valid):
            return f"copy({_place(target, target_index)}, {_place(source, source_index)}, {_text(valid)})"
        case ir.CopyCommit():
            return "copy_commit"
        case ir.CopyWait(pending):
            return f"copy_wait({pending})"
        case ir.SquadProduct(totals, element, memory, lhs, rhs, depth, transposed, adds):
            left = _place(memory, lhs[0]) if len(lhs) == 1 else f"({_text(*lhs)})"
            product = f"{left}, {_place(memory, rhs)}, depth {depth}{f', transposed {transposed}' * bool(transposed)}"
            return f"{_text(totals[0])} to {_text(totals[-1])} {'+' * adds}= squad_product_{element}({product})"
        case ir.SquadWait(pending):
            return f"squad_wait({pending})"
        case ir.AllReduce(results, op, values, width, stride):
            return f"{_text(*results)} = all_reduce_{op}({_text(*values)}), width {width}, stride {stride}"
    return "barrier"
