"""Online softmax: from each block's scores to its probabilities in shared memory."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Float32, Int32

from dsv4.kernels.attention.softmax import INITIAL_ROW_MAX, RESCALE_THRESHOLD_LOG2, SoftmaxState
from dsv4.kernels.attention.sparse.config import SWIZZLE_BYTES
from dsv4.kernels.attention.sparse.cta_context import get_swizzled_offset
from dsv4.kernels.attention.sparse.epilogue import (
    broadcast_to_columns,
    get_column_idx,
    get_head_pair_idx,
    is_head_owner,
)
from dsv4.kernels.attention.sparse.swap_ab.config import NUM_CONSUMER_WARPS
from dsv4.kernels.attention.sparse.swap_ab.cta_context import (
    FIRST,
    LAST,
    NEEDS_BF16_PATH,
    NUM_CONSUMER_THREADS,
    BlockInfo,
    SwapAbBarrier,
    SwapAbContext,
)
from dsv4.kernels.common.control_flow import Register, RegisterArray, if_then, select
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import exp2_approx, max_f32
from dsv4.kernels.common.ptx.convert import pack_16x2
from dsv4.kernels.common.ptx.warp import shuffle_xor, vote_any

ReduceOp = Callable[[Float32, Float32], Float32]


def _reduce_lane_keys(values: Sequence[Float32], op: ReduceOp) -> list[Float32]:
    """Reduce a lane's two keys in each column."""
    return [op(values[j + i], values[j + 2 + i]) for j in range(0, len(values), 4) for i in range(2)]


def _reduce_to_head_pair(cta: SwapAbContext, columns: Sequence[Float32], op: ReduceOp) -> list[Float32]:
    """Reduce each column over the warp, and return the results for the lane's head pair."""
    pairs = [columns[i : i + 2] for i in range(0, len(columns), 2)]
    for mask in (4, 8, 16):
        # While there are several pairs, the two lanes exchange halves, so that each shuffle serves two results.
        is_odd = (cta.lane & mask) != 0
        pairs = [
            [op(select(is_odd, b, a), shuffle_xor(select(is_odd, a, b), mask)) for a, b in zip(*operands, strict=True)]
            for operands in zip(pairs[::2], pairs[1::2] or pairs, strict=True)
        ]
    return list(pairs[0])


