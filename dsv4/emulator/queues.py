"""A warp's in-order queues of asynchronous work, and the groups that it waits for."""

from collections.abc import Callable
from dataclasses import dataclass

from dsv4.emulator import races
from dsv4.emulator.scheduler import Engine, Signal
from dsv4.emulator.warp import Warp


@dataclass
class _Group:
    lanes: list[int]
    time: int | None = None  # the agent's time, once the group has finished


class Queue:
    def __init__(self, warp: Warp, name: str, required_sync: str, pipelined: bool = False) -> None:
        """In a `pipelined` queue, each job may depend on the memory accesses of those before it."""
        self._warp = warp
        self._pipelined = pipelined
        self.agent = warp.cluster.agents.add_agent(f"{name} of {warp.name}", required_sync)
        self._engine = Engine(warp.grid.scheduler, in_order=True)
        self._groups: list[_Group] = []
        self._finished = Signal(lambda: f"its {name}")

    def submit_job(self, job: Callable[[races.Access], None]) -> None:
        clock, line = self._warp.clock.copy(), self._warp.line

        def run_job() -> None:
            access = races.record_access(self.agent, line, clock, races.FENCED)
            if self._pipelined:
                clock[:, self.agent.index] = access.time
            job(access)

        self._engine.submit_job(run_job, self._warp.capture_location())

    def submit_callback(self, action: Callable[[races.Clock], None]) -> None:
        """When all queued jobs have finished, call `action` with a clock that is ordered after them."""
        clock = self._warp.clock.copy()

        def run_job() -> None:
            clock[:, self.agent.index] = self.agent.time
            action(clock)

        self._engine.submit_job(run_job, self._warp.capture_location())

    def commit_group(self) -> None:
        group = _Group(self._warp.lanes.indices)
        self._groups.append(group)

        def finish_group() -> None:
            group.time = self.agent.time
            self._finished.notify_all()

        self._engine.submit_job(finish_group, self._warp.capture_location())

    def wait_group(self, pending: int) -> Signal | None:
        """Wait until no active lane has more than `pending` unfinished groups."""
        group_counts = dict.fromkeys(self._warp.lanes.indices, 0)
        for group in reversed(self._groups):
            for lane in group_counts.keys() & group.lanes:
                group_counts[lane] += 1
            if max(group_counts.values()) > pending:
                if group.time is None:
                    return self._finished
                observed = self._warp.clock[:, self.agent.index]
                observed[observed < group.time] = group.time
                break
        return None
