"""Finds races with vector clocks, so that a race is detected in any schedule that runs both accesses.

An agent is a warp, one of a warp's asynchronous queues, or an mbarrier, which represents the copies that it counts.
An agent's time is the number of accesses it has made. A clock holds three times for every agent, up to which:

    DONE      its accesses have completed, so the locations they read may be overwritten
    VISIBLE   its writes may be read
    FENCED    its writes may be read through the async proxy too: by TMA, wgmma and tcgen05
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dsv4.emulator.faults import Race, Unsupported

DONE, VISIBLE, FENCED = range(3)
Clock = np.ndarray


class Agent:
    def __init__(self, index: int, name: str, required_sync: str) -> None:
        self.index = index
        self.name = name
        self.required_sync = required_sync  # the synchronization that orders other agents after its accesses
        self.lines: list[int] = []  # the PTX line of each access

    @property
    def time(self) -> int:
        return len(self.lines)


class Agents:
    """The agents of one cluster. Agent 0 is the writer of uninitialized memory, and no clock is ordered after it."""

    def __init__(self, capacity: int) -> None:
        self.all = [Agent(0, "nobody", "")]
        self._capacity = capacity

    def add_agent(self, name: str, required_sync: str) -> Agent:
        if len(self.all) == self._capacity:
            raise Unsupported(f"the race detector tracks at most {self._capacity} warps, queues and mbarriers")
        self.all.append(Agent(len(self.all), name, required_sync))
        return self.all[-1]

    def make_clock(self) -> Clock:
        return np.zeros((3, self._capacity), np.int32)


def merge_clock(clock: Clock, other: Clock) -> None:
    np.maximum(clock, other, out=clock)


class Access(NamedTuple):
    """One memory access: its agent, and that agent's time and vector clock."""

    agent: Agent
    time: int
    clock: Clock
    view: int  # the row of `clock` that determines which writes it may read


def record_access(agent: Agent, line: int, clock: Clock, view: int = VISIBLE) -> Access:
    agent.lines.append(line)
    return Access(agent, len(agent.lines), clock, view)


class History:
    """The last write, and every agent's last read, of each cell of a memory."""

    def __init__(self, agents: Agents, cells: int, describe: Callable[[int], str]) -> None:
        self._agents = agents
        self._describe = describe
        self._writer: np.ndarray = np.zeros(cells, np.intp)
        self._written: np.ndarray = np.ones(cells, np.int32)
        self._read = np.zeros((8, cells), np.int32)
        self._rows: dict[int, int] = {}
        self._readers = np.zeros(0, np.intp)
        self.uninitialized_reads: dict[int, str] = {}  # by PTX line

    def record_read(self, cells: np.ndarray, access: Access) -> None:
        writers = self._writer.take(cells)
        unordered = self._written.take(cells) > access.clock[access.view].take(writers)
        if np.count_nonzero(unordered):
            self._reject_writes(cells[unordered & (writers != 0)], access, "read")
            self.uninitialized_reads.setdefault(
                access.agent.lines[access.time - 1], self._describe(cells[unordered][0])
            )
        row = self._rows.get(access.agent.index)
        if row is None:
            row = self._add_reader(access.agent.index)
        self._read[row][cells] = access.time

    def record_write(self, cells: np.ndarray, access: Access, changes_data: Callable[[], bool] = lambda: True) -> None:
        """Record a write. Two unordered writes are allowed if `changes_data()` is false for the second."""
        self.check_overwrite(cells, access, "write", changes_data)
        self._writer[cells] = access.agent.index
        self._written[cells] = access.time

    def check_overwrite(self, cells: np.ndarray, access: Access, action: str, changes_data: Callable[[], bool]) -> None:
        done = access.clock[DONE]
        writers = self._writer.take(cells)
        unordered = (self._written.take(cells) > done.take(writers)) & (writers != 0)
        if np.count_nonzero(unordered) and changes_data():
            self._reject_writes(cells[unordered], access, action)
        reads = self._read[: len(self._readers)].take(cells, axis=1)
        unordered = reads > done.take(self._readers)[:, None]
        if np.count_nonzero(unordered):
            row, column = np.argwhere(unordered)[0]
            other = self._agents.all[self._readers[row]]
            raise self._make_race_error(
                cells[column], access, action, other, reads[row, column], "read", other.required_sync
            )

    def check_release(self, access: Access) -> None:
        """Raise if a read may still be pending when the memory is released."""
        last = self._read[: len(self._readers)].max(axis=1)
        for row in np.flatnonzero(last > access.clock[DONE].take(self._readers)):
            self.check_overwrite(self._read[row].argmax(keepdims=True), access, "exit", lambda: False)

    def append_copies(self, cells: np.ndarray, first: int) -> None:
        """Copy the history of `cells` to the cells that start at index `first`."""
        end = first + len(cells)
        if end > len(self._writer):
            self._writer, self._written = (np.pad(array, (0, end)) for array in (self._writer, self._written))
            self._read = np.pad(self._read, ((0, 0), (0, end)))
        for array in (self._writer, self._written, self._read):
            array[..., first:end] = array[..., cells]

    def _add_reader(self, index: int) -> int:
        row = self._rows[index] = len(self._rows)
        self._readers = np.append(self._readers, index)
        if row == len(self._read):
            self._read = np.concatenate([self._read, np.zeros_like(self._read)])
        return row

    def _reject_writes(self, cells: np.ndarray, access: Access, action: str) -> None:
        if len(cells):
            other, time = self._agents.all[self._writer[cells[0]]], self._written[cells[0]]
            required_sync = other.required_sync
            if time <= access.clock[VISIBLE, other.index]:
                required_sync = "fence.proxy.async between the write and this read"
            elif time <= access.clock[DONE, other.index]:
                required_sync = "release semantics on the barrier between them, which is relaxed"
            raise self._make_race_error(cells[0], access, action, other, time, "write", required_sync)

    def _make_race_error(
        self, cell: int, access: Access, action: str, other: Agent, time: int, other_action: str, required_sync: str
    ) -> Race:
        return Race(
            f"race on {self._describe(cell)}: this {action} by {access.agent.name} is not ordered "
            f"after the {other_action} by {other.name} at PTX line {other.lines[time - 1]}. Missing: {required_sync}."
        )
