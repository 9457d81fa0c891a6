"""The m64 sparse attention kernel on Blackwell, for BF16 rows. It has been emulated and race-checked, but has never run
on a GPU.

Queries stay in shared memory, with two key tiles. Shared-memory bandwidth is the estimated limit, at about 2,200 cycles
per tile.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsv4.formats.kv_cache import NOPE_DIM
from dsv4.kernels.attention.mainloop_m64.pipeline import CONSUMER_THREADS, NUM_STAGES, M64Barrier
from dsv4.kernels.attention.mainloop_m64.sm100 import (
    ACC_O_COLUMNS,
    TMEM_LOAD_COLUMNS,
    PvWarpgroupSm100,
    SoftmaxWarpgroupSm100,
    allocate_tmem,
    free_tmem,
)
from dsv4.kernels.attention.sparse import inverse_rope
from dsv4.kernels.attention.sparse.m64.config import SparseM64Config
from dsv4.kernels.attention.sparse.m64.consumers import SparsePvWarpgroup, SparseSoftmaxWarpgroup
from dsv4.kernels.attention.sparse.m64.cta_context import M64CtaContext
from dsv4.kernels.attention.sparse.m64.kernel import SparseM64Kernel
from dsv4.kernels.attention.sparse.params import make_signature
from dsv4.kernels.common.control_flow import RegisterArray, for_range, if_then
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.convert import pack_16x2
from dsv4.kernels.common.ptx.tcgen05 import tcgen05_fence_before_sync


class SparseSoftmaxSm100(SparseSoftmaxWarpgroup, SoftmaxWarpgroupSm100):
    pass


class SparsePvSm100(SparsePvWarpgroup, PvWarpgroupSm100):
    def get_heads(self, cta: M64CtaContext) -> tuple[list[Int32], Any]:
        return [cta.first_head + row for row in self.get_rows()], (self.half_idx | self.warp_idx >> 1) == 0

    def store_output(self, cta: M64CtaContext, token: Int32, heads: list[Int32], factors: list[Float32]) -> None:
        params, (head,) = cta.params, heads
        with for_range(0, ACC_O_COLUMNS, TMEM_LOAD_COLUMNS) as column:
            channel = (2 * self.half_idx + (self.warp_idx >> 1)) * ACC_O_COLUMNS + column
            acc_o = RegisterArray(self.load_scaled_accumulator(column, *factors))
            with if_then((channel >= NOPE_DIM) & (params.positions != 0)):
                cos_sin = inverse_rope.load_cos_sin(
                    params, token, [(channel - NOPE_DIM >> 1) + i for i in range(TMEM_LOAD_COLUMNS // 2)]
                )
                acc_o.set(
                    [
                        inverse_rope.apply_inverse_rope(acc_o.get(), i, 1, *cos_sin[i // 2])
                        for i in range(TMEM_LOAD_COLUMNS)
                    ]
                )
            values, start = acc_o.get(), params.out.get_row_address(token, head) + Int64(2 * channel)
            words = pack_16x2(values)
            for first in range(0, len(words), 4):
                memory.store_global(start + 4 * first, words[first : first + 4], predicate=head < params.num_heads)
        tcgen05_fence_before_sync()


class SparseM64KernelSm100(SparseM64Kernel):
    def setup_cta(self, warp: Int32) -> None:
        with if_then(warp < NUM_STAGES), cute.arch.elect_one():
            sync.mbarrier_init(self.layout.mma_mbarriers + 8 * warp, 1)
            sync.fence_mbarrier_init()
        with if_then(warp == 0):
            allocate_tmem(self.layout)

    def run_softmax_warpgroup(self, cta: M64CtaContext) -> None:
        SparseSoftmaxSm100(cta).run_loop()
        sync.barrier_sync(M64Barrier.COMBINE, CONSUMER_THREADS)
        with if_then(cta.warp == 0):
            free_tmem(self.layout)

    def run_pv_warpgroup(self, cta: M64CtaContext, half_idx: Int32) -> None:
        SparsePvSm100(cta, half_idx).run_loop()
        sync.barrier_arrive(M64Barrier.COMBINE, CONSUMER_THREADS)


def build(config: SparseM64Config) -> tuple[SparseM64KernelSm100, tuple[Any, ...]]:
    return SparseM64KernelSm100(config), make_signature(config)
