"""Multistage producer-consumer pipelines. Each stage has a full mbarrier and an empty mbarrier."""

from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple

from cutlass import Int32

from dsv4.kernels.common.control_flow import make_registers, select
from dsv4.kernels.common.ptx import sync


class PipelineState(NamedTuple):
    """A position in a pipeline. `phase` is the parity of its mbarriers, and flips when `stage_idx` wraps around."""

    stage_idx: Int32
    phase: Int32

    @classmethod
    def from_count(cls, count: Int32, num_stages: int) -> "PipelineState":
        """The state after `count` advances, which may be negative. `num_stages` is a power of two."""
        return cls(count & (num_stages - 1), (count >> (num_stages.bit_length() - 1)) & 1)


def advance_state(state: PipelineState, num_stages: Any) -> PipelineState:
    """The state after `state`. `num_stages` may be a run-time value."""
    (stage_idx, phase), is_static = state, isinstance(num_stages, int)
    wraps = stage_idx == num_stages - 1 if is_static else stage_idx + 1 == num_stages
    next_idx = stage_idx if is_static and num_stages == 1 else select(wraps, 0, stage_idx + 1)
    return PipelineState(next_idx, select(wraps, phase ^ 1, phase))


class PipelineLayout(NamedTuple):
    """Where a pipeline is in shared memory, in bytes. `buffer_offset` and `num_stages` may be run-time values."""

    buffer_offset: Any
    stage_bytes: int
    num_stages: Any
    mbarrier_offset: int
    """Of the first stage's full mbarrier."""
    consumer_count: int = 1
    """The arrivals that complete an empty mbarrier."""
    mbarrier_stride: int = 16
    """From a stage's mbarriers to the next stage's."""
    empty_distance: int = 8
    """From a stage's full mbarrier to its empty mbarrier."""


class Pipeline:
    """One role's handle on a pipeline, which keeps its `PipelineState` in registers.

    A producer may start with `start_phase=1`, as in CUTLASS, which saves `producer_acquire` the inversion of the phase.
    `extra_state` initializes further registers that the role updates with each stage, in the same allocation.
    """

    def __init__(
        self,
        layout: PipelineLayout,
        smem_base: Int32,
        start_stage: int = 0,
        start_phase: int = 0,
        extra_state: Sequence[Int32] = (),
    ) -> None:
        self._layout, self._start_phase = layout, start_phase
        self._buffer, self._mbarriers = smem_base + layout.buffer_offset, smem_base + layout.mbarrier_offset
        registers = make_registers(Int32(start_stage), Int32(start_phase), *extra_state)
        self._stage_idx, self._phase, *self.extra_state = registers

    def select_instance(self, instance_idx: Int32) -> "Pipeline":
        """One of several equal pipelines that are adjacent in shared memory. It shares this handle's state."""
        instance, layout = copy(self), self._layout
        instance._buffer += instance_idx * (layout.num_stages * layout.stage_bytes)
        instance._mbarriers += instance_idx * (layout.num_stages * layout.mbarrier_stride)
        return instance

    @property
    def state(self) -> PipelineState:
        return PipelineState(self._stage_idx.value, self._phase.value)

    def get_stage_address(self, stage_idx: Int32) -> Int32:
        return self._buffer + stage_idx * self._layout.stage_bytes

    def get_full_mbarrier(self, stage_idx: Int32) -> Int32:
        return self._mbarriers + stage_idx * self._layout.mbarrier_stride

    def get_empty_mbarrier(self, stage_idx: Int32) -> Int32:
        stride, distance = self._layout.mbarrier_stride, self._layout.empty_distance
        if distance < stride:  # Interleaved with the full mbarriers, and so addressed from the same register.
            return self.get_full_mbarrier(stage_idx) + distance
        return self._mbarriers + distance + stage_idx * stride

    @property
    def stage_address(self) -> Int32:
        return self.get_stage_address(self.state.stage_idx)

    @property
    def full_mbarrier(self) -> Int32:
        return self.get_full_mbarrier(self.state.stage_idx)

    @property
    def empty_mbarrier(self) -> Int32:
        return self.get_empty_mbarrier(self.state.stage_idx)

    def advance_stage(self) -> None:
        self._stage_idx.value, self._phase.value = advance_state(self.state, self._layout.num_stages)

    def producer_acquire(self) -> None:
        """Wait until the consumers have released the current stage."""
        sync.mbarrier_wait(self.empty_mbarrier, self.state.phase if self._start_phase else self.state.phase ^ 1)

    def producer_commit(self, predicate: Any = None) -> None:
        """Arrive on the current stage's full mbarrier, and advance."""
        sync.mbarrier_arrive(self.full_mbarrier, predicate)
        self.advance_stage()

    def consumer_wait(self) -> None:
        """Wait until the current stage is full."""
        sync.mbarrier_wait(self.full_mbarrier, self.state.phase)

    def consumer_release(self, predicate: Any = None) -> None:
        """Arrive on the current stage's empty mbarrier, and advance."""
        sync.mbarrier_arrive(self.empty_mbarrier, predicate)
        self.advance_stage()
