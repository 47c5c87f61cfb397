"""If, Loop and Scan, and the sequences and optionals that go through them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tileweld.dtypes import BOOL, FLOAT32, INT64
from tileweld.errors import GraphError, LimitError
from tileweld.frontends.onnx.network import Network
from tileweld.frontends.onnx.node import Node, OnnxValue, Result, Typed, converts
from tileweld.frontends.onnx.types import numpy_type
from tileweld.graph import ops
from tileweld.graph.ops import stepping
from tileweld.graph.ops.call import apply, axis_of, integer, integers
from tileweld.graph.ops.loops import step_of
from tileweld.graph.primitives import Input
from tileweld.graph.sizes import bounds
from tileweld.graph.tensor import Array, Tensor

MAX_ITERATIONS = 100_000


def _run(node: Node, body: Network, arguments: Sequence[OnnxValue], results: int = 0) -> list[OnnxValue]:
    if len(arguments) != len(body.inputs) or len(body.outputs) < results:
        raise GraphError(f"its subgraph must take {len(arguments)} inputs, and give at least {results} outputs")
    outside = {name: value for name, value in zip(node.info.inputs, node.values, strict=True) if value is not None}
    return node.call(body, {n: outside[n] for n in body.captured} | dict(zip(body.inputs, arguments, strict=True)))


def _own(node: Node, body: Network) -> list[OnnxValue | None]:
    return node.values[: len(node.values) - len(body.captured)]


@converts("If", by_value=(0,))
def _if(node: Node, *, then_branch: Network, else_branch: Network) -> list[OnnxValue]:
    return _run(node, then_branch if node.scalar(0) else else_branch, [])


def _stacked(node: Node, steps: Sequence[OnnxValue], like: Any, axis: int = 0) -> Result:
    if not steps:
        return np.zeros((0, *(size if isinstance(size, int) else 0 for size in like.shape or ())), like.dtype)
    if len({value.shape for value in steps}) > 1:
        raise GraphError(f"the shape of {like.name!r} changes between iterations")
    if all(value.array is not None or value.resident is not None for value in steps):
        return np.stack([value.on_host() for value in steps], axis)
    node.on_host = False
    return Typed(ops.stack([node.graph.tensor_of(value) for value in steps], axis), steps[0].dtype)


@converts("Loop", by_value=(0, 1), on_host=True)
def _loop(node: Node, *, body: Network) -> list[Result]:
    carried = [node.value(at) for at in range(2, len(_own(node, body)))]
    # Without a condition among its inputs, that of the body is ignored.
    count, going, conditional = node.scalar(0, np.inf), node.scalar(1, True), node.has(1)
    endless = LimitError(f"it doesn't end within {MAX_ITERATIONS:,} iterations. Check its condition and its inputs")
    if count > MAX_ITERATIONS and not conditional:
        raise endless
    scanned: list[list[OnnxValue]] = [[] for _ in body.outputs[1 + len(carried) :]]
    for step in itertools.count():
        if step >= count or not going:
            break
        if step == MAX_ITERATIONS:
            raise endless
        state = [OnnxValue(INT64, np.array(step, INT64)), OnnxValue(BOOL, np.array(True)), *carried]
        condition, *results = _run(node, body, state, 1 + len(carried))
        going, carried = not conditional or condition.on_host().all(), results[: len(carried)]
        for steps, value in zip(scanned, results[len(carried) :], strict=True):
            steps.append(value)
    names = body.outputs[1 + len(carried) :]
    return [*carried, *(_stacked(node, s, body.declared[name]) for s, name in zip(scanned, names, strict=True))]


@converts("Scan", lacks=lambda info: ["the batch axis of opset 8"] * (info.opset < 9))
def _scan(
    node: Node,
    *,
    body: Network,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Result]:
    given, count = [node.value(at) for at in range(len(_own(node, body)))], integer(num_scan_inputs, "its count", 1)
    carried, names = given[:-count], body.outputs[len(given) - count :]
    sources = list(
        zip(
            given[-count:],
            integers(scan_input_axes or 0, "scan_input_axes", count),
            integers(scan_input_directions or 0, "scan_input_directions", count),
            strict=True,
        )
    )
    lengths = {value.shape[axis_of(value, axis)] for value, axis, _ in sources}  # type: ignore[arg-type]
    if len(lengths) != 1:
        raise GraphError(f"its inputs have different lengths: {sorted(lengths)}")
    lines = [(value.dtype, _leading(node, value, axis)[:: -1 if back else 1]) for value, axis, back in sources]
    axes, backs = (integers(a or 0, "a list", len(names)) for a in (scan_output_axes, scan_output_directions))
    if looped := _as_loop(node, body, carried, lines):
        last, outputs = looped
        placed = zip(outputs, axes, backs, strict=True)
        return [*last, *(replace(y, tensor=_placed(y.tensor, axis, back)) for y, axis, back in placed)]
    scanned: list[list[OnnxValue]] = [[] for _ in names]
    for step in range(lengths.pop()):
        items = [
            OnnxValue(dtype, None, step_of(x, step)) if isinstance(x, Tensor) else OnnxValue(dtype, np.asarray(x[step]))
            for dtype, x in lines
        ]
        results = _run(node, body, carried + items, len(carried))
        carried = results[: len(carried)]
        for steps, value in zip(scanned, results[len(carried) :], strict=True):
            steps.append(value)
    rows = zip(scanned, names, axes, backs, strict=True)
    return [*carried, *(_stacked(node, s[:: -1 if back else 1], body.declared[n], axis) for s, n, axis, back in rows)]


def _as_loop(
    node: Node, body: Network, carried: Sequence[OnnxValue], lines: Sequence[tuple[np.dtype, Array | Tensor]]
) -> tuple[list[Typed], list[Typed]] | None:
    """A Scan's last states and its outputs, unless its steps must be unrolled."""
    tensors = [x for _, x in lines if isinstance(x, Tensor)]
    if len(tensors) < len(lines) or body.needs_host or any(value.items is not None for value in carried):
        return None
    if bounds(steps := tensors[0].shape[0])[1] <= 1 or any(value.dtype != FLOAT32 for value in carried):
        return None
    initial, draws = [*map(node.graph.tensor_of, carried)], node.graph.draws.total()
    states = [apply(Input("state", x.shape, x.dtype)) for x in initial]
    items = {apply(Input("item", x.shape[1:], x.dtype)): x for x in tensors}
    types = [FLOAT32] * len(states) + [dtype for dtype, _ in lines]
    arguments = [OnnxValue(dtype, None, x) for dtype, x in zip(types, (*states, *items), strict=True)]
    try:
        results = _run(node, body, arguments, len(states))
        made = [*map(node.graph.tensor_of, results)]
        if node.graph.draws.total() > draws:
            return None
        last, outputs = stepping.scanned(
            steps, [*map(stepping.State, states, initial, made)], items, made[len(states) :]
        )
    except (stepping.NoLoop, GraphError, RecursionError):  # If the model is at fault, unrolling says so.
        return None
    typed = [Typed(x, value.dtype) for x, value in zip(last + outputs, results, strict=True)]
    return typed[: len(last)], typed[len(last) :]


