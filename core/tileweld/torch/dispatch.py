"""Decides how an operator runs, once for each set of shapes, strides and numbers. The first of these that applies:

1. Operands that are on the CPU, or whose storage holds another type, are brought in line.
2. One that writes is its functional twin and a copy.
3. In a type that kernels lack, PyTorch computes it on the host.
4. With a converter, it is recorded.
5. A composition of Tileweld's, or else a decomposition of PyTorch's, spells it out in other operators.
6. PyTorch computes it on the CPU, as a fallback.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from tileweld.errors import GraphError, TileweldError
from tileweld.frontends.torch.composed.table import decomposes
from tileweld.frontends.torch.converters import CONVERTERS
from tileweld.frontends.torch.decompositions import decompositions
from tileweld.frontends.torch.reader import name_of
from tileweld.torch import copies, replays, twins
from tileweld.torch.autocast import AUTOCAST
from tileweld.torch.fallback import on_cpu, tensors_in
from tileweld.torch.recipes import Recipe, Result, mapped, on_meta, recipe_of
from tileweld.torch.record import record
from tileweld.torch.resizing import Resizing
from tileweld.torch.settings import NAME, lock
from tileweld.torch.storage import Value, cell_of, is_ours, kernels_lack, maker, new_tensor
from tileweld.torch.turns import turns

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
#: It takes a call, and the values of its tensors that have elements.
Route = Callable[[Args, Kwargs, list[Value]], Any]

#: Tileweld's own ways to spell out an operator. One may return NotImplemented.
COMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}
#: The same, for calls whose shapes and types PyTorch has accepted.
SPELLINGS: dict[OpOverload, Callable[..., Any]] = {}
#: The same, for calls with complex operands or results.
COMPLEX: dict[OpOverload, Callable[..., Any]] = {}
#: PyTorch lets these take their indices from the CPU.
_TAKE_CPU_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put")
_EXACT_ON_HOST = (torch.float64, torch.complex128)
_MOST_ROUTES = 2048
_default_dtype = torch.get_default_dtype


composes = functools.partial(decomposes, table=COMPOSITIONS)
spells = functools.partial(decomposes, table=SPELLINGS)


def describe(given: Iterable[Any], key: list[Any], values: list[Value]) -> None:
    for x in given:
        if isinstance(x, Tensor):
            shape = x.shape
            try:
                value = x.untyped_storage().cell.value
            except AttributeError:
                key += shape, x.dtype, x.device
                continue
            key += shape, x.stride(), x.storage_offset(), x.dtype, value.layout
            if 0 not in shape:
                values.append(value)
        elif (kind := type(x)) is list or kind is tuple:
            key.append(len(x))
            describe(x, key, values)
        else:
            # Python takes 1, 1.0 and True for one key, and 0.0 and -0.0 too.
            key += kind, x.hex() if kind is float else repr(x) if kind is complex else kind is torch._C.Generator or x


@functools.cache
def kernel_of(op: OpOverload) -> Callable[..., Any]:
    routes: dict[Any, Route] = {}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [_default_dtype(), *kwargs]
        values: list[Value] = []
        turns.take()
        with lock:
            describe(args, key, values)
            if kwargs:
                describe(kwargs.values(), key, values)
            if (route := routes.get(whole := tuple(key))) is None:
                if len(routes) > _MOST_ROUTES:
                    routes.clear()
                route = routes[whole] = _route(op, args, kwargs)
            return route(args, kwargs, values)

    return kernel


def has_converter(op: OpOverload) -> bool:
    return name_of(op) in CONVERTERS


def _spelling_of(op: OpOverload) -> Callable[..., Any] | None:
    return COMPOSITIONS.get(op) or SPELLINGS.get(op) or decompositions().get(op) or decomposition_table.get(op)


def is_computed_here(op: OpOverload) -> bool:
    """Otherwise PyTorch may compute it by way of its twin that writes."""
    return has_converter(op) or op in COMPOSITIONS or op in COMPLEX or op in _registered


#: Those whose functional form PyTorch hands over whole.
_registered: set[OpOverload] = set()
register = _registered.add


def _route(op: OpOverload, args: Args, kwargs: Kwargs) -> Route:
    tensors = [*tensors_in([*args, *kwargs.values()])]
    if numbers := _numbers_for_tensors(op, args):
        return functools.partial(_with_numbers_as_tensors, op, numbers)
    if not all(map(is_ours, tensors)) or any(_is_narrowed(x, tensors) for x in tensors):
        return functools.partial(_with_operands_here, op)
    if any(cell_of(x).value.layout.dtype != x.dtype.to_real() for x in tensors if x.numel()):
        return functools.partial(_with_storages_retyped, op)
    if op not in COMPOSITIONS and (twin := twins.twin_of(op)) and _may_compute(twin.op):
        functional = kernel_of(twin.op)
        direct = None if twin.outs else _in_place(_route(twin.op, args, kwargs), args[0])
        return direct or (lambda args, kwargs, _: twins.through(twin, functional, args, kwargs))

    if _is_refused(op, args):
        return functools.partial(_on_cpu, op, "")
    if (alike := _likeness(op, args, kwargs)) in _alike:
        return _recorded(_with_floats(_alike[alike], args, kwargs), True)
    sizeless = _sizeless(op, args, kwargs, resizing := Resizing(op, args, kwargs, tensors))
    if sizeless in _alike and (resized := resizing.like(_alike[sizeless])):
        return _recorded(resized, True)
    try:
        made = on_meta(op, args, kwargs) if not op._schema.is_mutable else []
    except Exception as error:  # Its results depend on data, or the call is wrong, which the CPU will say best.
        made = [] if isinstance(error, NotImplementedError) and op in _registered and not has_converter(op) else None
    dtypes = {x.dtype for x in (*tensors, *tensors_in(made))}
    draws = op in COMPOSITIONS and torch.Tag.nondeterministic_seeded in op.tags  # Every type has the same generator.
    if (lacking := {*filter(kernels_lack, dtypes)}) and not draws:
        is_exact = not lacking.isdisjoint(_EXACT_ON_HOST) or op is torch.ops.aten._to_copy.default
        return functools.partial(_on_cpu, op, None if is_exact else f"it has {min(map(str, lacking))}")
    why, spelling = "", COMPOSITIONS.get(op) if made is None or has_converter(op) else _spelling_of(op)
    if any(dtype.is_complex for dtype in dtypes):
        why, spelling = "it has complex numbers", spelling if made is None else COMPLEX.get(op, spelling)
    elif has_converter(op) and made is not None:
        try:
            recipe = recipe_of(op, args, kwargs, made)
            _remember(alike, recipe)
            if sizeless and resizing.agrees_with(recipe):
                _remember(sizeless, recipe)
            return _recorded(recipe, isinstance(made, Tensor))
        except GraphError as error:
            why = str(error)
    return functools.partial(_on_cpu, op, why) if spelling is None else _Spelled(op, spelling, why, made)


def _is_refused(op: OpOverload, args: Args) -> bool:
    """Whether it is a wrong call that PyTorch's meta kernels let pass. The CPU's has the message."""
    if op is torch.ops.aten.pow.Tensor_Scalar:
        return type(args[1]) is int and args[1] < 0 and not (args[0].is_floating_point() or args[0].is_complex())
    is_difference = op.__name__.partition(".")[0] in ("sub", "rsub")
    return is_difference and any(type(x) is bool or getattr(x, "dtype", None) is torch.bool for x in args[:2])


#: An optimizer calls these with other floats in each step.
_SCALING = {"add", "sub", "mul", "div", "lerp", "addcmul", "addcdiv"}
_alike: dict[Any, Recipe] = {}


def _likeness(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """A key for the calls whose recipes differ only in their one float. None for any other call."""
    given = [*args, *kwargs.values()]
    floats = [x for x in given if type(x) is float]
    if op.__name__.partition(".")[0] not in _SCALING or len(floats) != 1:
        return None
    if not all(x.is_floating_point() for x in tensors_in(given)):
        return None
    key = [op, *kwargs]
    describe([float if type(x) is float else x for x in given], key, [])
    return tuple(key)


def _sizeless(op: OpOverload, args: Args, kwargs: Kwargs, resizing: Resizing) -> Any:
    """A key for the calls whose recipes differ only in their sizes. None for any other call."""
    if not resizing.operands:
        return None
    key = [_default_dtype(), resizing.operands, op, *kwargs]
    describe(mapped(lambda x: Tensor if isinstance(x, Tensor) else x, [*args, *kwargs.values()]), key, [])
    return tuple(key)


def _remember(likeness: Any, recipe: Recipe) -> None:
    if len(_alike) > _MOST_ROUTES:
        _alike.clear()
    if likeness is not None:
        _alike[likeness] = recipe


def _with_floats(recipe: Recipe, args: Args, kwargs: Kwargs) -> Recipe:
    (number,) = (x for x in (*args, *kwargs.values()) if type(x) is float)

    def swapped(x: Any) -> Any:
        return number if type(x) is float else x

    op, old_args, old_kwargs = recipe.call
    call = op, [*map(swapped, old_args)], {name: swapped(x) for name, x in old_kwargs.items()}
    return replace(recipe, scalars=tuple(number.hex() if type(x) is str else x for x in recipe.scalars), call=call)


def _may_compute(functional: OpOverload) -> bool:
    return is_computed_here(functional) or _spelling_of(functional) is not None


def _recorded(recipe: Recipe, is_single: bool) -> Route:
    if not any(result.nbytes for result in recipe.results):

        def nothing(*_: Any) -> Any:
            made = [new_tensor(Value(result.layout), *result[1:]) for result in recipe.results]
            return made[0] if is_single else tuple(made)

        return nothing
    layouts, makers = [result.layout for result in recipe.results], [maker(*result[1:]) for result in recipe.results]

    def several(args: Args, kwargs: Kwargs, values: list[Value]) -> tuple[Tensor, ...]:
        record.add(recipe, values, results := [*map(Value, layouts)])
        return tuple(map(operator.call, makers, results))

    if not is_single:
        return several
    layout, make = layouts[0], makers[0]

    def single(args: Args, kwargs: Kwargs, values: list[Value]) -> Tensor:
        record.add(recipe, values, (value := Value(layout),))
        return make(value)

    single.recipe = recipe  # type: ignore[attr-defined]
    return single


def _in_place(functional: Route, target: Tensor) -> Route | None:
    """Where its result is the target's whole new value, that needs no tensor of its own."""
    recipe: Recipe | None = getattr(functional, "recipe", None)
    if recipe is None or recipe.results[0][1:] != Result.like(target)[1:] or not copies.is_whole(target):
        return None
    layout = recipe.results[0].layout

    def in_place(args: Args, kwargs: Kwargs, values: list[Value]) -> Tensor:
        record.add(recipe, values, (value := Value(layout),))
        cell_of(args[0]).value = value
        return args[0]

    return in_place


