"""The warp that stores finished work tiles, and tells the consumers when to combine splits.

The CTAs that share an item count their arrivals. After its last work tile, each waits for the others and combines a
slice. The wait needs a timeout, because a launch on another stream could occupy the SMs that the others need. A CTA
that times out records that in the counter and exits, and the last to arrive then combines all slices, with bitwise
identical results.
"""

from cutlass import Boolean, Float32, Int32

from dsv4.kernels.attention.mainloop_m64.config import ROWS_PER_GROUP
from dsv4.kernels.attention.mainloop_m64.pipeline import (
    CONSUMER_THREADS,
    FLAG_ODD,
    GROUP_HALF_BYTES,
    STAGE_EMPTY,
    M64Barrier,
    M64Pipeline,
    arrive_as_warp,
)
from dsv4.kernels.attention.mla.combine_gmem import CombineTask, store_lse
from dsv4.kernels.attention.mla.config import ACCUMULATOR_BYTES
from dsv4.kernels.attention.mla.params import MlaParams, MlaTmaDescriptors
from dsv4.kernels.attention.mla.smem_layout import COMBINE_TASK_BYTES, MlaSmemLayout, make_pipeline
from dsv4.kernels.attention.mla.tile_scheduler import (
    CtaCoord,
    MlaWorkTile,
)
from dsv4.kernels.attention.softmax import SoftmaxState
from dsv4.kernels.common.atomic_counter import COUNT_OFFSET, init_counter, invalidate_counter, wait_for_counter_init
from dsv4.kernels.common.control_flow import (
    Register,
    for_range,
    if_else,
    if_then,
    make_registers,
    while_loop,
)
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.tma import bulk_commit_group, bulk_store, bulk_wait_group, bulk_wait_group_read, tma_store
from dsv4.kernels.common.ptx.warp import get_lane_idx, make_warp_uniform

_TIMED_OUT = 1 << 16
"""Added to the counter by each CTA that has timed out. The lower bits count arrivals."""


