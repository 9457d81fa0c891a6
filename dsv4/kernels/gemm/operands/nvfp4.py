"""The `WeightOperand` of NVFP4. Dequantization is exact; `formats/weight_packing.py` describes the bit layout."""

from collections.abc import Callable
from typing import Any

from cutlass import Int32, Uint64

from dsv4.formats.weight_format import NVFP4
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import make_b32, mask_or, rotate_left
from dsv4.kernels.common.ptx.convert import broadcast_half
from dsv4.kernels.common.ptx.tcgen05 import tcgen05_mma_block_scaled


def get_block_offsets(thread_idx: Int32) -> tuple[Int32, Int32]:
    return thread_idx * 16, NVFP4.block_value_bytes + (thread_idx >> 2) * 8


def load_block(block_address: Int32, offsets: tuple[Int32, Int32]) -> list[Int32]:
    """Load four words of values and two of scales."""
    return memory.load_shared(block_address + offsets[0], 4) + memory.load_shared(block_address + offsets[1], 2)


def get_half_value_offset(slice_offset: Int32, lane_idx: Int32, half_idx: Int32) -> Int32:
    return slice_offset + lane_idx * 16 + half_idx * 8


def get_half_scale_offset(slice_offset: Int32, lane_idx: Int32, half_idx: Int32) -> Int32:
    return slice_offset + (lane_idx >> 2) * 8 + half_idx * 4


def load_half_block(addresses: tuple[Int32, Int32], value_offset: int, scale_offset: int) -> list[Int32]:
    """Load two words of values and one of scales."""
    return memory.load_shared(addresses[0] + value_offset, 2) + memory.load_shared(addresses[1] + scale_offset)


def dequantize_fragment(words: list[Int32], k_step: int, dtype: str, multiply: Callable[..., Int32]) -> list[Int32]:
    """`words` has a word of values for each k-step, and then a word of scales for every two."""
    num_k_steps = len(words) * 2 // 3
    values, scales = words[k_step], words[num_k_steps + k_step // 2]
    # The integer multiplication gathers the bits that the three shifts do not reach.
    shifted = [values, values << 3, values << 6, (values >> 10 & 0x001B001B) * 0x1084]
    pairs = [word & make_b32(0x81C081C0) for word in shifted]
    if dtype == "bf16":
        scales = mask_or(rotate_left(scales, k_step % 2 * 8), 0x0FF00FF0, 0x70007000)
    else:
        # FP16's fields are three bits higher. The same bits there mean 2^-14 times a value and 2^7 times a scale.
        pairs = [pair * 9 & make_b32(0x8E008E00) for pair in pairs]
        scales = rotate_left(scales, k_step % 2 * 8 + 3) & 0x7F807F80
    return [multiply(pair, broadcast_half(scales, i % 2), dtype) for i, pair in enumerate(pairs)]


def issue_block_scaled_mma(
    acc: Int32, a: Uint64, b: Uint64, scales: tuple[Int32, Int32], n: int, accumulate: Any, cta_group: int
) -> None:
    tcgen05_mma_block_scaled(acc, a, b, scales, n, accumulate, cta_group, dtype="e2m1")
