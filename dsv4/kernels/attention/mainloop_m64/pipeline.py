"""The pipeline between the producer and the consumer warpgroups, and the metadata of its stages.

A step is a block of queries or a tile of keys: eight groups of eight rows, by eight or nine chunks of 64 channels in
128-byte swizzled rows. It occupies one stage, which is two halves of four chunks, the RoPE chunk, and metadata. Halves
come from their own circular buffer, and are filled and released separately. A ninth chunk arrives with the second.

    mbarrier of a stage   Completed by
    STAGE_FULL[half]      the producer's copies
    P_FULL                each softmax warp, once the probabilities are in the RoPE chunk
    PV_ORDER              each softmax warp, when the PV MMA of the second half should start
    STAGE_EMPTY[half]     each PV warp of that half, or the warp that stores an output staged there
"""

from enum import IntEnum
from typing import Any

from cutlass import Boolean, Int32

from dsv4.kernels.attention.mainloop_m64.config import GROUPS_PER_TILE, ROWS_PER_GROUP, TILE_ROWS
from dsv4.kernels.common.control_flow import select
from dsv4.kernels.common.pipeline import Pipeline, PipelineLayout
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.warp import get_lane_idx
from dsv4.kernels.common.smem_allocator import SmemAllocator

SWIZZLE_ROW_BYTES = 128
CHUNK_BYTES = ROWS_PER_GROUP * SWIZZLE_ROW_BYTES
GROUP_HALF_BYTES = 4 * CHUNK_BYTES
"""The bytes of one row group in a half tile."""
HALF_TILE_BYTES = GROUPS_PER_TILE * GROUP_HALF_BYTES
NUM_STAGES = 3
SOFTMAX_STATES_BYTES = 8 * TILE_ROWS
CONSUMER_THREADS = 384

FLAG_QUERIES, FLAG_FIRST, FLAG_LAST, FLAG_MASKED, FLAG_ODD, FLAG_STOP = (1 << bit for bit in range(6))
"""A step's flags. FIRST and LAST mark the ends of a work tile's key range. Every other work tile is ODD."""

# Byte offsets in a stage's metadata. The producer writes the flags and a key mask for each query group. The softmax
# warpgroup forwards the flags, with each row's rescale factor, to the PV warpgroups.
STAGE_FULL = 0
STAGE_EMPTY = 16
P_FULL = 32
PV_ORDER = 40
FLAGS_OFFSET = 48
PV_FLAGS_OFFSET = 52
MASKS_OFFSET = 64
RESCALE_OFFSET = 128
_METADATA_BYTES = RESCALE_OFFSET + 4 * TILE_ROWS


class M64Barrier(IntEnum):
    """Named barriers. PV and COMBINE are each the first of two consecutive IDs."""

    ALL, SOFTMAX, PV, COMBINE = 0, 1, 2, 4


