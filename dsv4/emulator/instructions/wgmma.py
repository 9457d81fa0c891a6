"""Hopper's warpgroup MMA.

Each warp computes its 16 rows immediately. Until the wait, the race detector rejects writes to the operands, and
`Warp.in_flight` rejects reads of the accumulator.
"""

import re

import numpy as np

from dsv4.emulator import races, shared_matrix
from dsv4.emulator.decoder import Decoder, Step, register_decoder
from dsv4.emulator.faults import ProtocolError, Race, Unsupported
from dsv4.emulator.floats import F32
from dsv4.emulator.instructions.mma import INPUT_TYPES, assemble_matrix, split_into_fragments
from dsv4.emulator.scheduler import Signal
from dsv4.emulator.shared_matrix import Layout
from dsv4.emulator.warp import Warp

_SWIZZLE_BYTES = (16, 128, 64, 32)


class _Pipeline:
    def __init__(self, warp: Warp) -> None:
        self.agent = warp.cluster.agents.add_agent(
            f"wgmma of {warp.name}", "wgmma.commit_group and wait_group, then a barrier"
        )
        self.groups: list[int] = []  # the agent's time at each commit
        self.finished = 0  # groups
        self.fenced = False
        self.committed = Signal(lambda: f"{warp.name} to commit the same wgmma group")


def _decode_layout(descriptor: int) -> Layout:
    if descriptor >> 49 & 7:
        raise Unsupported(f"the emulator does not model the base offset in wgmma descriptor {descriptor:#x}")
    return Layout.from_descriptor(descriptor, _SWIZZLE_BYTES[descriptor >> 62])


@register_decoder("wgmma.mma_async")
def decode_wgmma(decoder: Decoder) -> Step:
    decoder.mark_warp_aligned()
    decoder.is_async = True
    decoder.take_matching(re.compile(r"m64n\d+k(8|16|32)").fullmatch)
    _, a_type, b_type = decoder.take_choice("f32"), decoder.take_choice(*INPUT_TYPES), decoder.take_choice(*INPUT_TYPES)
    accumulator, a, b, accumulates, a_sign, b_sign, *transposes = decoder.operands
    in_registers = isinstance(a, list)
    a_transposed, b_transposed = map(bool, [0, 0, *transposes][-2:])
    read_a, read_b = (
        decoder.make_vector_reader(a) if in_registers else decoder.make_reader(a, "b64"),
        decoder.make_reader(b, "b64"),
    )
    a_slots = list(decoder.inputs)
    gather, scatter, read_accumulate = (
        decoder.make_vector_reader(accumulator),
        decoder.make_vector_writer(accumulator),
        decoder.make_reader(accumulates, "pred"),
    )
    columns = range(2 * len(accumulator))

    def execute_wgmma(warp: Warp) -> None:
        registers, pipeline, shared = warp.registers, warp.get_state(_Pipeline), warp.cta.shared
        if not pipeline.fenced:
            raise ProtocolError("a warp's first wgmma must come after a wgmma.fence")
        for slot in warp.in_flight.keys() & a_slots:
            warp.in_flight[slot]()
        access = races.record_access(pipeline.agent, decoder.line, warp.clock, races.FENCED)
        if in_registers:
            left = assemble_matrix(read_a(registers), 16, a_type)
        else:
            rows = range(warp.index % 4 * 16, warp.index % 4 * 16 + 16)
            left = shared_matrix.read_matrix(
                shared, _decode_layout(warp.read_uniform(read_a)), rows, a_type, a_transposed, access
            )
        right = shared_matrix.read_matrix(
            shared, _decode_layout(warp.read_uniform(read_b)), columns, b_type, b_transposed, access
        )
        result = split_into_fragments(left @ right.T if a_sign == b_sign else -left @ right.T)
        scatter(registers, result + gather(registers).view(F32) if warp.read_uniform(read_accumulate) else result)
        group = len(pipeline.groups)

        def check_use() -> None:
            if group >= pipeline.finished and warp.grid.options.check:
                raise Race(
                    f"this uses an accumulator that the wgmma at PTX line {decoder.line} may still be writing. "
                    "Missing: wgmma.commit_group and wait_group."
                )

        warp.in_flight.update(dict.fromkeys(decoder.outputs, check_use))

    return execute_wgmma


@register_decoder("wgmma.fence")
def decode_wgmma_fence(decoder: Decoder) -> Step:
    decoder.mark_warp_aligned()

    def execute_wgmma_fence(warp: Warp) -> None:
        warp.get_state(_Pipeline).fenced = True

    return execute_wgmma_fence


@register_decoder("wgmma.commit_group")
def decode_wgmma_commit(decoder: Decoder) -> Step:
    decoder.mark_warp_aligned()

    def execute_wgmma_commit(warp: Warp) -> None:
        pipeline = warp.get_state(_Pipeline)
        pipeline.groups.append(pipeline.agent.time)
        pipeline.committed.notify_all()

    return execute_wgmma_commit


@register_decoder("wgmma.wait_group")
def decode_wgmma_wait(decoder: Decoder) -> Step:
    """A group finishes for the whole warpgroup, so that one thread may then release the operands."""
    decoder.mark_warp_aligned()

    def execute_wgmma_wait(warp: Warp) -> Signal | None:
        own = warp.get_state(_Pipeline)
        finished = len(own.groups) - decoder.operands[0]
        if finished <= own.finished:
            return None
        for member in warp.cta.warps[warp.index // 4 * 4 :][:4]:
            pipeline = member.get_state(_Pipeline)
            if len(pipeline.groups) < finished:
                return pipeline.committed
            observed = warp.clock[:, pipeline.agent.index]
            np.maximum(observed, pipeline.groups[finished - 1], out=observed)
        own.finished = finished
        if finished == len(own.groups) and own.groups[-1] == own.agent.time:
            warp.in_flight.clear()
        return None

    return execute_wgmma_wait
