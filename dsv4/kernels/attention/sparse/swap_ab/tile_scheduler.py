"""Assigns KV tiles to CTA sets. The producer warps compute this on the device, from the index list lengths."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from dsv4.kernels.attention.sparse.index_lists import IndexLists, SparseWorkTile
from dsv4.kernels.attention.sparse.params import SparseParams
from dsv4.kernels.attention.sparse.swap_ab.config import COMBINE_COST_BLOCKS, MIN_SPLIT_SAVING_BLOCKS
from dsv4.kernels.attention.sparse.swap_ab.cta_context import (
    CONSECUTIVE,
    HAS_NEXT,
    IS_PARTIAL,
    NUM_PRODUCER_THREADS,
    PEER_SPLITS_SHIFT,
    SwapAbBarrier,
    SwapAbContext,
)
from dsv4.kernels.common.control_flow import (
    Register,
    RegisterArray,
    for_range,
    if_then,
    make_registers,
    select,
    while_loop,
)
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import ceil_div_u32, div_u32, exp2_approx, log2_approx, max_s32, min_s32
from dsv4.kernels.common.ptx.warp import get_lane_idx, get_thread_idx, make_warp_uniform, redux_max, vote_any
from dsv4.kernels.common.reduce import scan_warp_inclusive
from dsv4.kernels.common.tile_scheduler import TileScheduler

UNLIMITED_BLOCKS = 2**31 - 1


class SwapAbWorkRange(NamedTuple):
    """A CTA set's remaining work: `num_blocks` blocks from `first_block` of `token` on, in every `token_stride`-th."""

    token: Int32
    first_block: Int32
    num_blocks: Int32
    token_stride: Int32

    def has_work(self, params: SparseParams) -> Boolean:
        return (self.token < params.num_tokens) & (self.num_blocks > 0)


def get_stage_idx(cta: SwapAbContext, tile: Int32, end_tile: Int32, block_idx: Int32) -> Int32:
    """Blocks alternate between the stages. In a cluster the order is such that the last block is in stage 0."""
    if cta.config.clustered:
        return div_u32(max_s32(end_tile - 1 - tile, 0), 2 * cta.params.num_splits) & 1
    return block_idx & 1


class ClusterTileScheduler(TileScheduler[SparseWorkTile]):
    """A cluster processes one token, whose tiles go round-robin to its CTAs."""

    def __init__(self, cta: SwapAbContext) -> None:
        self.cta = cta

    @contextmanager
    def iterate_work_tiles(self) -> Iterator[SparseWorkTile]:
        cta = self.cta
        lists = IndexLists.load_lengths(cta.params, cta.cta_set_idx).make_uniform()
        yield SparseWorkTile(lists, cta.rank, max_s32(lists.num_tiles, cta.rank + 1), cta.params.num_splits, 0)


class PersistentTileScheduler(TileScheduler[SparseWorkTile]):
    """Whole tokens go round-robin to the CTA sets, unless there is a workspace and stream-K is faster."""

    def __init__(self, cta: SwapAbContext) -> None:
        self.cta, params = cta, cta.params
        work = RegisterArray(SwapAbWorkRange(cta.cta_set_idx, Int32(0), Int32(UNLIMITED_BLOCKS), params.num_cta_sets))
        with if_then(params.workspace != 0):
            self._partition_stream_k(work)
        self._work = SwapAbWorkRange(*work.get())

    @contextmanager
    def iterate_work_tiles(self) -> Iterator[SparseWorkTile]:
        params, work, work_per_set = self.cta.params, RegisterArray(self._work), self._work.num_blocks
        with while_loop(lambda: SwapAbWorkRange(*work.get()).has_work(params)):
            token, begin, num_blocks, stride = SwapAbWorkRange(*work.get())
            lists = IndexLists.load_lengths(params, token).make_uniform()
            remaining = SwapAbWorkRange(token + stride, Int32(0), num_blocks - (lists.num_blocks - begin), stride)
            work.set(remaining)
            end = begin + min_s32(lists.num_blocks - begin, num_blocks)
            num_peer_splits = ceil_div_u32(lists.num_blocks - end, work_per_set)
            flags = select(begin > 0, IS_PARTIAL, num_peer_splits << PEER_SPLITS_SHIFT)
            flags |= select(remaining.has_work(params), HAS_NEXT, 0) | select(stride == 1, CONSECUTIVE, 0)
            yield SparseWorkTile(lists, 2 * begin, min_s32(2 * end, lists.num_tiles), 1, flags)

    def _partition_stream_k(self, work: RegisterArray) -> None:
        """Set `work` to an equal range of the batch's blocks, unless assigning whole tokens is as fast."""
        cta = self.cta
        params, smem = cta.params, cta.smem_base + cta.layout.scheduler
        tokens_per_thread = (params.num_tokens + NUM_PRODUCER_THREADS - 1) >> 7
        first_token = (get_thread_idx() & (NUM_PRODUCER_THREADS - 1)) * tokens_per_thread
        end_token = min_s32(first_token + tokens_per_thread, params.num_tokens)

        thread_sum, thread_max = make_registers(Int32(0), Int32(0))
        with for_range(first_token, end_token) as token:
            cost = IndexLists.load_lengths(params, token).num_blocks
            thread_sum.value, thread_max.value = thread_sum.value + cost, max_s32(thread_max.value, cost)
        thread_blocks, max_blocks = thread_sum.value, thread_max.value
        inclusive_sum, warp = scan_warp_inclusive(thread_blocks), cta.warp & 3
        memory.store_shared(smem + 8 * warp, [inclusive_sum, redux_max(max_blocks)], predicate=get_lane_idx() == 31)
        sync.barrier_sync(SwapAbBarrier.PRODUCERS, NUM_PRODUCER_THREADS)
        exclusive_sum, total_blocks = inclusive_sum - thread_blocks, Int32(0)
        for other_warp in range(4):
            warp_sum, warp_max = memory.load_shared(smem + 8 * other_warp, 2)
            exclusive_sum += select(warp > other_warp, warp_sum, 0)
            total_blocks += warp_sum
            max_blocks = max_s32(max_blocks, warp_max)

        # Each split adds reduction time, so splits smaller than this would not finish a token sooner.
        min_split_blocks = Int32(exp2_approx(log2_approx(Float32(max_blocks) * COMBINE_COST_BLOCKS) * 0.5)) + 1
        work_per_set = max_s32(ceil_div_u32(total_blocks, params.num_cta_sets), min_split_blocks)
        num_waves = ceil_div_u32(params.num_tokens, params.num_cta_sets)
        with if_then(vote_any(num_waves * max_blocks >= work_per_set + MIN_SPLIT_SAVING_BLOCKS)):
            start, position = cta.cta_set_idx * work_per_set, Register(exclusive_sum)
            no_work = [params.num_tokens, Int32(0)]
            memory.store_shared(smem + 32, no_work, predicate=(start >= total_blocks) & (first_token == 0))
            with (
                if_then((exclusive_sum <= start) & (start < exclusive_sum + thread_blocks)),
                for_range(first_token, end_token) as token,
            ):
                token_start = position.value
                memory.store_shared(smem + 32, [token, start - token_start], predicate=token_start <= start)
                position.value = token_start + IndexLists.load_lengths(params, token).num_blocks
            sync.barrier_sync(SwapAbBarrier.PRODUCERS, NUM_PRODUCER_THREADS)
            start_token, first_block = map(make_warp_uniform, memory.load_shared(smem + 32, 2))
            work.set(SwapAbWorkRange(start_token, first_block, make_warp_uniform(work_per_set), Int32(1)))
