"""The private NVFP4 weight layout of the sm80 and sm90 GEMMs, which `kernels/gemm/operands/nvfp4.py` reads.

Weights are tiled into 64 x 64 blocks, stored as [N block, K block, 2304 bytes]. Leading dimensions, such as experts,
are preserved. A block holds what a warpgroup's 128 threads need for four MMA k-steps:

    2048 bytes   four words of E2M1 values per thread, one per k-step. Threads 4p to 4p + 3 hold rows 2p and 2p + 1
     256 bytes   two words of scales for each such pair of rows

A word of values becomes an MMA fragment of four registers. Its bits are permuted so that a shift and a mask convert
each value to a BF16 scaled by 2^-126. A scale byte is the low five exponent bits and the top three mantissa bits of the
scale as a BF16, scaled by 2^119. Zero has no such encoding, so the values that have a zero scale are set to zero.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch.nn.functional import pad

from dsv4.formats.weight_format import NVFP4, WEIGHT_BLOCK, PackedWeights

# For each register of a fragment, the positions of a value's mantissa, low exponent, high exponent and sign bits.
_NIBBLE_BIT_POSITIONS = [(6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (14, 10, 11, 13)]
_VALUE_BIT_POSITIONS = [bit + half for bits in _NIBBLE_BIT_POSITIONS for half in (0, 16) for bit in bits]
# For the bytes (k-step, row) = (0, 0), (0, 1), (1, 0), (1, 1). The second k-step's are read after rotating left by 8.
_SCALE_BIT_POSITIONS = [(first + bit) % 32 for first in (4, 20, 28, 12) for bit in range(8)]
_CHUNK_BYTES = 1 << 22


def _make_scale_table() -> torch.Tensor:
    """Return the stored byte for each non-negative finite E4M3 bit pattern."""
    scales = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    return ((scales * 2.0**119).bfloat16().view(torch.int16) >> 4).to(torch.uint8)


def _look_up(table: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return table.to(indices.device).index_select(0, indices.int().flatten()).view(indices.shape)


def _pack_words(parts: Sequence[torch.Tensor], positions: Sequence[int]) -> torch.Tensor:
    """Build int32 words from four byte tensors: bit i of `parts[j]` goes to bit `positions[8 * j + i]`."""
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    tables = (bits << torch.tensor(positions).view(4, 1, 8)).sum(-1).to(parts[0].device, torch.int32)
    return reduce(torch.Tensor.bitwise_or_, map(_look_up, tables, parts))


def _permute_bits(data: torch.Tensor, positions: Sequence[int]) -> torch.Tensor:
    """Move bit i of each four bytes of the last dimension to bit `positions[i]`."""
    return _pack_words(data.unflatten(-1, (-1, 4)).unbind(-1), positions).view(torch.uint8)


def _invert_permutation(positions: Sequence[int]) -> list[int]:
    return [positions.index(bit) for bit in range(32)]


def _convert_in_chunks(convert: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """Apply `convert` to a few N blocks at a time, which bounds the memory of its intermediates."""
    step = max(1, _CHUNK_BYTES // tensors[0][0].numel())
    result = None
    for start in range(0, len(tensors[0]), step):
        chunk = convert(*(tensor[start : start + step] for tensor in tensors))
        result = chunk.new_empty(len(tensors[0]), *chunk.shape[1:]) if result is None else result
        result[start : start + step] = chunk
    assert result is not None
    return result


def _pack_blocks(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    num_n_blocks, scales = len(values), scales & 0x7F
    # (row pair, row, K block, k-step, half, thread) -> (K block, row pair, thread, k-step) of words of (half, row)
    values = (values.unflatten(-1, (-1, 8)) * (scales != 0)[..., None]).reshape(num_n_blocks, 32, 2, -1, 4, 2, 4)
    words = _pack_words([values[:, :, row, :, :, half] for half in (0, 1) for row in (0, 1)], _VALUE_BIT_POSITIONS)
    values = words.permute(0, 2, 1, 4, 3).flatten(2).view(torch.uint8)
    # (row pair, row, K block, k-step) -> (K block, row pair, k-step, row)
    scales = _look_up(_make_scale_table(), scales).view(num_n_blocks, 32, 2, -1, 4).permute(0, 3, 1, 4, 2).flatten(2)
    return torch.cat([values, _permute_bits(scales, _SCALE_BIT_POSITIONS)], dim=-1)


def _unpack_values(packed: torch.Tensor) -> torch.Tensor:
    values = _permute_bits(packed[..., : NVFP4.block_value_bytes], _invert_permutation(_VALUE_BIT_POSITIONS))
    return values.unflatten(-1, (32, 4, 4, 2, 2)).permute(0, 2, 6, 1, 4, 5, 3).reshape(len(packed), WEIGHT_BLOCK, -1)


def _unpack_scales(packed: torch.Tensor) -> torch.Tensor:
    e4m3_table = torch.zeros(256, dtype=torch.uint8)
    e4m3_table[_make_scale_table().long()] = torch.arange(127, dtype=torch.uint8)
    stored = _permute_bits(packed[..., NVFP4.block_value_bytes :], _invert_permutation(_SCALE_BIT_POSITIONS))
    scales = _look_up(e4m3_table, stored)
    return scales.unflatten(-1, (32, 4, 2)).permute(0, 2, 4, 1, 3).reshape(len(packed), WEIGHT_BLOCK, -1)


def pack_weights(values: torch.Tensor, scales: torch.Tensor) -> PackedWeights:
    """Pack uint8 `values` [..., N, K/2] and finite, non-negative E4M3 `scales` [..., N, K/16], padding with zeros."""
    *leading_shape, n, scales_per_row = scales.shape
    row_padding, scale_padding = -n % WEIGHT_BLOCK, -scales_per_row % 4
    scales = scales.view(torch.uint8)
    if row_padding or scale_padding:
        values = pad(values, (0, scale_padding * 8, 0, row_padding))
        scales = pad(scales, (0, scale_padding, 0, row_padding))
    n_blocks = (part.reshape(-1, WEIGHT_BLOCK, part.shape[-1]) for part in (values, scales))
    return PackedWeights(_convert_in_chunks(_pack_blocks, *n_blocks).unflatten(0, (*leading_shape, -1)))


def unpack_weights(packed: PackedWeights, n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the values and scales that `pack_weights` was given for an `n` x `k` matrix."""
    shape = (*packed.shape[:-3], packed.shape[-3] * WEIGHT_BLOCK, -1)
    values, scales = (
        _convert_in_chunks(convert, packed.flatten(0, -3)).view(shape) for convert in (_unpack_values, _unpack_scales)
    )
    return values[..., :n, : k // 2].contiguous(), scales[..., :n, : k // 16].contiguous().view(torch.float8_e4m3fn)
