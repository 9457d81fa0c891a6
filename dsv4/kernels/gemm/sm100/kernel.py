"""The GEMM on Blackwell's block-scaled tensor cores. docs/linear.md has its cycle budget.

The weights are the MMA's 128-row operand. Both operands come in the tiles of `formats/weight_packing_sm100.py`. The
tile order, cluster split-K and epilogue are shared with the sm90 kernel.

    producers, two threads   fill the pipeline with bulk copies: weights from the start, activations after the PDL wait
    MMA warp, one thread     copies a stage's scales to TMEM and issues its four MMAs
    consumers, 8 warps       load a finished accumulator, 16 TMEM lanes each, and store it while the other one fills

    shared memory            mbarriers | split-K partials | stages of [values, scales] of activations, then of weights
    TMEM                     two accumulators | the weights' scales | the activations' scales
    FULL[stage]              each producer's arrival and bytes
    EMPTY[stage]             a commit after the stage's MMAs
    ACC_FULL[accumulator]    a commit after the tile's MMAs
    ACC_EMPTY[accumulator]   each consumer warp, once its values are in registers

The largest tile uses a CTA pair, and its single accumulator fills half of TMEM. The leader's MMA warp issues and
commits for both CTAs. The peer's MMA warp forwards each FULL, and its consumers arrive on the leader's ACC_EMPTY.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4.kernels.common.config import ceil_div
from dsv4.kernels.common.control_flow import for_range, if_else, if_then, select
from dsv4.kernels.common.params import get_address, make_contiguous_fake
from dsv4.kernels.common.pipeline import Pipeline, PipelineLayout
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import div_u32, min_s32
from dsv4.kernels.common.ptx.tcgen05 import (
    SCALE_TILE_BYTES,
    SCALE_TILE_COLUMNS,
    TMEM_COLUMNS,
    make_tcgen05_descriptor,
    tcgen05_commit,
    tcgen05_copy_scales,
    tcgen05_fence_after_sync,
    tcgen05_fence_before_sync,
    tmem_alloc,
    tmem_dealloc,
    tmem_load_16x256b,
    wait_tmem_load,
)
from dsv4.kernels.common.ptx.tma import bulk_load, create_l2_policy
from dsv4.kernels.common.smem_allocator import SmemAllocator
from dsv4.kernels.gemm.config import HEADER_BYTES, GemmLaunch
from dsv4.kernels.gemm.cta_context import (
    EMPTY,
    FULL,
    MAINLOOP_DATA,
    MAINLOOP_MBARRIERS,
    MBARRIER_ARRAY_BYTES,
    NUM_CONSUMER_WARPS,
    SPLIT_K_FULL,
    WEIGHT_PRODUCER_WARP,
    X_PRODUCER_WARP,
    join_cluster_barrier,
    make_cta_context,
)
from dsv4.kernels.gemm.epilogue import GemmEpilogue
from dsv4.kernels.gemm.operands import WEIGHT_OPERANDS
from dsv4.kernels.gemm.params import GemmParams, make_common_signature, make_params
from dsv4.kernels.gemm.sm100.config import GemmSm100Config
from dsv4.kernels.gemm.tile_scheduler import GemmTileScheduler

_mbarriers = SmemAllocator(MAINLOOP_MBARRIERS, capacity=MBARRIER_ARRAY_BYTES)
ACC_FULL, ACC_EMPTY = _mbarriers.allocate_mbarriers(2), _mbarriers.allocate_mbarriers(2)
TMEM_BASE_SLOT = MAINLOOP_DATA
"""The shared-memory word that receives the TMEM allocation's address."""
MMA_WARP = X_PRODUCER_WARP + 1
TMEM_ALLOC_BARRIER, NUM_TMEM_THREADS = 4, 32 * (NUM_CONSUMER_WARPS + 1)
STAGE_K_STEPS = 4


