"""Finds the Vulkan loader. The `vulkan` package asks for it only by name, which macOS looks for in too few places."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

#: Homebrew on Apple silicon, Homebrew on Intel and the SDK's system-wide copy, and MacPorts.
_PREFIXES = ("/opt/homebrew", "/usr/local", "/opt/local")


def _candidates() -> Iterator[Path]:
    named = [value for name in ("VULKAN_SDK", "HOMEBREW_PREFIX") if (value := os.environ.get(name))]
    sdks = sorted(map(str, Path(os.path.expanduser("~/VulkanSDK")).glob("*/macOS")), reverse=True)
    # MoltenVK also works with no loader in front of it.
    for library in ("libvulkan.1.dylib", "libMoltenVK.dylib"):
        for prefix in (*named, sys.prefix, *_PREFIXES, *sdks):
            yield Path(prefix, "lib", library)


def load() -> tuple[Any, Any]:
    """Gives cffi's declarations of Vulkan and the library, or raises ImportError or OSError."""
    try:
        import vulkan
    except OSError:
        # The package has read its declarations by the time that it fails.
        if declarations := sys.modules.get("vulkan._vulkancache"):
            for path in filter(os.path.exists, _candidates()):
                with suppress(OSError):
                    return declarations.ffi, declarations.ffi.dlopen(str(path))
        raise
    return vulkan.ffi, vulkan.lib
