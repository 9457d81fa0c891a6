"""The consumers' MMAs on Blackwell. One thread of each warpgroup issues them, and the warpgroup waits for them.

MMA   Shape                     TMEM
QK    64 x 64                   64 columns; a warp's 16 rows are in its own quarter of the lanes
PV    64 x 256, for each half   128 columns; a row's first 128 channels in its lane, the rest 64 lanes higher
"""

from collections.abc import Callable
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint64

from dsv4.kernels.attention.mainloop_m64.config import TILE_ROWS
from dsv4.kernels.attention.mainloop_m64.consumers import PvWarpgroup, SoftmaxWarpgroup
from dsv4.kernels.attention.mainloop_m64.pipeline import (
    CHUNK_BYTES,
    GROUP_HALF_BYTES,
    STAGE_FULL,
    M64SmemLayout,
    get_k_offset,
)
from dsv4.kernels.common.control_flow import Register, for_range, if_then
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.tcgen05 import (
    TMEM_COLUMNS,
    make_tcgen05_descriptor,
    tcgen05_commit,
    tcgen05_fence_after_sync,
    tcgen05_fence_before_sync,
    tcgen05_mma,
    tmem_alloc,
    tmem_dealloc,
    tmem_load_16x256b,
    tmem_load_and_wait,
    tmem_store_32x32b,
    wait_tmem_load,
    wait_tmem_store,
)
from dsv4.kernels.common.ptx.warp import get_lane_idx, make_warp_uniform

ACC_O_COLUMNS = 128
"""TMEM columns of each half's PV accumulator. The QK accumulator follows them."""
TMEM_LOAD_COLUMNS = 32
"""TMEM columns that a thread loads with one instruction."""


def _make_descriptor(address: Any, offset: int, stride_bytes: int) -> Uint64:
    return make_tcgen05_descriptor(address, offset, CHUNK_BYTES, stride_bytes)


def _load_tmem_base(layout: M64SmemLayout) -> Int32:
    tcgen05_fence_after_sync()
    return make_warp_uniform(memory.load_shared(Int32(layout.tmem_base))[0])


def allocate_tmem(layout: M64SmemLayout) -> None:
    """Called by one warp before the CTA's first barrier. Shared memory allows one CTA per SM, so it takes all TMEM."""
    tmem_alloc(Int32(layout.tmem_base), TMEM_COLUMNS)
    tcgen05_fence_before_sync()


def free_tmem(layout: M64SmemLayout) -> None:
    """Called by the warp that allocated, once every consumer has finished."""
    tmem_dealloc(_load_tmem_base(layout), TMEM_COLUMNS)


class MmaIssuer:
    """Issues the MMAs of one warpgroup, whose accumulator starts at TMEM column `column`."""

    def __init__(self, layout: M64SmemLayout, warpgroup_idx: Any, warp_idx: Int32, column: Any) -> None:
        self.acc_address = _load_tmem_base(layout) + column
        self.warp_acc_address = self.acc_address + (warp_idx << 21)
        self._mbarrier = layout.mma_mbarriers + 8 * Int32(warpgroup_idx)
        self._is_issuing_warp = warp_idx == 0
        self._phase = Register(Int32(0))

    def issue_and_wait(self, issue_mmas: Callable[[], None]) -> None:
        with if_then(self._is_issuing_warp), cute.arch.elect_one():
            tcgen05_fence_after_sync()
            issue_mmas()
            tcgen05_commit(self._mbarrier)
        sync.sync_warp()
        phase = self._phase.value
        sync.mbarrier_wait(self._mbarrier, phase)
        self._phase.value = phase ^ 1
        tcgen05_fence_after_sync()


class SoftmaxWarpgroupSm100(SoftmaxWarpgroup):
    def __init__(self, layout: M64SmemLayout, scale: Float32, warp_idx: Int32) -> None:
        super().__init__(layout, scale, warp_idx)
        self.mma_issuer = MmaIssuer(layout, 2, warp_idx, 2 * ACC_O_COLUMNS)

    def _issue_qk_mma(self) -> None:
        for k_step in range(4 * self.layout.num_chunks):
            if k_step == 16:
                self.stage.wait_mbarrier(STAGE_FULL + 8)
            if k_step in (0, 16) and self.needs_proxy_fence:
                sync.fence_async_shared()
            q = _make_descriptor(self.layout.queries, get_k_offset(k_step), self.layout.query_stride_bytes)
            keys, stride_bytes = self.stage.get_part_address(k_step // 16)
            k = _make_descriptor(keys, get_k_offset(k_step % 16), stride_bytes)
            tcgen05_mma(self.mma_issuer.acc_address, q, k, TILE_ROWS, "bf16", k_step > 0, m=TILE_ROWS)

    def compute_scores(self, signal_pv_start: Callable[[], None]) -> list[Float32]:
        signal_pv_start()
        self.mma_issuer.issue_and_wait(self._issue_qk_mma)
        (scores,) = wait_tmem_load(tmem_load_16x256b(self.mma_issuer.warp_acc_address, TILE_ROWS))
        tcgen05_fence_before_sync()
        if not self._has_rope:  # Otherwise the softmax has a barrier.
            self.sync_warpgroup()
        return scores


class PvWarpgroupSm100(PvWarpgroup):
    def __init__(self, layout: M64SmemLayout, half_idx: Int32, warp_idx: Int32) -> None:
        super().__init__(layout, half_idx, warp_idx)
        self.mma_issuer = MmaIssuer(layout, half_idx, warp_idx, half_idx * ACC_O_COLUMNS)

    def get_rows(self) -> list[Int32]:
        return [(self.warp_idx & 1) * 32 + get_lane_idx()]

    def load_scaled_accumulator(self, column: Int32, factor: Float32) -> list[Float32]:
        return [x * factor for x in tmem_load_and_wait(self.mma_issuer.warp_acc_address + column, TMEM_LOAD_COLUMNS)]

    def rescale_accumulator(self, factors: list[Float32]) -> None:
        with for_range(0, ACC_O_COLUMNS, TMEM_LOAD_COLUMNS) as column:
            tmem_store_32x32b(self.mma_issuer.warp_acc_address + column, self.load_scaled_accumulator(column, *factors))
        wait_tmem_store()

    def accumulate_pv(self, is_first: Boolean) -> None:
        def issue_mmas() -> None:
            for k_step in range(4):
                p = _make_descriptor(self.stage.rope, get_k_offset(k_step), CHUNK_BYTES)
                v = self.stage.get_half_address(self.half_idx)
                v = _make_descriptor(v, 2 * k_step * GROUP_HALF_BYTES, GROUP_HALF_BYTES)
                accumulate = k_step > 0 or ~is_first
                tcgen05_mma(
                    self.mma_issuer.acc_address,
                    p,
                    v,
                    256,
                    "bf16",
                    accumulate,
                    True,
                    m=TILE_ROWS,
                    weight_stationary=True,
                )

        tcgen05_fence_before_sync()
        self.sync_warpgroup()
        self.mma_issuer.issue_and_wait(issue_mmas)
