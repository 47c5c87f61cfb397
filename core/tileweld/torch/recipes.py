"""What is recorded for one call of an operator. It is worked out once for each set of shapes, strides and numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

from tileweld.dtypes import INT32, INT64, carrier
from tileweld.errors import GraphError, TileweldError
from tileweld.frontends.torch.arrays import type_of
from tileweld.frontends.torch.converters.elementwise import COMPARISONS
from tileweld.frontends.torch.converters.shapes import permuted
from tileweld.frontends.torch.reader import arguments_of, name_of
from tileweld.frontends.torch.steps import Ref, Step
from tileweld.graph import ops
from tileweld.graph.ops.call import acting_as, apply, constant
from tileweld.graph.primitives import Input, Require
from tileweld.graph.tensor import Origin, Scope, Shape, Tensor, ancestors
from tileweld.torch import views
from tileweld.torch.storage import CHANNELS_LAST, Layout, cell_of, check_fits, layout_of
from tileweld.torch.views import View, memory_order, view_of

#: Their converters take a tensor for any number, so one that changes can become an input.
_TAKE_ANY_SCALAR = {
    *[
        "add",
        "sub",
        "mul",
        "div",
        "pow",
        "clamp",
        "fmod",
        "remainder",
        "floor_divide",
        "full",
        "scalar_tensor",
        "copysign",
        "lerp",
        "addcmul",
        "addcdiv",
    ],
    *(f"bitwise_{kind}" for kind in ("and", "or", "xor")),
    *COMPARISONS,
}
#: Which of its tensors holds an operator's weights.
_WEIGHTS = {"embedding": 0, "linear": 1, "convolution": 1, "conv2d": 1, "mm": 1, "addmm": 2, "lstm": 3, "gru": 2}
_CONVOLUTIONS = ("convolution", "conv2d")


class Strided(NamedTuple):
    """A tensor, without its storage."""

    dtype: torch.dtype
    shape: Shape
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(x: torch.Tensor) -> Strided:
        return Strided(x.dtype, tuple(x.shape), x.stride(), int(x.storage_offset()))

    def check_within(self, layout: Layout) -> None:
        last = self.offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        if (last + 1) * self.dtype.itemsize > layout.nbytes:
            raise RuntimeError(f"A tensor of shape {self.shape} reaches past the {layout.nbytes} bytes of its storage")


class Operand(NamedTuple):
    #: As the device holds it.
    dtype: np.dtype
    #: None for a tensor with no elements, which reads no value. Its numbers are its shape.
    view: View | None
    #: That of its value, or else its own. One view may fit values of several ranks, but one compiled graph doesn't.
    rank: int
    packing: tuple[int, ...] | None = None
    #: For a block format, what `decode_blocks` takes after the words.
    blocks: tuple[str, Shape, np.dtype] | None = None

    def unpacked(self, value: Tensor) -> Tensor:
        if self.blocks:
            return ops.decode_blocks(value, *self.blocks)
        return value if self.packing is None else permuted(value, views.inverse(self.packing))

    def read(self, values: Iterator[Tensor], sizes: Iterator[Any]) -> Tensor:
        if self.view is None:
            return ops.broadcast_to(constant(0, carrier(self.dtype)), [next(sizes) for _ in range(self.rank)])
        return views.read(self.view, self.unpacked(next(values)), sizes)


@dataclass(frozen=True, eq=False)
class Form:
    """All of a call but its numbers. Equal forms are one object."""

    #: Its arguments refer to the operands, and then to sizes and scalars, as "x0", "n0" and "c0".
    step: Step
    operands: tuple[Operand, ...]
    #: For each result, its axes in the order of memory. None if it has no elements, and so no value.
    orders: tuple[tuple[int, ...] | None, ...]
    #: How many values it reads, and how many sizes and scalars it has.
    counts: tuple[int, int, int]
    #: Whether it gives its first operand's value, with its second written to that one's elements.
    writes: bool = False
    #: That of a parameter that it multiplies by. Another shape is another model, and no size that has changed.
    weights_shape: Shape = ()

    def apply(
        self, name: str, values: Sequence[Tensor], sizes: Sequence[Any], scalars: Sequence[Any], used: Sequence[bool]
    ) -> list[Tensor | None]:
        """`used` has an answer for each result that has a value. It gives those values."""
        given, numbers = iter(values), iter(sizes)
        if self.writes:
            target, source = self.operands
            assert target.view is not None
            base = target.unpacked(next(given))
            return [views.write(target.view, base, self.step.cast(source.read(given, numbers)), numbers)]
        scope = {f"x{at}": operand.read(given, numbers) for at, operand in enumerate(self.operands)}
        scope |= {f"n{at}": size for at, size in enumerate(numbers)} | {f"c{at}": x for at, x in enumerate(scalars)}
        wanted = iter(used)
        is_used = [order is not None and next(wanted) for order in self.orders]
        dtypes = tuple(dtype if each else None for dtype, each in zip(self.step.dtypes, is_used, strict=True))
        made = replace(self.step, name=name, dtypes=dtypes).run(scope)
        made = made if isinstance(made, list) else [made]
        pairs = enumerate(zip(self.orders, is_used, strict=True))
        return [permuted(made[at], order) if each else None for at, (order, each) in pairs if order is not None]


class Result(NamedTuple):
    """What `new_tensor` takes, but for a layout in place of the value."""

    layout: Layout
    nbytes: int
    dtype: torch.dtype
    shape: Shape
    strides: tuple[int, ...]

    @staticmethod
    def like(x: torch.Tensor) -> Result:
        """Dense, in the order of x's memory."""
        shape, order, strides = tuple(x.shape), memory_order(x.shape, x.stride()), list(x.stride())
        layout = layout_of(x.dtype, [shape[axis] for axis in order])
        if not _is_dense(x, order):
            for at, axis in enumerate(order):
                strides[axis] = math.prod(shape[later] for later in order[at + 1 :])
        check_fits(layout.nbytes)
        return Result(layout, layout.nbytes, x.dtype, shape, tuple(strides))

    def with_channels_last(self) -> Result:
        """Where PyTorch has a batch of images with the channels first, the device holds it as its kernels like."""
        is_plain = len(self.shape) == 4 and memory_order(self.shape, self.strides) == (0, 1, 2, 3)
        if not is_plain or self.shape[1] < 2 or math.prod(self.shape[2:]) < 2 or not self.nbytes:
            return self
        return self._replace(layout=layout_of(self.dtype, self.shape, CHANNELS_LAST))


