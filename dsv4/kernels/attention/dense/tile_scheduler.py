"""The persistent tile scheduler: static round-robin, or dynamic through an atomic counter, longest work tile first."""

from collections.abc import Iterator
from contextlib import contextmanager

import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4.kernels.attention.dense.config import DenseConfig
from dsv4.kernels.attention.dense.params import DenseParams
from dsv4.kernels.attention.dense.smem_layout import DenseWorkTile, WorkTileExtent, WorkTileKv, WorkTileOutput
from dsv4.kernels.common.atomic_counter import fetch_next_tile_idx, init_counter, wait_for_counter_init
from dsv4.kernels.common.control_flow import Register, if_then, make_registers, select, while_loop
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import ceil_div_u32, div_u32, divmod_u32, max_s32, min_s32
from dsv4.kernels.common.tile_scheduler import TileScheduler


class DenseTileScheduler(TileScheduler[DenseWorkTile]):
    """One thread of each CTA runs this. A CTA's first `tile_idx` is its own index."""

    def __init__(self, config: DenseConfig, params: DenseParams) -> None:
        self.config, self.params = config, params

    @contextmanager
    def iterate_work_tiles(self) -> Iterator[DenseWorkTile]:
        """A device loop over this CTA's non-empty work tiles."""
        params, num_ctas, num_work_tiles = (
            self.params,
            self.params.scheduler.num_ctas,
            self.params.scheduler.num_work_tiles,
        )
        cta_idx, is_dynamic = Int32(cute.arch.block_idx()[0]), params.tile_counter != 0
        with if_then(is_dynamic | params.is_varlen()):  # Otherwise the first work tile needs no global memory.
            sync.griddepcontrol_wait()
        with if_then(is_dynamic & (cta_idx == 0)):
            init_counter(params.tile_counter)
        next_tile_idx = Register(cta_idx)
        with while_loop(lambda: next_tile_idx.value < num_work_tiles):
            tile_idx = next_tile_idx.value
            work_tile = self._compute_work_tile(tile_idx)
            with if_then(work_tile.extent.num_tokens > 0):
                yield work_tile
            next_tile_idx.value = tile_idx + num_ctas
            with if_then(is_dynamic):
                with if_then(tile_idx == cta_idx):
                    wait_for_counter_init(params.tile_counter)
                next_tile_idx.value = num_ctas + fetch_next_tile_idx(params.tile_counter, num_work_tiles)

    def _compute_work_tile(self, tile_idx: Int32) -> DenseWorkTile:
        """The work tile has no tokens if its query block is past the end of a varlen sequence."""
        config, params, shape, scheduler = self.config, self.params, self.params.shape, self.params.scheduler
        swizzle_idx, idx_in_swizzle = divmod_u32(tile_idx, scheduler.l2_swizzle_size * scheduler.num_m_blocks)
        first_batch_head = swizzle_idx * scheduler.l2_swizzle_size
        swizzle_size = min_s32(scheduler.l2_swizzle_size, scheduler.num_batch_heads - first_batch_head)
        reverse_m_block, batch_head = divmod_u32(idx_in_swizzle, swizzle_size)
        batch_head, v_tile_idx = divmod_u32(first_batch_head + batch_head, params.count_head_dim_v_tiles(config))
        gqa_ratio, block_tokens = params.compute_gqa_ratio(), Int32(config.tile_m) >> scheduler.pack_gqa_log2
        batch_head, head_set_idx = divmod_u32(batch_head, ((gqa_ratio - 1) >> scheduler.pack_gqa_log2) + 1)
        out_batch_idx, kv_head_idx = divmod_u32(batch_head, shape.num_kv_heads)
        split_idx, batch_idx = divmod_u32(out_batch_idx, shape.batch_size)

        sequence = make_registers(
            scheduler.num_m_blocks - 1 - reverse_m_block, Int32(0), shape.seqlen_q, Int32(0), shape.seqlen_k
        )
        with if_then(params.is_varlen()):
            # The last query block is padding, and usually empty, so it is scheduled last.
            is_last = reverse_m_block == scheduler.num_m_blocks - 1
            global_m_block = select(is_last, reverse_m_block, scheduler.num_m_blocks - 2 - reverse_m_block)
            for register, value in zip(sequence, self._find_sequence(global_m_block, block_tokens), strict=True):
                register.value = value
        m_block, query_begin, query_end, key_begin, key_end = (field.value for field in sequence)
        first_token, seqlen_k = query_begin + m_block * block_tokens, key_end - key_begin
        num_tokens = max_s32(min_s32(query_end - first_token, block_tokens), 0)
        position = seqlen_k - (query_end - first_token)
        n_begin = min_s32(max_s32(position - params.window_left, 0), seqlen_k)
        n_end = max_s32(min_s32(position + num_tokens + params.window_right, seqlen_k), n_begin)
        keys_per_split = ceil_div_u32(n_end - n_begin, scheduler.num_splits * config.tile_n) * config.tile_n
        n_begin = min_s32(n_begin + split_idx * keys_per_split, n_end)
        n_end = min_s32(n_begin + keys_per_split, n_end)

        head_in_group, first_v_channel = head_set_idx << scheduler.pack_gqa_log2, v_tile_idx * config.tile_head_dim_v
        head_idx = kv_head_idx * gqa_ratio + head_in_group
        coords = out_batch_idx, first_token, head_idx
        out = params.out.address + (params.out.compute_offset(*coords) + Int64(first_v_channel)) * 2
        lse = params.lse.address + params.lse.compute_offset(*coords) * 4
        return DenseWorkTile(
            WorkTileExtent(num_tokens, n_end - n_begin, position - n_begin, scheduler.pack_gqa_log2),
            WorkTileKv(key_begin + n_begin, kv_head_idx, batch_idx, first_v_channel),
            WorkTileOutput(out, select(v_tile_idx == 0, lse, 0), head_idx, gqa_ratio - head_in_group),
            first_token,
        )

    def _load_sequence_start(self, starts: Int64, sequence_idx: Int32, total: Int32) -> Int32:
        """`starts[sequence_idx]` clamped to [0, `total`]. It is 0 before the array, and `total` after it."""
        is_in_range = (sequence_idx >= 0) & (sequence_idx <= self.params.varlen.num_sequences)
        address = starts + Int64(sequence_idx) * 4
        (start,) = memory.load_global_or(address, [select(sequence_idx < 0, 0, total)], is_in_range)
        return min_s32(max_s32(start, 0), total)

    def _find_sequence(self, m_block: Int32, block_tokens: Int32) -> list[Int32]:
        """Binary-search the sequence of `m_block`. Return the block's index in it, its query range and its key range.

        Sequence i starts at query block `start // block_tokens + i + 1`. That needs no prefix sum, and gives it at most
        one empty block. The padding before the first sequence and after the last counts as two sequences without keys.
        """
        varlen, total_q, total_k = self.params.varlen, self.params.shape.seqlen_q, self.params.shape.seqlen_k

        def compute_first_m_block(sequence_idx: Int32) -> Int32:
            start = self._load_sequence_start(varlen.query_start, sequence_idx, total_q)
            return div_u32(start, block_tokens) + sequence_idx + 1

        low, high = make_registers(Int32(-1), varlen.num_sequences)
        with while_loop(lambda: low.value < high.value):
            middle = (low.value + high.value + 1) >> 1
            has_started = compute_first_m_block(middle) <= m_block
            low.value, high.value = select(has_started, middle, low.value), select(has_started, high.value, middle - 1)
        sequence_idx = low.value
        query_range = [self._load_sequence_start(varlen.query_start, sequence_idx + i, total_q) for i in range(2)]
        key_begin, key_end = (self._load_sequence_start(varlen.key_start, sequence_idx + i, total_k) for i in range(2))
        is_valid = (sequence_idx >= 0) & (sequence_idx < varlen.num_sequences)
        return [
            m_block - compute_first_m_block(sequence_idx),
            *query_range,
            key_begin,
            select(is_valid, max_s32(key_end, key_begin), key_begin),
        ]
