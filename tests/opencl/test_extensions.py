"""What other vendors' extensions are used for. `./dev targets` runs the suite with those that a driver here has."""

import subprocess
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from tileweld_opencl import devices, dialects, extensions
from tileweld_opencl.command_buffers import KhrCommandBuffer
from tileweld_opencl.launches import Call, Enqueuer


def described(vendor, vendor_id, names, **others):
    usual = dict.fromkeys(("max_work_group_size", "max_parameter_size", "max_mem_alloc_size", "global_mem_size"), 1024)
    usual |= {"name": "GPU", "driver_version": "1", "version": "OpenCL 3.0", "platform": SimpleNamespace(name=vendor)}
    usual |= {"type": cl.device_type.GPU, "max_compute_units": 8, "max_work_item_sizes": [1024], "address_bits": 64}
    usual |= {"local_mem_size": 2**15, "local_mem_type": cl.device_local_mem_type.LOCAL, "host_unified_memory": True}
    usual |= {"half_fp_config": 0x3F, "max_num_sub_groups": 64}
    return devices.describe(SimpleNamespace(vendor=vendor, vendor_id=vendor_id, extensions=names, **usual | others))


def test_a_mali_gets_its_dot_products_and_no_tiles_in_workgroup_memory():
    info = described("ARM", 0x90930010, "cl_arm_integer_dot_product_int8 cl_khr_subgroup_shuffle cl_khr_fp16")
    found = info.capabilities
    assert (found.dot4, found.subgroup_size, found.registers, found.fast_workgroup_memory) == (True, 16, 64, False)
    assert "arm_dot" in info.dialect.helpers["dot4_u8"] and "half2" in info.dialect.helpers["pack_half"]


def test_halves_that_flush_subnormals_are_left_alone():
    helpers = described("Other", 1, "cl_khr_fp16", half_fp_config=cl.device_fp_config.ROUND_TO_NEAREST).dialect.helpers
    assert "vstore_half_rte" in helpers["pack_half"]


@pytest.mark.parametrize(("more", "shapes"), [("", 0), ("cl_intel_subgroup_matrix_multiply_accumulate", 4)])
def test_intel_has_matrix_units_only_where_it_says_so(monkeypatch, more, shapes):
    monkeypatch.setattr(dialects, "narrowest_subgroup", lambda device: 16)
    found = described("Intel", 0x8086, f"cl_intel_subgroups cl_intel_required_subgroup_size {more}").capabilities
    assert (found.subgroup_size, [shape.n for shape in found.fragments]) == (16, [16] * shapes)


@pytest.mark.tools
def test_clang_accepts_arm_s_dot_products():
    name = "cl_arm_integer_dot_product_int8"
    command = ["clang-15", "-x", "cl", "-cl-std=CL3.0", "--target=spir64", "-fsyntax-only", "-Werror", "-"]
    subprocess.run(command, input="\n".join(extensions.DOT_PRODUCTS[name].values()), text=True, check=True)


@pytest.mark.tools
def test_a_command_buffer_keeps_its_launches_in_order(monkeypatch):
    device = next(each for each in devices.find_devices() if "cl_khr_command_buffer" in each.extensions)
    queue = cl.CommandQueue(context := cl.Context([device]))
    source = "kernel void advance(global uint *x, uint n) { x[get_global_id(0)] = x[get_global_id(0)] * 3 + n; }"
    program, want = cl.Program(context, source).build(), np.arange(96, dtype=np.uint32)
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=want)
    calls = [Call(cl.Kernel(program, "advance"), (96, 1), (8, 1)) for _ in range(5)]
    for n, call in enumerate(calls):
        call.kernel.set_args(buffer, np.uint32(n))
    replays, replay = [], KhrCommandBuffer.replay
    monkeypatch.setattr(KhrCommandBuffer, "replay", lambda self: replays.append(replay(self)) or replays[-1])
    launch = Enqueuer(queue, calls, command_buffers=True)
    for run in range(6):
        launch()
        for n in range(5):
            want = want * 3 + n
        if run % 2:  # The others may find the buffer pending.
            queue.finish()
    cl.enqueue_copy(queue, got := np.empty_like(want), buffer)
    assert np.array_equal(got, want) and None not in replays[::2]
