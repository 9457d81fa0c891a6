"""One CTA's shared memory. As on a GPU, an address holds the CTA's rank in its cluster from bit 24 up."""

import numpy as np

from dsv4.emulator.faults import BadAccess
from dsv4.emulator.memory import Windows
from dsv4.emulator.races import Access, Agents, History

RANK_SHIFT = 24
OFFSET_MASK = (1 << RANK_SHIFT) - 1
FIRST_OFFSET = 1024  # the driver reserves the lower offsets
GENERIC_BASE = 1 << 56  # the shared window of the generic address space, above all host addresses
CHUNK_BYTES = 16


def apply_swizzle(offsets: np.ndarray, swizzle_bytes: int) -> np.ndarray:
    """Apply the 32, 64 or 128-byte swizzle to `offsets`. `swizzle_bytes=16` is the identity."""
    return offsets ^ (offsets >> 3 & (swizzle_bytes - CHUNK_BYTES))


def get_swizzle_name(swizzle_bytes: int) -> str:
    return "no swizzle" if swizzle_bytes == CHUNK_BYTES else f"{swizzle_bytes}-byte swizzle"


class SharedMemory:
    """Accesses are rows of at most 16 bytes, aligned to their size.

    The history has a cell for each 16-byte chunk. The first narrower access splits a chunk into cells of
    `granularity` bytes.
    """

    def __init__(self, name: str, end: int, fill_byte: int, granularity: int, agents: Agents | None) -> None:
        self._name = name
        self._end = end
        chunks = -(-end // CHUNK_BYTES)
        self.bytes = np.full(chunks * CHUNK_BYTES, fill_byte, np.uint8)
        self._windows = Windows(self.bytes)
        self._chunks = self.bytes.reshape(chunks, CHUNK_BYTES)
        self._granularity = granularity
        self._parts = np.arange(CHUNK_BYTES // granularity)
        self._first_part = np.zeros(chunks, np.intp)  # 0 until the chunk is split
        self._cell_count = chunks
        self.history = History(agents, chunks, self._describe_cell) if agents else None

    def read_rows(self, offsets: np.ndarray, size: int, access: Access) -> np.ndarray:
        self.require_in_bounds(offsets, size)
        if self.history:
            self.history.record_read(self._get_cells(offsets, size), access)
        return self._chunks.take(offsets >> 4, axis=0) if size == CHUNK_BYTES else self._windows[size][offsets]

    def write_rows(self, offsets: np.ndarray, data: np.ndarray, access: Access) -> None:
        size = data.shape[1]
        self.require_in_bounds(offsets, size)
        window = self._windows[size]
        if self.history:
            self.history.record_write(
                self._get_cells(offsets, size), access, lambda: not np.array_equal(window[offsets], data)
            )
        window[offsets] = data

    def require_in_bounds(self, offsets: np.ndarray, size: int) -> None:
        outside = (offsets - FIRST_OFFSET).view(np.uint64) >= max(self._end - size - FIRST_OFFSET + 1, 0)
        if np.count_nonzero(outside):
            raise BadAccess(
                f"{size} bytes at shared offset {offsets[outside][0] - FIRST_OFFSET} are out of bounds: "
                f"{self._name} has {self._end - FIRST_OFFSET} bytes"
            )

    def _get_cells(self, offsets: np.ndarray, size: int) -> np.ndarray:
        chunks = offsets >> 4
        first = self._first_part.take(chunks)
        split = np.count_nonzero(first)
        if size == CHUNK_BYTES:
            if not split:
                return chunks
            return np.concatenate([chunks[first == 0], (first[first != 0, None] + self._parts).ravel()])
        if split < len(chunks):
            self._split_chunks(np.unique(chunks[first == 0]))
            first = self._first_part.take(chunks)
        cells = first + (offsets & CHUNK_BYTES - 1) // self._granularity
        return (
            cells if size <= self._granularity else (cells[:, None] + self._parts[: size // self._granularity]).ravel()
        )

    def _split_chunks(self, chunks: np.ndarray) -> None:
        assert self.history
        self._first_part[chunks] = self._cell_count + np.arange(len(chunks)) * len(self._parts)
        self.history.append_copies(chunks.repeat(len(self._parts)), self._cell_count)
        self._cell_count += len(chunks) * len(self._parts)

    def _describe_cell(self, cell: int) -> str:
        offset = cell * CHUNK_BYTES
        if cell >= len(self._first_part):
            part = (cell - len(self._first_part)) % len(self._parts)
            offset = int(np.flatnonzero(self._first_part == cell - part)[0]) * CHUNK_BYTES + part * self._granularity
        return f"shared offset {offset - FIRST_OFFSET} of {self._name}"
