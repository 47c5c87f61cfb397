"""What `Backend`, `Runtime` and `Recording` promise. These cases call them directly, with no guard in between."""

import gc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tileweld.blueprint.capabilities import OPTIONAL_FUNCTIONS
from tileweld.blueprint.ir import U32, Signature
from tileweld.blueprint.writer import Writer
from tileweld.conformance.case import Case
from tileweld.conformance.guard import poison
from tileweld.conformance.trial import Trial, as_bytes
from tileweld.executable import padded
from tileweld.graph.tensor import Array
from tileweld.plugin.backend import Launch, Runtime, Transfer

_SIZE = 4096
_CASES: list[Case] = []


class _RuntimeRig:
    """A runtime and one kernel, whose every element depends on far-away elements of both its operands."""

    def __init__(self, trial: Trial, runtime: Runtime | None = None) -> None:
        self.trial, self.runtime = trial, runtime or trial.runtime.inner
        self.backend = trial.runtime.backend
        self.kernel: Any = None

    def code(self, factor: int = 3) -> tuple[bytes, Signature]:
        workgroup = 32 if self.trial.capabilities.max_workgroup >= 32 else 1
        k = Writer("mix", _SIZE // workgroup, workgroup)
        a, b, at = k.buffer("a", "read"), k.buffer("b", "read"), k.group_id * workgroup + k.local_id
        k.write(k.buffer("mixed", "write"), at, k.read(a, U32, at * -1 + (_SIZE - 1)) * factor + k.read(b, U32, at))
        code, blueprint = self.trial.lower(k.finish())
        return code, blueprint.signature

    def mix(self, a: Any, b: Any, target: Any, waits: bool = True) -> Launch:
        if self.kernel is None:
            code, self.signature = self.code()
            self.kernel = self.runtime.build(code, self.signature, None)
        return Launch(self.kernel, self.signature, (a, b, target), waits)

    def values(self, count: int) -> Array:
        return self.trial.values((count, _SIZE), "uint32")

    def buffer(self, values: Array | None = None) -> Any:
        data = poison(4 * _SIZE) if values is None else as_bytes(values)
        buffer = self.runtime.allocate(padded(len(data)))
        self.runtime.write(buffer, data)
        return buffer

    def run(self, *launches: Launch) -> None:
        self.runtime.record(launches, (), ()).run((), ())

    def check(self, what: str, buffer: Any, want: Array) -> None:
        got = poison(want.nbytes)
        self.runtime.read(buffer, got)
        self.trial.check(what, got.view(want.dtype), want)


def _mixed(a: Array, b: Array, factor: int = 3) -> Array:
    return a[::-1] * factor + b


def _case(body: Callable[[_RuntimeRig], None]) -> None:
    _CASES.append(Case(f"runtime/{body.__name__}", lambda trial: body(_RuntimeRig(trial))))


@_case
def devices(rig: _RuntimeRig) -> None:
    listed, expect = list(rig.backend.devices()), rig.trial.expect
    expect(listed == list(rig.backend.devices()), "devices() gave another list when it was called again")
    info = listed[rig.trial.device.index]
    c = info.capabilities
    expect(info.name and info.driver, "The device's name or driver is empty")
    expect(c.max_buffers >= 4, f"max_buffers is {c.max_buffers}, and the least allowed is 4")
    expect(min(c.compute_units, c.lockstep, c.max_workgroup, c.max_groups) >= 1, f"A count is below 1 in {c}")
    expect(c.vector_width in (1, 2, 4, 8, 16), f"vector_width is {c.vector_width}, not 1, 2, 4, 8 or 16")
    expect(c.functions <= OPTIONAL_FUNCTIONS, f"{sorted(c.functions - OPTIONAL_FUNCTIONS)} are not optional functions")
    size = c.subgroup_size
    expect(size & (size - 1) == 0 and size <= c.max_workgroup, f"subgroup_size {size} is no power of two that fits")
    expect(size or not c.fragments, "fragments need a subgroup_size")


@_case
def lowering(rig: _RuntimeRig) -> None:
    code, other = rig.code()[0], rig.code(5)[0]
    rig.trial.expect(isinstance(code, bytes), f"lower gave {type(code).__name__}, not bytes")
    rig.trial.expect(code == rig.code()[0], "lower gave other code for the same blueprint")
    rig.trial.expect(rig.backend.source(code) != rig.backend.source(other), "source shows two kernels as the same text")


@_case
def round_trip(rig: _RuntimeRig) -> None:
    arrays = [np.array([1, 2, 3], np.float32)]
    arrays += [rig.trial.values((size,), "uint8") for size in (1, 2, 15, 16, 17, 4099, 2**21 + 5)]
    buffers = [rig.buffer(array) for array in arrays]
    for buffer, array in zip(buffers, arrays, strict=True):
        rig.check(f"{array.nbytes:,} bytes, written and read", buffer, array)


@_case
def partial_write(rig: _RuntimeRig) -> None:
    for size in (48, 21):
        old, new = rig.trial.values((256,), "uint8"), rig.trial.values((size,), "uint8")
        buffer, got = rig.buffer(old), np.empty_like(old)
        rig.runtime.write(buffer, new)
        rig.runtime.read(buffer, got)
        rig.trial.check(f"The {size} bytes that were written", got[:size], new)
        rig.trial.check("The blocks after them", got[padded(size) :], old[padded(size) :])


@_case
def host_memory(rig: _RuntimeRig) -> None:
    """It may be unaligned or read-only, and a read may not go beyond it."""
    source, target = rig.trial.values((203,), "uint8"), np.zeros(256, np.uint8)
    source.flags.writeable = False
    rig.runtime.read(rig.buffer(source[1:]), target[3:40])
    rig.trial.check("The host's memory after a read", target, np.pad(source[1:38], (3, 216)))


@_case
def write_copies(rig: _RuntimeRig) -> None:
    """Even behind queued work, a write must be done with its data when it returns."""
    a, b = rig.values(2)
    first, second, reused = rig.buffer(a), rig.buffer(), b.copy()
    rig.run(*[rig.mix(first, first, second)] * 8)
    rig.runtime.write(first, as_bytes(reused))
    reused[:] = 0
    rig.check("A buffer whose source changed after the write", first, b)
    rig.check("The result of launches that were queued before the write", second, _mixed(a, a))


@_case
def launch(rig: _RuntimeRig) -> None:
    a, b = rig.values(2)
    first, second, result = rig.buffer(a), rig.buffer(b), rig.buffer()
    rig.run(rig.mix(first, second, result))
    rig.check("The result", result, _mixed(a, b))
    rig.check("The operand", first, a)


@_case
def dependent_launches(rig: _RuntimeRig) -> None:
    """Each reads what the last two wrote, and overwrites what they read."""
    values = list(rig.values(3))
    buffers, launches = [rig.buffer(array) for array in values], []
    for step in range(30):
        a, b, target = ((step + offset) % 3 for offset in range(3))
        launches.append(rig.mix(buffers[a], buffers[b], buffers[target]))
        values[target] = _mixed(values[a], values[b])
    rig.run(*launches[:20])
    rig.run(*launches[20:])
    for buffer, want in zip(buffers, values, strict=True):
        rig.check("A buffer after 30 dependent launches", buffer, want)


@_case
def overlapping_launches(rig: _RuntimeRig) -> None:
    """A launch that waits does so for all the earlier ones, not only the last."""
    a, b = rig.values(2)
    x, y, (p, q, r, result) = rig.buffer(a), rig.buffer(b), (rig.buffer() for _ in range(4))
    rig.run(rig.mix(x, y, p), rig.mix(y, x, q, waits=False), rig.mix(x, x, r, waits=False), rig.mix(p, q, result))
    rig.check("The result that waited", result, _mixed(_mixed(a, b), _mixed(b, a)))
    rig.check("The result that nothing used", r, _mixed(a, a))


@_case
def replay(rig: _RuntimeRig) -> None:
    x, y, result = rig.buffer(), rig.buffer(), rig.buffer()
    uploads, size = [Transfer(x, 4 * _SIZE), Transfer(y, 4 * _SIZE)], 4 * _SIZE - 3
    recording = rig.runtime.record([rig.mix(x, y, result)], uploads, [Transfer(result, size)])
    runs = [(rig.values(2), poison(size)) for _ in range(3)]
    for sources, target in runs:
        recording.run([as_bytes(source) for source in sources], [target])
    for number, (sources, target) in enumerate(runs):
        rig.trial.check(f"The download of run {number + 1}", target, as_bytes(_mixed(*sources))[:size])


@_case
def runs_in_flight(rig: _RuntimeRig) -> None:
    """Runs without downloads need not wait, but each must use its own upload."""
    total, source = rig.values(2)
    x, state, other = rig.buffer(), rig.buffer(total), rig.buffer()
    recording = rig.runtime.record([rig.mix(state, x, other), rig.mix(other, x, state)], [Transfer(x, 4 * _SIZE)], [])
    for _ in range(24):
        recording.run([as_bytes(source)], [])
        total = _mixed(_mixed(total, source), source)
        source += 12345
    rig.check("The state after 24 runs", state, total)


@_case
def no_launches(rig: _RuntimeRig) -> None:
    rig.run()
    values, got, buffer = rig.trial.values((21,), "uint8"), poison(21), rig.buffer()
    rig.runtime.record([], [Transfer(buffer, 21)], [Transfer(buffer, 21)]).run([values], [got])
    rig.trial.check("An upload that is downloaded at once", got, values)


@_case
def early_reads(rig: _RuntimeRig) -> None:
    """Each gives what its buffers held when it started, whatever is queued after it."""
    total, source = rig.values(2)
    x, state, other = rig.buffer(source), rig.buffer(total), rig.buffer()
    reads = []
    for _ in range(3):
        rig.run(rig.mix(state, x, other), rig.mix(other, x, state))
        total = _mixed(half := _mixed(total, source), source)
        reads.append((rig.runtime.start_reading([Transfer(state, 4 * _SIZE), Transfer(other, 21)]), total, half))
    for number, (finish, total, half) in reversed(list(enumerate(reads, 1))):
        first, second = finish()
        rig.trial.check(f"The first buffer of read {number}", first, as_bytes(total))
        rig.trial.check(f"The second buffer of read {number}", second, as_bytes(half)[:21])


@_case
def timing(rig: _RuntimeRig) -> None:
    a, b = rig.values(2)
    x, y, middle, result = rig.buffer(a), rig.buffer(b), rig.buffer(), rig.buffer()
    recording = rig.runtime.record([rig.mix(x, y, middle), rig.mix(middle, y, result)], [Transfer(x, 4 * _SIZE)], [])
    for _ in range(2):
        times = recording.time()
        rig.trial.expect(len(times.launches) == 2, f"Two launches were timed as {times}")
        rig.trial.expect(all(0 <= each < 600 for each in (times.seconds, *times.launches)), f"{times} are not seconds")
    rig.check("The result of timed launches", result, _mixed(_mixed(a, b), b))


def _build_from(rig: _RuntimeRig, binary: bytes | None) -> None:
    code, rig.signature = rig.code()
    rig.kernel = rig.runtime.build(code, rig.signature, binary)
    a, b = rig.values(2)
    result = rig.buffer()
    rig.run(rig.mix(rig.buffer(a), rig.buffer(b), result))
    rig.check("The result", result, _mixed(a, b))


@_case
def binary(rig: _RuntimeRig) -> None:
    saved = rig.runtime.binary(rig.runtime.build(*rig.code(), None))
    rig.trial.expect(
        saved is None or isinstance(saved, bytes), f"binary gave {type(saved).__name__}, not bytes or None"
    )
    _build_from(rig, saved)


@_case
def stale_binary(rig: _RuntimeRig) -> None:
    _build_from(rig, b"from some other driver".ljust(256))


@_case
def dropped_while_queued(rig: _RuntimeRig) -> None:
    a, b = rig.values(2)
    result = rig.buffer()
    rig.run(*[rig.mix(rig.buffer(a), rig.buffer(b), result)] * 8)
    rig.kernel = None
    gc.collect()
    newcomers = [rig.buffer() for _ in range(4)]
    rig.check("The result of a run whose kernel and operands were dropped", result, _mixed(a, b))
    rig.check("A buffer that was made meanwhile", newcomers[0], poison(4 * _SIZE))


@_case
def threads(rig: _RuntimeRig) -> None:
    a, b = rig.values(2)
    codes = {factor: rig.code(factor) for factor in (3, 5)}
    with ThreadPoolExecutor(2 if rig.trial.runtime.parallel_builds else 1) as pool:
        kernels = list(pool.map(lambda factor: rig.runtime.build(*codes[factor], None), codes))
        x, y = pool.submit(rig.buffer, a).result(), rig.buffer(b)
        for (factor, (_, signature)), kernel in zip(codes.items(), kernels, strict=True):
            result = rig.buffer()
            pool.submit(rig.run, Launch(kernel, signature, (x, y, result))).result()
            rig.check("The result of a run on another thread", result, _mixed(a, b, factor))


@_case
def close(rig: _RuntimeRig) -> None:
    """A second runtime closes with work queued and its objects alive, and the first goes on."""
    a, b = rig.values(2)
    kept, other = rig.buffer(a), _RuntimeRig(rig.trial, rig.backend.open(rig.trial.device.index))
    recording = other.runtime.record([other.mix(other.buffer(a), other.buffer(b), other.buffer())], [], [])
    recording.run([], [])
    other.runtime.close()
    del other, recording
    gc.collect()
    rig.runtime.synchronize()
    rig.check("A buffer of the runtime that stayed open", kept, a)


def cases() -> Iterator[Case]:
    return iter(_CASES)
