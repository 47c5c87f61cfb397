"""The suite proves itself: a backend with one fault planted in it fails the case that is meant to find that fault."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tileweld.blueprint import ir
from tileweld.blueprint.expression import Expr, apply, vector
from tileweld.blueprint.passes import legalize
from tileweld.blueprint.passes.rewriter import Rewriter
from tileweld.conformance import Target, cases
from tileweld.plugin import Backend, Recording, Runtime
from tileweld.runtime import Device, select

pytestmark = pytest.mark.tools


class Faulty(Backend):
    def __init__(self, inner, lowering, runtime):
        self.inner, self.lowering, self.runtime, self.name = inner, lowering, runtime, inner.name

    def devices(self):
        return self.inner.devices()

    def lower(self, blueprint, device):
        if self.lowering:
            blueprint = legalize(Planter(blueprint, self.lowering).run(), device.capabilities)
        return self.inner.lower(blueprint, device)

    def open(self, index):
        return self.runtime(self.inner.open(index)) if self.runtime else self.inner.open(index)

    def source(self, code):
        return self.inner.source(code)


class Planter(Rewriter):
    """`fault(planter, statement)` gives an instruction's wrong value, or True if it has dealt with the statement."""

    def __init__(self, blueprint, fault):
        super().__init__(blueprint)
        self.fault = fault

    def rewrite(self, statement):
        planted = self.fault(self, statement)
        if isinstance(planted, Expr):
            self.values[statement.result] = planted.operand
        elif not planted:
            super().rewrite(statement)


def instead_of(op, wrong, scalar=None):
    def fault(p, statement):
        if isinstance(statement, ir.Let) and statement.op == op and scalar in (None, statement.args[-1].type.scalar):
            return wrong(p.k, *map(p.expr, statement.args))

    return fault


def no_barriers(p, statement):
    return isinstance(statement, ir.Barrier)


def half_accumulator(p, statement):
    if isinstance(statement, ir.Assign) and statement.value.type[0] == "f32":
        words = [apply("pack_half", lane, lane, result="u32") for lane in p.expr(statement.value).split()]
        rounded = vector([apply("unpack_half_low", word, result="f32") for word in words])
        p.k.emit(ir.Assign(p.variables[statement.variable.id], rounded.operand))
        return True


def loops_stop_short(p, statement):
    if isinstance(statement, ir.For) and statement.count > 1:
        Rewriter.rewrite(p, replace(statement, count=statement.count - 1))
        return True


def stores_skip_the_tail(p, statement):
    if isinstance(statement, ir.Store) and isinstance(statement.memory, ir.Buffer):
        with p.k.when(p.k.value(p.k.group_id) < p.k.groups - 1):
            Rewriter.rewrite(p, statement)
        return True


def also_stores_at(index, bits):
    def fault(p, statement):
        if isinstance(statement, ir.Store) and isinstance(statement.memory, ir.Buffer):
            p.k.emit(ir.Store(statement.memory, ir.Const(ir.I32, index), ir.Const(ir.U32, 0), bits))

    return fault


def loads_at(index):
    def fault(p, statement):
        if isinstance(statement, ir.Load) and statement.result.type == ir.U32:
            return Expr(p.k, p.k.load(statement.memory, ir.U32, ir.Const(ir.I32, index)))

    return fault


def loads_extend_the_sign(p, statement):
    if isinstance(statement, ir.Load) and statement.bits == 8:
        byte = Expr(p.k, p.k.load(statement.memory, ir.U32, p.operand(statement.index), 8))
        return ((byte << 24).bitcast("i32") >> 24).bitcast("u32")


def narrow_stores_clear_the_word(p, statement):
    if isinstance(statement, ir.Store) and statement.bits == 8:
        index, byte = p.expr(statement.index), p.expr(statement.value) & 255
        p.k.emit(ir.Store(statement.memory, (index >> 2).operand, (byte << (index & 3).bitcast("u32") * 8).operand))
        return True


def grid_wraps(p, statement):
    if isinstance(statement, ir.Let) and statement.op == "group_x":
        return Expr(p.k, p.k.let("group_x", ir.I32)) & 0xFFFF


def truncated_halves(k, *floats):
    return apply("pack_half", *((x.bitcast("u32") & 0xFFFFE000).bitcast("f32") for x in floats), result="u32")