def _placed(steps: Tensor, axis: int, backwards: int) -> Tensor:
    """Moves the first axis."""
    order = [*range(1, steps.ndim)]
    order.insert(axis_of(steps, axis), 0)
    return ops.permute(steps[::-1] if backwards else steps, order)


def _leading(node: Node, value: OnnxValue, axis: int) -> Array | Tensor:
    if value.array is not None or value.resident is not None:
        return np.moveaxis(value.on_host(), axis, 0)
    x = node.graph.tensor_of(value)
    return ops.permute(x, [axis, *(at for at in range(x.ndim) if at != axis % x.ndim)])


def _items(node: Node) -> tuple[OnnxValue, ...]:
    if (items := node.value(0).items) is None:
        raise GraphError(f"{node.value(0).name!r} must be a sequence")
    return items


def _position(node: Node, at: int, default: int, spare: int = 0) -> int:
    position, count = node.scalar(at, default), len(_items(node))
    if not -count <= position < count + spare:
        raise GraphError(f"position {position} is out of range for a sequence of {count}")
    return int(position + count * (position < 0))


@converts("SequenceEmpty")
def _empty(node: Node, *, dtype: int = 1) -> OnnxValue:
    return OnnxValue(numpy_type(dtype), items=())


@converts("SequenceConstruct", "Optional", shared=("type",))
def _construct(node: Node, **_: Any) -> OnnxValue:
    return OnnxValue(node.wide_type or BOOL, items=tuple(filter(None, node.values)))


