"""The consumer warpgroups, without their MMAs: one computes the softmax, and two accumulate half of PV each."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from cutlass import Boolean, Float32, Int32

from dsv4.kernels.attention.mainloop_m64.pipeline import (
    CHUNK_BYTES,
    FLAG_FIRST,
    FLAG_LAST,
    FLAG_MASKED,
    FLAG_QUERIES,
    FLAG_STOP,
    FLAGS_OFFSET,
    MASKS_OFFSET,
    P_FULL,
    PV_FLAGS_OFFSET,
    PV_ORDER,
    RESCALE_OFFSET,
    STAGE_EMPTY,
    STAGE_FULL,
    M64Barrier,
    M64Pipeline,
    M64SmemLayout,
    arrive_as_warp,
    get_matrix_address,
    get_matrix_offset,
    has_flag,
)
from dsv4.kernels.attention.softmax import INITIAL_ROW_MAX, SoftmaxState
from dsv4.kernels.common.control_flow import Register, RegisterArray, if_else, if_then, select, while_loop
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import exp2_approx, max_f32
from dsv4.kernels.common.ptx.convert import pack_16x2
from dsv4.kernels.common.ptx.warp import get_lane_idx, make_warp_uniform, shuffle_idx, vote_any
from dsv4.kernels.common.reduce import reduce_warp

_ROW_LANE_MASKS = 1, 2
_RESCALE_THRESHOLD_LOG2 = 12.0
"""How far a score may exceed `row_max`, in base 2, before `row_max` is updated."""


def _reduce_row(combine: Callable[[Any, Any], Any], values: Sequence[Float32], row: int) -> Float32:
    """Reduce this lane's elements of `values` in `row`, which is 0 or 1."""
    return combine(*(reduce(combine, values[2 * row + i :: 4]) for i in range(2)))