def _on_cpu(op: OpOverload, why: str | None, args: Args, kwargs: Kwargs, values: list[Value]) -> Any:
    return on_cpu(op, args, kwargs, why)


class _Spelled:
    def __init__(self, op: OpOverload, spelling: Callable[..., Any], why: str, made: Any) -> None:
        self._op, self._spelling, self._why = op, spelling, why
        #: The strides that PyTorch's own kernel gives, which code after it may count on.
        self._like = made if isinstance(made, Tensor) else None
        self._is_running = False
        self._replay: replays.Spelling | None = None
        self._may_replay = not op._schema.is_mutable and torch.Tag.nondeterministic_seeded not in op.tags

    def __call__(self, args: Args, kwargs: Kwargs, values: list[Value]) -> Any:
        tensors = [x for x in tensors_in([*args, *kwargs.values()]) if x.numel()]
        # A few operators get their operands with lazy signs, and a route's key doesn't have those.
        if not self._may_replay or any(x.is_conj() or x.is_neg() for x in tensors):
            return self._spell(args, kwargs)
        if self._replay is not None and self._replay.serves(values):
            return self._replay(tensors, values)
        result, self._replay = replays.observed(lambda: self._spell(args, kwargs), tensors, values)
        return result

    def _spell(self, args: Args, kwargs: Kwargs) -> Any:
        if self._is_running:  # The decomposition has come round to the same call.
            return on_cpu(self._op, args, kwargs, self._why)
        self._is_running = True
        try:
            with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):  # That has had its say on the whole operator.
                result = self._spelling(*args, **kwargs)
        except (TileweldError, MemoryError):
            raise
        except Exception:  # PyTorch's kernel takes more than its decomposition, or has the better message.
            result = NotImplemented
        finally:
            self._is_running = False
        if result is NotImplemented:
            return on_cpu(self._op, args, kwargs, self._why)
        return result if self._op._schema.is_mutable else self._owned(result, args, kwargs)

    def _owned(self, result: Any, args: Args, kwargs: Kwargs) -> Any:
        """A decomposition may give a view of an operand, or one tensor twice."""
        if (like := self._like) is not None:
            fresh = copies.empty_strided(like.shape, like.stride(), like.dtype)
            return copies.copy_(fresh, result) if result.shape == like.shape else result.clone()
        if isinstance(result, list | tuple):
            return (list if isinstance(result, list) else tuple)(self._owned(each, args, kwargs) for each in result)
        return result.clone() if isinstance(result, Tensor) else result


