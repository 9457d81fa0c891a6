"""A weighted RMS norm, for every architecture. A CTA handles one token, and a thread eight channels.

At decode sizes it is latency-bound: one load, one barrier and one store.
"""

import operator
from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64

from dsv4.kernels.common.params import get_address, make_contiguous_fake, make_strided_fake
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import ceil_div_u32, rsqrt_approx
from dsv4.kernels.common.ptx.convert import pack_16x2, unpack_16x2
from dsv4.kernels.common.ptx.warp import get_lane_idx, get_thread_idx
from dsv4.kernels.common.reduce import reduce_warp
from dsv4.kernels.elementwise.config import MAX_NORM_WIDTH, NormConfig

CHANNELS_PER_THREAD = 8


def load_norm_weights(address: Int64, predicate: Any) -> list[Float32]:
    """Load eight FP32 weights, or return ones if `predicate` is false."""
    return [x for offset in (0, 16) for x in memory.load_global_or(address + offset, [Float32(1)] * 4, predicate)]


def sum_squares_warp(values: Sequence[Float32]) -> Float32:
    return reduce_warp(operator.add, sum(sum(value * value for value in values[i::4]) for i in range(4)))


class RmsNormKernel:
    def __init__(self, config: NormConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(self, x: cute.Tensor, weight: cute.Tensor, out: cute.Tensor, eps: Float32, stream: Any) -> None:
        self.rms_norm(x, weight, out, eps, 1.0 / Float32(x.shape[1])).launch(
            grid=(x.shape[0], 1, 1),
            block=(32 * ceil_div_u32(x.shape[1], 32 * CHANNELS_PER_THREAD), 1, 1),
            max_number_threads=(MAX_NORM_WIDTH // CHANNELS_PER_THREAD, 1, 1),
            smem=128,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=self.config.use_pdl,
        )

    @cute.kernel
    def rms_norm(
        self, x: cute.Tensor, weight: cute.Tensor, out: cute.Tensor, eps: Float32, inverse_width: Float32
    ) -> None:
        self._run_thread(x, weight, out, eps, inverse_width)

    def _run_thread(
        self, x: cute.Tensor, weight: cute.Tensor, out: cute.Tensor, eps: Float32, inverse_width: Float32
    ) -> None:
        token_idx, channel_idx = Int64(cute.arch.block_idx()[0]), Int64(get_thread_idx() * CHANNELS_PER_THREAD)
        is_valid, weight_address = channel_idx < x.shape[1], get_address(weight) + 4 * channel_idx
        if self.config.use_pdl:
            sync.griddepcontrol_launch_dependents()
            memory.prefetch_l2(weight_address, predicate=is_valid)
            sync.griddepcontrol_wait()
        x_address = get_address(x) + 2 * (token_idx * x.stride[0] + channel_idx)
        words, weights = (
            memory.load_global_or(x_address, [Int32(0)] * 4, is_valid),
            load_norm_weights(weight_address, is_valid),
        )
        values, smem_base, num_threads = unpack_16x2(words), memory.get_smem_base(), cute.arch.block_dim()[0]
        memory.store_shared(
            smem_base + 4 * (get_thread_idx() >> 5), [sum_squares_warp(values)], predicate=get_lane_idx() == 0
        )
        sync.barrier_sync(0, num_threads)
        (warp_sum,) = memory.load_shared_or(
            smem_base + 4 * get_lane_idx(), [Float32(0)], 32 * get_lane_idx() < num_threads
        )
        inverse_rms = rsqrt_approx(reduce_warp(operator.add, warp_sum) * inverse_width + eps)
        words = pack_16x2([value * inverse_rms * scale for value, scale in zip(values, weights, strict=True)])
        memory.store_global(
            get_address(out) + 2 * (token_idx * Int64(x.shape[1]) + channel_idx), words, predicate=is_valid
        )


def build(config: NormConfig) -> tuple[RmsNormKernel, tuple[Any, ...]]:
    x = make_strided_fake(BFloat16, None, None, alignment=16)
    return RmsNormKernel(config), (
        x,
        make_contiguous_fake(Float32, None),
        make_contiguous_fake(BFloat16, None, None),
        Float32(0),
    )
