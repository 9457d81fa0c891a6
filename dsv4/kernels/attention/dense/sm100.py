"""Dense attention on Blackwell, with tcgen05.

Each consumer warpgroup owns 128 query rows, one for each thread. One thread of the MMA warp issues, for each warpgroup
in order, the PV MMA of a KV tile and then the QK MMA of the next, which may belong to the next work tile. So when a
warpgroup receives its scores, no MMA is writing its output accumulator, and it rescales or stores that itself.

    consumer warpgroups         online softmax, rescaling and the epilogue
    producer warps              the tile scheduler and TMA loads (producer.py)
    MMA warp                    allocates TMEM and issues all MMAs

    TMEM, for each warpgroup    acc_o | acc_s, whose first half the 16-bit probabilities then overwrite
    work_tiles, q, k, v         pipelines that the producers fill; the MMA warp's commits release q, k and v
    scores[g], full             the MMA warp's commit of warpgroup g's MMAs
    scores[g], empty            each warp of warpgroup g, once it has stored its probabilities
    named barrier 1             all users of TMEM, after its allocation and before its deallocation
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsv4.kernels.attention.dense.config import DenseConfig
from dsv4.kernels.attention.dense.kernel import DenseKernel
from dsv4.kernels.attention.dense.masked_values import recompute_masked_rows
from dsv4.kernels.attention.dense.params import DenseParams, make_signature
from dsv4.kernels.attention.dense.producer import NUM_PRODUCER_WARPS
from dsv4.kernels.attention.dense.smem_layout import ROW_BYTES, DenseSmemLayout, read_extent
from dsv4.kernels.attention.dense.softmax import DenseOnlineSoftmax, ScoreFragment
from dsv4.kernels.common.control_flow import Register, for_range, if_else, if_then, make_registers, select, while_loop
from dsv4.kernels.common.pipeline import Pipeline
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.convert import pack_16x2
from dsv4.kernels.common.ptx.tcgen05 import (
    TMEM_COLUMNS,
    make_tcgen05_descriptor,
    tcgen05_commit,
    tcgen05_fence_after_sync,
    tcgen05_fence_before_sync,
    tcgen05_mma,
    tmem_alloc,
    tmem_dealloc,
    tmem_load_and_wait,
    tmem_store_32x32b,
    wait_tmem_store,
)
from dsv4.kernels.common.ptx.warp import get_lane_idx, make_warp_uniform

_TMEM_BARRIER = 1
_TMEM_LOAD_COLUMNS = 32


def _get_tmem_addresses(config: DenseConfig, tmem_base: Int32, warpgroup_idx: Any) -> tuple[Int32, Int32]:
    """Return the TMEM addresses of a warpgroup's `acc_s` and `acc_o`."""
    num_columns = TMEM_COLUMNS // config.num_warpgroups
    assert config.tile_n + config.tile_head_dim_v <= num_columns
    return tmem_base + warpgroup_idx * num_columns + config.tile_head_dim_v, tmem_base + warpgroup_idx * num_columns


