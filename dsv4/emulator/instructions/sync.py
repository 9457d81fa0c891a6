"""Named barriers, the cluster barrier and fences."""

from dataclasses import dataclass, field

import numpy as np

from dsv4.emulator.barriers import BarrierPhase
from dsv4.emulator.decoder import YIELD, Decoder, Step, register_decoder
from dsv4.emulator.faults import ProtocolError
from dsv4.emulator.instructions.state_spaces import SCOPES
from dsv4.emulator.races import FENCED, VISIBLE, merge_clock
from dsv4.emulator.warp import Warp

_VOTES = {"popc": sum, "and": all, "or": any}


@dataclass
class _Arrivals:
    """The barrier phases that a warp has arrived at and not yet waited for."""

    warp: Warp
    named: BarrierPhase | None = None
    cluster: list[BarrierPhase] = field(default_factory=list)


@register_decoder("bar.warp.sync")
def decode_bar_warp_sync(decoder: Decoder) -> Step:
    decoder.mark_collective(decoder.operands[0])
    return lambda warp: None


@register_decoder("bar", "barrier")
def decode_bar(decoder: Decoder) -> list[Step]:
    decoder.take_flag("cta", "aligned")
    decoder.mark_collective()
    mode, operands = decoder.take_choice("sync", "arrive", "red"), decoder.operands
    if mode == "red":
        reduce_votes, write = (
            _VOTES[decoder.take_choice(*_VOTES)],
            decoder.make_writer(operands[0], decoder.take_type()),
        )
        vote, operands = decoder.make_reader(operands[-1], "pred"), operands[1:-1]
    name, *count = (decoder.make_reader(operand, "u32") for operand in operands)

    def execute_arrive(warp: Warp) -> object:
        barrier_idx, threads = warp.read_uniform(name), warp.read_uniform(count[0]) if count else None
        if barrier_idx > 15 or (threads is not None and (threads % 32 or not threads)):
            raise ProtocolError(
                f"barrier {barrier_idx} with {threads} threads: "
                f"expected an index below 16 and a positive multiple of 32 threads"
            )
        phase = warp.get_state(_Arrivals).named = warp.cta.barriers[barrier_idx].arrive(threads, warp.clock, warp)
        if mode == "red":
            phase.votes += vote(warp.registers)[warp.lanes.selector].tolist()
        return YIELD if phase.is_complete or mode == "arrive" else None

    def execute_wait(warp: Warp) -> object:
        phase = warp.get_state(_Arrivals).named
        assert phase
        if not phase.is_complete:
            return phase.signal
        merge_clock(warp.clock, phase.clock)
        if mode == "red":
            write(warp.registers, np.full(32, reduce_votes(phase.votes)))  # type: ignore[operator]
        return None

    return [execute_arrive] if mode == "arrive" else [execute_arrive, execute_wait]


@register_decoder("barrier.cluster.arrive")
def decode_cluster_arrive(decoder: Decoder) -> Step:
    decoder.take_flag("aligned", "release")
    decoder.mark_collective()
    relaxed = decoder.take_flag("relaxed")

    def execute_cluster_arrive(warp: Warp) -> object:
        phases = warp.get_state(_Arrivals).cluster
        # The manual forbids arriving twice in a row, but FlashAttention does, so the second one blocks instead.
        if phases and warp.grid.options.strict:
            raise ProtocolError("this warp arrives at the cluster barrier again without having waited for it")
        if phases and not phases[-1].is_complete:
            return phases[-1].signal
        phases.append(warp.cluster.barrier.arrive(None, warp.get_release_clock(relaxed), warp))
        return YIELD

    return execute_cluster_arrive


@register_decoder("barrier.cluster.wait")
def decode_cluster_wait(decoder: Decoder) -> Step:
    decoder.take_flag("aligned", "acquire")
    decoder.mark_collective()

    def execute_cluster_wait(warp: Warp) -> object:
        phases = warp.get_state(_Arrivals).cluster
        if not phases:
            raise ProtocolError("this warp waits for the cluster barrier without having arrived at it")
        if not phases[0].is_complete:
            return phases[0].signal
        merge_clock(warp.clock, phases.pop(0).clock)
        return None

    return execute_cluster_wait


@register_decoder("fence", "membar")
def decode_fence(decoder: Decoder) -> Step:
    decoder.take_flag(
        "sc", "acq_rel", "release", "gl", "sync_restrict::shared::cta", "sync_restrict::shared::cluster", *SCOPES
    )
    if decoder.take_flag("mbarrier_init", "acquire"):
        return lambda warp: None
    return lambda warp: np.copyto(warp.fenced_clock, warp.clock)


@register_decoder("fence.proxy.async", "fence.proxy.async::generic")
def decode_proxy_fence(decoder: Decoder) -> Step:
    decoder.take_flag("shared::cta", "shared::cluster", "acquire", "release", "cluster")
    decoder.take_flag("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    if decoder.take_flag("global"):
        return lambda warp: None
    return lambda warp: np.copyto(warp.clock[FENCED], warp.clock[VISIBLE])
