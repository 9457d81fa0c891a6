"""A warp: 32 lanes that execute in lockstep, with divergence at branches and reconvergence after them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from dsv4.emulator import races
from dsv4.emulator.decoder import YIELD, Reader, Registers, Step
from dsv4.emulator.faults import BudgetExceeded, KernelFault
from dsv4.emulator.lanes import ALL_LANES, convert_member_mask, expand_lane_set, to_lane_set
from dsv4.emulator.parser import Instruction
from dsv4.emulator.scheduler import Signal

if TYPE_CHECKING:
    from dsv4.emulator.cluster import Cta

State = TypeVar("State")
TIME_SLICE = 2000  # operations


@dataclass(slots=True)
class Operation:
    """A branch, a sequence of pure instructions, or one step of any other instruction."""

    instruction: Instruction
    steps: list[Step]
    guard: Reader | None
    outputs: list[int] = field(default_factory=list)
    is_pure: bool = False
    member_mask: Reader | None = None
    target: int | None = None
    depth: int = 0


class Warp:
    def __init__(self, cta: "Cta", index: int, registers: Registers, live: int) -> None:
        self.cta = cta
        self.cluster = cta.cluster
        self.grid = cta.cluster.grid
        self.index = index
        self.name = f"warp {index} of {cta.name}"
        self.registers = registers
        self.live = live
        self.lanes = expand_lane_set(live)  # those that execute the current instruction
        self.agent = self.cluster.agents.add_agent(self.name, "a barrier")
        self.clock = self.cluster.agents.make_clock()
        self.fenced_clock = self.cluster.agents.make_clock()  # as at the last memory fence
        self.in_flight: dict[int, Callable[[], None]] = {}  # the check to call before a register is read
        self.side_effect_count = 0  # instructions other than arithmetic and branches
        self._operations = self.grid.program.operations
        self._operation = self._operations[0]
        self._paths = {0: live}  # lanes by the operation that they execute next
        self._waits: dict[int, Signal] = {}
        self._reconvergence = Signal(lambda: "other lanes of the warp")
        self._allow_divergence = False
        self._scheduled = False
        self._delay_factor = self.grid.scheduler.sample_delay_factor()
        self._states: dict[Any, Any] = {}

    def get_state(self, factory: Callable[["Warp"], State]) -> State:
        """Return the per-warp state that `factory` creates on first use."""
        if factory not in self._states:
            self._states[factory] = factory(self)
        return self._states[factory]

    @property
    def line(self) -> int:
        return self._operation.instruction.line

    def record_access(self) -> races.Access:
        """Record a generic-proxy memory access by the current instruction."""
        access = races.record_access(self.agent, self.line, self.clock)
        self.clock[: races.FENCED, self.agent.index] = access.time
        return access

    def get_release_clock(self, relaxed: bool) -> races.Clock:
        """Return the clock that an arrival releases. A `relaxed` one publishes no write since the last fence."""
        if not relaxed:
            return self.clock
        clock = self.fenced_clock.copy()
        clock[races.DONE] = self.clock[races.DONE]
        return clock

    def read_uniform(self, read: Reader) -> int:
        """Read a warp-uniform operand from the first active lane."""
        return read(self.registers).item(self.lanes.first)

    def capture_location(self) -> Callable[[], str]:
        """Return a function that describes the current instruction, for asynchronous faults."""
        return partial(self._describe_location, self._operation)

    def _describe_location(self, operation: Operation) -> str:
        return f"by {self.name} at PTX line {operation.instruction.line}: {operation.instruction.text[:160]}"

    def describe_waits(self) -> list[str]:
        return [
            f"waits at PTX line {self._operations[pc].instruction.line} for {signal.describe()}"
            for pc, signal in self._waits.items()
        ]

    def schedule_run(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self.grid.scheduler.schedule_action(self._run_time_slice, self._delay_factor)

    def resume_diverged_lanes(self) -> bool:
        """Schedule the lanes that are stalled only because other lanes are blocked; return whether any exist."""
        if len(self._waits) == len(self._paths):
            return False
        self._allow_divergence = True
        self.schedule_run()
        return True

    def _wake_path(self, pc: int) -> None:
        self._waits.pop(pc, None)
        self.schedule_run()

    def _run_time_slice(self) -> None:
        self._scheduled = False
        if not self._paths:
            return
        try:
            if self.cluster.instructions > self.grid.options.budget:
                raise BudgetExceeded(
                    f"a cluster is still running after {self.grid.options.budget} warp instructions. "
                    "Unless that is an infinite loop, pass a larger `budget` to `emulate`."
                )
            for _ in range(TIME_SLICE):
                pc = self._select_path()
                if pc is None:
                    return
                if self._execute_operation(pc) is YIELD:
                    break
        except KernelFault as fault:
            raise type(fault)(f"{fault}\n  executed {self._describe_location(self._operation)}") from None
        self.schedule_run()

    def _select_path(self) -> int | None:
        paths, waits = self._paths, self._waits
        if len(paths) == 1 and not waits:
            self._allow_divergence = False
            return next(iter(paths))
        if not self._allow_divergence and any(signal is not self._reconvergence for signal in waits.values()):
            return None
        ready = [pc for pc in paths if pc not in waits]
        return max(ready, key=lambda pc: self._operations[pc].depth, default=None)

    def _execute_operation(self, pc: int) -> object:
        operation = self._operation = self._operations[pc]
        present = active = self._paths[pc]
        if operation.guard is not None:
            active &= to_lane_set(operation.guard(self.registers))
        self.cluster.instructions += len(operation.steps) or 1
        if operation.target is not None:
            del self._paths[pc]
            self._move_lanes(active, operation.target)
            self._move_lanes(present ^ active, pc + 1)
            return None
        outcome = None
        if active:
            if active != self.lanes.bits:
                self.lanes = expand_lane_set(active)
            if (
                operation.member_mask
                and present != self.live
                and self._has_missing_members(operation.member_mask, present)
            ):
                self._waits[pc] = self._reconvergence
                return None
            outcome = self._run_steps(operation) if active == ALL_LANES else self._run_masked_steps(operation)
            if isinstance(outcome, Signal):
                self._waits[pc] = outcome
                outcome.waiters.append(partial(self._wake_path, pc))
                return None
        del self._paths[pc]
        self._move_lanes(present, pc + 1)
        return outcome

    def _has_missing_members(self, member_mask: Reader, present: int) -> bool:
        masks = set(member_mask(self.registers)[self.lanes.selector].tolist())
        return any(convert_member_mask(mask) & self.live & ~present for mask in masks)

    def _run_steps(self, operation: Operation) -> object:
        if operation.is_pure:
            for step in operation.steps:
                step(self)
            return None
        self.side_effect_count += 1
        return operation.steps[0](self)

    def _run_masked_steps(self, operation: Operation) -> object:
        registers, mask = self.registers, self.lanes.mask
        before = [registers[slot] for slot in operation.outputs]
        outcome = self._run_steps(operation)
        for slot, old in zip(operation.outputs, before, strict=True):
            registers[slot] = np.where(mask, registers[slot], old)
        return outcome

    def _move_lanes(self, lanes: int, pc: int) -> None:
        if not lanes:
            return
        if pc < len(self._operations):
            self._paths[pc] = self._paths.get(pc, 0) | lanes
            if self._waits:
                self._waits.pop(pc, None)
            return
        self.live ^= lanes
        self._waits = {pc: signal for pc, signal in self._waits.items() if signal is not self._reconvergence}
        if not self.live:
            self.cta.handle_warp_exit(self)
