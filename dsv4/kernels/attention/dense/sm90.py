"""Dense attention on Hopper. It is bound by tensor core throughput, and at head_dim 64 equally by exp2 throughput.

Each consumer warpgroup owns 64 query rows, and the warpgroups use the tensor cores in ping-pong order. One issues the
QK MMA of a KV tile and the PV MMA of the previous tile, then computes its softmax while the others issue theirs. The
software pipeline continues across work tiles: the last PV MMA of one is issued with the first QK MMA of the next.

    consumer warpgroups     wgmma, online softmax and the epilogue
    producer warps          the tile scheduler and TMA loads (producer.py)

    work_tiles, q, k, v     pipelines that the producers fill and each consumer warp releases
    named barrier 1 + g     lets warpgroup g issue its MMAs; the previous warpgroup arrives on it
"""

from typing import Any

from cutlass import Float32, Int32

from dsv4.kernels.attention.dense.config import DenseConfig
from dsv4.kernels.attention.dense.kernel import DenseKernel
from dsv4.kernels.attention.dense.masked_values import recompute_masked_rows
from dsv4.kernels.attention.dense.params import DenseParams, make_signature
from dsv4.kernels.attention.dense.smem_layout import ROW_BYTES, DenseSmemLayout, WorkTileExtent, read_extent
from dsv4.kernels.attention.dense.softmax import DenseOnlineSoftmax, RowOutput, ScoreFragment
from dsv4.kernels.common.control_flow import RegisterArray, for_range, if_else, if_then, select, while_loop
from dsv4.kernels.common.pipeline import Pipeline
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.asm import fence_registers
from dsv4.kernels.common.ptx.convert import pack_pair
from dsv4.kernels.common.ptx.warp import get_lane_idx
from dsv4.kernels.common.ptx.wgmma import make_wgmma_descriptor, wgmma_async, wgmma_commit, wgmma_fence, wgmma_wait
from dsv4.kernels.common.reduce import transpose_quad


