"""MLA on Blackwell. It has been emulated and race-checked, but has never run on a GPU.

Queries stay in shared memory, which leaves space for two key tiles. A tile takes about 2,400 cycles of shared-memory
bandwidth, and a B200's memory delivers one in about 2,600.
"""

from typing import Any

from cutlass import Float32, Int32, Int64

from dsv4.kernels.attention.mainloop_m64.pipeline import CHUNK_BYTES, GROUP_HALF_BYTES, SWIZZLE_ROW_BYTES
from dsv4.kernels.attention.mainloop_m64.sm100 import (
    ACC_O_COLUMNS,
    TMEM_LOAD_COLUMNS,
    PvWarpgroupSm100,
    SoftmaxWarpgroupSm100,
    allocate_tmem,
    free_tmem,
)
from dsv4.kernels.attention.mla.combine_gmem import QUAD_STRIDE, get_partial_offset
from dsv4.kernels.attention.mla.config import MlaConfig
from dsv4.kernels.attention.mla.consumers import CausalSoftmaxWarpgroup, StagingPvWarpgroup
from dsv4.kernels.attention.mla.kernel import MlaKernel
from dsv4.kernels.attention.mla.params import MlaParams, make_signature
from dsv4.kernels.common.control_flow import for_range, if_then
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.convert import pack_16x2
from dsv4.kernels.common.ptx.tcgen05 import tcgen05_fence_before_sync, tmem_load_and_wait


class MlaSoftmaxSm100(CausalSoftmaxWarpgroup, SoftmaxWarpgroupSm100):
    pass


class MlaPvSm100(StagingPvWarpgroup, PvWarpgroupSm100):
    def store_partial(self, address: Int64, row_count: Int32) -> None:
        (row,) = self.get_rows()
        with for_range(0, ACC_O_COLUMNS, TMEM_LOAD_COLUMNS) as column:
            start = address + Int64(
                get_partial_offset(row, (2 * self.half_idx + (self.warp_idx >> 1)) * ACC_O_COLUMNS + column)
            )
            acc_o = tmem_load_and_wait(self.mma_issuer.warp_acc_address + column, TMEM_LOAD_COLUMNS)
            for i in range(TMEM_LOAD_COLUMNS // 4):
                memory.store_global(start + i * QUAD_STRIDE, acc_o[4 * i : 4 * i + 4], predicate=row < row_count)
        tcgen05_fence_before_sync()

    def stage_output(self, factors: list[Float32]) -> None:
        (row,) = self.get_rows()
        row_address = (
            self.stage.get_half_address(self.half_idx)
            + (row >> 3) * GROUP_HALF_BYTES
            + (self.warp_idx >> 1) * (2 * CHUNK_BYTES)
            + (row & 7) * SWIZZLE_ROW_BYTES
        )
        with for_range(0, ACC_O_COLUMNS, TMEM_LOAD_COLUMNS) as column:
            words = pack_16x2(self.load_scaled_accumulator(column, *factors))
            for i in range(TMEM_LOAD_COLUMNS // 8):
                vector_idx = ((column >> 3) + i ^ row) & 7
                memory.store_shared(
                    row_address + (column >> 6) * CHUNK_BYTES + 16 * vector_idx, words[4 * i : 4 * i + 4]
                )
        tcgen05_fence_before_sync()


class MlaKernelSm100(MlaKernel):
    register_counts = 152, 56

    def setup_cta(self, warp_idx: Int32) -> None:
        with if_then(warp_idx == 0):
            allocate_tmem(self.layout)

    def finalize_cta(self, warp_idx: Int32) -> None:
        with if_then(warp_idx == 0):
            free_tmem(self.layout)

    def make_softmax_warpgroup(self, params: MlaParams, warp_idx: Int32) -> MlaSoftmaxSm100:
        return MlaSoftmaxSm100(self.layout, params.scale, warp_idx)

    def make_pv_warpgroup(self, params: MlaParams, half_idx: Int32, warp_idx: Int32) -> MlaPvSm100:
        return MlaPvSm100(self.layout, params, half_idx, warp_idx)


def build(config: MlaConfig) -> tuple[MlaKernelSm100, tuple[Any, ...]]:
    return MlaKernelSm100(config), make_signature()
