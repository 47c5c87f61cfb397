"""Runs the command line with a CPU's OpenCL driver taken for a GPU's, so that its extensions are used.

With a number first, the device also has Intel's matrix units for subgroups of that size, as functions in OpenCL C.
"""

import sys

from tileweld.cli import main
from tileweld_opencl import devices, dialects, extensions

_TERMS = {
    "f16": "(float)as_half(bits[at / 2 % {per_lane}]) * (float)as_half(columns[at / 2])",
    "bf16": "as_float((uint)bits[at / 2 % {per_lane}] << 16) * as_float((uint)columns[at / 2] << 16)",
    "i8": "((char *)bits)[at % {bytes}] * ((char *)columns)[at]",
    "u8": "((uchar *)bits)[at % {bytes}] * ((uchar *)columns)[at]",
}


def _product(element: str, lanes: int) -> str:
    """As cl_intel_subgroup_matrix_multiply_accumulate defines it. `at` counts the bytes of a row of the lhs."""
    sign, share = "u" * (element == "u8"), "int" if lanes == 8 else "short"
    total, depth = ("float", 16) if element.endswith("f16") else ("int", 32)
    return f"""#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define intel_sub_group_{element}_{element}_matrix_mad_k{depth} emulated_{element}
__attribute__((noinline)) {total}8 emulated_{element}({sign}{share}8 a, {sign}int8 b, {total}8 c) {{
  uint rows[8];
  {total} sums[8];
  ushort columns[16], bits[2];
  vstore8(convert_uint8(as_u{share}8(a)), 0, rows);
  vstore8(c, 0, sums);
  vstore16(as_ushort16(b), 0, columns);
  for (int row = 0; row < 8; row++)
    for (int at = 0; at < 32; at += {32 // depth}) {{
      vstore2(as_ushort2(intel_sub_group_shuffle(rows[row], at / {32 // lanes})), 0, bits);
      sums[row] += {_TERMS[element].format(per_lane=16 // lanes, bytes=32 // lanes)};
    }}
  return vload8(0, sums);
}}
"""


def _add_matrix_units(lanes: int) -> None:
    extended, matrices = dialects._extended, extensions.intel_matrices(lanes)
    matrices |= {f"mma_{element}": _product(element, lanes) + matrices[f"mma_{element}"] for element in _TERMS}
    dialects.narrowest_subgroup = lambda device: lanes
    dialects._extended = lambda device, helpers: extended(device, helpers | matrices)


dialects.is_gpu = devices.is_gpu = lambda device: True
# Intel's CPU runtime offers subgroups of 4, which its GPUs lack. For AVX2 it miscompiles their gathers.
_narrowest = dialects.narrowest_subgroup
dialects.narrowest_subgroup = lambda device: max(8, _narrowest(device))
if sys.argv[1].isdigit():
    _add_matrix_units(int(sys.argv.pop(1)))
main()
