"""Capabilities of kinds of device that the machine may lack. Planning and writing kernels needs nothing more."""

from dataclasses import replace

from tileweld.plugin import Capabilities, FragmentShape

BASELINE = Capabilities(
    kind="gpu",
    compute_units=8,
    lockstep=16,
    max_workgroup=128,
    workgroup_memory=16 << 10,
    max_groups=65535,
    max_buffers=4,
    vector_width=4,
    live_sizes=True,
)
LARGE = Capabilities(
    kind="gpu",
    compute_units=132,
    lockstep=32,
    max_workgroup=1024,
    workgroup_memory=48 << 10,
    vector_width=4,
    narrow_storage=True,
    half_conversion=True,
    dot4=True,
    subgroup_size=32,
    fragments=(FragmentShape("f16", 16, 16, 16), FragmentShape("i8", 16, 16, 32), FragmentShape("u8", 16, 16, 32)),
    async_copy=True,
    live_sizes=True,
)
WIDE_SUBGROUPS = replace(
    LARGE,
    compute_units=48,
    lockstep=64,
    subgroup_size=64,
    workgroup_memory=64 << 10,
    fragments=(FragmentShape("f16", 16, 16, 16), FragmentShape("i8", 16, 16, 16)),
    async_copy=False,
)
MOBILE = replace(BASELINE, max_workgroup=256, max_buffers=32, registers=64, fast_workgroup_memory=False)
KINDS = {
    "minimal": Capabilities(),
    "baseline": BASELINE,
    "mobile": MOBILE,
    "large": LARGE,
    "wide-subgroups": WIDE_SUBGROUPS,
}
