"""The launch and the prologue that both backends share. Each `mainloop_*` module lists its roles and barriers."""

from abc import ABC, abstractmethod
from typing import Any

import cutlass.cute as cute

from dsv4.kernels.attention.sparse.config import BLOCK_N
from dsv4.kernels.attention.sparse.cta_context import CTA_BARRIER, count_head_blocks
from dsv4.kernels.attention.sparse.params import SparseParams, make_params
from dsv4.kernels.attention.sparse.swap_ab.combine_cluster import combine_softmax_states, expect_peer_bytes
from dsv4.kernels.attention.sparse.swap_ab.config import NUM_CONSUMER_WARPS, SwapAbConfig
from dsv4.kernels.attention.sparse.swap_ab.cta_context import (
    NUM_CONSUMER_THREADS,
    NUM_PRODUCER_THREADS,
    NUM_STAGES,
    SwapAbContext,
    SwapAbSmemLayout,
)
from dsv4.kernels.attention.sparse.swap_ab.producer import SwapAbProducer
from dsv4.kernels.common.control_flow import if_then
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.warp import get_thread_idx
from dsv4.kernels.common.smem_allocator import MBARRIER_BYTES


class SwapAbKernel(ABC):
    num_threads = NUM_CONSUMER_THREADS + NUM_PRODUCER_THREADS

    def __init__(self, config: SwapAbConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        self.launch_kernel(make_params(arguments[:-1]), stream=arguments[-1])

    def launch_kernel(self, params: SparseParams, stream: Any) -> None:
        self.sparse_attention(params).launch(
            grid=(params.num_cta_sets * count_head_blocks(self.config, params) * params.num_splits, 1, 1),
            block=(self.num_threads, 1, 1),
            cluster=(params.num_splits, 1, 1) if self.config.clustered else None,
            smem=SwapAbSmemLayout(self.config).size,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def sparse_attention(self, params: SparseParams) -> None:
        self.dispatch_warps(SwapAbContext(self.config, params))

    @abstractmethod
    def dispatch_warps(self, cta: SwapAbContext) -> None:
        """Call `run_prologue`, then run each warp's role."""

    def run_prologue(self, cta: SwapAbContext) -> None:
        memory.check_smem_start()
        with if_then(get_thread_idx() == 0):
            _init_mbarriers(cta)
        if cta.config.clustered:
            sync.cluster_arrive(relaxed=True)
        sync.barrier_sync(CTA_BARRIER, self.num_threads)


def _init_mbarriers(cta: SwapAbContext) -> None:
    layout = cta.layout
    sync.mbarrier_init(cta.smem_base + layout.speculation_full, BLOCK_N)
    # Each producer thread arrives when its copies complete, and each producer warp again after storing its metadata.
    full_count = NUM_PRODUCER_THREADS + NUM_PRODUCER_THREADS // 32
    for stage_idx in range(NUM_STAGES):
        sync.mbarrier_init(cta.smem_base + layout.full + MBARRIER_BYTES * stage_idx, full_count)
        sync.mbarrier_init(cta.smem_base + layout.empty + MBARRIER_BYTES * stage_idx, NUM_CONSUMER_WARPS)
    if cta.config.clustered:
        sync.mbarrier_init(cta.smem_base + layout.states_full, 1)
        sync.mbarrier_init(cta.smem_base + layout.partials_full, 1)
        sync.mbarrier_init(cta.smem_base + layout.peers_ready, cta.params.num_splits)
        expect_peer_bytes(cta)
        sync.fence_mbarrier_init()


def run_producer_warps(cta: SwapAbContext) -> None:
    if cta.config.use_tcgen05:  # Blackwell's ptxas spills a value that roles with different register budgets share.
        cta = cta.rematerialize_lane()
    SwapAbProducer(cta).run_mainloop()
    if cta.config.clustered:
        sync.cluster_wait()
        with if_then(cta.warp == NUM_CONSUMER_WARPS + 3):
            combine_softmax_states(cta)
