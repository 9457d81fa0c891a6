"""Runs one launch: lays out its memory, starts its clusters, and reports deadlocks and uninitialized reads."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dsv4.emulator.cluster import Cluster, name_axes
from dsv4.emulator.faults import Deadlock, KernelFault, UninitialisedRead
from dsv4.emulator.lanes import LANE_IDS
from dsv4.emulator.launch import Launch, Options
from dsv4.emulator.memory import PARAMETERS, GlobalMemory, Span
from dsv4.emulator.parser import Variable
from dsv4.emulator.program import Program
from dsv4.emulator.scheduler import Scheduler, Signal
from dsv4.emulator.shared import FIRST_OFFSET


def run_launch(program: Program, launch: Launch, memory: GlobalMemory, options: Options) -> "Grid":
    try:
        with np.errstate(all="ignore"):
            grid = Grid(program, launch, memory, options)
            grid.run_clusters()
            if grid.uninitialized_reads or memory.pending_write_reads:
                _require_same_result(grid)
    except KernelFault as fault:
        raise type(fault)(f"{fault}\n  in {program.source}") from None
    return grid


def _require_same_result(first: "Grid") -> None:
    """Rerun with zeros instead of NaNs in uninitialized memory, and raise if any result changes."""
    memory = first.memory
    with_nans = memory.roll_back_writes()
    Grid(first.program, first.launch, memory, replace(first.options, check=False), is_rerun=True).run_clusters()
    address = memory.find_first_difference(with_nans)
    with_zeros = memory.roll_back_writes()
    for window, offsets, data in with_nans:
        window[offsets] = data
    if address := address or memory.find_first_difference(with_zeros):
        reads = "".join(f"\n  PTX line {line} reads {location}" for line, location in first.uninitialized_reads.items())
        reads += "".join(
            f"\n  a read before griddepcontrol.wait of {span.name}, which the previous launch writes"
            for span in memory.pending_write_reads
        )
        raise UninitialisedRead(
            f"uninitialized memory reaches {memory.describe_address(address)}. Uninitialized reads:{reads}"
        )


def _assign_offsets(variables: list[Variable], start: int) -> tuple[dict[str, int], int]:
    offsets = {}
    for variable in variables:
        offsets[variable.name] = start = -(-start // variable.alignment) * variable.alignment
        start += variable.size
    return offsets, start


class Grid:
    def __init__(
        self, program: Program, launch: Launch, memory: GlobalMemory, options: Options, is_rerun: bool = False
    ) -> None:
        self.program = program
        self.launch = launch
        self.memory = memory
        self.options = options
        self.is_rerun = is_rerun
        self.fill_byte = memory.fill_byte = 0 if is_rerun else 0xFF  # initial content of shared and tensor memory
        self.scheduler = Scheduler(options.seed)
        self.previous_launch = Signal(lambda: "the previous launch")
        self.instructions = 0
        self.forms: set[str] = set()
        self.uninitialized_reads: dict[int, str] = {}
        self.parameter_loads: dict[object, np.ndarray] = {}

        variables = program.kernel.variables
        shared = sorted(
            (variable for variable in variables if variable.space == "shared"), key=lambda variable: variable.size == 0
        )
        self.shared_offsets, dynamic_start = _assign_offsets(shared, FIRST_OFFSET)
        self.shared_end = dynamic_start + launch.shared_bytes
        launch.validate_limits(options.device, dynamic_start - FIRST_OFFSET, program.kernel.directives)
        self._max_resident_clusters = max(1, options.device.sm_count // math.prod(launch.cluster))
        self.pending_clusters = self._order_clusters(self._max_resident_clusters)
        local_offsets, self.local_bytes = _assign_offsets(
            [variable for variable in variables if variable.space in ("local", "param")], 0
        )
        self.symbols = {**self._allocate_constants(), **local_offsets, **self._get_special_registers()}

    def _allocate_constants(self) -> dict[str, int]:
        """Put the parameters and the module's variables into global memory, and return their addresses."""
        kernel = self.program.kernel
        parameters = zip(kernel.parameters, self.launch.parameters, strict=True)
        variables = [parameter._replace(initial=data) for parameter, data in parameters]
        variables += [variable for variable in kernel.variables if variable.space in ("global", "const")]
        self._constants = np.zeros(sum(variable.size + variable.alignment for variable in variables) + 1, np.uint8)
        base = self._constants.ctypes.data
        addresses, end = _assign_offsets(variables, base)
        for variable in variables:
            start = addresses[variable.name] - base
            self._constants[start : start + len(variable.initial)] = np.frombuffer(variable.initial, np.uint8)
        self.memory.add_spans([Span(base, end, PARAMETERS)])
        return addresses

    def _get_special_registers(self) -> dict[str, int | np.ndarray]:
        launch = self.launch
        return {
            **name_axes("ntid", launch.block),
            **name_axes("nctaid", launch.grid),
            **name_axes("cluster_nctaid", launch.cluster),
            **name_axes("nclusterid", launch.cluster_counts),
            "%cluster_nctarank": math.prod(launch.cluster),
            "%dynamic_smem_size": launch.shared_bytes,
            "%nsmid": self.options.device.sm_count,
            "%laneid": LANE_IDS,
            "%lanemask_eq": 1 << LANE_IDS,
            "%lanemask_lt": (1 << LANE_IDS) - 1,
            "%lanemask_le": (2 << LANE_IDS) - 1,
            "%lanemask_ge": 2**32 - (1 << LANE_IDS),
            "%lanemask_gt": 2**32 - (2 << LANE_IDS),
            "WARP_SZ": 32,
        }

    def run_clusters(self) -> None:
        """Run clusters one at a time. More become resident only while the resident ones poll global memory."""
        resident: list[Cluster] = []
        for index in self.pending_clusters:
            if resident and (len(resident) == self._max_resident_clusters or not self.memory.changed.waiters):
                break
            self.memory.overlaps_previous = self.launch.use_pdl and not resident
            resident = self._run_resident_clusters([*resident, Cluster(self, index)])
        if resident:
            raise Deadlock(f"deadlock:{''.join(map(_describe_waits, resident[:4]))}")

    def _order_clusters(self, wave_size: int) -> Iterator[int]:
        count, selection = math.prod(self.launch.cluster_counts), self.options.clusters
        indices: range | list[int] = range(count)
        if selection is not None:
            requested = selection(count) if callable(selection) else selection
            indices = sorted({index % count for index in requested if -count <= index < count})
        for start in range(0, len(indices), wave_size):
            wave_indices = list(indices[start : start + wave_size])
            self.scheduler.random.shuffle(wave_indices)
            yield from wave_indices

    def _run_resident_clusters(self, resident: list[Cluster]) -> list[Cluster]:
        """Run until all warps have exited or are blocked, and return the unfinished clusters."""
        self.scheduler.run_until_idle()
        self.memory.overlaps_previous = False
        self.previous_launch.notify_all()
        self.scheduler.run_until_idle()
        while any(warp.resume_diverged_lanes() for cluster in resident for warp in cluster.warps):
            self.scheduler.run_until_idle()
        unfinished = [cluster for cluster in resident if any(cta.threads for cta in cluster.ctas)]
        for cluster in resident:
            if cluster not in unfinished:
                self.instructions += cluster.instructions
                for memory in (memory for cta in cluster.ctas for memory in cta.memories):
                    if memory.history:
                        self.uninitialized_reads = memory.history.uninitialized_reads | self.uninitialized_reads
                cluster.release_memory()
        return unfinished


def _describe_waits(cluster: Cluster) -> str:
    waiting = defaultdict(list)
    for warp in cluster.warps:
        for wait in warp.describe_waits():
            waiting[warp.cta.name, wait].append(str(warp.index))
    return "".join(f"\n  warp {', '.join(warps)} of {cta} {wait}" for (cta, wait), warps in waiting.items())
