"""Scalar and bitwise arithmetic that the DSL's operators do not compile to a single instruction."""

import math
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, Uint32

from dsv4.kernels.common.ptx.asm import emit_ptx


def _emit_f32(opcode: str, *values: Any) -> Float32:
    operands = ", ".join(f"${i}" for i in range(len(values) + 1))
    return emit_ptx(f"{opcode}.f32 {operands};", *values, returns=[Float32], pure=True)[0]


def exp2_approx(value: Float32) -> Float32:
    return _emit_f32("ex2.approx.ftz", value)


def log2_approx(value: Float32) -> Float32:
    return _emit_f32("lg2.approx.ftz", value)


def rcp_approx(value: Float32) -> Float32:
    return _emit_f32("rcp.approx.ftz", value)


def rsqrt_approx(value: Float32) -> Float32:
    return _emit_f32("rsqrt.approx.ftz", value)


def max_f32(a: Any, b: Any) -> Float32:
    """If one operand is NaN, the result is the other."""
    return _emit_f32("max", a, b)


def min_f32(a: Any, b: Any) -> Float32:
    """If one operand is NaN, the result is the other."""
    return _emit_f32("min", a, b)


def abs_f32(value: Float32) -> Float32:
    return _emit_f32("abs", value)


def is_finite(value: Float32) -> Boolean:
    return abs_f32(value) < math.inf


def fma_f32(a: Float32, b: Float32, c: Float32) -> Float32:
    """`a * b + c`, rounded once."""
    return _emit_f32("fma.rn", a, b, c)


def div_rn_f32(a: Any, b: Any) -> Float32:
    """`a / b`, correctly rounded, subnormals included."""
    return _emit_f32("div.rn", a, b)


def max_s32(a: Any, b: Any) -> Int32:
    return emit_ptx("max.s32 $0, $1, $2;", a, b, returns=[Int32], pure=True)[0]


def min_s32(a: Any, b: Any) -> Int32:
    return emit_ptx("min.s32 $0, $1, $2;", a, b, returns=[Int32], pure=True)[0]


def div_u32(a: Any, b: Any) -> Int32:
    """`a // b` for non-negative operands. The DSL's `//` costs extra instructions for Python's sign rules."""
    return Int32(Uint32(a) // Uint32(b))


def divmod_u32(a: Any, b: Any) -> tuple[Int32, Int32]:
    quotient = div_u32(a, b)
    return quotient, a - quotient * b


def ceil_div_u32(a: Any, b: Any) -> Int32:
    return div_u32(a + (b - 1), b)


def is_in_range(index: Any, limit: Any) -> Boolean:
    """`0 <= index < limit`, as one unsigned comparison."""
    return Uint32(index) < Uint32(limit)


def make_b32(bits: int) -> Int32:
    """The Int32 constant with the unsigned 32-bit pattern `bits`."""
    return Int32(bits - (bits >> 31 << 32))


def split_b64(value: Int64) -> list[Int32]:
    """The low word of `value`, then the high word."""
    return [Int32(value), Int32(value >> 32)]


def pack_b64(low: Int32, high: Int32) -> Int64:
    return emit_ptx("mov.b64 $0, {$1, $2};", low, high, returns=[Int64], pure=True)[0]


def bitcast_to_b32(value: Float32) -> Int32:
    return emit_ptx("mov.b32 $0, $1;", value, returns=[Int32], pure=True)[0]


def bitcast_to_f32(bits: Int32) -> Float32:
    return emit_ptx("mov.b32 $0, $1;", bits, returns=[Float32], pure=True)[0]


def rotate_left(word: Int32, count: int) -> Int32:
    return emit_ptx(f"shf.l.wrap.b32 $0, $1, $1, {count};", word, returns=[Int32], pure=True)[0] if count else word


def make_low_mask(bit_count: Int32) -> Int32:
    """A word whose lowest `bit_count` bits are set. `bit_count` is clamped to the range 0 to 32."""
    return ~emit_ptx("shl.b32 $0, -1, $1;", max_s32(bit_count, 0), returns=[Int32], pure=True)[0]


def lop3_b32(a: Any, b: Any, c: Any, truth_table: int) -> Int32:
    """The bitwise function of three words that gives `truth_table` for the operands 0xF0, 0xCC and 0xAA."""
    return emit_ptx(f"lop3.b32 $0, $1, $2, $3, {truth_table:#x};", a, b, c, returns=[Int32], pure=True)[0]


def mask_or(word: Int32, mask: int, set_bits: int) -> Int32:
    """`word & mask | set_bits`."""
    return lop3_b32(word, mask, set_bits, 0xEA)


def permute_bytes(a: Int32, b: Any, selector: Any) -> Int32:
    """Four of the eight bytes of (a, b), one for each nibble of `selector`, whose top bit replicates the sign."""
    return emit_ptx("prmt.b32 $0, $1, $2, $3;", a, b, selector, returns=[Int32], pure=True)[0]