def _convert_ordered_bits(bits: Int32) -> Int32:
    """Map float bits to signed integers with the same order. The map is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def reset_row_max(cta: SwapAbContext) -> None:
    initial = [_convert_ordered_bits(Float32(INITIAL_ROW_MAX).bitcast(Int32))] * 2
    address = cta.smem_base + cta.layout.row_max + 8 * cta.lane
    memory.store_shared(address, initial, predicate=(cta.warp == 0) & is_head_owner(cta))


def load_row_max(cta: SwapAbContext) -> list[Float32]:
    words = memory.load_shared(cta.smem_base + cta.layout.row_max + 8 * get_head_pair_idx(cta), 2)
    return [_convert_ordered_bits(x).bitcast(Float32) for x in words]


def _get_row_sum_address(cta: SwapAbContext, warp: Any) -> Int32:
    return cta.smem_base + cta.layout.row_sums + warp * (4 * cta.config.heads) + 8 * get_head_pair_idx(cta)


def load_softmax_states(cta: SwapAbContext, row_max: Sequence[Float32]) -> list[SoftmaxState]:
    """The CTA's states for the lane's head pair. Every consumer warp must have stored its row sums."""
    sums = [memory.load_shared(_get_row_sum_address(cta, warp), 2, Float32) for warp in range(NUM_CONSUMER_WARPS)]
    while len(sums) > 1:
        sums = [[a + b for a, b in zip(*pair, strict=True)] for pair in zip(sums[::2], sums[1::2], strict=True)]
    return [SoftmaxState(*state) for state in zip(row_max, sums[0], strict=True)]


class SwapAbSoftmax:
    """`row_max` is common to the CTA, and each warp has the `row_sum` of its own keys."""

    def __init__(self, cta: SwapAbContext, rescale_output: Callable[[Sequence[Float32]], None]) -> None:
        """`rescale_output` multiplies the output accumulator by one factor for each column."""
        self.cta, self._rescale_output = cta, rescale_output
        self._row_max, self._row_sum = RegisterArray([Float32(INITIAL_ROW_MAX)] * 2), RegisterArray([Float32(0)] * 2)

    def reset_state(self) -> None:
        self._row_max.set([INITIAL_ROW_MAX] * 2)
        self._row_sum.set([0.0] * 2)

    def store_probs(
        self,
        scores: Sequence[Float32],
        block: BlockInfo,
        apply_row_scales: Callable[[Sequence[Float32]], list[Float32]],
    ) -> list[Float32]:
        """Store this warp's probabilities, a row of keys per tile and head, and return their sums by column."""
        cta, heads, row_max = self.cta, self.cta.config.heads, self._update_row_max_if_needed(scores, block)
        probs = [exp2_approx(x - row_max[get_column_idx(i)]) for i, x in enumerate(scores)]
        head = (cta.lane & 7) + ((cta.lane >> 4) * 8 if heads > 8 else 0)
        address = cta.smem_base + cta.layout.probs + (cta.warp >> 2) * (heads * SWIZZLE_BYTES)
        address += get_swizzled_offset(head, 2 * (cta.warp & 3) + ((cta.lane >> 3) & 1))
        for copy_idx, values in enumerate([apply_row_scales(probs), probs] if cta.config.has_row_scales else [probs]):
            pairs = pack_16x2(values)
            for i in range(0, len(pairs), 4):
                memory.stmatrix(
                    address + (2 * copy_idx * heads + 4 * i) * SWIZZLE_BYTES, pairs[i : i + 4], transpose=True
                )
        return _reduce_lane_keys(probs, operator.add)

    def commit_probs(self, column_sums: Sequence[Float32], block: BlockInfo) -> None:
        """Update `row_sum`, and synchronize the consumers so that the MMA can read all probabilities."""
        cta = self.cta
        block_sums = _reduce_to_head_pair(cta, column_sums, operator.add)
        self._row_sum.set([a + b for a, b in zip(self._row_sum.get(), block_sums, strict=True)])
        if cta.layout.row_sums != cta.layout.probs:
            self._store_row_sums(block.has_flag(LAST))
        if cta.config.clustered:
            with if_then(block.has_flag(LAST)):
                sync.barrier_arrive(SwapAbBarrier.ROW_SUMS, NUM_CONSUMER_THREADS + 32)
        sync.fence_async_shared()
        cta.sync_consumers()

    def reduce_states(self) -> list[SoftmaxState]:
        """The final states of the lane's head pair. The token's last PV MMA must be complete."""
        if self.cta.layout.row_sums == self.cta.layout.probs:
            self._store_row_sums(True)
            self.cta.sync_consumers()
        return load_softmax_states(self.cta.rematerialize_lane(), self._row_max.get())

    def _update_row_max_if_needed(self, scores: Sequence[Float32], block: BlockInfo) -> list[Float32]:
        """Return `row_max` for each column. The first barrier here also ends the previous block's reads of P."""
        cta, lane_max = self.cta, _reduce_lane_keys(scores, max_f32)
        if cta.config.heads < 32 and not cta.config.use_tcgen05:
            return self._update_row_max(lane_max, block)
        columns, needs_update = RegisterArray([Float32(0)] * len(lane_max)), Register(Int32(1))
        with if_then(~block.has_flag(FIRST)):
            columns.set(broadcast_to_columns(cta, self._row_max.get()))
            deltas = [x - row_max for x, row_max in zip(lane_max, columns.get(), strict=True)]
            while len(deltas) > 1:
                deltas = [max_f32(a, b) for a, b in zip(deltas[::2], deltas[1::2], strict=True)]
            needs_exact_max = block.has_flag(NEEDS_BF16_PATH) | (cta.params.max_logits.address != 0)
            exceeds_threshold = deltas[0] > select(needs_exact_max, Float32(0), RESCALE_THRESHOLD_LOG2)
            needs_update.value = Int32(
                sync.barrier_red_or(SwapAbBarrier.CONSUMERS, NUM_CONSUMER_THREADS, exceeds_threshold)
            )
        with if_then(vote_any(needs_update.value != 0)):
            columns.set(self._update_row_max(lane_max, block))
        return columns.get()

    def _update_row_max(self, lane_max: Sequence[Float32], block: BlockInfo) -> list[Float32]:
        cta = self.cta
        address = cta.smem_base + cta.layout.row_max + 8 * get_head_pair_idx(cta)
        for i, x in enumerate(_reduce_to_head_pair(cta, lane_max, max_f32)):
            memory.red_max_shared(
                address + 4 * i, _convert_ordered_bits(x.bitcast(Int32)), predicate=is_head_owner(cta)
            )
        cta.sync_consumers()
        old_max, new_max = self._row_max.get(), load_row_max(cta)
        self._row_max.set(new_max)
        columns = broadcast_to_columns(cta, new_max)
        with if_then(~block.has_flag(FIRST)):
            factors = [exp2_approx(a - b) for a, b in zip(old_max, new_max, strict=True)]
            self._row_sum.set([a * b for a, b in zip(self._row_sum.get(), factors, strict=True)])
            self._rescale_output(broadcast_to_columns(cta, factors))
        return columns

    def _store_row_sums(self, predicate: Any) -> None:
        cta = self.cta
        memory.store_shared(
            _get_row_sum_address(cta, cta.warp), self._row_sum.get(), predicate=is_head_owner(cta) & predicate
        )
