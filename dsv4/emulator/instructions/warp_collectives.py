"""Instructions that pass values between the lanes of a warp."""

from collections.abc import Callable

import numpy as np

from dsv4.emulator.decoder import Decoder, Reader, Step, list_elements, register_decoder
from dsv4.emulator.faults import ProtocolError
from dsv4.emulator.lanes import LANE_IDS
from dsv4.emulator.warp import Warp

_BIT = (1 << LANE_IDS).astype(np.uint32)
REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _take_member_mask(decoder: Decoder) -> Callable[[Warp], np.ndarray]:
    """Return a function that computes a 32 x 32 matrix whose row i marks the active lanes in lane i's member mask."""
    decoder.take_choice("sync")
    decoder.mark_collective(decoder.operands[-1])
    members: Reader = decoder.make_reader(decoder.operands[-1], "b32")

    def get_member_matrix(warp: Warp) -> np.ndarray:
        is_member = (members(warp.registers)[:, None] & _BIT != 0) & warp.lanes.mask
        if np.count_nonzero(is_member.diagonal()) != len(warp.lanes.indices):
            raise ProtocolError("a lane executes this instruction but is not in its member mask")
        return is_member

    return get_member_matrix


@register_decoder("shfl")
def decode_shfl(decoder: Decoder) -> Step:
    _take_member_mask(decoder)
    mode = decoder.take_choice("up", "down", "bfly", "idx")
    value, lane, control = (decoder.make_reader(operand, "b32") for operand in decoder.operands[1:4])
    targets = list_elements(decoder.operands[0])
    writers = [
        decoder.make_writer(target, ptx_type)
        for target, ptx_type in zip(targets, (decoder.take_choice("b32"), "pred"), strict=False)
    ]
    source_cache: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

    def compute_source_lanes(b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        b, segment = b.astype(int) & 31, c.astype(int) >> 8 & 31
        bound = LANE_IDS & segment | c & 31 & ~segment
        source = {
            "up": LANE_IDS - b,
            "down": LANE_IDS + b,
            "bfly": LANE_IDS ^ b,
            "idx": LANE_IDS & segment | b & ~segment,
        }[mode]
        valid = source >= bound if mode == "up" else source <= bound
        return np.where(valid, source, LANE_IDS), valid

    def execute_shfl(warp: Warp) -> None:
        registers = warp.registers
        b, c = lane(registers), control(registers)
        if (key := b.tobytes() + c.tobytes()) not in source_cache:
            if len(source_cache) > 64:
                source_cache.clear()
            source_cache[key] = compute_source_lanes(b, c)
        source, valid = source_cache[key]
        for write, result in zip(writers, (value(registers).take(source), valid), strict=False):
            write(registers, result)

    return execute_shfl


@register_decoder("vote")
def decode_vote(decoder: Decoder) -> Step:
    get_member_matrix, mode = _take_member_mask(decoder), decoder.take_choice("all", "any", "uni", "ballot")
    write, read = (
        decoder.make_writer(decoder.operands[0], decoder.take_type()),
        decoder.make_reader(decoder.operands[1], "pred"),
    )

    def execute_vote(warp: Warp) -> None:
        voters = get_member_matrix(warp)
        ballot, member_bits = (voters & read(warp.registers)) @ _BIT, voters @ _BIT
        results = {
            "ballot": ballot,
            "any": ballot != 0,
            "all": ballot == member_bits,
            "uni": (ballot == 0) | (ballot == member_bits),
        }
        write(warp.registers, results[mode])

    return execute_vote


@register_decoder("match.any")
def decode_match(decoder: Decoder) -> Step:
    get_member_matrix = _take_member_mask(decoder)
    write, read = (
        decoder.make_writer(decoder.operands[0], "b32"),
        decoder.make_reader(decoder.operands[1], decoder.take_type()),
    )

    def execute_match(warp: Warp) -> None:
        values = read(warp.registers)
        write(warp.registers, (get_member_matrix(warp) & (values[:, None] == values)) @ _BIT)

    return execute_match


@register_decoder("redux")
def decode_redux(decoder: Decoder) -> Step:
    get_member_matrix, name, ptx_type = (
        _take_member_mask(decoder),
        decoder.take_choice(*REDUCTIONS),
        decoder.take_type(),
    )
    function = {"min": np.minimum, "max": np.maximum}[name] if decoder.take_flag("NaN") else REDUCTIONS[name]
    absolute = decoder.take_flag("abs")
    write, read = decoder.make_writer(decoder.operands[0], ptx_type), decoder.make_reader(decoder.operands[1], ptx_type)

    def execute_redux(warp: Warp) -> None:
        values = np.abs(read(warp.registers)) if absolute else read(warp.registers)
        neutral = 0 if name in ("add", "xor") else values[:, None]
        write(warp.registers, function.reduce(np.where(get_member_matrix(warp), values, neutral), axis=1))

    return execute_redux


@register_decoder("elect")
def decode_elect(decoder: Decoder) -> Step:
    _take_member_mask(decoder)
    write_lane, write_elected = (
        decoder.make_writer(*pair) for pair in zip(decoder.operands[0], ("b32", "pred"), strict=True)
    )

    def execute_elect(warp: Warp) -> None:
        write_lane(warp.registers, np.full(32, warp.lanes.first))
        write_elected(warp.registers, np.equal(LANE_IDS, warp.lanes.first))

    return execute_elect


@register_decoder("activemask")
def decode_activemask(decoder: Decoder) -> Step:
    write = decoder.make_writer(decoder.operands[0], decoder.take_choice("b32"))
    return lambda warp: write(warp.registers, np.full(32, warp.lanes.mask @ _BIT))


@register_decoder("movmatrix")
def decode_movmatrix(decoder: Decoder) -> Step:
    decoder.mark_warp_aligned()
    decoder.take_flag("m8n8", "trans", "b16")
    write, read = decoder.make_writer(decoder.operands[0], "b32"), decoder.make_reader(decoder.operands[1], "b32")
    return lambda warp: write(warp.registers, read(warp.registers).view(np.uint16).reshape(8, 8).T.ravel().view("u4"))
