"""Runs that the courier's thread queues keep their order among all other commands, their memory, and their errors."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

from tileweld.plugin import DeviceError, Launch, Signature, Transfer
from tileweld.runtime import select
from tileweld_opencl import courier
from tileweld_opencl.runtime import OpenCLRuntime

SOURCE = b"""
kernel __attribute__((reqd_work_group_size(4, 1, 1))) void tw_mix(global uint *y, global const uint *x) {
  const uint at = get_global_id(1) * get_global_size(0) + get_global_id(0);
  y[at] = y[at] * 31 + x[at];
}
"""
COUNT, SIGNATURE = 36, Signature(buffers=2, workgroup=4, grid=(3, 3))


@pytest.fixture
def runtime():
    runtime = OpenCLRuntime(select("opencl", None)._session().open().device)
    runtime.wants_courier = True
    yield runtime
    runtime.close()


def mixing(runtime, kernel, y, launches):
    x = runtime.allocate(4 * COUNT)
    return runtime.record([Launch(kernel, SIGNATURE, (y, x))] * launches, [Transfer(x, 4 * COUNT)], ())


@pytest.mark.parametrize("has_compiler", [True, False])
def test_runs_reads_and_writes_keep_their_order(runtime, has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setenv("PATH", "")
        monkeypatch.setattr(courier, "_library", courier._library.__wrapped__)
        assert runtime.courier_for(40, ()) is None
        monkeypatch.undo()
    random, kernel, y = np.random.default_rng(0), runtime.build(SOURCE, SIGNATURE, None), runtime.allocate(4 * COUNT)
    recordings = {launches: mixing(runtime, kernel, y, launches) for launches in (1, 3, 40)}
    want, reads = np.zeros(COUNT, np.uint32), []
    runtime.write(y, want.view(np.uint8))
    for step in range(700):
        x, choice = random.integers(2**32, size=COUNT, dtype=np.uint32), random.integers(12)
        if choice == 0:
            runtime.write(y, (want := x).view(np.uint8))
        elif choice < 4:
            finish = runtime.start_reading([Transfer(y, 4 * COUNT), Transfer(y, 8)])
            reads += [(finish, want)] * int(choice > 1)  # Nobody waits for the others.
        else:
            recordings[launches := random.choice([1, 3, 40])].run([x.view(np.uint8)], ())
            for _ in range(launches):
                want = want * 31 + x
            x[:] = 0
        if step == 500:  # Its buffer and its kernels may still be needed.
            recordings[40] = mixing(runtime, kernel, y, 40)
            gc.collect()
    assert (runtime.courier is not None) == has_compiler and len(runtime.in_flight) < 40
    for finish, then in reads:
        assert [each.view(np.uint32).tolist() for each in finish()] == [then.tolist(), then[:2].tolist()]
    runtime.read(y, got := np.empty(4 * COUNT, np.uint8))
    assert got.view(np.uint32).tolist() == want.tolist()


def test_an_interrupted_wait_releases_its_event_once(runtime, monkeypatch):
    y, x = runtime.allocate(4 * COUNT), np.ones(4 * COUNT, np.uint8)
    recording = mixing(runtime, runtime.build(SOURCE, SIGNATURE, None), y, 3)
    for _ in range(2):
        recording.run([x], ())
    adopted = []

    def interrupted(handle, retain):
        adopted.append(handle)
        raise KeyboardInterrupt

    monkeypatch.setattr(courier, "cl", SimpleNamespace(Event=SimpleNamespace(from_int_ptr=interrupted)))
    with pytest.raises(KeyboardInterrupt):
        runtime.in_flight[-1].wait()
    runtime.synchronize()
    assert len(adopted) == 1


def test_after_a_refused_launch_nothing_can_be_read(runtime):
    y, x = runtime.allocate(4 * COUNT), np.ones(4 * COUNT, np.uint8)
    recording = mixing(runtime, runtime.build(SOURCE, SIGNATURE, None), y, 3)
    recording.run([x], ())
    recording.calls[1], recording._runs = recording.calls[1]._replace(workgroup=(3, 1)), 99
    recording.run([x], ())
    for wait in (lambda: runtime.read(y, x), lambda: runtime.start_reading([Transfer(y, 4)])(), runtime.close):
        with pytest.raises(DeviceError, match="INVALID_WORK_GROUP_SIZE"):
            wait()
