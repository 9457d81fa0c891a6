"""The state that the warp roles of an sm80 CTA share. Each consumer warp has 128 channels, in two groups."""

import copy
from collections.abc import Callable
from typing import Any, Self

from cutlass import Int32

from dsv4.kernels.attention.sparse.cta_context import CTA_BARRIER, CtaContext
from dsv4.kernels.attention.sparse.kv_rows import get_stage_offset
from dsv4.kernels.attention.sparse.params import SparseParams
from dsv4.kernels.attention.sparse.sm80.config import (
    KEYS_PER_STEP,
    SCORE_BUFFER_BYTES,
    TABLE_ENTRIES,
    THREADS_PER_ROLE,
    WARPS_PER_ROLE,
    Sm80SmemLayout,
    SparseSm80Config,
)
from dsv4.kernels.common.control_flow import if_else
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.warp import make_warp_uniform


def get_table_idx(step_idx: Int32) -> Int32:
    """The index of a step's first key in the per-key tables."""
    return step_idx * KEYS_PER_STEP & TABLE_ENTRIES - 1


class Sm80CtaContext(CtaContext):
    config: SparseSm80Config
    group_is_quantized: tuple[bool, bool]
    """Whether each of this warp's two groups is FP8. Set only inside `specialize_by_warp`."""

    def __init__(self, config: SparseSm80Config, params: SparseParams, first_warp: int) -> None:
        """`warp` is the index within the role, which starts at `first_warp`."""
        self.layout = Sm80SmemLayout(config)
        super().__init__(config, params, make_warp_uniform(memory.get_smem_base()))
        self._warp -= first_warp
        self.cta_set_idx += params.first_token

    @property
    def split_cta_stride(self) -> Any:
        return 1

    def specialize_by_warp(self, body: Callable[[Self], None]) -> None:
        def run_body(*group_is_quantized: Any) -> None:
            specialized = copy.copy(self)
            specialized.group_is_quantized = group_is_quantized
            body(specialized)

        if self.config.rope_is_value:
            if_else(self.warp == WARPS_PER_ROLE - 1, lambda: run_body(True, False), lambda: run_body(True, True))
        else:
            run_body(*[self.config.kv_format.is_quantized] * 2)

    def get_chunk_address(self, key: Int32, chunk: Int32) -> Int32:
        """A row's 16-byte chunk in stage 0. The even keys of 16 cover all banks, as do 8 consecutive keys."""
        row = key ^ ((key >> 3) & 1)
        if self.config.rope_is_value:
            return self.smem_base + get_stage_offset(row, chunk)
        return self.smem_base + row * self.layout.row_stride_bytes + ((chunk ^ (row & 7)) << 4)

    def advance_swizzled_address(self, address: Int32, offset: int) -> Int32:
        """Advance `address` along a swizzled row. `offset` must share no bit with its current offset in the row."""
        return (address ^ (offset & self.layout.swizzled_bits)) + (offset & ~self.layout.swizzled_bits)

    def get_warp_channels_address(self, key: Int32, chunk: Any = 0) -> Int32:
        return self.get_chunk_address(key, chunk) + self.warp * (128 if self.config.kv_format.is_quantized else 256)

    def get_score_buffer_offset(self, step_idx: Int32) -> Int32:
        """The offset of a step's partial scores and probabilities, which a deep pipeline double-buffers."""
        return (step_idx & 1) * SCORE_BUFFER_BYTES if self.config.has_deep_pipeline else Int32(0)

    def get_thread_entry_address(self, table_offset: int, entry_bytes: int) -> Int32:
        """The address of this thread's entry in the table at `table_offset`."""
        return self.smem_base + table_offset + entry_bytes * (32 * self.warp + self.lane)

    def sync_threads(self) -> None:
        sync.barrier_sync(CTA_BARRIER, 2 * THREADS_PER_ROLE)
