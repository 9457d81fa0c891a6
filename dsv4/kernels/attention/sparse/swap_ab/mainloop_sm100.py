"""The swap-AB kernel on Blackwell. It has been emulated and race-checked, but has never run on a GPU.

The producer, the tile scheduler, the softmax and both split-KV reductions are the same as in `mainloop_sm90`. A CTA
computes 16, 32 or 64 heads, which are the N dimension of both GEMMs. Dequantized rows go from registers to TMEM, where
they are the A operand, so shared memory holds only quantized rows. Both accumulators are in TMEM.

    Role        Warps   For each block of 128 keys
    producer    8-11    loads indices, copies rows into one of two stages, stores the metadata
    consumers   0-7     dequantize K into four TMEM stages and V^T into one; softmax; dequantize V^T into three more
    MMA warp    15      eight MMAs for each TMEM stage; warps 12-14 only release their registers

    mbarrier             Completed by
    TMEM stage full      every consumer warp, after its stores; the first stage of V also signals that P is ready
    TMEM stage empty     the stage's MMAs; the last committed stage also signals that the accumulator is ready

TMEM holds four stages of 64 columns (three at 64 heads), then one score column and four output columns for each head.
A thread has 128 registers; at 64 heads a consumer has 208, a producer 64 and the others 32.
docs/blackwell-attention.md has the cycle budget.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from dsv4.formats.kv_cache import VALUE_BYTES
from dsv4.kernels.attention.sparse.config import BLOCK_N, ROPE_GROUP, SWIZZLE_BYTES, TILE_N
from dsv4.kernels.attention.sparse.kv_rows import SEGMENT_BYTES, get_stage_offset
from dsv4.kernels.attention.sparse.params import make_signature
from dsv4.kernels.attention.sparse.swap_ab.config import NUM_CONSUMER_WARPS, SwapAbConfig
from dsv4.kernels.attention.sparse.swap_ab.consumer import SwapAbAccumulator, SwapAbConsumer, SwapAbQkMma
from dsv4.kernels.attention.sparse.swap_ab.cta_context import (
    FIRST,
    NEEDS_BF16_PATH,
    NUM_CONSUMER_THREADS,
    NUM_PRODUCER_THREADS,
    SCALE_TABLE_STRIDE,
    TMEM_STAGE_CONTROL_BYTES,
    TWO_TILES,
    BlockInfo,
    SwapAbContext,
)
from dsv4.kernels.attention.sparse.swap_ab.kernel import SwapAbKernel, run_producer_warps
from dsv4.kernels.attention.sparse.swap_ab.softmax import SwapAbSoftmax
from dsv4.kernels.common.control_flow import Register, for_range, if_else, if_then, select, while_loop
from dsv4.kernels.common.pipeline import Pipeline, PipelineLayout
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import permute_bytes
from dsv4.kernels.common.ptx.convert import broadcast_half
from dsv4.kernels.common.ptx.tcgen05 import (
    TMEM_COLUMNS,
    make_tcgen05_descriptor,
    tcgen05_commit,
    tcgen05_fence_after_sync,
    tcgen05_fence_before_sync,
    tcgen05_mma,
    tmem_alloc,
    tmem_dealloc,
    tmem_load_16x256b,
    tmem_load_32x32b,
    tmem_store_32x32b,
    wait_tmem_load,
    wait_tmem_store,
)
from dsv4.kernels.common.ptx.warp import make_warp_uniform, shuffle_idx
from dsv4.kernels.kv_formats import e4m3

FIRST_SPARE_WARP = (NUM_CONSUMER_THREADS + NUM_PRODUCER_THREADS) // 32
MMA_WARP = FIRST_SPARE_WARP + 3
"""It shares a warp scheduler with the consumer that has the least work: the one with the RoPE values."""

TMEM_LANE = 1 << 16
"""The address increment between TMEM lanes."""
STAGE_COLUMNS = 64
STEPS_PER_GEMM = 4
"""The TMEM stages of one GEMM of a block. Each holds two groups of 128 keys, or all channels of 32 keys."""
KEYS_PER_PV_STEP = BLOCK_N // STEPS_PER_GEMM
NUM_OUTPUT_BLOCKS = 4
"""Of 128 channels each: see `SwapAbTmemAccumulator`."""
MMA_K_COLUMNS, MMA_K_BYTES = 8, 32
"""The 16 values of each row of A and of B that one instruction reads."""

IS_PV, ZERO_INIT, STOP = (STEPS_PER_GEMM << bit for bit in range(3))
"""A TMEM stage's command is its step and these flags. Without IS_PV the stage is for QK."""
FULL_OFFSET, EMPTY_OFFSET, COMMAND_OFFSET = range(0, TMEM_STAGE_CONTROL_BYTES, 8)


