"""The three producer warps, of which one thread each is active.

    warp 0    runs the tile scheduler, publishes each work tile and loads its Q
    warp 1    loads K, and requests the next work tile through the `tile_requests` mbarrier
    warp 2    loads V

KV tiles are loaded in descending order, so the tile that needs a causal mask also initializes `row_max`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsv4.kernels.attention.dense.config import PACK_GQA_ROWS, DenseConfig
from dsv4.kernels.attention.dense.params import DenseParams
from dsv4.kernels.attention.dense.smem_layout import (
    ROW_BYTES,
    DenseSmemLayout,
    DenseWorkTile,
    WorkTileExtent,
    WorkTileKv,
    read_extent,
    read_kv_coords,
    write_work_tile,
)
from dsv4.kernels.attention.dense.tile_scheduler import DenseTileScheduler
from dsv4.kernels.common.control_flow import for_range, if_else, if_then, select, while_loop
from dsv4.kernels.common.pipeline import Pipeline
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import max_s32, min_s32
from dsv4.kernels.common.ptx.tma import prefetch_tma_descriptor, tma_load, tma_prefetch
from dsv4.kernels.common.varlen_tma import BOX_COLUMNS, get_varlen_coords

NUM_PRODUCER_WARPS = 3
_NUM_PREFETCHED_TILES = 2


def _load_tile(
    pipeline: Pipeline, descriptor: Int64, num_rows: int, columns: Sequence[Any], coords: Sequence[Int32]
) -> None:
    """Fill the current stage, with one TMA load for each entry of `columns`."""
    pipeline.producer_acquire()
    sync.mbarrier_arrive_expect_tx(pipeline.full_mbarrier, len(columns) * num_rows * ROW_BYTES)
    for i, column in enumerate(columns):
        tma_load(
            pipeline.stage_address + i * num_rows * ROW_BYTES, descriptor, [column, *coords], pipeline.full_mbarrier
        )


class DenseProducer:
    def __init__(self, config: DenseConfig, params: DenseParams, smem_base: Int32) -> None:
        self.config, self.params, self.smem_base, self.layout = config, params, smem_base, DenseSmemLayout(config)

    def run_warps(self, warp_idx: Int32, descriptors: Sequence[Int64]) -> None:
        """`warp_idx` is relative to the first producer warp. `descriptors` are those of `make_tma_descriptors`."""
        q_descriptor = select(self.params.scheduler.pack_gqa_log2 > 0, descriptors[3], descriptors[0])
        roles: list[Callable[[Int64], None]] = [
            self._run_scheduler_warp,
            partial(self._run_kv_warp, is_k=True),
            partial(self._run_kv_warp, is_k=False),
        ]
        for role_idx, (run_role, descriptor) in enumerate(zip(roles, [q_descriptor, *descriptors[1:3]], strict=True)):
            with if_then(warp_idx == role_idx), cute.arch.elect_one():
                prefetch_tma_descriptor(descriptor)
                run_role(descriptor)

    def _run_scheduler_warp(self, q_descriptor: Int64) -> None:
        layouts = self.layout.work_tiles, self.layout.tile_requests, self.layout.q[0]
        work_pipeline, request_pipeline, q_pipeline = (Pipeline(layout, self.smem_base) for layout in layouts)
        with DenseTileScheduler(self.config, self.params).iterate_work_tiles() as work_tile:
            work_pipeline.producer_acquire()
            write_work_tile(work_pipeline.stage_address, work_tile)
            work_pipeline.producer_commit()
            sync.griddepcontrol_wait()
            loads = (
                partial(load, q_pipeline, q_descriptor, work_tile) for load in (self._load_q_pack_gqa, self._load_q)
            )
            if_else(self.params.scheduler.pack_gqa_log2 > 0, *loads)
            q_pipeline.advance_stage()
            # Fetching the next tile index as late as the pipeline allows balances the load across CTAs.
            request_pipeline.consumer_wait()
            request_pipeline.advance_stage()
        work_pipeline.producer_acquire()
        memory.store_shared(work_pipeline.stage_address, [Int32(0)] * 4)
        sync.mbarrier_arrive(work_pipeline.full_mbarrier)

    def _load_q(self, pipeline: Pipeline, descriptor: Int64, work_tile: DenseWorkTile) -> None:
        config, is_varlen, (extent, kv, output, first_token) = self.config, self.params.is_varlen(), work_tile
        columns = range(0, config.head_dim, BOX_COLUMNS)

        def compute_coords(warpgroup_idx: Int32) -> list[Int32]:
            token_offset = min_s32(extent.num_tokens, warpgroup_idx * config.warpgroup_m)
            num_tokens = min_s32(extent.num_tokens - token_offset, config.warpgroup_m)
            return get_varlen_coords(first_token + token_offset, num_tokens, output.head_idx, kv.batch_idx, is_varlen)

        # A single Q stage is released only just before it is needed again, so prefetch into L2 in the meantime.
        if config.q_stages == 1 and config.q_channels_in_regs < config.head_dim:
            with for_range(0, config.num_warpgroups) as warpgroup_idx:
                for column in columns:
                    tma_prefetch(descriptor, [column, *compute_coords(warpgroup_idx)])
        with for_range(0, config.num_warpgroups) as warpgroup_idx:
            instance = pipeline.select_instance(warpgroup_idx)
            _load_tile(instance, descriptor, config.warpgroup_m, columns, compute_coords(warpgroup_idx))

    def _load_q_pack_gqa(self, pipeline: Pipeline, descriptor: Int64, work_tile: DenseWorkTile) -> None:
        """Rows without a query are addressed past the last head of the GQA group, so that TMA fills them with zeros."""
        config, gqa_ratio, (extent, kv, output, first_token) = self.config, self.params.compute_gqa_ratio(), work_tile
        with for_range(0, config.num_warpgroups) as warpgroup_idx:
            instance = pipeline.select_instance(warpgroup_idx)
            instance.producer_acquire()
            sync.mbarrier_arrive_expect_tx(instance.full_mbarrier, 2 * config.warpgroup_m * config.head_dim)
            with for_range(0, config.warpgroup_m, PACK_GQA_ROWS) as row_idx:
                token_idx, head_idx = extent.split_row_idx(warpgroup_idx * config.warpgroup_m + row_idx)
                head_idx = select(token_idx < extent.num_tokens, gqa_ratio - output.num_heads + head_idx, gqa_ratio)
                coords = head_idx, kv.head_idx, first_token + token_idx, kv.batch_idx
                for chunk_idx in range(config.head_dim // BOX_COLUMNS):
                    address = instance.stage_address + (chunk_idx * config.warpgroup_m + row_idx) * ROW_BYTES
                    tma_load(address, descriptor, [chunk_idx * BOX_COLUMNS, *coords], instance.full_mbarrier)

    def _compute_kv_coords(
        self, extent: WorkTileExtent, kv: WorkTileKv, step: Any, is_k: bool
    ) -> tuple[list[Any], list[Int32]]:
        """Return the TMA columns and the other coordinates of the K or V tile of mainloop iteration `step`."""
        config = self.config
        first_column, num_channels = (0, config.head_dim) if is_k else (kv.first_v_channel, config.tile_head_dim_v)
        key_offset = (extent.count_kv_tiles(config) - 1 - step) * config.tile_n
        num_keys = min_s32(extent.num_keys - key_offset, config.tile_n)
        coords = get_varlen_coords(
            kv.first_key + key_offset, num_keys, kv.head_idx, kv.batch_idx, self.params.is_varlen()
        )
        return [first_column + i for i in range(0, num_channels, BOX_COLUMNS)], coords

    def _prefetch_first_tiles(self, work_tile_address: Int32, descriptor: Int64, is_k: bool) -> None:
        """L2 is coherent, so this is safe before the PDL wait, while the previous kernel may still write K and V."""
        extent, kv = read_extent(work_tile_address, warp_uniform=False), read_kv_coords(work_tile_address)
        with for_range(0, min_s32(extent.count_kv_tiles(self.config), _NUM_PREFETCHED_TILES)) as step:
            columns, coords = self._compute_kv_coords(extent, kv, step, is_k)
            for column in columns:
                tma_prefetch(descriptor, [column, *coords])

    def _run_kv_warp(self, descriptor: Int64, is_k: bool) -> None:
        config, layout = self.config, self.layout
        work_pipeline = Pipeline(layout.work_tiles, self.smem_base)
        kv_pipeline = Pipeline(layout.k if is_k else layout.v, self.smem_base)

        def wait_for_work_tile() -> Boolean:
            work_pipeline.consumer_wait()
            return read_extent(work_pipeline.stage_address, warp_uniform=False).num_tokens > 0

        with if_then(wait_for_work_tile()):
            self._prefetch_first_tiles(work_pipeline.stage_address, descriptor, is_k)
        sync.griddepcontrol_wait()
        with while_loop(wait_for_work_tile):
            extent = read_extent(work_pipeline.stage_address, warp_uniform=False)
            kv = read_kv_coords(work_pipeline.stage_address)
            work_pipeline.consumer_release()
            num_kv_tiles = extent.count_kv_tiles(config)
            with for_range(0, num_kv_tiles) as step:
                if is_k:
                    request_mbarrier = self.smem_base + layout.tile_requests.mbarrier_offset
                    sync.mbarrier_arrive(
                        request_mbarrier, predicate=step == max_s32(num_kv_tiles - config.kv_stages, 0)
                    )
                _load_tile(kv_pipeline, descriptor, config.tile_n, *self._compute_kv_coords(extent, kv, step, is_k))
                kv_pipeline.advance_stage()
