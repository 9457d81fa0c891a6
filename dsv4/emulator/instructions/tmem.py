"""Blackwell's tensor memory instructions: allocation, loads, stores, and their waits and fences."""

import re
from functools import cache

import numpy as np

from dsv4.emulator import races
from dsv4.emulator.decoder import Decoder, Step, list_elements, register_decoder
from dsv4.emulator.faults import BadAccess, ProtocolError, Race
from dsv4.emulator.floats import U8, U32
from dsv4.emulator.instructions import state_spaces
from dsv4.emulator.lanes import LANE_IDS
from dsv4.emulator.parser import Operand
from dsv4.emulator.scheduler import Signal
from dsv4.emulator.warp import Warp


class TmemPort:
    """A warp's TMEM loads and stores. Data moves immediately, but is ordered for other warps only after the wait.

    Under `strict`, ordering is acquired only at tcgen05.fence::after_thread_sync, and released at before_thread_sync.
    """

    def __init__(self, warp: Warp) -> None:
        self._warp = warp
        self._strict = warp.grid.options.strict
        fences = " between tcgen05.fence::before_thread_sync and fence::after_thread_sync" * self._strict
        self.agents = {
            opcode: warp.cluster.agents.add_agent(
                f"tcgen05.{opcode} of {warp.name}", f"tcgen05.wait::{opcode}, then a barrier{fences}"
            )
            for opcode in ("ld", "st")
        }
        self.finished = {"ld": 0, "st": 0}
        self._fenced = warp.cluster.agents.make_clock()

    def get_clock(self) -> races.Clock:
        """Return the vector clock for the TMEM accesses of a tcgen05 instruction issued now."""
        clock = (self._fenced if self._strict else self._warp.clock).copy()
        for opcode, agent in self.agents.items():
            clock[:, agent.index] = self.finished[opcode]
        return clock

    def record_access(self, opcode: str) -> races.Access:
        clock = self.get_clock()
        for agent in self.agents.values():
            clock[:, agent.index] = agent.time
        return races.record_access(self.agents[opcode], self._warp.line, clock)

    def complete_accesses(self, opcode: str, time: int) -> None:
        if time > self.finished[opcode]:
            self.finished[opcode] = time
            if not self._strict:
                self.fence_before()

    def fence_before(self) -> None:
        for opcode, agent in self.agents.items():
            self._warp.clock[:, agent.index] = self.finished[opcode]

    def fence_after(self) -> None:
        np.copyto(self._fenced, self._warp.clock)


def take_cta_group(decoder: Decoder) -> int:
    return int(decoder.take_choice("cta_group::1", "cta_group::2")[-1])


def join_cta_group(warp: Warp, size: int, form: str) -> None:
    """Record an instruction that names a CTA group."""
    if size == 2 and len(warp.cluster.ctas) % 2:
        raise ProtocolError(f"cta_group::2 needs pairs of CTAs, but the cluster has {len(warp.cluster.ctas)}")
    if warp.cta.tensor_memory.cta_group not in (0, size):
        raise ProtocolError("all tcgen05 instructions of a kernel must name the same cta_group")
    warp.cta.tensor_memory.cta_group = size
    warp.grid.forms.add(f"{form} cta_group::{size}")


@register_decoder("tcgen05.alloc")
def decode_tcgen05_alloc(decoder: Decoder) -> list[Step]:
    decoder.mark_warp_aligned()
    decoder.take_flag("b32")
    cta_group, space = take_cta_group(decoder), state_spaces.take_space(decoder)
    address, columns = decoder.make_address_reader(decoder.operands[0]), decoder.make_reader(decoder.operands[1], "u32")
    decoder.min_shared_access_bytes = 4

    def execute_tcgen05_alloc(warp: Warp) -> Signal | None:
        join_cta_group(warp, cta_group, decoder.name)
        first = warp.cta.tensor_memory.allocate_columns(warp.read_uniform(columns), decoder.line)
        if first is None:
            return warp.cta.tensor_memory.deallocation_signal
        state_spaces.store_rows(warp, space, address(warp.registers)[:1], np.array([[first]], U32).view(U8))
        return None

    def wait_for_peer(warp: Warp) -> Signal | None:
        own, peer = warp.cta.tensor_memory, warp.cluster.ctas[warp.cta.rank ^ 1].tensor_memory
        return peer.allocation_signal if peer.allocation_count < own.allocation_count else None

    return [execute_tcgen05_alloc, wait_for_peer] if cta_group == 2 else [execute_tcgen05_alloc]


@register_decoder("tcgen05.dealloc")
def decode_tcgen05_dealloc(decoder: Decoder) -> Step:
    decoder.mark_warp_aligned()
    decoder.take_flag("b32")
    cta_group, address, columns = (
        take_cta_group(decoder),
        decoder.make_reader(decoder.operands[0], "u32"),
        decoder.make_reader(decoder.operands[1], "u32"),
    )

    def execute_tcgen05_dealloc(warp: Warp) -> None:
        join_cta_group(warp, cta_group, decoder.name)
        warp.get_state(TmemPort).fence_before()
        warp.cta.tensor_memory.free_columns(
            warp.read_uniform(address), warp.read_uniform(columns), warp.record_access()
        )

    return execute_tcgen05_dealloc


@register_decoder("tcgen05.relinquish_alloc_permit")
def decode_tcgen05_relinquish(decoder: Decoder) -> Step:
    decoder.mark_warp_aligned()
    cta_group = take_cta_group(decoder)

    def execute_tcgen05_relinquish(warp: Warp) -> None:
        join_cta_group(warp, cta_group, decoder.name)
        warp.cta.tensor_memory.may_allocate = False

    return execute_tcgen05_relinquish


