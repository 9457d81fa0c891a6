"""The compile-time signatures of the GEMMs, and the `GemmParams` that their kernels receive."""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8

from dsv4.formats.weight_format import WEIGHT_BLOCK
from dsv4.kernels.common.params import CUTLASS_DTYPES, get_address, make_contiguous_fake, make_strided_fake
from dsv4.kernels.common.ptx.arith import ceil_div_u32, divmod_u32
from dsv4.kernels.gemm.config import GemmConfig, TileShape


class GemmParams(NamedTuple):
    weights: Int64
    scale_bias: Int64
    """An FP32 scale and bias for each weight row, with N padded to whole blocks."""
    token_scales: Int64
    """Zero if there are none."""
    out: Int64
    m: Int32
    n: Int32
    num_n_blocks: Int32
    num_k_blocks: Int32
    num_m_tiles: Int32
    num_n_tiles: Int32
    k_tiles_per_split: Int32
    """A K tile fills one pipeline stage."""
    num_longer_splits: Int32
    """The number of splits that have `k_tiles_per_split + 1` K tiles."""
    chunks_per_split: Int32
    """The number of a tile's chunks that each CTA of a cluster reduces."""
    chunks_per_split_reciprocal: Int32
    """ceil(2^16 / `chunks_per_split`)"""


def make_common_signature(dtype: str, packed_tile_bytes: int) -> tuple[cute.Tensor, ...]:
    """Return fakes of every backend's `weights`, `scale_bias` (FP32 viewed as int32), `token_scales` and `out`."""
    out = make_contiguous_fake(CUTLASS_DTYPES[dtype], None, cute.sym_int(divisibility=8))
    return (
        make_contiguous_fake(Uint8, None, None, packed_tile_bytes),
        make_contiguous_fake(Int32, None),
        make_contiguous_fake(Float32, None),
        out,
    )


def make_16bit_signature(config: GemmConfig) -> tuple[Any, ...]:
    """Return fakes of 16-bit activations `x`, the common tensors and `has_token_scales`."""
    return (
        make_strided_fake(CUTLASS_DTYPES[config.dtype], None, None, alignment=16),
        *make_common_signature(config.dtype, config.weight_format.block_bytes),
        Int32(0),
    )


def make_params(
    tile: TileShape,
    weights: cute.Tensor,
    scale_bias: cute.Tensor,
    token_scales: Int64,
    out: cute.Tensor,
    num_k_blocks: Int32,
    num_splits: Any = 1,
    num_chunks: int = 1,
) -> GemmParams:
    """The `num_splits` CTAs of a cluster divide K, and the reduction of a tile's `num_chunks`, among them."""
    m, n = out.shape
    chunks_per_split = ceil_div_u32(Int32(num_chunks), num_splits)
    return GemmParams(
        get_address(weights),
        get_address(scale_bias),
        token_scales,
        get_address(out),
        m,
        n,
        ceil_div_u32(scale_bias.shape[0], 2 * WEIGHT_BLOCK),
        num_k_blocks,
        ceil_div_u32(m, tile.m),
        ceil_div_u32(n, tile.n),
        *divmod_u32(ceil_div_u32(num_k_blocks, tile.stage_k_blocks), num_splits),
        chunks_per_split,
        ceil_div_u32(Int32(1 << 16), chunks_per_split),
    )
