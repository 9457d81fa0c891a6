"""A `SplitFp8Cache`, with separate tensors for values, FP32 row scales and RoPE, or a V4 cache: decided at run time."""

from collections.abc import Callable, Sequence

from cutlass import Float32, Int32

from dsv4.kernels.common.control_flow import select
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.kv_formats.dequantizer import PAGED, SPLIT, KvCacheView, KvRow
from dsv4.kernels.kv_formats.v4_fp8 import V4Fp8Dequantizer


class V4OrSplitFp8Dequantizer(V4Fp8Dequantizer):
    def locate_row(self, cache: KvCacheView, page: Int32, row: Int32) -> KvRow:
        v4_row, is_split = super().locate_row(cache, page, row), cache.scales.address != 0
        scales = select(is_split, cache.scales.get_row_address(page), v4_row.scales)
        rope = select(is_split, cache.rope.starts.get_row_address(page), v4_row.rope)
        return KvRow(v4_row.values, scales, rope, select(is_split, SPLIT, PAGED))

    def load_scale_words(self, row: KvRow) -> list[Int32]:
        """For a split row, the first word is its FP32 scale."""
        first, *others = super().load_scale_words(row)
        return [*memory.load_global_or(row.scales, [first], row.kind == SPLIT), *others]

    def unpack_scales(
        self, words: Sequence[Int32], kind: Int32, factor: float, convert_ue8m0: Callable[[Int32], Float32]
    ) -> list[Float32]:
        row_scale = words[0].bitcast(Float32) * factor
        return [select(kind == SPLIT, row_scale, x) for x in super().unpack_scales(words, kind, factor, convert_ue8m0)]