class Forwarding(Runtime):
    def __init__(self, inner):
        self.inner = inner

    def allocate(self, size):
        return self.inner.allocate(size)

    def write(self, buffer, data):
        self.inner.write(buffer, data)

    def read(self, buffer, out):
        self.inner.read(buffer, out)

    def build(self, code, signature, binary):
        return self.inner.build(code, signature, binary)

    def launch(self, launch):
        self.inner.launch(launch)

    def close(self):
        self.inner.close()


class RepeatsFirstElement(Forwarding):
    def read(self, buffer, out):
        super().read(buffer, out)
        out[:] = np.resize(out[:4], len(out))


class WritesLate(Forwarding):
    pending = ()

    def write(self, buffer, data):
        self.pending += ((buffer, data),)

    def flush(self):
        for buffer, data in self.pending:
            self.inner.write(buffer, data)
        self.pending = ()

    def read(self, buffer, out):
        self.flush()
        super().read(buffer, out)

    def launch(self, launch):
        self.flush()
        super().launch(launch)


class LaunchesOutOfOrder(Forwarding):
    def record(self, launches, uploads, downloads):
        return Recording(self, [*launches[1:2], *launches[:1], *launches[2:]], uploads, downloads)


class RunsOnlyOnce(Forwarding):
    def record(self, launches, uploads, downloads):
        recording = super().record(launches, uploads, downloads)
        recording.launches = iter(launches)
        return recording


class WriteClearsTheRest(Forwarding):
    def write(self, buffer, data):
        super().write(buffer, np.zeros(len(buffer), np.uint8))
        super().write(buffer, data)


class Queueing(Forwarding):
    """Sound, but leaves all work until something must wait for it."""

    limit = 8

    def __init__(self, inner):
        self.inner, self.queued = inner, []

    def finish(self):
        while self.queued:
            self.inner.launch(self.queued.pop(0))

    synchronize = close = finish

    def launch(self, launch):
        self.queued.append(launch)
        if len(self.queued) > self.limit:
            self.finish()

    def write(self, buffer, data):
        self.finish()
        super().write(buffer, data)

    def read(self, buffer, out):
        self.finish()
        super().read(buffer, out)


class SynchronizesNothing(Queueing):
    synchronize = Runtime.synchronize


class ClosesNothing(Queueing):
    close = Runtime.close


class QueuesWithoutBound(Queueing):
    limit = float("inf")


def cuts_long_loops(p, statement):
    if isinstance(statement, ir.For) and statement.count > 65535:
        Rewriter.rewrite(p, replace(statement, count=65535))
        return True


@dataclass(frozen=True)
class Fault:
    case: str
    lowering: object = None
    runtime: object = None
    message: str = "elements are wrong"
    backend: str = "c"
    switch: str = "native"


