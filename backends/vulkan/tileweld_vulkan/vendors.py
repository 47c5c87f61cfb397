"""What Vulkan doesn't tell of a GPU, by its maker. docs/gpus.md gives the grounds."""

from typing import NamedTuple

AMD, IMAGINATION, NVIDIA, ARM, BROADCOM, QUALCOMM, INTEL = 0x1002, 0x1010, 0x10DE, 0x13B5, 0x14E4, 0x5143, 0x8086


class Traits(NamedTuple):
    """The defaults suit a GPU of which nothing is known."""

    #: As in `Capabilities`.
    registers: int = 128
    fast_workgroup_memory: bool = True
    max_workgroup: int = 1024
    #: Whether hardware stands behind the cooperative matrices that its driver lists.
    matrix_units: bool = False
    #: Whether a thread's registers are divided among a subgroup, so that the narrowest has the most.
    narrow_subgroups: bool = False


def traits(vendor: int, least_subgroup: int, mixed_dot_products: bool) -> Traits:
    if vendor == NVIDIA:
        return Traits(255, matrix_units=True)
    if vendor == AMD:
        # Its own driver lists matrices on every GPU. The units came with RDNA 3, as did these dot products.
        return Traits(256, matrix_units=mixed_dot_products)
    if vendor == INTEL:
        # Before Xe2, whose subgroups start at 16, Mesa has emulated them on integrated GPUs, and llama.cpp finds Arc
        # slower with them. Of a thread's 128 registers, some hold its payload and its messages.
        return Traits(112, matrix_units=least_subgroup >= 16, narrow_subgroups=True)
    if vendor == QUALCOMM:
        return Traits(64, fast_workgroup_memory=False, max_workgroup=512)  # Turnip has crashed on 1,024.
    if vendor == BROADCOM:  # It has 32 or 64, by its threads, and takes seconds over a kernel that spills.
        return Traits(48, fast_workgroup_memory=False)
    if vendor in (ARM, IMAGINATION):
        return Traits(64, fast_workgroup_memory=False)
    return Traits()
