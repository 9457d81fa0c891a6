"""Calls of the device's printf, which is the only function that the DSL leaves out of line."""

import re
import struct

import numpy as np

from dsv4.emulator.decoder import Decoder, Step, register_decoder
from dsv4.emulator.faults import Unsupported
from dsv4.emulator.instructions import state_spaces
from dsv4.emulator.warp import Warp

_FIELD = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(hh|h|ll|l|z)?([diuxXocpsfFeEgG%])")


def _read_string(warp: Warp, address: int) -> str:
    characters = bytearray()
    while byte := warp.grid.memory.read_rows(np.array([address + len(characters)]), 1).item():
        characters.append(byte)
    return characters.decode(errors="replace")


def _format_arguments(warp: Warp, template: str, arguments: np.ndarray) -> str:
    """`arguments` holds the values one after another, each aligned to its size."""
    offset = 0

    def format_field(match: re.Match[str]) -> str:
        nonlocal offset
        flags, length, letter = match.groups()
        if letter == "%":
            return letter
        wide = length in ("l", "ll", "z") or letter in "ps"
        code = "d" if letter in "fFeEgG" else "IiQq"[2 * wide + (letter in "di")]
        offset += -offset % struct.calcsize(code)
        (value,) = struct.unpack_from(code, arguments.tobytes(), offset)
        offset += struct.calcsize(code)
        return (
            hex(value)
            if letter == "p"
            else f"%{flags}{letter}" % (_read_string(warp, value) if letter == "s" else value)
        )

    return _FIELD.sub(format_field, template)


@register_decoder("call")
def decode_call(decoder: Decoder) -> Step:
    decoder.take_flag("uni")
    name = next(operand for operand in decoder.operands if not isinstance(operand, list))
    if name != "vprintf":
        raise Unsupported(f"the emulator does not model calls, such as this one of {name}")
    address_readers = [decoder.make_address_reader(parameter) for parameter in decoder.operands[-1]]

    def execute_call(warp: Warp) -> None:
        index = warp.lanes.selector
        templates, argument_addresses = (
            state_spaces.load_rows(warp, "local", read(warp.registers)[index], 8).view(int).ravel()
            for read in address_readers
        )
        if warp.grid.is_rerun:
            return
        for lane, text, arguments in zip(
            warp.lanes.indices, templates, argument_addresses % state_spaces.LOCAL_BASE, strict=True
        ):
            print(
                _format_arguments(
                    warp, _read_string(warp, text), warp.get_state(state_spaces.allocate_local_memory)[lane, arguments:]
                ),
                end="",
            )

    return execute_call
