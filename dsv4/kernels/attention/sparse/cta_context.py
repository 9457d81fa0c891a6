"""The state that the warp roles of every sparse attention kernel share: grid coordinates, warp and lane."""

import copy
from typing import Any, Self

import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4.kernels.attention.sparse.config import SWIZZLE_BYTES, SparseConfig
from dsv4.kernels.attention.sparse.params import SparseParams
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import divmod_u32, min_s32
from dsv4.kernels.common.ptx.asm import fence_registers
from dsv4.kernels.common.ptx.tma import bulk_prefetch
from dsv4.kernels.common.ptx.warp import get_lane_idx, get_thread_idx, make_warp_uniform, shuffle_idx

CTA_BARRIER = 0
"""The named barrier of all threads."""


def get_swizzled_offset(row: Any, chunk: Any) -> Int32:
    """The byte offset of the 16-byte `chunk` of `row` under the 128-byte swizzle."""
    return row * SWIZZLE_BYTES + ((chunk ^ (row & 7)) << 4)


def count_head_blocks(config: SparseConfig, params: SparseParams) -> Int32:
    return (params.num_heads + config.heads - 1) >> (config.heads.bit_length() - 1)


class CtaContext:
    """A CTA set is the CTAs that read the same tokens: one for each head block and KV split."""

    def __init__(self, config: SparseConfig, params: SparseParams, smem_base: Int32) -> None:
        self.config, self.params, self.smem_base = config, params, smem_base
        # The shuffle keeps the lane in a register; ptxas would otherwise read the slow special register at each use.
        self._warp, self._lane = make_warp_uniform(get_thread_idx() >> 5), shuffle_idx(get_lane_idx(), get_lane_idx())
        self.cta_idx = Int32(cute.arch.block_idx()[0])
        self.num_head_blocks = count_head_blocks(config, params)
        cluster_idx, self.rank = (
            divmod_u32(self.cta_idx, params.num_splits) if config.has_split_grid else (self.cta_idx, Int32(0))
        )
        launch_order, head_block_idx = divmod_u32(cluster_idx, self.num_head_blocks)
        # Later tokens go to CTAs that start earlier, so that a CTA only waits for CTAs that are already running.
        self.cta_set_idx = params.num_cta_sets - 1 - launch_order
        self.first_head = head_block_idx * config.heads

    @property
    def split_cta_stride(self) -> Int32:
        """The difference in `cta_idx` between adjacent KV splits of a token."""
        return self.num_head_blocks

    # Without `fence_registers`, LLVM hoists every address out of the loops, and they are spilled.
    @property
    def warp(self) -> Int32:
        return fence_registers([self._warp])[0]

    @property
    def lane(self) -> Int32:
        return fence_registers([self._lane])[0]

    def rematerialize_lane(self) -> Self:
        """A copy whose lane is a new value to ptxas, which then recomputes derived values instead of keeping them."""
        context = copy.copy(self)
        context._lane = shuffle_idx(self._lane, self._lane)
        return context


def get_query_address(cta: CtaContext, token: Int32, head: Int32) -> Int64:
    """`head` is relative to the CTA's first. It is clamped to the last head; results beyond that are never stored."""
    return cta.params.q.get_row_address(token, min_s32(cta.first_head + head, cta.params.num_heads - 1))


def prefetch_queries(cta: CtaContext, token: Int32) -> None:
    """Prefetch the CTA's heads of `token` into L2. One warpgroup calls this."""
    heads_per_warp = cta.config.heads // 4
    head = cta.first_head + (cta.warp & 3) * heads_per_warp + cta.lane
    is_valid = (cta.lane < heads_per_warp) & (head < cta.params.num_heads)
    address = cta.params.q.get_row_address(token, head)
    bulk_prefetch(address, 2 * cta.config.kv_formats[0].key_dim, is_valid, memory.EVICT_FIRST)
