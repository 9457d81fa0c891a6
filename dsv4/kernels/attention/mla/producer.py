"""From work tiles to TMA loads: a warp that reads the block table, a thread that fills the stages, and L2 prefetch.

A TMA load cannot stop before the end of its row group, but fills rows before the group's start with zeros. So a
request's last group is loaded from a negative row, which shifts its keys to the end of the group and keeps unused cache
rows out of shared memory.
"""

from typing import Any

from cutlass import Boolean, Int32, Int64, Uint32

from dsv4.kernels.attention.mainloop_m64.config import GROUPS_PER_TILE, ROWS_PER_GROUP, TILE_ROWS
from dsv4.kernels.attention.mainloop_m64.pipeline import (
    CHUNK_BYTES,
    FLAG_FIRST,
    FLAG_LAST,
    FLAG_MASKED,
    FLAG_ODD,
    FLAG_QUERIES,
    FLAG_STOP,
    FLAGS_OFFSET,
    GROUP_HALF_BYTES,
    MASKS_OFFSET,
    STAGE_FULL,
    M64Pipeline,
    ProducerState,
    arrive_as_warp,
    has_flag,
)
from dsv4.kernels.attention.mla.params import MlaParams, MlaTmaDescriptors
from dsv4.kernels.attention.mla.smem_layout import MlaSmemLayout, make_pipeline
from dsv4.kernels.attention.mla.tile_scheduler import CtaCoord, LoadWord, MlaTileScheduler, MlaWorkTile
from dsv4.kernels.common.control_flow import Register, for_range, if_then, select, while_loop
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import make_low_mask, max_s32, min_s32
from dsv4.kernels.common.ptx.tma import tma_load, tma_prefetch
from dsv4.kernels.common.ptx.warp import get_lane_idx, make_warp_uniform, redux_or, vote_any

_STEP_HEADER_OFFSET = 16 * GROUPS_PER_TILE
"""A step record has two coordinate words and two mask words for each group, then the flags and the group count."""


def get_tma_coords(packed_coords: list[Int32], chunk: int) -> list[Any]:
    """Unpack a row group's coordinates: the outer one, then 8 + row in the low byte and the page's group above it."""
    return [0, (packed_coords[1] & 255) - ROWS_PER_GROUP, chunk, packed_coords[1] >> 8, packed_coords[0]]


def locate_keys(
    params: MlaParams, work_tile: MlaWorkTile, key: Int32, load_word: LoadWord
) -> tuple[list[Int32], Int32]:
    """The packed coordinates of the row group that starts at `key`, and a bit for each row of it that holds a key."""
    padding_rows = max_s32(key + ROWS_PER_GROUP - work_tile.seq_len, 0)
    page_idx, offset = params.page_size.compute_divmod(key)
    address = params.block_table.get_row_address(work_tile.request_idx) + Int64(page_idx) * 4
    (page,) = load_word(address, [Int32(-1)], padding_rows < ROWS_PER_GROUP)
    is_valid = Uint32(page) < Uint32(params.num_pages)
    packed_coords = [select(is_valid, page, -1), (offset << 5) + ROWS_PER_GROUP - min_s32(padding_rows, ROWS_PER_GROUP)]
    return packed_coords, select(is_valid, (255 << padding_rows) & 255, 0)


def locate_queries(params: MlaParams, work_tile: MlaWorkTile, group: Int32) -> list[Int32]:
    token, head, _ = work_tile.locate_group(params, group)
    return [work_tile.first_token + token, head + ROWS_PER_GROUP]


