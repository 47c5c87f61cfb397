"""Faults that users of similar systems have met, each as the smallest input that shows it, with its known result.

Constant data hides indexing faults, so those that use it run with distinct values too.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tileweld.conformance import mirror as m
from tileweld.conformance.case import Case
from tileweld.conformance.guard import GUARD_BYTES
from tileweld.conformance.result import Failure
from tileweld.conformance.switches import switched
from tileweld.conformance.trial import Trial
from tileweld.conformance.twins import Twin, TwinGraph, graph_case
from tileweld.graph import ops
from tileweld.graph.graph import Graph
from tileweld.graph.tensor import Array, Shape
from tileweld.model.programs import program_of

#: Makes an input of a shape and a type.
Source = Callable[[Shape, str], Twin]


def _floats(values: Any, *shape: int) -> Array:
    array = np.array(values, np.float32)
    return array.reshape(shape or array.shape)


def _tanh_overflow(g: TwinGraph) -> None:
    g.expect(m.apply("tanh", g.input(_floats([-100, 100]))), [-1, 1])
    g.output(m.apply("gelu_tanh", g.input(_floats([-14, 20.625]))))


def _non_finite_constant(g: TwinGraph) -> Twin:
    return m.apply("maximum", g.input((37,)) * 2, g.constant(_floats(-np.inf)))


def _shared_value(g: TwinGraph) -> None:
    y = m.conv2d(g.input(_floats([-1, 2], 1, 1, 2, 1)), g.constant(_floats(1, 1, 1, 1, 1)))
    g.expect(y, [[-1], [2]])
    g.expect(m.relu(y) + y, [[-1], [4]])


def _asymmetric_padding(g: TwinGraph, ones: Source) -> Twin:
    return m.conv2d(
        g.input(_floats(range(16), 1, 4, 4, 1)), ones((1, 3, 3, 1), "float32"), stride=2, padding="same_upper"
    )


def _five_channels(g: TwinGraph) -> None:
    values = _floats([1, 2, 3, 4, 5], 1, 1, 1, 5)
    g.expect(m.conv2d(g.input(values), g.constant(values)), 55)


def _inverse_permutation(g: TwinGraph) -> None:
    permuted = m.permute(g.input(_floats(range(24), 1, 2, 3, 4)), (0, 2, 3, 1))
    g.expect(permuted, _floats([(at, at + 12) for at in range(12)], 1, 3, 4, 2))


def _zero_point_sign(g: TwinGraph) -> None:
    a, b = g.input(np.array([[130, 126]], np.uint8)), g.input(np.array([[12], [7]], np.uint8))
    g.expect(m.matmul_integer(a, b, 128, 10), 10)


def _saturation(g: TwinGraph) -> None:
    product = m.matmul_integer(g.input(np.array([[100], [-100]], np.int8)), g.input(np.array([[3]], np.int8)))
    g.expect(m.requantize(product, g.constant(_floats(1)), g.constant(np.array(0, np.int8))), [[127], [-128]])


def _host_strides(g: TwinGraph) -> None:
    values = _floats([[0, 1], [0, 0]])
    g.expect(g.input(values) + g.input(np.asfortranarray(values)), [[0, 2], [0, 0]])


def _many_workgroups(trial: Trial, distinct: bool) -> None:
    """Twins of so many elements would take a gigabyte, so the values are ones that relu leaves as they are."""
    size = 20_000_003
    trial.needs(trial.capabilities.max_buffer_bytes > 4 * size + 2 * GUARD_BYTES, "buffers of 80 MB")
    values = (np.arange(size, dtype=np.uint32) * distinct + 0x3F800000).view(np.float32)
    graph = Graph()
    graph.output("y", ops.relu(graph.input("x", (size,))))
    with program_of(graph, device=trial.device, cache=False) as program:
        got = program.run({"x": values})["y"]
        right = got == values
        if not right.all():
            at = right.argmin()
            raise Failure(
                f"Element {at:,} of {size:,} is {got[at]}, and should be {values[at]}", program.kernels[0].source
            )
    trial.check("The output's end", got[-1000:], values[-1000:])


def _long_rows(trial: Trial, build: Callable[[TwinGraph, Source], list[Twin]], distinct: bool) -> None:
    """On a device that cuts loops short, and has no memory through which invocations could share a row."""
    modest = replace(switched(trial.capabilities, "minimal"), max_workgroup=min(256, trial.capabilities.max_workgroup))
    trial.device = trial.device.with_capabilities(
        replace(modest, max_iterations=min(modest.max_iterations or 65535, 65535))
    )
    g = TwinGraph(trial)
    g.output(*build(g, g.input if distinct else lambda shape, dtype: g.input(np.ones(shape, dtype))))
    g.run()


_LONG_ROWS: dict[str, Callable[[TwinGraph, Source], list[Twin]]] = {
    # Three sweeps of this row are 65,535 iterations, and their exits are three more.
    "loop_exit": lambda g, ones: [m.softmax(ones((2, 21845), "f4"))],
    "long_sum": lambda g, ones: [m.reduce("sum", ones((4_000_000,), "f4"), 0)],
    "long_softmax": lambda g, ones: [m.softmax(ones((2, 151936), "f4"))],
    "long_argmax": lambda g, ones: [m.argument("argmax", ones((2, 70001), "i1"), 1, last) for last in (False, True)],
    "long_columns": lambda g, ones: [m.reduce("max", ones((70001, 2, 3), "f4"), (0, 2))],
}


def _integer_mean(g: TwinGraph) -> None:
    g.expect(m.reduce("mean", g.input(np.full(3, 2**30, np.int32)), 0), 2**30)
    g.output(m.reduce("mean", g.input((2, 50_001), "int32"), 1))


#: The value that fills the inputs, the graph, and its result.
_FILLED: dict[str, tuple[float, Callable[[TwinGraph, Source], Twin], Any]] = {
    "operator/pitfall/narrow_accumulator": (
        2,
        lambda g, twos: m.reduce("mean", twos((1, 256, 256, 1), "float16"), (1, 2)),
        2,
    ),
    "operator/pitfall/asymmetric_padding": (1, _asymmetric_padding, [[[45], [39]], [[66], [50]]]),
    "operator/pitfall/odd_gemm": (1, lambda g, ones: m.matmul(ones((10, 64), "f4"), ones((64, 500), "f4")), 64),
    "fused/pitfall/operand_of_another_rank": (
        1,
        lambda g, ones: ones((1, 4, 2, 2), "f4") + g.input(_floats(range(16), 4, 2, 2)),
        _floats(range(1, 17), 4, 2, 2),
    ),
    "fused/pitfall/operand_widens_result": (
        1,
        lambda g, ones: m.matmul(ones((3, 3), "f4"), ones((3, 1), "f4")) + g.input(_floats([[0, 1, 2, 3]])),
        [3, 4, 5, 6],
    ),
    "fused/pitfall/too_many_buffers": (
        1,
        lambda g, ones: functools.reduce(operator.add, [ones((37,), "f4") for _ in range(40)]),
        40,
    ),
    "fused/pitfall/unfused_chain": (0, lambda g, zeros: zeros((300_000,), "f4") + 1 + 1 + 1, 3),
}


def _filled(g: TwinGraph, name: str) -> None:
    fill, build, result = _FILLED[name]
    g.expect(build(g, lambda shape, dtype: g.input(np.full(shape, fill, dtype))), result)


def cases() -> Iterator[Case]:
    yield graph_case("operator/pitfall/tanh_overflow", _tanh_overflow)
    yield graph_case("operator/pitfall/five_channels", _five_channels)
    yield graph_case("operator/pitfall/inverse_permutation", _inverse_permutation)
    yield graph_case("operator/pitfall/zero_point_sign", _zero_point_sign)
    yield graph_case("operator/pitfall/saturation", _saturation)
    yield graph_case("operator/pitfall/host_strides", _host_strides)
    yield Case("operator/pitfall/many_workgroups", functools.partial(_many_workgroups, distinct=False))
    yield Case("operator/pitfall/many_workgroups/distinct", functools.partial(_many_workgroups, distinct=True))
    yield graph_case("fused/pitfall/non_finite_constant", _non_finite_constant)
    yield graph_case("fused/pitfall/shared_value", _shared_value)
    yield graph_case("operator/pitfall/integer_mean", _integer_mean)
    for (name, rows), distinct in itertools.product(_LONG_ROWS.items(), (False, True)):
        body = functools.partial(_long_rows, build=rows, distinct=distinct)
        yield Case(f"operator/pitfall/{name}" + "/distinct" * distinct, body)
    for name, (_, build, _) in _FILLED.items():
        fuse = not name.endswith("unfused_chain")
        yield graph_case(name, _filled, name, fuse=fuse)
        yield graph_case(f"{name}/distinct", lambda g, build: build(g, g.input), build, fuse=fuse)
