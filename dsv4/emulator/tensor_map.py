"""TMA descriptors, in the layout that the DSL's host code writes. That layout is private, so tests pin it."""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dsv4.emulator.faults import BadAccess, Unsupported
from dsv4.emulator.shared import CHUNK_BYTES, apply_swizzle

DESCRIPTOR_BYTES = 64  # of 128; the rest is undefined
_TYPES = {0: "u8", 1: "u16", 2: "u32", 3: "s32", 4: "u64", 5: "s64", 6: "f16", 7: "f32", 9: "f64", 10: "bf16", 11: "u4"}


class Box(NamedTuple):
    """The part of a box that lies inside the tensor: `columns` of the rows marked `inside`, found at `addresses`."""

    inside: np.ndarray
    columns: slice
    addresses: np.ndarray


class TensorMap(NamedTuple):
    base: int
    ptx_type: str
    swizzle_bytes: int  # 16 means no swizzle
    extents: list[int]
    strides: list[int]  # in bytes, from the second dimension on
    box: list[int]

    def count_bytes(self, elements: int) -> int:
        return elements * int(self.ptx_type.lstrip("usbf")) // 8

    def get_row_coordinates(self, coords: list[int]) -> list[np.ndarray]:
        """The outer coordinates of each row of the box."""
        if len(self.box) == 1:
            return []
        return [index.ravel() + start for index, start in zip(np.indices(self.box[:0:-1])[::-1], coords, strict=True)]

    def clip_box(self, first: int, rows: list[np.ndarray]) -> Box:
        start = self.count_bytes(first)
        if start % CHUNK_BYTES:
            raise BadAccess(f"a TMA box is misaligned: its first coordinate {first} must be a multiple of 16 bytes")
        low = max(-start, 0)
        high = max(min(self.count_bytes(self.box[0]), self.count_bytes(self.extents[0]) - start), low)
        inside, addresses = np.array([high > low]), np.array([self.base + start + low])
        for index, extent, stride in zip(rows, self.extents[1:], self.strides, strict=True):
            inside, addresses = inside & (index >= 0) & (index < extent), addresses + index * stride
        return Box(inside, slice(low, high), addresses[inside])

    def compute_shared_offsets(self, start: int, rows: int) -> np.ndarray:
        """Return the shared memory offset of each 16-byte chunk of the box."""
        return apply_swizzle(
            np.arange(start, start + rows * self.count_bytes(self.box[0]), CHUNK_BYTES), self.swizzle_bytes
        )


@lru_cache(maxsize=256)
def decode_descriptor(descriptor: bytes) -> TensorMap:
    words = struct.unpack("<16I", descriptor)
    modes, rank = words[2], (words[2] >> 4 & 7) + 1
    ptx_type = _TYPES.get(modes >> 7 & 15)
    # Of the other bits, 17 and 18 choose the L2 promotion and 21 is set for large tensors.
    if ptx_type is None or rank > 5 or modes & ~0x2667F2 or words[13] & 0xFFFFFF:
        raise Unsupported(f"the emulator does not model this tensor map: its mode words are {modes:#x}, {words[13]:#x}")
    tensor_map = TensorMap(
        base=words[0] | words[1] << 32,
        ptx_type=ptx_type,
        swizzle_bytes=CHUNK_BYTES << (modes >> 13 & 3),
        extents=[words[8 + i] + 1 for i in range(rank)],
        strides=[(words[3 + i] | (words[7] >> 4 * i & 15) << 32) << 4 for i in range(rank - 1)],
        box=[byte + 1 for byte in descriptor[55 : 55 + rank]],
    )
    row = tensor_map.count_bytes(tensor_map.box[0])
    if tensor_map.base % CHUNK_BYTES or row % CHUNK_BYTES:
        raise BadAccess(f"a tensor map's base {tensor_map.base:#x} or its rows of {row} bytes are misaligned")
    if tensor_map.swizzle_bytes not in (CHUNK_BYTES, row):
        raise Unsupported(
            f"the emulator does not model rows of {row} bytes under a {tensor_map.swizzle_bytes}-byte swizzle"
        )
    return tensor_map