class PageTableWarp:
    """Lane j handles row group j of the keys and of the queries. The warp runs a few steps ahead of the loads."""

    def __init__(self, layout: MlaSmemLayout, params: MlaParams) -> None:
        self.params, self.group_idx = params, get_lane_idx() & (GROUPS_PER_TILE - 1)
        self.work_tile_pipeline = make_pipeline(layout.work_tile_pipeline)
        self.step_pipeline = make_pipeline(layout.step_pipeline)

    def run_loop(self) -> None:
        params, pipeline, work_tile_flags = self.params, self.work_tile_pipeline, Register(Int32(0))

        def has_work_tile() -> Boolean:
            pipeline.consumer_wait()
            return make_warp_uniform(MlaWorkTile.load_shared(pipeline.stage_address).num_splits) > 0

        with while_loop(has_work_tile):
            work_tile = MlaWorkTile.load_shared(pipeline.stage_address)
            arrive_as_warp(pipeline.empty_mbarrier)
            pipeline.advance_stage()
            self._publish_step(
                FLAG_QUERIES, locate_queries(params, work_tile, self.group_idx), work_tile.count_groups(params)
            )
            token, _, is_valid = work_tile.locate_group(params, self.group_idx)
            visible_keys = work_tile.seq_len - select(
                is_valid & (params.causal != 0), work_tile.num_tokens - 1 - token, 0
            )
            begin, end = make_warp_uniform(work_tile.begin), make_warp_uniform(work_tile.end)
            work_tile_flags.value = work_tile_flags.value & FLAG_ODD | work_tile.get_step_flags(params)
            with for_range(begin, end) as tile_idx:
                flags = (
                    work_tile_flags.value
                    | select(tile_idx == begin, FLAG_FIRST, 0)
                    | select(tile_idx == end - 1, FLAG_LAST, 0)
                )
                self._publish_key_tile(work_tile, tile_idx * TILE_ROWS, visible_keys, flags)
            work_tile_flags.value ^= FLAG_ODD
        self._publish_step(FLAG_STOP, [Int32(0)] * 2, Int32(0))

    def _publish_key_tile(self, work_tile: MlaWorkTile, first_key: Int32, visible_keys: Int32, flags: Int32) -> None:
        packed_coords, key_mask = locate_keys(
            self.params, work_tile, first_key + self.group_idx * ROWS_PER_GROUP, memory.load_global_or
        )
        key_mask, seq_len = key_mask << (self.group_idx & 3) * 8, work_tile.seq_len
        columns = (
            visible_keys
            - first_key
            + select(visible_keys > (seq_len & -ROWS_PER_GROUP), -seq_len & (ROWS_PER_GROUP - 1), 0)
        )
        masks = [
            redux_or(select(self.group_idx >> 2 == i, key_mask, 0)) & make_low_mask(columns - 32 * i) for i in range(2)
        ]
        self._publish_step(
            flags | select(vote_any((masks[0] & masks[1]) != -1), FLAG_MASKED, 0),
            packed_coords + masks,
            Int32(GROUPS_PER_TILE),
        )

    def _publish_step(self, flags: Any, words: list[Int32], group_count: Int32) -> None:
        step_pipeline = self.step_pipeline
        step_pipeline.producer_acquire()
        memory.store_shared(
            step_pipeline.stage_address + 16 * get_lane_idx(), words, predicate=get_lane_idx() < GROUPS_PER_TILE
        )
        memory.store_shared(
            step_pipeline.stage_address + _STEP_HEADER_OFFSET,
            [Int32(flags), group_count],
            predicate=get_lane_idx() == 0,
        )
        arrive_as_warp(step_pipeline.full_mbarrier)
        step_pipeline.advance_stage()


