"""Interleaves warps and asynchronous engines in a seeded random order."""

import heapq
import itertools
import random
from collections import deque
from collections.abc import Callable

from dsv4.emulator.faults import KernelFault


class Scheduler:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self._now = 0.0
        self._order = itertools.count()
        self._due: list[tuple[float, int, Callable[[], None]]] = []

    def sample_delay_factor(self) -> float:
        """Sample log-uniformly from 1 to 1000, so that some schedules let one agent run far ahead of another."""
        return 10 ** self.random.uniform(0, 3)

    def schedule_action(self, action: Callable[[], None], delay_factor: float) -> None:
        heapq.heappush(self._due, (self._now + delay_factor * self.random.random(), next(self._order), action))

    def run_until_idle(self) -> None:
        """Run actions until all warps and engines have finished or are blocked."""
        while self._due:
            self._now, _, action = heapq.heappop(self._due)
            action()


class Signal:
    """A condition variable. Blocked warps retry their instruction whenever it is notified."""

    def __init__(self, describe: Callable[[], str]) -> None:
        self.describe = describe
        self.waiters: list[Callable[[], None]] = []

    def notify_all(self) -> None:
        if self.waiters:
            waiters, self.waiters = self.waiters, []
            for wake in waiters:
                wake()


class Engine:
    """Runs jobs after a random delay: in issue order if `in_order`, otherwise independently."""

    def __init__(self, scheduler: Scheduler, in_order: bool) -> None:
        self._scheduler = scheduler
        self._delay_factor = scheduler.sample_delay_factor()
        self._in_order = in_order
        self._jobs: deque[Callable[[], None]] = deque()

    def submit_job(self, job: Callable[[], None], describe_location: Callable[[], str]) -> None:
        def run_job() -> None:
            try:
                job()
            except KernelFault as fault:
                raise type(fault)(f"{fault}\n  issued {describe_location()}") from None

        if not self._in_order:
            self._scheduler.schedule_action(run_job, self._delay_factor)
            return
        self._jobs.append(run_job)
        if len(self._jobs) == 1:
            self._scheduler.schedule_action(self._run_next, self._delay_factor)

    def _run_next(self) -> None:
        self._jobs.popleft()()
        if self._jobs:
            self._scheduler.schedule_action(self._run_next, self._delay_factor / 8)