def _get_warp_lanes(cta: SwapAbContext) -> Int32:
    """The address of the 32 TMEM lanes that this warp can access."""
    return (cta.warp & 3) * (32 * TMEM_LANE)


class SwapAbTmemLayout:
    """Addresses in lane 0. With row scales, RoPE has separate MMAs, whose accumulators follow the others."""

    def __init__(self, cta: SwapAbContext) -> None:
        heads, has_rope_acc = cta.config.heads, cta.config.has_row_scales
        acc_s = STAGE_COLUMNS * cta.layout.num_tmem_stages
        acc_o = acc_s + heads * (1 + has_rope_acc)
        assert acc_o + heads * (NUM_OUTPUT_BLOCKS + 2 * has_rope_acc) <= TMEM_COLUMNS
        tcgen05_fence_after_sync()
        self.base = make_warp_uniform(memory.load_shared(cta.smem_base + cta.layout.tmem_base)[0])
        self.acc_s, self.acc_o = self.base + acc_s, self.base + acc_o


class SwapAbTmemPipeline(Pipeline):
    """The pipeline of A operands from the consumer warps to the MMA warp. Each stage also has a command."""

    def __init__(self, cta: SwapAbContext) -> None:
        self.cta, self.tmem = cta, SwapAbTmemLayout(cta)
        layout = PipelineLayout(
            0, 0, cta.layout.num_tmem_stages, cta.layout.tmem_control, mbarrier_stride=TMEM_STAGE_CONTROL_BYTES
        )
        super().__init__(layout, cta.smem_base)

    @property
    def stage_column(self) -> Int32:
        return self.tmem.base + self.state.stage_idx * STAGE_COLUMNS

    def producer_acquire(self) -> None:
        super().producer_acquire()
        tcgen05_fence_after_sync()

    def store_operand(self, words: list[Int32]) -> None:
        """Acquire the next stage. Each warpgroup fills half of its columns."""
        self.producer_acquire()
        tmem_store_32x32b(
            self.stage_column + _get_warp_lanes(self.cta) + (self.cta.warp >> 2) * (STAGE_COLUMNS // 2), words
        )

    def commit_command(self, command: Any) -> None:
        """Commit the stage. This also orders the warp's other TMEM accesses before the stage's MMAs."""
        cta, full_mbarrier = self.cta, self.full_mbarrier
        memory.store_shared(full_mbarrier + COMMAND_OFFSET, [Int32(command)], predicate=(cta.warp | cta.lane) == 0)
        wait_tmem_store()
        tcgen05_fence_before_sync()
        sync.sync_warp()
        sync.mbarrier_arrive(full_mbarrier, predicate=cta.lane == 0)
        self.advance_stage()

    def wait_for_mmas(self) -> None:
        """Wait for the MMAs of all committed stages."""
        stage_idx, phase = self.state
        previous_idx = select(stage_idx == 0, self.cta.layout.num_tmem_stages, stage_idx) - 1
        previous_phase = phase ^ Int32(stage_idx == 0)
        sync.mbarrier_wait(self.get_empty_mbarrier(previous_idx), previous_phase)
        tcgen05_fence_after_sync()

    def wait_for_command(self) -> Int32:
        """In the MMA warp, wait for the next stage and return its command."""
        full_mbarrier = self.full_mbarrier
        self.consumer_wait()
        tcgen05_fence_after_sync()
        return make_warp_uniform(memory.load_shared(full_mbarrier + COMMAND_OFFSET)[0])


class SwapAbKeyOperand:
    """A thread dequantizes one key, and the two warpgroups take alternate groups.

    A warp's TMEM lanes are 16 keys of each tile, so that warp w later finds the scores of keys 16w to 16w + 15 there.
    """

    def __init__(self, cta: SwapAbContext, stage: Int32, metadata: Int32) -> None:
        key, first_group = (cta.lane >> 4) * TILE_N + (cta.warp & 3) * 16 + (cta.lane & 15), cta.warp >> 2
        self._chunks = [stage + get_stage_offset(key, chunk) + first_group * SEGMENT_BYTES for chunk in range(4)]
        self._table = metadata + first_group * SCALE_TABLE_STRIDE + 2 * key

    def load_nope(self, step: int) -> list[Int32]:
        """In FP16, in the same channel order as Q."""
        bf16_multiplier = memory.load_shared_u16(self._table + step * (2 * SCALE_TABLE_STRIDE))
        multiplier = broadcast_half(e4m3.convert_multipliers_to_fp16(bf16_multiplier), 0)
        chunks = [memory.load_shared(chunk + step * (2 * SEGMENT_BYTES), 4) for chunk in self._chunks]
        return [
            e4m3.dequantize_to_fp16(word, half, multiplier) for chunk in chunks for half in range(2) for word in chunk
        ]

    def load_rope(self) -> list[Int32]:
        """The last group of the second warpgroup."""
        offsets = (ROPE_GROUP - 1) * SEGMENT_BYTES, ROPE_GROUP * SEGMENT_BYTES
        return [x for offset in offsets for chunk in self._chunks for x in memory.load_shared(chunk + offset, 4)]


class SwapAbValueOperand:
    """Warp w dequantizes group w, and lane 4g + t its channels 16t + 2g and 16t + 2g + 1.

    A step returns 16 pairs of keys for the even channel, then 16 for the odd channel.
    """

    def __init__(self, cta: SwapAbContext, stage: Int32, metadata: Int32) -> None:
        # A transposed matrix gives lane 4g + t column g of rows 2t and 2t + 1, so those rows are chunk t of two keys.
        key = (cta.lane >> 3) * 2 + (cta.lane & 1)
        self._values = stage + get_stage_offset(key, (cta.lane >> 1) & 3) + cta.warp * SEGMENT_BYTES
        self._table = metadata + cta.warp * SCALE_TABLE_STRIDE
        offset = (cta.lane & 3) * 32 + (cta.lane & 28)
        self._rope = [stage + get_stage_offset(key, (offset >> 4) & 3) + (offset & 0x4F) for key in range(0, 8, 2)]

    def load_nope(self, step: Int32 | int, large: bool) -> list[Int32]:
        """In BF16. `large` permits scales above 2^7."""
        values, table = (
            self._values + step * (KEYS_PER_PV_STEP * VALUE_BYTES),
            self._table + step * (2 * KEYS_PER_PV_STEP),
        )
        loaded: list[tuple[Int32, Int32]] = []
        for key in range(0, KEYS_PER_PV_STEP, 8):
            words = memory.ldmatrix(values + key * VALUE_BYTES, transpose=True)
            loaded += zip(words, memory.load_shared(table + 2 * key, 4), strict=True)
        return [
            e4m3.dequantize_to_bf16(word, selector, pair, large) for selector in e4m3.ALTERNATE for word, pair in loaded
        ]

    def load_rope(self, step: Int32 | int) -> list[Int32]:
        starts = [
            address + step * (KEYS_PER_PV_STEP * VALUE_BYTES) + ROPE_GROUP * SEGMENT_BYTES for address in self._rope
        ]
        even_rows = [start + key * VALUE_BYTES for key in range(0, KEYS_PER_PV_STEP, 8) for start in starts]
        loaded = [(memory.load_shared(x)[0], memory.load_shared(x + VALUE_BYTES)[0]) for x in even_rows]
        return [permute_bytes(even, odd, selector) for selector in (0x5410, 0x7632) for even, odd in loaded]


class SwapAbTmemAccumulator(SwapAbAccumulator):
    """The output accumulator in TMEM, and its conversion into register fragments.

    TMEM block 2h + i holds the channels of parity i in groups 4h to 4h + 3, one group in every 32 lanes. So a consumer
    warp owns the output of the group that it dequantizes, and its TMEM lane 4g + t holds channel 16t + 2g + i. After
    `load_from_tmem`, register block j holds the warp's TMEM lanes 8j to 8j + 7, for both parities.
    """

    first_rope_warp, rope_blocks = ROPE_GROUP, range(4)

    def __init__(self, cta: SwapAbContext, tmem: SwapAbTmemLayout) -> None:
        super().__init__(cta)
        self._tmem = tmem

    def get_channel_pair(self, block_idx: int) -> Int32:
        return 32 * self.cta.warp + 2 * (self.cta.lane & 12) + 2 * block_idx + (self.cta.lane >> 4)

    def _get_even_block_address(self) -> Int32:
        cta = self.cta
        pair_idx = select(cta.warp == ROPE_GROUP, 2, cta.warp >> 2) if cta.config.has_row_scales else cta.warp >> 2
        return self._tmem.acc_o + _get_warp_lanes(cta) + pair_idx * (2 * cta.config.heads)

    def rescale_in_tmem(self, factors: Sequence[Float32]) -> None:
        """No MMA may be in flight."""
        heads, start = self.cta.config.heads, self._get_even_block_address()
        for first in range(0, heads, 16):
            head_factors = [shuffle_idx(factors[h // 8 * 2 + h % 2], h // 2 % 4) for h in range(first, first + 16)]
            addresses = [start + first, start + first + heads]
            loaded = wait_tmem_load(*(tmem_load_32x32b(x, 16) for x in addresses))
            for address, values in zip(addresses, loaded, strict=True):
                tmem_store_32x32b(address, [x * factor for x, factor in zip(values, head_factors, strict=True)])

    def load_from_tmem(self) -> None:
        heads, start = self.cta.config.heads, self._get_even_block_address()
        for half in range(2):
            parities = wait_tmem_load(
                *(tmem_load_16x256b(start + (16 * half * TMEM_LANE + i * heads), heads) for i in range(2))
            )
            for row in range(2):
                offsets = range(2 * row, heads // 2, 4)
                self.blocks[2 * half + row].set([x for i in offsets for values in parities for x in values[i : i + 2]])

    def iterate_fragments(
        self, scales: Sequence[Float32], fp32: bool = False
    ) -> Iterator[tuple[int, Int32, list[Any]]]:
        """Row 4a + b of block j holds pair 2j + a of channel tile b. Transpose it to row 2j + a of fragment b."""
        lane, fragments = self.cta.lane, list(super().iterate_fragments(scales, fp32))
        source_lanes = [(lane & 4) * 4 + ((lane >> 3) ^ i) * 4 + (lane & 3) for i in range(4)]
        for first in range(0, len(fragments), 4):
            batch, transposed = fragments[first : first + 4], []
            for word_idx in range(4 if fp32 else 2):
                sent = _permute_xor([words[word_idx] for _, _, words in batch], lane >> 2)
                transposed.append(
                    _permute_xor([shuffle_idx(*x) for x in zip(sent, source_lanes, strict=True)], lane >> 3)
                )
            for (first_head, channel_tile, _), *words in zip(batch, *transposed, strict=True):
                yield first_head, channel_tile, words


def _permute_xor(words: list[Any], mask: Int32) -> list[Any]:
    """Move word i to index i ^ (mask & 3)."""
    for bit in (1, 2):
        words = [select((mask & bit) != 0, words[i ^ bit], words[i]) for i in range(4)]
    return words


class SwapAbSm100Consumer(SwapAbConsumer):
    """Dequantizes rows into the TMEM pipeline, and computes the softmax."""

    acc_o: SwapAbTmemAccumulator

    def __init__(self, cta: SwapAbContext) -> None:
        super().__init__(cta)
        self.pipeline = SwapAbTmemPipeline(cta)
        self.acc_o = SwapAbTmemAccumulator(cta, self.pipeline.tmem)
        self.softmax = SwapAbSoftmax(cta, self.acc_o.rescale_in_tmem)

    def run_mainloop(self) -> None:
        super().run_mainloop()
        self.pipeline.producer_acquire()
        self.pipeline.commit_command(STOP)

    def load_accumulator(self) -> None:
        self.pipeline.wait_for_mmas()
        self.acc_o.load_from_tmem()

    def process_block(self) -> None:
        cta, block, block_idx = self.cta.rematerialize_lane(), self.block, self.block_idx.value
        stage, metadata = cta.get_stage_address(block), cta.get_metadata_address(block_idx)
        needs_bf16_path = block.has_flag(NEEDS_BF16_PATH)
        with if_then(~needs_bf16_path):
            self._commit_keys(SwapAbKeyOperand(cta, stage, metadata))
        # The first values are dequantized while the QK MMAs finish, and committed together with the probabilities.
        values = SwapAbValueOperand(cta, stage, metadata)
        self._store_values(values, 0, block)
        self.pipeline.wait_for_mmas()
        qk_mma = SwapAbQkMma(cta, stage, metadata)
        scores = qk_mma.compute_scores(block, needs_bf16_path, partial(self._load_scores, qk_mma))
        self.softmax.commit_probs(self.softmax.store_probs(scores, block, qk_mma.apply_row_scales), block)
        self.pipeline.commit_command(select(block.has_flag(FIRST), IS_PV | ZERO_INIT, IS_PV))
        with for_range(1, select(block.has_flag(TWO_TILES), STEPS_PER_GEMM, STEPS_PER_GEMM // 2)) as step:
            self._store_values(values, step, block)
            self.pipeline.commit_command(IS_PV + step)
        self.release_block(block, block_idx)
        self.block_idx.value = block_idx + 1

    def _commit_keys(self, keys: SwapAbKeyOperand) -> None:
        def store_nope(step: int) -> None:
            self.pipeline.store_operand(keys.load_nope(step))

        for step in range(STEPS_PER_GEMM):
            if step < STEPS_PER_GEMM - 1:
                store_nope(step)
            else:
                if_else(
                    self.cta.warp < 4, partial(store_nope, step), lambda: self.pipeline.store_operand(keys.load_rope())
                )
            self.pipeline.commit_command(step or ZERO_INIT)

    def _store_values(self, values: SwapAbValueOperand, step: Int32 | int, block: BlockInfo) -> None:
        def store_nope(large: bool) -> None:
            self.pipeline.store_operand(values.load_nope(step, large))

        if_else(
            self.cta.warp == ROPE_GROUP,
            lambda: self.pipeline.store_operand(values.load_rope(step)),
            lambda: if_else(block.has_flag(NEEDS_BF16_PATH), partial(store_nope, True), partial(store_nope, False)),
        )

    def _load_scores(self, qk_mma: SwapAbQkMma) -> list[Float32]:
        cta, heads = self.cta, self.cta.config.heads
        start = self.pipeline.tmem.acc_s + _get_warp_lanes(cta) + (cta.warp >> 2) * (16 * TMEM_LANE)
        acc_s, *acc_rope = wait_tmem_load(
            *(tmem_load_16x256b(start + i * heads, heads) for i in range(1 + cta.config.has_row_scales))
        )
        if acc_rope:
            acc_s = [a + b for a, b in zip(qk_mma.apply_row_scales(acc_s), *acc_rope, strict=True)]
        return qk_mma.make_fp16_epilogue(qk_mma.load_multipliers(ROPE_GROUP))(acc_s)


class SwapAbMmaWarp:
    """Issues the tcgen05 MMAs of each TMEM stage. A is the stage, and B is Q or P in shared memory."""

    def __init__(self, cta: SwapAbContext) -> None:
        self.cta, self.pipeline = cta, SwapAbTmemPipeline(cta)

    def run_mainloop(self) -> None:
        next_command = Register(Int32(0))

        def wait_for_work() -> Boolean:
            next_command.value = self.pipeline.wait_for_command()
            return next_command.value < STOP

        with while_loop(wait_for_work):
            command = next_command.value
            step, accumulate = command & (STEPS_PER_GEMM - 1), (command & ZERO_INIT) == 0
            with cute.arch.elect_one():
                if_else(
                    (command & IS_PV) != 0,
                    partial(self._issue_pv, step, accumulate),
                    partial(self._issue_qk, step, accumulate),
                )
                tcgen05_commit(self.pipeline.empty_mbarrier)
            self.pipeline.advance_stage()
        tmem_dealloc(self.pipeline.tmem.base, TMEM_COLUMNS)

    def _issue_mmas(
        self, acc: Int32, a_column: int, b_offset: Int32, k_steps: int, dtype: str, accumulate: Any
    ) -> None:
        heads, descriptor = self.cta.config.heads, make_tcgen05_descriptor(b_offset + memory.SMEM_START)
        for i in range(k_steps):
            a = self.pipeline.stage_column + (a_column + i * MMA_K_COLUMNS)
            tcgen05_mma(acc, a, descriptor + (i * MMA_K_BYTES >> 4), heads, dtype, accumulate if i == 0 else True)

    def _issue_qk(self, step: Int32, accumulate: Boolean) -> None:
        heads, has_rope_acc, acc_s = self.cta.config.heads, self.cta.config.has_row_scales, self.pipeline.tmem.acc_s
        q_offset = self.cta.layout.q + step * (2 * heads * SWIZZLE_BYTES)
        self._issue_mmas(acc_s, 0, q_offset, 4, "f16", accumulate)
        second_group = STAGE_COLUMNS // 2, q_offset + heads * SWIZZLE_BYTES, 4
        if_else(
            step == STEPS_PER_GEMM - 1,
            partial(self._issue_mmas, acc_s + heads * has_rope_acc, *second_group, "bf16", not has_rope_acc),
            partial(self._issue_mmas, acc_s, *second_group, "f16", True),
        )

    def _issue_pv(self, step: Int32, accumulate: Boolean) -> None:
        heads, acc_o, columns = self.cta.config.heads, self.pipeline.tmem.acc_o, STAGE_COLUMNS // NUM_OUTPUT_BLOCKS
        probs = self.cta.layout.probs + (step >> 1) * (heads * SWIZZLE_BYTES) + (step & 1) * (SWIZZLE_BYTES // 2)
        for i in range(NUM_OUTPUT_BLOCKS):
            self._issue_mmas(acc_o + i * heads, i * columns, probs, 2, "bf16", accumulate)
        if self.cta.config.has_row_scales:  # Repeat the two blocks that hold RoPE, with the unscaled probabilities.
            for i in (2, 3):
                self._issue_mmas(
                    acc_o + (i + 2) * heads, i * columns, probs + 2 * heads * SWIZZLE_BYTES, 2, "bf16", accumulate
                )


class SwapAbSm100Kernel(SwapAbKernel):
    num_threads = NUM_CONSUMER_THREADS + NUM_PRODUCER_THREADS + 128

    def dispatch_warps(self, cta: SwapAbContext) -> None:
        with if_then(cta.warp == MMA_WARP):
            with if_then(cta.lane == 0):
                _init_tmem_pipeline(cta)
            sync.sync_warp()
            # The shared-memory size allows only one CTA per SM, so allocating all columns blocks no other CTA.
            tmem_alloc(cta.smem_base + cta.layout.tmem_base, TMEM_COLUMNS)
            tcgen05_fence_before_sync()
        self.run_prologue(cta)
        run_other_roles = partial(
            if_else, cta.warp < FIRST_SPARE_WARP, partial(_run_producer, cta), partial(_run_mma_warpgroup, cta)
        )
        if_else(cta.warp < NUM_CONSUMER_WARPS, partial(_run_consumer, cta), run_other_roles)


def _init_tmem_pipeline(cta: SwapAbContext) -> None:
    for stage_idx in range(cta.layout.num_tmem_stages):
        address = cta.smem_base + cta.layout.tmem_control + stage_idx * TMEM_STAGE_CONTROL_BYTES
        sync.mbarrier_init(address + FULL_OFFSET, NUM_CONSUMER_WARPS)
        sync.mbarrier_init(address + EMPTY_OFFSET, 1)
    sync.fence_mbarrier_init()


def _run_consumer(cta: SwapAbContext) -> None:
    if cta.config.is_wide:
        cute.arch.setmaxregister_increase(208)
    SwapAbSm100Consumer(cta.rematerialize_lane()).run_mainloop()


def _run_producer(cta: SwapAbContext) -> None:
    if cta.config.is_wide:
        cute.arch.setmaxregister_decrease(64)
    run_producer_warps(cta)


def _run_mma_warpgroup(cta: SwapAbContext) -> None:
    if cta.config.is_wide:
        cute.arch.setmaxregister_decrease(32)
    if cta.config.clustered:
        sync.cluster_wait()
    with if_then(cta.warp == MMA_WARP):
        SwapAbMmaWarp(cta).run_mainloop()


def build(config: SwapAbConfig) -> tuple[SwapAbKernel, tuple[Any, ...]]:
    return SwapAbSm100Kernel(config), make_signature(config)
