"""Devices, the arrays on them, and the Programs that run an Executable there."""

from tileweld.runtime.device import Device, DeviceArray
from tileweld.runtime.program import Program
from tileweld.runtime.report import Kernel, Profile
from tileweld.runtime.selection import devices, select

__all__ = ["Device", "DeviceArray", "Kernel", "Profile", "Program", "devices", "select"]