class M64SmemLayout:
    """Shared-memory addresses. The half tiles come first."""

    def __init__(self, num_half_buffers: int, num_chunks: int, q_chunks_in_regs: int) -> None:
        """`q_chunks_in_regs` query chunks stay in the softmax warpgroup's registers."""
        self.num_half_buffers, self.num_chunks, self.q_chunks_in_regs = num_half_buffers, num_chunks, q_chunks_in_regs
        self._smem = SmemAllocator(memory.SMEM_START)
        self._smem.allocate_bytes(num_half_buffers * HALF_TILE_BYTES)
        self.rope_buffers = self._smem.allocate_bytes((num_half_buffers + 1) // 2 * GROUPS_PER_TILE * CHUNK_BYTES)
        self.query_stride_bytes = (num_chunks - q_chunks_in_regs) * CHUNK_BYTES
        self.queries = self._smem.allocate_bytes(GROUPS_PER_TILE * self.query_stride_bytes)
        self.metadata = self._smem.allocate_bytes(NUM_STAGES * _METADATA_BYTES)
        self.softmax_states = self._smem.allocate_bytes(2 * SOFTMAX_STATES_BYTES)

    @property
    def size(self) -> int:
        return self._smem.size

    def _allocate_tcgen05_state(self) -> None:
        self.mma_mbarriers, self.tmem_base = self._smem.allocate_mbarriers(3), self._smem.allocate_bytes(8)
        """On Blackwell, an mbarrier for each consumer warpgroup's MMAs, and the location of the TMEM base address."""

    def init_stage(self, stage_idx: Int32, producer_count: int) -> None:
        arrival_counts = {STAGE_FULL: producer_count, STAGE_FULL + 8: producer_count}
        arrival_counts |= {STAGE_EMPTY: 4, STAGE_EMPTY + 8: 4, P_FULL: 4, PV_ORDER: 4}
        for offset, count in arrival_counts.items():
            sync.mbarrier_init(self.metadata + offset + stage_idx * _METADATA_BYTES, count)

    def get_softmax_states_address(self, flags: Int32) -> Int32:
        """The address of a finished work tile's `SoftmaxState` for each row."""
        return self.softmax_states + select(has_flag(flags, FLAG_ODD), SOFTMAX_STATES_BYTES, 0)


def has_flag(flags: Int32, flag: int) -> Boolean:
    return (flags & flag) != 0


def arrive_as_warp(mbarrier: Int32, predicate: Any = True) -> None:
    sync.sync_warp()
    sync.mbarrier_arrive(mbarrier, predicate=(get_lane_idx() == 0) & predicate)


class M64Pipeline:
    """One role's position in the pipeline. It starts at step `first_step`, from -3 to 0."""

    def __init__(self, layout: M64SmemLayout, first_step: int = 0) -> None:
        metadata_layout = PipelineLayout(
            layout.metadata, _METADATA_BYTES, NUM_STAGES, layout.metadata + STAGE_FULL, mbarrier_stride=_METADATA_BYTES
        )
        self._pipeline = Pipeline(
            metadata_layout, Int32(0), first_step % NUM_STAGES, int(first_step < 0), extra_state=[Int32(0)]
        )
        self._layout, (self._half_idx,) = layout, self._pipeline.extra_state

    def _get_buffer_idx(self, half_idx: Any) -> Int32:
        buffer_idx = self._half_idx.value + half_idx
        return select(
            buffer_idx >= self._layout.num_half_buffers, buffer_idx - self._layout.num_half_buffers, buffer_idx
        )

    def get_half_address(self, half_idx: Any) -> Int32:
        return memory.SMEM_START + self._get_buffer_idx(half_idx) * HALF_TILE_BYTES

    @property
    def rope(self) -> Int32:
        stage_idx, buffer_idx = self._pipeline.state.stage_idx, self._half_idx.value
        return self._layout.rope_buffers + (buffer_idx >> 1 if self._layout.num_half_buffers == 4 else stage_idx) * (
            GROUPS_PER_TILE * CHUNK_BYTES
        )

    def get_part_address(self, part_idx: int) -> tuple[Int32, int]:
        """The address and the row-group stride of half 0 or 1 or, for `part_idx` 2, of the RoPE chunk."""
        return (self.get_half_address(part_idx), GROUP_HALF_BYTES) if part_idx < 2 else (self.rope, CHUNK_BYTES)

    @property
    def metadata(self) -> Int32:
        return self._pipeline.stage_address

    def wait_mbarrier(self, mbarrier_offset: Any) -> None:
        sync.mbarrier_wait(self.metadata + mbarrier_offset, self._pipeline.state.phase)

    def advance_stage(self) -> None:
        self._pipeline.advance_stage()
        self._half_idx.value = self._get_buffer_idx(2)


class ProducerState:
    """The producer's position in the circular buffer of half tiles."""

    def __init__(self, layout: M64SmemLayout) -> None:
        self._num_half_buffers = layout.num_half_buffers
        self._release_pipeline = M64Pipeline(layout, -layout.num_half_buffers // 2)

    def producer_acquire(self, half_idx: int) -> None:
        """Wait until the consumers have released the buffer for `half_idx` of the next step."""
        self._release_pipeline.wait_mbarrier(STAGE_EMPTY + 8 * ((half_idx - self._num_half_buffers) % 2))
        if (half_idx - self._num_half_buffers) % 2:
            self._release_pipeline.advance_stage()


def get_k_offset(k_step: int) -> int:
    """The byte offset in a row group of channel 16 * `k_step`, before the swizzle."""
    return k_step // 4 * CHUNK_BYTES + k_step % 4 * 32


def get_matrix_offset(warp_idx: Int32, stride_bytes: int, lane_idx: Int32 | None = None) -> Int32:
    """This lane's ldmatrix or stmatrix offset in the first 16 channels of a warp's 16 rows.

    Row groups are `stride_bytes` apart. `get_matrix_address` advances the result along the channels.
    """
    lane = get_lane_idx() if lane_idx is None else lane_idx
    return (
        (2 * warp_idx + ((lane >> 3) & 1)) * stride_bytes
        + (lane & 7) * SWIZZLE_ROW_BYTES
        + (((lane >> 4) ^ (lane & 7)) << 4)
    )


def get_matrix_address(row_address: Int32, k_step: int) -> Int32:
    return (row_address ^ (k_step % 4 * 32)) + k_step // 4 * CHUNK_BYTES
