"""A running cluster and its CTAs."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from dsv4.emulator.barriers import Barrier, Mbarrier
from dsv4.emulator.faults import BadAccess, ProtocolError, Unsupported
from dsv4.emulator.lanes import LANE_IDS, to_lane_set
from dsv4.emulator.launch import Triple
from dsv4.emulator.races import Agent, Agents, Clock
from dsv4.emulator.scheduler import Signal
from dsv4.emulator.shared import FIRST_OFFSET, OFFSET_MASK, RANK_SHIFT, SharedMemory
from dsv4.emulator.tensor_memory import TensorMemory
from dsv4.emulator.warp import Warp

if TYPE_CHECKING:
    from dsv4.emulator.grid import Grid

REGISTERS_PER_LANE = 65536 // 32
MBARRIER_MARK = b"mbarrier"  # replaces the opaque state in shared memory, so that overwrites are detected


def unravel_index(index: int | np.ndarray, shape: Triple) -> tuple:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


def name_axes(name: str, values: tuple) -> dict[str, int | np.ndarray]:
    return {f"%{name}.{axis}": value for axis, value in zip("xyz", values, strict=True)}


class RegisterFile:
    """The pool for setmaxnreg. Its size is the most that ptxas can allocate, so only an infeasible split deadlocks."""

    def __init__(self, warp_count: int) -> None:
        self._initial = min(REGISTERS_PER_LANE // (-(-warp_count // 4) * 4) // 8 * 8, 256)
        self._counts = [self._initial] * warp_count
        self._released = Signal(lambda: f"registers: the warps hold {self._counts} and began with {self._initial} each")

    def resize_allocation(self, warp_idx: int, count: int) -> Signal | None:
        if sum(self._counts) - self._counts[warp_idx] + count > self._initial * len(self._counts):
            return self._released
        self._counts[warp_idx] = count
        self._released.notify_all()
        return None


class Cluster:
    def __init__(self, grid: "Grid", index: int) -> None:
        launch = grid.launch
        size = math.prod(launch.cluster)
        self.grid = grid
        self.index = index
        self.position = unravel_index(index, launch.cluster_counts)
        self.instructions = 0
        self.agents = Agents(size * (5 * launch.warp_count + 128))
        self.barrier = Barrier("the cluster barrier", self.agents, lambda: sum(cta.threads for cta in self.ctas))
        self.flags: dict[int, Clock] = {}  # the clock that atomics have released, by address
        self.ctas = [Cta(self, rank) for rank in range(size)]
        self.warps = [warp for cta in self.ctas for warp in cta.warps]

    def release_memory(self) -> None:
        """Free the cluster's memory now: reference cycles would keep many finished clusters alive."""
        for part in (*self.warps, *(memory for cta in self.ctas for memory in cta.memories), *self.ctas):
            vars(part).clear()

    def get_cta(self, address: int) -> "Cta":
        rank = address >> RANK_SHIFT
        if not 0 <= rank < len(self.ctas):
            raise BadAccess(f"shared address {address:#x} is out of bounds: the cluster has {len(self.ctas)} CTAs")
        return self.ctas[rank]

    def get_mbarrier(self, address: int, clock: Clock) -> Mbarrier:
        return self.get_cta(address).get_mbarrier(address & OFFSET_MASK, clock)


class Cta:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        grid, launch = cluster.grid, cluster.grid.launch
        self.cluster = cluster
        self.rank = rank
        cluster_position = unravel_index(rank, launch.cluster)
        position = tuple(
            c * size + i for c, size, i in zip(cluster.position, launch.cluster, cluster_position, strict=True)
        )
        self.name = f"CTA {position}"
        self.threads = 32 * launch.warp_count  # in warps that have not exited
        self._checked_agents = cluster.agents if grid.options.check else None
        self.shared = SharedMemory(
            self.name, grid.shared_end, grid.fill_byte, grid.program.granularity, self._checked_agents
        )
        self.barriers = [Barrier(f"barrier {i}", cluster.agents, lambda: self.threads) for i in range(16)]
        self.mbarriers: dict[int, Mbarrier] = {}
        self.unawaited_store_agents: list[Agent] = []
        self.register_file = RegisterFile(launch.warp_count)
        symbols = {
            **grid.symbols,
            **{name: rank << RANK_SHIFT | offset for name, offset in grid.shared_offsets.items()},
            **name_axes("ctaid", position),
            **name_axes("cluster_ctaid", cluster_position),
            **name_axes("clusterid", cluster.position),
            "%cluster_ctarank": rank,
            "%smid": (cluster.index * math.prod(launch.cluster) + rank) % grid.options.device.sm_count,
        }
        self.warps = [self._start_warp(warp_idx, symbols) for warp_idx in range(launch.warp_count)]

    def _start_warp(self, warp_idx: int, symbols: dict[str, int | np.ndarray]) -> Warp:
        grid = self.cluster.grid
        threads = 32 * warp_idx + LANE_IDS
        symbols = {**symbols, **name_axes("tid", unravel_index(threads, grid.launch.block)), "%warpid": warp_idx}
        registers: list = list(grid.program.registers)
        for name, slot in grid.program.symbols.items():
            if name not in symbols:
                line = next(item.line for item in grid.program.kernel.instructions if name in item.text)
                raise Unsupported(f"the emulator does not model {name}, at PTX line {line}")
            registers[slot] = np.full(32, symbols[name], np.uint64)
        warp = Warp(self, warp_idx, registers, to_lane_set(threads < math.prod(grid.launch.block)))
        warp.schedule_run()
        return warp

    @cached_property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self.name, self.cluster.grid.fill_byte, self._checked_agents)

    @property
    def memories(self) -> list[SharedMemory | TensorMemory]:
        return [self.shared, self.tensor_memory] if "tensor_memory" in vars(self) else [self.shared]

    def require_running(self) -> None:
        if not self.threads:
            raise ProtocolError(
                f"{self.name} has exited, so its shared memory is invalid. Missing: a wait before its exit."
            )

    def get_mbarrier(self, offset: int, clock: Clock) -> Mbarrier:
        mbarrier = self.mbarriers.get(offset)
        if mbarrier is None or self.shared.bytes[offset : offset + 8].tobytes() != MBARRIER_MARK:
            state = "was never initialized" if mbarrier is None else "has been overwritten"
            raise ProtocolError(f"the mbarrier at shared offset {offset - FIRST_OFFSET} of {self.name} {state}")
        if self._checked_agents:
            mbarrier.require_initialized(clock)
        return mbarrier

    def handle_warp_exit(self, warp: Warp) -> None:
        self.threads -= 32
        for barrier in (*self.barriers, self.cluster.barrier):
            barrier.handle_warp_exit(warp)
        if self.threads:
            return
        if "tensor_memory" in vars(self):
            self.tensor_memory.require_freed()
        if self.shared.history:
            clock = np.maximum.reduce([item.clock for item in self.warps])
            for agent in self.unawaited_store_agents:
                clock[:, agent.index] = agent.time
            self.shared.history.check_release(warp.record_access()._replace(clock=clock))
