"""What the warp roles of a swap-AB CTA share: the shared-memory layout, the KV pipeline and each block's metadata."""

from enum import IntEnum
from typing import Any, NamedTuple

from cutlass import Boolean, Int32

from dsv4.formats.kv_cache import VALUE_BYTES
from dsv4.kernels.attention.sparse.config import BLOCK_N, MAX_SPLITS, NUM_GROUPS, SWIZZLE_BYTES
from dsv4.kernels.attention.sparse.cta_context import CtaContext
from dsv4.kernels.attention.sparse.params import SparseParams
from dsv4.kernels.attention.sparse.swap_ab.config import NUM_CONSUMER_WARPS, SwapAbConfig
from dsv4.kernels.common.control_flow import select
from dsv4.kernels.common.pipeline import PipelineState
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.smem_allocator import MBARRIER_BYTES, SmemAllocator

NUM_CONSUMER_THREADS = 32 * NUM_CONSUMER_WARPS
NUM_PRODUCER_THREADS = 128
NUM_STAGES = 2
STAGE_BYTES = BLOCK_N * VALUE_BYTES
SCALE_TABLE_STRIDE = 2 * BLOCK_N + 16
"""The bytes of one group's scale multipliers, padded so that adjacent groups are in different banks."""
TMEM_STAGE_CONTROL_BYTES = 24
"""Two mbarriers and a command, for each stage of the TMEM pipeline."""

FIRST, LAST, TWO_TILES, SECOND_STAGE, NEEDS_BF16_PATH, HAS_NEXT, CONSECUTIVE, IS_PARTIAL = (
    1 << bit for bit in range(8)
)
PEER_SPLITS_SHIFT = 8


class SwapAbBarrier(IntEnum):
    """The named barriers after `CTA_BARRIER`."""

    PRODUCERS, CONSUMERS, SPECULATED_ROWS, ROW_SUMS, OUTPUT_SCALES = range(1, 6)


class BlockInfo(NamedTuple):
    """Describes a KV block. A negative `token` means that the CTA has no work.

    FIRST and LAST mark this CTA's first and last block of the token. HAS_NEXT means that another token follows:
    `token + 1` with CONSECUTIVE, and otherwise `token + num_cta_sets`. With IS_PARTIAL another CTA reduces the token;
    without it, the bits from PEER_SPLITS_SHIFT up count the partial results that this CTA reduces.
    """

    token: Int32
    flags: Int32

    @property
    def num_peer_splits(self) -> Int32:
        return self.flags >> PEER_SPLITS_SHIFT

    def get_next_token(self, params: SparseParams) -> Int32:
        return self.token + select(self.has_flag(CONSECUTIVE), 1, params.num_cta_sets)

    def has_flag(self, flag: int) -> Boolean:
        return (self.flags & flag) != 0