class DenseSm90Consumer:
    def __init__(self, config: DenseConfig, params: DenseParams, smem_base: Int32, warp_idx: Int32) -> None:
        layout = DenseSmemLayout(config)
        self.config, self.params, self.warp_idx = config, params, warp_idx
        self.warpgroup_idx, self.is_leader = warp_idx >> 2, get_lane_idx() == 0
        self.work_pipeline = Pipeline(layout.work_tiles, smem_base)
        self.k_pipeline, self.v_pipeline = Pipeline(layout.k, smem_base), Pipeline(layout.v, smem_base)
        self.q_pipeline = Pipeline(layout.q[0], smem_base).select_instance(self.warpgroup_idx)
        self.acc_s = RegisterArray([Float32(0)] * (config.tile_n // 2))
        self.acc_o = RegisterArray([Float32(0)] * (config.tile_head_dim_v // 2))
        self.q_fragments = [RegisterArray([Int32(0)] * 4) for _ in range(config.q_channels_in_regs // 16)]
        row_idx = warp_idx * 16 + (get_lane_idx() >> 2)
        coords = [(i >> 1 & 1, i // 4 * 8 + i % 2) for i in range(config.tile_n // 2)]
        fragment = ScoreFragment(warp_idx * 16, 16, [row_idx, row_idx + 8], (get_lane_idx() & 3) * 2, coords, (1, 2))
        self.softmax = DenseOnlineSoftmax(config, params, fragment, self._rescale_output)

    def run_work_tiles(self) -> None:
        with if_then(self.warpgroup_idx == self.config.num_warpgroups - 1):
            self._arrive_pingpong_barrier()
        self.work_pipeline.consumer_wait()
        extent_registers = RegisterArray(read_extent(self.work_pipeline.stage_address))

        def get_extent() -> WorkTileExtent:
            return WorkTileExtent(*extent_registers.get())

        with if_then(get_extent().num_tokens > 0):
            self._acquire_q()
            self._issue_mmas(qk=True, pv=False)
        with while_loop(lambda: get_extent().num_tokens > 0):
            self._run_mainloop(get_extent())
            work_tile_address, empty_mbarrier = self.work_pipeline.stage_address, self.work_pipeline.empty_mbarrier
            self.work_pipeline.advance_stage()
            self.work_pipeline.consumer_wait()
            extent_registers.set(read_extent(self.work_pipeline.stage_address))
            if_else(get_extent().num_tokens > 0, self._issue_last_pv_and_next_qk, self._issue_last_pv)
            self._run_epilogue(work_tile_address)
            sync.sync_warp()
            sync.mbarrier_arrive(empty_mbarrier, predicate=self.is_leader)

    def _run_mainloop(self, extent: WorkTileExtent) -> None:
        """On entry `acc_s` holds the first KV tile's scores. On exit only the last tile's PV MMA remains."""
        tile_n, num_kv_tiles = self.config.tile_n, extent.count_kv_tiles(self.config)
        self._release_q(num_kv_tiles == 1)
        self.softmax.process_first_tile(self.acc_s.get(), extent, (num_kv_tiles - 1) * tile_n)
        self.acc_o.set([Float32(0)] * len(self.acc_o))
        with for_range(1, num_kv_tiles) as step:
            self._issue_mmas(qk=True, pv=True)
            self._release_q(step == num_kv_tiles - 1)
            self.softmax.process_next_tile(self.acc_s.get(), extent, (num_kv_tiles - 1 - step) * tile_n)
        self.q_pipeline.advance_stage()

    def _issue_last_pv_and_next_qk(self) -> None:
        self._acquire_q()
        self._issue_mmas(qk=True, pv=True)

    def _issue_last_pv(self) -> None:
        self._issue_mmas(qk=False, pv=True)
        self.acc_s.set([Float32(0)] * len(self.acc_s))  # Ends the live range of the old scores.

    def _acquire_q(self) -> None:
        """Wait for Q, and load its first `q_channels_in_regs` channels. If that is all of them, release its stage."""
        self.q_pipeline.consumer_wait()
        row_address = self.q_pipeline.stage_address + ((self.warp_idx & 3) * 16 + (get_lane_idx() & 15)) * ROW_BYTES
        for k_step, q_fragment in enumerate(self.q_fragments):
            swizzled_vector = (k_step % 4 * 2 + (get_lane_idx() >> 4)) ^ (get_lane_idx() & 7)
            q_fragment.set(memory.ldmatrix(row_address + k_step // 4 * 64 * ROW_BYTES + swizzled_vector * 16))
        if self.config.q_channels_in_regs == self.config.head_dim:
            sync.fence_async_shared()
            sync.sync_warp()
            sync.mbarrier_arrive(self.q_pipeline.empty_mbarrier, predicate=self.is_leader)

    def _release_q(self, is_last: Any) -> None:
        if self.config.q_channels_in_regs < self.config.head_dim:
            sync.mbarrier_arrive(self.q_pipeline.empty_mbarrier, predicate=self.is_leader & is_last)

    def _arrive_pingpong_barrier(self) -> None:
        """Let the next warpgroup issue its MMAs."""
        is_last = self.warpgroup_idx == self.config.num_warpgroups - 1
        sync.barrier_arrive(select(is_last, 1, self.warpgroup_idx + 2), 256)

    def _issue_mmas(self, qk: bool, pv: bool) -> None:
        """Issue the next KV tile's QK MMA, the previous tile's PV MMA or both, and wait for their results."""
        # With only two stages, the load of V may still be in flight during the QK MMA.
        defers_v_wait = qk and pv and self.config.kv_stages <= 2
        if qk:
            self.k_pipeline.consumer_wait()
        if pv and not defers_v_wait:
            self.v_pipeline.consumer_wait()
        sync.barrier_sync(self.warpgroup_idx + 1, 256)
        if pv:
            acc_o, probs = fence_registers(self.acc_o.get()), fence_registers(self.softmax.probs.get())
        wgmma_fence()
        if qk:
            acc_s = self._issue_qk()
        if defers_v_wait:
            self.v_pipeline.consumer_wait()
            wgmma_fence()
        if pv:
            acc_o = self._issue_pv(acc_o, probs)
        self._arrive_pingpong_barrier()
        if qk:
            self.acc_s.set(wgmma_wait(int(pv), acc_s))
            self.k_pipeline.consumer_release(self.is_leader)
        if pv:
            self.acc_o.set(wgmma_wait(0, acc_o))
            self.v_pipeline.consumer_release(self.is_leader)

    def _issue_qk(self) -> list[Float32]:
        config, acc_s = self.config, self.acc_s.get()
        for k_step in range(config.head_dim // 16):
            chunk_bytes, column_bytes = k_step // 4 * ROW_BYTES, k_step % 4 * 32
            q = (
                self.q_fragments[k_step].get()
                if k_step < len(self.q_fragments)
                else make_wgmma_descriptor(self.q_pipeline.stage_address, chunk_bytes * 64 + column_bytes)
            )
            k = make_wgmma_descriptor(self.k_pipeline.stage_address, chunk_bytes * config.tile_n + column_bytes)
            acc_s = wgmma_async(acc_s, q, k, accumulate=k_step > 0, dtype=config.dtype)
        wgmma_commit()
        return acc_s

    def _issue_pv(self, acc_o: list[Float32], probs: list[Int32]) -> list[Float32]:
        config, chunk_bytes = self.config, self.config.tile_n * ROW_BYTES
        for k_step in range(config.tile_n // 16):
            v = make_wgmma_descriptor(self.v_pipeline.stage_address, k_step * 16 * ROW_BYTES, leading_bytes=chunk_bytes)
            acc_o = wgmma_async(acc_o, probs[4 * k_step : 4 * k_step + 4], v, transpose_b=True, dtype=config.dtype)
        wgmma_commit()
        return acc_o

    def _rescale_output(self, factors: list[Float32]) -> None:
        self.acc_o.set([value * factors[i >> 1 & 1] for i, value in enumerate(self.acc_o.get())])

    def _run_epilogue(self, work_tile_address: Int32) -> None:
        row_outputs, acc_o = self.softmax.finalize_rows(work_tile_address), self.acc_o.get()
        checksum = sum(acc_o[4::4], acc_o[0]) + sum(acc_o[5::4], acc_o[1])
        if_else(
            self.params.is_split_kv(), lambda: self._store_partial(row_outputs), lambda: self._store_output(row_outputs)
        )
        recompute_masked_rows(self.softmax, work_tile_address, row_outputs, checksum)

    def _store_partial(self, row_outputs: list[RowOutput]) -> None:
        acc_o = self.acc_o.get()
        for row, (scale, address, is_valid) in enumerate(row_outputs):
            address += (get_lane_idx() & 3) * 8
            for i in range(2 * row, len(acc_o), 4):
                memory.store_global(address + i // 4 * 32, [x * scale for x in acc_o[i : i + 2]], predicate=is_valid)

    def _store_output(self, row_outputs: list[RowOutput]) -> None:
        acc_o = self.acc_o.get()
        for row, (scale, address, is_valid) in enumerate(row_outputs):
            address += (get_lane_idx() & 3) * 16
            for first in range(2 * row, len(acc_o), 16):
                pair_indices = range(first, first + 16, 4)
                words = [pack_pair(acc_o[i] * scale, acc_o[i + 1] * scale, self.config.dtype) for i in pair_indices]
                memory.store_global(address + first // 16 * 64, transpose_quad(words), predicate=is_valid)


class DenseSm90Kernel(DenseKernel):
    def run_consumer_warps(self, params: DenseParams, smem_base: Int32, warp_idx: Int32) -> None:
        DenseSm90Consumer(self.config, params, smem_base, warp_idx).run_work_tiles()


def build(config: DenseConfig) -> tuple[DenseSm90Kernel, tuple[Any, ...]]:
    return DenseSm90Kernel(config), make_signature(config)
