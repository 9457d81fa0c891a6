"""What the warp-specialized GEMMs (sm90 and sm100) share: warp roles, the shared-memory header and the CTA's work."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from dsv4.kernels.common.control_flow import if_then
from dsv4.kernels.common.ptx import sync
from dsv4.kernels.common.ptx.arith import min_s32
from dsv4.kernels.common.smem_allocator import MBARRIER_BYTES, SmemAllocator
from dsv4.kernels.gemm.config import HEADER_BYTES, MAX_STAGES, GemmLaunch, TileShape
from dsv4.kernels.gemm.params import GemmParams

NUM_CONSUMER_WARPS = 8
WEIGHT_PRODUCER_WARP, X_PRODUCER_WARP = NUM_CONSUMER_WARPS, NUM_CONSUMER_WARPS + 1

# Offsets in shared memory. The mbarriers form four arrays of equal size, and each mainloop defines its own regions.
MBARRIER_ARRAY_BYTES = MAX_STAGES * MBARRIER_BYTES
_header = SmemAllocator(capacity=HEADER_BYTES)
FULL = _header.allocate_mbarriers(MAX_STAGES)
EMPTY = _header.allocate_mbarriers(MAX_STAGES)
MAINLOOP_MBARRIERS = _header.allocate_mbarriers(MAX_STAGES)
SPLIT_K_FULL = _header.allocate_mbarriers()
FIRST_WEIGHTS_FULL = _header.allocate_mbarriers()
MAINLOOP_DATA = _header.allocate_bytes(HEADER_BYTES // 2, MBARRIER_ARRAY_BYTES)


class GemmCtaContext(NamedTuple):
    """This thread's indices and its CTA's work: tile `first_tile_idx`, then every `GemmLaunch.num_clusters`th."""

    smem_base: Int32
    warp_idx: Int32
    lane_idx: Int32
    split_idx: Int32
    first_tile_idx: Int32
    num_tiles: Int32
    first_k_block: Int32
    num_k_tiles: Int32
    """The mainloop iterations of this CTA's split, which starts at `first_k_block`."""


def make_cta_context(smem_base: Int32, warp_idx: Int32, params: GemmParams, tile: TileShape) -> GemmCtaContext:
    """The grid is (num_splits, num_clusters)."""
    split_idx, first_tile_idx, _ = cute.arch.block_idx()
    first_k_tile = split_idx * params.k_tiles_per_split + min_s32(split_idx, params.num_longer_splits)
    num_k_tiles = params.k_tiles_per_split + Int32(split_idx < params.num_longer_splits)
    lane_idx, num_tiles = cute.arch.thread_idx()[0] & 31, params.num_m_tiles * params.num_n_tiles
    first_k_block = first_k_tile * tile.stage_k_blocks
    return GemmCtaContext(
        smem_base, warp_idx, lane_idx, split_idx, first_tile_idx, num_tiles, first_k_block, num_k_tiles
    )


class WarpgroupCoord(NamedTuple):
    n_block: Int32
    """The consumer warpgroup's first N block within the tile."""
    k_idx: Int32
    """Its part of each stage, if the warpgroups split K."""


def get_warpgroup_coord(cta: GemmCtaContext, tile: TileShape) -> WarpgroupCoord:
    warpgroup_idx = cta.warp_idx >> 2
    if tile.k_warpgroups == 2:
        return WarpgroupCoord(Int32(0), warpgroup_idx)
    return WarpgroupCoord(warpgroup_idx * tile.warpgroup_n_blocks, Int32(0))


@contextmanager
def join_cluster_barrier(launch: GemmLaunch) -> Iterator[None]:
    """Wrap the work of a warp that is not a consumer.

    A cluster passes one barrier before it exchanges split-K partials: at the start, or after the mainloop if they alias
    the pipeline stages. No warp arrives earlier, because under compute-sanitizer an arrival blocks until all arrive.
    """
    with if_then((launch.num_splits > 1) & (launch.stages_offset != HEADER_BYTES)):
        sync.cluster_arrive(relaxed=True)
    yield
    sync.sync_warp()
    with if_then(launch.num_splits > 1):
        with if_then(launch.stages_offset == HEADER_BYTES):
            sync.cluster_arrive(relaxed=True)
        sync.cluster_wait()