def _numbers_for_tensors(op: OpOverload, args: Args) -> list[int]:
    """PyTorch wraps a number for an operator on tensors, and unwraps it for Python. Few take it back like that."""
    if torch._C._should_allow_numbers_as_tensors(op.__name__.partition(".")[0]):
        return []
    pairs = enumerate(zip(op._schema.arguments, args, strict=False))
    return [at for at, (formal, x) in pairs if isinstance(x, int | float | complex) and str(formal.type) == "Tensor"]


def _with_numbers_as_tensors(op: OpOverload, numbers: list[int], args: Args, kwargs: Kwargs, _: list[Value]) -> Any:
    given, other = [*args], next(tensors_in([*args, *kwargs.values()]))
    for at in numbers:
        given[at] = torch.scalar_tensor(args[at], dtype=torch.result_type(other, args[at]), device=NAME)
    return kernel_of(op)(*given, **kwargs)


def _is_narrowed(x: Tensor, tensors: Sequence[Tensor]) -> bool:
    """Whether it is a float64 scalar that PyTorch would compute with in a narrower type."""
    others = [each for each in tensors if each.ndim]
    narrow = [each for each in others if each.dtype.is_floating_point and each.dtype != torch.float64]
    return x.dtype == torch.float64 and not x.ndim and bool(narrow) and all(y.dtype != x.dtype for y in others)


