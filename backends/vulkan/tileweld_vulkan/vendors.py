"""What Vulkan doesn't tell of a GPU, by its maker. docs/backends.md gives the grounds."""

AMD, IMAGINATION, APPLE, NVIDIA, ARM, BROADCOM, QUALCOMM, INTEL = (
    0x1002, 0x1010, 0x106B, 0x10DE, 0x13B5, 0x14E4, 0x5143, 0x8086
)  # fmt: skip