FAULTS = {
    "dropped barrier": Fault("instruction/barrier", no_barriers, backend="vulkan-direct"),
    "dropped barrier in a tiled product": Fault(
        "operator/conv2d/ragged/float32", no_barriers, backend="vulkan-direct", switch="gpu"
    ),
    "unwritten tail": Fault("operator/size/70001/float16", stores_skip_the_tail, message="It is the poison"),
    "sum that misses its last step": Fault("operator/matmul/deep/float32", loops_stop_short),
    "write into the padding": Fault("operator/size/3/uint8", also_stores_at(3, 8), message="from byte 3 to 3"),
    "write past the buffer": Fault("operator/size/scalar/float32", also_stores_at(40, 32), message="out of bounds"),
    "ties round up": Fault("instruction/round", instead_of("round", lambda k, x: k.floor(x + 0.5))),
    "float16 stores truncate": Fault(
        "operator/size/70001/float16", instead_of("pack_half", truncated_halves), backend="vulkan-direct"
    ),
    "float16 accumulator in a mean": Fault("operator/pitfall/narrow_accumulator", half_accumulator),
    "float16 accumulator in a convolution": Fault("operator/conv2d/uneven/float16", half_accumulator),
    "tanh overflows": Fault(
        "operator/pitfall/tanh_overflow", instead_of("tanh", lambda k, x: (k.exp(x + x) - 1.0) / (k.exp(x + x) + 1.0))
    ),
    "exp is 16 ULP off": Fault("instruction/exp", instead_of("exp", lambda k, x: k.exp(x) * (1 + 2.0**-19))),
    "NaN equals itself": Fault("operator/max/rows/float16", instead_of("ne", lambda k, a, b: (a < b) | (a > b), "f32")),
    "shift drops the sign": Fault(
        "instruction/shr",
        instead_of("shr", lambda k, a, b: (a.bitcast("u32") >> b.bitcast("u32")).bitcast("i32"), "i32"),
    ),
    "signed comparison of u32": Fault(
        "instruction/lt", instead_of("lt", lambda k, a, b: a.bitcast("i32") < b.bitcast("i32"), "u32")
    ),
    "read past the buffer": Fault("instruction/load/u8", loads_at(52), message="It is the poison"),
    "bytes load with their sign": Fault("instruction/load/u8", loads_extend_the_sign),
    "a byte's store clears its word": Fault("instruction/store/u8", narrow_stores_clear_the_word, message="beyond"),
    "grid wraps at 65,536": Fault("instruction/long_grid", grid_wraps),
    "read repeats an element": Fault("runtime/round_trip", runtime=RepeatsFirstElement),
    "write keeps its source": Fault("runtime/write_copies", runtime=WritesLate),
    "write clears the rest": Fault("runtime/partial_write", runtime=WriteClearsTheRest),
    "launches out of order": Fault("runtime/dependent_launches", runtime=LaunchesOutOfOrder),
    "synchronize does nothing": Fault("runtime/synchronize", runtime=SynchronizesNothing, message="still queued"),
    "close does nothing": Fault("runtime/close_waits", runtime=ClosesNothing, message="close returned before"),
    "runs pile up": Fault("runtime/bounded_runs", runtime=QueuesWithoutBound, message="must wait at 64"),
    "long loops are cut": Fault("instruction/for", cuts_long_loops, message="state max_iterations"),
    "a recording runs only once": Fault("operator/where/bool", runtime=RunsOnlyOnce, message="between two runs"),
}


def run(fault, planted, guard_zones=True):
    healthy = select(fault.backend)
    # The healthy twin goes through the same wrappers, so that they can't be what fails.
    lowering = fault.lowering and (fault.lowering if planted else lambda p, statement: None)
    runtime = fault.runtime and (fault.runtime if planted else Queueing)
    target = Target(Device(Faulty(healthy._backend, lowering, runtime), healthy.index), fault.switch, guard_zones)
    (case,) = cases(fault.case, quick=True)
    try:
        return target.run(case)
    finally:
        target.close()


@pytest.mark.parametrize("name", FAULTS)
def test_the_quick_subset_catches(name):
    assert run(FAULTS[name], planted=False).status == "passed"
    result = run(FAULTS[name], planted=True)
    assert result.status == "failed"
    assert re.search(FAULTS[name].message, result.message), result.message


def test_a_failure_shows_the_case_the_worst_element_the_source_and_the_command():
    text = run(FAULTS["tanh overflows"], planted=True).describe()
    assert "FAILED operator/pitfall/tanh_overflow on c" in text
    assert "1 of 2 elements are wrong. The worst, at [1], is nan and should be 1.0, where the inputs are 100.0" in text
    assert "expf(" in text
    assert text.endswith("Repeat with: tileweld conform --backend c --device 0 -k operator/pitfall/tanh_overflow")


def test_a_case_reports_each_check_that_fails():
    fault = Fault("instruction/shr", instead_of("shr", lambda k, a, b: a ^ b))
    lines = run(fault, planted=True).message.splitlines()
    assert len(lines) > 1 and all("elements are wrong" in line for line in lines)


@pytest.mark.parametrize("stated", [False, True])
def test_a_compiler_that_reassociates_is_caught_and_once_stated_does_no_harm(monkeypatch, stated):
    from tileweld_c import CBackend

    monkeypatch.setenv("CC", "cc -fassociative-math -fno-signed-zeros -fno-trapping-math")
    device = Device(CBackend())
    target = Target(device.with_capabilities(replace(device.capabilities, reassociates=stated)), "minimal")
    names = ["rounding_order", "exp", "log", "sin", "cos", "tanh", "erf", "pow"]
    results = {
        case.name: target.run(case)
        for case in cases([*(f"instruction/{name}" for name in names), "operator/quantize/per_channel/float32/uint8"])
    }
    failed = {name: result.message for name, result in results.items() if result.status != "passed"}
    if stated:
        assert failed == {}
    else:
        assert "state Capabilities.reassociates" in failed["instruction/rounding_order"] and "instruction/exp" in failed
