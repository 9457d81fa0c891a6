"""Unquantized caches: BF16 rows, with or without a separate RoPE tensor."""

from collections.abc import Callable, Sequence

from cutlass import Float32, Int32

from dsv4.kernels.kv_formats.dequantizer import Dequantizer


class Bf16Dequantizer(Dequantizer):
    def unpack_scales(
        self, words: Sequence[Int32], kind: Int32, factor: float, convert_ue8m0: Callable[[Int32], Float32]
    ) -> list[Float32]:
        return []
