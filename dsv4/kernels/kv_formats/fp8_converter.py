"""Converts E4M3 to 16-bit MMA operands without the scales, which instead multiply FP32 scores and probabilities.

The FP16 path needs scales within `FP16_PATH_SCALE_EXPONENTS` and queries within `e4m3.FP16_PATH_QUERY_LIMIT`. There the
error of a probability times its scale is at most 2^-20 of that of the key with the highest probability. The BF16 path
is exact for every value.
"""

import math
from collections.abc import Sequence

from cutlass import Float32, Int32

from dsv4.kernels.common.control_flow import select
from dsv4.kernels.common.ptx.arith import make_b32, permute_bytes
from dsv4.kernels.common.ptx.convert import mul_16x2_by_fma, unpack_e4m3
from dsv4.kernels.kv_formats.e4m3 import (
    ADJACENT,
    ALTERNATE,
    BOTH_HALVES,
    EXPONENT_BIAS_GAP,
    NAN_PAIR,
    QUERY_SHIFT,
    encode_bf16_power,
    flag_nan_bytes,
    has_nan_flag,
    shift_to_bf16,
)

FP16_PATH_SCALE_EXPONENTS = -17, 0
"""The base-2 exponents of the smallest and the largest scale."""
PROB_SHIFT, SCALE_SHIFT = 9, 3
"""In FP16, probabilities and scales are 2^shift times their values."""


class Fp8Converter:
    def __init__(self, is_pre_hopper: bool, is_bf16_path: bool) -> None:
        self.is_bf16_path, self._use_hardware_cvt = is_bf16_path, not (is_bf16_path or is_pre_hopper)
        self.dtype = "bf16" if is_bf16_path else "f16"
        unit_value = 2.0 if is_bf16_path else 1.0 if self._use_hardware_cvt else 2.0**-8
        """The converted value of an E4M3 1. The BF16 path doubles it, so that half of any scale fits in FP32."""
        self.score_factor = 1 / unit_value / (1 if is_bf16_path else 2**QUERY_SHIFT)
        self.output_factor = 1.0 if is_bf16_path else 2.0 ** -(PROB_SHIFT + SCALE_SHIFT) / unit_value

    def convert_adjacent(self, word: Int32) -> list[Int32]:
        """Bytes (0, 1) and bytes (2, 3)."""
        return (
            [unpack_e4m3(word, half) for half in range(2)]
            if self._use_hardware_cvt
            else self._convert_with_bit_ops(word, ADJACENT)
        )

    def convert_alternate(self, word: Int32) -> list[Int32]:
        """Bytes (0, 2) and bytes (1, 3)."""
        return (
            self.convert_adjacent(permute_bytes(word, 0, 0x3120))
            if self._use_hardware_cvt
            else self._convert_with_bit_ops(word, ALTERNATE)
        )

    def propagate_nan(self, pair: Int32, words: Sequence[Int32]) -> Int32:
        """Return `pair`, or NaNs if `words` of the same key hold a NaN that `convert_adjacent` makes finite."""
        return (
            pair if self._use_hardware_cvt else select(has_nan_flag(flag_nan_bytes(Int32(0), *words)), NAN_PAIR, pair)
        )

    def _convert_with_bit_ops(self, word: Int32, selectors: Sequence[int]) -> list[Int32]:
        if not self.is_bf16_path:
            return [(permute_bytes(word, 0, selector) * 128) & make_b32(0xBF80BF80) for selector in selectors]
        gap = Int32(encode_bf16_power(EXPONENT_BIAS_GAP + 1) * BOTH_HALVES)
        return [mul_16x2_by_fma(shift_to_bf16(word, selector), gap, "bf16") for selector in selectors]

    def convert_score_scale(self, byte: Int32) -> Float32:
        """The UE8M0 scale times `score_factor`. Only the BF16 path is correct for every value of `byte`."""
        if self.is_bf16_path:
            power = select(byte < 2, (byte + 1) << 21, (byte - 1) << 23).bitcast(Float32)
            return select(byte == 0xFF, math.nan, power)
        return (byte << 23).bitcast(Float32) * self.score_factor
