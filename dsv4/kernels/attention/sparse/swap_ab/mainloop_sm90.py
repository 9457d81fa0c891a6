"""The swap-AB kernel on Hopper.

A CTA computes 8, 16, 32 or 64 heads, and processes a token's keys in blocks of two 64-key tiles. Rows stay quantized in
shared memory, and are dequantized into registers once for each GEMM. So both GEMMs have heads on the MMA's N dimension,
and few heads cost few instructions.

    Role        Warps   For each block
    producer    8-11    loads indices, copies rows into one of two stages, stores the metadata (scales and `BlockInfo`)
    consumers   0-7     K Q^T for one tile each; softmax over both; V^T P^T for half of the channels each

    mbarrier           Completed by
    full[2]            every producer thread's copies, then every producer warp after storing the metadata
    empty[2]           every consumer warp, after its last read of the stage
    speculation_full   the copies of `SpeculativeLoad`
    peers_ready, states_full, partials_full   the CTAs of the cluster: see `combine_cluster`

Shared memory holds two stages of 72 KiB, 1 KiB of Q and 256 bytes of P for each head, and the metadata: 227 KiB at 64
heads. A thread has 168 registers; at 64 heads a consumer has 232 and a producer 40.

Memory delivers a block in about 6,600 cycles when all SMs are loading. The consumers take about 5,300 at 16 heads, and
7,400 at 64, where they are bound by issue slots: each wgmma stalls the warp scheduler that dequantization also needs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutlass import Float32, Int32

from dsv4.formats.kv_cache import VALUE_BYTES
from dsv4.kernels.attention.sparse.config import NUM_GROUPS, ROPE_GROUP, SWIZZLE_BYTES, TILE_N
from dsv4.kernels.attention.sparse.kv_rows import SEGMENT_BYTES, get_stage_offset
from dsv4.kernels.attention.sparse.params import make_signature
from dsv4.kernels.attention.sparse.swap_ab.config import NUM_CONSUMER_WARPS, SwapAbConfig
from dsv4.kernels.attention.sparse.swap_ab.consumer import SwapAbAccumulator, SwapAbConsumer, SwapAbQkMma
from dsv4.kernels.attention.sparse.swap_ab.cta_context import (
    NEEDS_BF16_PATH,
    SCALE_TABLE_STRIDE,
    TWO_TILES,
    SwapAbContext,
)
from dsv4.kernels.attention.sparse.swap_ab.kernel import SwapAbKernel, run_producer_warps
from dsv4.kernels.attention.sparse.swap_ab.softmax import SwapAbSoftmax
from dsv4.kernels.common.control_flow import RegisterArray, for_range, if_else, select
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import permute_bytes
from dsv4.kernels.common.ptx.asm import fence_registers
from dsv4.kernels.common.ptx.convert import broadcast_half
from dsv4.kernels.common.ptx.wgmma import (
    make_wgmma_descriptor_in_cluster,
    wgmma_async,
    wgmma_commit,
    wgmma_fence,
    wgmma_wait,
)
from dsv4.kernels.kv_formats import e4m3

WordPairs = list[tuple[Int32, Int32]]


def _issue_wgmma(
    cta: SwapAbContext,
    acc: list[Float32],
    a: Sequence[Int32],
    b_offset: Any,
    dtype: str = "bf16",
    zero_init: bool = False,
) -> list[Float32]:
    """`a` is a warp's 16 rows in four K steps, and B has one swizzled row per head. The last group stays in flight."""
    steps_per_group = 2 if cta.config.is_wide else 4
    for first in range(0, 4, steps_per_group):
        fragments = [fence_registers(a[4 * step : 4 * step + 4]) for step in range(first, first + steps_per_group)]
        wgmma_fence()
        for step, fragment in enumerate(fragments, first):
            b = make_wgmma_descriptor_in_cluster(memory.SMEM_START + b_offset + 32 * step)
            acc = wgmma_async(acc, fragment, b, accumulate=step > 0 or not zero_init, dtype=dtype)
        wgmma_commit()
        wgmma_wait(1)
    return acc


