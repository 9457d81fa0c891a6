"""The m64 sparse attention kernel on Hopper.

A softmax thread keeps its 128 registers and holds half of the queries in them; a PV thread has 160 and a producer
thread 64. On an H100 a tile of BF16 rows takes about 3,100 cycles, 2,048 of them in MMAs. A tile of V4 rows takes
3,700, which is the time that a producer warp needs for its 900 instructions alongside the MMAs.
"""

import math
from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, Int64

from dsv4.formats.kv_cache import HEAD_DIM, NOPE_DIM
from dsv4.kernels.attention.mainloop_m64.sm90 import PvWarpgroupSm90, SoftmaxWarpgroupSm90
from dsv4.kernels.attention.sparse import inverse_rope
from dsv4.kernels.attention.sparse.m64.config import SparseM64Config
from dsv4.kernels.attention.sparse.m64.consumers import SparsePvWarpgroup, SparseSoftmaxWarpgroup
from dsv4.kernels.attention.sparse.m64.cta_context import M64CtaContext
from dsv4.kernels.attention.sparse.m64.kernel import SparseM64Kernel
from dsv4.kernels.attention.sparse.params import make_signature
from dsv4.kernels.common.control_flow import RegisterArray, if_then
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.convert import pack_pair
from dsv4.kernels.common.reduce import transpose_quad


class SparseSoftmaxSm90(SparseSoftmaxWarpgroup, SoftmaxWarpgroupSm90):
    pass


class SparsePvSm90(SparsePvWarpgroup, PvWarpgroupSm90):
    def get_heads(self, cta: M64CtaContext) -> tuple[list[Int32], Any]:
        heads = [cta.first_head + 16 * self.warp_idx + (cta.lane >> 2) + row for row in (0, 8)]
        return heads, (self.half_idx | cta.lane & 3) == 0

    def store_output(self, cta: M64CtaContext, token: Int32, heads: list[Int32], factors: list[Float32]) -> None:
        params = cta.params
        start = params.out.get_row_address(token, heads[0]) + Int64(self.half_idx * HEAD_DIM + 16 * (cta.lane & 3))

        def store_channels(channel: int, acc_o: Sequence[Float32]) -> None:
            for row, (head, factor) in enumerate(zip(heads, factors, strict=True)):
                for first in range(2 * row, len(acc_o), 16):
                    words = [pack_pair(acc_o[i] * factor, acc_o[i + 1] * factor) for i in range(first, first + 16, 4)]
                    address = start + params.out.head_stride_bytes * (8 * row) + 2 * channel + first // 16 * 64
                    memory.store_global(address, transpose_quad(words), predicate=head < params.num_heads)

        acc_o, nope_channels = self.acc_o.get(), NOPE_DIM - HEAD_DIM // 2
        store_channels(0, acc_o[: nope_channels // 2])
        rope_acc = RegisterArray(acc_o[nope_channels // 2 :])
        with if_then((self.half_idx == 1) & (params.positions != 0)):
            cos_sin = inverse_rope.load_cos_sin(params, token, [4 * j + (cta.lane & 3) for j in range(8)])
            rope_acc.set(
                [inverse_rope.apply_inverse_rope(rope_acc.get(), i, 1, *cos_sin[i // 4]) for i in range(len(rope_acc))]
            )
        store_channels(nope_channels, rope_acc.get())
        self.acc_o.set([Float32(math.nan)] * len(acc_o))  # Ends the live range of the old accumulator.


class SparseM64KernelSm90(SparseM64Kernel):
    def run_softmax_warpgroup(self, cta: M64CtaContext) -> None:
        SparseSoftmaxSm90(cta).run_loop()

    def run_pv_warpgroup(self, cta: M64CtaContext, half_idx: Int32) -> None:
        SparsePvSm90(cta, half_idx).run_loop()


def build(config: SparseM64Config) -> tuple[SparseM64KernelSm90, tuple[Any, ...]]:
    return SparseM64KernelSm90(config), make_signature(config)
