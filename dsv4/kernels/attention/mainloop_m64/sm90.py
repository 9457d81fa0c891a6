"""The consumers' MMAs on Hopper. Query rows are the M dimension of both.

A tile takes 128 tensor core cycles for each chunk of QK and 512 for each half of PV. The first half of PV overlaps the
next tile's QK, and the second half overlaps its softmax. ptxas allocates accumulators above register 24, so a PV thread
needs 160 registers, and a softmax thread 64 plus 16 for each query chunk in registers.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Boolean, Float32, Int32, Uint64

from dsv4.kernels.attention.mainloop_m64.consumers import PvWarpgroup, SoftmaxWarpgroup
from dsv4.kernels.attention.mainloop_m64.pipeline import (
    CHUNK_BYTES,
    GROUP_HALF_BYTES,
    P_FULL,
    PV_ORDER,
    STAGE_FULL,
    M64SmemLayout,
    get_k_offset,
)
from dsv4.kernels.common.control_flow import RegisterArray, if_else, select
from dsv4.kernels.common.ptx import sync
from dsv4.kernels.common.ptx.warp import get_lane_idx
from dsv4.kernels.common.ptx.wgmma import make_wgmma_descriptor, wgmma_async, wgmma_commit, wgmma_fence, wgmma_wait


def _make_descriptor(address: Any, offset: int, stride_bytes: int) -> Uint64:
    return make_wgmma_descriptor(address, offset, CHUNK_BYTES, stride_bytes)


class SoftmaxWarpgroupSm90(SoftmaxWarpgroup):
    def compute_scores(self, signal_pv_start: Callable[[], None]) -> list[Float32]:
        stage, scores, layout = self.stage, [Float32(0)] * 32, self.layout
        parts = [stage.get_part_address(number) for number in range(3)]
        for k_step in range(4 * layout.num_chunks):
            if k_step == 16:
                self.stage.wait_mbarrier(STAGE_FULL + 8)
            if k_step in (0, 16):
                if self.needs_proxy_fence:
                    sync.fence_async_shared()
                wgmma_fence()
            if k_step == 4 * (layout.num_chunks - 1):
                wgmma_commit()
            (keys, stride_bytes), smem_step = parts[k_step // 16], k_step - len(self.q_fragments)
            q = (
                self.q_fragments[k_step].get()
                if smem_step < 0
                else _make_descriptor(layout.queries, get_k_offset(smem_step), layout.query_stride_bytes)
            )
            scores = wgmma_async(
                scores, q, _make_descriptor(keys, get_k_offset(k_step % 16), stride_bytes), accumulate=k_step > 0
            )
        wgmma_commit()
        wgmma_wait(1)  # All but the last chunk. Issue runs too far ahead of execution to time the signal.
        signal_pv_start()
        return wgmma_wait(0, scores)


class PvWarpgroupSm90(PvWarpgroup):
    def __init__(self, layout: M64SmemLayout, half_idx: Int32, warp_idx: Int32) -> None:
        super().__init__(layout, half_idx, warp_idx)
        self.acc_o = RegisterArray([Float32(0)] * 128)

    def get_rows(self) -> list[Int32]:
        return [16 * self.warp_idx + (get_lane_idx() >> 2) + row for row in (0, 8)]

    def rescale_accumulator(self, factors: list[Float32]) -> None:
        self.acc_o.set([x * factors[i >> 1 & 1] for i, x in enumerate(self.acc_o.get())])

    def accumulate_pv(self, is_first: Boolean) -> None:
        self.stage.wait_mbarrier(select(self.half_idx == 0, P_FULL, PV_ORDER))
        if_else(is_first, partial(self._issue_pv_mma, accumulate=False), partial(self._issue_pv_mma, accumulate=True))

    def _issue_pv_mma(self, accumulate: bool) -> None:
        values, acc_o = self.stage.get_half_address(self.half_idx), self.acc_o.get()
        acc_o = wgmma_fence(acc_o if accumulate else ()) or acc_o
        # ptxas rejects a single MMA with N = 256 in a kernel that is launched with 128 registers.
        blocks = [acc_o[:64], acc_o[64:]]
        for k_step in range(4):
            probs = _make_descriptor(self.stage.rope, get_k_offset(k_step), CHUNK_BYTES)
            for i, block in enumerate(blocks):
                v = _make_descriptor(values, 2 * (k_step * GROUP_HALF_BYTES + i * CHUNK_BYTES), GROUP_HALF_BYTES)
                blocks[i] = wgmma_async(block, probs, v, accumulate=accumulate or k_step > 0, transpose_b=True)
        wgmma_commit()
        self.acc_o.set(wgmma_wait(0, blocks[0] + blocks[1]))