class SwapAbSm90QkMma(SwapAbQkMma):
    def compute_scores_fp16(self) -> list[Float32]:
        cta = self.cta
        rows = [self._get_matrix_row(first_chunk) for first_chunk in (0, 2)]
        # Each matrix repeats two rows of the scale table, so that every lane of a key receives both.
        table = self._metadata + (cta.lane & 1) * SCALE_TABLE_STRIDE + 2 * (self._first_key + (cta.lane & 8))

        def load_group(group: int) -> list[Int32]:
            segments = [group, group + 1] if group == ROPE_GROUP else [group]
            return [x for segment in segments for row in rows for x in memory.ldmatrix(row + segment * SEGMENT_BYTES)]

        acc_s, next_words = [Float32(0)] * (cta.config.heads // 2), load_group(0)
        for group in range(NUM_GROUPS):
            words, next_words = next_words, load_group(group + 1) if group < ROPE_GROUP else []
            if group % 2 == 0:
                pairs = memory.ldmatrix(table + group * SCALE_TABLE_STRIDE, 2, transpose=True)
            if group < ROPE_GROUP:
                multipliers = [broadcast_half(e4m3.convert_multipliers_to_fp16(pair), group % 2) for pair in pairs]
                words = [
                    e4m3.dequantize_to_fp16(words[i + key], half, multipliers[key])
                    for i in range(0, 8, 2)
                    for half in (0, 1)
                    for key in (0, 1)
                ]
            elif cta.config.has_row_scales:
                acc_s = fence_registers(self.apply_row_scales(wgmma_wait(0, acc_s)))
            q_offset = cta.layout.q + group * cta.config.heads * SWIZZLE_BYTES
            acc_s = _issue_wgmma(
                cta, acc_s, words, q_offset, "f16" if group < ROPE_GROUP else "bf16", zero_init=group == 0
            )
        scale_and_mask = self.make_fp16_epilogue(pair >> 16 for pair in pairs)
        return scale_and_mask(wgmma_wait(0, acc_s))


class SwapAbSm90PvMma:
    """Adds a block's V^T P^T to `acc_blocks`, one for each of a warpgroup's four groups.

    Warp w has channels 16w to 16w + 15 of each group, and lane 4g + t's rows g and g + 8 are channels 2g and 2g + 1.
    """

    def __init__(self, cta: SwapAbContext, acc_blocks: Sequence[RegisterArray], stage: Int32, metadata: Int32) -> None:
        self.cta, self._acc_blocks, first_group = cta, acc_blocks, cta.warp & 4
        self._has_rope = cta.warp >= 4
        self._values = stage + get_stage_offset(cta.lane, cta.warp & 3) + first_group * SEGMENT_BYTES
        self._table = metadata + first_group * SCALE_TABLE_STRIDE + 16 * (cta.lane >> 3)
        offset = (cta.warp & 3) * 32 + (cta.lane >> 2) * 4
        self._rope = (
            stage
            + get_stage_offset(2 * (cta.lane & 3), (offset >> 4) & 3)
            + (ROPE_GROUP * SEGMENT_BYTES + (offset & 0x4F))
        )

    def accumulate_tiles(
        self, tiles: Sequence[Any], large: bool, wait_for_probs: Callable[[], None], release_stage: Callable[[], None]
    ) -> None:
        """`large` permits scales above 2^7. The callbacks run before the first MMA and after the last stage read."""
        cta, tile_bytes = self.cta, self.cta.config.heads * SWIZZLE_BYTES
        steps = [(tile, group) for tile in tiles for group in range(4)]
        loaded = [self._load_nope(*steps[0])]
        for i, (tile, group) in enumerate(steps):
            loaded += [self._load_nope(*step) for step in steps[i + 1 :][:1]]
            a = self._make_last_operand(tile, loaded[i], large) if group == 3 else _dequantize_values(loaded[i], large)
            if i == 0:
                a = fence_registers(a)
                wait_for_probs()
                acc_o = [registers.get() for registers in self._acc_blocks]
            probs = cta.layout.probs + tile * tile_bytes
            if group == 3 and cta.config.has_row_scales:
                probs += select(self._has_rope, 2 * tile_bytes, 0)
            if i == len(steps) - 1:
                release_stage()
            acc_o[group] = _issue_wgmma(cta, acc_o[group], a, probs)
        results = wgmma_wait(0, [x for values in acc_o for x in values])
        for i, registers in enumerate(self._acc_blocks):
            registers.set(results[i * len(registers) : (i + 1) * len(registers)])

    def _load_nope(self, tile: Any, group: int) -> WordPairs:
        """For every eight keys, two channels of two keys, and the scale multipliers of those keys."""
        loaded: WordPairs = []
        for key in (tile * TILE_N, tile * TILE_N + 32):
            words = memory.ldmatrix(self._values + (group * SEGMENT_BYTES + key * VALUE_BYTES), transpose=True)
            loaded += zip(words, memory.ldmatrix(self._table + (group * SCALE_TABLE_STRIDE + 2 * key)), strict=True)
        return loaded

    def _load_rope(self, tile: Any) -> list[Int32]:
        """For every eight keys, two channels of two adjacent keys, transposed."""
        addresses = [self._rope + (tile * TILE_N + key) * VALUE_BYTES for key in range(0, TILE_N, 8)]
        loaded = [(memory.load_shared(x)[0], memory.load_shared(x + VALUE_BYTES)[0]) for x in addresses]
        return [permute_bytes(even, odd, selector) for even, odd in loaded for selector in (0x5410, 0x7632)]

    def _make_last_operand(self, tile: Any, loaded: WordPairs, large: bool) -> list[Int32]:
        """The second warpgroup's last group is RoPE."""
        a = RegisterArray([Int32(0)] * 16)
        if_else(self._has_rope, lambda: a.set(self._load_rope(tile)), lambda: a.set(_dequantize_values(loaded, large)))
        return a.get()


def _dequantize_values(loaded: WordPairs, large: bool) -> list[Int32]:
    return [
        e4m3.dequantize_to_bf16(word, selector, pair, large) for word, pair in loaded for selector in e4m3.ALTERNATE
    ]


class SwapAbSm90Consumer(SwapAbConsumer):
    def __init__(self, cta: SwapAbContext) -> None:
        self.acc_o = SwapAbAccumulator(cta)
        self.softmax = SwapAbSoftmax(cta, self.acc_o.rescale_columns)
        super().__init__(cta)

    def process_block(self) -> None:
        cta, block, block_idx = self.cta, self.block, self.block_idx.value
        stage, metadata = cta.get_stage_address(block), cta.get_metadata_address(block_idx)
        needs_bf16_path, qk_mma = block.has_flag(NEEDS_BF16_PATH), SwapAbSm90QkMma(cta, stage, metadata)
        scores = qk_mma.compute_scores(block, needs_bf16_path, qk_mma.compute_scores_fp16)
        column_sums = self.softmax.store_probs(scores, block, qk_mma.apply_row_scales)
        commit_probs = partial(self.softmax.commit_probs, column_sums, block)
        release_stage = partial(self.release_block, block, block_idx)
        pv_mma = SwapAbSm90PvMma(cta, self.acc_o.blocks, stage, metadata)

        def run_slow_path() -> None:
            commit_probs()
            with for_range(0, select(block.has_flag(TWO_TILES), 2, 1)) as tile:
                pv_mma.accumulate_tiles([tile], True, lambda: None, lambda: None)
            release_stage()

        def run_fast_path() -> None:
            bodies = (
                partial(pv_mma.accumulate_tiles, tiles, False, commit_probs, release_stage) for tiles in ([0, 1], [0])
            )
            if_else(block.has_flag(TWO_TILES), *bodies)

        if_else(needs_bf16_path, run_slow_path, run_fast_path)
        self.block_idx.value = block_idx + 1


class SwapAbSm90Kernel(SwapAbKernel):
    def dispatch_warps(self, cta: SwapAbContext) -> None:
        self.run_prologue(cta)
        if_else(
            cta.warp < NUM_CONSUMER_WARPS,
            lambda: SwapAbSm90Consumer(cta).run_mainloop(),
            partial(run_producer_warps, cta),
        )


def build(config: SwapAbConfig) -> tuple[SwapAbKernel, tuple[Any, ...]]:
    return SwapAbSm90Kernel(config), make_signature(config)
