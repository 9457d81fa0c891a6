"""Atomics, and the volatile, acquiring and releasing accesses that threads use as flags.

These never race with each other, and each is taken to order memory as if it both acquired and released
the address that its first lane gives.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dsv4.emulator import floats
from dsv4.emulator.decoder import YIELD, Decoder, Step, get_bit_width, get_storage_dtype, is_float, register_decoder
from dsv4.emulator.floats import U8
from dsv4.emulator.instructions import state_spaces
from dsv4.emulator.instructions.warp_collectives import REDUCTIONS
from dsv4.emulator.lanes import expand_to_warp
from dsv4.emulator.memory import require_aligned
from dsv4.emulator.races import merge_clock
from dsv4.emulator.scheduler import Signal
from dsv4.emulator.warp import Warp

POLL_THRESHOLD = 50  # equal results from one instruction before it counts as polling

OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    **REDUCTIONS,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: old ^ (old ^ new) * (old == expected),
}


def make_byte_operation(operation: str, ptx_type: str) -> Callable[..., np.ndarray]:
    """One of OPERATIONS, on arrays of bytes that hold values of `ptx_type`."""
    function, element = OPERATIONS[operation], ptx_type.removesuffix("x2")
    if element in ("f16", "bf16"):
        return lambda *data: floats.encode_floats(
            function(*(floats.decode_floats(x, element) for x in data)), element
        ).view(U8)
    dtype = np.dtype(
        f"{'f' if is_float(ptx_type) else 'i' if ptx_type[0] == 's' else 'u'}{get_bit_width(ptx_type) // 8}"
    )
    return lambda *data: function(*(x.view(dtype) for x in data)).astype(dtype).view(U8)


def update_memory(
    warp: Warp,
    space: str,
    addresses: np.ndarray,
    size: int,
    compute_new: Callable[[int, np.ndarray], np.ndarray] | None,
) -> np.ndarray:
    """Return the bytes at each address, and replace them with `compute_new(row, old)` in lane order."""
    space = state_spaces.resolve_space(space, addresses)
    require_aligned(addresses, size, f"{space} address")
    memory, before = warp.grid.memory, np.empty((len(addresses), size), U8)
    flags, first = warp.cluster.flags, addresses.item(0)
    if first in flags:
        merge_clock(warp.clock, flags[first])
    if compute_new is None:
        return state_spaces.load_rows(warp, space, addresses, size)
    flags[first] = warp.clock.copy()
    for row in range(len(addresses)):
        address = addresses[row : row + 1]
        if space == "global":
            before[row] = memory.read_rows(address, size)
            if not np.array_equal(new := compute_new(row, before[row]), before[row]):
                memory.write_rows(address, new[None])
            continue
        ((_, cta, offset),) = state_spaces.split_by_cta(warp, space, address)
        before[row] = cta.shared.read_rows(offset, size, warp.record_access())
        if not np.array_equal(new := compute_new(row, before[row]), before[row]):
            cta.shared.bytes[offset[0] : offset[0] + size] = new
            memory.changed.notify_all()
    return before


@dataclass
class _PollState:
    warp: Warp
    last: tuple = ()
    repeat_count: int = 0


def wait_if_polling(warp: Warp, addresses: np.ndarray, data: np.ndarray) -> Signal | None:
    polls, result = warp.get_state(_PollState), (warp.line, addresses.tobytes(), data.tobytes())
    polls.last, polls.repeat_count = result, polls.repeat_count + 1 if result == polls.last else 0
    return warp.grid.memory.changed if polls.repeat_count > POLL_THRESHOLD else None


@register_decoder("atom", "red")
def decode_atomic(decoder: Decoder) -> Step:
    decoder.take_flag("relaxed", "acquire", "release", "acq_rel", "noftz", "v2", "v4", "v8", *state_spaces.SCOPES)
    state_spaces.take_cache_policy(decoder)
    space, operation, ptx_type = state_spaces.take_space(decoder), decoder.take_choice(*OPERATIONS), decoder.take_type()
    bits, function = get_bit_width(ptx_type), make_byte_operation(operation, ptx_type)
    if space != "global":
        decoder.min_shared_access_bytes = bits // 8
    operands = decoder.operands[1:] if decoder.name == "atom" else decoder.operands
    scatter = decoder.make_vector_writer(decoder.operands[0], f"b{bits}") if decoder.name == "atom" else None
    address, sources = (
        decoder.make_address_reader(operands[0]),
        [decoder.make_vector_reader(operand, bits) for operand in operands[1:]],
    )

    def execute_atomic(warp: Warp) -> object:
        index = warp.lanes.selector
        addresses = address(warp.registers)[index]
        values = [gather(warp.registers).T[index].copy().view(U8) for gather in sources]
        size = values[0].shape[1]
        before = update_memory(warp, space, addresses, size, lambda row, old: function(old, *(x[row] for x in values)))
        if scatter:
            unchanged = np.array_equal(function(before, *values), before)
            if unchanged and (waiting := wait_if_polling(warp, addresses, before)):
                return waiting
            scatter(warp.registers, expand_to_warp(before, warp.lanes).view(get_storage_dtype(bits)).T)
        return YIELD

    return execute_atomic
