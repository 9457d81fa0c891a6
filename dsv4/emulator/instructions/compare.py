"""Comparisons and selection."""

from collections.abc import Callable

import numpy as np

from dsv4.emulator import floats
from dsv4.emulator.decoder import Decoder, Step, is_float, list_elements, register_decoder
from dsv4.emulator.instructions.bits import take_raw_type
from dsv4.emulator.warp import Warp

Comparison = Callable[[np.ndarray, np.ndarray], np.ndarray]

_ORDERED: dict[str, Comparison] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_INTEGER = _ORDERED | {"ne": np.not_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOAT: dict[str, Comparison] = _ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINE: dict[str, Comparison] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}
_CLASSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda a: a == a,
    "notanumber": np.isnan,
}


@register_decoder("setp")
def decode_setp(decoder: Decoder) -> Step:
    ptx_type = decoder.take_type()
    comparisons = _FLOAT if is_float(ptx_type) else _INTEGER
    exact = comparisons[decoder.take_choice(*comparisons)]
    compare: Comparison = (
        (lambda a, b: exact(floats.flush_subnormals(a), floats.flush_subnormals(b)))
        if "f32" in ptx_type and decoder.take_flag("ftz")
        else exact
    )
    combine = _COMBINE.get(decoder.take_option(*_COMBINE))
    if not combine and not isinstance(decoder.operands[0], list):
        return decoder.make_elementwise_step(compare, "pred", ptx_type, ptx_type)

    decoder.is_pure = True
    a, b = (decoder.make_reader(operand, ptx_type) for operand in decoder.operands[1:3])
    other = decoder.make_reader(decoder.operands[3] if combine else 1, "pred")
    writers = [decoder.make_writer(operand, "pred") for operand in list_elements(decoder.operands[0])]

    def execute_setp(warp: Warp) -> None:
        registers = warp.registers
        condition, predicate = compare(a(registers), b(registers)), other(registers)
        results = (condition[0::2], condition[1::2]) if ptx_type.endswith("x2") else (condition, ~condition)
        for write, result in zip(writers, results, strict=False):
            write(registers, (combine or np.logical_and)(result, predicate))

    return execute_setp


@register_decoder("selp")
def decode_selp(decoder: Decoder) -> Step:
    ptx_type = take_raw_type(decoder)

    def compute_selp(a: np.ndarray, b: np.ndarray, condition: np.ndarray) -> np.ndarray:
        return np.where(condition, a, b)

    return decoder.make_elementwise_step(compute_selp, ptx_type, ptx_type, ptx_type, "pred")


@register_decoder("testp")
def decode_testp(decoder: Decoder) -> Step:
    return decoder.make_elementwise_step(_CLASSES[decoder.take_choice(*_CLASSES)], "pred", decoder.take_type())
