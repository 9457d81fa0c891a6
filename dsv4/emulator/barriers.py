"""The state of named barriers, cluster barriers and mbarriers."""

from collections.abc import Callable

import numpy as np

from dsv4.emulator.faults import ProtocolError, Race
from dsv4.emulator.races import DONE, Access, Agent, Agents, Clock, merge_clock
from dsv4.emulator.scheduler import Signal

COUNT_LIMIT = 1 << 20


class BarrierPhase:
    """One phase of a named or cluster barrier, from the first arrival to completion."""

    def __init__(self, name: str, threads: int | None, clock: Clock, count_live_threads: Callable[[], int]) -> None:
        self.threads = threads  # None means all threads that have not exited
        self.arrived_count = 0
        self.warps: set[object] = set()
        self.votes: list[bool] = []
        self.clock = clock
        self.is_complete = False
        self._count_live_threads = count_live_threads
        self.signal = Signal(
            lambda: f"{name}, where {self.arrived_count} of {threads or count_live_threads()} threads have arrived"
        )

    def complete_if_ready(self) -> None:
        if self.arrived_count >= (self.threads or self._count_live_threads()):
            self.is_complete = True
            self.signal.notify_all()


class Barrier:
    def __init__(self, name: str, agents: Agents, count_live_threads: Callable[[], int]) -> None:
        self._name = name
        self._agents = agents
        self._count_live_threads = count_live_threads
        self._phase: BarrierPhase | None = None

    def arrive(self, threads: int | None, clock: Clock, warp: object) -> BarrierPhase:
        if self._phase is None or self._phase.is_complete:
            self._phase = BarrierPhase(self._name, threads, self._agents.make_clock(), self._count_live_threads)
        phase = self._phase
        if (threads or self._count_live_threads()) != (phase.threads or self._count_live_threads()):
            raise ProtocolError(
                f"this warp expects {threads or 'all'} threads at {self._name}, "
                f"but earlier arrivals expect {phase.threads or 'all'}"
            )
        phase.arrived_count += 32
        phase.warps.add(warp)
        merge_clock(phase.clock, clock)
        phase.complete_if_ready()
        return phase

    def handle_warp_exit(self, warp: object) -> None:
        """A barrier for all threads stops expecting those that have exited."""
        if self._phase and self._phase.threads is None:
            self._phase.arrived_count -= 32 * (warp in self._phase.warps)
            self._phase.complete_if_ready()


class Mbarrier:
    def __init__(self, name: str, count: int, agents: Agents, init_access: Access) -> None:
        if not 0 < count < COUNT_LIMIT:
            raise ProtocolError(f"an mbarrier's arrival count must be from 1 to {COUNT_LIMIT - 1}, not {count}")
        self.name = name
        self.count = self.pending = count
        self.pending_bytes = 0
        self.phase = 0
        self.release_clock = agents.make_clock()  # acquired by a wait for the last completed phase
        self.signal = Signal(self._describe_state)
        self._arrival_clock = agents.make_clock()
        self._agents = agents
        self._agent: Agent | None = None
        self._init_access = init_access

    @property
    def agent(self) -> Agent:
        """The race detector's agent for the copies whose bytes this mbarrier counts."""
        if self._agent is None:
            self._agent = self._agents.add_agent(f"a copy counted on {self.name}", "a wait on that mbarrier")
        return self._agent

    def require_initialized(self, clock: Clock) -> None:
        agent, time = self._init_access[:2]
        if clock[DONE, agent.index] < time:
            raise Race(
                f"this use of {self.name} is not ordered after its initialization by {agent.name} "
                f"at PTX line {agent.lines[time - 1]}. Missing: a barrier."
            )

    def arrive(self, count: int, clock: Clock) -> None:
        if count > self.pending:
            raise ProtocolError(f"{count} more arrivals are too many for {self._describe_state()}")
        self.pending -= count
        merge_clock(self._arrival_clock, clock)
        self._complete_phase_if_ready()

    def expect_tx(self, size: int) -> None:
        self.pending_bytes += size
        if abs(self.pending_bytes) >= COUNT_LIMIT:
            raise ProtocolError(f"the byte count overflows on {self._describe_state()}")

    def complete_tx(self, size: int, clock: Clock) -> None:
        """Subtract `size` bytes, written by a copy issued at `clock`, from the transaction count."""
        self.expect_tx(-size)
        merge_clock(self._arrival_clock, clock)
        self._arrival_clock[:, self.agent.index] = self.agent.time
        self._complete_phase_if_ready()

    def _complete_phase_if_ready(self) -> None:
        if self.pending == 0 and self.pending_bytes == 0:
            self.phase += 1
            self.pending = self.count
            np.copyto(self.release_clock, self._arrival_clock)
            self.signal.notify_all()

    def _describe_state(self) -> str:
        missing = f"{self.pending} of {self.count} arrivals and {self.pending_bytes} bytes"
        return f"{self.name}, whose phase {self.phase} lacks {missing}"
