"""What error messages advise."""

import sys

BUILD_KOMPUTE = f"{sys.executable} -m tileweld_vulkan.build_kompute"


def install_driver() -> str:
    """The loader comes with each of these."""
    if sys.platform == "darwin":
        return "Install MoltenVK and the Vulkan loader: brew install molten-vk vulkan-loader"
    if sys.platform == "win32":
        return "Install the current graphics driver from your GPU's maker (AMD, Intel, NVIDIA or Qualcomm)"
    return (
        "Install the Vulkan loader with your GPU's driver, or a software one; "
        "on Debian or Ubuntu: sudo apt-get install libvulkan1 mesa-vulkan-drivers"
    )
