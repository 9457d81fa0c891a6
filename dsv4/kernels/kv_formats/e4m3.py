"""Exact conversion of E4M3 values with UE8M0 scales to 16-bit floats.

To BF16: with its bits shifted into position, an E4M3 value reads as 2^-120 of itself, subnormals included. One
multiplication by the scale multiplier, 2^120 times the scale, completes the conversion. That product overflows for
scales above 2^7; the multiplier is then the negated scale, and the conversion takes two multiplications.

To FP16 takes half as many instructions, since the hardware converts. The QK MMA uses this FP16 path for scales from
2^-19 to 2^2, |q| below 1024 and |softmax scale| up to 1/3. In that range keys are exact, and so are queries down to
2^-23, below which rounding cannot change a logit by 2e-4. A block with any value outside it takes the slower BF16 path.

The hardware conversion propagates the NaN bytes 0x7F and 0xFF, but `shift_to_bf16` reads them as 480, so every QK MMA
that uses it also calls `flag_nan_bytes`. A NaN score makes the whole output row NaN, so the PV MMA needs no test.
"""

from collections.abc import Sequence

from cutlass import Boolean, Int32

from dsv4.kernels.common.ptx.arith import lop3_b32, make_b32, permute_bytes
from dsv4.kernels.common.ptx.convert import mul_16x2, pack_pair, unpack_e4m3, unpack_pair

EXPONENT_BIAS_GAP = 120
BOTH_HALVES = 0x00010001
SIGN = 1 << 15
NAN_PAIR = 0x7FFF * BOTH_HALVES
"""Two NaNs, in both BF16 and FP16."""

KEY_SHIFT, QUERY_SHIFT = 5, 6
"""In FP16, keys and queries are 2^shift times their values."""
FP16_PATH_SCALE_BYTES = range(127 - 14 - KEY_SHIFT, 127 + 8 - KEY_SHIFT)
FP16_PATH_MAX_ROW_SCALE = 2.0 ** (FP16_PATH_SCALE_BYTES[-1] - 127)
FP16_PATH_QUERY_LIMIT = 2.0 ** (16 - QUERY_SHIFT)
FP16_PATH_MAX_SOFTMAX_SCALE = 0.5
"""In base 2."""

ADJACENT = 0x9180, 0xB3A2
"""Selects bytes (0, 1) and (2, 3) of a word, each sign-extended."""
ALTERNATE = 0xA280, 0xB391
"""Selects bytes (0, 2) and (1, 3)."""


def encode_bf16_power(exponent: int) -> int:
    """The BF16 bits of 2^`exponent`."""
    return 127 + exponent << 7


def make_scale_multipliers(words: Sequence[Int32], large: bool) -> list[Int32]:
    """The BF16 multiplier pairs for a key's scale bytes. `large` permits scales that are above 2^7 or NaN."""
    pairs = [permute_bytes(x, 0, selector) for x in words for selector in (0x4140, 0x4342)]
    if not large:
        return [(x + EXPONENT_BIAS_GAP * BOTH_HALVES) * 128 for x in pairs]
    overflows = [((x + (EXPONENT_BIAS_GAP + 1) * BOTH_HALVES) >> 8) & BOTH_HALVES for x in pairs]
    # The byte 0xFF gives an infinite multiplier, which bit 6 of the mantissa turns into NaN.
    return [
        (x + EXPONENT_BIAS_GAP * BOTH_HALVES + overflow * (256 - EXPONENT_BIAS_GAP)) * 128
        | ((x + BOTH_HALVES) >> 2) & 0x40 * BOTH_HALVES
        for x, overflow in zip(pairs, overflows, strict=True)
    ]


def has_large_scale(scales: Int32) -> Boolean:
    """Whether any of four bytes is above 2^7."""
    return ((scales & 0x7F7F7F7F) + (EXPONENT_BIAS_GAP + 1) * 0x01010101 & scales & make_b32(0x80808080)) != 0


def has_scale_outside_fp16_path(words: Sequence[Int32]) -> Boolean:
    """Test a key's seven scale bytes. After subtracting the lowest, a byte in range has no borrow and is small."""
    lowest, headroom = (x * 0x01010101 for x in (FP16_PATH_SCALE_BYTES.start, 128 - len(FP16_PATH_SCALE_BYTES)))
    low, high = ((x - lowest) | (x - lowest + headroom) for x in words)
    return ((low & make_b32(0x80808080)) | (high & 0x00808080)) != 0


def flag_nan_bytes(flags: Int32, *words: Int32) -> Int32:
    """Accumulate into `flags`, initially 0, whether any of the four E4M3 bytes in each of `words` is NaN.

    Adding 1 flips bit 7 of a byte only for 0x7F and 0xFF, and carries into the next byte only for 0xFF.
    """
    for word in words:
        flags = lop3_b32(flags, word, word + 0x01010101, 0xF6)
    return flags


def has_nan_flag(flags: Int32) -> Boolean:
    """Test a result of `flag_nan_bytes`."""
    return (flags & make_b32(0x80808080)) != 0


def shift_to_bf16(word: Int32, selector: int) -> Int32:
    """The two bytes of `word` that `selector` picks, in BF16 and scaled by 2^-120."""
    return (permute_bytes(word, 0, selector) * 16) & make_b32(0x87F087F0)


def dequantize_to_bf16(word: Int32, selector: int, multipliers: Int32, large: bool) -> Int32:
    """The two bytes of `word` that `selector` picks, each times its half of `multipliers`."""
    pair = shift_to_bf16(word, selector)
    if large:
        gap = permute_bytes(multipliers, 0, 0xBB99) & (EXPONENT_BIAS_GAP << 7) * BOTH_HALVES
        gap += encode_bf16_power(0) * BOTH_HALVES
        pair, multipliers = mul_16x2(pair, gap), multipliers & (SIGN - 1) * BOTH_HALVES
    return mul_16x2(pair, multipliers)


def convert_multipliers_to_fp16(multipliers: Int32) -> Int32:
    """Convert a pair from `make_scale_multipliers`, including the factor 2^`KEY_SHIFT`."""
    return (multipliers - (encode_bf16_power(EXPONENT_BIAS_GAP - 15 - KEY_SHIFT)) * BOTH_HALVES) * 8


def dequantize_to_fp16(word: Int32, half: int, multiplier: Int32) -> Int32:
    return mul_16x2(unpack_e4m3(word, half), multiplier, "f16")


def convert_nope_queries(pair: Int32) -> Int32:
    low, high = unpack_pair(mul_16x2(pair, Int32(encode_bf16_power(QUERY_SHIFT) * BOTH_HALVES)))
    return pack_pair(low, high, "f16")


def convert_rope_queries(pair: Int32) -> Int32:
    """RoPE stays BF16, and its queries carry both the query shift and the key shift."""
    return mul_16x2(pair, Int32(encode_bf16_power(QUERY_SHIFT + KEY_SHIFT) * BOTH_HALVES))


def is_query_outside_fp16_path(max_abs: Int32) -> Boolean:
    """Test a pair from `max_abs_bf16x2`."""
    low, high = unpack_pair(max_abs)
    return ~((low < FP16_PATH_QUERY_LIMIT) & (high < FP16_PATH_QUERY_LIMIT))
