"""The part of the consumer role that both backends share: Q, the loop over tokens, the BF16 scores and the epilogue."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsv4.kernels.attention.softmax import SoftmaxState
from dsv4.kernels.attention.sparse.combine_gmem import reduce_partials, store_partial
from dsv4.kernels.attention.sparse.config import NUM_GROUPS, ROPE_GROUP, SWIZZLE_BYTES
from dsv4.kernels.attention.sparse.cta_context import get_query_address, get_swizzled_offset
from dsv4.kernels.attention.sparse.epilogue import (
    OutputAccumulator,
    broadcast_to_columns,
    compute_output_scales,
    get_head_pair_idx,
    is_head_owner,
    load_sinks,
    store_statistics,
)
from dsv4.kernels.attention.sparse.inverse_rope import InverseRope
from dsv4.kernels.attention.sparse.kv_rows import SEGMENT_BYTES, get_stage_offset
from dsv4.kernels.attention.sparse.swap_ab.combine_cluster import combine_outputs, get_warp_channel_tile
from dsv4.kernels.attention.sparse.swap_ab.cta_context import (
    HAS_NEXT,
    IS_PARTIAL,
    LAST,
    NEEDS_BF16_PATH,
    NUM_CONSUMER_THREADS,
    SCALE_TABLE_STRIDE,
    TWO_TILES,
    BlockInfo,
    SwapAbBarrier,
    SwapAbContext,
)
from dsv4.kernels.attention.sparse.swap_ab.producer import OUTPUT_STAGING_STRIDE, SpeculativeLoad
from dsv4.kernels.attention.sparse.swap_ab.softmax import SwapAbSoftmax, reset_row_max
from dsv4.kernels.common.control_flow import (
    Register,
    RegisterArray,
    for_range,
    if_else,
    if_then,
    make_registers,
    select,
    while_loop,
)
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.convert import max_abs_bf16x2
from dsv4.kernels.common.ptx.mma import mma_sync_n_tiles
from dsv4.kernels.common.ptx.warp import make_warp_uniform
from dsv4.kernels.kv_formats import e4m3

MASKED_SCORE = -math.inf
Q_ROWS_PER_PASS = NUM_CONSUMER_THREADS // 8
"""Eight threads copy each row of Q, which is one group of one head, and later convert it in place."""


def _list_query_rows(cta: SwapAbContext) -> tuple[list[Int32], list[Any]]:
    """The heads and the groups of this thread's rows of Q. Only the last of the groups can be RoPE."""
    heads, row = cta.config.heads, cta.warp * 4 + (cta.lane >> 3)
    if heads >= Q_ROWS_PER_PASS:
        return [row + first for first in range(0, heads, Q_ROWS_PER_PASS)], list(range(NUM_GROUPS))
    groups = range(0, NUM_GROUPS, Q_ROWS_PER_PASS // heads)
    return [row & (heads - 1)], [first + (row >> (heads.bit_length() - 1)) for first in groups]


def _get_query_group_address(cta: SwapAbContext, group: Any) -> Int32:
    return cta.smem_base + cta.layout.q + group * (cta.config.heads * SWIZZLE_BYTES)


def _copy_queries(cta: SwapAbContext, token: Int32) -> None:
    """Commits one cp.async group."""
    (heads, groups), chunk = _list_query_rows(cta), cta.lane & 7
    for head in heads:
        source, offset = get_query_address(cta, token, head) + Int64(chunk * 16), get_swizzled_offset(head, chunk)
        for group in groups:
            target = _get_query_group_address(cta, group) + offset
            memory.cp_async(target, source + Int64(group * SWIZZLE_BYTES), 16, policy=memory.EVICT_FIRST)
    memory.cp_async_commit_group()


def _convert_queries(cta: SwapAbContext) -> Boolean:
    """Convert noPE to FP16 in the channel order of `SwapAbQkMma`. Returns whether a value needs the BF16 path."""
    (heads, groups), chunk, max_abs = _list_query_rows(cta), cta.lane & 7, Int32(0)
    for head in heads:
        offset = get_swizzled_offset(head, chunk)
        permuted = [get_swizzled_offset(head, (chunk & 6) + half) + 8 * (chunk & 1) for half in range(2)]
        loaded = [memory.load_shared(_get_query_group_address(cta, group) + offset, 4) for group in groups]
        sync.sync_warp()
        for group, words in zip(groups, loaded, strict=True):
            max_abs = max_abs_bf16x2(max_abs, *words)
            is_rope = Int32(group) == ROPE_GROUP if group is groups[-1] else False
            for half in range(2):
                pair = [
                    select(is_rope, e4m3.convert_rope_queries(rope_word), e4m3.convert_nope_queries(nope_word))
                    for rope_word, nope_word in zip(words[2 * half : 2 * half + 2], words[half::2], strict=True)
                ]
                target = _get_query_group_address(cta, group) + select(is_rope, offset + 8 * half, permuted[half])
                memory.store_shared(target, pair)
    return e4m3.is_query_outside_fp16_path(max_abs)


def _get_key_idx(register_idx: int) -> int:
    """Which of a lane's two keys a score register belongs to."""
    return register_idx >> 1 & 1


class SwapAbQkMma:
    """K Q^T for a warp's 16 keys of a block. Lane 4g + t holds keys g and g + 8.

    Keys are dequantized directly into A fragments. So within 16 noPE channels, lane t's channels 4t to 4t + 3 are the
    MMA's columns 2t, 2t + 1, 2t + 8 and 2t + 9, and Q is permuted to match.
    """

    def __init__(self, cta: SwapAbContext, stage: Int32, metadata: Int32) -> None:
        self.cta, self._stage, self._metadata, self._first_key = cta, stage, metadata, 16 * cta.warp
        scales = metadata + cta.layout.row_scales_offset + 4 * (self._first_key + (cta.lane >> 2))
        keys = range(2 if cta.config.has_row_scales else 0)
        self._row_scales = [memory.load_shared(scales + 32 * key, 1, Float32)[0] for key in keys]

    def apply_row_scales(self, values: Sequence[Float32]) -> list[Float32]:
        """Multiply each value by its key's FP32 scale, if the format has those."""
        if not self._row_scales:
            return list(values)
        return [x * self._row_scales[_get_key_idx(i)] for i, x in enumerate(values)]

    def compute_scores(
        self, block: BlockInfo, needs_bf16_path: Boolean, run_fp16_path: Callable[[], list[Float32]]
    ) -> list[Float32]:
        """The masked scores in base 2. The second warpgroup has no keys in a block of one tile."""
        scores = RegisterArray([Float32(MASKED_SCORE)] * (self.cta.config.heads // 2))
        with if_then(block.has_flag(TWO_TILES) | (self.cta.warp < 4)):
            if_else(
                needs_bf16_path,
                lambda: scores.set(self._compute_scores_bf16(block.token)),
                lambda: scores.set(run_fp16_path()),
            )
        return scores.get()

    def make_fp16_epilogue(self, key_masks: Iterable[Int32]) -> Callable[[Sequence[Float32]], list[Float32]]:
        """The function that converts the FP16 path's accumulator into masked scores in base 2."""
        scale = self.cta.params.scale * 2.0 ** -(e4m3.KEY_SHIFT + e4m3.QUERY_SHIFT)
        # A skipped key is all zeros and Q is finite on this path, so an additive mask is sufficient.
        biases = [select(mask != 0, Float32(0), MASKED_SCORE) for mask in key_masks]
        return lambda acc_s: [x * scale + biases[_get_key_idx(i)] for i, x in enumerate(acc_s)]

    def _compute_scores_bf16(self, token: Int32) -> list[Float32]:
        """The slow path for all values: mma.sync in BF16, 16 channels per step, with Q read from global memory."""
        cta, quad_lane = self.cta, self.cta.lane & 3
        acc_s = RegisterArray([Float32(0)] * (cta.config.heads // 2))

        def get_query_addresses(step: Int32, offset: Int32) -> list[Int64]:
            head = cta.rematerialize_lane().lane >> 2
            heads = [head + first for first in range(0, cta.config.heads, 8)]
            return [get_query_address(cta, token, head) + Int64(32 * step + offset) for head in heads]

        with for_range(0, 4 * ROPE_GROUP) as step:
            key = self._first_key + (cta.lane & 15)
            words = memory.ldmatrix(self._stage + get_stage_offset(key, step & 3) + (step >> 2) * SEGMENT_BYTES, 2)
            multipliers = [x * e4m3.BOTH_HALVES for x in self.load_multipliers(step >> 2)]
            a = [
                e4m3.dequantize_to_bf16(words[i], half, multipliers[i], True)
                for half in e4m3.ADJACENT
                for i in range(2)
            ]
            for i in range(2):
                a[i] = select(e4m3.has_nan_flag(e4m3.flag_nan_bytes(Int32(0), words[i])), e4m3.NAN_PAIR, a[i])
            b = [memory.load_global(x, 2) for x in get_query_addresses(step, 8 * quad_lane)]
            acc_s.set(mma_sync_n_tiles(acc_s.get(), a, b))
        acc_s.set(self.apply_row_scales(acc_s.get()))
        with for_range(4 * ROPE_GROUP, 4 * NUM_GROUPS) as step:
            a = memory.ldmatrix(self._get_matrix_row(2 * (step & 1)) + ((step >> 1) - ROPE_GROUP) * SEGMENT_BYTES)
            b = [memory.load_global(x) + memory.load_global(x + 16) for x in get_query_addresses(step, 4 * quad_lane)]
            acc_s.set(mma_sync_n_tiles(acc_s.get(), a, b))
        is_valid = [mask != 0 for mask in self.load_multipliers(ROPE_GROUP)]
        return [
            select(is_valid[_get_key_idx(i)], x * cta.params.scale, MASKED_SCORE) for i, x in enumerate(acc_s.get())
        ]

    def load_multipliers(self, group: Int32 | int) -> list[Int32]:
        """The scale multipliers of the lane's two keys. For `ROPE_GROUP` they are the key masks."""
        first = self._metadata + group * SCALE_TABLE_STRIDE + 2 * (self._first_key + (self.cta.lane >> 2))
        return [memory.load_shared_u16(first + 16 * key) for key in range(2)]

    def _get_matrix_row(self, first_chunk: Int32 | int) -> Int32:
        """This lane's `ldmatrix` address for two chunks of the warp's keys."""
        return self._stage + get_stage_offset(
            self._first_key + (self.cta.lane & 15), first_chunk + (self.cta.lane >> 4)
        )


class SwapAbAccumulator(OutputAccumulator):
    """Four blocks. On Hopper there is one for each of the warpgroup's groups of channels."""

    cta: SwapAbContext
    first_rope_warp, rope_blocks = 4, range(3, 4)

    def get_channel_tile(self, block_idx: Any) -> Int32:
        return get_warp_channel_tile(self.cta, self.cta.warp, block_idx)

    def store_output(self, block: BlockInfo, scales: Sequence[Float32], is_last_token: bool) -> None:
        """With `use_smem_epilogue` and a next token, leave the output in `block`'s stage for the producer to store."""
        store_directly = partial(self.store_to_gmem, block.token, scales)
        if self.cta.config.use_smem_epilogue and not is_last_token:
            if_else(block.has_flag(HAS_NEXT), partial(self._store_to_stage, block, scales), store_directly)
        else:
            store_directly()

    def _store_to_stage(self, block: BlockInfo, scales: Sequence[Float32]) -> None:
        cta = self.cta.rematerialize_lane()
        address = cta.get_stage_address(block) + (cta.lane & 3) * (2 * OUTPUT_STAGING_STRIDE) + (cta.lane >> 2) * 4
        address += get_warp_channel_tile(cta, cta.warp, 0) * 32
        block_stride = 32 if cta.config.use_tcgen05 else 128
        for fragment_idx, (head, _, words) in enumerate(self.iterate_fragments(scales)):
            for i, word in enumerate(words):
                memory.store_shared(
                    address + (fragment_idx % 4 * block_stride + (head + i) * OUTPUT_STAGING_STRIDE), [word]
                )
        sync.fence_async_shared()


class SwapAbConsumer(ABC):
    """Two warpgroups. Each computes the scores of one tile of a block, then half of the output channels for both."""

    acc_o: SwapAbAccumulator
    softmax: SwapAbSoftmax

    def __init__(self, cta: SwapAbContext) -> None:
        self.cta = cta
        self.block_idx = Register(Int32(0))
        self._token, self._flags = make_registers(Int32(0), Int32(0))
        self._query_flags = Register(Int32(0))

    @property
    def block(self) -> BlockInfo:
        """The block of the latest `_wait_for_block`."""
        return BlockInfo(self._token.value, self._flags.value)

    @abstractmethod
    def process_block(self) -> None:
        """Run both GEMMs and the softmax on `block`, release it, and increment `block_idx`."""

    def load_accumulator(self) -> None:  # noqa: B027
        """After a token's last block, move its accumulator into the registers of `acc_o` if it is elsewhere."""

    def release_block(self, block: BlockInfo, block_idx: Int32) -> None:
        """With `use_smem_epilogue`, a token's last stage is released by the epilogue instead."""
        self.cta.consumer_release(block_idx, predicate=~block.has_flag(LAST) | (not self.cta.config.use_smem_epilogue))

    def run_mainloop(self) -> None:
        cta, speculative_load = self.cta, SpeculativeLoad(self.cta)
        if cta.config.clustered:
            sync.cluster_wait()
        sync.griddepcontrol_wait()
        _copy_queries(cta, speculative_load.token)
        speculative_load.start_copies()
        sync.griddepcontrol_launch_dependents()
        if budget := cta.config.register_budget:
            cute.arch.setmaxregister_increase(budget.consumer)
        if cta.config.clustered:
            self._run_clustered()
        else:
            self._run_persistent(speculative_load.token)

    def _run_clustered(self) -> None:
        cta = self.cta
        has_spare_registers = not (cta.config.is_wide or cta.config.has_row_scales)
        preloaded_rope = InverseRope(self.acc_o, cta.cta_set_idx) if has_spare_registers else None
        self._begin_token(pending_groups=1)
        self._wait_for_block()
        self._process_token_blocks()
        self.load_accumulator()
        (preloaded_rope or InverseRope(self.acc_o, cta.cta_set_idx)).apply_rotation()
        combine_outputs(cta, self.acc_o)

    def _run_persistent(self, speculated_token: Int32) -> None:
        cta, sinks = self.cta, load_sinks(self.cta)
        memory.store_shared(self._get_sinks_address(), sinks, predicate=(cta.warp == 0) & is_head_owner(cta))
        self._begin_token(pending_groups=1)
        self._wait_for_block()
        # Stream-K may start the CTA on a different token.
        with if_then((self.block.token >= 0) & (self.block.token != speculated_token)):
            _copy_queries(cta, self.block.token)
            self._begin_token()
            self._wait_for_block()

        def process_token() -> Boolean:
            self._process_token_blocks()
            block = self.block
            with if_then(block.has_flag(HAS_NEXT)):
                _copy_queries(cta.rematerialize_lane(), block.get_next_token(cta.params))
            with if_then(block.num_peer_splits == 0):
                self._run_epilogue(has_peer_splits=False)
            return block.has_flag(HAS_NEXT)

        with if_then(self.block.token >= 0), while_loop(process_token):
            self._begin_token()
            self._wait_for_block()
        # Outside the loop, because ptxas treats any loop around a spin on global memory as divergent.
        with if_then(self.block.num_peer_splits > 0):
            self._run_epilogue(has_peer_splits=True)

    def _begin_token(self, pending_groups: int = 0) -> None:
        """The copy of the token's Q is in flight, followed by `pending_groups` other cp.async groups."""
        cta = self.cta
        reset_row_max(cta)
        memory.cp_async_wait_group(pending_groups)
        needs_bf16_path = _convert_queries(cta.rematerialize_lane())
        sync.fence_async_shared()
        if pending_groups:
            memory.cp_async_wait_group()
        needs_bf16_path = sync.barrier_red_or(SwapAbBarrier.CONSUMERS, NUM_CONSUMER_THREADS, needs_bf16_path)
        self._query_flags.value = select(needs_bf16_path, NEEDS_BF16_PATH, 0)
        self.acc_o.fill_zeros()
        self.softmax.reset_state()

    def _wait_for_block(self) -> None:
        cta, block_idx = self.cta, self.block_idx.value
        cta.consumer_wait(block_idx)
        address = cta.get_metadata_address(block_idx) + cta.layout.block_info_offset
        (token, flags), warp_flags = memory.load_shared(address, 2), memory.load_shared(address + 16, 4)
        self._token.value = make_warp_uniform(token)
        self._flags.value = make_warp_uniform(reduce(operator.or_, warp_flags, flags) | self._query_flags.value)

    def _process_token_blocks(self) -> None:
        """Process `block` and the token's remaining blocks."""

        def process_and_check_next() -> Boolean:
            self.process_block()
            return ~self.block.has_flag(LAST)

        with while_loop(process_and_check_next):
            self._wait_for_block()

    def _get_sinks_address(self) -> Int32:
        return self.cta.smem_base + self.cta.layout.sinks + 8 * get_head_pair_idx(self.cta)

    def _run_epilogue(self, has_peer_splits: bool) -> None:
        self.load_accumulator()
        InverseRope(self.acc_o, self.block.token).apply_rotation()
        cta, sinks = self.cta.rematerialize_lane(), memory.load_shared(self._get_sinks_address(), 2, Float32)
        if cta.config.use_smem_epilogue:
            cta.sync_consumers()
        block, states = self.block, self.softmax.reduce_states()

        def store_results(states: Sequence[SoftmaxState]) -> None:
            store_statistics(cta, block.token, states, predicate=cta.warp == 0)
            scales = broadcast_to_columns(cta, compute_output_scales(states, sinks))
            self.acc_o.store_output(block, scales, is_last_token=has_peer_splits)

        if has_peer_splits:
            store_results(reduce_partials(self.acc_o, block.num_peer_splits, states))
        else:
            if_else(
                block.has_flag(IS_PARTIAL), partial(store_partial, self.acc_o, states), partial(store_results, states)
            )
        if cta.config.use_smem_epilogue:
            cta.consumer_release(self.block_idx.value - 1)
