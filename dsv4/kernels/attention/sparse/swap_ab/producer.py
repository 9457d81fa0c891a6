"""The producer role, which gathers each block's cache rows into a stage, and the speculative load of the first."""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsv4.formats.kv_cache import HEAD_DIM, NOPE_DIM, VALUE_BYTES
from dsv4.kernels.attention.sparse.config import BLOCK_N, ROPE_GROUP, TILE_N
from dsv4.kernels.attention.sparse.cta_context import prefetch_queries
from dsv4.kernels.attention.sparse.index_lists import IndexLists, SparseWorkTile
from dsv4.kernels.attention.sparse.kv_rows import SEGMENT_BYTES, SKIPPED_BIT, get_stage_offset, locate_row
from dsv4.kernels.attention.sparse.swap_ab.cta_context import (
    FIRST,
    HAS_NEXT,
    IS_PARTIAL,
    LAST,
    NEEDS_BF16_PATH,
    NUM_PRODUCER_THREADS,
    NUM_STAGES,
    SCALE_TABLE_STRIDE,
    SECOND_STAGE,
    STAGE_BYTES,
    TWO_TILES,
    BlockInfo,
    SwapAbBarrier,
    SwapAbContext,
)
from dsv4.kernels.attention.sparse.swap_ab.tile_scheduler import (
    ClusterTileScheduler,
    PersistentTileScheduler,
    get_stage_idx,
)
from dsv4.kernels.common.control_flow import Register, RegisterArray, for_range, if_then, make_registers, select
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import abs_f32
from dsv4.kernels.common.ptx.asm import fence_registers
from dsv4.kernels.common.ptx.tma import bulk_commit_group, bulk_prefetch, bulk_store, bulk_wait_group_read
from dsv4.kernels.common.ptx.warp import shuffle_b64, vote_any
from dsv4.kernels.kv_formats import e4m3
from dsv4.kernels.kv_formats.dequantizer import PAGED, SKIPPED, SPLIT, KvRow
from dsv4.kernels.kv_formats.table import get_dequantizer

UNIT_SCALES = 0x7F7F7F7F
"""Four UE8M0 scales of 1."""
MISALIGNED_BIT = 2
"""Marks a row that starts in the second half of a 128-byte line, beside `SKIPPED_BIT`."""
NOT_COPIED = -1
OUTPUT_STAGING_STRIDE = 2 * HEAD_DIM + 16
"""The bytes of one head's output in a stage, padded so that a warp's four heads are in different banks."""


def _prefetch_row(cta: SwapAbContext, row: KvRow) -> None:
    with if_then(row.kind != SKIPPED):
        memory.prefetch_l2(row.scales)
        if cta.config.kv_format.has_contiguous_values and not cta.config.clustered:
            bulk_prefetch(row.values, VALUE_BYTES, policy=memory.EVICT_FIRST)
        else:  # Whole lines fetch more bytes than needed, but are faster to issue.
            for line in [*(row.values + offset for offset in range(0, NOPE_DIM, 128)), row.rope + SEGMENT_BYTES]:
                memory.prefetch_l2(line)


