"""The tile scheduler. One warp of each CTA computes the CTA's work tiles from the sequence lengths on the device.

A request's query rows, the heads of all its tokens, are divided into items of one 64-row block for each CTA of a CTA
set. The CTAs of a set read the same keys at the same time, so they share them in L2. All items form one sequence of
work units, of which each set takes an equal range; its part of an item is a work tile. The scheduler selects the unit
with the lower estimated latency:

    stream-K   a key tile, so that ranges are balanced for any lengths, and a set may end one item and start another
    split-KV   an equal number of splits of every item, so that a set has whole items or a single split
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsv4.kernels.attention.mainloop_m64.config import GROUPS_PER_TILE, ROWS_PER_GROUP, TILE_ROWS
from dsv4.kernels.attention.mainloop_m64.pipeline import FLAG_STOP
from dsv4.kernels.attention.mla.config import PROLOGUE_COST_TILES
from dsv4.kernels.attention.mla.params import BatchParams, MlaParams
from dsv4.kernels.attention.mla.smem_layout import MlaSmemLayout, make_pipeline
from dsv4.kernels.common.control_flow import for_range, if_then, make_registers, select, while_loop
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import ceil_div_u32, div_u32, max_s32, min_s32, rcp_approx
from dsv4.kernels.common.ptx.warp import get_lane_idx, make_warp_uniform, redux_max, shuffle_idx
from dsv4.kernels.common.reduce import scan_warp_inclusive
from dsv4.kernels.common.tile_scheduler import TileScheduler

FLAG_PARTIAL, FLAG_FIRST_SPLIT = FLAG_STOP << 1, FLAG_STOP << 2
"""Step flags of a work tile that is one of several splits of its item, and of the split with the first key tile."""
FLAG_CAUSAL = FLAG_STOP << 3
"""The step flag of a work tile whose tokens have different masks."""
GROUP_COUNT_SHIFT = FLAG_CAUSAL.bit_length()
"""The step flags from this bit up hold `MlaWorkTile.count_groups`."""
COMBINE_COST_TILES = 2
"""The cost of combining an item's splits, in key tiles."""
_REQUEST_UNROLL = 2

LoadWord = Callable[[Int64, list[Int32], Any], list[Int32]]
"""Loads a word from global memory, or returns the default where the predicate is false."""


class MlaWorkTile(NamedTuple):
    """Key tiles `begin` to `end` for one block of queries. `num_splits` is 0 after the last work tile."""

    first_token: Int32
    num_tokens: Int32
    first_group: Int32
    """An index into the head groups of all of the request's tokens."""
    num_splits: Int32
    """The number of CTA sets that share the item."""
    begin: Int32
    end: Int32
    seq_len: Int32
    request_idx: Int32
    first_set_idx: Int32

    def store_shared(self, address: Int32) -> None:
        for first in range(0, len(self), 4):
            memory.store_shared(address + 4 * first, self[first : first + 4])

    @classmethod
    def load_shared(cls, address: Int32) -> "MlaWorkTile":
        return cls(*(x for i, count in enumerate((4, 4, 1)) for x in memory.load_shared(address + 16 * i, count)))

    def count_groups(self, params: MlaParams) -> Int32:
        """The number of valid row groups in the query block."""
        return min_s32(self.num_tokens * params.head_groups.value - self.first_group, GROUPS_PER_TILE)

    def get_step_flags(self, params: MlaParams) -> Int32:
        """The flags of all of this work tile's key tiles."""
        flags = select(self.num_splits > 1, FLAG_PARTIAL, 0) | select(self.begin == 0, FLAG_FIRST_SPLIT, 0)
        flags |= select((params.causal != 0) & (self.num_tokens > 1), FLAG_CAUSAL, 0)
        return flags | self.count_groups(params) << GROUP_COUNT_SHIFT

    def locate_group(self, params: MlaParams, group_idx: Any) -> tuple[Int32, Int32, Boolean]:
        """A row group's token within the request, its first head, and whether it is valid."""
        token, head_group = params.head_groups.compute_divmod(self.first_group + group_idx)
        return token, head_group * ROWS_PER_GROUP, token < self.num_tokens


class CtaCoord(NamedTuple):
    set_idx: Int32
    cta_in_set: Int32

    @classmethod
    def from_block_idx(cls, params: MlaParams) -> "CtaCoord":
        # CTAs that start earlier take later work, so an item's last set, which initializes its counter, starts first.
        launch_order, cta_in_set = params.grid.ctas_per_set.compute_divmod(Int32(cute.arch.block_idx()[0]))
        return cls(params.last_set_idx - launch_order, cta_in_set)


