"""Split-KV reduction: combines the FP32 partial results of an item's splits, which are in the workspace."""

from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.kernels.attention.mainloop_m64.config import ROWS_PER_GROUP
from dsv4.kernels.attention.mainloop_m64.pipeline import CONSUMER_THREADS, M64Barrier
from dsv4.kernels.attention.mla.config import ACCUMULATOR_BYTES, PARTIAL_BYTES, WORKSPACE_BYTES_PER_CTA
from dsv4.kernels.attention.mla.params import MlaParams
from dsv4.kernels.attention.mla.smem_layout import COMBINE_TASK_BYTES, MlaSmemLayout
from dsv4.kernels.attention.mla.tile_scheduler import CtaCoord, MlaWorkTile
from dsv4.kernels.attention.softmax import INITIAL_ROW_MAX, SoftmaxState
from dsv4.kernels.common.control_flow import RegisterArray, for_range, if_else, if_then, select
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import ceil_div_u32, exp2_approx, max_f32, max_s32, min_s32
from dsv4.kernels.common.ptx.convert import pack_pair
from dsv4.kernels.common.ptx.warp import get_lane_idx, get_thread_idx, make_warp_uniform, shuffle_idx

NO_SINK = float("-inf")
QUAD_STRIDE = ROWS_PER_GROUP * 16
"""In a partial accumulator, the bytes from four channels of a row to the next four."""
_SPLIT_UNROLL = 4
"""Splits that a lane loads in one iteration."""
_CONSUMER_WARPS = CONSUMER_THREADS // 32


class CombineTask(NamedTuple):
    """A CTA's range of an item's warp tasks. In each, a lane has `vectors_per_lane` 8-channel vectors of a row.

    With many splits, 2^`split_lanes_log2` lanes divide them. The bits of the result depend on nothing else.
    """

    begin: Int32
    end: Int32
    vectors_per_lane: Int32
    split_lanes_log2: Int32
    first_token: Int32
    first_group: Int32
    first_set_idx: Int32
    num_splits: Int32

    @classmethod
    def from_work_tile(cls, params: MlaParams, work_tile: MlaWorkTile, rank: Int32) -> tuple["CombineTask", Int32]:
        """Also returns the item's number of warp tasks. With few, the last ranks get none and can exit early."""
        split_lanes_log2 = sum(Int32(work_tile.num_splits > _SPLIT_UNROLL << bit) for bit in range(5))
        single_vector_tasks = work_tile.count_groups(params) * (2 * ROWS_PER_GROUP) << split_lanes_log2
        # More vectors per lane only save the warp a second round trip. Four fit in registers with two splits.
        vectors_log2 = sum(
            Int32(single_vector_tasks > (_CONSUMER_WARPS << bit) * work_tile.num_splits) for bit in range(2)
        )
        vectors_log2 = min_s32(vectors_log2, select(work_tile.num_splits == 2, 2, 1))
        warp_task_count = single_vector_tasks >> vectors_log2
        tasks_per_rank = max_s32(ceil_div_u32(warp_task_count, work_tile.num_splits), _CONSUMER_WARPS)
        item = work_tile.first_token, work_tile.first_group, work_tile.first_set_idx, work_tile.num_splits
        return cls(
            rank * tasks_per_rank,
            min_s32(rank * tasks_per_rank + tasks_per_rank, warp_task_count),
            1 << vectors_log2,
            split_lanes_log2,
            *item,
        ), warp_task_count

    @classmethod
    def load_shared(cls, address: Int32) -> "CombineTask":
        return cls(*memory.load_shared(address, 4), *memory.load_shared(address + 16, 4))

    def store_shared(self, address: Int32) -> None:
        memory.store_shared(address, self[:4])
        memory.store_shared(address + 16, self[4:])

    def get_counter_address(self, params: MlaParams, cta_in_set: Int32) -> Int64:
        """The counter belongs to the item's last CTA set, for which this is the first work tile."""
        return _get_workspace_address(params, CtaCoord(self.first_set_idx + self.num_splits - 1, cta_in_set))

    def get_split_address(self, params: MlaParams, cta_in_set: Int32, rank: Int32) -> Int64:
        return get_partial_address(params, CtaCoord(self.first_set_idx + rank, cta_in_set), rank == 0)


def _get_workspace_address(params: MlaParams, cta_coord: CtaCoord) -> Int64:
    return (
        params.workspace
        + Int64(cta_coord.set_idx * params.grid.ctas_per_set.value + cta_coord.cta_in_set) * WORKSPACE_BYTES_PER_CTA
    )


def get_partial_address(params: MlaParams, cta_coord: CtaCoord, is_first_split: Boolean) -> Int64:
    """The CTA at `cta_coord` has one workspace slot for the first split of an item, and one for a later split."""
    offset = select(
        is_first_split, WORKSPACE_BYTES_PER_CTA - PARTIAL_BYTES, WORKSPACE_BYTES_PER_CTA - 2 * PARTIAL_BYTES
    )
    return _get_workspace_address(params, cta_coord) + Int64(offset)


def get_partial_offset(row: Int32, channel: Any) -> Int32:
    """The byte offset in a partial accumulator, whose layout [group, channel // 4, row % 8, channel % 4] coalesces."""
    return (
        (row >> 3) * (ROWS_PER_GROUP * HEAD_DIM * 4) + (channel >> 2) * QUAD_STRIDE + (row & 7) * 16 + (channel & 3) * 4
    )


