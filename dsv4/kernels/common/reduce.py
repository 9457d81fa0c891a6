"""Reductions, scans and transposes across the lanes of a warp."""

from collections.abc import Callable, Iterable
from typing import Any

from cutlass import Int32

from dsv4.kernels.common.control_flow import select
from dsv4.kernels.common.ptx.warp import get_lane_idx, shuffle_idx, shuffle_xor


def reduce_warp(combine: Callable[[Any, Any], Any], value: Any, lane_masks: Iterable[int] = (1, 2, 4, 8, 16)) -> Any:
    """All-reduce `value` over the lanes whose indices differ only in the bits `lane_masks`."""
    for lane_mask in lane_masks:
        value = combine(value, shuffle_xor(value, lane_mask))
    return value


def scan_warp_inclusive(value: Int32) -> Int32:
    """The sum of `value` over this lane and the lower lanes."""
    for distance in (1, 2, 4, 8, 16):
        value += select(get_lane_idx() >= distance, shuffle_idx(value, get_lane_idx() - distance), 0)
    return value


def transpose_quad(words: list[Int32]) -> list[Int32]:
    """A 4 x 4 transpose in each group of four lanes: its lane i gets `words[i]` of each of the four."""
    words = list(words)
    for bit in (1, 2):
        is_upper = (get_lane_idx() & bit) != 0
        for low in (0, 3 - bit):
            a, b = words[low], words[low + bit]
            other = shuffle_xor(select(is_upper, a, b), bit)
            words[low], words[low + bit] = select(is_upper, other, a), select(is_upper, b, other)
    return words