class MlaRequest(NamedTuple):
    first_token: Int32
    num_tokens: Int32
    seq_len: Int32

    @classmethod
    def load_global(cls, params: MlaParams | BatchParams, request_idx: Int32, load_word: LoadWord) -> "MlaRequest":
        """`request_idx` -1 has the tokens before the first request, and `num_requests` has those after the last."""
        bounds = []
        for i in (request_idx, request_idx + 1):
            is_in_bounds = (i >= 0) & (i <= params.num_requests)
            default = select(i > params.num_requests, params.num_tokens, i * params.tokens_per_request)
            address = params.query_start + Int64(i) * 4
            bounds += load_word(address, [default], is_in_bounds & (params.query_start != 0))
        is_valid = (request_idx >= 0) & (request_idx < params.num_requests)
        (seq_len,) = load_word(params.seq_lens + Int64(request_idx) * 4, [Int32(0)], is_valid)
        first, end = (_clamp_count(bound, params.num_tokens) for bound in bounds)
        return cls(first, max_s32(end - first, 0), _clamp_count(seq_len, params.capacity))

    @property
    def num_tiles(self) -> Int32:
        """A request without keys still has one tile, fully masked."""
        return max_s32((self.seq_len + (TILE_ROWS - 1)) >> 6, 1)

    def count_items(self, params: MlaParams) -> Int32:
        return params.grid.ctas_per_set.ceil_div(
            (self.num_tokens * params.head_groups.value + (GROUPS_PER_TILE - 1)) >> 3
        )


class MlaWorkRange(NamedTuple):
    """Where the search for a CTA set's range starts, and how work units are counted."""

    request_idx: Int32
    first_unit: Int32
    """The index of that request's first work unit."""
    work_per_set: Int32
    splits_per_item: Int32
    """The splits of each item with split-KV, or 0 with stream-K."""


def _clamp_count(value: Int32, limit: Any) -> Int32:
    return min_s32(max_s32(value, 0), limit)


def _partition_work(params: MlaParams, set_idx: Int32, load_word: LoadWord) -> MlaWorkRange:
    """Called by a whole warp. Each lane sums the work of a contiguous range of requests."""
    grid, requests_per_lane = params.grid, (params.num_requests + 33) >> 5
    first_request = get_lane_idx() * requests_per_lane - 1
    lane_items, lane_units, lane_max_tiles = make_registers(*[Int32(0)] * 3)
    with for_range(0, requests_per_lane, _REQUEST_UNROLL) as offset:
        # Request index `num_requests` + 1 has no tokens.
        request_indices = [
            select(offset + i < requests_per_lane, first_request + offset + i, params.num_requests + 1)
            for i in range(_REQUEST_UNROLL)
        ]
        for request in [MlaRequest.load_global(params, request_idx, load_word) for request_idx in request_indices]:
            item_count = request.count_items(params)
            tile_count = select(item_count > 0, request.num_tiles, 0)
            lane_items.value += item_count
            lane_units.value += item_count * (tile_count + PROLOGUE_COST_TILES)
            lane_max_tiles.value = max_s32(lane_max_tiles.value, tile_count)
    local_items, local_units, max_tiles = lane_items.value, lane_units.value, lane_max_tiles.value
    item_prefix_sum = scan_warp_inclusive(local_items)
    unit_prefix_sum = scan_warp_inclusive(local_units)
    max_tiles = redux_max(max_tiles)
    total_items, total_units = max_s32(shuffle_idx(item_prefix_sum, 31), 1), shuffle_idx(unit_prefix_sum, 31)

    wave_count = grid.num_cta_sets.ceil_div(total_items)
    splits_per_item = max_s32(div_u32(grid.num_cta_sets.value, total_items), 1)
    stream_k_cost = grid.num_cta_sets.ceil_div(total_units)
    unsplit_cost = wave_count * (max_tiles + PROLOGUE_COST_TILES)
    split_cost = Int32(Float32(max_tiles) * rcp_approx(Float32(splits_per_item)) + 0.99) + (
        PROLOGUE_COST_TILES + COMBINE_COST_TILES
    )
    splits_per_item = select(
        grid.num_splits > 0,
        grid.num_splits,
        select((wave_count == 1) & (split_cost < unsplit_cost), splits_per_item, 1),
    )
    can_use_stream_k = (grid.num_splits == 0) & (
        Float32(total_items) * Float32(max_tiles + PROLOGUE_COST_TILES) < 2.0**30
    )
    split_kv_cost = select(splits_per_item > 1, split_cost, unsplit_cost)
    use_stream_k = can_use_stream_k & (
        Float32(split_kv_cost) * 16
        > Float32(stream_k_cost + COMBINE_COST_TILES + PROLOGUE_COST_TILES) * Float32(grid.max_imbalance_x16)
    )
    work_per_set = select(use_stream_k, stream_k_cost, select(splits_per_item > 1, 1, wave_count))
    unit_offset = select(use_stream_k, unit_prefix_sum - local_units, (item_prefix_sum - local_items) * splits_per_item)
    owner_lane = redux_max(select(unit_offset <= set_idx * work_per_set, get_lane_idx(), 0))
    return MlaWorkRange(
        shuffle_idx(first_request, owner_lane),
        shuffle_idx(unit_offset, owner_lane),
        make_warp_uniform(work_per_set),
        make_warp_uniform(select(use_stream_k, 0, splits_per_item)),
    )


