"""Helpers that stand on published extensions. Each carries the pragma that it needs."""

from tileweld.plugin import FragmentShape
from tileweld_opencl.helpers import function


def _enabling(extension: str, helpers: dict[str, str]) -> dict[str, str]:
    return {name: f"#pragma OPENCL EXTENSION {extension} : enable\n{text}" for name, text in helpers.items()}


def _dots(signed: str, unsigned: str) -> dict[str, str]:
    return {
        name: function("uint", f"{name}(uint a, uint b, uint c)", f"return c + (uint){product};")
        for name, product in (("dot4_i8", signed), ("dot4_u8", unsigned))
    }


def _shuffle(built_in: str) -> dict[str, str]:
    return {"shuffle_xor": function("uint", "shuffle_xor(uint a, int mask)", f"return {built_in}(a, (uint)mask);")}


HALVES = _enabling(
    "cl_khr_fp16",
    {
        "pack_half": function(
            "uint", "pack_half(float a, float b)", "return as_uint(convert_half2_rte((float2)(a, b)));"
        ),
        "unpack_half_low": function("float", "unpack_half_low(uint w)", "return as_half2(w).s0;"),
        "unpack_half_high": function("float", "unpack_half_high(uint w)", "return as_half2(w).s1;"),
    },
)
#: By extension, the last that a device has being the one to use.
DOT_PRODUCTS = {
    "cl_arm_integer_dot_product_int8": _enabling(
        "cl_arm_integer_dot_product_int8",
        _dots("arm_dot(as_char4(a), as_char4(b))", "arm_dot(as_uchar4(a), as_uchar4(b))"),
    ),
    "cl_khr_integer_dot_product": _dots("dot_4x8packed_ss_int(a, b)", "dot_4x8packed_uu_uint(a, b)"),
}
SHUFFLES = _shuffle("sub_group_shuffle_xor")
INTEL_SHUFFLES = _shuffle("intel_sub_group_shuffle_xor")


def intel_fragments(lanes: int) -> tuple[FragmentShape, ...]:
    floats = FragmentShape("f16", 8, lanes, 16), FragmentShape("bf16", 8, lanes, 16)
    return *floats, FragmentShape("i8", 8, lanes, 32), FragmentShape("u8", 8, lanes, 32)


def intel_matrices(lanes: int) -> dict[str, str]:
    """A lane has a column of the rhs and of the sums, and an equal share of each of the lhs's rows of 32 bytes."""
    share, lane = "int" if lanes == 8 else "short", "const int lane = get_sub_group_local_id();"

    def load(name: str, *lines: str) -> str:
        return function("uint8", f"{name}(local const uint4 *p, int stride)", lane, *lines)

    def words(word: str) -> str:
        return f"return (uint8)({', '.join(word.format(at=at) for at in range(8))});"

    def mma(element: str, depth: int, total: str) -> str:
        sign = "u" * (element == "u8")
        operands = f"as_{sign}{share}8(convert_u{share}8(a)), as_{sign}int8(b), c"
        call = f"return intel_sub_group_{element}_{element}_matrix_mad_k{depth}({operands});"
        return function(total, f"mma_{element}(uint8 a, uint8 b, {total} c)", call)

    return {
        "load_lhs": load("load_lhs", words(f"((local const u{share} *)(p + {{at}} * stride))[lane]")),
        "load_rhs": load("load_rhs", "return (uint8)(p[lane * stride], p[lane * stride + 1]);"),
        "load_rhs_transposed": load(
            "load_rhs_transposed",
            "local const ushort *even = (local const ushort *)p + lane, *odd = even + 8 * stride;",
            words("upsample(odd[{at} * 16 * stride], even[{at} * 16 * stride])"),
        ),
        "mma_f16": mma("f16", 16, "float8"),
        "mma_bf16": mma("bf16", 16, "float8"),
        "mma_i8": mma("i8", 32, "int8"),
        "mma_u8": mma("u8", 32, "int8"),
        "load_accumulator": function(
            "float8",
            "load_accumulator(local const uint4 *p, int stride)",
            lane,
            f"return (float8)({', '.join(f'((local const float *)(p + {row} * stride))[lane]' for row in range(8))});",
        ),
        "store_accumulator": function(
            "void",
            "store_accumulator(local uint4 *p, int stride, uint8 c)",
            lane,
            *(f"((local uint *)(p + {row} * stride))[lane] = c.s{row};" for row in range(8)),
        ),
    }