class GemmSm100Cta:
    """One thread's view of its CTA, with a method for each warp role."""

    def __init__(self, config: GemmSm100Config, params: GemmParams, launch: GemmLaunch) -> None:
        self.use_2cta = config.cta_group == 2
        # A CTA pair never splits K, and the constant removes the reduction from its code.
        launch = launch._replace(num_splits=Int32(1)) if self.use_2cta else launch
        self.config, self.params, self.launch = config, params, launch
        self.operand = WEIGHT_OPERANDS[config.weight_format]
        self.smem_base = cute.arch.make_warp_uniform(memory.get_smem_base())
        warp_idx = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self.cta, self.cta_rank = make_cta_context(self.smem_base, warp_idx, params, config.tile_shape), Int32(0)
        if self.use_2cta:
            self.cta_rank = Int32(self.cta.split_idx)
            self.cta = self.cta._replace(split_idx=Int32(0), first_k_block=Int32(0))
        self.scheduler = GemmTileScheduler(
            config.cluster_tile_shape, params, self.cta, launch.num_clusters, self.cta_rank
        )
        self.num_accumulators, self.acc_columns = 2 // config.cta_group, ceil_div(config.tile_m, 32) * 32
        self.scales_column = self.num_accumulators * self.acc_columns
        used_columns = self.scales_column + STAGE_K_STEPS * SCALE_TILE_COLUMNS * (1 + config.x_scale_groups)
        self.tmem_columns = 1 << (used_columns - 1).bit_length()
        assert self.tmem_columns * config.ctas_per_sm <= TMEM_COLUMNS

    def make_operand_pipeline(self, start_phase: int) -> Pipeline:
        stages = self.launch.stages_offset, self.config.stage_bytes, self.launch.num_stages
        layout = PipelineLayout(*stages, FULL, mbarrier_stride=8, empty_distance=EMPTY - FULL)
        return Pipeline(layout, self.smem_base, start_phase=start_phase)

    def make_accumulator_pipeline(self, start_phase: int) -> Pipeline:
        layout = PipelineLayout(
            0, 0, self.num_accumulators, ACC_FULL, mbarrier_stride=8, empty_distance=ACC_EMPTY - ACC_FULL
        )
        return Pipeline(layout, self.smem_base, start_phase=start_phase)

    @contextmanager
    def iterate_loads(self, is_activations: bool, byte_count: int) -> Iterator[tuple[Int64, Int32, Int32]]:
        """Yield an operand tile's index, its acquired stage, and the full mbarrier, which expects `byte_count`."""
        params, cta, pipeline = self.params, self.cta, self.make_operand_pipeline(start_phase=1)
        with self.scheduler.iterate_work_tiles() as coord:
            # Weight tiles past the end repeat the last, and their outputs are not stored.
            n_tile = min_s32(coord.n_block, params.num_n_blocks - 1) >> 1
            row_tile = div_u32(coord.m_start, self.config.tile_m) if is_activations else n_tile
            first_idx = (row_tile * params.num_k_blocks + cta.first_k_block) >> 2
            with for_range(first_idx, first_idx + cta.num_k_tiles) as source_idx:
                stage_idx = pipeline.state.stage_idx
                pipeline.producer_acquire()
                pipeline.advance_stage()
                full = pipeline.get_full_mbarrier(stage_idx)
                sync.mbarrier_arrive_expect_tx(full, byte_count)
                yield Int64(source_idx), pipeline.get_stage_address(stage_idx), full

    def load_weights(self) -> None:
        policy = select(self.launch.evict_first != 0, create_l2_policy("first"), create_l2_policy("normal"))
        tile_bytes = self.config.stage_weight_bytes
        with self.iterate_loads(False, tile_bytes) as (source_idx, stage, full):
            source = self.params.weights + source_idx * tile_bytes
            bulk_load(stage + self.config.stage_x_bytes, source, tile_bytes, full, policy)

    def load_activations(self, x_values: Int64, x_scales: Int64) -> None:
        config, value_bytes = self.config, self.config.stage_x_value_bytes
        cta_values = x_values + Int64(self.cta_rank * value_bytes)
        sync.griddepcontrol_wait()
        with self.iterate_loads(True, config.stage_x_bytes) as (source_idx, stage, full):
            bulk_load(stage, cta_values + source_idx * config.x_value_bytes, value_bytes, full)
            bulk_load(stage + value_bytes, x_scales + source_idx * config.x_scale_bytes, config.x_scale_bytes, full)

    def issue_stage_mmas(self, stage: Int32, tmem_base: Int32, acc: Int32, accumulate: Any) -> None:
        """tcgen05 copies and MMAs execute in order, so the scales need only one TMEM buffer."""
        config, weights = self.config, stage + self.config.stage_x_bytes
        weight_value_bytes = config.weight_format.count_value_bytes(config.tile_n, config.stage_k)
        tmem_scales = tmem_base + self.scales_column
        scale_addresses = [
            (
                tmem_scales + k_step * SCALE_TILE_COLUMNS,
                tmem_scales + (STAGE_K_STEPS + k_step * config.x_scale_groups) * SCALE_TILE_COLUMNS,
            )
            for k_step in range(STAGE_K_STEPS)
        ]
        for k_step, (weight_scales, x_scales) in enumerate(scale_addresses):
            source = weights + (weight_value_bytes + k_step * SCALE_TILE_BYTES)
            tcgen05_copy_scales(weight_scales, source, config.cta_group)
            for group_idx in range(config.x_scale_groups):
                source = stage + (config.stage_x_value_bytes + (group_idx * STAGE_K_STEPS + k_step) * SCALE_TILE_BYTES)
                tcgen05_copy_scales(x_scales + group_idx * SCALE_TILE_COLUMNS, source, config.cta_group)
        for k_step, scales in enumerate(scale_addresses):
            a, b = (make_tcgen05_descriptor(address + 32 * k_step) for address in (weights, stage))
            self.operand.issue_block_scaled_mma(
                acc, a, b, scales, config.tile_m, accumulate if k_step == 0 else 1, config.cta_group
            )

    def run_mainloop(self, tmem_base: Int32) -> None:
        pipeline, acc_pipeline = (
            self.make_operand_pipeline(start_phase=0),
            self.make_accumulator_pipeline(start_phase=1),
        )
        commit = partial(tcgen05_commit, cta_group=self.config.cta_group)
        # A matrix descriptor's address field excludes the bits that hold this CTA's rank in its cluster.
        first_stage = (self.smem_base & 0x3FFFF) + self.launch.stages_offset
        with self.scheduler.iterate_work_tiles():
            acc_idx = acc_pipeline.state.stage_idx
            acc_pipeline.producer_acquire()
            acc_pipeline.advance_stage()
            with for_range(0, self.cta.num_k_tiles) as k_tile:
                stage_idx = pipeline.state.stage_idx
                pipeline.consumer_wait()
                pipeline.advance_stage()
                tcgen05_fence_after_sync()
                acc = tmem_base + acc_idx * self.acc_columns
                self.issue_stage_mmas(first_stage + stage_idx * self.config.stage_bytes, tmem_base, acc, k_tile)
                commit(pipeline.get_empty_mbarrier(stage_idx))
            commit(acc_pipeline.get_full_mbarrier(acc_idx))

    def forward_full_to_leader(self) -> None:
        pipeline = self.make_operand_pipeline(start_phase=0)
        with self.scheduler.iterate_work_tiles(), for_range(0, self.cta.num_k_tiles):
            stage_idx = pipeline.state.stage_idx
            pipeline.consumer_wait()
            pipeline.advance_stage()
            sync.mbarrier_arrive_leader(pipeline.get_full_mbarrier(stage_idx))

    def wait_for_tmem_base(self) -> Int32:
        tcgen05_fence_before_sync()
        sync.barrier_sync(TMEM_ALLOC_BARRIER, NUM_TMEM_THREADS)
        tcgen05_fence_after_sync()
        return cute.arch.make_warp_uniform(memory.load_shared(self.smem_base + TMEM_BASE_SLOT)[0])

    def run_mma_warp(self) -> None:
        # Kernels allocate TMEM in launch order. Allocating before the PDL wait could deadlock the previous kernel.
        sync.griddepcontrol_wait()
        tmem_alloc(self.smem_base + TMEM_BASE_SLOT, self.tmem_columns, self.config.cta_group)
        sync.griddepcontrol_launch_dependents()
        tmem_base = self.wait_for_tmem_base()
        with cute.arch.elect_one():
            if self.use_2cta:
                if_else(self.cta_rank == 0, partial(self.run_mainloop, tmem_base), self.forward_full_to_leader)
            else:
                self.run_mainloop(tmem_base)

    def run_consumer_warps(self) -> None:
        config, cta, launch = self.config, self.cta, self.launch
        epilogue = GemmEpilogue(config.tile_shape, config.dtype, acc_scale=1.0)
        acc_pipeline = self.make_accumulator_pipeline(start_phase=0)
        with if_then((launch.num_splits > 1) & (launch.stages_offset != HEADER_BYTES)):
            sync.cluster_arrive(relaxed=True)
            sync.cluster_wait()
        sync.griddepcontrol_wait()
        arrive = sync.mbarrier_arrive_leader if self.use_2cta else sync.mbarrier_arrive
        warp_tmem = self.wait_for_tmem_base() + ((cta.warp_idx & 3) * 32 + (cta.warp_idx >> 2) * 16 << 16)
        with self.scheduler.iterate_work_tiles() as coord:
            scale_bias = epilogue.load_thread_scale_bias(coord, self.params, cta)
            acc_idx = acc_pipeline.state.stage_idx
            acc_pipeline.consumer_wait()
            acc_pipeline.advance_stage()
            tcgen05_fence_after_sync()
            (acc,) = wait_tmem_load(tmem_load_16x256b(warp_tmem + acc_idx * self.acc_columns, config.tile_m))
            tcgen05_fence_before_sync()
            sync.sync_warp()
            arrive(acc_pipeline.get_empty_mbarrier(acc_idx), predicate=cta.lane_idx == 0)
            epilogue.store_tile(acc, scale_bias, coord, Int64(0), self.params, launch, cta)

    def run_producer_and_mma_warps(self, x_values: Int64, x_scales: Int64) -> None:
        warp_idx = self.cta.warp_idx
        with join_cluster_barrier(self.launch):
            with if_then(warp_idx == WEIGHT_PRODUCER_WARP), cute.arch.elect_one():
                self.load_weights()
            with if_then(warp_idx == X_PRODUCER_WARP), cute.arch.elect_one():
                self.load_activations(x_values, x_scales)
            with if_then(warp_idx == MMA_WARP):
                self.run_mma_warp()

    def sync_tmem_users(self) -> None:
        """Synchronize all threads that share this TMEM allocation."""
        if self.use_2cta:
            sync.cluster_arrive()
            sync.cluster_wait()
        else:
            cute.arch.sync_threads()

    def init_mbarriers(self) -> None:
        cta_group, num_stages = self.config.cta_group, self.launch.num_stages
        arrays = [
            (FULL, select(self.cta_rank == 0, 1 + cta_group, 2), num_stages),
            (EMPTY, 1, num_stages),
            (SPLIT_K_FULL, 1, 1),
            (ACC_FULL, 1, 2),
            (ACC_EMPTY, cta_group * NUM_CONSUMER_WARPS, 2),
        ]
        for warp_idx, (offset, arrival_count, num_mbarriers) in enumerate(arrays):
            with if_then(self.cta.warp_idx == warp_idx), cute.arch.elect_one():
                with for_range(0, num_mbarriers) as i:
                    sync.mbarrier_init(self.smem_base + offset + i * 8, arrival_count)
                sync.fence_mbarrier_init()

    def dispatch_warps(self, x_values: Int64, x_scales: Int64) -> None:
        self.init_mbarriers()
        self.sync_tmem_users()
        run_other_warps = partial(self.run_producer_and_mma_warps, x_values, x_scales)
        if_else(self.cta.warp_idx < NUM_CONSUMER_WARPS, self.run_consumer_warps, run_other_warps)
        tcgen05_fence_before_sync()
        self.sync_tmem_users()
        with if_then(self.cta.warp_idx == MMA_WARP):
            tcgen05_fence_after_sync()
            (tmem_base,) = memory.load_shared(self.smem_base + TMEM_BASE_SLOT)
            tmem_dealloc(tmem_base, self.tmem_columns, self.config.cta_group)


