"""Moves, logic, shifts and bit fields."""

from collections.abc import Callable

import numpy as np

from dsv4.emulator.decoder import Decoder, Step, get_bit_width, get_storage_dtype, register_decoder
from dsv4.emulator.floats import U8, U32
from dsv4.emulator.lanes import LANE_IDS
from dsv4.emulator.warp import Warp

_LOGIC: dict[str, Callable[..., np.ndarray]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "cnot": np.logical_not,
}
_NIBBLES = np.arange(0, 16, 4, dtype=U32)
_TIMERS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


def take_raw_type(decoder: Decoder) -> str:
    """The instruction's type, where only its width matters."""
    ptx_type = decoder.take_type()
    return ptx_type if ptx_type == "pred" else f"b{get_bit_width(ptx_type)}"


@register_decoder("mov")
def decode_mov(decoder: Decoder) -> Step:
    ptx_type = take_raw_type(decoder)
    target, source = decoder.operands
    if source in _TIMERS:
        write = decoder.make_writer(target, ptx_type)
        return lambda warp: write(warp.registers, np.full(32, warp.cluster.instructions))
    decoder.is_pure = True
    read = decoder.make_reader(source, ptx_type)
    if isinstance(target, list):
        part = get_bit_width(ptx_type) // len(target)
        scatter, dtype = decoder.make_vector_writer(target, f"b{part}"), get_storage_dtype(part)
        return lambda warp: scatter(warp.registers, read(warp.registers).view(dtype).reshape(32, -1).T)
    slot = decoder.get_slot(target, written=True)

    def execute_mov(warp: Warp) -> None:
        warp.registers[slot] = read(warp.registers)

    return execute_mov


@register_decoder(*_LOGIC)
def decode_logic(decoder: Decoder) -> Step:
    ptx_type = decoder.take_type()
    return decoder.make_elementwise_step(_LOGIC[decoder.name], ptx_type, *[ptx_type] * (len(decoder.operands) - 1))


@register_decoder("lop3")
def decode_lop3(decoder: Decoder) -> Step:
    decoder.take_choice("b32")
    *decoder.operands, table = decoder.operands
    # Algebraic normal form (XOR of ANDs), which is short for common truth tables.
    terms = [mask for mask in range(8) if sum(table >> row & 1 for row in range(8) if row & ~mask == 0) % 2]
    factors = [[i for i in range(3) if mask & 4 >> i] for mask in terms]

    def compute_lop3(*values: np.ndarray) -> np.ndarray:
        result = np.zeros(32, U32)
        for indices in factors:
            term = values[indices[0]] if indices else np.uint32(0xFFFFFFFF)
            for i in indices[1:]:
                term = term & values[i]
            result ^= term
        return result

    return decoder.make_elementwise_step(compute_lop3, "b32", "b32", "b32", "b32")


@register_decoder("shl", "shr")
def decode_shift(decoder: Decoder) -> Step:
    ptx_type = decoder.take_type()
    function = np.left_shift if decoder.name == "shl" else np.right_shift  # both define overlong shifts as PTX does
    return decoder.make_elementwise_step(function, ptx_type, ptx_type, "u32")


@register_decoder("shf")
def decode_shf(decoder: Decoder) -> Step:
    left, clamp = decoder.take_choice("l", "r") == "l", decoder.take_choice("clamp", "wrap") == "clamp"

    def compute_shf(low: np.ndarray, high: np.ndarray, amount: np.ndarray) -> np.ndarray:
        amount = np.minimum(amount, 32) if clamp else amount & 31
        return high << amount | low >> 32 - amount if left else low >> amount | high << 32 - amount

    return decoder.make_elementwise_step(compute_shf, decoder.take_choice("b32"), "b32", "b32", "u32")


