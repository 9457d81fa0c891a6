"""The private NVFP4 operand layout of the sm100 GEMM: tiles that are already in their shared-memory layout.

    values   [row tile, K / 256, row, 128 bytes], with each row's 16-byte chunk c at index c ^ (row % 8)
    scales   [row tile, K / 256, 128 rows, 64 of K, 512 bytes], in the order of `formats.nvfp4.swizzle_scales`

A weight tile has 128 rows, and holds its values and then its scales. The rows are permuted so that a warp loads from
TMEM the same accumulator rows that it would hold in the sm90 kernel.
"""

import torch
from torch.nn.functional import pad

from dsv4.formats import nvfp4
from dsv4.formats.weight_format import NVFP4, PackedWeights

TILE_N, TILE_K = 128, 256
"""A pipeline stage holds one weight tile of this size."""
ROW_BYTES, _SCALES_PER_ROW = NVFP4.count_value_bytes(1, TILE_K), NVFP4.count_scale_bytes(1, TILE_K)
_VALUE_BYTES, SCALE_BYTES = TILE_N * ROW_BYTES, TILE_N * _SCALES_PER_ROW


def _swizzle_values(values: torch.Tensor) -> torch.Tensor:
    """Apply the 128-byte swizzle, which is its own inverse, to contiguous rows of 128 bytes."""
    chunk_idx = torch.arange(64, device=values.device)
    return values.view(-1, 64, 16).index_select(1, chunk_idx ^ chunk_idx >> 3).view(values.shape)


def _pad_matrix(matrix: torch.Tensor, row_multiple: int, column_multiple: int) -> torch.Tensor:
    return pad(matrix.view(torch.uint8), (0, -matrix.shape[1] % column_multiple, 0, -len(matrix) % row_multiple))


def _split_tiles(matrix: torch.Tensor, tile_rows: int, row_bytes: int) -> torch.Tensor:
    """Convert a matrix to [row tile, K tile, row, bytes]."""
    padded = _pad_matrix(matrix, tile_rows, row_bytes)
    return padded.unflatten(1, (-1, row_bytes)).unflatten(0, (-1, tile_rows)).transpose(1, 2)


def pack_tiles(values: torch.Tensor, scales: torch.Tensor, tile_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert `values` [rows, K/2] and `scales` [rows, K/16] to bytes [row tile, K tile, ...], padded with zeros."""
    value_tiles = _swizzle_values(_split_tiles(values, tile_rows, ROW_BYTES).contiguous()).flatten(2)
    return value_tiles, nvfp4.swizzle_scales(_split_tiles(scales, tile_rows, _SCALES_PER_ROW))


def _permute_to_lane_order(matrix: torch.Tensor) -> torch.Tensor:
    """Move row 64h + 16q + 2g + i of each tile to TMEM lane 32q + 16h + 8i + g."""
    return _pad_matrix(matrix, TILE_N, 1).unflatten(0, (-1, 2, 4, 8, 2)).permute(0, 2, 1, 4, 3, 5).flatten(0, 4)


def _permute_to_row_order(tiles: torch.Tensor) -> torch.Tensor:
    """Convert [row tile, K tile, TMEM lane, bytes] to a matrix."""
    return tiles.unflatten(2, (4, 2, 2, 8)).permute(0, 3, 2, 5, 4, 1, 6).flatten(5).flatten(0, 4)


def pack_weights(values: torch.Tensor, scales: torch.Tensor) -> PackedWeights:
    """Pack uint8 `values` [N, K/2] and finite, non-negative E4M3 `scales` [N, K/16]."""
    tiles = pack_tiles(_permute_to_lane_order(values), _permute_to_lane_order(scales) & 0x7F, TILE_N)
    return PackedWeights(torch.cat(tiles, dim=-1))


def has_sm100_layout(packed: PackedWeights) -> bool:
    """Whether `packed` came from this module, and not from `weight_packing`."""
    return packed.shape[-1] == _VALUE_BYTES + SCALE_BYTES


def unpack_weights(packed: PackedWeights, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the values and scales that `pack_weights` was given for an `n` x `k` matrix."""
    value_tiles = _swizzle_values(packed[..., :_VALUE_BYTES].contiguous()).unflatten(-1, (TILE_N, ROW_BYTES))
    scale_tiles = nvfp4.unswizzle_scales(packed[..., _VALUE_BYTES:], TILE_N, _SCALES_PER_ROW)
    values, scales = _permute_to_row_order(value_tiles), _permute_to_row_order(scale_tiles)
    return values[:n, : k // 2].contiguous(), scales[:n, : k // 16].contiguous().view(torch.float8_e4m3fn)
