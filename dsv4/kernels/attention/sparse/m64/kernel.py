"""Sparse attention with heads on the M dimension: the m64 mainloop, fed with gathered rows.

A CTA computes 64 heads of one token after another, without split-KV. `mainloop_m64.pipeline` lists the mbarriers.

    Role       Warps   Work
    softmax    0-3     Q K^T for a tile of 64 keys, and the online softmax
    PV         4-11    P V, half of the channels in each warpgroup, and the epilogue
    producer   12-15   each loads the indices of 16 keys of a tile, copies their rows, and dequantizes FP8 to BF16
"""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from dsv4.kernels.attention.mainloop_m64.pipeline import CONSUMER_THREADS, NUM_STAGES, M64Barrier
from dsv4.kernels.attention.sparse.cta_context import count_head_blocks
from dsv4.kernels.attention.sparse.m64.config import SparseM64Config
from dsv4.kernels.attention.sparse.m64.cta_context import M64CtaContext, SparseM64SmemLayout
from dsv4.kernels.attention.sparse.m64.producer import M64Producer
from dsv4.kernels.attention.sparse.params import SparseParams, make_params
from dsv4.kernels.common.control_flow import if_else, if_then
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.warp import get_thread_idx, make_warp_uniform

THREADS = CONSUMER_THREADS + 128


class SparseM64Kernel(ABC):
    def __init__(self, config: SparseM64Config) -> None:
        self.config, self.layout = config, SparseM64SmemLayout(config)

    @abstractmethod
    def run_softmax_warpgroup(self, cta: M64CtaContext) -> None: ...

    @abstractmethod
    def run_pv_warpgroup(self, cta: M64CtaContext, half_idx: Int32) -> None: ...

    def setup_cta(self, warp_idx: Int32) -> None:  # noqa: B027
        """Before the CTA's first barrier."""

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        self.launch(make_params(arguments[:-1]), stream=arguments[-1])

    def launch(self, params: SparseParams, stream: Any) -> None:
        self.m64_sparse_attention(params).launch(
            grid=(params.num_cta_sets * count_head_blocks(self.config, params), 1, 1),
            block=(THREADS, 1, 1),
            smem=self.layout.size,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def m64_sparse_attention(self, params: SparseParams) -> None:
        self._dispatch_roles(params)

    def _dispatch_roles(self, params: SparseParams) -> None:
        warp_idx, make_cta = make_warp_uniform(get_thread_idx() >> 5), partial(M64CtaContext, self.config, params)
        memory.check_smem_start()
        with if_then(warp_idx < NUM_STAGES), cute.arch.elect_one():
            self.layout.init_stage(warp_idx, producer_count=4)
        self.setup_cta(warp_idx)
        sync.barrier_sync(M64Barrier.ALL, THREADS)

        def run_pv() -> None:
            cute.arch.setmaxregister_increase(160)
            self.run_pv_warpgroup(make_cta(), (warp_idx >> 2) - 1)

        def run_producer() -> None:
            cute.arch.setmaxregister_decrease(64)
            producer = M64Producer(make_cta())
            sync.griddepcontrol_wait()
            sync.griddepcontrol_launch_dependents()
            producer.run_loop()

        if_else(
            warp_idx < 12,
            partial(if_else, warp_idx < 4, lambda: self.run_softmax_warpgroup(make_cta()), run_pv),
            run_producer,
        )