def issue_tma_loads(layout: MlaSmemLayout, descriptors: MlaTmaDescriptors) -> None:
    """Called by one thread. Invalid query groups keep stale data, since their outputs are never stored."""
    step_pipeline = make_pipeline(layout.step_pipeline)
    stage = M64Pipeline(layout)
    producer_state = ProducerState(layout)

    def load_step() -> Boolean:
        step_pipeline.consumer_wait()
        flags, group_count = memory.load_shared(step_pipeline.stage_address + _STEP_HEADER_OFFSET, 2)
        nope_descriptor, rope_descriptor = (
            select(has_flag(flags, FLAG_QUERIES), *pair) for pair in zip(descriptors[:2], descriptors[2:4], strict=True)
        )
        for half_idx in range(2):
            full_mbarrier = stage.metadata + (STAGE_FULL + 8 * half_idx)
            producer_state.producer_acquire(half_idx)
            if half_idx == 0:
                memory.store_shared(stage.metadata + FLAGS_OFFSET, [flags])
                with if_then(has_flag(flags, FLAG_MASKED)), for_range(0, GROUPS_PER_TILE) as group:
                    masks = memory.load_shared(step_pipeline.stage_address + 16 * group + 8, 2)
                    memory.store_shared(stage.metadata + MASKS_OFFSET + 8 * group, masks)
            sync.mbarrier_arrive_expect_tx(full_mbarrier, group_count * (GROUP_HALF_BYTES + half_idx * CHUNK_BYTES))
            for first in range(0, GROUPS_PER_TILE, 4):
                with if_then(group_count > first):
                    batch_coords = [
                        memory.load_shared(step_pipeline.stage_address + 16 * (first + i), 2) for i in range(4)
                    ]
                    for group, packed_coords in enumerate(batch_coords, first):
                        with if_then(group_count > group):
                            tma_load(
                                stage.get_half_address(half_idx) + group * GROUP_HALF_BYTES,
                                nope_descriptor,
                                get_tma_coords(packed_coords, 4 * half_idx),
                                full_mbarrier,
                            )
                            if half_idx:
                                tma_load(
                                    stage.rope + group * CHUNK_BYTES,
                                    rope_descriptor,
                                    get_tma_coords(packed_coords, 0),
                                    full_mbarrier,
                                )
        step_pipeline.consumer_release()
        stage.advance_stage()
        return ~has_flag(flags, FLAG_STOP)

    with while_loop(load_step):
        pass


MAX_PREFETCH_REQUESTS = 62
"""Scheduling more requests takes several L2 round trips."""
MAX_PREFETCH_TILES = 3


def prefetch_first_tiles(layout: MlaSmemLayout, params: MlaParams, descriptors: MlaTmaDescriptors) -> None:
    """Prefetch the CTA's first tiles into L2 from an idle warp, before the PDL wait.

    If the previous kernel is still writing the lengths or the block table, the speculation only wastes bandwidth.
    """
    cta_coord, is_pending = CtaCoord.from_block_idx(params), Register(params.num_requests <= MAX_PREFETCH_REQUESTS)
    with if_then(is_pending.value):
        scheduler = MlaTileScheduler(params, cta_coord, memory.ld_relaxed)
        with scheduler.iterate_work_tiles(lambda: is_pending.value) as work_tile, if_then(is_pending.value):
            is_pending.value = False
            _prefetch_work_tile(layout, params, descriptors, work_tile, cta_coord.cta_in_set == 0)


def _prefetch_work_tile(
    layout: MlaSmemLayout,
    params: MlaParams,
    descriptors: MlaTmaDescriptors,
    work_tile: MlaWorkTile,
    should_prefetch_keys: Boolean,
) -> None:
    def prefetch_group(
        nope_descriptor: Int64, rope_descriptor: Int64, packed_coords: list[Int32], is_valid: Boolean
    ) -> None:
        # Prefetches share a queue with the TMA loads, so they stop when those are about to start.
        with if_then(is_valid & ~sync.mbarrier_test_wait(layout.schedule_mbarrier, 0)):
            for descriptor, chunk in ((nope_descriptor, 0), (nope_descriptor, 4), (rope_descriptor, 0)):
                tma_prefetch(descriptor, get_tma_coords(packed_coords, chunk))

    packed_coords, key_mask = locate_keys(
        params, work_tile, work_tile.begin * TILE_ROWS + get_lane_idx() * ROWS_PER_GROUP, memory.ld_relaxed
    )
    prefetch_group(
        descriptors.q_nope,
        descriptors.q_rope,
        locate_queries(params, work_tile, get_lane_idx()),
        get_lane_idx() < work_tile.count_groups(params),
    )
    with for_range(0, min_s32(work_tile.end - work_tile.begin, MAX_PREFETCH_TILES)) as tile_idx:
        prefetch_group(
            descriptors.latent,
            descriptors.rope,
            packed_coords,
            should_prefetch_keys & (get_lane_idx() >> 3 == tile_idx) & (key_mask != 0),
        )
