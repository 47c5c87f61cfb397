"""The Python notation in which kernels, and the passes' replacements, are written."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Literal

from tileweld.blueprint import ir
from tileweld.blueprint.builder import Builder, constant
from tileweld.blueprint.expression import Expr, apply
from tileweld.blueprint.index import Atom, Index
from tileweld.blueprint.ir import I32, Operand, Scalar, Type
from tileweld.graph.sizes import MAX_LENGTH, Size, Unknown, at_most, is_fixed

Number = Expr | float


class MutableExpr:
    """An `ir.Variable`, which is read and assigned as `Expr`s."""

    def __init__(self, writer: Writer, initial: Expr, name: str) -> None:
        self._writer = writer
        self.declared = ir.Variable(writer.new_id(), initial.operand.type, name)
        writer.emit(ir.Declare(self.declared, initial.operand))

    def get(self) -> Expr:
        result = self._writer.new_value(self.declared.type)
        self._writer.emit(ir.Read(result, self.declared))
        return Expr(self._writer, result)

    def set(self, value: Expr) -> None:
        if isinstance(self.declared.type, Type):
            value = value.widen(self.declared.type.lanes)
        self._writer.emit(ir.Assign(self.declared, value.operand))


class Writer(Builder):
    """Writes one kernel of `groups` workgroups of `workgroup` invocations.

    A count or an extent may be a `LiveSize`, once `read_lengths` has been called.
    """

    def __init__(self, name: str, groups: int, workgroup: int = 1, subgroup_size: int = 0) -> None:
        super().__init__()
        self.name, self.groups, self.workgroup, self.subgroup_size = name, groups, workgroup, subgroup_size
        self.buffers: list[ir.Buffer] = []
        self.shared: list[ir.Shared] = []
        #: Each writes something that every invocation does last.
        self.at_end: list[Callable[[], None]] = []
        self._conditions, self._if_live = ExitStack(), ExitStack()
        self._lengths: dict[str, Expr] = {}

    def finish(self) -> ir.Blueprint:
        self._conditions.close()
        for write in self.at_end:
            write()
        self._if_live.close()
        return ir.Blueprint(
            identifier(self.name),
            tuple(self.buffers),
            tuple(self.shared),
            self.workgroup,
            (_most(self.groups), 1),
            tuple(self.statements),
            self.subgroup_size,
            None if is_fixed(self.groups) else self.groups,
        )

    # Lengths

    def read_lengths(self, buffer: ir.Buffer, lengths: Sequence[Unknown]) -> None:
        """Call it first. Workgroups beyond the live ones end here."""
        self._lengths = {dim.name: self.read(buffer, I32, Index(dim.slot or 0)) for dim in lengths}
        if not is_fixed(self.groups):
            self._if_live.enter_context(self.when(Expr(self, self.let("group_x", I32)) < self.size(self.groups)))

    def size(self, size: int) -> Expr:
        """Computes a size. Sums and products may wrap on the way to one that fits."""
        if not isinstance(size, Size):
            return self.constant(size, "i32")
        if (value := self.known.get(size)) is None:
            value = self.known[size] = size.at(
                self._lengths, lambda a, b: Expr(self, self._divided("div", a.operand, b))
            )
        return value

    # Memory

    def buffer(self, name: str, access: Literal["read", "write", "update"]) -> ir.Buffer:
        # The slot keeps the name apart from keywords, built-in functions and the other buffers.
        slot = len(self.buffers)
        self.buffers.append(ir.Buffer(slot, access, f"{identifier(name)}_{slot}"))
        return self.buffers[-1]

    def workgroup_memory(self, name: str, type_: Type, length: int) -> ir.Shared:
        slot = len(self.shared)
        self.shared.append(ir.Shared(slot, type_, length, f"{identifier(name)}_s{slot}"))
        return self.shared[-1]

    def read(self, memory: ir.Memory, type_: Type, index: Index, bits: int = 32) -> Expr:
        return Expr(self, self.load(memory, type_, self.value(index).operand, bits))

    def write(self, memory: ir.Memory, index: Index, value: Expr, bits: int = 32) -> None:
        self.emit(ir.Store(memory, self.value(index).operand, value.operand, bits))

    def variable(self, initial: Expr, name: str = "t") -> MutableExpr:
        return MutableExpr(self, initial, name)

    # Control

    @contextmanager
    def loop(self, count: int, unroll: bool = False) -> Iterator[Index]:
        if count == 1:
            yield Index()
            return
        if not is_fixed(count):
            with self.loop_until(self.size(count), _most(count), count) as counter:
                yield self.index(counter, 0, count - 1)
            return
        index = self.new_value(I32)
        with self.block() as body:
            yield self.index(Expr(self, index), 0, count - 1)
        self.emit(ir.For(index, count, tuple(body), unroll))

    @contextmanager
    def loop_until(self, stop: Expr, most: int, length: int) -> Iterator[Expr]:
        """`stop` is never above `most`. `length` tells the host its value, for a device's limit on loops."""
        index = Expr(self, value := self.new_value(I32))
        with self.block() as body, self.when(index < stop):
            yield index
        self.emit(ir.For(value, most, tuple(body), stop=stop.operand, length=length))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition.is_true:
            yield
            return
        with self.block() as body:
            yield
        self.emit(ir.If(condition.operand, tuple(body)))

    def only_if(self, condition: Expr) -> None:
        """Runs all that follows only if the condition holds, like an early return.

        Its reach ends with the enclosing `conditions` block. Outside one, it ends with the kernel, though what is in
        `at_end` still runs.
        """
        self._conditions.enter_context(self.when(condition))

    @contextmanager
    def conditions(self) -> Iterator[None]:
        outer = self._conditions
        with ExitStack() as self._conditions:
            yield
        self._conditions = outer

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Directly follows a `when` whose condition is not known to hold."""
        branch = self.statements.pop()
        assert isinstance(branch, ir.If)
        with self.block() as body:
            yield
        self.emit(replace(branch, otherwise=tuple(body)))

    def barrier(self) -> None:
        if self.workgroup > 1:
            self.emit(ir.Barrier())

    def all_reduce(self, op: ir.Combination, values: Sequence[Expr], width: int, stride: int = 1) -> list[Expr]:
        if width == 1:
            return list(values)
        results = tuple(self.new_value(value.type) for value in values)
        self.emit(ir.AllReduce(results, op, tuple(value.operand for value in values), width, stride))
        return [Expr(self, result) for result in results]

    # Indices

    @property
    def local_id(self) -> Index:
        return self.index(Expr(self, self.let("local_id", I32)), 0, self.workgroup - 1)

    @property
    def group_id(self) -> Index:
        return self.index(Expr(self, self.let("group_x", I32)), 0, self.groups - 1)

    def index(self, value: Expr, low: int, high: int) -> Index:
        """Takes a scalar i32 that is known to lie in [low, high] wherever the result is used."""
        if isinstance(value.operand, ir.Const):
            return Index(int(value.operand.value))
        return Index.of(Atom("value", low, high, value=value.operand))

    def value(self, index: Index) -> Expr:
        """Computes an index that is the same in every lane."""
        total: Operand | None = self.known.get(index)
        if total is None:
            for atom, factor in index.terms:
                term = self._atom(atom)
                if factor != 1:
                    term = self.let("mul", I32, term, self.size(factor).operand)
                total = term if total is None else self.let("add", I32, total, term)
            offset = self.size(index.offset).operand
            self.known[index] = total = offset if total is None else self.let("add", I32, total, offset)
        return Expr(self, total)

    def _atom(self, atom: Atom) -> Operand:
        if atom.inner is None:
            assert atom.value is not None, "the index differs from lane to lane"
            return atom.value
        return self._divided(atom.kind, self.value(atom.inner).operand, atom.divisor)

    def _divided(self, kind: str, inner: Operand, divisor: int) -> Operand:
        """The quotient, or the remainder, of a number that isn't negative."""
        if not is_fixed(divisor):
            by = self.size(divisor) if at_most(1, divisor) else self.maximum(self.size(divisor), 1)
            quotient = apply("div", Expr(self, inner), by)
            return (quotient if kind == "div" else Expr(self, inner) - quotient * by).operand
        if divisor & (divisor - 1):
            return self.let(f"index_{kind}", I32, inner, constant(divisor, I32))
        if kind == "div":
            return self.let("shr", I32, inner, constant(divisor.bit_length() - 1, I32))
        return self.let("and", I32, inner, constant(divisor - 1, I32))

    def inside(self, index: Index, size: int) -> Expr:
        """Whether 0 <= index < size."""
        if index.is_within(size) or at_most(index.high, -1) or at_most(size, index.low):
            return self.constant(index.is_within(size), "bool")
        value, end = self.value(index), self.size(size)
        return value < end if at_most(0, index.low) else value.bitcast("u32") < end.bitcast("u32")

    def clamp(self, index: Index, size: int) -> Index:
        """The nearest index in [0, size)."""
        if index.is_within(size):
            return index
        low, high = 0, size - 1
        if is_fixed(index.low, index.high, size):
            low, high = (min(max(bound, 0), size - 1) for bound in (index.low, index.high))
        if low == high:
            return Index(low)
        value = self.value(index)
        if not at_most(0, index.low):
            value = self.maximum(value, 0)
        if not at_most(index.high, size - 1):
            value = self.minimum(value, self.size(size - 1))
        return self.index(value, low, high)

    def assume(self, index: Index, size: int) -> Index:
        """The same index, for code that runs only where it lies in [0, size)."""
        return index if index.is_within(size) else self.index(self.value(index), 0, size - 1)

    # Arithmetic

    def constant(self, value: float, scalar: Scalar, lanes: int = 1) -> Expr:
        return Expr(self, constant(value, Type(scalar, lanes)))

    def _alike(self, *numbers: Number) -> list[Expr]:
        model = next((number for number in numbers if isinstance(number, Expr)), None)
        if model is None:
            model = self.constant(0, "i32" if all(isinstance(number, int) for number in numbers) else "f32")
        return [model.like(number) for number in numbers]

    def select(self, condition: Expr, chosen: Number, other: Number) -> Expr:
        chosen, other = self._alike(chosen, other)
        if chosen.type.scalar == "bool":
            return (condition & chosen) | (~condition & other)
        return apply("select", condition, chosen, other)

    def minimum(self, a: Number, b: Number) -> Expr:
        return self._extreme("min", *self._alike(a, b))

    def maximum(self, a: Number, b: Number) -> Expr:
        return self._extreme("max", *self._alike(a, b))

    def _extreme(self, op: str, a: Expr, b: Expr) -> Expr:
        """As in NumPy, a NaN wins; neither API's own float min and max promise that."""
        if a.type.scalar == "bool":
            return a & b if op == "min" else a | b
        if a.type.scalar != "f32":
            return apply(op, a, b)
        if isinstance(a.operand, ir.Const):
            a, b = b, a
        b_wins = b < a if op == "min" else b > a
        if not isinstance(b.operand, ir.Const) or b.operand.value != b.operand.value:
            b_wins |= b.ne(b)
        return self.select(b_wins, b, a)

    def combine(self, op: str, a: Expr, b: Expr) -> Expr:
        """One step of a reduction by "add", "min" or "max"."""
        return a + b if op == "add" else self._extreme(op, a, b)

    def abs(self, x: Expr) -> Expr:
        return apply("abs", x) if x.type.scalar == "f32" else self.select(x < 0, -x, x)

    def fma(self, a: Number, b: Number, c: Number) -> Expr:
        a, b, c = self._alike(a, b, c)
        return apply("fma", a, b, c) if a.type.scalar == "f32" else a * b + c

    def pow(self, a: Number, b: Number) -> Expr:
        return apply("pow", *self._alike(a, b))

    def convert(self, x: Expr, scalar: Scalar) -> Expr:
        """Keeps the value, if it fits; a bool is 0 or 1."""
        if x.type.scalar == scalar:
            return x
        if x.type.scalar == "bool":
            return self.select(x, self.constant(1, scalar), 0)
        if scalar == "bool":
            return x.ne(0)
        return apply("convert", x, result=scalar) if "f32" in (scalar, x.type.scalar) else x.bitcast(scalar)

    def bitcast(self, x: Expr, scalar: Scalar) -> Expr:
        return x.bitcast(scalar)

    def floor(self, x: Expr) -> Expr:
        return apply("floor", x)

    def ceil(self, x: Expr) -> Expr:
        return apply("ceil", x)

    def round(self, x: Expr) -> Expr:
        return apply("round", x)

    def sqrt(self, x: Expr) -> Expr:
        return apply("sqrt", x)

    def rsqrt(self, x: Expr) -> Expr:
        return apply("rsqrt", x)

    def exp(self, x: Expr) -> Expr:
        return apply("exp", x)

    def log(self, x: Expr) -> Expr:
        return apply("log", x)

    def sin(self, x: Expr) -> Expr:
        return apply("sin", x)

    def cos(self, x: Expr) -> Expr:
        return apply("cos", x)

    def tanh(self, x: Expr) -> Expr:
        return apply("tanh", x)

    def erf(self, x: Expr) -> Expr:
        return apply("erf", x)


def _most(count: int) -> int:
    return max(1, min(count.high, MAX_LENGTH)) if isinstance(count, Size) else count


def identifier(text: str) -> str:
    """Reduces any text, such as a name from a model file, to a short C identifier."""
    name = re.sub("[^A-Za-z0-9]+", "_", text)[:48].strip("_")
    return name if name[:1].isalpha() else f"t{name}"
