"""The consumer warpgroups of the sm90 GEMM, which dequantize weights in registers and issue the wgmmas."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr

from dsv4.kernels.common.control_flow import if_then, select
from dsv4.kernels.common.pipeline import PipelineState, advance_state
from dsv4.kernels.common.ptx import sync
from dsv4.kernels.common.ptx.asm import fence_registers
from dsv4.kernels.common.ptx.convert import mul_16x2
from dsv4.kernels.common.ptx.tma import bulk_wait_group_read
from dsv4.kernels.common.ptx.warp import shuffle_idx
from dsv4.kernels.common.ptx.wgmma import (
    make_wgmma_descriptor_in_cluster,
    wgmma_async,
    wgmma_commit,
    wgmma_fence,
    wgmma_wait,
)
from dsv4.kernels.gemm.config import HEADER_BYTES, GemmLaunch
from dsv4.kernels.gemm.cta_context import EMPTY, FIRST_WEIGHTS_FULL, GemmCtaContext, get_warpgroup_coord
from dsv4.kernels.gemm.epilogue import GemmEpilogue
from dsv4.kernels.gemm.operands import WEIGHT_OPERANDS
from dsv4.kernels.gemm.params import GemmParams
from dsv4.kernels.gemm.sm90.config import GemmSm90Config
from dsv4.kernels.gemm.sm90.producer import get_full_mbarrier, get_stage_address
from dsv4.kernels.gemm.tile_scheduler import get_tile_coord


class WeightFragment(NamedTuple):
    """The A operand of one wgmma."""

    n_block: int
    k_block: int
    k_step: int
    registers: list[Int32]


class GemmConsumer:
    def __init__(self, config: GemmSm90Config) -> None:
        self.config, self.tile, weight_format = config, config.tile_shape, config.weight_format
        self.operand, self.block_bytes = WEIGHT_OPERANDS[weight_format], weight_format.block_bytes
        self.epilogue = GemmEpilogue(self.tile, config.dtype, weight_format.dequant_scale, config.staging_bytes > 0)
        self.warpgroup_k_blocks = config.stage_k_blocks // self.tile.k_warpgroups
        num_groups = self.warpgroup_k_blocks * 4 // config.k_steps_per_group
        assert num_groups >= 2, "a wgmma group's fragments are overwritten while the next group is in flight"

    def compute_weight_offsets(self, cta: GemmCtaContext) -> tuple[Int32, Int32]:
        """Return the offsets of this thread's first values and scales in a stage."""
        n_block, k_idx = get_warpgroup_coord(cta, self.tile)
        block_idx = n_block * self.tile.stage_k_blocks + k_idx * self.warpgroup_k_blocks
        block_offset = self.config.stage_x_bytes + block_idx * self.block_bytes
        offsets = self.operand.get_block_offsets((cta.warp_idx & 3) * 32 + cta.lane_idx)
        # The identity shuffle stops ptxas from rematerializing the offsets at the start of every stage.
        value_offset, scale_offset = (shuffle_idx(block_offset + offset, cta.lane_idx) for offset in offsets)
        return value_offset, scale_offset

    def load_k_block(self, stage: Int32, k_block: int, offsets: tuple[Int32, Int32]) -> list[list[Int32]]:
        """Load this thread's packed weights of one K block, for each of its N blocks."""
        blocks = (n_block * self.tile.stage_k_blocks + k_block for n_block in range(self.tile.warpgroup_n_blocks))
        return [self.operand.load_block(stage + i * self.block_bytes, offsets) for i in blocks]

    def dequantize_stage(self, stage: Int32, offsets: tuple[Int32, Int32]) -> Iterator[list[WeightFragment]]:
        """Yield the fragments of each wgmma group. A group's dequantization is traced when it is requested."""
        group_size, words = self.config.k_steps_per_group, self.load_k_block(stage, 0, offsets)
        for k_block, first_step in product(range(self.warpgroup_k_blocks), range(0, 4, group_size)):
            group = []
            for k_step, n_block in product(range(first_step, first_step + group_size), range(len(words))):
                registers = self.operand.dequantize_fragment(words[n_block], k_step, self.config.dtype, mul_16x2)
                group.append(WeightFragment(n_block, k_block, k_step, fence_registers(registers)))
            if first_step + group_size == 4 and k_block + 1 < self.warpgroup_k_blocks:
                words = self.load_k_block(stage, k_block + 1, offsets)
            yield group

    def issue_mmas(
        self, acc: list[Float32], groups: Iterable[list[WeightFragment]], stage: Int32, cta: GemmCtaContext
    ) -> Iterator[list[Float32]]:
        """Issue and commit each wgmma group, and yield the accumulator that it will produce."""
        tile, size = self.tile, 4 * self.tile.m_fragments
        x_offset = get_warpgroup_coord(cta, tile).k_idx * (self.warpgroup_k_blocks * tile.x_block_bytes)
        x_descriptor = make_wgmma_descriptor_in_cluster(stage + x_offset)
        block_accs = [acc[i * size : (i + 1) * size] for i in range(tile.warpgroup_n_blocks)]
        for group in groups:
            wgmma_fence()
            for n_block, k_block, k_step, registers in group:
                descriptor = x_descriptor + (k_block * tile.x_block_bytes + k_step * 32) // 16
                block_accs[n_block] = wgmma_async(block_accs[n_block], registers, descriptor, dtype=self.config.dtype)
            wgmma_commit()
            yield [value for block_acc in block_accs for value in block_acc]

    def consume_first_stage(
        self,
        acc: list[Float32],
        state: PipelineState,
        tile_idx: Int32,
        offsets: tuple[Int32, Int32],
        launch: GemmLaunch,
        cta: GemmCtaContext,
    ) -> list[Float32]:
        """Dequantize the whole stage before waiting for its activations.

        This follows the PDL wait, because it would otherwise slow the previous kernel, which shares this SM.
        """
        stage, full = get_stage_address(state, cta, launch, self.config), get_full_mbarrier(state, cta)
        weights_full = select(tile_idx == cta.first_tile_idx, cta.smem_base + FIRST_WEIGHTS_FULL, full)
        sync.mbarrier_wait(weights_full, state.phase)
        sync.griddepcontrol_wait()
        groups = list(self.dequantize_stage(stage, offsets))
        # This trigger is redundant, but ptxas cannot sink the dequantization past it.
        with if_then(launch.early_pdl_trigger != 0):
            sync.griddepcontrol_launch_dependents()
        sync.mbarrier_wait(full, state.phase)
        *_, acc = self.issue_mmas(acc, groups, stage, cta)
        wgmma_wait(1)
        return acc

    def consume_stage(
        self,
        acc: list[Float32],
        state: PipelineState,
        previous_stage_idx: Int32,
        offsets: tuple[Int32, Int32],
        launch: GemmLaunch,
        cta: GemmCtaContext,
    ) -> list[Float32]:
        """Leave the last wgmma group in flight. Release the previous stage once its wgmmas have completed."""
        stage, results = get_stage_address(state, cta, launch, self.config), list[list[Float32]]()
        sync.mbarrier_wait(get_full_mbarrier(state, cta), state.phase)
        for result in self.issue_mmas(acc, self.dequantize_stage(stage, offsets), stage, cta):
            wgmma_wait(1)
            if not results:
                self.release_stage(previous_stage_idx, cta)
            results.append(result)
        return results[-1]

    def release_stage(self, stage_idx: Int32, cta: GemmCtaContext) -> None:
        """A negative `stage_idx` means none. Every lane arrives, or racecheck would report the other lanes' reads."""
        sync.mbarrier_arrive(cta.smem_base + EMPTY + stage_idx * 8, predicate=stage_idx >= 0)

    @cute.jit
    def compute_tiles(self, out_descriptor: Int64, params: GemmParams, launch: GemmLaunch, cta: GemmCtaContext) -> None:
        config, tile, tile_idx = self.config, self.tile, cta.first_tile_idx
        if (launch.num_splits > 1) & ((launch.stages_offset != HEADER_BYTES) | (tile_idx >= cta.num_tiles)):
            sync.cluster_arrive(relaxed=True)
            sync.cluster_wait()
        state, coord = PipelineState(Int32(0), Int32(0)), get_tile_coord(tile_idx, params, tile)
        offsets = self.compute_weight_offsets(cta)
        while tile_idx < cta.num_tiles:
            acc = fence_registers([Float32(0)] * (4 * tile.m_fragments * tile.warpgroup_n_blocks))
            previous_stage_idx = Int32(-1)
            if const_expr(config.dequantizes_early):
                acc = self.consume_first_stage(acc, state, tile_idx, offsets, launch, cta)
                previous_stage_idx, state = state.stage_idx, advance_state(state, launch.num_stages)
            else:
                sync.griddepcontrol_wait()
            scale_bias = self.epilogue.load_thread_scale_bias(coord, params, cta)
            for _ in cutlass.range(int(config.dequantizes_early), cta.num_k_tiles, unroll=1):
                acc = self.consume_stage(acc, state, previous_stage_idx, offsets, launch, cta)
                previous_stage_idx, state = state.stage_idx, advance_state(state, launch.num_stages)
            acc = wgmma_wait(0, acc)
            self.release_stage(previous_stage_idx, cta)
            self.epilogue.store_tile(acc, scale_bias, coord, out_descriptor, params, launch, cta)
            tile_idx += launch.num_clusters
            if tile_idx < cta.num_tiles:
                coord = get_tile_coord(tile_idx, params, tile)
        if const_expr(config.staging_bytes > 0):
            bulk_wait_group_read()
