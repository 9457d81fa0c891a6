"""The NVFP4 activation quantizer, for every architecture. It is bit-identical to `formats.nvfp4.quantize`.

A CTA handles one token, or several short ones, and a thread handles blocks of 16 values. A first pass finds the token's
absolute maximum (amax), unless the global scale is static. The second pass rereads the row from the cache.
The roofline bound is 2 bytes read for each value.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsv4.formats import nvfp4
from dsv4.kernels.common.control_flow import Register, for_range, if_else, select
from dsv4.kernels.common.params import CUTLASS_DTYPES, get_address, make_contiguous_fake, make_strided_fake
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import (
    abs_f32,
    bitcast_to_b32,
    bitcast_to_f32,
    ceil_div_u32,
    div_rn_f32,
    fma_f32,
    make_b32,
    max_s32,
    min_f32,
    min_s32,
)
from dsv4.kernels.common.ptx.convert import (
    F32_EXPONENT_MASK,
    max_16x2,
    pack_16x2,
    round_magnitude,
    unpack_16x2,
    unpack_pair,
)
from dsv4.kernels.common.reduce import reduce_warp
from dsv4.kernels.elementwise.config import QuantizeConfig

MIN_THREADS, MAX_THREADS = 128, 512
NAN_BITS = 0x7FC00000


def scale_magnitudes(values: Sequence[Float32], dequant_scale: Float32) -> list[Float32]:
    """min(|value| / `dequant_scale`, 6), or 0 unless `dequant_scale` > 0. Each quotient is correctly rounded."""
    # All values share one reciprocal. A power of two moves both operands away from the limits of FP32's range,
    # where the FMA correction below would fail.
    prescale = select(dequant_scale < 1.0, Float32(2.0**64), Float32(2.0**-64))
    divisor = select(dequant_scale > 0.0, dequant_scale * prescale, Float32(1))
    reciprocal = select(dequant_scale > 0.0, div_rn_f32(1.0, divisor), Float32(0))
    magnitudes = []
    for value in values:
        magnitude = min_f32(abs_f32(value) * prescale, divisor * nvfp4.E2M1_MAX)
        estimate = magnitude * reciprocal
        magnitudes.append(fma_f32(fma_f32(estimate, -divisor, magnitude), reciprocal, estimate))
    return magnitudes


def compute_amax_bits(pairs: Sequence[Int32], dtype: str) -> Int32:
    """The absolute maximum, as FP32 bits. As integers, NaNs compare above every number, so they propagate."""
    pair = reduce(partial(max_16x2, dtype=dtype), (pair & 0x7FFF7FFF for pair in pairs))
    return max_s32(*map(bitcast_to_b32, unpack_pair(pair, dtype)))


class ScaledBlock(NamedTuple):
    """A block of 16 values, and their magnitudes divided by `dequant_scale`, not yet rounded to E2M1."""

    magnitudes: list[Float32]
    values: list[Float32]
    dequant_scale: Float32
    """The block scale times the global scale."""
    scale: Float32
    scale_bits: Int32
    is_not_nan: cutlass.Boolean

    def get_sign_bits(self) -> list[Int32]:
        """The signs as FP32 bits. A block whose `dequant_scale` is not positive has only positive zeros."""
        sign_bit = select(self.dequant_scale > 0.0, make_b32(0x80000000), Int32(0))
        return [bitcast_to_b32(value) & sign_bit for value in self.values]

    def get_scale_byte(self) -> Int32:
        return select(self.is_not_nan, self.scale_bits, Int32(0x7F))


class BlockCoord(NamedTuple):
    token_idx: Int64
    block_idx: Int32
    num_blocks: Int32
    """The blocks of the token, or 0 if `token_idx` is out of range."""


class QuantizeKernel:
    def __init__(self, config: QuantizeConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        static_scale: cute.Tensor,
        out: cute.Tensor,
        scales: cute.Tensor,
        token_scales: cute.Tensor,
        clipped_blocks: cute.Tensor,
        is_static: Int32,
        counts_clipped: Int32,
        stream: Any,
    ) -> None:
        threads_per_token = cutlass.min(ceil_div_u32(x.shape[1], 32 * nvfp4.NVFP4_BLOCK) * 32, MAX_THREADS)
        tokens_per_cta = ceil_div_u32(Int32(MIN_THREADS), threads_per_token)
        self.quantize_nvfp4(
            x, static_scale, out, scales, token_scales, clipped_blocks, is_static, counts_clipped
        ).launch(
            grid=(ceil_div_u32(x.shape[0], tokens_per_cta), 1, 1),
            block=(threads_per_token, tokens_per_cta, 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            smem=128,
            stream=stream,
            use_pdl=self.config.use_pdl,
        )

    @cute.kernel
    def quantize_nvfp4(
        self,
        x: cute.Tensor,
        static_scale: cute.Tensor,
        out: cute.Tensor,
        scales: cute.Tensor,
        token_scales: cute.Tensor,
        clipped_blocks: cute.Tensor,
        is_static: Int32,
        counts_clipped: Int32,
    ) -> None:
        self._run_thread(x, static_scale, out, scales, token_scales, clipped_blocks, is_static, counts_clipped)

    def _run_thread(self, *arguments: Any) -> None:
        x, static_scale, out, scales, token_scales, clipped_blocks, is_static, counts_clipped = arguments
        thread_idx, token_in_cta, _ = cute.arch.thread_idx()
        threads_per_token, tokens_per_cta, _ = cute.arch.block_dim()
        token_idx = Int64(cute.arch.block_idx()[0] * tokens_per_cta + token_in_cta)
        num_blocks = select(token_idx < x.shape[0], x.shape[1] >> 4, Int32(0))
        smem_address = memory.get_smem_base() + token_in_cta * (threads_per_token >> 3)
        row_address = get_address(x) + token_idx * x.stride[0] * 2
        if self.config.use_pdl:
            sync.griddepcontrol_launch_dependents()
            sync.griddepcontrol_wait()
        scale_register = Register(Float32(0))

        def use_static_scale() -> None:
            (bits,) = memory.load_global(get_address(static_scale))
            scale_register.value = bitcast_to_f32(
                select((bits > 0) & (bits < F32_EXPONENT_MASK), bits, Int32(NAN_BITS))
            )

        def use_dynamic_scale() -> None:
            scale_register.value = self.compute_global_scale(
                row_address, num_blocks, thread_idx, threads_per_token, smem_address
            )

        if_else(is_static != 0, use_static_scale, use_dynamic_scale)
        global_scale = scale_register.value
        memory.store_global(
            get_address(token_scales) + token_idx * 4, [global_scale], predicate=(thread_idx == 0) & (num_blocks > 0)
        )

        clipped_count = Register(Int32(0))
        with for_range(thread_idx, num_blocks, threads_per_token) as block_idx:
            pairs = self.load_block(row_address, block_idx)
            amax = bitcast_to_f32(compute_amax_bits(pairs, self.config.dtype))
            unclamped_scale = div_rn_f32(div_rn_f32(amax, nvfp4.E2M1_MAX), global_scale)
            clipped_count.value += Int32(unclamped_scale > nvfp4.CLIPPING_SCALE)
            block = self.scale_block(pairs, unclamped_scale, global_scale)
            self.store_block(block, BlockCoord(token_idx, block_idx, num_blocks), out, scales)
        self.store_padding(BlockCoord(token_idx, num_blocks + thread_idx, num_blocks), out, scales)
        memory.red_add_u64(
            get_address(clipped_blocks),
            clipped_count.value,
            predicate=(counts_clipped != 0) & (clipped_count.value > 0),
        )

    def load_block(self, row_address: Int64, block_idx: Int32) -> list[Int32]:
        return [pair for half in (0, 16) for pair in memory.load_global(row_address + Int64(block_idx) * 32 + half, 4)]

    def compute_global_scale(
        self, row_address: Int64, num_blocks: Int32, thread_idx: Int32, threads_per_token: Int32, smem_address: Int32
    ) -> Float32:
        """The token's dynamic global scale. Every thread of the CTA calls this, since it has a barrier."""
        thread_amax = Register(Int32(0))
        with for_range(thread_idx, num_blocks, threads_per_token) as block_idx:
            pairs = self.load_block(row_address, block_idx)
            thread_amax.value = max_s32(thread_amax.value, compute_amax_bits(pairs, self.config.dtype))
        lane_idx = thread_idx & 31
        memory.store_shared(
            smem_address + (thread_idx >> 5) * 4, [reduce_warp(max_s32, thread_amax.value)], predicate=lane_idx == 0
        )
        cute.arch.sync_threads()
        (amax_bits,) = memory.load_shared(smem_address + min_s32(lane_idx, (threads_per_token >> 5) - 1) * 4)
        scale = div_rn_f32(bitcast_to_f32(reduce_warp(max_s32, amax_bits)), nvfp4.MAX_SCALED_VALUE)
        return select(scale < nvfp4.MIN_GLOBAL_SCALE, Float32(nvfp4.MIN_GLOBAL_SCALE), scale)

    def scale_block(self, pairs: list[Int32], unclamped_scale: Float32, global_scale: Float32) -> ScaledBlock:
        values = unpack_16x2(pairs, self.config.dtype)
        is_not_nan = unclamped_scale >= 0.0
        scale, scale_bits = round_magnitude(min_f32(unclamped_scale, nvfp4.MAX_BLOCK_SCALE), 3, 7)
        scale = select(is_not_nan, scale, bitcast_to_f32(Int32(NAN_BITS)))
        dequant_scale = scale * global_scale
        return ScaledBlock(
            scale_magnitudes(values, dequant_scale), values, dequant_scale, scale, scale_bits, is_not_nan
        )

    def store_block(self, block: ScaledBlock, coord: BlockCoord, out: cute.Tensor, scales: cute.Tensor) -> None:
        rounded = [round_magnitude(magnitude, 1, 1) for magnitude in block.magnitudes]
        get_sign_bits, scale = block.get_sign_bits(), block.scale
        flat_block_idx = coord.token_idx * Int64(coord.num_blocks) + Int64(coord.block_idx)
        if self.config.writes_dequantized:
            dequantized = [
                bitcast_to_f32(bitcast_to_b32(magnitude * scale) | sign)
                for (magnitude, _), sign in zip(rounded, get_sign_bits, strict=True)
            ]
            pairs = pack_16x2(dequantized, self.config.dtype)
            for half in range(2):
                memory.store_global(get_address(out) + flat_block_idx * 32 + half * 16, pairs[4 * half : 4 * half + 4])
            return
        e2m1_values = [bits | (sign >> 28 & 8) for (_, bits), sign in zip(rounded, get_sign_bits, strict=True)]
        words = [reduce(Int32.__or__, (e2m1_values[first + i] << 4 * i for i in range(8))) for first in (0, 8)]
        memory.store_global(get_address(out) + flat_block_idx * 8, words)
        memory.store_global_u8(get_address(scales) + flat_block_idx, block.get_scale_byte())

    def store_padding(self, coord: BlockCoord, out: cute.Tensor, scales: cute.Tensor) -> None:
        """Each thread calls this with one block past the end of its token. Row-major output has no padding."""


def build(config: QuantizeConfig) -> tuple[QuantizeKernel, tuple[Any, ...]]:
    """An argument that a call does not use may be any tensor of the expected dtype and rank."""
    x = make_strided_fake(CUTLASS_DTYPES[config.dtype], None, None, alignment=16)
    matrices = (
        make_contiguous_fake(x.element_type if config.writes_dequantized else cutlass.Uint8, None, None)
        for _ in range(2)
    )
    static_scale, clipped_blocks = (
        make_contiguous_fake(Float32, None, alignment=4),
        make_contiguous_fake(Int64, None, alignment=8),
    )
    return QuantizeKernel(config), (
        x,
        static_scale,
        *matrices,
        make_contiguous_fake(Float32, None),
        clipped_blocks,
        Int32(0),
        Int32(0),
    )
