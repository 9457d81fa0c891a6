"""MLA on Hopper.

The softmax warpgroup keeps six of the nine query chunks in registers, which leaves shared memory the capacity for five
half tiles and the bandwidth to feed the tensor cores. A tile takes about 2,900 cycles, 2,176 of them in MMAs.

Memory delivers a tile in about 5,700 cycles when all SMs load, so up to 128 rows per request the kernel is
memory-bound.
"""

from typing import Any

from cutlass import Float32, Int32, Int64

from dsv4.kernels.attention.mainloop_m64.pipeline import GROUP_HALF_BYTES, get_matrix_address, get_matrix_offset
from dsv4.kernels.attention.mainloop_m64.sm90 import PvWarpgroupSm90, SoftmaxWarpgroupSm90
from dsv4.kernels.attention.mla.combine_gmem import QUAD_STRIDE, get_partial_offset
from dsv4.kernels.attention.mla.config import MlaConfig
from dsv4.kernels.attention.mla.consumers import CausalSoftmaxWarpgroup, StagingPvWarpgroup
from dsv4.kernels.attention.mla.kernel import MlaKernel
from dsv4.kernels.attention.mla.params import MlaParams, make_signature
from dsv4.kernels.common.control_flow import if_then
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.convert import pack_16x2
from dsv4.kernels.common.ptx.warp import get_lane_idx, shuffle_idx


class MlaSoftmaxSm90(CausalSoftmaxWarpgroup, SoftmaxWarpgroupSm90):
    pass


class MlaPvSm90(StagingPvWarpgroup, PvWarpgroupSm90):
    def store_partial(self, address: Int64, row_count: Int32) -> None:
        # The shuffle keeps ptxas from hoisting the offsets, which would spill.
        lane_idx, acc_o = shuffle_idx(get_lane_idx(), get_lane_idx()), self.acc_o.get()
        for i in range(2):
            row = 16 * self.warp_idx + (lane_idx >> 2) + 8 * i
            start = address + Int64(get_partial_offset(row, 256 * self.half_idx + 2 * (lane_idx & 3)))
            with if_then(16 * self.warp_idx + 8 * i < row_count):
                for j in range(32):
                    memory.store_global(start + 2 * j * QUAD_STRIDE, acc_o[4 * j + 2 * i : 4 * j + 2 * i + 2])

    def stage_output(self, factors: list[Float32]) -> None:
        row_address = self.stage.get_half_address(self.half_idx) + get_matrix_offset(self.warp_idx, GROUP_HALF_BYTES)
        acc_o = self.acc_o.get()
        for k_step in range(16):
            scaled = [x * factors[i >> 1 & 1] for i, x in enumerate(acc_o[8 * k_step : 8 * k_step + 8])]
            memory.stmatrix(get_matrix_address(row_address, k_step), pack_16x2(scaled))


class MlaKernelSm90(MlaKernel):
    register_counts = 160, 32

    def make_softmax_warpgroup(self, params: MlaParams, warp_idx: Int32) -> MlaSoftmaxSm90:
        return MlaSoftmaxSm90(self.layout, params.scale, warp_idx)

    def make_pv_warpgroup(self, params: MlaParams, half_idx: Int32, warp_idx: Int32) -> MlaPvSm90:
        return MlaPvSm90(self.layout, params, half_idx, warp_idx)


def build(config: MlaConfig) -> tuple[MlaKernelSm90, tuple[Any, ...]]:
    return MlaKernelSm90(config), make_signature()
