"""The shared-memory layout, its pipelines, and the work tile record that the scheduler publishes in it.

    Q stages | K stages | V stages | work tile records | mbarriers | TMEM base address

A Q, K or V tile is stored as chunks of 64 channels, each of 128-byte swizzled rows.
"""

from typing import NamedTuple

from cutlass import Int32, Int64, Uint32

from dsv4.kernels.attention.dense.config import DenseConfig
from dsv4.kernels.common.pipeline import PipelineLayout
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import ceil_div_u32, max_s32
from dsv4.kernels.common.ptx.warp import make_warp_uniform
from dsv4.kernels.common.smem_allocator import SmemAllocator

ROW_BYTES = 128
_WORK_TILE_BYTES = 64
_WORK_TILE_STAGES = 4


class WorkTileExtent(NamedTuple):
    """The size of a work tile. `num_tokens` = 0 marks the end of the CTA's work."""

    num_tokens: Int32
    num_keys: Int32
    """The length of the key range that any of its rows attends to."""
    diagonal: Int32
    """The position of its first token, relative to its first key."""
    pack_gqa_log2: Int32
    """A copy of the scheduler's. Reloading it for each work tile shortens the live ranges of values derived from it."""

    def split_row_idx(self, row_idx: Int32) -> tuple[Int32, Int32]:
        """Return a row's token and head, relative to the work tile's first."""
        return row_idx >> self.pack_gqa_log2, row_idx & ((1 << self.pack_gqa_log2) - 1)

    def count_kv_tiles(self, config: DenseConfig) -> Int32:
        """At least 1: a work tile without keys still runs the mainloop on one fully masked tile."""
        return max_s32(ceil_div_u32(self.num_keys, config.tile_n), 1)


class WorkTileKv(NamedTuple):
    """The coordinates at which a work tile's K and V start."""

    first_key: Int32
    head_idx: Int32
    batch_idx: Int32
    first_v_channel: Int32


class WorkTileOutput(NamedTuple):
    """The global addresses of a work tile's first output and LSE, and its query heads."""

    out: Int64
    lse: Int64
    """0 if another work tile writes the LSE."""
    head_idx: Int32
    num_heads: Int32
    """The number of heads from `head_idx` to the end of its GQA group."""


class DenseWorkTile(NamedTuple):
    """A block of query rows, the keys that they attend to, and the location of their results."""

    extent: WorkTileExtent
    kv: WorkTileKv
    output: WorkTileOutput
    first_token: Int32


class DenseSmemLayout:
    """The pipelines' byte offsets in shared memory. `q` and `scores` have one pipeline for each consumer warpgroup."""

    def __init__(self, config: DenseConfig) -> None:
        smem, num_warpgroups = SmemAllocator(), config.num_warpgroups
        # On Hopper each consumer warp releases the stages that it has read. On Blackwell the MMA warp does.
        is_sm90, num_warps = config.backend == "sm90", 4 * num_warpgroups
        specs = [  # The stage bytes, stage count and consumer count of q, k, v, work_tiles, tile_requests and scores.
            *[(2 * config.warpgroup_m * config.head_dim, config.q_stages, 4 if is_sm90 else 1)] * num_warpgroups,
            (2 * config.tile_n * config.head_dim, config.kv_stages, num_warps if is_sm90 else 1),
            (2 * config.tile_n * config.tile_head_dim_v, config.kv_stages, num_warps if is_sm90 else 1),
            (_WORK_TILE_BYTES, _WORK_TILE_STAGES, num_warps + (2 if is_sm90 else 3)),
            (0, 1, 1),
            *[(0, 1, 4)] * (0 if is_sm90 else num_warpgroups),
        ]
        buffers = [smem.allocate_bytes(stage_bytes * num_stages) for stage_bytes, num_stages, _ in specs]
        self.pipelines = [
            PipelineLayout(buffer, stage_bytes, num_stages, smem.allocate_mbarriers(2 * num_stages), consumer_count)
            for buffer, (stage_bytes, num_stages, consumer_count) in zip(buffers, specs, strict=True)
        ]
        self.q = self.pipelines[:num_warpgroups]
        self.k, self.v, self.work_tiles, self.tile_requests, *self.scores = self.pipelines[num_warpgroups:]
        self.tmem_base_offset = smem.allocate_bytes(16)
        self.size = smem.size

    def init_mbarriers(self, smem_base: Int32) -> None:
        for pipeline in self.pipelines:
            for stage_idx in range(pipeline.num_stages):
                sync.mbarrier_init(smem_base + pipeline.mbarrier_offset + 16 * stage_idx, 1)
                sync.mbarrier_init(smem_base + pipeline.mbarrier_offset + 16 * stage_idx + 8, pipeline.consumer_count)
        sync.fence_mbarrier_init()


def write_work_tile(address: Int32, work_tile: DenseWorkTile) -> None:
    extent, kv, output, first_token = work_tile
    memory.store_shared(address, extent)
    memory.store_shared(address + 16, kv)
    memory.store_shared(address + 32, [Int32(word) for pointer in output[:2] for word in (pointer, pointer >> 32)])
    memory.store_shared(address + 48, output[2:])
    memory.store_shared(address + 56, [first_token])


def read_extent(address: Int32, warp_uniform: bool = True) -> WorkTileExtent:
    """`warp_uniform` requires that the whole warp calls this."""
    fields = memory.load_shared(address, 4)
    return WorkTileExtent(*(map(make_warp_uniform, fields) if warp_uniform else fields))


def read_kv_coords(address: Int32) -> WorkTileKv:
    return WorkTileKv(*memory.load_shared(address + 16, 4))


def read_first_token(address: Int32) -> Int32:
    return memory.load_shared(address + 56)[0]


def read_output_location(address: Int32) -> WorkTileOutput:
    words = memory.load_shared(address + 32, 4)
    out, lse = (Int64(Uint32(low)) | Int64(high) << 32 for low, high in (words[:2], words[2:]))
    return WorkTileOutput(out, lse, *memory.load_shared(address + 48, 2))
