"""The device-side interface of a KV format: where a row's values, scales and RoPE are, and what its scales mean."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cutlass import Float32, Int32, Int64

from dsv4.kernels.common.params import MatrixView
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.kv_formats.config import KvFormat

SKIPPED, PAGED, SPLIT = range(3)
"""The kinds of row: an invalid index, a row in `KvCacheView.pages`, and a row of a `SplitFp8Cache`."""


class PagesView(NamedTuple):
    starts: MatrixView
    row_stride_bytes: Int64

    def get_row_address(self, page: Int32, row: Int32) -> Int64:
        return self.starts.get_row_address(page) + self.row_stride_bytes * Int64(row)


class KvCacheView(NamedTuple):
    """A cache's tensors. Only a `SplitFp8Cache`, which is viewed as pages of one row, has `scales`."""

    pages: PagesView
    page_count: Int32
    page_size: Int32
    scales: MatrixView
    rope: PagesView


class KvRow(NamedTuple):
    """The global-memory addresses of a row's parts, and the row's kind."""

    values: Int64
    scales: Int64
    rope: Int64
    kind: Int32


class Dequantizer(ABC):
    """Each format's module implements this. The element conversions that formats share are in `e4m3`."""

    def __init__(self, kv_format: KvFormat) -> None:
        self.kv_format = kv_format

    def locate_row(self, cache: KvCacheView, page: Int32, row: Int32) -> KvRow:
        """By default a row's scales follow its noPE values. `rope` is valid only with `has_separate_rope`."""
        values = cache.pages.get_row_address(page, row)
        return KvRow(values, values + self.kv_format.nope_bytes, cache.rope.get_row_address(page, row), Int32(PAGED))

    def load_scale_words(self, row: KvRow) -> list[Int32]:
        """The row's raw scales, or zeros for a skipped row."""
        return memory.load_global_or(row.scales, [Int32(0)] * (self.kv_format.scale_bytes // 4), row.kind == PAGED)

    @abstractmethod
    def unpack_scales(
        self, words: Sequence[Int32], kind: Int32, factor: float, convert_ue8m0: Callable[[Int32], Float32]
    ) -> list[Float32]:
        """The FP32 scale of each scale block times `factor`, from a row's raw scales.

        `convert_ue8m0` converts one byte and applies `factor`, since the kernel decides which range must be exact.
        """
