"""Dequantizes V4 rows that are staged in shared memory to BF16 in shared memory, half of a row at a time.

Two lanes share a row, and each converts half of every 64-channel group. The caller supplies both layouts.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cutlass import Int32

from dsv4.kernels.common.control_flow import RegisterArray, if_else
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.convert import broadcast_half
from dsv4.kernels.common.ptx.warp import vote_any
from dsv4.kernels.kv_formats.config import KvFormat
from dsv4.kernels.kv_formats.e4m3 import (
    ADJACENT,
    NAN_PAIR,
    dequantize_to_bf16,
    flag_nan_bytes,
    has_large_scale,
    has_nan_flag,
    make_scale_multipliers,
)

GROUPS_PER_HALF = 4
_PREFETCH_DISTANCE = 3
"""ptxas does not move a load above a store, so loads are issued this many vectors ahead."""


class StagedVector(NamedTuple):
    """16 bytes of a staged row."""

    address: Int32
    group_idx: int
    vector_idx: int
    """Among this lane's vectors in the group."""

    def load_words(self) -> list[Int32]:
        return memory.load_shared(self.address, 4)


class StagedV4Dequantizer:
    def __init__(self, kv_format: KvFormat, group_stride_bytes: int) -> None:
        """`group_stride_bytes` is the distance between consecutive groups of a row in the destination."""
        self._kv_format, self._group_stride_bytes = kv_format, group_stride_bytes
        self._scale_words = RegisterArray([Int32(0)] * 2)

    def _is_rope(self, group_idx: int) -> bool:
        return group_idx * self._kv_format.scale_block >= self._kv_format.nope_dim

    def load_scales(self, address: Int32) -> None:
        """Load the row's seven UE8M0 scales into registers, one word for each half."""
        low, high = memory.load_shared(address, 2)
        self._scale_words.set([low, high & 0xFFFFFF])

    def dequantize_half(
        self,
        half_idx: int,
        get_source: Callable[[int], Int32],
        acquire_destination: Callable[[], None],
        get_destination: Callable[[], Int32],
    ) -> None:
        """`get_source` and `get_destination` return the swizzled address of this lane's first vector in group 0.

        `get_source` takes the lane's number of vectors in a group. `acquire_destination` runs before the first store.
        """
        first_group, group_bytes, vectors = GROUPS_PER_HALF * half_idx, self._kv_format.scale_block, []
        for group_idx in range(first_group, first_group + GROUPS_PER_HALF):
            count = 4 if self._is_rope(group_idx) else 2
            source = get_source(count)
            vectors += [StagedVector((source ^ 16 * i) + group_idx * group_bytes, group_idx, i) for i in range(count)]
        # Interleaving RoPE, which is only copied, hides the latency of its loads.
        vectors.sort(key=lambda x: x.vector_idx + first_group if self._is_rope(x.group_idx) else x.group_idx)
        prefetched = [vector.load_words() for vector in vectors[:_PREFETCH_DISTANCE]]
        scales = self._scale_words.get()[half_idx]
        any_large_scale = vote_any(has_large_scale(scales))
        acquire_destination()
        store_vectors = partial(self._store_vectors, vectors, prefetched, scales, get_destination)
        if_else(any_large_scale, partial(store_vectors, True), partial(store_vectors, False))

    def _store_vectors(
        self,
        vectors: list[StagedVector],
        prefetched: list[list[Int32]],
        scales: Int32,
        get_destination: Callable[[], Int32],
        any_large_scale: bool,
    ) -> None:
        multipliers, loaded = make_scale_multipliers([scales], any_large_scale), list(prefetched)
        destination, nan_flags = get_destination(), Int32(0)
        for index, (_, group_idx, vector_idx) in enumerate(vectors):
            words = loaded[index]
            if not self._is_rope(group_idx):
                nan_flags = flag_nan_bytes(nan_flags, *words)
                multiplier = broadcast_half(multipliers[group_idx % GROUPS_PER_HALF // 2], group_idx % 2)
                words = [
                    dequantize_to_bf16(word, selector, multiplier, any_large_scale)
                    for word in words
                    for selector in ADJACENT
                ]
            loaded += [vector.load_words() for vector in vectors[len(loaded) :][:1]]
            group_offset = group_idx % GROUPS_PER_HALF * self._group_stride_bytes
            for chunk_idx, first in enumerate(range(0, len(words), 4), vector_idx * len(words) // 4):
                memory.store_shared((destination ^ 16 * chunk_idx) + group_offset, words[first : first + 4])
        # One NaN anywhere in the key makes all of its scores NaN.
        memory.store_shared(destination, [Int32(NAN_PAIR)], predicate=has_nan_flag(nan_flags))
