"""Global memory, which is the host's own: a kernel reads and writes CPU tensors in place."""

import bisect
import ctypes
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dsv4.emulator.faults import BadAccess, Race, Unsupported
from dsv4.emulator.scheduler import Signal

PARAMETERS = "the kernel's parameters"
Patch = tuple[np.ndarray, np.ndarray, np.ndarray]  # a window, offsets in it, and a row of bytes for each


class Span(NamedTuple):
    """Host addresses that a kernel may touch."""

    start: int
    end: int
    name: str


class Windows(dict[int, np.ndarray]):
    """For each size, a view of some bytes whose row i is the `size` bytes from offset i."""

    def __init__(self, data: np.ndarray) -> None:
        self._data = data

    def __missing__(self, size: int) -> np.ndarray:
        self[size] = np.ndarray((len(self._data) - size + 1, size), np.uint8, self._data, strides=(1, 1))
        return self[size]


def require_aligned(addresses: np.ndarray | int, alignment: int, description: str) -> None:
    if np.count_nonzero(addresses & (alignment - 1)):
        address = next(value for value in np.ravel(addresses).tolist() if value % alignment)
        raise BadAccess(f"{description} {address:#x} is misaligned: it must be a multiple of {alignment}")


class GlobalMemory:
    """The mapped spans. `find_more` is called once for further spans, before an access is declared out of bounds.

    While `overlaps_previous` (PDL), the previous launch may still use any memory and write to `pending_writes`, which
    then reads as `fill_byte`. Neither is modeled if `pending_writes` is None.
    """

    def __init__(
        self,
        spans: Iterable[Span],
        find_more: Callable[[], list[Span]] = list,
        pending_writes: list[Span] | None = None,
    ) -> None:
        self.overlaps_previous = False
        self.read_early: set[Span] = set()
        self.pending_write_reads: set[Span] = set()
        self.fill_byte = 0xFF
        self.written: set[Span] = set()
        self._pending_writes = pending_writes
        self._find_more = find_more
        self._spans: list[Span] = []
        self._journal: list[Patch] = []
        self.changed = Signal(lambda: "memory that it polls to change")
        self.add_spans(spans)

    def add_spans(self, spans: Iterable[Span]) -> None:
        merged: list[Span] = []
        for span in sorted([*self._spans, *spans]):
            if merged and span.start < merged[-1].end:
                merged[-1] = merged[-1]._replace(end=max(span.end, merged[-1].end))
            elif span.end > span.start:
                merged.append(span)
        self._spans = merged
        self._starts = [span.start for span in merged]
        self._windows = [
            Windows(np.asarray(memoryview((ctypes.c_uint8 * (end - start)).from_address(start))))
            for start, end, _ in merged
        ]

    def read_rows(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """A row of `size` bytes for each address."""
        data = np.empty((len(addresses), size), np.uint8)
        for rows, span, window, offsets in self._locate_rows(addresses, size):
            data[rows] = window[offsets]
            if self.overlaps_previous and span.name != PARAMETERS:
                self.read_early.add(span)
                if any(other.start < span.end and span.start < other.end for other in self._pending_writes or ()):
                    self.pending_write_reads.add(span)
                    data[rows] = self.fill_byte
        return data

    def write_rows(self, addresses: np.ndarray, data: np.ndarray) -> None:
        for rows, span, window, offsets in self._locate_rows(addresses, data.shape[1]):
            if self.overlaps_previous and self._pending_writes is not None:
                raise Race(
                    f"this writes {span.name}, which the previous launch may still use. Missing: griddepcontrol.wait."
                )
            if span.name == PARAMETERS:
                raise Unsupported("the emulator does not model writes to a module's own variables")
            self.written.add(span)
            self._journal.append((window, offsets, window[offsets]))
            window[offsets] = data[rows]
        self.changed.notify_all()

    def roll_back_writes(self) -> list[Patch]:
        """Undo every write, and return the final contents of the written locations."""
        results = [(window, offsets, window[offsets]) for window, offsets, _ in self._journal]
        while self._journal:
            window, offsets, before = self._journal.pop()
            window[offsets] = before
        return results

    def find_first_difference(self, patches: list[Patch]) -> int | None:
        for window, offsets, data in patches:
            for row, byte in np.argwhere(window[offsets] != data):
                return window.ctypes.data + int(offsets[row] + byte)
        return None

    def describe_address(self, address: int) -> str:
        span = min(self._spans, key=lambda span: max(span.start - address, address - span.end + 1))
        return f"byte {address - span.start} of {span.name}, which spans {span.end - span.start} bytes"

    def _locate_rows(self, addresses: np.ndarray, size: int) -> Iterator[tuple[slice, Span, np.ndarray, np.ndarray]]:
        address_list = addresses.tolist()
        if not address_list:
            return
        index = self._find_span(min(address_list), size)
        if max(address_list) + size <= self._spans[index].end:
            yield slice(None), self._spans[index], self._windows[index][size], addresses - self._starts[index]
            return
        for row, address in enumerate(address_list):
            index = self._find_span(address, size)
            rows, span = slice(row, row + 1), self._spans[index]
            yield rows, span, self._windows[index][size], addresses[rows] - span.start

    def _find_span(self, address: int, size: int) -> int:
        index = bisect.bisect_right(self._starts, address) - 1
        if index >= 0 and address + size <= self._spans[index].end:
            return index
        more_spans, self._find_more = self._find_more(), list
        if not more_spans:
            raise BadAccess(
                f"{size} bytes at global address {address:#x} are out of bounds: "
                f"that is {self.describe_address(address)}"
            )
        self.add_spans(more_spans)
        return self._find_span(address, size)
