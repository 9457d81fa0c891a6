"""Ordinary loads and stores, their matrix forms, and conversions between address spaces."""

import numpy as np

from dsv4.emulator.decoder import Decoder, Step, get_bit_width, get_storage_dtype, list_elements, register_decoder
from dsv4.emulator.floats import U8, U16, U32
from dsv4.emulator.instructions import atomics, state_spaces
from dsv4.emulator.lanes import expand_to_warp
from dsv4.emulator.shared import GENERIC_BASE, OFFSET_MASK, RANK_SHIFT
from dsv4.emulator.warp import Warp

_WINDOWS = dict.fromkeys(state_spaces.SHARED, GENERIC_BASE) | {"local": state_spaces.LOCAL_BASE, "global": 0}


def _take_access_modifiers(decoder: Decoder, vector: object) -> tuple[str, str, int, bool]:
    """The space, the element type, the bytes for each lane, and whether other threads may race with it."""
    decoder.take_flag("weak", "v2", "v4", "v8", *state_spaces.CACHE_HINTS, *state_spaces.SCOPES)
    state_spaces.take_cache_policy(decoder)
    # Call parameters are thread-local, unlike kernel parameters.
    is_call = (decoder.name == "st" or str(decoder.operands[1].base).startswith("retval")) and decoder.take_flag(
        "param", "param::func"
    )
    space, ptx_type = "local" if is_call else state_spaces.take_space(decoder), decoder.take_type()
    size = get_bit_width(ptx_type) // 8 * len(list_elements(vector))
    if space not in ("global", "local"):
        decoder.min_shared_access_bytes = size
    strong = decoder.take_flag("volatile", "relaxed", "acquire", "release")
    return space, ptx_type if ptx_type[0] == "s" else f"b{get_bit_width(ptx_type)}", size, strong


@register_decoder("ld", "ldu")
def decode_ld(decoder: Decoder) -> Step:
    names_parameter = "param" in decoder.modifiers and isinstance(decoder.operands[1].base, str)
    space, ptx_type, size, strong = _take_access_modifiers(decoder, decoder.operands[0])
    address, scatter, dtype = (
        decoder.make_address_reader(decoder.operands[1]),
        decoder.make_vector_writer(decoder.operands[0], ptx_type),
        get_storage_dtype(get_bit_width(ptx_type)),
    )

    def fetch_values(warp: Warp) -> np.ndarray:
        addresses = address(warp.registers)[warp.lanes.selector]
        return expand_to_warp(state_spaces.load_rows(warp, space, addresses, size), warp.lanes).view(dtype).T

    def load_parameter(warp: Warp) -> None:
        loaded = warp.grid.parameter_loads
        if decoder not in loaded:
            loaded[decoder] = warp.grid.memory.read_rows(address(warp.registers), size).view(dtype).T.copy()
        scatter(warp.registers, loaded[decoder])

    def load_strong(warp: Warp) -> object:
        addresses = address(warp.registers)[warp.lanes.selector]
        data = atomics.update_memory(warp, space, addresses, size, None)
        if waiting := atomics.wait_if_polling(warp, addresses, data):
            return waiting
        scatter(warp.registers, expand_to_warp(data, warp.lanes).view(dtype).T)
        return None

    if names_parameter and space == "global":
        return load_parameter
    return load_strong if strong else lambda warp: scatter(warp.registers, fetch_values(warp))


@register_decoder("st")
def decode_st(decoder: Decoder) -> Step:
    space, ptx_type, size, strong = _take_access_modifiers(decoder, decoder.operands[1])
    address, gather = (
        decoder.make_address_reader(decoder.operands[0]),
        decoder.make_vector_reader(decoder.operands[1], get_bit_width(ptx_type)),
    )

    def execute_st(warp: Warp) -> None:
        index = warp.lanes.selector
        addresses, data = address(warp.registers)[index], gather(warp.registers).T[index].copy().view(U8)
        if strong:
            atomics.update_memory(warp, space, addresses, size, lambda row, old: data[row])
        else:
            state_spaces.store_rows(warp, space, addresses, data)

    return execute_st


def _take_matrix_modifiers(decoder: Decoder) -> tuple[str, int, bool]:
    decoder.mark_warp_aligned()
    decoder.take_choice("m8n8")
    decoder.take_choice("b16")
    return state_spaces.take_space(decoder), int(decoder.take_choice("x1", "x2", "x4")[1]), decoder.take_flag("trans")


@register_decoder("ldmatrix")
def decode_ldmatrix(decoder: Decoder) -> Step:
    space, count, transposed = _take_matrix_modifiers(decoder)
    scatter, address = decoder.make_vector_writer(decoder.operands[0]), decoder.make_address_reader(decoder.operands[1])

    def execute_ldmatrix(warp: Warp) -> None:
        rows = state_spaces.load_rows(warp, space, address(warp.registers)[: 8 * count], 16)
        if transposed:
            rows = rows.view(U16).reshape(count, 8, 8).transpose(0, 2, 1).copy()
        scatter(warp.registers, rows.view(U32).reshape(count, 32))

    return execute_ldmatrix


@register_decoder("stmatrix")
def decode_stmatrix(decoder: Decoder) -> Step:
    space, count, transposed = _take_matrix_modifiers(decoder)
    address, gather = decoder.make_address_reader(decoder.operands[0]), decoder.make_vector_reader(decoder.operands[1])

    def execute_stmatrix(warp: Warp) -> None:
        rows = gather(warp.registers)
        if transposed:
            rows = rows.view(U16).reshape(count, 8, 8).transpose(0, 2, 1).copy()
        state_spaces.store_rows(warp, space, address(warp.registers)[: 8 * count], rows.view(U8).reshape(8 * count, 16))

    return execute_stmatrix


@register_decoder("cvta")
def decode_cvta(decoder: Decoder) -> Step:
    to_space, ptx_type = decoder.take_flag("to"), decoder.take_type()
    base = _WINDOWS[state_spaces.take_space(decoder)] % 2 ** get_bit_width(ptx_type)
    return decoder.make_elementwise_step(
        lambda address: address - base if to_space else address + base, ptx_type, ptx_type
    )


@register_decoder("mapa")
def decode_mapa(decoder: Decoder) -> Step:
    decoder.take_flag("shared::cluster")
    ptx_type = decoder.take_type()
    return decoder.make_elementwise_step(
        lambda address, rank: address >> 32 << 32 | address & OFFSET_MASK | rank << RANK_SHIFT,
        ptx_type,
        ptx_type,
        "u32",
    )


@register_decoder("getctarank")
def decode_getctarank(decoder: Decoder) -> Step:
    decoder.take_flag("shared::cluster")
    return decoder.make_elementwise_step(lambda address: address >> RANK_SHIFT & 0xFF, "u32", decoder.take_type())
