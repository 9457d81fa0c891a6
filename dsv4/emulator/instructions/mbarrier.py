"""The mbarrier instructions."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dsv4.emulator.barriers import Mbarrier
from dsv4.emulator.cluster import MBARRIER_MARK
from dsv4.emulator.decoder import YIELD, Decoder, Step, register_decoder
from dsv4.emulator.instructions import state_spaces
from dsv4.emulator.memory import require_aligned
from dsv4.emulator.parser import Operand
from dsv4.emulator.races import merge_clock
from dsv4.emulator.shared import FIRST_OFFSET, OFFSET_MASK, RANK_SHIFT
from dsv4.emulator.warp import Warp

_MARK = np.frombuffer(MBARRIER_MARK, np.uint8)[None]


def make_mbarrier_address_reader(decoder: Decoder, operand: Operand) -> Callable[[Warp], list[int]]:
    """Return a function that reads each active lane's shared::cluster address."""
    decoder.take_flag("b64", "cta", "cluster")
    is_own = state_spaces.take_space(decoder) in ("shared", "shared::cta")
    read = decoder.make_address_reader(operand)

    def read_addresses(warp: Warp) -> list[int]:
        own = warp.cta.rank << RANK_SHIFT if is_own else 0
        address_list = read(warp.registers)[warp.lanes.selector].tolist()
        return [address & 0xFFFFFFFF if address > OFFSET_MASK else address | own for address in address_list]

    return read_addresses


def _find_mbarrier(warp: Warp, address: int) -> Mbarrier:
    warp.cluster.get_cta(address).require_running()
    return warp.cluster.get_mbarrier(address, warp.clock)


@register_decoder("mbarrier.init")
def decode_mbarrier_init(decoder: Decoder) -> Step:
    read_addresses, counts = (
        make_mbarrier_address_reader(decoder, decoder.operands[0]),
        decoder.make_reader(decoder.operands[1], "u32"),
    )

    def execute_mbarrier_init(warp: Warp) -> None:
        cta = warp.cta
        for address, count in dict(
            zip(read_addresses(warp), counts(warp.registers)[warp.lanes.selector], strict=True)
        ).items():
            offset, access = address ^ cta.rank << RANK_SHIFT, warp.record_access()
            require_aligned(offset, 8, "mbarrier address")
            cta.shared.write_rows(np.array([offset]), _MARK, access)
            name = f"the mbarrier at shared offset {offset - FIRST_OFFSET} of {cta.name}"
            cta.mbarriers[offset] = Mbarrier(name, int(count), warp.cluster.agents, access)

    return execute_mbarrier_init


@register_decoder("mbarrier.inval")
def decode_mbarrier_inval(decoder: Decoder) -> Step:
    read_addresses = make_mbarrier_address_reader(decoder, decoder.operands[0])

    def execute_mbarrier_inval(warp: Warp) -> None:
        for address in set(read_addresses(warp)):
            _find_mbarrier(warp, address)
            del warp.cta.mbarriers[address & OFFSET_MASK]

    return execute_mbarrier_inval


@register_decoder("mbarrier.arrive", "mbarrier.arrive_drop")
def decode_mbarrier_arrive(decoder: Decoder) -> Step:
    decoder.take_flag("release")
    relaxed, expects, drops = (
        decoder.take_flag("relaxed"),
        decoder.take_flag("expect_tx"),
        decoder.name.endswith("drop"),
    )
    write_state, read_addresses = (
        decoder.make_writer(decoder.operands[0], "b64"),
        make_mbarrier_address_reader(decoder, decoder.operands[1]),
    )
    amounts = decoder.make_reader(decoder.operands[2] if len(decoder.operands) > 2 else 1, "u32")

    def execute_mbarrier_arrive(warp: Warp) -> object:
        clock, states = warp.get_release_clock(relaxed), np.zeros(32, np.uint64)
        arrivals = zip(read_addresses(warp), amounts(warp.registers)[warp.lanes.selector].tolist(), strict=True)
        for (address, amount), lanes in Counter(arrivals).items():
            mbarrier = _find_mbarrier(warp, address)
            states[:] = mbarrier.phase
            count = 1 if expects else amount
            # Lanes arrive one by one, so they may finish a phase and begin the next.
            batch_size = lanes if count * lanes <= mbarrier.pending else 1
            for _ in range(lanes // batch_size):
                mbarrier.expect_tx(amount * batch_size * expects)
                mbarrier.count -= count * batch_size * drops
                mbarrier.arrive(count * batch_size, clock)
        write_state(warp.registers, states)
        return YIELD

    return execute_mbarrier_arrive


@register_decoder("mbarrier.expect_tx", "mbarrier.complete_tx")
def decode_mbarrier_tx(decoder: Decoder) -> Step:
    decoder.take_flag("relaxed")
    read_addresses, sizes = (
        make_mbarrier_address_reader(decoder, decoder.operands[0]),
        decoder.make_reader(decoder.operands[1], "u32"),
    )

    def execute_mbarrier_tx(warp: Warp) -> None:
        for address, size in zip(
            read_addresses(warp), sizes(warp.registers)[warp.lanes.selector].tolist(), strict=True
        ):
            if decoder.name == "mbarrier.expect_tx":
                _find_mbarrier(warp, address).expect_tx(size)
            else:
                _find_mbarrier(warp, address).complete_tx(size, warp.get_release_clock(relaxed=True))

    return execute_mbarrier_tx


@dataclass
class _LastFailure:
    warp: Warp
    attempt: tuple = ()
    side_effect_count: int = 0


@register_decoder("mbarrier.try_wait", "mbarrier.test_wait")
def decode_mbarrier_wait(decoder: Decoder) -> Step:
    """Return false on a first failure, which may be a mere test. Block on a repeat with no side effect since."""
    decoder.take_flag("acquire", "relaxed")
    write, read_addresses = (
        decoder.make_writer(decoder.operands[0], "pred"),
        make_mbarrier_address_reader(decoder, decoder.operands[1]),
    )
    phases = decoder.make_reader(decoder.operands[2], "u32" if decoder.take_flag("parity") else "u64")

    def execute_mbarrier_wait(warp: Warp) -> object:
        requests = list(zip(read_addresses(warp), phases(warp.registers)[warp.lanes.selector].tolist(), strict=True))
        completed, blocker = {}, None
        for address, phase in dict.fromkeys(requests):
            mbarrier = _find_mbarrier(warp, address)
            completed[address, phase] = (mbarrier.phase ^ phase) & 1 == 1
            if completed[address, phase]:
                merge_clock(warp.clock, mbarrier.release_clock)
            else:
                blocker = mbarrier
        if blocker:
            last, attempt = warp.get_state(_LastFailure), (decoder, completed)
            spinning = last.attempt == attempt and last.side_effect_count + 1 == warp.side_effect_count
            last.attempt, last.side_effect_count = attempt, warp.side_effect_count
            if spinning:
                return blocker.signal
        results = np.full(32, blocker is None)
        if len(completed) > 1:
            results[warp.lanes.selector] = [completed[request] for request in requests]
        write(warp.registers, results)
        return None

    return execute_mbarrier_wait