@converts("SequenceInsert", by_value=(2,), shuffles=True)
def _insert(node: Node) -> OnnxValue:
    items = _items(node)
    at = _position(node, 2, len(items), spare=1)
    new = node.value(1)
    return OnnxValue(new.dtype, items=(*items[:at], new, *items[at:]), is_input=node.value(0).is_input and new.is_input)


@converts("SequenceErase", by_value=(1,), shuffles=True)
def _erase(node: Node) -> OnnxValue:
    items, at = _items(node), _position(node, 1, -1)
    return replace(node.value(0), items=items[:at] + items[at + 1 :])


@converts("SequenceAt", by_value=(1,), shuffles=True)
def _at(node: Node) -> OnnxValue:
    return _items(node)[_position(node, 1, 0)]


@converts("SequenceLength", unread=(0,), shuffles=True)
def _length(node: Node) -> Array:
    return np.array(len(_items(node)), INT64)


@converts("OptionalHasElement", unread=(0,))
def _has_element(node: Node) -> Array:
    return np.array(node.has(0) and node.value(0).items != ())


@converts("OptionalGetElement")
def _get_element(node: Node) -> OnnxValue:
    return node.value(0) if node.value(0).items is None else _items(node)[_position(node, 1, 0)]


@converts("SequenceMap")
def _map(node: Node, *, body: Network) -> list[OnnxValue]:
    given, count = [node.value(at) for at in range(len(_own(node, body)))], len(_items(node))
    if any(value.items is not None and len(value.items) != count for value in given):
        raise GraphError("its sequences have different lengths")
    rows = [_run(node, body, [v if v.items is None else v.items[at] for v in given]) for at in range(count)]
    return [
        OnnxValue(body.declared[name].dtype, items=tuple(r[at] for r in rows)) for at, name in enumerate(body.outputs)
    ]


@converts("SplitToSequence", by_value=(1,))
def _split(node: Node, *, axis: int = 0, keepdims: int = 1) -> OnnxValue:
    x, dtype = node[0], node.value(0).dtype
    axis = axis_of(x, axis)
    extent = x.shape[axis]
    if node.has(1) and node.array(1).ndim:
        if sum(sizes := integers(node.integers(1), "a size", least=0)) != extent:
            raise GraphError(f"the sizes {sizes} don't add up to axis {axis} of {x}")
        cuts = list(itertools.accumulate(sizes))[:-1]
    else:
        cuts = list(range(0, extent, integer(node.scalar(1, 1), "the size", least=1)))[1:]
    parts = ops.split(x, cuts, axis) if extent or cuts else []
    if not keepdims and not node.has(1):
        parts = [ops.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]
    return OnnxValue(dtype, items=tuple(parts))


@converts("ConcatFromSequence")
def _concat(node: Node, *, axis: int, new_axis: int = 0) -> Typed:
    if not (items := _items(node)):
        raise GraphError("its sequence is empty")
    return Typed((ops.stack if new_axis else ops.concat)([*map(node.tensor_of, items)], axis), items[0].dtype)
