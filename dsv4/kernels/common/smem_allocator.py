"""Lays out dynamic shared memory at trace time. The host can import this, to learn how much a config needs."""

from dsv4.kernels.common.config import MAX_SMEM_BYTES

MBARRIER_BYTES = 8


class SmemAllocator:
    """A bump allocator that returns addresses from `base` on. With the default `base` they are offsets."""

    def __init__(self, base: int = 0, capacity: int = MAX_SMEM_BYTES) -> None:
        self._base, self._capacity = base, capacity
        self.size = 0
        """The bytes allocated so far, with padding."""

    def allocate_bytes(self, byte_count: int, alignment: int = 1) -> int:
        offset = self.size + -(self._base + self.size) % alignment
        if offset + byte_count > self._capacity:
            raise ValueError(
                f"byte_count={byte_count} at offset {offset} exceeds the {self._capacity} bytes of shared memory"
            )
        self.size = offset + byte_count
        return self._base + offset

    def allocate_mbarriers(self, count: int = 1) -> int:
        return self.allocate_bytes(count * MBARRIER_BYTES, MBARRIER_BYTES)
