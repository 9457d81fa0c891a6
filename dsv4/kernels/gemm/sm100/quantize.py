"""The activation quantizer of the sm100 GEMM. It converts to E2M1 in hardware, and writes the layout of `pack_tiles`.

K is padded with zeros. The last tile's rows past M stay unwritten: they affect only outputs that are never stored.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsv4.formats.weight_packing_sm100 import ROW_BYTES, SCALE_BYTES, TILE_N
from dsv4.kernels.common.control_flow import if_then
from dsv4.kernels.common.params import get_address
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import bitcast_to_b32, bitcast_to_f32, divmod_u32
from dsv4.kernels.common.ptx.convert import pack_e2m1x8
from dsv4.kernels.common.ptx.tcgen05 import SCALE_TILE_BYTES
from dsv4.kernels.elementwise import quantize
from dsv4.kernels.elementwise.quantize import BlockCoord, QuantizeKernel, ScaledBlock
from dsv4.kernels.gemm.sm100.config import TileQuantizeConfig


def _store_tiled(
    words: list[Int32], scale_byte: Int32, coord: BlockCoord, out: cute.Tensor, scales: cute.Tensor
) -> None:
    m_tile, row = divmod_u32(Int32(coord.token_idx), out.shape[1] >> 7)
    tile_idx, block_idx = Int64(m_tile * ((coord.num_blocks + 15) >> 4) + (coord.block_idx >> 4)), coord.block_idx & 15
    offset = row * ROW_BYTES + (block_idx * 8 ^ (row & 7) * 16)
    memory.store_global(get_address(out) + tile_idx * Int64(out.shape[1]) + Int64(offset), words)
    group_idx, row = divmod_u32(row, TILE_N)
    offset = group_idx * SCALE_BYTES + (block_idx >> 2) * SCALE_TILE_BYTES
    offset = offset + (row & 31) * 16 + (row >> 5) * 4 + (block_idx & 3)
    memory.store_global_u8(get_address(scales) + tile_idx * Int64(scales.shape[1]) + Int64(offset), scale_byte)


class TileQuantizer(QuantizeKernel):
    """`out` and `scales` have a row for each (M tile, K tile). Their widths determine `tile_m`."""

    def store_block(self, block: ScaledBlock, coord: BlockCoord, out: cute.Tensor, scales: cute.Tensor) -> None:
        values: list[Float32] = [
            bitcast_to_f32(bitcast_to_b32(magnitude) | sign)
            for magnitude, sign in zip(block.magnitudes, block.get_sign_bits(), strict=True)
        ]
        _store_tiled([pack_e2m1x8(values[:8]), pack_e2m1x8(values[8:])], block.get_scale_byte(), coord, out, scales)

    def store_padding(self, coord: BlockCoord, out: cute.Tensor, scales: cute.Tensor) -> None:
        with if_then(coord.block_idx < (coord.num_blocks + 15 & -16)):
            _store_tiled([Int32(0)] * 2, Int32(0), coord, out, scales)


def build(config: TileQuantizeConfig) -> tuple[TileQuantizer, tuple[Any, ...]]:
    return TileQuantizer(config), quantize.build(config)[1]
