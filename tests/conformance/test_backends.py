"""The shipped suite, on every backend and under the switches."""

import pytest

from tileweld.conformance import cases, pytest_suite
from tileweld.conformance.switches import SWITCHES

QUICK = cases(quick=True)
REST = [case for case in cases() if case not in QUICK]

#: Where a GPU's schedules differ most from a CPU's: contractions, reductions and windows.
SCHEDULED = cases(
    f"operator/{name}"
    for name in ("matmul", "conv2d", "sum/", "mean/", "max", "arg", "*softmax", "layer_norm", "*pool")
)
SCHEDULED = [case for case in SCHEDULED if not case.name.startswith("operator/maximum")]
SCHEDULED += [
    case for case in QUICK if case.level != "runtime" and case.level != "instruction" and case not in SCHEDULED
]
TILED = cases(
    [
        "operator/matmul/ragged/float32",
        "operator/matmul/ragged_tiles/uint8/weights",
        "fused/conv_residual/half_precision",
        "operator/conv2d/depthwise/float16",
        "operator/softmax/aligned_rows/float16",
        "operator/argmax/long_rows/float32",
        "operator/permute/to_nhwc/uint8",
        "fused/packed/8_bits/deep/float16",
    ]
)
#: lavapipe takes several seconds to compile a kernel with matrix fragments, so most runs go without them.
FRAGMENTS = cases(["operator/matmul/ragged_tiles/int8", "operator/conv2d/aligned/float16"])
MORE_FRAGMENTS = cases(
    ["operator/matmul/ragged/float16", "operator/matmul/aligned/uint8/weights", "fused/linear_gelu/half_precision"]
)
#: Between them, these use every capability for which the core has a stand-in.
STAND_INS = cases(
    [
        "operator/size/70001/float16",
        "operator/conv2d_integer/mixed_signs",
        "operator/softmax/rows/float32",
        "fused/conv_epilogue_dag/float16",
    ]
)
FUNCTIONS = cases([f"instruction/{name}" for name in ("exp", "log", "sin", "cos", "tanh", "erf", "pow")])

test_opencl = pytest_suite("opencl", QUICK)
test_vulkan = pytest_suite("vulkan", QUICK)
test_vulkan_direct = pytest_suite("vulkan-direct", QUICK)
test_c = pytest.mark.tools(pytest_suite("c", QUICK))

test_opencl_as_gpu = pytest_suite("opencl", TILED, switch="gpu")
test_vulkan_as_gpu = pytest_suite("vulkan", TILED, switch="gpu")
test_vulkan_direct_as_gpu = pytest_suite("vulkan-direct", SCHEDULED, switch="gpu+no-fragments")
test_vulkan_direct_fragments = pytest_suite("vulkan-direct", FRAGMENTS, switch="gpu")

test_minimal = pytest_suite("vulkan-direct", STAND_INS + FUNCTIONS, switch="minimal")
test_no_vectors = pytest_suite("vulkan-direct", STAND_INS, switch="gpu+no-vectors+no-fragments")
test_no_narrow_storage = pytest_suite("opencl", STAND_INS[:2], switch="no-narrow-storage")
test_no_half_conversion = pytest_suite("vulkan-direct", STAND_INS[:1], switch="no-half-conversion")
test_no_subgroups = pytest_suite("vulkan-direct", STAND_INS, switch="gpu+no-subgroups+no-dot4")
test_no_workgroups = pytest_suite("vulkan-direct", STAND_INS, switch="gpu+no-workgroups")
test_few_buffers = pytest_suite("vulkan-direct", STAND_INS, switch="few-buffers")

full = pytest.mark.full
test_opencl_in_full = full(pytest_suite("opencl", REST))
test_vulkan_in_full = full(pytest_suite("vulkan", REST))
test_vulkan_direct_in_full = full(pytest_suite("vulkan-direct", REST))
test_c_in_full = full(pytest.mark.tools(pytest_suite("c", REST)))
test_vulkan_direct_fused_as_gpu = full(
    pytest_suite("vulkan-direct", [case for case in cases("fused/") if case in REST], switch="gpu+no-fragments")
)
test_vulkan_direct_more_fragments = full(pytest_suite("vulkan-direct", MORE_FRAGMENTS, switch="gpu"))

for switch in sorted(SWITCHES.keys() - {"native", "gpu"}):
    suite = pytest_suite("vulkan-direct", QUICK, switch=f"gpu+no-fragments+{switch}")
    globals()[f"test_{switch.replace('-', '_')}_in_full"] = full(suite)