class GemmSm100:
    def __init__(self, config: GemmSm100Config) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        x_values: cute.Tensor,
        x_scales: cute.Tensor,
        weights: cute.Tensor,
        scale_bias: cute.Tensor,
        token_scales: cute.Tensor,
        out: cute.Tensor,
        launch: GemmLaunch,
        stream: Any,
    ) -> None:
        config, num_k_blocks = self.config, weights.shape[1] * self.config.stage_k_blocks
        params = make_params(
            config.cluster_tile_shape,
            weights,
            scale_bias,
            get_address(token_scales),
            out,
            num_k_blocks,
            launch.num_splits,
            config.tile_shape.num_chunks,
        )
        self.kernel(get_address(x_values), get_address(x_scales), params, launch).launch(
            grid=(launch.num_splits * config.cta_group, launch.num_clusters, 1),
            block=(32 * (MMA_WARP + 1), 1, 1),
            cluster=(launch.num_splits * config.cta_group, 1, 1),
            smem=launch.smem_bytes,
            stream=stream,
            use_pdl=True,
            min_blocks_per_mp=config.ctas_per_sm,
            preferred_smem_carveout=100,
        )

    @cute.kernel
    def kernel(self, x_values: Int64, x_scales: Int64, params: GemmParams, launch: GemmLaunch) -> None:
        GemmSm100Cta(self.config, params, launch).dispatch_warps(x_values, x_scales)


def build(config: GemmSm100Config) -> tuple[GemmSm100, tuple[Any, ...]]:
    x_tiles = [make_contiguous_fake(cutlass.Uint8, None, size) for size in (config.x_value_bytes, config.x_scale_bytes)]
    launch = GemmLaunch(*[Int32(0)] * len(GemmLaunch._fields))
    return GemmSm100(config), (*x_tiles, *make_common_signature(config.dtype, config.stage_weight_bytes), launch)