class SwapAbSmemLayout:
    """Byte offsets in shared memory."""

    def __init__(self, config: SwapAbConfig) -> None:
        smem, heads = SmemAllocator(), config.heads
        self.stages = smem.allocate_bytes(NUM_STAGES * STAGE_BYTES)
        self.q = smem.allocate_bytes(NUM_GROUPS * heads * SWIZZLE_BYTES)
        # With row scales, the RoPE group needs a second copy of the probabilities, without the scale.
        self.probs = smem.allocate_bytes(2 * heads * SWIZZLE_BYTES * (2 if config.has_row_scales else 1))

        # A block's metadata: a BF16 scale multiplier for each group and key, each key's FP32 scale, and `BlockInfo`.
        self.row_scales_offset = NUM_GROUPS * SCALE_TABLE_STRIDE
        self.block_info_offset = self.row_scales_offset + (4 * BLOCK_N if config.has_row_scales else 0)
        self.metadata_bytes, self.metadata_count = self.block_info_offset + 32, 1 if config.is_wide else NUM_STAGES
        self.metadata = smem.allocate_bytes(self.metadata_count * self.metadata_bytes)

        self.row_max = smem.allocate_bytes(4 * heads)
        self.output_scales = self.sinks = smem.allocate_bytes(4 * heads)  # In a cluster; in a persistent CTA.
        self.scheduler = smem.allocate_bytes(40)
        self.speculation_full = smem.allocate_mbarriers()
        self.full, self.empty = smem.allocate_mbarriers(NUM_STAGES), smem.allocate_mbarriers(NUM_STAGES)
        self.peers_ready, self.states_full, self.partials_full = (smem.allocate_mbarriers() for _ in range(3))
        smem.allocate_bytes(0, alignment=16)

        # Each warp's row sums, then each peer's softmax states. A wide CTA aliases them with a buffer that is dead.
        row_sums_bytes = NUM_CONSUMER_WARPS * heads * 4
        if config.is_wide:
            self.row_sums = self.q if config.clustered else self.probs
        else:
            self.row_sums = smem.allocate_bytes(row_sums_bytes + (MAX_SPLITS * heads * 8 if config.clustered else 0))
        self.peer_states = self.row_sums + row_sums_bytes
        # The peers' partial results fill the stages downward from here. A cluster's last block is in the first stage,
        # so the second is free earlier.
        self.partials_end = self.stages + NUM_STAGES * STAGE_BYTES
        self.speculated_rows = self.probs  # Used only before the first block.
        if config.use_tcgen05:
            self.num_tmem_stages = 3 if config.is_wide else 4
            self.tmem_control = smem.allocate_bytes(TMEM_STAGE_CONTROL_BYTES * self.num_tmem_stages)
            self.tmem_base = smem.allocate_bytes(8)
        self.size = smem.size


class SwapAbContext(CtaContext):
    """The KV pipeline's state is derived from `block_idx`, the number of blocks that the CTA has processed before."""

    config: SwapAbConfig

    def __init__(self, config: SwapAbConfig, params: SparseParams) -> None:
        self.layout = SwapAbSmemLayout(config)
        super().__init__(config, params, memory.get_smem_base() if config.clustered else Int32(memory.SMEM_START))

    def get_stage_address(self, block: BlockInfo) -> Int32:
        return self.smem_base + self.layout.stages + select(block.has_flag(SECOND_STAGE), STAGE_BYTES, 0)

    def get_metadata_address(self, block_idx: Int32) -> Int32:
        layout = self.layout
        return self.smem_base + layout.metadata + (block_idx & (layout.metadata_count - 1)) * layout.metadata_bytes

    def get_mbarrier(self, mbarriers: int, block_idx: Int32) -> Int32:
        """`mbarriers` is `layout.full` or `layout.empty`."""
        return self.smem_base + mbarriers + MBARRIER_BYTES * PipelineState.from_count(block_idx, NUM_STAGES).stage_idx

    def _wait_mbarrier(self, mbarriers: int, block_idx: Int32) -> None:
        sync.mbarrier_wait(
            self.get_mbarrier(mbarriers, block_idx), PipelineState.from_count(block_idx, NUM_STAGES).phase
        )

    def _arrive_per_warp(self, mbarriers: int, block_idx: Int32, predicate: Any) -> None:
        sync.sync_warp()
        sync.mbarrier_arrive(self.get_mbarrier(mbarriers, block_idx), predicate=(self.lane == 0) & predicate)

    def wait_for_release(self, block_idx: Int32) -> None:
        """Wait until the consumers have released block `block_idx`. Blocks -1 and -2 count as released."""
        self._wait_mbarrier(self.layout.empty, block_idx)

    def producer_commit(self, block_idx: Int32) -> None:
        self._arrive_per_warp(self.layout.full, block_idx, True)

    def consumer_wait(self, block_idx: Int32) -> None:
        self._wait_mbarrier(self.layout.full, block_idx)

    def consumer_release(self, block_idx: Int32, predicate: Any = True) -> None:
        self._arrive_per_warp(self.layout.empty, block_idx, predicate)

    def sync_consumers(self) -> None:
        sync.barrier_sync(SwapAbBarrier.CONSUMERS, NUM_CONSUMER_THREADS)
