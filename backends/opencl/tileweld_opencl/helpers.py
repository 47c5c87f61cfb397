"""Functions that generated code calls. A kernel gets only those that it uses."""

from tileweld.plugin import Fragment, Type

_SCALARS = {"f32": "float", "i32": "int", "u32": "uint", "bool": "int"}


def c_type(type_: Type | Fragment) -> str:
    if isinstance(type_, Fragment):
        if type_.role == "accumulator":
            return f"{_SCALARS[type_.element]}8"
        return "uint8" if type_.shape.m == 8 else "uint4"  # Intel's, and NVIDIA's.
    if type_.lanes == 1:
        return "bool" if type_.scalar == "bool" else _SCALARS[type_.scalar]
    return f"{_SCALARS[type_.scalar]}{type_.lanes}"


def function(result: str, head: str, *lines: str) -> str:
    return "\n".join([f"static inline {result} {head} {{", *(f"  {line}" for line in lines), "}"])


def _assembly(result: str, head: str, text: str, output: str, inputs: str, qualifier: str = "") -> str:
    return function(result, head, f"{result} r;", f'asm{qualifier}("{text}" : "={output}"(r) : {inputs});', "return r;")


def _multiply_add(type_: str) -> str:
    # The built-in is emulated where there's no fused instruction, and PoCL's is slow to compile.
    head = f"fma_{type_}({type_} a, {type_} b, {type_} c)"
    return function(type_, head, "#pragma OPENCL FP_CONTRACT ON", "return a * b + c;")


PORTABLE = {
    **{f"fma_float{lanes}": _multiply_add(f"float{lanes}") for lanes in ("", 2, 4, 8, 16)},
    "pack_half": function(
        "uint",
        "pack_half(float a, float b)",
        "ushort h[2];",
        "vstore_half_rte(a, 0, (half *)h);",
        "vstore_half_rte(b, 1, (half *)h);",
        "return h[0] | (uint)h[1] << 16;",
    ),
    "unpack_half_low": function(
        "float", "unpack_half_low(uint w)", "ushort h = w;", "return vload_half(0, (const half *)&h);"
    ),
    "unpack_half_high": function(
        "float", "unpack_half_high(uint w)", "ushort h = w >> 16;", "return vload_half(0, (const half *)&h);"
    ),
}


def _rounding(type_: str, name: str, correction: str) -> str:
    """PoCL's own convert to int first, so for a constant that is large or NaN, LLVM takes the kernel for undefined."""
    return function(
        type_,
        f"{name}_{type_}({type_} x)",
        f"const {type_} size = fabs(x), r = copysign(size + 0x1p23f - 0x1p23f, x);",
        f"return size < 0x1p23f ? {correction} : x;",
    )


_CORRECTIONS = {"rint": "r", "floor": "(r > x ? r - 1 : r)", "ceil": "copysign(r < x ? r + 1 : r, x)"}
POCL = PORTABLE | {
    f"{name}_float{lanes}": _rounding(f"float{lanes}", name, correction)
    for name, correction in _CORRECTIONS.items()
    for lanes in ("", 2, 4, 8, 16)
}


def _load_fragment(name: str, line: str, element: str, modifier: str = "") -> str:
    """ldmatrix reads four 8 × 8 blocks, each from the addresses that eight of the lanes give."""
    return function(
        "uint4",
        f"{name}(local const uint4 *p, int stride)",
        "const int lane = get_local_id(0) & 31;",
        f"const uint address = (uint)(size_t)(p + ({line}) * stride + ({element}));",
        "uint a, b, c, d;",
        f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{%0, %1, %2, %3}}, [%4];"',
        '  : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address) : "memory");',
        "return (uint4)(a, b, c, d);",
    )


def _mma(name: str, scalar: str, instruction: str) -> str:
    """A 16 × 16 accumulator is two of the hardware's 16 × 8."""
    register = "f" if scalar == "float" else "r"
    lines = [f"{scalar} " + ", ".join(f"c{at} = c.s{at}" for at in range(8)) + ";"]
    for first, rhs in ((0, "xy"), (4, "zw")):
        totals = ", ".join(f'"+{register}"(c{first + at})' for at in range(4))
        factors = ", ".join([*(f'"r"(a.{lane})' for lane in "xyzw"), *(f'"r"(b.{lane})' for lane in rhs)])
        lines += [
            f'asm volatile("mma.sync.aligned.{instruction} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, "',
            f'  "{{%0, %1, %2, %3}};" : {totals} : {factors});',
        ]
    result = f"return ({scalar}8)(c0, c1, c2, c3, c4, c5, c6, c7);"
    return function(f"{scalar}8", f"{name}(uint4 a, uint4 b, {scalar}8 c)", *lines, result)


