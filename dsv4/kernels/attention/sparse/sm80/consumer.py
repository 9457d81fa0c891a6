"""The consumer warps' two MMAs, each over the warp's own 128 channels."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from dsv4.formats.kv_cache import HEAD_DIM, KV_SCALE_BLOCK
from dsv4.kernels.attention.sparse.cta_context import get_query_address
from dsv4.kernels.attention.sparse.epilogue import OutputAccumulator
from dsv4.kernels.attention.sparse.sm80.config import (
    FP16_PROBS_OFFSET,
    PARTIAL_SCORES_BYTES,
    PROBS_STRIDE_BYTES,
    RESCALE_OFFSET,
    TABLE_ENTRIES,
    WARPS_PER_ROLE,
)
from dsv4.kernels.attention.sparse.sm80.cta_context import Sm80CtaContext, get_table_idx
from dsv4.kernels.common.control_flow import RegisterArray, force_branch, select
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.asm import fence_registers
from dsv4.kernels.common.ptx.convert import max_abs_bf16x2, mul_16x2, pack_pair, unpack_pair
from dsv4.kernels.common.ptx.mma import mma_sync_n_tiles
from dsv4.kernels.common.ptx.warp import shuffle_idx, vote_any
from dsv4.kernels.kv_formats.e4m3 import QUERY_SHIFT, is_query_outside_fp16_path
from dsv4.kernels.kv_formats.fp8_converter import Fp8Converter

MMA_K = 16
"""The channels of one MMA."""


class Sm80QkMma:
    """One warp's part of K Q^T: all of a step's keys over its own channels, with the queries in registers.

    In each half of a step, lane 4g + t has keys 2g and 2g + 1, which are the MMA's rows g and g + 8. Of 16 FP8
    channels, lane t's 4t to 4t + 3 map to the MMA's columns 2t, 2t + 1, 2t + 8 and 2t + 9, and Q is permuted to match.
    """

    def __init__(self, cta: Sm80CtaContext, converter: Fp8Converter) -> None:
        """Start loading the queries."""
        self.cta, self._converter, lane = cta, converter, cta.lane
        key, chunk = 2 * (lane & 7) + ((lane >> 3) & 1), lane >> 4
        self._rows = cta.get_warp_channels_address(key, chunk)
        self._rope = cta.get_chunk_address(key, 2 * cta.warp + chunk) + cta.config.rope_offset
        first_table = cta.warp * cta.config.scales_per_warp
        self._scales = cta.smem_base + cta.layout.scales + first_table * (TABLE_ENTRIES * 4) + 8 * (lane >> 2)
        self._partial_scores = cta.smem_base + cta.layout.partial_scores + cta.warp * PARTIAL_SCORES_BYTES + 16 * lane
        self._queries = [
            [
                self._load_query_fragments(2 * KV_SCALE_BLOCK * cta.warp + group * KV_SCALE_BLOCK + first, is_quantized)
                for first in range(0, KV_SCALE_BLOCK, MMA_K)
            ]
            for group, is_quantized in enumerate(self.cta.group_is_quantized)
        ]
        self._rope_queries = (
            self._load_query_fragments(HEAD_DIM + MMA_K * cta.warp, False)
            if cta.config.kv_format.key_dim > HEAD_DIM
            else []
        )

    def _load_query_fragments(self, channel: Int32, is_quantized: bool) -> list[list[Int32]]:
        """A B fragment for every eight heads."""
        cta = self.cta
        offset = Int64(2 * channel + (cta.lane & 3) * (8 if is_quantized else 4))
        rows = (
            get_query_address(cta, cta.cta_set_idx, first + (cta.lane >> 2)) + offset
            for first in range(0, cta.config.heads, 8)
        )
        return [
            memory.load_global(x, 2) if is_quantized else memory.load_global(x) + memory.load_global(x + 16)
            for x in rows
        ]

    def convert_queries(self) -> Boolean:
        """Convert the queries of the FP8 groups to FP16. Returns whether any is outside the FP16 path's range."""
        max_abs = Int32(0)
        for group in compress(self._queries, self.cta.group_is_quantized):
            for fragment in chain(*group):
                max_abs = max_abs_bf16x2(max_abs, *fragment)
                scaled = ([x * 2.0**QUERY_SHIFT for x in unpack_pair(pair)] for pair in fragment)
                fragment[:] = fence_registers([pack_pair(low, high, "f16") for low, high in scaled])
        return is_query_outside_fp16_path(max_abs)

    def store_partial_scores(self, step_idx: Int32, stage_offset: Int32) -> None:
        """Store the partial scores: for each of a lane's heads, or columns, a vector of its four keys."""
        halves = [
            self._compute_half_scores(
                stage_offset + first * self.cta.layout.row_stride_bytes, get_table_idx(step_idx) + first
            )
            for first in (0, 16)
        ]
        partials = self._partial_scores + self.cta.get_score_buffer_offset(step_idx)
        for column, acc_idx in enumerate((0, 1, 4, 5)[: self.cta.config.heads // 4]):
            memory.store_shared(partials + column * 512, [acc_s[acc_idx + i] for acc_s in halves for i in (0, 2)])

    def _compute_half_scores(self, rows: Int32, first_entry: Int32) -> list[Float32]:
        zeros = [Float32(0)] * (self.cta.config.heads // 2)
        acc_s, unscaled_acc, start, group_is_quantized = zeros, zeros, self._rows + rows, self.cta.group_is_quantized
        if self._rope_queries:
            acc_s = mma_sync_n_tiles(acc_s, memory.ldmatrix(self._rope + rows), self._rope_queries)
        # BF16 groups come first, so that the others can be scaled and added in one instruction.
        for group in sorted(range(2), key=group_is_quantized.__getitem__):
            first = group * (KV_SCALE_BLOCK if group_is_quantized[0] else 2 * KV_SCALE_BLOCK)
            queries = self._queries[group]
            addresses = [
                self.cta.advance_swizzled_address(start, first + 2 * MMA_K * i)
                for i in range(2 if group_is_quantized[group] else 4)
            ]
            if not group_is_quantized[group]:
                for address, blocks in zip(addresses, queries, strict=True):
                    acc_s = mma_sync_n_tiles(acc_s, memory.ldmatrix(address), blocks)
                continue
            words = [x for address in addresses for x in memory.ldmatrix(address)]
            for i, blocks in enumerate(queries):
                pairs = zip(*(self._converter.convert_adjacent(x) for x in words[2 * i : 2 * i + 2]), strict=True)
                a = [x for key_pair in pairs for x in key_pair]
                if i == len(queries) - 1:
                    a[:2] = [self._converter.propagate_nan(a[key], words[key::2]) for key in range(2)]
                unscaled_acc = mma_sync_n_tiles(unscaled_acc, a, blocks, self._converter.dtype)
            table_idx = group + self.cta.config.scales_per_warp - 2
            if table_idx >= 0:  # A scale that both groups share is applied after the second.
                scales = memory.load_shared(self._scales + 4 * (first_entry + table_idx * TABLE_ENTRIES), 2, Float32)
                unscaled_acc = [x * scales[i >> 1 & 1] for i, x in enumerate(unscaled_acc)]
                acc_s = unscaled_acc if acc_s is zeros else [a + b for a, b in zip(acc_s, unscaled_acc, strict=True)]
                unscaled_acc = zeros
        return acc_s


ProbFragments = list[list[Int32]]
"""For every eight heads, the probabilities of a pair of keys out of each eight."""


class Sm80OutputAccumulator(OutputAccumulator):
    """Eight blocks, four for each group."""

    first_rope_warp, rope_blocks = WARPS_PER_ROLE - 1, range(4, 8)

    def get_channel_tile(self, block: Any) -> Int32:
        return 8 * self.cta.warp + block


class Sm80PvMma:
    """V^T P^T. A key's scale multiplies its probabilities, which are far fewer than its values.

    Until `finalize_accumulator`, rows g and g + 8 of a BF16 group are its channels g and g + 8.
    """

    def __init__(self, cta: Sm80CtaContext, converter: Fp8Converter, acc_o: OutputAccumulator) -> None:
        self.cta, self._converter, self._acc_o, lane = cta, converter, acc_o, cta.lane
        self._groups = [acc_o.blocks[:4], acc_o.blocks[4:]]
        self._fp8_rows = cta.get_warp_channels_address(lane)
        self._bf16_rows = cta.get_warp_channels_address((lane & 7) + 8 * (lane >> 4), (lane >> 3) & 1)
        self._probs = cta.smem_base + cta.layout.probs + (lane & 7) * PROBS_STRIDE_BYTES + 16 * (lane >> 3)
        self._rescale_address = (
            cta.smem_base + cta.layout.probs + (lane & (cta.config.heads - 1)) * PROBS_STRIDE_BYTES + RESCALE_OFFSET
        )
        first = cta.warp * (cta.config.scales_per_warp * TABLE_ENTRIES)
        if converter.is_bf16_path:
            self._scales = cta.smem_base + cta.layout.scales + 4 * first + 8 * (lane & 3)
        else:  # ldmatrix broadcasts the scales: all eight rows of a matrix have the same address.
            self._scales = cta.smem_base + cta.layout.fp16_scales + 2 * first + 16 * (lane >> 3)

    def _rescale_accumulator(self, step_idx: Int32) -> None:
        (factor,) = memory.load_shared(self._rescale_address + self.cta.get_score_buffer_offset(step_idx), 1, Float32)
        with force_branch(vote_any(factor != 1)):
            heads = (j + i for j in range(0, self.cta.config.heads, 8) for i in range(2))
            self._acc_o.rescale_columns([shuffle_idx(factor, head + 2 * (self.cta.lane & 3)) for head in heads])

    def accumulate_step(self, step_idx: Int32, stage_offset: Int32) -> None:
        self._rescale_accumulator(step_idx)
        group_is_quantized, first_entry = self.cta.group_is_quantized, get_table_idx(step_idx)
        offsets = [
            FP16_PROBS_OFFSET * (is_quantized and not self._converter.is_bf16_path)
            for is_quantized in group_is_quantized
        ]
        loaded = {
            offset: self._load_probs(self.cta.get_score_buffer_offset(step_idx) + offset)
            for offset in dict.fromkeys(offsets)
        }
        for group, blocks in enumerate(self._groups):
            start = group * (KV_SCALE_BLOCK if group_is_quantized[0] else 2 * KV_SCALE_BLOCK)
            if not group_is_quantized[group]:
                probs = loaded[offsets[group]]
            elif group < self.cta.config.scales_per_warp:
                probs = self._scale_probs(loaded[offsets[group]], first_entry + group * TABLE_ENTRIES)
            for i, block in enumerate(blocks):
                if group_is_quantized[group]:
                    first = self.cta.advance_swizzled_address(self._fp8_rows + stage_offset, start + 16 * i)
                    words = memory.ldmatrix(first, transpose=True)
                    a = [x for word in words for x in self._converter.convert_alternate(word)]
                else:
                    first = self.cta.advance_swizzled_address(self._bf16_rows + stage_offset, start + 32 * i)
                    halves = first, first + 16 * self.cta.layout.row_stride_bytes
                    a = [x for address in halves for x in memory.ldmatrix(address, transpose=True)]
                acc, dtype = block.get(), self._converter.dtype if group_is_quantized[group] else "bf16"
                for half in range(2):
                    b = [pairs[2 * half : 2 * half + 2] for pairs in probs]
                    acc = mma_sync_n_tiles(acc, a[4 * half : 4 * half + 4], b, dtype)
                block.set(acc)

    def _load_probs(self, offset: Int32) -> ProbFragments:
        first = self._probs + offset
        return [memory.ldmatrix(first + head * PROBS_STRIDE_BYTES) for head in range(0, self.cta.config.heads, 8)]

    def _scale_probs(self, probs: ProbFragments, first_entry: Int32) -> ProbFragments:
        if not self._converter.is_bf16_path:
            scales = memory.ldmatrix(self._scales + 2 * first_entry)
            return [[mul_16x2(*operands, "f16") for operands in zip(pairs, scales, strict=True)] for pairs in probs]
        scales = [memory.load_shared(self._scales + 4 * (first_entry + first), 2, Float32) for first in range(0, 32, 8)]
        return [[_scale_bf16_pair(*operands) for operands in zip(pairs, scales, strict=True)] for pairs in probs]

    def finalize_accumulator(self) -> None:
        """Undo the FP8 conversion's scaling, and permute the accumulator into the fragments of `OutputAccumulator`."""
        for blocks, is_quantized in zip(self._groups, self.cta.group_is_quantized, strict=True):
            for block in blocks:
                if is_quantized:
                    block.set([x * self._converter.output_factor for x in block.get()])
                else:
                    self._permute_channels(block)

    def _permute_channels(self, block: RegisterArray) -> None:
        lane, acc = self.cta.lane, block.get()
        sources = [8 * (lane >> 2) + 4 * parity + (lane & 3) & 31 for parity in range(2)]
        rows = [[shuffle_idx(acc[i & ~2 | half], sources[i >> 1 & 1]) for half in (0, 2)] for i in range(len(acc))]
        block.set([select(lane < 16, *halves) for halves in rows])


def _scale_bf16_pair(pair: Int32, factors: Sequence[Float32]) -> Int32:
    low, high = (x * factor for x, factor in zip(unpack_pair(pair), factors, strict=True))
    return pack_pair(low, high)