def _has_channels_last(x: torch.Tensor) -> bool:
    layout = cell_of(x).value.layout
    return layout.packing is not None and x.shape[1:2] == layout.shape[1:2] and x.ndim == 4


def _is_dense(x: torch.Tensor, order: Sequence[int]) -> bool:
    size = 1
    for axis in reversed(order):
        if x.shape[axis] != 1 and x.stride(axis) != size:
            return False
        size *= x.shape[axis]
    return True


@dataclass(frozen=True, eq=False)
class Recipe:
    form: Form
    sizes: tuple[int, ...]
    #: A float is its `hex`, which tells -0.0 from 0.0, and is equal to itself for NaN.
    scalars: tuple[int | str, ...]
    results: tuple[Result, ...]
    #: The call, with a `Strided` for each tensor, to repeat it on the CPU.
    call: tuple[OpOverload, Any, Any]
    #: Whether a run may find that its operands' values are wrong.
    checks: bool
    #: Which of its values is a matrix of weights, if any may be.
    weights: int | None


def scalar_of(spelled: int | str) -> int | float:
    return float.fromhex(spelled) if isinstance(spelled, str) else spelled


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """For an argument, or each in a list. A closure that called itself would be a cycle, and keep its tensors until the
    collector ran. They would be results meanwhile, so that no record was like the last."""
    is_list = isinstance(x, list | tuple) and type(x) is not Strided
    return [mapped(function, each) for each in x] if is_list else function(x)


