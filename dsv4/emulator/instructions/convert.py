"""Conversions between types."""

from collections.abc import Callable

import numpy as np

from dsv4.emulator import floats
from dsv4.emulator.decoder import Decoder, Step, get_bit_width, is_float, register_decoder
from dsv4.emulator.faults import Unsupported
from dsv4.emulator.floats import F32, F64, U16, U32
from dsv4.emulator.instructions.arithmetic import apply_relu, clamp_to_unit

Stage = Callable[[np.ndarray], np.ndarray]

_TO_INTEGER: dict[str, Stage] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_MAX_FINITE = {"f16": 65504.0, "bf16": float.fromhex("0x1.fep127")}


@register_decoder("cvt")
def decode_cvt(decoder: Decoder) -> Step:
    result, source = decoder.take_type(), decoder.take_type()
    stages: list[Stage] = []
    if "f32" in (result, source) and decoder.take_flag("ftz") and is_float(source):
        stages.append(floats.flush_subnormals)
    if rounding := decoder.take_option(*_TO_INTEGER):
        stages.append(_TO_INTEGER[rounding])
    if is_float(result):
        result = _append_float_stages(decoder, result, source, stages)
    elif is_float(source) or "sat" in decoder.modifiers:
        decoder.take_flag("sat")
        stages.append(_make_clamp(result))

    def compute_cvt(*values: np.ndarray) -> np.ndarray:
        value = values[0] if len(values) == 1 else np.array(values[::-1]).T.ravel()  # the first source is the high half
        for stage in stages:
            value = stage(value)
        return value

    return decoder.make_elementwise_step(compute_cvt, result, *[source] * (len(decoder.operands) - 1))


def _make_clamp(ptx_type: str) -> Stage:
    limits = np.iinfo(f"{'i' if ptx_type[0] == 's' else 'u'}{get_bit_width(ptx_type) // 8}")
    low, high = limits.min, limits.max

    def clamp_values(values: np.ndarray) -> np.ndarray:
        value_list = values.tolist()
        return np.array(
            [int(min(max(value, low), high)) if value == value else 0 for value in value_list], limits.dtype
        )

    return clamp_values


def _append_float_stages(decoder: Decoder, result: str, source: str, stages: list[Stage]) -> str:
    """Append the stages that finish the conversion, and return the type that they produce."""
    element = result.removesuffix("x2")
    if decoder.take_flag("relu"):
        stages.append(apply_relu)
    if decoder.take_flag("sat"):
        stages.append(clamp_to_unit)
    if element == "ue8m0":
        round_up, max_code = decoder.take_choice("rz", "rp") == "rp", 254 if decoder.take_flag("satfinite") else 255
        stages.append(lambda values: _encode_ue8m0(values, round_up, max_code))
        return "b16"
    if element == "tf32":
        away = decoder.take_choice("rna", "rn") == "rna"
        stages.append(
            lambda x: (
                np.where(x == x, x.view(U32) + (0x1000 if away else 0xFFF + (x.view(U32) >> 13 & 1)), 0x7FFFFFFF)
                & 0xFFFFE000
            )
        )
        return "b32"
    if direction := decoder.take_option("rz", "rm", "rp"):
        if result != "f32" or (get_bit_width(source) == 64 and source != "f64"):
            raise Unsupported(f"the emulator does not model .{direction} from {source} to {result}")
        stages.append(lambda values: floats.round_towards(values.astype(F64), direction))
    decoder.take_flag("rn")
    if decoder.take_flag("satfinite") and element in _MAX_FINITE:
        stages.append(lambda values: np.clip(values, -_MAX_FINITE[element], _MAX_FINITE[element]))
    if not is_float(source) and result != "f32":
        stages.append(lambda values: values.astype(F64))
    if element == "e2m1":
        stages.append(lambda values: floats.encode_floats(values, element))
        stages.append(lambda codes: codes[0::2] | codes[1::2] << 4)
        return "b8"
    return result


def _encode_ue8m0(values: np.ndarray, round_up: bool, max_code: int) -> np.ndarray:
    """UE8M0 pairs: code c stands for 2^(c - 127), and 255 for NaN."""
    bits = np.abs(values).astype(F32).view(U32)
    codes = (bits >> 23) + (round_up & (bits & 0x7FFFFF != 0) & (bits > 0x400000))
    return np.where(values != values, 255, np.minimum(codes, max_code)).astype(np.uint8).view(U16)
