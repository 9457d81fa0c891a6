"""The producer warps: they gather each step's rows, tabulate each batch's scales, and compute the softmax."""

import math
import operator

from cutlass import Boolean, Float32, Int32, Int64

from dsv4.kernels.attention.softmax import INITIAL_ROW_MAX, RESCALE_THRESHOLD_LOG2, SoftmaxState
from dsv4.kernels.attention.sparse.epilogue import get_head_pair_idx
from dsv4.kernels.attention.sparse.index_lists import IndexRef, SparseWorkTile
from dsv4.kernels.attention.sparse.kv_rows import iterate_copy_chunks, locate_row
from dsv4.kernels.attention.sparse.sm80.config import (
    FP16_PROBS_OFFSET,
    KEYS_PER_STEP,
    PARTIAL_SCORES_BYTES,
    PROBS_STRIDE_BYTES,
    RESCALE_OFFSET,
    STEPS_PER_BATCH,
    TABLE_ENTRIES,
    WARPS_PER_ROLE,
)
from dsv4.kernels.attention.sparse.sm80.cta_context import Sm80CtaContext, get_table_idx
from dsv4.kernels.common.control_flow import Register, force_branch, if_then, make_registers, select
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import exp2_approx, max_f32, min_f32, pack_b64, split_b64
from dsv4.kernels.common.ptx.convert import pack_pair
from dsv4.kernels.common.ptx.warp import make_warp_uniform, vote_any
from dsv4.kernels.common.reduce import reduce_warp
from dsv4.kernels.kv_formats.dequantizer import PAGED, SKIPPED, SPLIT
from dsv4.kernels.kv_formats.fp8_converter import FP16_PATH_SCALE_EXPONENTS, PROB_SHIFT, SCALE_SHIFT, Fp8Converter
from dsv4.kernels.kv_formats.table import get_dequantizer

KIND_MASK = 3
"""The low bits of a row's aligned address hold its `KvRow.kind`."""


