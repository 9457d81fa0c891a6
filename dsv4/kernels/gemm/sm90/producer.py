"""The two producer threads of the sm90 GEMM: one loads weights, and the other activations."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, const_expr

from dsv4.formats.weight_format import WEIGHT_BLOCK
from dsv4.kernels.common.config import ceil_div
from dsv4.kernels.common.control_flow import for_range, select
from dsv4.kernels.common.pipeline import PipelineState, advance_state
from dsv4.kernels.common.ptx import sync
from dsv4.kernels.common.ptx.arith import min_s32
from dsv4.kernels.common.ptx.tma import bulk_load, bulk_prefetch, create_l2_policy, tma_load
from dsv4.kernels.gemm.config import GemmLaunch
from dsv4.kernels.gemm.cta_context import (
    EMPTY,
    FIRST_WEIGHTS_FULL,
    FULL,
    MAINLOOP_DATA,
    MAINLOOP_MBARRIERS,
    GemmCtaContext,
)
from dsv4.kernels.gemm.params import GemmParams
from dsv4.kernels.gemm.sm90.config import GemmSm90Config
from dsv4.kernels.gemm.tile_scheduler import TileCoord, get_tile_coord

PROBE_FULL, PROBE_BUFFER = MAINLOOP_MBARRIERS, MAINLOOP_DATA
PROBE_BYTES = 16
SCALE_BIAS_BLOCK_BYTES = WEIGHT_BLOCK * 8
BLOCKS_IN_FLIGHT = 8
"""With two CTAs on an SM, twice this many weight blocks in flight cover the memory latency."""


def get_stage_address(state: PipelineState, cta: GemmCtaContext, launch: GemmLaunch, config: GemmSm90Config) -> Int32:
    return cta.smem_base + launch.stages_offset + state.stage_idx * config.stage_bytes


def get_full_mbarrier(state: PipelineState, cta: GemmCtaContext) -> Int32:
    return cta.smem_base + FULL + state.stage_idx * 8


class GemmProducer:
    def __init__(self, config: GemmSm90Config) -> None:
        self.config, self.tile, self.block_bytes = config, config.tile_shape, config.weight_format.block_bytes
        bytes_in_flight = config.ctas_per_sm * BLOCKS_IN_FLIGHT * self.block_bytes
        self.stages_in_flight = ceil_div(bytes_in_flight, config.stage_weight_bytes)

    def get_weight_addresses(self, coord: TileCoord, params: GemmParams) -> list[Int64]:
        """Return each N block's address. Blocks past the end repeat the last, and their outputs are not stored."""
        n_blocks = (min_s32(coord.n_block + i, params.num_n_blocks - 1) for i in range(self.tile.n_blocks))
        return [params.weights + Int64(n_block * params.num_k_blocks) * self.block_bytes for n_block in n_blocks]

    def prefetch_first_tile(self, params: GemmParams, cta: GemmCtaContext) -> None:
        """Prefetch the first weights into L2 while the mbarriers are initialized."""
        coord = get_tile_coord(cta.first_tile_idx, params, self.tile)
        addresses = self.get_weight_addresses(coord, params)
        num_k_blocks = min_s32(params.num_k_blocks - cta.first_k_block, BLOCKS_IN_FLIGHT // len(addresses))
        for address in addresses:
            bulk_prefetch(address + Int64(cta.first_k_block * self.block_bytes), num_k_blocks * self.block_bytes)
        scale_bias_bytes = min_s32(params.num_n_blocks - coord.n_block, len(addresses)) * SCALE_BIAS_BLOCK_BYTES
        bulk_prefetch(params.scale_bias + Int64(coord.n_block) * SCALE_BIAS_BLOCK_BYTES, scale_bias_bytes)

    def load_weight_stage(
        self, addresses: list[Int64], k_block: Int32, target: Int32, full: Int32, policy: Int64, params: GemmParams
    ) -> None:
        stage_k_blocks, block_bytes = self.tile.stage_k_blocks, self.block_bytes
        sync.mbarrier_arrive_expect_tx(full, self.config.stage_weight_bytes)
        num_valid_blocks = Int32(1)
        if stage_k_blocks > 1:
            num_valid_blocks = min_s32(params.num_k_blocks - k_block, stage_k_blocks)
        for i in range(len(addresses)):
            source = addresses[i] + Int64(k_block * block_bytes)
            bulk_load(target + i * stage_k_blocks * block_bytes, source, num_valid_blocks * block_bytes, full, policy)
        # Past the end of K, TMA fills the activations with zeros, so any finite weights are valid.
        with for_range(num_valid_blocks, stage_k_blocks) as j:
            for n_block, address in enumerate(addresses):
                bulk_load(target + (n_block * stage_k_blocks + j) * block_bytes, address, block_bytes, full)

    @cute.jit
    def load_weights(self, params: GemmParams, launch: GemmLaunch, cta: GemmCtaContext) -> None:
        """Weights are constant, so this thread skips the PDL wait.

        TMA serves requests in order, so a whole pipeline of weights would delay the first activations. While the
        pipeline first fills, only `stages_in_flight` stages are therefore outstanding. A stage's full mbarrier also
        waits for its activations, so the weights' arrival is detected by a probe: a second copy of their last bytes.
        """
        config, tile_idx, state = self.config, cta.first_tile_idx, PipelineState(Int32(0), Int32(1))
        policy = select(launch.evict_first != 0, create_l2_policy("first"), create_l2_policy("normal"))
        num_throttled_stages = min_s32(launch.num_stages, cta.num_k_tiles)
        while tile_idx < cta.num_tiles:
            addresses = self.get_weight_addresses(get_tile_coord(tile_idx, params, self.tile), params)
            for i in cutlass.range(cta.num_k_tiles, unroll=1):
                k_block, full = cta.first_k_block + i * config.stage_k_blocks, get_full_mbarrier(state, cta)
                if i >= num_throttled_stages:
                    sync.mbarrier_wait(cta.smem_base + EMPTY + state.stage_idx * 8, state.phase)
                elif i >= self.stages_in_flight:
                    sync.mbarrier_wait(cta.smem_base + PROBE_FULL + (i - self.stages_in_flight) * 8, 0)
                target = get_stage_address(state, cta, launch, config) + config.stage_x_bytes
                if const_expr(config.dequantizes_early):
                    is_first = (i == 0) & (num_throttled_stages > 0)
                    sync.mbarrier_arrive(full, predicate=is_first)
                    full = select(is_first, cta.smem_base + FIRST_WEIGHTS_FULL, full)
                self.load_weight_stage(addresses, k_block, target, full, policy, params)
                if i + self.stages_in_flight < num_throttled_stages:
                    source = addresses[-1] + Int64((k_block + config.stage_k_blocks) * self.block_bytes - PROBE_BYTES)
                    probe_full = cta.smem_base + PROBE_FULL + i * 8
                    sync.mbarrier_arrive_expect_tx(probe_full, PROBE_BYTES)
                    bulk_load(cta.smem_base + PROBE_BUFFER + i * PROBE_BYTES, source, PROBE_BYTES, probe_full)
                state = advance_state(state, launch.num_stages)
            tile_idx, num_throttled_stages = tile_idx + launch.num_clusters, Int32(0)

    @cute.jit
    def load_activations(
        self, x_descriptor: Int64, params: GemmParams, launch: GemmLaunch, cta: GemmCtaContext
    ) -> None:
        config, tile_idx, state = self.config, cta.first_tile_idx, PipelineState(Int32(0), Int32(1))
        m_start = get_tile_coord(tile_idx, params, self.tile).m_start
        sync.griddepcontrol_wait()
        if launch.early_pdl_trigger == 0:
            sync.griddepcontrol_launch_dependents()
        while tile_idx < cta.num_tiles:
            for i in cutlass.range(cta.num_k_tiles, unroll=1):
                full = get_full_mbarrier(state, cta)
                sync.mbarrier_wait(cta.smem_base + EMPTY + state.stage_idx * 8, state.phase)
                sync.mbarrier_arrive_expect_tx(full, config.stage_x_bytes)
                target = get_stage_address(state, cta, launch, config)
                tma_load(target, x_descriptor, (0, m_start, cta.first_k_block + i * config.stage_k_blocks), full)
                state = advance_state(state, launch.num_stages)
            tile_idx += launch.num_clusters
            m_start = get_tile_coord(tile_idx, params, self.tile).m_start
