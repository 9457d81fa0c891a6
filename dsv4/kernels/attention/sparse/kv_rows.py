"""Locating cache rows in global memory, and copying their raw bytes into a shared-memory stage."""

from collections.abc import Iterator
from typing import Any

from cutlass import Boolean, Int32, Int64

from dsv4.formats.kv_cache import VALUE_BYTES
from dsv4.kernels.attention.sparse.cta_context import CtaContext
from dsv4.kernels.attention.sparse.params import KvSource
from dsv4.kernels.common.control_flow import select
from dsv4.kernels.common.ptx.arith import is_in_range
from dsv4.kernels.kv_formats.dequantizer import SKIPPED, KvRow
from dsv4.kernels.kv_formats.table import get_dequantizer

SEGMENT_BYTES = 64
"""A staged V4 row is nine segments: seven groups in FP8, then the two halves of RoPE."""
SKIPPED_BIT = 1
"""Marks a skipped row in the low bits of its aligned address."""


def locate_row(cta: CtaContext, source: KvSource, page: Int32, row: Int32) -> KvRow:
    kv_row = get_dequantizer(cta.config.kv_format).locate_row(source.cache, page, row)
    return kv_row._replace(kind=select(is_in_range(page, source.cache.page_count), kv_row.kind, SKIPPED))


def get_stage_offset(key: Any, chunk: Any) -> Int32:
    """The byte offset in a stage of the 16-byte `chunk` of `key`. The same chunk of eight keys covers all banks.

    Padding each row by 16 bytes would do that too, but cp.async would then request half of the L2 sectors twice.
    """
    return key * VALUE_BYTES + ((chunk ^ ((key >> 1) & 3)) << 4)


def iterate_copy_chunks(
    cta: CtaContext, target: Int32, source: Int64, length: int, misalignment: Int32 | None = None
) -> Iterator[tuple[Int32, Int64, Boolean | None]]:
    """Yield this lane's target, source and predicate for each 16-byte copy, where eight lanes copy `length` bytes.

    `target` is this lane's first. A V4 row starts in either half of a 128-byte cache line, and copies of whole lines
    need fewer requests: with a `misalignment` of 0 or 64, the copies start that many bytes before `source`.
    """
    is_shifted = misalignment is not None
    offset = 16 * (cta.lane & 7) - (misalignment if is_shifted else 0)
    target, source = target - misalignment if is_shifted else target, source + Int64(offset)
    for first in range(0, length + SEGMENT_BYTES * is_shifted, 128):
        is_partial = first + 128 > length or (first == 0 and is_shifted)
        yield target + first, source + first, is_in_range(offset + first, length) if is_partial else None