def _copy(name: str, caching: str) -> str:
    """cg bypasses L1. Where many workgroups then queue for the same few lines, it is up to five times as slow as ca."""
    return function(
        "void",
        f"{name}(local uint4 *target, global const uint4 *source, bool valid)",
        f'asm volatile("cp.async.{caching}.shared.global [%0], [%1], 16, %2;"',
        '  :: "r"((uint)(size_t)target), "l"((ulong)source), "r"(valid ? 16 : 0) : "memory");',
    )


def _exp(type_: Type) -> str:
    """Two instructions for each lane, where the built-in takes eight."""
    name, lanes = c_type(type_), [f"r{at}" for at in range(type_.lanes)]
    parts = [f"power.s{at}" for at in range(type_.lanes)] if type_.lanes > 1 else ["power"]
    lines = [f'asm("ex2.approx.ftz.f32 %0, %1;" : "=f"({r}) : "f"({x}));' for r, x in zip(lanes, parts, strict=True)]
    start = f"const {name} power = a * M_LOG2E_F;", f"float {', '.join(lanes)};"
    return function(name, f"exp_{name}({name} a)", *start, *lines, f"return ({name})({', '.join(lanes)});")


_THREE_WORDS = '"r"(a), "r"(b), "r"(c)'

#: NVIDIA's OpenCL exposes none of these as extensions, but its compiler takes inline PTX.
PTX = PORTABLE | {
    "pack_half": _assembly(
        "uint",
        "pack_half(float a, float b)",
        "{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}",
        "r",
        '"f"(a), "f"(b)',
    ),
    **{
        f"unpack_half_{half}": _assembly(
            "float",
            f"unpack_half_{half}(uint w)",
            f"{{.reg .f16 low, high; mov.b32 {{low, high}}, %1; cvt.f32.f16 %0, {half};}}",
            "f",
            '"r"(w)',
        )
        for half in ("low", "high")
    },
    "dot4_i8": _assembly("uint", "dot4_i8(uint a, uint b, uint c)", "dp4a.s32.s32 %0, %1, %2, %3;", "r", _THREE_WORDS),
    "dot4_u8": _assembly("uint", "dot4_u8(uint a, uint b, uint c)", "dp4a.u32.u32 %0, %1, %2, %3;", "r", _THREE_WORDS),
    "shuffle_xor": _assembly(
        "uint",
        "shuffle_xor(uint a, int mask)",
        "shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;",
        "r",
        '"r"(a), "r"(mask)',
        " volatile",
    ),
    "quick_exp2": _assembly("float", "quick_exp2(float a)", "ex2.approx.ftz.f32 %0, %1;", "f", '"f"(a)'),
    **{f"exp_{c_type(type_)}": _exp(type_) for type_ in (Type("f32", lanes) for lanes in (1, 2, 4))},
    "load_lhs": _load_fragment("load_lhs", "lane & 15", "lane >> 4"),
    "load_rhs": _load_fragment("load_rhs", "(lane & 7) + (lane >> 4) * 8", "lane >> 3 & 1"),
    "load_rhs_transposed": _load_fragment("load_rhs_transposed", "lane & 15", "lane >> 4", ".trans"),
    "mma_f16": _mma("mma_f16", "float", "m16n8k16.row.col.f32.f16.f16.f32"),
    "mma_bf16": _mma("mma_bf16", "float", "m16n8k16.row.col.f32.bf16.bf16.f32"),
    "mma_i8": _mma("mma_i8", "int", "m16n8k32.row.col.s32.s8.s8.s32"),
    "mma_u8": _mma("mma_u8", "int", "m16n8k32.row.col.s32.u8.u8.s32"),
    "store_accumulator": function(
        "void",
        "store_accumulator(local uint4 *p, int stride, uint8 c)",
        "const int lane = get_local_id(0) & 31;",
        "local uint2 *upper = (local uint2 *)(p + (lane >> 2) * stride) + (lane & 3), *lower = upper + 16 * stride;",
        "upper[0] = c.s01;",
        "lower[0] = c.s23;",
        "upper[4] = c.s45;",
        "lower[4] = c.s67;",
    ),
    "load_accumulator": function(
        "float8",
        "load_accumulator(local const uint4 *p, int stride)",
        "const int lane = get_local_id(0) & 31;",
        "local const uint2 *upper = (local const uint2 *)(p + (lane >> 2) * stride) + (lane & 3);",
        "local const uint2 *lower = upper + 16 * stride;",
        "return as_float8((uint8)(upper[0], lower[0], upper[4], lower[4]));",
    ),
    "copy_async": _copy("copy_async", "ca"),
    "copy_once": _copy("copy_once", "cg"),
}

#: From compute capability 8.0 on, as the matrix instructions are.
RECENT_PTX = PTX | {
    name: _assembly("uint", f"{name}(float a, float b)", f"cvt.rn.{pair}.f32 %0, %2, %1;", "r", '"f"(a), "f"(b)')
    for name, pair in (("pack_half", "f16x2"), ("pack_bfloat", "bf16x2"))
}
