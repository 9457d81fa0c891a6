"""The tile scheduler of a dense GEMM."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Int32

from dsv4.kernels.common.control_flow import for_range
from dsv4.kernels.common.ptx.arith import div_u32, min_s32
from dsv4.kernels.common.tile_scheduler import TileScheduler
from dsv4.kernels.gemm.config import TileShape
from dsv4.kernels.gemm.cta_context import GemmCtaContext
from dsv4.kernels.gemm.params import GemmParams

RASTER_GROUP_SIZE = 8
"""Tiles are rasterized in groups of this many M tiles, so that a wave reuses both weights and activations in L2."""


class TileCoord(NamedTuple):
    m_start: Int32
    n_block: Int32


@cute.jit
def get_tile_coord(tile_idx: Int32, params: GemmParams, tile: TileShape) -> TileCoord:
    """Return the origin of an output tile. A `tile_idx` past the end is clamped to the last tile."""
    tile_idx = min_s32(tile_idx, params.num_m_tiles * params.num_n_tiles - 1)
    m_tile, n_tile = Int32(0), tile_idx
    if params.num_m_tiles > 1:
        first_m_tile = div_u32(tile_idx, RASTER_GROUP_SIZE * params.num_n_tiles) * RASTER_GROUP_SIZE
        group_size = min_s32(RASTER_GROUP_SIZE, params.num_m_tiles - first_m_tile)
        idx_in_group = tile_idx - first_m_tile * params.num_n_tiles
        n_tile = div_u32(idx_in_group, group_size)
        m_tile = first_m_tile + idx_in_group - n_tile * group_size
    return TileCoord(m_tile * tile.m, n_tile * tile.n_blocks)


class GemmTileScheduler(TileScheduler[TileCoord]):
    """Static persistent scheduling: the clusters take tiles round-robin."""

    def __init__(
        self, cluster_tile: TileShape, params: GemmParams, cta: GemmCtaContext, num_clusters: Any, cta_rank: Any = 0
    ) -> None:
        """In a CTA pair, `cta_rank` selects this CTA's 128 weight rows of `cluster_tile`."""
        self._tile, self._params, self._cta = cluster_tile, params, cta
        self._num_clusters, self._cta_rank = num_clusters, cta_rank

    @contextmanager
    def iterate_work_tiles(self) -> Iterator[TileCoord]:
        with for_range(self._cta.first_tile_idx, self._cta.num_tiles, self._num_clusters) as tile_idx:
            m_start, n_block = get_tile_coord(tile_idx, self._params, self._tile)
            yield TileCoord(m_start, n_block + 2 * self._cta_rank)
