"""MLA's additions to the mainloop's consumer warpgroups: causal masking, and storing the accumulator."""

import math
from abc import abstractmethod

from cutlass import Float32, Int32, Int64

from dsv4.kernels.attention.mainloop_m64.config import ROWS_PER_GROUP
from dsv4.kernels.attention.mainloop_m64.consumers import PvWarpgroup, SoftmaxWarpgroup
from dsv4.kernels.attention.mainloop_m64.pipeline import (
    FLAG_ODD,
    GROUP_HALF_BYTES,
    M64Barrier,
    arrive_as_warp,
    has_flag,
)
from dsv4.kernels.attention.mla.combine_gmem import NO_SINK, get_partial_address
from dsv4.kernels.attention.mla.params import MlaParams
from dsv4.kernels.attention.mla.smem_layout import MlaSmemLayout
from dsv4.kernels.attention.mla.tile_scheduler import (
    FLAG_CAUSAL,
    FLAG_FIRST_SPLIT,
    FLAG_PARTIAL,
    GROUP_COUNT_SHIFT,
    CtaCoord,
)
from dsv4.kernels.attention.softmax import SoftmaxState
from dsv4.kernels.common.control_flow import (
    RegisterArray,
    for_range,
    if_else,
    if_then,
    select,
)
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import is_finite
from dsv4.kernels.common.ptx.convert import max_abs_bf16x2, unpack_pair
from dsv4.kernels.common.ptx.warp import get_lane_idx, shuffle_idx, vote_any


class CausalSoftmaxWarpgroup(SoftmaxWarpgroup):
    """Adds a slow path for a NaN or infinity in a cache row that the causal mask hides from some tokens.

    The PV MMA multiplies masked keys by a probability of 0, and 0 x NaN is NaN. Keys are also the values, so such a row
    shows as a non-finite score. This warpgroup then zeros its non-finite values in shared memory. Tokens that attend
    to the row get NaN through its score, and the others get the same bits as with a finite row.
    """

    def sanitize_masked_tile(self, scores: RegisterArray, flags: Int32) -> None:
        with if_then(has_flag(flags, FLAG_CAUSAL)):
            # A non-finite key makes its score non-finite in every row, so the first group of rows is enough.
            # Later groups may not exist, and then hold stale data.
            first, *others = (x for i, x in enumerate(scores.get()) if i & 2 == 0)
            is_nonfinite = (self.warp_idx == 0) & ~is_finite(sum(others, first))
            # The barrier also waits for the other warps' QK MMAs, which read the tile.
            with if_then(vote_any(sync.barrier_red_or(M64Barrier.SOFTMAX, 128, is_nonfinite))):
                scores.set([select(is_finite(x), x, math.nan) for x in scores.get()])
                self._zero_nonfinite_values()

    def _zero_nonfinite_values(self) -> None:
        """Each warp covers two groups of keys in both halves, 16 bytes for each lane at a time."""
        # The shuffle keeps ptxas from hoisting the offset, which would spill.
        start = 2 * GROUP_HALF_BYTES * self.warp_idx + 16 * shuffle_idx(get_lane_idx(), get_lane_idx())
        with for_range(0, 2) as half_idx, for_range(0, 2 * GROUP_HALF_BYTES, 32 * 16) as offset:
            address = self.stage.get_half_address(half_idx) + start + offset
            low, high = unpack_pair(max_abs_bf16x2(Int32(0), *memory.load_shared(address, 4)))
            memory.store_shared(address, [Int32(0)] * 4, predicate=~(is_finite(low) & is_finite(high)))


class StagingPvWarpgroup(PvWarpgroup):
    """A final output overwrites the values in its last stage, for the epilogue warp. A partial one goes to the
    workspace.
    """

    layout: MlaSmemLayout

    def __init__(self, layout: MlaSmemLayout, params: MlaParams, half_idx: Int32, warp_idx: Int32) -> None:
        super().__init__(layout, half_idx, warp_idx)
        self.params = params

    @abstractmethod
    def store_partial(self, address: Int64, row_count: Int32) -> None:
        """Store the accumulator's first `row_count` rows at `address`, in the layout of `get_partial_offset`."""

    @abstractmethod
    def stage_output(self, factors: list[Float32]) -> None: ...

    def finish_work_tile(self, softmax_states: list[SoftmaxState], flags: Int32) -> None:
        def write_partial() -> None:
            address = get_partial_address(
                self.params, CtaCoord.from_block_idx(self.params), has_flag(flags, FLAG_FIRST_SPLIT)
            )
            self.store_partial(address, (flags >> GROUP_COUNT_SHIFT) * ROWS_PER_GROUP)

        def write_final() -> None:
            self.sync_warpgroup()  # Every warp has read the values.
            self.stage_output([row.compute_output_scale(Float32(NO_SINK)) for row in softmax_states])
            sync.fence_async_shared()

        if_else(has_flag(flags, FLAG_PARTIAL), write_partial, write_final)
        arrive_as_warp(self.layout.output_mbarriers + select(has_flag(flags, FLAG_ODD), 8, 0))
