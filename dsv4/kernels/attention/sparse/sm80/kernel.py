"""Sparse attention on mma.sync.

A CTA computes 8 or 16 heads of one token, or of one KV split of it, 32 keys per step. Each of its four consumer warps
has 128 channels in both MMAs: its queries stay in registers, and rows are read from shared memory only twice. Four
producer warps do all latency-bound work. With the deep pipeline of four stages, one barrier ends each iteration:

    Role        Warps   In iteration n
    consumers   0-3     store their partial scores of step n; accumulate P V of step n - 2
    producers   4-7     copy step n + 1; sum the scores of step n - 1 and compute its softmax; prepare the next batch

With BF16 rows or 100 KiB of shared memory there are two stages, and a step's QK, softmax and PV run in sequence, with a
barrier after each. Where two CTAs fit on an SM, the consumers take about three quarters of the registers.

FP8 rows first take the FP16 path. If it finds a value outside its exact range, the CTA restarts on the BF16 path: see
`kv_formats.fp8_converter`. The last CTA of a token reduces the other splits' partial results: see `combine_gmem`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from dsv4.kernels.attention.sparse.cta_context import count_head_blocks
from dsv4.kernels.attention.sparse.index_lists import IndexLists, SparseWorkTile
from dsv4.kernels.attention.sparse.params import SparseParams, make_params, make_signature
from dsv4.kernels.attention.sparse.sm80 import mainloop
from dsv4.kernels.attention.sparse.sm80.config import (
    THREADS_PER_ROLE,
    WARPS_PER_ROLE,
    Sm80SmemLayout,
    SparseSm80Config,
)
from dsv4.kernels.attention.sparse.sm80.cta_context import Sm80CtaContext
from dsv4.kernels.common.control_flow import if_else, if_then
from dsv4.kernels.common.ptx import sync
from dsv4.kernels.common.ptx.arith import ceil_div_u32, exp2_approx, log2_approx, max_s32, min_s32
from dsv4.kernels.common.ptx.warp import get_thread_idx, make_warp_uniform
from dsv4.kernels.common.tile_scheduler import TileScheduler


class Sm80TileScheduler(TileScheduler[SparseWorkTile]):
    """The kernel is not persistent: a CTA has at most one work tile, which is a KV split of its token."""

    def __init__(self, cta: Sm80CtaContext) -> None:
        self._cta = cta

    @contextmanager
    def iterate_work_tiles(self) -> Iterator[SparseWorkTile]:
        work_tile = self._get_work_tile()
        with if_then(work_tile.begin < work_tile.end):
            yield work_tile

    def _get_work_tile(self) -> SparseWorkTile:
        """The last rank has the token's first tiles. With a short list, the first ranks have an empty range."""
        cta = self._cta
        lists = IndexLists.load_lengths(cta.params, cta.cta_set_idx).make_uniform()
        # Reducing a split costs about one tile, so splits below sqrt(num_tiles) tiles would not lower latency.
        min_tiles_per_split = Int32(exp2_approx(log2_approx(Float32(lists.num_tiles)) * 0.5) + 0.5)
        tiles_per_split = max_s32(ceil_div_u32(lists.num_tiles, cta.params.num_splits), min_tiles_per_split)
        begin = (cta.params.num_splits - 1 - cta.rank) * tiles_per_split
        return SparseWorkTile(
            lists, make_warp_uniform(begin), make_warp_uniform(min_s32(begin + tiles_per_split, lists.num_tiles)), 1, 0
        )


class SparseSm80Kernel:
    def __init__(self, config: SparseSm80Config) -> None:
        self.config = config

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        self.launch(make_params(arguments[:-1]), stream=arguments[-1])

    def launch(self, params: SparseParams, stream: Any) -> None:
        self.sm80_sparse_attention(params).launch(
            grid=(params.num_cta_sets * count_head_blocks(self.config, params) * params.num_splits, 1, 1),
            block=(2 * THREADS_PER_ROLE, 1, 1),
            smem=Sm80SmemLayout(self.config).size,
            min_blocks_per_mp=1 + self.config.two_ctas_per_sm,
            preferred_smem_carveout=100,
            use_pdl=not self.config.is_pre_hopper,
            stream=stream,
        )

    @cute.kernel
    def sm80_sparse_attention(self, params: SparseParams) -> None:
        _dispatch_roles(self.config, params)


def _dispatch_roles(config: SparseSm80Config, params: SparseParams) -> None:
    def run_role(
        role: Callable[[Sm80CtaContext, SparseWorkTile], None], first_warp: int, set_register_count: Callable[[], None]
    ) -> None:
        if config.two_ctas_per_sm:
            set_register_count()
        cta = Sm80CtaContext(config, params, first_warp)  # One per role: ptxas would spill values that both share.
        if not config.is_pre_hopper:
            sync.griddepcontrol_wait()
            sync.griddepcontrol_launch_dependents()
        with Sm80TileScheduler(cta).iterate_work_tiles() as work_tile:
            role(cta, work_tile)

    consumer_registers = 192 if config.kv_format.scale_dtype == "f32" else 184
    increase_registers = partial(cute.arch.setmaxregister_increase, consumer_registers)
    decrease_registers = partial(cute.arch.setmaxregister_decrease, 256 - consumer_registers)
    if_else(
        make_warp_uniform(get_thread_idx() >> 5) < WARPS_PER_ROLE,
        partial(run_role, mainloop.run_consumer_warps, 0, increase_registers),
        partial(run_role, mainloop.run_producer_warps, WARPS_PER_ROLE, decrease_registers),
    )


def build(config: SparseSm80Config) -> tuple[SparseSm80Kernel, tuple[Any, ...]]:
    return SparseSm80Kernel(config), make_signature(config)
