"""MMA operands in shared memory, as the descriptors of wgmma and tcgen05 lay them out."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dsv4.emulator import floats
from dsv4.emulator.decoder import get_bit_width
from dsv4.emulator.races import Access
from dsv4.emulator.shared import CHUNK_BYTES, SharedMemory, apply_swizzle, get_swizzle_name

MMA_K_BYTES = 32  # the K extent of one instruction


class Layout(NamedTuple):
    start: int
    leading: int
    stride: int
    swizzle_bytes: int  # 16 means no swizzle

    @classmethod
    def from_descriptor(cls, descriptor: int, swizzle_bytes: int) -> "Layout":
        start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
        return cls(start, leading, stride, swizzle_bytes)

    @property
    def mode(self) -> str:
        return get_swizzle_name(self.swizzle_bytes)


@lru_cache(maxsize=8192)
def compute_k_major_offsets(layout: Layout, rows: range, row_bytes: int = MMA_K_BYTES) -> np.ndarray:
    """Offsets of the 16-byte chunks of each row."""
    row, chunk = np.array(rows)[:, None], np.arange(row_bytes // CHUNK_BYTES)
    column_offset = chunk * (layout.leading if layout.swizzle_bytes == CHUNK_BYTES else CHUNK_BYTES)
    return apply_swizzle(
        layout.start + row % 8 * layout.swizzle_bytes + row // 8 * layout.stride + column_offset, layout.swizzle_bytes
    ).ravel()


@lru_cache(maxsize=8192)
def _compute_mn_major_offsets(layout: Layout, rows: range, element_bytes: int) -> np.ndarray:
    """For each k, offsets of the 16-byte chunks that run along the rows."""
    start, leading, stride, swizzle_bytes = layout
    if swizzle_bytes == CHUNK_BYTES:
        leading, stride = stride, leading
    k = np.arange(MMA_K_BYTES // element_bytes)[:, None]
    byte = np.arange(rows.start * element_bytes, rows.stop * element_bytes, CHUNK_BYTES)
    return apply_swizzle(
        start + byte % swizzle_bytes + byte // swizzle_bytes * leading + k % 8 * swizzle_bytes + k // 8 * stride,
        swizzle_bytes,
    ).ravel()


def read_matrix(
    shared: SharedMemory, layout: Layout, rows: range, ptx_type: str, mn_major: bool, access: Access
) -> np.ndarray:
    """The float32 matrix [rows, K]."""
    if not mn_major:
        return floats.decode_floats(
            shared.read_rows(compute_k_major_offsets(layout, rows), CHUNK_BYTES, access), ptx_type
        ).reshape(len(rows), -1)
    data = shared.read_rows(_compute_mn_major_offsets(layout, rows, get_bit_width(ptx_type) // 8), CHUNK_BYTES, access)
    return floats.decode_floats(data, ptx_type).reshape(-1, len(rows)).T
