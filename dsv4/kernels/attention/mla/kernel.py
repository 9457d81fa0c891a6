"""What MLA's backends share: the launch, and the assignment of warps to roles.

Role         Warps   Work
softmax      0-3     Q K^T for 64 rows and a tile of 64 keys, and the online softmax
PV           4-11    P V, half of the channels in each warpgroup; with the softmax warps, the split-KV reduction
scheduler    12      computes the CTA's work tiles
page table   13      reads the block table and builds the masks
producer     14      issues the TMA loads that fill the stages
epilogue     15      stores outputs, and counts the finished splits of shared items

`mainloop_m64.pipeline` lists the mbarriers of a stage, and `smem_layout` those of the helper warps.
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, TypeAlias

import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4.kernels.attention.mainloop_m64.consumers import PvWarpgroup, SoftmaxWarpgroup
from dsv4.kernels.attention.mainloop_m64.pipeline import CONSUMER_THREADS, NUM_STAGES, M64Barrier
from dsv4.kernels.attention.mla import tile_scheduler
from dsv4.kernels.attention.mla.combine_gmem import combine_splits
from dsv4.kernels.attention.mla.config import WORKSPACE_BYTES_PER_CTA, MlaConfig
from dsv4.kernels.attention.mla.epilogue import EpilogueWarp
from dsv4.kernels.attention.mla.params import MlaParams, MlaTmaDescriptors, make_params
from dsv4.kernels.attention.mla.producer import PageTableWarp, issue_tma_loads, prefetch_first_tiles
from dsv4.kernels.attention.mla.smem_layout import MlaSmemLayout
from dsv4.kernels.common.control_flow import for_range, if_else, if_then, select
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.tma import get_tma_descriptor_address, prefetch_tma_descriptor
from dsv4.kernels.common.ptx.warp import get_thread_idx, make_warp_uniform

THREADS = CONSUMER_THREADS + 128
Atom: TypeAlias = cute.CopyAtom


class MlaKernel(ABC):
    register_counts: tuple[int, int]
    """The registers of a consumer thread and of a helper thread."""

    def __init__(self, config: MlaConfig) -> None:
        self.layout = MlaSmemLayout(config)

    @abstractmethod
    def make_softmax_warpgroup(self, params: MlaParams, warp_idx: Int32) -> SoftmaxWarpgroup: ...

    @abstractmethod
    def make_pv_warpgroup(self, params: MlaParams, half_idx: Int32, warp_idx: Int32) -> PvWarpgroup: ...

    def setup_cta(self, warp_idx: Int32) -> None:  # noqa: B027
        """Before the CTA's first barrier."""

    def finalize_cta(self, warp_idx: Int32) -> None:  # noqa: B027
        """Called by the softmax warps once every consumer has finished its last work tile."""

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        self.launch(*make_params(arguments[:-1]), stream=arguments[-1])

    def launch(self, descriptors: list[Atom], params: MlaParams, stream: Any) -> None:
        grid = params.grid
        with for_range(0, grid.num_cta_sets.value, grid.cta_sets_per_launch) as first_set_idx:
            remaining = grid.num_cta_sets.value - first_set_idx
            set_count = select(remaining < grid.cta_sets_per_launch, remaining, grid.cta_sets_per_launch)
            # The kernel indexes the workspace by CTA set, so this maps `first_set_idx` to its start.
            workspace = (
                params.workspace - Int64(first_set_idx) * Int64(grid.ctas_per_set.value) * WORKSPACE_BYTES_PER_CTA
            )
            self.mla_attention(
                *descriptors, params._replace(workspace=workspace, last_set_idx=first_set_idx + set_count - 1)
            ).launch(
                grid=(set_count * grid.ctas_per_set.value, 1, 1),
                block=(THREADS, 1, 1),
                smem=self.layout.size,
                min_blocks_per_mp=1,
                use_pdl=True,
                stream=stream,
            )

    @cute.kernel
    def mla_attention(self, q_nope: Atom, q_rope: Atom, latent: Atom, rope: Atom, out: Atom, params: MlaParams) -> None:
        self._dispatch_roles(
            MlaTmaDescriptors(*map(get_tma_descriptor_address, (q_nope, q_rope, latent, rope, out))), params
        )

    def _dispatch_roles(self, descriptors: MlaTmaDescriptors, params: MlaParams) -> None:
        warp_idx = make_warp_uniform(get_thread_idx() >> 5)
        memory.check_smem_start()
        with if_then(warp_idx < NUM_STAGES), cute.arch.elect_one():
            self.layout.init_mbarriers(warp_idx)
        self.setup_cta(warp_idx)
        sync.barrier_sync(M64Barrier.ALL, THREADS)

        def run_softmax_warpgroup() -> None:
            cute.arch.setmaxregister_increase(self.register_counts[0])
            with if_then(warp_idx == 0), cute.arch.elect_one():
                for descriptor in descriptors:
                    prefetch_tma_descriptor(descriptor)
            self.make_softmax_warpgroup(params, warp_idx).run_loop()
            combine_splits(self.layout, params)
            self.finalize_cta(warp_idx)

        def run_pv_warpgroup() -> None:
            cute.arch.setmaxregister_increase(self.register_counts[0])
            with if_then(warp_idx == 11):
                prefetch_first_tiles(self.layout, params, descriptors)
            self.make_pv_warpgroup(params, (warp_idx >> 2) - 1, warp_idx & 3).run_loop()
            combine_splits(self.layout, params)

        if_else(
            warp_idx < 12,
            partial(if_else, warp_idx < 4, run_softmax_warpgroup, run_pv_warpgroup),
            partial(self._run_helper_warps, descriptors, params, warp_idx & 3),
        )

    def _run_helper_warps(self, descriptors: MlaTmaDescriptors, params: MlaParams, warp_idx: Int32) -> None:
        cute.arch.setmaxregister_decrease(self.register_counts[1])
        layout, cta_coord = self.layout, tile_scheduler.CtaCoord.from_block_idx(params)
        sync.griddepcontrol_wait()
        sync.griddepcontrol_launch_dependents()

        def run_scheduler_warp() -> None:
            scheduler = tile_scheduler.MlaTileScheduler(params, cta_coord)
            with cute.arch.elect_one():
                sync.mbarrier_arrive(Int32(layout.schedule_mbarrier))
                tile_scheduler.publish_work_tiles(layout, scheduler)

        def run_producer_warp() -> None:
            with cute.arch.elect_one():
                issue_tma_loads(layout, descriptors)

        if_else(
            warp_idx < 2,
            partial(if_else, warp_idx == 0, run_scheduler_warp, lambda: PageTableWarp(layout, params).run_loop()),
            partial(
                if_else,
                warp_idx == 2,
                run_producer_warp,
                lambda: EpilogueWarp(layout, params, descriptors, cta_coord).run_loop(),
            ),
        )