class EpilogueWarp:
    def __init__(
        self, layout: MlaSmemLayout, params: MlaParams, descriptors: MlaTmaDescriptors, cta_coord: CtaCoord
    ) -> None:
        self.layout, self.params, self.descriptors, self.cta_coord = layout, params, descriptors, cta_coord
        self.work_tile_pipeline = make_pipeline(layout.work_tile_pipeline)
        self.stage = M64Pipeline(layout)
        self.finished_count = Register(Int32(0))
        self.pending_task_mask = Register(Int32(0))
        """In lane 0, a bit for each combine task whose splits are not known to be complete."""

    def run_loop(self) -> None:
        pipeline, task_records = self.work_tile_pipeline, self.layout.combine_tasks
        memory.store_shared(
            task_records + get_lane_idx() * COMBINE_TASK_BYTES, [Int32(0)] * 2, predicate=get_lane_idx() < 2
        )
        sync.sync_warp()

        def has_work_tile() -> Boolean:
            pipeline.consumer_wait()
            return make_warp_uniform(self._load_work_tile().num_splits) > 0

        with while_loop(has_work_tile):
            with for_range(self._load_work_tile().begin, self._load_work_tile().end):
                self.stage.advance_stage()
            if_else(make_warp_uniform(self._load_work_tile().num_splits) == 1, self._store_output, self._store_split)
            self.stage.advance_stage()
            self.finished_count.value += 1
            arrive_as_warp(pipeline.empty_mbarrier)
            pipeline.advance_stage()
        with for_range(0, 2) as slot_idx:
            with if_then((get_lane_idx() == 0) & ((self.pending_task_mask.value >> slot_idx & 1) != 0)):
                self._wait_for_splits(task_records + slot_idx * COMBINE_TASK_BYTES)
            sync.sync_warp()
            sync.barrier_arrive(M64Barrier.COMBINE + slot_idx, CONSUMER_THREADS + 32)

    def _load_work_tile(self) -> MlaWorkTile:
        return MlaWorkTile.load_shared(self.work_tile_pipeline.stage_address)

    def _wait_for_output(self) -> Int32:
        """Wait for the current work tile's output, and return the address of its softmax states."""
        finished_count = self.finished_count.value
        sync.mbarrier_wait(self.layout.output_mbarriers + 8 * (finished_count & 1), (finished_count >> 1) & 1)
        return self.layout.get_softmax_states_address((finished_count & 1) * FLAG_ODD)

    def _release_stage(self) -> None:
        bulk_wait_group_read()
        sync.sync_warp()
        sync.mbarrier_arrive(self.stage.metadata + STAGE_EMPTY + 8 * (get_lane_idx() & 1), predicate=get_lane_idx() < 8)

    def _store_output(self) -> None:
        params, work_tile, group = self.params, self._load_work_tile(), get_lane_idx() >> 2
        (token, head, is_valid), states_address = work_tile.locate_group(params, group), self._wait_for_output()
        token += work_tile.first_token
        with if_then(is_valid & ((get_lane_idx() & 2) == 0)):
            source = self.stage.get_half_address(get_lane_idx() & 1) + group * GROUP_HALF_BYTES
            tma_store(self.descriptors.out, [0, head, 4 * (get_lane_idx() & 1), 0, token], source)
        for i in range(2):
            row = head + 2 * (get_lane_idx() & 3) + i
            softmax_state = SoftmaxState(*memory.load_shared(states_address + 16 * get_lane_idx() + 8 * i, 2, Float32))
            store_lse(params, token, row, softmax_state, is_valid & (row < params.num_heads))
        self._release_stage()

    def _store_split(self) -> None:
        params = self.params
        work_tile = MlaWorkTile(*map(make_warp_uniform, self._load_work_tile()))
        cta_in_set = self.cta_coord.cta_in_set
        rank, group_count = self.cta_coord.set_idx - work_tile.first_set_idx, work_tile.count_groups(params)
        (task, warp_task_count), slot_idx = CombineTask.from_work_tile(params, work_tile, rank), Int32(rank == 0)
        task_record = self.layout.combine_tasks + slot_idx * COMBINE_TASK_BYTES
        counter = task.get_counter_address(params, cta_in_set)
        with if_then(get_lane_idx() == 0):
            task.store_shared(task_record)
            if_else(rank == task.num_splits - 1, lambda: init_counter(counter), lambda: wait_for_counter_init(counter))
        sync.sync_warp()
        partial_address, states_address = task.get_split_address(params, cta_in_set, rank), self._wait_for_output()
        with if_then(get_lane_idx() == 0):
            bulk_store(partial_address + ACCUMULATOR_BYTES, states_address, group_count * (8 * ROWS_PER_GROUP))
            bulk_commit_group()
        self._release_stage()
        with if_then(get_lane_idx() == 0):
            bulk_wait_group()
            previous_count = memory.atom_add_acq_rel(counter + COUNT_OFFSET, 1)
            is_last = (previous_count & (_TIMED_OUT - 1)) == task.num_splits - 1
            invalidate_counter(counter, predicate=is_last)
            memory.store_shared(
                task_record, [Int32(0), warp_task_count], predicate=is_last & (previous_count >= _TIMED_OUT)
            )
            self.pending_task_mask.value |= Int32(~is_last & (task.begin < task.end)) << slot_idx

    def _wait_for_splits(self, task_record: Int32) -> None:
        task, (arrival_count, poll_count) = CombineTask.load_shared(task_record), make_registers(Int32(0), Int32(0))
        counter = task.get_counter_address(self.params, self.cta_coord.cta_in_set)

        def has_pending_splits() -> Boolean:
            return (arrival_count.value & (_TIMED_OUT - 1)) != task.num_splits

        with while_loop(lambda: has_pending_splits() & (poll_count.value < self.params.grid.timeout_polls)):
            arrival_count.value = memory.ld_acquire(counter + COUNT_OFFSET)
            poll_count.value += 1
        with if_then(has_pending_splits()):
            arrival_count.value = memory.atom_add_acq_rel(counter + COUNT_OFFSET, _TIMED_OUT)
        memory.store_shared(task_record, [Int32(0)] * 2, predicate=has_pending_splits())
