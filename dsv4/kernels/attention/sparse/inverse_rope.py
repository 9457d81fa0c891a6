"""Inverse RoPE on the output accumulator. It is linear, so each KV split applies it to its own partial result."""

import math
from collections.abc import Sequence

from cutlass import Float32, Int32, Int64

from dsv4.formats.kv_cache import NOPE_DIM, ROPE_DIM
from dsv4.kernels.attention.sparse.epilogue import OutputAccumulator
from dsv4.kernels.attention.sparse.params import SparseParams
from dsv4.kernels.common.control_flow import RegisterArray, if_then
from dsv4.kernels.common.ptx import memory

FIRST_ROPE_PAIR = NOPE_DIM // 2


def load_cos_sin(params: SparseParams, token: Int32, pairs: Sequence[Int32]) -> list[list[Float32]]:
    """The cosine and sine of each RoPE channel pair in `pairs`, or NaNs if the token's position is out of range."""
    low, high = memory.load_global(params.positions + Int64(token) * 8, 2)
    row, is_valid = params.cos_sin.get_row_address(low), (high == 0) & (low >= 0) & (low < params.cos_sin_rows)
    addresses = ([row + Int64(4 * pair) + offset for offset in (0, 2 * ROPE_DIM)] for pair in pairs)
    return [[memory.load_global_or(x, [Float32(math.nan)], is_valid)[0] for x in both] for both in addresses]


def apply_inverse_rope(acc_o: Sequence[Float32], i: int, pair_bit: int, cos: Float32, sin: Float32) -> Float32:
    """Element `i` after the rotation. The indices of the two channels of a pair differ in `pair_bit`."""
    return acc_o[i] * cos + acc_o[i ^ pair_bit] * (-sin if i & pair_bit else sin)


class InverseRope:
    def __init__(self, acc_o: OutputAccumulator, token: Int32) -> None:
        """Start loading the cosines and sines of `token`."""
        cta, params = acc_o.cta, acc_o.cta.params
        self._blocks = [acc_o.blocks[block_idx] for block_idx in acc_o.rope_blocks]
        pairs = [acc_o.get_channel_pair(block_idx) - FIRST_ROPE_PAIR for block_idx in acc_o.rope_blocks]
        self._is_enabled = (params.positions != 0) & (cta.warp >= acc_o.first_rope_warp)
        self._cos_sin = RegisterArray([Float32(math.nan)] * (2 * len(pairs)))
        with if_then(self._is_enabled):
            self._cos_sin.set([x for cos_sin in load_cos_sin(params, token, pairs) for x in cos_sin])

    def apply_rotation(self) -> None:
        with if_then(self._is_enabled):
            cos_sin = self._cos_sin.get()
            for block, cos, sin in zip(self._blocks, cos_sin[::2], cos_sin[1::2], strict=True):
                values = block.get()
                block.set([apply_inverse_rope(values, i, 2, cos, sin) for i in range(len(values))])