def _with_operands_here(op: OpOverload, args: Args, kwargs: Kwargs, values: list[Value]) -> Any:
    tensors, name = [*tensors_in([*args, *kwargs.values()])], op.__name__.partition(".")[0]
    written = [*tensors_in([args[0] if name.endswith("_") else None, kwargs.get("out")])]

    def here(x: Any) -> Any:
        if not isinstance(x, Tensor) or (is_ours(x) and not _is_narrowed(x, tensors)):
            return x
        is_index = name in _TAKE_CPU_INDICES and x is not args[0]
        if (x.ndim and not is_index) or not (x.is_cpu or is_ours(x)) or (x.is_cpu and any(x is y for y in written)):
            found = f"at least two devices, {NAME}:0 and {x.device}"
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}!")
        x = copies.to_host(x) if is_ours(x) else x
        return copies.to_device(x) if x.ndim else copies.sent_along(x.float() if _is_narrowed(x, tensors) else x)

    return kernel_of(op)(*mapped(here, args), **{key: mapped(here, x) for key, x in kwargs.items()})


def _with_storages_retyped(op: OpOverload, args: Args, kwargs: Kwargs, values: list[Value]) -> Any:
    """Two operands may show one storage as two types, so each that needs it gets a storage of its own."""

    def retyped(x: Any, is_written: bool = False) -> Any:
        if isinstance(x, list | tuple):
            return [retyped(each, is_written) for each in x]
        if not isinstance(x, Tensor) or not x.numel():
            return x
        value = copies.typed(x)
        if is_written:
            return x
        return new_tensor(value, value.layout.nbytes, x.dtype, (0,), (1,)).as_strided(
            x.shape, x.stride(), x.storage_offset()
        )

    formals = op._schema.arguments
    written = {formal.name for formal in formals if formal.alias_info and formal.alias_info.is_write}
    given = [retyped(x, formal.name in written) for formal, x in zip(formals, args, strict=False)]
    named = {name: retyped(x, name in written) for name, x in kwargs.items()}
    for x in tensors_in([*given, *named.values()]):
        copies.typed(x)
    return kernel_of(op)(*given, **named)
