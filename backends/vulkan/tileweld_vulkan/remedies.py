"""Commands that error messages advise."""

import sys

BUILD_KOMPUTE = f"{sys.executable} -m tileweld_vulkan.build_kompute"