@cache
def _compute_register_layout(shape: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane and the column of each of `count` registers of each thread. For 16x32bx2, within the thread's half."""
    i, t = np.arange(count)[:, None], LANE_IDS
    lanes, columns = {
        "32x32b": (t, i),
        "16x32bx2": (t % 16, i),
        "16x64b": (t // 4 + t % 2 * 8, 2 * i + t // 2 % 2),
        "16x128b": (t // 4 + i % 2 * 8, i // 2 * 4 + t % 4),
        "16x256b": (t // 4 + i // 2 % 2 * 8, i // 4 * 8 + t % 4 * 2 + i % 2),
    }[shape]
    return np.broadcast_to(lanes, (count, 32)), np.broadcast_to(columns, (count, 32))


class _Transfer:
    """The layout of a load or store: one block of tensor memory, or one per half-warp for 16x32bx2."""

    def __init__(self, decoder: Decoder, vector: Operand, address: Operand, *half_offset: int) -> None:
        decoder.mark_warp_aligned()
        decoder.take_choice("b32")
        decoder.take_matching(re.compile(r"x\d+").fullmatch)
        shape = decoder.take_choice("32x32b", "16x32bx2", "16x64b", "16x128b", "16x256b")
        self._form = f"{decoder.name} {shape}"
        self._address = decoder.make_address_reader(address)
        self.count = len(list_elements(vector))
        lanes, columns = _compute_register_layout(shape, self.count)
        self.size = int(lanes.max()) + 1, int(columns.max()) + 1
        halves: list = [(0, slice(16)), (*half_offset, slice(16, 32))] if half_offset else [(0, slice(32))]
        self._parts = [(offset, half, (lanes * self.size[1] + columns)[:, half]) for offset, half in halves]

    def list_blocks(self, warp: Warp) -> list[tuple[int, int, slice, np.ndarray]]:
        """Return (first lane, first column, threads, index of each register within the block) for each block."""
        warp.grid.forms.add(self._form)
        addresses = set(self._address(warp.registers).tolist())
        if len(addresses) > 1:
            raise ProtocolError("the lanes of a warp must all give the same tensor memory address")
        lane, column = divmod(addresses.pop(), 1 << 16)
        own = warp.index % 4 * 32
        if not own <= lane <= own + 32 - self.size[0]:
            raise BadAccess(f"tensor memory lane {lane} is out of bounds: this warp reaches only {own} to {own + 31}")
        return [(lane, column + offset, threads, indices) for offset, threads, indices in self._parts]


@register_decoder("tcgen05.ld")
def decode_tcgen05_ld(decoder: Decoder) -> Step:
    decoder.is_async = True
    transfer, scatter = _Transfer(decoder, *decoder.operands), decoder.make_vector_writer(decoder.operands[0])

    def execute_tcgen05_ld(warp: Warp) -> None:
        port, (lanes, columns) = warp.get_state(TmemPort), transfer.size
        access, values = port.record_access("ld"), np.empty((transfer.count, 32), U32)
        for lane, column, threads, indices in transfer.list_blocks(warp):
            values[:, threads] = warp.cta.tensor_memory.read_block(lane, lanes, column, columns, access).take(indices)
        scatter(warp.registers, values)

        def check_use() -> None:
            """On a GPU, using the registers waits for the load, and kernels that are known to work rely on that."""
            if warp.grid.options.strict and access.time > port.finished["ld"]:
                raise Race(
                    f"this uses what tcgen05.ld at PTX line {decoder.line} may still be loading. "
                    "Missing: tcgen05.wait::ld."
                )
            port.complete_accesses("ld", access.time)

        warp.in_flight.update(dict.fromkeys(decoder.outputs, check_use))

    return execute_tcgen05_ld


@register_decoder("tcgen05.st")
def decode_tcgen05_st(decoder: Decoder) -> Step:
    *address_operands, vector = decoder.operands
    transfer, gather = _Transfer(decoder, vector, *address_operands), decoder.make_vector_reader(vector)

    def execute_tcgen05_st(warp: Warp) -> None:
        access, values = warp.get_state(TmemPort).record_access("st"), gather(warp.registers)
        for lane, column, threads, indices in transfer.list_blocks(warp):
            block = np.empty(transfer.size, U32)
            block.put(indices, values[:, threads])
            warp.cta.tensor_memory.write_block(lane, column, block, access)

    return execute_tcgen05_st


@register_decoder("tcgen05.wait::ld", "tcgen05.wait::st")
def decode_tcgen05_wait(decoder: Decoder) -> Step:
    decoder.mark_warp_aligned()
    opcode = decoder.name[-2:]

    def execute_tcgen05_wait(warp: Warp) -> None:
        port = warp.get_state(TmemPort)
        port.complete_accesses(opcode, port.agents[opcode].time)
        if opcode == "ld":
            warp.in_flight.clear()

    return execute_tcgen05_wait


@register_decoder("tcgen05.fence::before_thread_sync")
def decode_fence_before(decoder: Decoder) -> Step:
    return lambda warp: warp.get_state(TmemPort).fence_before()


@register_decoder("tcgen05.fence::after_thread_sync")
def decode_fence_after(decoder: Decoder) -> Step:
    return lambda warp: warp.get_state(TmemPort).fence_after()