class Sm80Producer:
    """A thread has one key of each batch, and a warp copies eight rows of each step.

    Indices, addresses and scales are buffered in shared memory, so they take no registers and their loads never block.
    """

    def __init__(self, cta: Sm80CtaContext, work_tile: SparseWorkTile, converter: Fp8Converter) -> None:
        self.cta, self._work_tile, self._converter = cta, work_tile, converter
        self.needs_bf16_path = Register(Int32(0))
        """Nonzero if any of this thread's scales has been outside the FP16 path's range."""
        self._page, self._page_row = make_registers(Int32(0), Int32(0))
        key = 8 * cta.warp + (cta.lane >> 3)
        self._destinations = [cta.get_chunk_address(key + first, cta.lane & 7) for first in (0, 4)]
        self._addresses = cta.smem_base + cta.layout.addresses + 8 * key

    def load_first_step(self) -> None:
        """Load the first step's rows and the first batch's scales."""
        cta, zero = self.cta, Int32(0)
        index_ref = self._get_index_ref(cta, zero)
        self._locate_batch(cta, zero, *index_ref.load_page_and_row(index_ref.load_index()))
        cta.sync_threads()
        self.copy_step(zero, zero)
        memory.cp_async_wait_group()
        self._store_scale_tables(cta, zero)

    def prepare_next_batch(self, step_idx: Int32, step_count: Int32) -> None:
        """Prepare the next batch, one phase in each step of this batch, so that no instruction waits for a load."""
        next_batch_step, phase = (step_idx | (STEPS_PER_BATCH - 1)) + 1, step_idx & (STEPS_PER_BATCH - 1)
        with force_branch((phase != 2) & (next_batch_step < step_count)):
            cta = self.cta.rematerialize_lane()  # ptxas would spill values that live across batches.
            with if_then(phase == 0):
                (index,) = memory.load_shared(cta.get_thread_entry_address(cta.layout.indices, 4))
                self._page.value, self._page_row.value = self._get_index_ref(cta, next_batch_step).load_page_and_row(
                    index
                )
            with if_then(phase == 1):
                self._locate_batch(cta, next_batch_step, self._page.value, self._page_row.value)
            with force_branch(phase == 3):
                self._store_scale_tables(cta, get_table_idx(next_batch_step))

    def _get_index_ref(self, cta: Sm80CtaContext, first_step: Int32) -> IndexRef:
        tile, lists = self._work_tile.begin + (first_step + cta.warp >> 1), self._work_tile.lists
        index_ref = lists._replace(token=make_warp_uniform(lists.token)).get_index_ref(
            tile, (cta.warp & 1) * KEYS_PER_STEP + cta.lane
        )
        return index_ref._replace(is_listed=index_ref.is_listed & (tile < self._work_tile.end))

    def _locate_batch(self, cta: Sm80CtaContext, step_idx: Int32, page: Int32, page_row: Int32) -> None:
        """Store the row addresses of the batch at `step_idx`. Start copying its scales and the next batch's indices."""
        layout, kv_format = cta.layout, cta.config.kv_format
        row = locate_row(cta, self._get_index_ref(cta, step_idx).source, page, page_row)
        for part, address in enumerate([row.values + Int64(row.kind), row.rope][: 1 + kv_format.has_separate_rope]):
            memory.store_shared(
                cta.get_thread_entry_address(layout.addresses, 8)
                + 8 * (get_table_idx(step_idx) + part * TABLE_ENTRIES),
                split_b64(address),
            )
        if kv_format.is_quantized:
            scales = cta.get_thread_entry_address(layout.raw_scales, layout.scale_bytes)
            memory.cp_async(scales, row.scales, layout.scale_bytes, predicate=row.kind == PAGED)
            if cta.config.has_row_scales:
                memory.cp_async(scales, row.scales, 4, predicate=row.kind == SPLIT)
        with force_branch(cta.params.kv_cache_policy == memory.EVICT_FIRST):  # A copy has only one step to complete.
            length = kv_format.value_bytes if cta.config.rope_is_value else cta.config.rope_offset
            for offset in range(0, length - 128 * cta.config.has_row_scales, 128):
                memory.prefetch_l2(row.values + offset, predicate=row.kind != SKIPPED)
        index_ref = self._get_index_ref(cta, step_idx + STEPS_PER_BATCH)
        memory.cp_async(
            cta.get_thread_entry_address(layout.indices, 4), index_ref.address, 4, predicate=index_ref.is_stored
        )
        memory.store_shared(
            cta.get_thread_entry_address(layout.indices, 4), [index_ref.implied_index], predicate=~index_ref.is_stored
        )

    def copy_step(self, step_idx: Int32, stage_offset: Int32) -> None:
        """Issue a step's copies, as one cp.async group, into the stage at `stage_offset`."""
        config = self.cta.config
        copy_bytes = config.kv_format.alignment

        def copy_row(
            destination: Int32, source: Int64, is_valid: Boolean, length: int, misalignment: Int32 | None = None
        ) -> None:
            for chunk_destination, start, is_in_bounds in iterate_copy_chunks(
                self.cta, destination, source, length, misalignment
            ):
                for byte_offset in range(0, 16, copy_bytes):
                    memory.cp_async(
                        chunk_destination + byte_offset, start + byte_offset, copy_bytes, is_valid, is_in_bounds
                    )

        entry_addresses = [self._addresses + 8 * (get_table_idx(step_idx) + first) for first in (0, 4)]
        parts = range(1 + config.kv_format.has_separate_rope)
        loaded = [
            [memory.load_shared(entry_address + 8 * TABLE_ENTRIES * part, 2) for part in parts]
            for entry_address in entry_addresses
        ]
        for destination, ((low, high), *separate_rope) in zip(self._destinations, loaded, strict=True):
            is_valid, values_address = (low & KIND_MASK) != SKIPPED, pack_b64(low & ~KIND_MASK, high)
            if config.kv_format.has_contiguous_values:
                copy_row(stage_offset + destination, values_address, is_valid, config.kv_format.value_bytes, low & 64)
                continue
            copy_row(stage_offset + destination, values_address, is_valid, config.rope_offset)
            if config.kv_format.rope_dim:
                rope = (
                    pack_b64(*separate_rope[0])
                    if separate_rope
                    else values_address + (config.kv_format.nope_bytes + config.kv_format.scale_bytes)
                )
                copy_row(stage_offset + destination + config.rope_offset, rope, is_valid, 2 * config.kv_format.rope_dim)
        memory.cp_async_commit_group()

    def _store_scale_tables(self, cta: Sm80CtaContext, first_entry: Int32) -> None:
        """Store a batch's scales, and the upper bounds that mask its scores."""
        layout, converter = cta.layout, self._converter
        kind = memory.load_shared(cta.get_thread_entry_address(layout.addresses, 8) + 8 * first_entry)[0] & KIND_MASK
        is_skipped, scales, needs_bf16_path = kind == SKIPPED, self._load_score_scales(cta, kind), Boolean(False)
        memory.store_shared(
            cta.get_thread_entry_address(layout.score_bounds, 4) + 4 * first_entry,
            [select(is_skipped, Float32(-math.inf), math.inf)],
        )
        lowest, highest = (2.0**exponent * converter.score_factor for exponent in FP16_PATH_SCALE_EXPONENTS)
        for group, scale in enumerate(scales):
            scale, table_idx = select(is_skipped, lowest, scale), first_entry + group * TABLE_ENTRIES
            memory.store_shared(cta.get_thread_entry_address(layout.scales, 4) + 4 * table_idx, [scale])
            if not converter.is_bf16_path:
                needs_bf16_path |= ~((scale >= lowest) & (scale <= highest))
                fp16_scale = pack_pair(scale * (2.0**SCALE_SHIFT / converter.score_factor), Float32(0), "f16")
                memory.store_shared_u16(cta.get_thread_entry_address(layout.fp16_scales, 2) + 2 * table_idx, fp16_scale)
        self.needs_bf16_path.value |= Int32(needs_bf16_path)

    def _load_score_scales(self, cta: Sm80CtaContext, kind: Int32) -> list[Float32]:
        config, layout, converter = cta.config, cta.layout, self._converter
        if not config.kv_format.is_quantized:
            return []
        words = memory.load_shared(
            cta.get_thread_entry_address(layout.raw_scales, layout.scale_bytes), layout.scale_bytes // 4
        )
        return get_dequantizer(config.kv_format).unpack_scales(
            words, kind, converter.score_factor, converter.convert_score_scale
        )