class DenseMmaWarp:
    def __init__(self, config: DenseConfig, smem_base: Int32, tmem_base: Int32) -> None:
        layout = DenseSmemLayout(config)
        self.config, self.tmem_base = config, tmem_base
        self.work_pipeline = Pipeline(layout.work_tiles, smem_base)
        self.k_pipeline, self.v_pipeline = Pipeline(layout.k, smem_base), Pipeline(layout.v, smem_base)
        self.q_pipelines = [Pipeline(instance, smem_base) for instance in layout.q]
        self.score_pipelines = [Pipeline(instance, smem_base) for instance in layout.scores]

    def run_work_tiles(self) -> None:
        """Each iteration issues the pending PV MMA, if there is one, and then the next QK MMA, if there is one."""
        num_kv_tiles, qk_step, pv_step = make_registers(self._fetch_kv_tile_count(), Int32(0), Int32(-1))
        with while_loop(lambda: (num_kv_tiles.value > 0) | (pv_step.value >= 0)):
            count, step, pending_step = num_kv_tiles.value, qk_step.value, pv_step.value
            is_last = step == count - 1
            self._issue_mmas(count > 0, is_last, pending_step)
            num_kv_tiles.value, qk_step.value, pv_step.value = count, step + 1, select(count > 0, step, -1)
            with if_then(is_last):
                num_kv_tiles.value, qk_step.value, pv_step.value = self._fetch_kv_tile_count(), Int32(0), step

    def _fetch_kv_tile_count(self) -> Int32:
        """Consume the next work tile, and return its number of KV tiles, or 0 at the end of the CTA's work."""
        self.work_pipeline.consumer_wait()
        extent = read_extent(self.work_pipeline.stage_address, warp_uniform=False)
        self.work_pipeline.consumer_release()
        return select(extent.num_tokens > 0, extent.count_kv_tiles(self.config), 0)

    def _issue_mmas(self, has_qk: Boolean, is_last_qk: Boolean, pv_step: Int32) -> None:
        """`pv_step` is the mainloop iteration, within its work tile, whose PV MMA is pending, or -1 if none is."""
        pipelines = zip(self.score_pipelines, self.q_pipelines, strict=True)
        for warpgroup_idx, (score_pipeline, q_pipeline) in enumerate(pipelines):
            acc_s, acc_o = _get_tmem_addresses(self.config, self.tmem_base, warpgroup_idx)
            score_pipeline.producer_acquire()
            with if_then(pv_step >= 0):
                self._issue_pv(acc_s, acc_o, pv_step > 0)
                self._release_after_last_warpgroup(self.v_pipeline, warpgroup_idx)
            with if_then(has_qk):
                self._issue_qk(acc_s, q_pipeline)
                self._release_after_last_warpgroup(self.k_pipeline, warpgroup_idx)
                with if_then(is_last_qk):
                    tcgen05_commit(q_pipeline.empty_mbarrier)
                    q_pipeline.advance_stage()
            tcgen05_commit(score_pipeline.full_mbarrier)
            score_pipeline.advance_stage()

    def _release_after_last_warpgroup(self, pipeline: Pipeline, warpgroup_idx: int) -> None:
        if warpgroup_idx == self.config.num_warpgroups - 1:
            tcgen05_commit(pipeline.empty_mbarrier)
            pipeline.advance_stage()

    def _issue_pv(self, probs: Int32, acc_o: Int32, accumulate: Boolean) -> None:
        config = self.config
        self.v_pipeline.consumer_wait()
        tcgen05_fence_after_sync()
        for k_step in range(config.tile_n // 16):
            v_address = self.v_pipeline.stage_address + k_step * 16 * ROW_BYTES
            v = make_tcgen05_descriptor(v_address, leading_bytes=config.tile_n * ROW_BYTES)
            p = probs + k_step * 8
            tcgen05_mma(acc_o, p, v, config.tile_head_dim_v, config.dtype, k_step > 0 or accumulate, transpose_b=True)

    def _issue_qk(self, acc_s: Int32, q_pipeline: Pipeline) -> None:
        config = self.config
        q_chunk_bytes, k_chunk_bytes = config.warpgroup_m * ROW_BYTES, config.tile_n * ROW_BYTES
        q_pipeline.consumer_wait()
        self.k_pipeline.consumer_wait()
        tcgen05_fence_after_sync()
        for chunk_idx in range(config.head_dim // 64):
            for column_bytes in range(0, ROW_BYTES, 32):
                q = make_tcgen05_descriptor(q_pipeline.stage_address + chunk_idx * q_chunk_bytes + column_bytes)
                k = make_tcgen05_descriptor(self.k_pipeline.stage_address + chunk_idx * k_chunk_bytes + column_bytes)
                tcgen05_mma(acc_s, q, k, config.tile_n, config.dtype, column_bytes > 0 or chunk_idx > 0)


class DenseSm100Consumer:
    def __init__(
        self, config: DenseConfig, params: DenseParams, smem_base: Int32, warp_idx: Int32, tmem_base: Int32
    ) -> None:
        layout = DenseSmemLayout(config)
        self.config, self.params = config, params
        self.work_pipeline = Pipeline(layout.work_tiles, smem_base)
        self.score_pipeline = Pipeline(layout.scores[0], smem_base).select_instance(warp_idx >> 2)
        self.acc_s, self.acc_o = _get_tmem_addresses(config, tmem_base + ((warp_idx & 3) << 21), warp_idx >> 2)
        coords = [(0, i) for i in range(config.tile_n)]
        fragment = ScoreFragment(warp_idx * 32, 32, [warp_idx * 32 + get_lane_idx()], 0, coords, ())
        self.softmax = DenseOnlineSoftmax(config, params, fragment, self._rescale_output)

    def run_work_tiles(self) -> None:
        config = self.config

        def wait_for_work_tile() -> Boolean:
            self.work_pipeline.consumer_wait()
            return read_extent(self.work_pipeline.stage_address).num_tokens > 0

        with while_loop(wait_for_work_tile):
            extent = read_extent(self.work_pipeline.stage_address)
            num_kv_tiles = extent.count_kv_tiles(config)
            self.softmax.process_first_tile(self._load_scores(), extent, (num_kv_tiles - 1) * config.tile_n)
            self._store_probs()
            with for_range(1, num_kv_tiles) as step:
                self.softmax.process_next_tile(self._load_scores(), extent, (num_kv_tiles - 1 - step) * config.tile_n)
                self._store_probs()
            self._run_epilogue()
            self.work_pipeline.consumer_release(get_lane_idx() == 0)

    def _wait_for_mmas(self) -> None:
        self.score_pipeline.consumer_wait()
        tcgen05_fence_after_sync()

    def _load_scores(self) -> list[Float32]:
        self._wait_for_mmas()
        return tmem_load_and_wait(self.acc_s, self.config.tile_n)

    def _store_probs(self) -> None:
        tmem_store_32x32b(self.acc_s, self.softmax.probs.get())
        self.softmax.probs.set([Int32(0)] * len(self.softmax.probs))  # Ends their live range.
        wait_tmem_store()
        tcgen05_fence_before_sync()
        sync.sync_warp()
        self.score_pipeline.consumer_release(get_lane_idx() == 0)

    def _rescale_output(self, factors: list[Float32]) -> None:
        with for_range(self.acc_o, self.acc_o + self.config.tile_head_dim_v, _TMEM_LOAD_COLUMNS) as address:
            values = tmem_load_and_wait(address, _TMEM_LOAD_COLUMNS)
            tmem_store_32x32b(address, [value * factors[0] for value in values])

    def _run_epilogue(self) -> None:
        ((scale, address, is_valid),) = row_outputs = self.softmax.finalize_rows(self.work_pipeline.stage_address)
        checksum = Register(Float32(0))
        self._wait_for_mmas()

        def store_row(fp32: bool) -> None:
            element_bytes = 4 if fp32 else 2
            for column in range(0, self.config.tile_head_dim_v, _TMEM_LOAD_COLUMNS):
                values = [value * scale for value in tmem_load_and_wait(self.acc_o + column, _TMEM_LOAD_COLUMNS)]
                checksum.value += sum(values[1:], values[0])
                words = values if fp32 else pack_16x2(values, self.config.dtype)
                for i in range(0, len(words), 4):
                    memory.store_global(address + element_bytes * column + 4 * i, words[i : i + 4], predicate=is_valid)

        if_else(self.params.is_split_kv(), lambda: store_row(fp32=True), lambda: store_row(fp32=False))
        recompute_masked_rows(self.softmax, self.work_pipeline.stage_address, row_outputs, checksum.value)
        sync.sync_warp()


class DenseSm100Kernel(DenseKernel):
    def run_consumer_warps(self, params: DenseParams, smem_base: Int32, warp_idx: Int32) -> None:
        tmem_base = self._wait_for_tmem_base(smem_base)
        DenseSm100Consumer(self.config, params, smem_base, warp_idx, tmem_base).run_work_tiles()
        self._sync_tmem_users()

    def run_helper_warps(self, params: DenseParams, smem_base: Int32, warp_idx: Int32) -> None:
        with if_then(warp_idx == NUM_PRODUCER_WARPS):
            sync.griddepcontrol_wait()
            tmem_alloc(smem_base + DenseSmemLayout(self.config).tmem_base_offset, TMEM_COLUMNS)
            tmem_base = self._wait_for_tmem_base(smem_base)
            with cute.arch.elect_one():
                DenseMmaWarp(self.config, smem_base, tmem_base).run_work_tiles()
            sync.sync_warp()
            self._sync_tmem_users()
            tmem_dealloc(tmem_base, TMEM_COLUMNS)

    def _sync_tmem_users(self) -> None:
        tcgen05_fence_before_sync()
        sync.barrier_sync(_TMEM_BARRIER, 128 * self.config.num_warpgroups + 32)
        tcgen05_fence_after_sync()

    def _wait_for_tmem_base(self, smem_base: Int32) -> Int32:
        self._sync_tmem_users()
        return make_warp_uniform(memory.load_shared(smem_base + DenseSmemLayout(self.config).tmem_base_offset)[0])


def build(config: DenseConfig) -> tuple[DenseSm100Kernel, tuple[Any, ...]]:
    return DenseSm100Kernel(config), make_signature(config)
