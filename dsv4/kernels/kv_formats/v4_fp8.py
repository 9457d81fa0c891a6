"""DeepSeek-V4's FP8 cache: a page holds its rows' E4M3 values and BF16 RoPE, then their UE8M0 scales."""

from collections.abc import Callable, Sequence

from cutlass import Float32, Int32, Int64

from dsv4.kernels.common.ptx.arith import permute_bytes
from dsv4.kernels.kv_formats.dequantizer import PAGED, Dequantizer, KvCacheView, KvRow


class V4Fp8Dequantizer(Dequantizer):
    def locate_row(self, cache: KvCacheView, page: Int32, row: Int32) -> KvRow:
        kv_format, page_start = self.kv_format, cache.pages.starts.get_row_address(page)
        values = page_start + Int64(row) * kv_format.value_bytes
        scales = page_start + Int64(cache.page_size) * kv_format.value_bytes + Int64(row) * kv_format.scale_bytes
        return KvRow(values, scales, values + kv_format.nope_bytes, Int32(PAGED))

    def unpack_scales(
        self, words: Sequence[Int32], kind: Int32, factor: float, convert_ue8m0: Callable[[Int32], Float32]
    ) -> list[Float32]:
        num_scales = self.kv_format.nope_dim // self.kv_format.scale_block
        return [convert_ue8m0(permute_bytes(words[i // 4], 0, 0x4440 + i % 4)) for i in range(num_scales)]
