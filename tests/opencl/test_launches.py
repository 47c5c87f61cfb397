"""Calls that bypass pyopencl do what pyopencl would: launches keep their order, and their errors."""

import numpy as np
import pyopencl as cl
import pytest

from tileweld.plugin import Launch, Signature
from tileweld.runtime import select
from tileweld_opencl import loader
from tileweld_opencl.launches import Call, Enqueuer
from tileweld_opencl.timing import Timer

SOURCE = """
kernel __attribute__((reqd_work_group_size(4, 1, 1))) void tw_append(global uint *y, uint digit) {
  const uint at = get_global_id(1) * get_global_size(0) + get_global_id(0);
  y[at] = y[at] * 10 + digit;
}
"""


@pytest.fixture(params=["plain", "pyopencl"])
def rig(request, monkeypatch):
    if request.param == "plain":
        assert loader.function("clEnqueueNDRangeKernel") is not None
    else:
        monkeypatch.setattr(loader, "function", lambda *_, **__: None)
    runtime = select("opencl", None)._session().open()
    program, buffer = runtime.build(SOURCE.encode(), None, None), runtime.allocate(36 * 4)
    y = np.arange(36, dtype=np.uint32)
    runtime.write(buffer, y.view(np.uint8))
    runtime.synchronize()  # A Timer has another queue.

    def call(digit, workgroup=4):
        (kernel,) = program.program.all_kernels()
        kernel.set_arg(0, buffer.memory)
        kernel.set_arg(1, np.uint32(digit))
        return Call(kernel, (12, 3), (workgroup, 1))

    def result():
        runtime.read(buffer, y.view(np.uint8))
        return y

    return runtime.queue, call, result


@pytest.mark.parametrize("digits", ["", "7", "3142"])
def test_each_launch_runs_once_and_in_order(rig, digits):
    queue, call, result = rig
    launch = Enqueuer(queue, [call(int(digit)) for digit in digits])
    for _ in range(2):
        assert (launch() is None) == (not digits)
    assert result().tolist() == [int(f"{at}{digits}{digits}") for at in range(36)]


def test_a_refused_launch_raises_and_ends_the_run(rig):
    queue, call, result = rig
    with pytest.raises(cl.Error, match="INVALID_WORK_GROUP_SIZE"):
        Enqueuer(queue, [call(1), call(2, workgroup=3), call(3), call(4)])()
    assert result().tolist() == [10 * at + 1 for at in range(36)]


def test_a_context_is_the_devices_and_has_one_owner(rig):
    context = loader.create_context(rig[0].device)
    assert context.devices == [rig[0].device] and context.reference_count == 1


@pytest.mark.parametrize("head_start", [False, True])
def test_timing_runs_each_launch_once(rig, head_start):
    queue, call, result = rig
    timing = Timer(queue.context, queue.device, head_start).time([call(5), call(8)])
    assert len(timing.launches) == 2 and 0 < sum(timing.launches) <= timing.seconds * (1 + 1e-9)
    assert result().tolist() == [100 * at + 58 for at in range(36)]


def test_a_routine_that_the_driver_lists_beside_the_kernel_is_passed_over():
    runtime = select("opencl", None)._session().open()
    source = """
    kernel void __cuda_sm20_div_u16(global uint *y) { *y = 1; }
    kernel void tw0_seven(global uint *y) { *y = 7; }
    """
    signature, buffer, y = Signature(1, 1, (1, 1)), runtime.allocate(4), np.zeros(4, np.uint8)
    runtime.record([Launch(runtime.build(source.encode(), signature, None), signature, (buffer,))], (), ()).run((), ())
    runtime.read(buffer, y)
    assert y.view(np.uint32)[0] == 7
