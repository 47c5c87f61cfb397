"""Blueprints to SPIR-V, and SPIR-V to text. Nothing here needs a driver."""

from tileweld_vulkan.spirv.disassembly import disassemble
from tileweld_vulkan.spirv.editing import with_group_offset, with_settings, without_names
from tileweld_vulkan.spirv.lowering import lower
from tileweld_vulkan.spirv.module import SpirvDialect, steps_of

__all__ = ["SpirvDialect", "disassemble", "lower", "steps_of", "with_group_offset", "with_settings", "without_names"]