class MlaTileScheduler(TileScheduler[MlaWorkTile]):
    """A whole warp constructs it. Any of that warp's threads can then iterate."""

    def __init__(self, params: MlaParams, cta_coord: CtaCoord, load_word: LoadWord = memory.load_global_or) -> None:
        self._params, self._cta_coord, self._load_word = params, cta_coord, load_word
        self._work_range = _partition_work(params, cta_coord.set_idx, load_word)

    @contextmanager
    def iterate_work_tiles(self, should_continue: Callable[[], Any] = lambda: True) -> Iterator[MlaWorkTile]:
        """A device loop over the CTA's work tiles. It visits no further request once `should_continue` is false."""
        params, cta_coord, work_range, load_word = self._params, self._cta_coord, self._work_range, self._load_word
        work_per_set = work_range.work_per_set
        use_stream_k = work_range.splits_per_item == 0
        range_begin = cta_coord.set_idx * work_range.work_per_set
        next_request, next_unit = make_registers(*work_range[:2])
        with while_loop(
            lambda: (
                (next_request.value <= params.num_requests)
                & (next_unit.value < range_begin + work_per_set)
                & should_continue()
            )
        ):
            request_idx, first_unit = next_request.value, next_unit.value
            request = MlaRequest.load_global(params, request_idx, load_word)
            item_count = request.count_items(params)
            units_per_item = select(use_stream_k, request.num_tiles + PROLOGUE_COST_TILES, work_range.splits_per_item)
            next_request.value, next_unit.value = request_idx + 1, first_unit + item_count * units_per_item
            with if_then(next_unit.value > range_begin):
                used_units = select(
                    use_stream_k, request.num_tiles, min_s32(request.num_tiles, work_range.splits_per_item)
                )
                item_end = min_s32(ceil_div_u32(range_begin + work_per_set - first_unit, units_per_item), item_count)
                with for_range(div_u32(max_s32(range_begin - first_unit, 0), units_per_item), item_end) as item_idx:
                    start = first_unit + item_idx * units_per_item + select(use_stream_k, PROLOGUE_COST_TILES, 0)
                    begin = max_s32(range_begin - start, 0)
                    end = min_s32(range_begin + work_per_set - start, used_units)
                    first_group = (item_idx * params.grid.ctas_per_set.value + cta_coord.cta_in_set) * GROUPS_PER_TILE
                    with if_then((begin < end) & (first_group < request.num_tokens * params.head_groups.value)):
                        first_set_idx = div_u32(start, work_per_set)
                        num_splits = div_u32(start + used_units - 1, work_per_set) + 1 - first_set_idx
                        tile_begin, tile_end = (
                            select(use_stream_k, unit, div_u32(unit * request.num_tiles, used_units))
                            for unit in (begin, end)
                        )
                        yield MlaWorkTile(
                            *request[:2],
                            first_group,
                            num_splits,
                            tile_begin,
                            tile_end,
                            request.seq_len,
                            request_idx,
                            first_set_idx,
                        )


def publish_work_tiles(layout: MlaSmemLayout, scheduler: MlaTileScheduler) -> None:
    """Called by one thread: send each work tile to the page table warp and the epilogue warp."""
    pipeline = make_pipeline(layout.work_tile_pipeline)

    def publish_work_tile(work_tile: MlaWorkTile) -> None:
        pipeline.producer_acquire()
        work_tile.store_shared(pipeline.stage_address)
        pipeline.producer_commit()

    with scheduler.iterate_work_tiles() as work_tile:
        publish_work_tile(work_tile)
    publish_work_tile(MlaWorkTile(*[Int32(0)] * len(MlaWorkTile._fields)))
