"""What differs on macOS and Windows, as far as Linux can show it."""

import os
import subprocess
import sys

import pytest

from tileweld_vulkan import remedies

#: The `vulkan` package finds no loader by its name, and the real one lies where the SDK would put it.
AS_MACOS = """
import os, sys, ctypes, _cffi_backend
import numpy as np
import tileweld as tw

ctypes.CDLL("libvulkan.so.1")
real = next(line.split()[-1] for line in open("/proc/self/maps") if "/libvulkan.so" in line)
if os.path.isdir(folder := os.environ["VULKAN_SDK"] + "/lib"):
    os.symlink(real, folder + "/libvulkan.1.dylib")

class FFI(_cffi_backend.FFI):
    def dlopen(self, name):
        return super().dlopen(name if "/" in name else "absent")

_cffi_backend.FFI = FFI
from tileweld.runtime.selection import registry
registry()
sys.platform = "darwin"
try:
    [device, *_] = tw.devices("vulkan-direct")
except tw.BackendUnavailable as error:
    sys.exit(error.remedy)
from tileweld_vulkan import adapters, api
info = adapters._instance_info()
print(info.flags, api.ffi.string(info.ppEnabledExtensionNames[0]).decode(), device.upload(np.arange(3)).numpy())
"""


def as_macos(sdk):
    environment = os.environ | {"VULKAN_SDK": str(sdk)}
    return subprocess.run([sys.executable, "-c", AS_MACOS], env=environment, capture_output=True, text=True)


def test_macos_finds_the_loader_and_asks_for_portable_drivers(tmp_path):
    assert "brew install" in as_macos(tmp_path).stderr
    (tmp_path / "lib").mkdir()
    done = as_macos(tmp_path)
    assert done.stdout.strip() == "1 VK_KHR_portability_enumeration [0 1 2]", done.stderr


@pytest.mark.parametrize("system, advice", [("darwin", "brew"), ("win32", "graphics driver"), ("linux", "apt")])
def test_advice_suits_the_system(monkeypatch, system, advice):
    monkeypatch.setattr(sys, "platform", system)
    assert advice in remedies.install_driver() and ("apt" in remedies.install_driver()) == (system == "linux")