def _copy_rows(cta: SwapAbContext, row: KvRow, stage: Int32, first_key: Int32) -> None:
    """Start copying each lane's `row`, with eight lanes per row. Skipped rows are filled with zeros."""
    half, chunk, kv_format = (cta.lane >> 2) & 1, cta.lane & 3, cta.config.kv_format
    # A V4 row starts in either half of a 128-byte line. Copying whole lines takes 5 requests per row instead of 9.
    misalignment = Int32(row.values) & SEGMENT_BYTES if kv_format.has_contiguous_values else Int32(0)
    tagged_address = row.values + Int64(
        (misalignment >> 6) * (MISALIGNED_BIT - SEGMENT_BYTES) + select(row.kind == SKIPPED, SKIPPED_BIT, 0)
    )
    lane_offset = Int64(half * SEGMENT_BYTES + chunk * 16)
    targets = [stage + get_stage_offset(first_key + (cta.lane >> 3) + i, chunk) + half * SEGMENT_BYTES for i in (0, 4)]
    for first in range(0, 32, 4):
        key = first + (cta.lane >> 3)
        address = shuffle_b64(tagged_address, key)
        is_valid, is_misaligned = (Int32(address) & SKIPPED_BIT) == 0, (Int32(address) & MISALIGNED_BIT) != 0
        values = (address & -4) + lane_offset
        rope = values if kv_format.has_contiguous_values else shuffle_b64(row.rope, key) - NOPE_DIM + lane_offset
        target = targets[first // 4 % 2] + first // 8 * 8 * VALUE_BYTES - select(is_misaligned, SEGMENT_BYTES, 0)
        sources = [values] * 3 + [select(half == 0, values, rope), rope]
        predicates = [~is_misaligned | (half == 1), None, None, None, is_misaligned | (half == 0)]
        for line_idx, (source, predicate) in enumerate(zip(sources, predicates, strict=True)):
            line_target, line_source, size = target + 128 * line_idx, source + 128 * line_idx, kv_format.alignment
            for i in range(0, 16, size):
                memory.cp_async(line_target + i, line_source + i, size, is_valid, predicate, cta.params.kv_cache_policy)


def _get_speculation_address(cta: SwapAbContext) -> Int32:
    return cta.smem_base + cta.layout.speculated_rows + 16 * ((cta.warp & 3) * 32 + cta.lane)


def _make_speculation_record(row: KvRow, stage_idx: Int32) -> list[Int32]:
    values = select(row.kind == SKIPPED, 0, row.values)
    return [Int32(values), Int32(values >> 32), Int32(row.rope) * (row.kind != SKIPPED), stage_idx]


class SpeculativeLoad:
    """The consumer warps load the CTA's first block, starting while the previous grid may still be running.

    Before the PDL wait they read the indices and prefetch those rows into L2. After it they copy the rows immediately,
    while the producer is still reloading the indices. The producer then compares its rows with the speculated ones, and
    copies them again if they differ. Each warpgroup has a thread per key; the second prefetches and the first copies.
    """

    def __init__(self, cta: SwapAbContext) -> None:
        self.cta, params = cta, cta.params
        self.token = select(cta.cta_set_idx < params.num_tokens, cta.cta_set_idx, 0)
        tile, key = cta.rank + ((cta.warp >> 1) & 1) * params.num_splits, (cta.warp & 1) * 32 + cta.lane
        # Assuming full lists lets the index load overlap the loads of the lengths.
        index_ref = IndexLists.from_widths(params, self.token).get_index_ref(tile, key)
        index = index_ref.load_index(load=memory.ld_relaxed)
        lists = IndexLists.load_lengths(params, self.token, memory.ld_relaxed).make_uniform()
        index = select(lists.get_index_ref(tile, key).is_listed, index, -1)
        self._row = locate_row(cta, index_ref.source, *index_ref.load_page_and_row(index, memory.ld_relaxed))
        self._stage_idx = get_stage_idx(cta, cta.rank, lists.num_tiles, Int32(0))
        # A stream-K partition is not known yet, and a wide CTA's query copies would queue behind the rows.
        self._should_copy = (
            (cta.warp < 4) & (tile < lists.num_tiles) & (params.workspace == 0) & (not cta.config.is_wide)
        )
        with if_then(cta.warp < 4):
            memory.store_shared(
                _get_speculation_address(cta),
                _make_speculation_record(self._row, select(self._should_copy, self._stage_idx, NOT_COPIED)),
            )
            sync.barrier_arrive(SwapAbBarrier.SPECULATED_ROWS, BLOCK_N + NUM_PRODUCER_THREADS)
        with if_then((cta.warp >= 4) & (params.prefetch != 0)):
            head = cta.first_head + key
            memory.prefetch_l2(params.sink + Int64(head) * 4, predicate=(params.sink != 0) & (head < params.num_heads))
            prefetch_queries(cta, self.token)
            with if_then(cta.first_head == 0):
                _prefetch_row(cta, self._row)

    def start_copies(self) -> None:
        """Commits one cp.async group."""
        cta = self.cta
        with if_then(self._should_copy):
            _copy_rows(cta, self._row, cta.smem_base + cta.layout.stages + self._stage_idx * STAGE_BYTES, cta.warp * 32)
        memory.cp_async_mbarrier_arrive_noinc(cta.smem_base + cta.layout.speculation_full, predicate=cta.warp < 4)
        memory.cp_async_commit_group()


def _check_speculation(cta: SwapAbContext, row: KvRow, stage_idx: Int32) -> Boolean:
    """Whether `SpeculativeLoad` copied this producer warp's rows. If not, none of its copies is still in flight."""
    sync.barrier_sync(SwapAbBarrier.SPECULATED_ROWS, BLOCK_N + NUM_PRODUCER_THREADS)
    differs = Boolean(False)
    record = memory.load_shared(_get_speculation_address(cta), 4)
    for speculated, actual in zip(record, _make_speculation_record(row, stage_idx), strict=True):
        differs |= speculated != actual
    with if_then(vote_any(differs & (record[-1] != NOT_COPIED))):
        sync.mbarrier_wait(cta.smem_base + cta.layout.speculation_full, 0)
    return ~vote_any(differs)


class SwapAbProducer:
    """A warpgroup with one thread for each key of a block.

    It commits a block's metadata while it starts the next block, which hides the latency of loading the scales.
    """

    def __init__(self, cta: SwapAbContext) -> None:
        self.cta = cta
        self._key = (cta.warp & 3) * 32 + cta.lane
        self._tile_in_block = (cta.warp >> 1) & 1
        self._block_count = Register(Int32(0))
        # The pending block has its copies in flight, and its metadata in these registers.
        self._pending_token, self._pending_flags, self._pending_kind, *self._pending_scales = make_registers(
            *[Int32(0)] * 5
        )
        self._committed_token, self._committed_flags = make_registers(Int32(0), Int32(0))

    def run_mainloop(self) -> None:
        cta, preloaded_index = self.cta, self._preload_first_index()
        scheduler = ClusterTileScheduler(cta) if cta.config.clustered else PersistentTileScheduler(cta)
        if budget := cta.config.register_budget:
            cute.arch.setmaxregister_decrease(budget.producer)
        with scheduler.iterate_work_tiles() as work, for_range(work.begin, work.end, 2 * work.step) as first_tile:
            self._load_block(work, first_tile, preloaded_index)
        if not cta.config.clustered:
            with if_then(self._block_count.value == 0):  # Signal to the consumers that there is no work.
                sync.barrier_sync(SwapAbBarrier.SPECULATED_ROWS, BLOCK_N + NUM_PRODUCER_THREADS)
                self._set_pending_block(Int32(0), BlockInfo(Int32(-1), Int32(0)), Int32(SKIPPED), [Int32(0)] * 2)
        self._commit_and_acquire(acquire=cta.config.use_smem_epilogue)

    def _load_block(self, work: SparseWorkTile, first_tile: Int32, preloaded_index: tuple[Int64, Int32]) -> None:
        cta, tile = self.cta, first_tile + self._tile_in_block * work.step
        index_ref = work.lists.get_index_ref(tile, self._key & (TILE_N - 1))
        index = index_ref._replace(is_listed=index_ref.is_listed & (tile < work.end)).load_index(preloaded_index)
        block_idx = self._commit_and_acquire()
        stage_idx = get_stage_idx(cta, first_tile, work.end, block_idx)
        block = _make_block_info(work, first_tile, stage_idx)
        row = locate_row(cta, index_ref.source, *index_ref.load_page_and_row(index))
        scales, needs_copy = (
            get_dequantizer(cta.config.kv_format).load_scale_words(row),
            Register(Int32(tile < work.end)),
        )
        with if_then(block_idx == 0):
            needs_copy.value = select(_check_speculation(cta, row, stage_idx), 0, needs_copy.value)
        with if_then(needs_copy.value != 0):
            _copy_rows(cta, row, cta.get_stage_address(block), self._key & -32)
        self._set_pending_block(block_idx, block, row.kind, scales)
        if not cta.config.clustered:
            with if_then(block.has_flag(LAST) & block.has_flag(HAS_NEXT)):
                prefetch_queries(cta, block.get_next_token(cta.params))
            with if_then(block.has_flag(FIRST) & block.has_flag(HAS_NEXT)):
                self._prefetch_index_lists(block.get_next_token(cta.params))

    def _preload_first_index(self) -> tuple[Int64, Int32]:
        """After the PDL wait, return the address and the value of this thread's first index, assuming full lists."""
        cta, params = self.cta, self.cta.params
        tile = cta.rank + self._tile_in_block * params.num_splits
        index_ref = IndexLists.from_widths(params, cta.cta_set_idx).get_index_ref(tile, self._key & (TILE_N - 1))
        is_valid = index_ref.is_stored & (cta.cta_set_idx < params.num_tokens)
        (address,) = fence_registers([select(is_valid, index_ref.address, 0)])
        sync.griddepcontrol_wait()
        return address, memory.load_global_or(address, [Int32(-1)], address != 0)[0]

    def _prefetch_index_lists(self, token: Int32) -> None:
        for source in (self.cta.params.first, self.cta.params.second):
            is_stored = (self._key < source.width) & (source.indices.address != 0)
            memory.prefetch_l2(source.indices.get_row_address(token) + Int64(self._key) * 4, predicate=is_stored)
            memory.prefetch_l2(source.lengths + Int64(token) * 4, predicate=(self._key == 0) & (source.lengths != 0))

    def _commit_and_acquire(self, acquire: bool = True) -> Int32:
        """Commit the pending block and, with `acquire`, wait for the next block's stage. Returns that block's index."""
        cta, block_idx = self.cta, self._block_count.value
        with if_then(block_idx > 0):
            self._commit_metadata(block_idx - 1)
            if acquire and cta.layout.metadata_count == NUM_STAGES:
                cta.wait_for_release(block_idx - NUM_STAGES)
            if cta.config.use_smem_epilogue:
                self._store_staged_output(BlockInfo(self._committed_token.value, self._committed_flags.value))
                self._committed_token.value, self._committed_flags.value = self._pending_block
        return block_idx

    @property
    def _pending_block(self) -> BlockInfo:
        return BlockInfo(self._pending_token.value, self._pending_flags.value)

    def _set_pending_block(self, block_idx: Int32, block: BlockInfo, kind: Int32, scales: list[Int32]) -> None:
        memory.cp_async_mbarrier_arrive_noinc(self.cta.get_mbarrier(self.cta.layout.full, block_idx))
        self._pending_token.value, self._pending_flags.value, self._pending_kind.value = *block, kind
        for register, word in zip(self._pending_scales, scales, strict=True):
            register.value = word
        self._block_count.value = block_idx + 1

    def _commit_metadata(self, block_idx: Int32) -> None:
        cta, layout, key = self.cta, self.cta.layout, self._key
        block, kind, scales = self._pending_block, self._pending_kind.value, [x.value for x in self._pending_scales]
        words = [select(kind == PAGED, x, UNIT_SCALES) for x in scales]
        is_outside = e4m3.has_scale_outside_fp16_path(words) | (
            abs_f32(cta.params.scale) > e4m3.FP16_PATH_MAX_SOFTMAX_SCALE
        )
        row_scale = select(kind == SPLIT, scales[0].bitcast(Float32), 1.0)
        needs_bf16_path = vote_any(is_outside | (abs_f32(row_scale) > e4m3.FP16_PATH_MAX_ROW_SCALE))
        metadata = cta.get_metadata_address(block_idx)
        pairs = RegisterArray(e4m3.make_scale_multipliers(words, large=False))
        with if_then(needs_bf16_path):
            pairs.set(e4m3.make_scale_multipliers(words, large=True))
        multipliers = [x >> shift for x in pairs.get() for shift in (0, 16)][:ROPE_GROUP]
        if layout.metadata_count == 1:
            cta.wait_for_release(block_idx - 1)
        # RoPE has no scale, so its row of the table holds the key mask.
        for group, multiplier in enumerate([*multipliers, select(kind == SKIPPED, 0, e4m3.encode_bf16_power(0))]):
            memory.store_shared_u16(metadata + group * SCALE_TABLE_STRIDE + 2 * key, multiplier)
        if cta.config.has_row_scales:
            memory.store_shared(metadata + layout.row_scales_offset + 4 * key, [row_scale])
        memory.store_shared(metadata + layout.block_info_offset, block, predicate=key == 0)
        warp_flags = metadata + layout.block_info_offset + 16 + (key >> 3)
        memory.store_shared(warp_flags, [select(needs_bf16_path, NEEDS_BF16_PATH, 0)], predicate=cta.lane == 0)
        cta.producer_commit(block_idx)

    def _store_staged_output(self, block: BlockInfo) -> None:
        """Store the output that the consumers left in the stage of the released `block`, if there is one."""
        cta = self.cta
        with if_then((block.flags & (LAST | HAS_NEXT | IS_PARTIAL)) == LAST | HAS_NEXT):
            heads_per_warp = cta.config.heads // 4
            head = (cta.warp & 3) * heads_per_warp + cta.lane
            is_valid = (cta.lane < heads_per_warp) & (cta.first_head + head < cta.params.num_heads)
            target = cta.params.out.get_row_address(block.token, cta.first_head + head)
            source = cta.get_stage_address(block) + head * OUTPUT_STAGING_STRIDE
            bulk_store(target, source, 2 * HEAD_DIM, is_valid, memory.EVICT_FIRST)
            bulk_commit_group()
            bulk_wait_group_read()
            sync.barrier_sync(SwapAbBarrier.PRODUCERS, NUM_PRODUCER_THREADS)


def _make_block_info(work: SparseWorkTile, first_tile: Int32, stage_idx: Int32) -> BlockInfo:
    bounds = select(first_tile == work.begin, FIRST, 0) | select(first_tile + 2 * work.step >= work.end, LAST, 0)
    flags = work.flags | bounds | select(first_tile + work.step < work.end, TWO_TILES, 0) | stage_idx * SECOND_STAGE
    return BlockInfo(work.lists.token, flags)
