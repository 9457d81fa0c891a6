"""One CTA's tensor memory (TMEM): 128 lanes of 512 words. An address is `lane << 16 | column`."""

import numpy as np

from dsv4.emulator.faults import BadAccess, ProtocolError
from dsv4.emulator.races import Access, Agents, History
from dsv4.emulator.scheduler import Signal

LANES, COLUMNS = 128, 512
LANES_PER_CELL = 16  # no instruction accesses fewer lanes, so this is the race detector's granularity
_CELLS = np.arange(LANES // LANES_PER_CELL * COLUMNS).reshape(-1, COLUMNS)


class TensorMemory:
    def __init__(self, name: str, fill_byte: int, agents: Agents | None) -> None:
        self._name = name
        self._words = np.full((LANES, COLUMNS), fill_byte * 0x01010101, np.uint32)
        self._allocated = np.zeros(COLUMNS, bool)
        self._lines: dict[int, int] = {}  # the PTX line that allocated each column
        self.may_allocate = True
        self.cta_group = 0  # until an instruction names one
        self.deallocation_signal = Signal(
            lambda: f"tensor memory, of which {self._allocated.sum()} columns are allocated"
        )
        self.allocation_count = 0
        self.allocation_signal = Signal(lambda: f"{name} to allocate tensor memory too")
        self.history = History(agents, _CELLS.size, self._describe_cell) if agents else None

    def allocate_columns(self, columns: int, line: int) -> int | None:
        """Return the first allocated column, or None if too few columns are free."""
        if columns not in (32, 64, 128, 256, 512):
            raise ProtocolError(f"tensor memory is allocated in powers of two from 32 to 512 columns, not {columns}")
        if not self.may_allocate:
            raise ProtocolError(f"{self._name} allocates tensor memory after relinquishing its permit")
        for first in range(0, COLUMNS, columns):
            if not self._allocated[first : first + columns].any():
                self._allocated[first : first + columns] = True
                self._lines.update(dict.fromkeys(range(first, first + columns), line))
                self.allocation_count += 1
                self.allocation_signal.notify_all()
                return first
        return None

    def free_columns(self, first: int, columns: int, access: Access) -> None:
        cells = self._get_cells(0, LANES, first, columns)
        if self.history:
            self.history.check_overwrite(cells, access, "deallocation", lambda: True)
        self._allocated[first : first + columns] = False
        self.deallocation_signal.notify_all()

    def require_freed(self) -> None:
        if self._allocated.any():
            raise ProtocolError(
                f"{self._name} exits without freeing {self._allocated.sum()} columns of tensor memory, "
                f"allocated at PTX line {self._lines[int(self._allocated.argmax())]}"
            )

    def read_block(self, lane: int, lanes: int, column: int, columns: int, access: Access) -> np.ndarray:
        cells = self._get_cells(lane, lanes, column, columns)
        if self.history:
            self.history.record_read(cells, access)
        return self._words[lane : lane + lanes, column : column + columns].copy()

    def write_block(self, lane: int, column: int, words: np.ndarray, access: Access) -> None:
        lanes, columns = words.shape
        cells = self._get_cells(lane, lanes, column, columns)
        if self.history:
            self.history.record_write(cells, access)
        self._words[lane : lane + lanes, column : column + columns] = words

    def _get_cells(self, lane: int, lanes: int, column: int, columns: int) -> np.ndarray:
        if lane % LANES_PER_CELL or lane + lanes > LANES:
            raise BadAccess(f"tensor memory lanes {lane} to {lane + lanes - 1} are misaligned or out of bounds")
        if np.count_nonzero(self._allocated[column : column + columns]) != columns:
            raise BadAccess(
                f"tensor memory columns {column} to {column + columns - 1} are out of bounds: "
                f"{self._name} has {self._allocated.sum()} allocated"
            )
        return _CELLS[lane // LANES_PER_CELL : (lane + lanes) // LANES_PER_CELL, column : column + columns].ravel()

    def _describe_cell(self, cell: int) -> str:
        return f"tensor memory lane {cell // COLUMNS * LANES_PER_CELL}, column {cell % COLUMNS} of {self._name}"