def on_meta(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """PyTorch's own account of the results' shapes, strides and types."""

    def bare(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        return (
            [*map(bare, x)] if isinstance(x, list | tuple) else torch.device("meta") if type(x) is torch.device else x
        )

    made = op(*map(bare, args), **{name: bare(x) for name, x in kwargs.items() if name != "pin_memory"})
    if op.__name__.partition(".")[0] in _CONVOLUTIONS and made.ndim == args[0].ndim == args[1].ndim:
        # Real kernels follow an operand that has the channels last.
        for layout in {suggest_memory_format(bare(x)) for x in args[:2]} - {torch.contiguous_format}:
            return torch.empty_like(made, memory_format=layout)
    return made


def operand_of(x: torch.Tensor) -> tuple[Operand, list[int]]:
    dtype, layout = type_of(x.dtype), cell_of(x).value.layout
    assert dtype is not None
    if not x.numel():
        return Operand(dtype, None, x.ndim), [*x.shape]
    (strided := Strided.of(x)).check_within(layout)
    view, sizes = view_of(layout.shape, *strided[1:])
    if layout.format:
        return Operand(INT32, view, len(layout.shape), blocks=(layout.format, layout.shape, dtype)), sizes
    return Operand(dtype, view, len(layout.shape), layout.packing), sizes


def _is_a_parameter(x: torch.Tensor) -> bool:
    return isinstance(x if x._base is None else x._base, torch.nn.Parameter)


def _is_a_size(kind: Any) -> bool:
    return _is_a_size(kind.getElementType()) if hasattr(kind, "getElementType") else isinstance(kind, torch.SymIntType)


def recipe_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], made: Any) -> Recipe:
    """`made` is from `on_meta`. It raises a TileweldError if the converter doesn't take the call."""
    name, tensors, sizes, scalars = name_of(op), list[torch.Tensor](), list[int](), list[int | str]()
    kind = name.partition(".")[0]

    def template(formal: Any, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            tensors.append(x)
            return Ref(f"x{len(tensors) - 1}")
        if type(x) is int and (kind == "arange" or _is_a_size(formal.real_type)):
            sizes.append(x)
            return Ref(f"n{len(sizes) - 1}")
        # As an input, a float has 32 bits, which are too few where it is cast to an integer.
        fits = abs(x) < 2**63 if type(x) is int else type(x) is float and step_type.kind not in "iub"
        if fits and kind in _TAKE_ANY_SCALAR:
            scalars.append(x.hex() if type(x) is float else x)
            return Ref(f"c{len(scalars) - 1}")
        return x

    made = made if isinstance(made, list | tuple) else [made]
    dtypes = tuple(type_of(x.dtype) for x in made)
    dtype = type_of(torch.result_type(*args[:2])) if kind in COMPARISONS else dtypes[0]
    step_type = INT64 if dtype is None else dtype
    templates = arguments_of(op, args, kwargs, lambda formal, x: mapped(functools.partial(template, formal), x))
    step = Step("", name, *templates, dtypes, step_type)
    described = [*map(operand_of, tensors)]
    operands = tuple(operand for operand, _ in described)
    sizes[:0] = (size for _, own in described for size in own)
    is_image = kind in _CONVOLUTIONS or any(map(_has_channels_last, tensors))
    results = tuple(Result.like(x).with_channels_last() if is_image else Result.like(x) for x in made)
    orders = tuple(
        (result.layout.packing or memory_order(x.shape, x.stride())) if x.numel() else None
        for x, result in zip(made, results, strict=True)
    )
    layouts = [cell_of(x).value.layout for x in tensors if x.numel()]
    weights = _WEIGHTS.get(kind) if len(layouts) == len(tensors) else None
    fixed = layouts[weights].shape if weights is not None and _is_a_parameter(tensors[weights]) else ()
    form = Form(step, operands, orders, (len(layouts), len(sizes), len(scalars)), weights_shape=fixed)
    form, checks = _tried(form, layouts, sizes, scalars, results)
    return Recipe(form, tuple(sizes), tuple(scalars), results, call_of(op, args, kwargs), checks, weights)


def recipe_to_write(target: torch.Tensor, source: torch.Tensor) -> Recipe:
    """Its one result is the new value of the target's storage."""
    (written, own), (read, sizes) = operand_of(target), operand_of(source)
    layouts = [cell_of(x).value.layout for x in (target, source)]
    layout, sizes = layout_of(layouts[0].dtype, layouts[0].shape), sizes + own
    dtype = written.blocks[2] if written.blocks else written.dtype
    step = Step("", "copy.default", (), {}, (dtype,), dtype)
    results = (Result(layout, layout.nbytes, layout.dtype, (), ()),)
    form, _ = _tried(Form(step, (written, read), ((),), (2, len(sizes), 0), writes=True), layouts, sizes, (), results)
    return Recipe(
        form, tuple(sizes), (), results, call_of(torch.ops.aten.copy_.default, (target, source), {}), False, None
    )


def call_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[OpOverload, Any, Any]:
    def bare(x: Any) -> Any:
        return Strided.of(x) if isinstance(x, torch.Tensor) else [*map(bare, x)] if isinstance(x, list | tuple) else x

    return op, bare(args), {name: bare(x) for name, x in kwargs.items()}


#: By its fields: a form that has converted, and whether it has checks.
_forms: dict[Any, tuple[Form, bool]] = {}


def _tried(
    form: Form, layouts: Sequence[Layout], sizes: Sequence[int], scalars: Sequence[int | str], results: Sequence[Result]
) -> tuple[Form, bool]:
    """Converts a new form alone, for its first result."""
    step = form.step
    call = step.operator, repr((step.args, step.kwargs)), step.dtypes, step.dtype, *map(type, scalars)
    if (key := (call, form.operands, form.orders, form.counts, form.writes, form.weights_shape)) in _forms:
        return _forms[key]
    shapes = [each.layout.packed_shape for each in results if each.nbytes]
    try:
        with acting_as(Origin(form.step.kind, Scope()), "\0"):
            held = (carrier(operand.dtype) for operand in form.operands if operand.view is not None)
            ports = [(layout.packed_shape, dtype) for layout, dtype in zip(layouts, held, strict=True)]
            values = [apply(Input(str(at), *port)) for at, port in enumerate(ports)]
            used = [not at for at in range(len(shapes))]
            first = form.apply("", values, sizes, [*map(scalar_of, scalars)], used)[:1] if shapes else []
    except TileweldError as error:
        raise GraphError(str(error).removeprefix("\0: ")) from None
    made = [x for x in first if x is not None]
    if made and made[0].shape != shapes[0]:
        raise GraphError(f"the result has shape {results[0].shape}")
    return _forms.setdefault(key, (form, any(isinstance(x.op, Require) for x in ancestors(made))))
