"""Lowers a blueprint's statements: control flow, variables and memory."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

from tileweld.plugin import (
    BOOL,
    U32,
    Assign,
    Atomic,
    Barrier,
    Block,
    Blueprint,
    Buffer,
    Const,
    Declare,
    For,
    Fragment,
    FragmentLoad,
    FragmentStore,
    If,
    Let,
    Load,
    Operand,
    Read,
    Shared,
    Store,
    Type,
    walk,
)
from tileweld_vulkan.spirv import arithmetic, grammar, halves
from tileweld_vulkan.spirv.module import Module, SpirvDialect

_CONTROL, _ACCESS = grammar.ENUMS["control"], grammar.ENUMS["access"]


def lower(blueprint: Blueprint, dialect: SpirvDialect) -> bytes:
    return _SpirvLowering(blueprint, dialect).run()


def _has_fragments(blueprint: Blueprint) -> bool:
    return bool(blueprint.subgroup_size) and any(
        isinstance(statement, FragmentLoad | FragmentStore)
        or (isinstance(statement, Declare) and isinstance(statement.variable.type, Fragment))
        or (isinstance(statement, Let) and isinstance(statement.result.type, Fragment))
        for statement in walk(blueprint.body)
    )


class _SpirvLowering:
    def __init__(self, blueprint: Blueprint, dialect: SpirvDialect) -> None:
        self.blueprint = blueprint
        self.module = module = Module(dialect)
        self.word, self.zero = module.type(U32), module.integer(0)
        #: SPIR-V's ids, by the blueprint's.
        self.ids: dict[int, int] = {}
        #: A buffer is untyped, so its binding gets a variable for each element type that it is seen as.
        self.views: dict[Buffer, dict[int, int]] = {}
        self.slots_read: set[int] = set()
        self.arrays: dict[int, int] = {}
        #: The most statements that an invocation executes, and how often it may reach the current one.
        self.steps, self.repeats = 0, 1

        self.shared_read: tuple[int, ...] = ()
        self.shared_write: tuple[int, ...] = ()
        self.atomic_scope = grammar.SCOPE_DEVICE
        # NVIDIA moves a load that it knows to be constant down past barriers, to its use, which undoes a prefetch.
        self.states_access = not _has_fragments(blueprint)
        if not self.states_access:
            # Cooperative matrices need the Vulkan memory model. There a barrier orders only the accesses that are
            # marked as shared, and device scope takes another capability; all work is on one queue anyway.
            scope = module.integer(grammar.SCOPE_WORKGROUP)
            self.shared_read = (_ACCESS["MakePointerVisible|NonPrivatePointer"], scope)
            self.shared_write = (_ACCESS["MakePointerAvailable|NonPrivatePointer"], scope)
            self.atomic_scope = grammar.SCOPE_QUEUE_FAMILY

    def run(self) -> bytes:
        self.block(self.blueprint.body)
        for buffer, views in self.views.items():
            for view in views.values():
                self.module.decorate(view, "DescriptorSet", 0)
                self.module.decorate(view, "Binding", buffer.slot)
                # Overlap matters only where something writes. Elsewhere, Aliased would only stop loads from moving.
                if buffer.access != "read" and len(views) > 1:
                    self.module.decorate(view, "Aliased")
                elif self.states_access:
                    self.module.decorate(view, "Restrict")
                if self.states_access and buffer.access == "read":
                    self.module.decorate(view, "NonWritable")
                elif self.states_access and buffer.slot not in self.slots_read:
                    self.module.decorate(view, "NonReadable")
        return self.module.finish(self.blueprint.name, self.blueprint.workgroup, self.steps)

    def block(self, block: Block) -> None:
        self.steps += self.repeats * len(block)
        for statement in block:
            _STATEMENTS[type(statement)](self, statement)

    def operand(self, operand: Operand) -> int:
        return self.module.constant(operand) if isinstance(operand, Const) else self.ids[operand.id]

    def let(self, let: Let) -> None:
        module = self.module
        if not let.args:
            result = self.local_id() if let.op == "local_id" else module.builtin("WorkgroupId", let.op == "group_y")
        elif let.op in ("extract", "element"):
            vector, lane = let.args
            assert isinstance(lane, Const)
            result = module.compute("CompositeExtract", module.type(let.result.type), self.operand(vector), lane.bits)
        elif let.op == "pack_half":
            low, high = map(self.operand, let.args)
            by_instruction = module.dialect.rounds_halves and let.result.id not in self.unpacked
            result = halves.pack_half(module, low, high, by_instruction)
        else:
            result = arithmetic.compute(module, let, [*map(self.operand, let.args)])
        self.ids[let.result.id] = result

    @cached_property
    def unpacked(self) -> set[Hashable]:
        return halves.unpacked_values(self.blueprint.body)

    def local_id(self) -> int:
        module, size = self.module, self.blueprint.subgroup_size
        if not size:
            return module.builtin("LocalInvocationId", 0)
        # Vulkan doesn't say which invocations form a subgroup, so they are numbered by the subgroup that they are in.
        module.capabilities.add("GroupNonUniform")
        first = module.compute("IMul", self.word, module.builtin("SubgroupId"), module.integer(size))
        return module.compute("IAdd", self.word, first, module.builtin("SubgroupLocalInvocationId"))

    def declare(self, declare: Declare) -> None:
        variable = declare.variable
        self.ids[variable.id] = self.module.variable("Function", self.module.type(variable.type), variable.name)
        self.assign(declare)

    def assign(self, assign: Assign | Declare) -> None:
        self.module.emit("Store", self.ids[assign.variable.id], self.operand(assign.value))

    def read(self, read: Read) -> None:
        type_id = self.module.type(read.result.type)
        self.ids[read.result.id] = self.module.compute("Load", type_id, self.ids[read.variable.id])

    def loop(self, loop: For) -> None:
        if loop.count < 1:
            return
        module = self.module
        stop = self.operand(loop.stop) if loop.stop else None
        before, header, body, latch, after, index, following = (module.new_id() for _ in range(7))
        self.enter(before)
        self.enter(header)
        module.emit("Phi", self.word, index, self.zero, before, following, latch)
        control = "Unroll" if loop.unroll else "DontUnroll" if module.dialect.keeps_loops else "None"
        module.emit("LoopMerge", after, latch, _CONTROL[control])
        self.enter(body)
        self.ids[loop.index.id] = index
        count = 1 if loop.stop else loop.count  # A launch tells how often such a loop repeats.
        self.repeats *= count
        self.block(loop.body)
        self.repeats //= count
        # With the test at the end, llvmpipe's iteration limit is charged for exactly `count` passes.
        module.emit("IAdd", self.word, following, index, module.integer(1))
        stop = stop or module.integer(loop.count)
        again = module.compute("SLessThan", module.type(BOOL), following, stop)
        module.emit("BranchConditional", again, latch, after)
        module.emit("Label", latch)
        module.emit("Branch", header)
        module.emit("Label", after)

    def enter(self, label: int) -> None:
        self.module.emit("Branch", label)
        self.module.emit("Label", label)

    def branch(self, branch: If) -> None:
        module = self.module
        then, after = module.new_id(), module.new_id()
        otherwise = module.new_id() if branch.otherwise else after
        module.emit("SelectionMerge", after, _CONTROL["None"])
        module.emit("BranchConditional", self.operand(branch.condition), then, otherwise)
        module.emit("Label", then)
        self.block(branch.then)
        if branch.otherwise:
            module.emit("Branch", after)
            module.emit("Label", otherwise)
            self.block(branch.otherwise)
        self.enter(after)

    def barrier(self, _: Barrier) -> None:
        scope = self.module.integer(grammar.SCOPE_WORKGROUP)
        self.module.emit("ControlBarrier", scope, scope, self.module.integer(grammar.ACQUIRE_RELEASE_WORKGROUP_MEMORY))

    def in_buffer(self, buffer: Buffer, index: Operand, type: Type | Fragment, bits: int = 32) -> tuple[int, int]:
        """Gives a pointer to an element of a buffer, and the element's type."""
        assert isinstance(type, Type)
        module = self.module
        if bits == 32:
            element = module.type(type)
        else:
            module.capabilities.add(f"StorageBuffer{bits}BitAccess")
            element = module.declare("TypeInt", bits, 0)
        views = self.views.setdefault(buffer, {})
        if element not in views:
            block = module.block(element, bits // 8 * type.lanes, buffer.access == "read" and self.states_access)
            views[element] = module.variable("StorageBuffer", block, buffer.name)
        pointer = module.pointer("StorageBuffer", element)
        return module.compute("AccessChain", pointer, views[element], self.zero, self.operand(index)), element

    def in_shared(self, shared: Shared, index: Operand, type: Type | Fragment) -> tuple[int, Type]:
        """Gives a pointer to an element of workgroup memory or to one of its lanes, and the type that is there."""
        assert isinstance(type, Type)
        module, lanes = self.module, shared.type.lanes
        if shared.slot not in self.arrays:
            array = module.declare("TypeArray", module.type(shared.type), module.integer(shared.length))
            self.arrays[shared.slot] = module.variable("Workgroup", array, shared.name)
        if type.lanes == lanes:
            path = [self.operand(index)]
        elif isinstance(index, Const):
            path = [module.integer(part) for part in divmod(index.bits, lanes)]
        else:
            path = [
                module.compute(name, self.word, self.operand(index), module.integer(operand))
                for name, operand in (("ShiftRightLogical", lanes.bit_length() - 1), ("BitwiseAnd", lanes - 1))
            ]
        held = Type(shared.type.scalar, type.lanes)
        pointer = module.pointer("Workgroup", module.type(held))
        return module.compute("AccessChain", pointer, self.arrays[shared.slot], *path), held

    def load(self, load: Load) -> None:
        module, type = self.module, load.result.type
        if isinstance(load.memory, Shared):
            pointer, held = self.in_shared(load.memory, load.index, type)
            value = module.compute("Load", module.type(held), pointer, *self.shared_read)
            value = arithmetic.reinterpret(module, value, held, type)
        else:
            self.slots_read.add(load.memory.slot)
            pointer, element = self.in_buffer(load.memory, load.index, type, load.bits)
            value = module.compute("Load", element, pointer)
            if load.bits != 32:
                value = module.compute("UConvert", self.word, value)
        self.ids[load.result.id] = value

    def store(self, store: Store) -> None:
        module, type, value = self.module, store.value.type, self.operand(store.value)
        if isinstance(store.memory, Shared):
            pointer, held = self.in_shared(store.memory, store.index, type)
            module.emit("Store", pointer, arithmetic.reinterpret(module, value, type, held), *self.shared_write)
        else:
            pointer, element = self.in_buffer(store.memory, store.index, type, store.bits)
            module.emit("Store", pointer, value if store.bits == 32 else module.compute("UConvert", element, value))

    def atomic(self, atomic: Atomic) -> None:
        self.slots_read.add(atomic.memory.slot)
        pointer, _ = self.in_buffer(atomic.memory, atomic.index, U32)
        scope, ordering = self.module.integer(self.atomic_scope), self.module.integer(grammar.RELAXED)
        name = "AtomicAnd" if atomic.op == "and" else "AtomicOr"
        self.module.compute(name, self.word, pointer, scope, ordering, self.operand(atomic.value))

    # A cooperative matrix may be read or written through a pointer to any type, and its stride counts in that type.

    def load_fragment(self, load: FragmentLoad) -> None:
        module, fragment = self.module, load.result.type
        assert isinstance(fragment, Fragment)
        pointer, _ = self.in_shared(load.memory, load.index, load.memory.type)
        layout = grammar.COLUMN_MAJOR if fragment.role == "rhs" and not load.transposed else grammar.ROW_MAJOR
        operands = (pointer, module.integer(layout), module.integer(load.stride), *self.shared_read)
        self.ids[load.result.id] = module.compute("CooperativeMatrixLoadKHR", module.type(fragment), *operands)

    def store_fragment(self, store: FragmentStore) -> None:
        module = self.module
        pointer, _ = self.in_shared(store.memory, store.index, store.memory.type)
        operands = (module.integer(grammar.ROW_MAJOR), module.integer(store.stride), *self.shared_write)
        module.emit("CooperativeMatrixStoreKHR", pointer, self.operand(store.value), *operands)


_STATEMENTS: dict[type, Callable[[_SpirvLowering, Any], None]] = {
    Let: _SpirvLowering.let,
    Load: _SpirvLowering.load,
    Store: _SpirvLowering.store,
    Atomic: _SpirvLowering.atomic,
    Declare: _SpirvLowering.declare,
    Read: _SpirvLowering.read,
    Assign: _SpirvLowering.assign,
    For: _SpirvLowering.loop,
    If: _SpirvLowering.branch,
    Barrier: _SpirvLowering.barrier,
    FragmentLoad: _SpirvLowering.load_fragment,
    FragmentStore: _SpirvLowering.store_fragment,
}
