"""DeepSeek-V3.2's FP8 cache: a row holds its E4M3 values, their FP32 scales, and BF16 RoPE."""

from collections.abc import Callable, Sequence

from cutlass import Float32, Int32

from dsv4.kernels.kv_formats.dequantizer import Dequantizer


class V32Fp8Dequantizer(Dequantizer):
    def unpack_scales(
        self, words: Sequence[Int32], kind: Int32, factor: float, convert_ue8m0: Callable[[Int32], Float32]
    ) -> list[Float32]:
        return [word.bitcast(Float32) * factor for word in words]