class SoftmaxWarpgroup(ABC):
    """Computes Q K^T and the online softmax.

    Warp w has rows 16w to 16w + 15, and its lane 4g + t has keys 8j + 2t and 8j + 2t + 1 of rows g and g + 8.
    """

    needs_proxy_fence = False
    """Whether keys arrive by cp.async, whose issuing threads cannot order them before the tensor cores' reads."""
    force_max_update: Any = FLAG_FIRST
    """The flags of the tiles that update every `row_max`. With FLAG_LAST, the final `row_max` is the true maximum."""

    def __init__(self, layout: M64SmemLayout, scale: Float32, warp_idx: Int32) -> None:
        self.layout, self.scale, self.warp_idx, self.stage = layout, scale, warp_idx, M64Pipeline(layout)
        self.q_fragments = [RegisterArray([Int32(0)] * 4) for _ in range(4 * layout.q_chunks_in_regs)]
        self._row_max, self._lane_max, self._row_sum = (RegisterArray([Float32(0)] * 2) for _ in range(3))
        self._pv_order_mbarrier, self._has_rope = Register(Int32(0)), layout.num_chunks == 9

    @abstractmethod
    def compute_scores(self, signal_pv_start: Callable[[], None]) -> list[Float32]:
        """Q K^T of the current stage, whose first half has arrived.

        Calls `signal_pv_start` when the tensor cores can take the previous tile's second PV MMA.
        """

    def sanitize_masked_tile(self, scores: RegisterArray, flags: Int32) -> None:  # noqa: B027
        """A hook before the mask is applied to `scores`, for kernels whose masked keys may be other than zeros."""

    def sync_warpgroup(self) -> None:
        sync.barrier_sync(M64Barrier.SOFTMAX, 128)

    def run_loop(self) -> None:
        with while_loop(self._load_queries):
            self._row_max.set([INITIAL_ROW_MAX] * 2)
            self._lane_max.set([INITIAL_ROW_MAX] * 2)
            self._row_sum.set([0.0] * 2)
            with while_loop(self._process_tile):
                pass

    def _wait_for_flags(self) -> Int32:
        self.stage.wait_mbarrier(STAGE_FULL)
        return make_warp_uniform(memory.load_shared(self.stage.metadata + FLAGS_OFFSET)[0])

    def _load_masks(self) -> list[Int32]:
        """Two words with one bit per key, for each of this warp's two query groups."""
        return memory.load_shared(self.stage.metadata + MASKS_OFFSET + 16 * self.warp_idx, 4)

    def _load_queries(self) -> Boolean:
        flags, layout = self._wait_for_flags(), self.layout
        self.stage.wait_mbarrier(STAGE_FULL + 8)
        if not self._has_rope:
            self.sync_warpgroup()  # Every warp has read the old queries.
        with if_then(~has_flag(flags, FLAG_STOP)):
            # The shuffle keeps ptxas from hoisting these addresses, which would spill.
            lane_idx = shuffle_idx(get_lane_idx(), get_lane_idx())
            row_addresses = [
                start + get_matrix_offset(self.warp_idx, stride_bytes, lane_idx)
                for start, stride_bytes in map(self.stage.get_part_address, range(3))
            ]
            destination = layout.queries + get_matrix_offset(self.warp_idx, layout.query_stride_bytes, lane_idx)
            sources = [get_matrix_address(row_addresses[i // 16], i % 16) for i in range(4 * layout.num_chunks)]
            register_step_count = len(self.q_fragments)
            for first_step in range(register_step_count, len(sources), 8):  # ptxas does not move a load above a store.
                for k_step, words in enumerate(
                    [*map(memory.ldmatrix, sources[first_step : first_step + 8])], first_step - register_step_count
                ):
                    memory.stmatrix(get_matrix_address(destination, k_step), words)
            for registers, source in zip(self.q_fragments, sources, strict=False):
                registers.set(memory.ldmatrix(source))
        self._publish_stage(flags, True)
        self.sync_warpgroup()
        return ~has_flag(flags, FLAG_STOP)

    def _publish_stage(self, flags: Int32, should_start_pv: Any) -> None:
        metadata = self.stage.metadata
        memory.store_shared(metadata + PV_FLAGS_OFFSET, [flags], predicate=(self.warp_idx | get_lane_idx()) == 0)
        sync.fence_async_shared()
        arrive_as_warp(metadata + P_FULL)
        sync.mbarrier_arrive(metadata + PV_ORDER, predicate=(get_lane_idx() == 0) & should_start_pv)
        self._pv_order_mbarrier.value = metadata + PV_ORDER
        self.stage.advance_stage()

    def _process_tile(self) -> Boolean:
        flags = self._wait_for_flags()
        acc_s = self.compute_scores(
            lambda: sync.mbarrier_arrive(
                self._pv_order_mbarrier.value, predicate=(get_lane_idx() == 0) & ~has_flag(flags, FLAG_FIRST)
            )
        )
        scores = RegisterArray([x * self.scale for x in acc_s])
        with if_then(has_flag(flags, FLAG_MASKED)):
            self.sanitize_masked_tile(scores, flags)
            masks = [x >> 2 * (get_lane_idx() & 3) for x in self._load_masks()]
            is_visible = [has_flag(masks[(i & 2) + (i >> 4)], 1 << (i >> 2 & 3) * 8 + (i & 1)) for i in range(32)]
            scores.set([select(*pair, -math.inf) for pair in zip(is_visible, scores.get(), strict=True)])
        self._update_softmax(scores.get(), flags)
        with if_then(has_flag(flags, FLAG_LAST)):
            for row, (row_max, row_sum) in enumerate(zip(self._row_max.get(), self._row_sum.get(), strict=True)):
                address = self.layout.get_softmax_states_address(flags) + 8 * self._get_row_idx(row)
                memory.store_shared(
                    address,
                    [row_max, reduce_warp(operator.add, row_sum, _ROW_LANE_MASKS)],
                    predicate=(get_lane_idx() & 3) == 0,
                )
        self._publish_stage(flags, has_flag(flags, FLAG_LAST))
        return ~has_flag(flags, FLAG_LAST)

    def _get_row_idx(self, row: int) -> Int32:
        return 16 * self.warp_idx + (get_lane_idx() >> 2) + 8 * row

    def _update_softmax(self, scores: list[Float32], flags: Int32) -> None:
        """`row_max` changes only if a score exceeds it by the threshold, so most tiles skip shuffles and rescaling."""
        old_max, factors = self._row_max.get(), RegisterArray([Float32(1)] * 2)
        lane_max = [max_f32(x, _reduce_row(max_f32, scores, row)) for row, x in enumerate(self._lane_max.get())]
        self._lane_max.set(lane_max)

        def needs_max_update(tile_max: list[Float32]) -> list[Boolean]:
            return [
                has_flag(flags, self.force_max_update) | (candidate > row_max + _RESCALE_THRESHOLD_LOG2)
                for candidate, row_max in zip(tile_max, old_max, strict=True)
            ]

        # The decision is per row, since neighboring rows may hold stale queries.
        with if_then(vote_any(operator.or_(*needs_max_update(lane_max)))):
            tile_max = [reduce_warp(max_f32, x, _ROW_LANE_MASKS) for x in lane_max]
            self._row_max.set(list(map(select, needs_max_update(tile_max), tile_max, old_max)))
            factors.set([exp2_approx(a - b) for a, b in zip(old_max, self._row_max.get(), strict=True)])
        if self._has_rope:
            self.sync_warpgroup()  # Every warp has read the RoPE chunk, which the probabilities overwrite.
        row_address = self.stage.rope + get_matrix_offset(self.warp_idx, CHUNK_BYTES)
        new_max = self._row_max.get()
        row_sums = self._row_sum.get()
        for row, factor in enumerate(factors.get()):
            address = self.stage.metadata + RESCALE_OFFSET + 4 * self._get_row_idx(row)
            memory.store_shared(
                address, [select(has_flag(flags, FLAG_FIRST), 1.0, factor)], predicate=(get_lane_idx() & 3) == 0
            )
            row_sums[row] *= factor
        for k_step in range(4):
            probs = [exp2_approx(x - new_max[i >> 1 & 1]) for i, x in enumerate(scores[8 * k_step : 8 * k_step + 8])]
            memory.stmatrix(get_matrix_address(row_address, k_step), pack_16x2(probs))
            row_sums = [row_sum + _reduce_row(operator.add, probs, row) for row, row_sum in enumerate(row_sums)]
        self._row_sum.set(row_sums)


class PvWarpgroup(ABC):
    """Accumulates P V for 256 of the value channels."""

    def __init__(self, layout: M64SmemLayout, half_idx: Int32, warp_idx: Int32) -> None:
        self.layout, self.half_idx, self.warp_idx, self.stage = layout, half_idx, warp_idx, M64Pipeline(layout)

    @abstractmethod
    def get_rows(self) -> list[Int32]:
        """The rows of this thread's accumulator elements."""

    @abstractmethod
    def rescale_accumulator(self, factors: list[Float32]) -> None: ...

    @abstractmethod
    def accumulate_pv(self, is_first: Boolean) -> None: ...

    @abstractmethod
    def finish_work_tile(self, softmax_states: list[SoftmaxState], flags: Int32) -> None:
        """Store a work tile's output, and ensure that its last stage is released."""

    def sync_warpgroup(self) -> None:
        sync.barrier_sync(M64Barrier.PV + self.half_idx, 128)

    def run_loop(self) -> None:
        with while_loop(self._process_step):
            pass

    def _process_step(self) -> Boolean:
        stage = self.stage
        stage.wait_mbarrier(P_FULL)
        flags = make_warp_uniform(memory.load_shared(stage.metadata + PV_FLAGS_OFFSET)[0])
        with if_then(~has_flag(flags, FLAG_QUERIES | FLAG_STOP)):
            factors = [
                memory.load_shared(stage.metadata + RESCALE_OFFSET + 4 * row, 1, Float32)[0] for row in self.get_rows()
            ]
            with if_then(vote_any(reduce(operator.or_, (x != 1.0 for x in factors)))):
                self.rescale_accumulator(factors)
            self.accumulate_pv(has_flag(flags, FLAG_FIRST))
        if_else(
            has_flag(flags, FLAG_LAST),
            lambda: self.finish_work_tile(self._load_softmax_states(flags), flags),
            self.release_stage,
        )
        stage.advance_stage()
        return ~has_flag(flags, FLAG_STOP)

    def _load_softmax_states(self, flags: Int32) -> list[SoftmaxState]:
        return [
            SoftmaxState(*memory.load_shared(self.layout.get_softmax_states_address(flags) + 8 * x, 2, Float32))
            for x in self.get_rows()
        ]

    def release_stage(self) -> None:
        arrive_as_warp(self.stage.metadata + STAGE_EMPTY + 8 * self.half_idx)
