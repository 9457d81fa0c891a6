"""Conversions between FP32 and narrower floats, and arithmetic on pairs of 16-bit floats packed in an Int32."""

from collections.abc import Sequence

from cutlass import Float32, Int16, Int32

from dsv4.kernels.common.ptx.arith import bitcast_to_b32, bitcast_to_f32, make_b32, max_f32
from dsv4.kernels.common.ptx.asm import emit_ptx

F32_EXPONENT_MASK = 0x7F800000


def pack_pair(low: Float32, high: Float32, dtype: str = "bf16") -> Int32:
    return emit_ptx(f"cvt.rn.{dtype}x2.f32 $0, $1, $2;", high, low, returns=[Int32], pure=True)[0]


def unpack_pair(pair: Int32, dtype: str = "bf16") -> list[Float32]:
    if dtype == "bf16":
        return [bitcast_to_f32(pair << 16), bitcast_to_f32(pair & -0x10000)]
    halves = pair, pair >> 16
    return [emit_ptx("cvt.f32.f16 $0, $1;", Int16(half), returns=[Float32], pure=True)[0] for half in halves]


def pack_16x2(values: Sequence[Float32], dtype: str = "bf16") -> list[Int32]:
    """Round consecutive `values` to pairs of `dtype`."""
    return [pack_pair(values[i], values[i + 1], dtype) for i in range(0, len(values), 2)]


def unpack_16x2(pairs: Sequence[Int32], dtype: str = "bf16") -> list[Float32]:
    return [value for pair in pairs for value in unpack_pair(pair, dtype)]


def mul_16x2(a: Int32, b: Int32, dtype: str = "bf16") -> Int32:
    """Multiply pairs elementwise, preserving subnormals."""
    return emit_ptx(f"mul.rn.{dtype}x2 $0, $1, $2;", a, b, returns=[Int32], pure=True)[0]


def mul_16x2_by_fma(a: Int32, b: Int32, dtype: str) -> Int32:
    """`mul_16x2` as `a * b + -0`, since Ampere has FMA but no multiplication for BF16."""
    return emit_ptx(f"fma.rn.{dtype}x2 $0, $1, $2, $3;", a, b, make_b32(0x80008000), returns=[Int32], pure=True)[0]


def max_16x2(a: Int32, b: Int32, dtype: str = "bf16") -> Int32:
    """The elementwise maximum, which propagates NaN."""
    return emit_ptx(f"max.NaN.{dtype}x2 $0, $1, $2;", a, b, returns=[Int32], pure=True)[0]


def max_abs_bf16x2(running_max: Int32, *pairs: Int32) -> Int32:
    """The elementwise maximum of `running_max` and the absolute values of `pairs`, which propagates NaN."""
    for pair in pairs:
        running_max = max_16x2(running_max, emit_ptx("abs.bf16x2 $0, $1;", pair, returns=[Int32], pure=True)[0])
    return running_max


def broadcast_half(pair: Int32, half: int) -> Int32:
    """The low (0) or high (1) `half` of `pair` in both halves. ptxas folds this into packed arithmetic."""
    name = ("low", "high")[half]
    text = f"{{\n.reg .b16 low, high;\nmov.b32 {{low, high}}, $1;\nmov.b32 $0, {{{name}, {name}}};\n}}"
    return emit_ptx(text, pair, returns=[Int32], pure=True)[0]


def unpack_e4m3(word: Int32, half: int) -> Int32:
    """The low (0) or high (1) two of the four E4M3 values in `word`, as an FP16 pair."""
    text = f"{{\n.reg .b16 c0, c1;\nmov.b32 {{c0, c1}}, $1;\ncvt.rn.f16x2.e4m3x2 $0, c{half};\n}}"
    return emit_ptx(text, word, returns=[Int32], pure=True)[0]


def pack_e4m3x4(values: Sequence[Float32]) -> Int32:
    """Round four `values` to E4M3 with saturation, the first in the lowest byte."""
    opcode = "cvt.rn.satfinite.e4m3x2.f32"
    text = f"{{\n.reg .b16 a, b;\n{opcode} a, $2, $1;\n{opcode} b, $4, $3;\nmov.b32 $0, {{a, b}};\n}}"
    return emit_ptx(text, *values, returns=[Int32], pure=True)[0]


def pack_e2m1x8(values: Sequence[Float32]) -> Int32:
    """Round eight `values` to E2M1 with ties to even and saturation, the first in the lowest nibble. Blackwell only."""
    pairs = "".join(f"cvt.rn.satfinite.e2m1x2.f32 b{i}, ${2 * i + 2}, ${2 * i + 1};\n" for i in range(4))
    text = f"{{\n.reg .b8 b0, b1, b2, b3;\n{pairs}mov.b32 $0, {{b0, b1, b2, b3}};\n}}"
    return emit_ptx(text, *values, returns=[Int32], pure=True)[0]


def round_magnitude(value: Float32, mantissa_bits: int, bias: int) -> tuple[Float32, Int32]:
    """Round to a narrow float format with ties to even, for GPUs that have no instruction for it.

    Returns the rounded value and its encoding. `value` must be non-negative and within the format's range.
    """
    # Adding this constant leaves FP32 with only the mantissa bits of `value` that the format has.
    power_of_two = max_f32(bitcast_to_f32(bitcast_to_b32(value) & F32_EXPONENT_MASK), 2.0 ** (1 - bias))
    rounding_constant = power_of_two * 2.0 ** (23 - mantissa_bits)
    rounded = value + rounding_constant - rounding_constant
    return rounded, bitcast_to_b32(rounded * 2.0 ** (bias - 127)) >> (23 - mantissa_bits)