@register_decoder("prmt")
def decode_prmt(decoder: Decoder) -> Step:
    starts = (4 * LANE_IDS)[:, None]

    def compute_byte_indices(selector: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        nibbles = selector[:, None] >> _NIBBLES
        signs = (nibbles & 8 != 0).ravel()
        return (starts + (nibbles & 3) + (nibbles & 4) * 32).ravel(), signs if signs.any() else None

    selector = decoder.operands[3]
    fixed = compute_byte_indices(np.full(32, selector & 0xFFFF, U32)) if isinstance(selector, int) else None
    index_cache: dict[bytes, tuple[np.ndarray, np.ndarray | None]] = {}

    def compute_prmt(a: np.ndarray, b: np.ndarray, selector: np.ndarray) -> np.ndarray:
        if fixed is None and (key := selector.tobytes()) not in index_cache:
            index_cache.clear()
            index_cache[key] = compute_byte_indices(selector)
        indices, signs = fixed or index_cache[key]
        selected = np.concatenate((a, b)).view(np.int8).take(indices)
        return (selected if signs is None else np.where(signs, selected >> 7, selected)).view(U32)

    return decoder.make_elementwise_step(compute_prmt, decoder.take_choice("b32"), "b32", "b32", "b32")


def _make_low_mask(count: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return ~(~np.zeros(32, dtype) << count.astype(dtype))


@register_decoder("bfe")
def decode_bfe(decoder: Decoder) -> Step:
    ptx_type = decoder.take_type()

    def compute_bfe(value: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        start, length = (start & 255).astype(value.dtype), (length & 255).astype(value.dtype)
        mask = _make_low_mask(length, value.dtype)
        field = value >> start & mask
        if ptx_type[0] == "u":
            return field
        return np.where((value >> start + length - 1 & 1 != 0) & (length != 0), field | ~mask, field)

    return decoder.make_elementwise_step(compute_bfe, ptx_type, ptx_type, "u32", "u32")


@register_decoder("bfi")
def decode_bfi(decoder: Decoder) -> Step:
    ptx_type = decoder.take_type()

    def compute_bfi(field: np.ndarray, base: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
        mask = _make_low_mask(length & 255, base.dtype) << (start & 255)
        return base & ~mask | field << (start & 255) & mask

    return decoder.make_elementwise_step(compute_bfi, ptx_type, ptx_type, ptx_type, "u32", "u32")


@register_decoder("bmsk")
def decode_bmsk(decoder: Decoder) -> Step:
    limit = 0xFFFFFFFF if decoder.take_choice("clamp", "wrap") == "clamp" else 31
    return decoder.make_elementwise_step(
        lambda start, length: _make_low_mask(length & limit, U32) << (start & limit),
        decoder.take_choice("b32"),
        "u32",
        "u32",
    )


def _compute_bit_length(values: np.ndarray) -> np.ndarray:
    return np.array([(~value if value < 0 else value).bit_length() for value in values.tolist()])


@register_decoder("popc")
def decode_popc(decoder: Decoder) -> Step:
    return decoder.make_elementwise_step(np.bitwise_count, "u32", decoder.take_type())


@register_decoder("clz")
def decode_clz(decoder: Decoder) -> Step:
    ptx_type = decoder.take_type()
    return decoder.make_elementwise_step(
        lambda value: get_bit_width(ptx_type) - _compute_bit_length(value), "u32", ptx_type
    )


@register_decoder("bfind")
def decode_bfind(decoder: Decoder) -> Step:
    ptx_type, as_shift = decoder.take_type(), decoder.take_flag("shiftamt")

    def compute_bfind(value: np.ndarray) -> np.ndarray:
        length = _compute_bit_length(value)
        return np.where(as_shift & (length > 0), get_bit_width(ptx_type) - length, length - 1)

    return decoder.make_elementwise_step(compute_bfind, "u32", ptx_type)


@register_decoder("brev")
def decode_brev(decoder: Decoder) -> Step:
    def compute_brev(value: np.ndarray) -> np.ndarray:
        return np.packbits(np.unpackbits(value.byteswap().view(U8)), bitorder="little").view(value.dtype)

    ptx_type = decoder.take_type()
    return decoder.make_elementwise_step(compute_brev, ptx_type, ptx_type)