def store_lse(params: MlaParams, token: Int32, head: Int32, softmax_state: SoftmaxState, predicate: Any) -> None:
    lse = select(softmax_state.row_sum == 0, params.empty_lse, softmax_state.compute_lse())
    memory.store_global(params.lse + Int64(token * params.num_heads + head) * 4, [lse], predicate=predicate)


def combine_splits(layout: MlaSmemLayout, params: MlaParams) -> None:
    """Called by all consumer threads after their last work tile."""
    cta_in_set = CtaCoord.from_block_idx(params).cta_in_set
    with for_range(0, 2) as slot_idx:
        sync.barrier_sync(M64Barrier.COMBINE + slot_idx, CONSUMER_THREADS + 32)
        task = CombineTask(
            *map(make_warp_uniform, CombineTask.load_shared(layout.combine_tasks + slot_idx * COMBINE_TASK_BYTES))
        )
        with if_then(task.begin < task.end):
            combine_one, combine_two, combine_four = (
                partial(SplitCombiner(params, task, cta_in_set).combine_rows, vectors_per_lane)
                for vectors_per_lane in (1, 2, 4)
            )
            if_else(
                task.vectors_per_lane == 1,
                combine_one,
                partial(if_else, task.vectors_per_lane == 2, combine_two, combine_four),
            )


class SplitCombiner:
    def __init__(self, params: MlaParams, task: CombineTask, cta_in_set: Int32) -> None:
        self.params, self.task, self.cta_in_set = params, task, cta_in_set

    def combine_rows(self, vectors_per_lane: int) -> None:
        params = self.params
        task = self.task
        vector_stride = 64 // vectors_per_lane
        lane_bits = 5 - self.task.split_lanes_log2
        split_lane_idx = get_lane_idx() >> lane_bits
        with for_range(
            task.begin + make_warp_uniform(get_thread_idx() >> 5), task.end, _CONSUMER_WARPS
        ) as warp_task_idx:
            element_idx = ((warp_task_idx - split_lane_idx) << lane_bits) + get_lane_idx()
            row = (element_idx >> (vector_stride.bit_length() + 2)) * ROWS_PER_GROUP + (element_idx & 7)
            vector_idx = (element_idx >> 3) & (vector_stride - 1)
            offsets = [
                (2 * i * vector_stride + quad) * QUAD_STRIDE for i in range(vectors_per_lane) for quad in range(2)
            ]
            softmax_state, acc_o = self._reduce_splits(
                split_lane_idx, row, get_partial_offset(row, 8 * vector_idx), offsets
            )
            token, group = params.head_groups.compute_divmod(task.first_group + (row >> 3))
            token, head = task.first_token + token, group * ROWS_PER_GROUP + (row & 7)
            predicate = (split_lane_idx == 0) & (head < params.num_heads)
            factor = softmax_state.compute_output_scale(Float32(NO_SINK))
            store_lse(params, token, head, softmax_state, predicate & (vector_idx == 0))
            destination = params.out.get_row_address(token, head)
            words = [pack_pair(low * factor, high * factor) for low, high in zip(acc_o[::2], acc_o[1::2], strict=True)]
            for i in range(vectors_per_lane):
                memory.store_global(
                    destination + Int64(16 * vector_idx) + 16 * i * vector_stride,
                    words[4 * i : 4 * i + 4],
                    predicate=predicate,
                )

    def _reduce_splits(
        self, split_lane_idx: Int32, row: Int32, start: Int32, offsets: list[int]
    ) -> tuple[SoftmaxState, list[Float32]]:
        """A row's softmax state over all splits, and four accumulator channels at each of `offsets` from `start`."""
        unroll = min(_SPLIT_UNROLL, 16 // len(offsets))
        num_splits = self.task.num_splits
        state = RegisterArray([Float32(INITIAL_ROW_MAX), *[Float32(0)] * (1 + 4 * len(offsets))])
        with for_range(0, num_splits, unroll << self.task.split_lanes_log2) as first:
            softmax_states, words = [], []
            for i in range(unroll):
                rank = first + split_lane_idx + (i << self.task.split_lanes_log2)
                partial_address = self.task.get_split_address(self.params, self.cta_in_set, rank)
                is_valid = rank < num_splits
                empty_state = [Float32(INITIAL_ROW_MAX), Float32(0)]
                softmax_states.append(
                    SoftmaxState(
                        *memory.load_global_or(
                            partial_address + Int64(ACCUMULATOR_BYTES + 8 * row), empty_state, is_valid
                        )
                    )
                )
                words.append(
                    [
                        memory.load_global_or(partial_address + Int64(start) + x, [Float32(0)] * 4, is_valid)
                        for x in offsets
                    ]
                )
            old_max, *sums = state.get()
            row_max = reduce(max_f32, (x.row_max for x in softmax_states), old_max)
            sums = [x * exp2_approx(old_max - row_max) for x in sums]
            for split_state, split_vectors in zip(softmax_states, words, strict=True):
                factor = split_state.compute_rescale_factor(row_max)
                values = [split_state.row_sum, *chain(*split_vectors)]
                sums = [a + b * factor for a, b in zip(sums, values, strict=True)]
            state.set([row_max, *sums])
        with for_range(0, self.task.split_lanes_log2) as bit:
            partner, (old_max, *sums) = get_lane_idx() ^ (16 >> bit), state.get()
            row_max = max_f32(old_max, shuffle_idx(old_max, partner))
            sums = [x * exp2_approx(old_max - row_max) for x in sums]
            state.set([row_max, *(x + shuffle_idx(x, partner) for x in sums)])
        row_max, row_sum, *sums = state.get()
        return SoftmaxState(row_max, row_sum), sums