HEAD_LANE_MASKS = 4, 8, 16
"""The XOR masks between the lanes that have the same head."""


class Sm80Softmax:
    """The online softmax. Each warp sums the partial scores of four heads, and stores their probabilities.

    Warp w takes accumulator column w of `Sm80QkMma`, so a lane has four keys of one head.
    """

    def __init__(self, cta: Sm80CtaContext, converter: Fp8Converter) -> None:
        self.cta, self._is_fp16_path, lane = cta, not converter.is_bf16_path, cta.lane
        self.is_active = cta.config.heads == 4 * WARPS_PER_ROLE or cta.warp < cta.config.heads // 4
        self._head = (cta.warp >> 1) * 8 + 2 * (lane & 3) + (cta.warp & 1)
        self._partial_scores = cta.smem_base + cta.layout.partial_scores + cta.warp * 512 + 16 * lane
        self._score_bounds = cta.smem_base + cta.layout.score_bounds + 8 * (lane >> 2)
        self._probs_address = cta.smem_base + cta.layout.probs + self._head * PROBS_STRIDE_BYTES + (lane & 28)
        self._rescale_threshold = select(
            cta.params.max_logits.address == 0, Float32(RESCALE_THRESHOLD_LOG2 * self._is_fp16_path), 0.0
        )
        self._row_max, self._row_sum = make_registers(Float32(INITIAL_ROW_MAX), Float32(0))

    def process_step(self, step_idx: Int32) -> None:
        """Store a step's probabilities and the accumulator's rescale factors."""
        scores, old_state = self._load_scores(step_idx), SoftmaxState(self._row_max.value, self._row_sum.value)
        probs_address = self._probs_address + self.cta.get_score_buffer_offset(step_idx)
        lane_max = max_f32(max_f32(*scores[:2]), max_f32(*scores[2:]))
        new_row_max, rescale_factor = make_registers(old_state.row_max, Float32(1))
        with if_then(vote_any(lane_max > old_state.row_max + self._rescale_threshold)):
            row_max = max_f32(reduce_warp(max_f32, lane_max, HEAD_LANE_MASKS), old_state.row_max)
            new_row_max.value, rescale_factor.value = row_max, old_state.compute_rescale_factor(row_max)
        current_max, factor = new_row_max.value, rescale_factor.value
        memory.store_shared(probs_address + RESCALE_OFFSET, [factor], predicate=self.cta.lane < 4)
        a, b, c, d = (exp2_approx(x - current_max) for x in scores)
        for address, pair in ((probs_address, (a, b)), (probs_address + 32, (c, d))):
            if self.cta.config.rope_is_value or not self._is_fp16_path:
                memory.store_shared(address, [pack_pair(*pair)])
            if self._is_fp16_path:
                low, high = (x * 2.0**PROB_SHIFT for x in pair)
                memory.store_shared(address + FP16_PROBS_OFFSET, [pack_pair(low, high, "f16")])
        self._row_max.value, self._row_sum.value = current_max, old_state.row_sum * factor + (a + b + (c + d))

    def _load_scores(self, step_idx: Int32) -> list[Float32]:
        first_entry = get_table_idx(step_idx)
        partials = self._partial_scores + self.cta.get_score_buffer_offset(step_idx)
        warp_partials = [
            memory.load_shared(partials + warp * PARTIAL_SCORES_BYTES, 4, Float32) for warp in range(WARPS_PER_ROLE)
        ]
        bounds = [
            x
            for first_key in (0, 16)
            for x in memory.load_shared(self._score_bounds + 4 * (first_entry + first_key), 2, Float32)
        ]
        scores = [a + b + (c + d) for a, b, c, d in zip(*warp_partials, strict=True)]
        return [min_f32(x * self.cta.params.scale, bound) for x, bound in zip(scores, bounds, strict=True)]

    def store_softmax_states(self) -> None:
        cta, row_max, row_sum = self.cta, self._row_max.value, self._row_sum.value
        row_sum = reduce_warp(operator.add, row_sum, HEAD_LANE_MASKS)
        memory.store_shared(
            cta.smem_base + cta.layout.softmax_states + 8 * self._head,
            [row_max, row_sum],
            predicate=(cta.lane < 4) & self.is_active,
        )


def load_softmax_states(cta: Sm80CtaContext) -> list[SoftmaxState]:
    """The softmax states of the two heads that this lane owns."""
    words = memory.load_shared(cta.smem_base + cta.layout.softmax_states + 16 * get_head_pair_idx(cta), 4, Float32)
    return [SoftmaxState(*words[:2]), SoftmaxState(*words[2:])]
