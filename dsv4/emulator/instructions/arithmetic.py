"""Integer and floating-point arithmetic."""

from collections.abc import Callable
from functools import reduce

import numpy as np

from dsv4.emulator import floats
from dsv4.emulator.decoder import Decoder, Step, get_bit_width, is_float, register_decoder
from dsv4.emulator.faults import Unsupported
from dsv4.emulator.floats import F64

Function = Callable[..., np.ndarray]


def _divide_truncating(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


def _make_min_max(is_max: bool, keeps_nan: bool) -> Function:
    """Return a min or max function that, unlike NumPy's, orders -0 below +0."""
    ufunc = [[np.fmin, np.minimum], [np.fmax, np.maximum]][is_max][keeps_nan]

    def compute_pair(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(a == b, np.where(np.signbit(a) == is_max, b, a), ufunc(a, b))

    return lambda *values: reduce(compute_pair, values)


_INTEGER: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "div": _divide_truncating,
    "rem": np.fmod,
}
_FLOAT: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: a.astype(F64) * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": lambda a, b: np.copysign(b, a),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a.astype(F64)),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
# On float64 copies of narrower operands, these results have no double-rounding error.
_EXACT: dict[str, Function] = {
    "add": floats.add_round_to_odd,
    "sub": lambda a, b: floats.add_round_to_odd(a, -b),
    "mul": np.multiply,
    "fma": lambda a, b, c: floats.add_round_to_odd(a * b, c),
}


@register_decoder(*_INTEGER, *_FLOAT, "mad")
def decode_arithmetic(decoder: Decoder) -> Step:
    ptx_type = decoder.take_type()
    if is_float(ptx_type):
        return _decode_float(decoder, ptx_type)
    if decoder.name in ("mul", "mad"):
        return _decode_integer_multiply(decoder, ptx_type)
    if decoder.name in ("add", "sub", "neg"):
        ptx_type = f"u{get_bit_width(ptx_type)}"
    return decoder.make_elementwise_step(_INTEGER[decoder.name], ptx_type, *[ptx_type] * (len(decoder.operands) - 1))


def _decode_integer_multiply(decoder: Decoder, ptx_type: str) -> Step:
    bits, half = get_bit_width(ptx_type), decoder.take_choice("lo", "hi", "wide")
    wide = object if bits == 64 else np.dtype(f"{'i' if ptx_type[0] == 's' else 'u'}{bits // 4}")
    products: dict[str, Function] = {
        "lo": np.multiply,
        "hi": lambda a, b: (a.astype(wide) * b.astype(wide) >> bits).astype(a.dtype),
        "wide": lambda a, b: a.astype(wide) * b,
    }
    product = products[half]
    ptx_type = f"u{bits}" if half == "lo" else ptx_type
    result = f"{ptx_type[0]}{2 * bits}" if half == "wide" else ptx_type
    if decoder.name == "mul":
        return decoder.make_elementwise_step(product, result, ptx_type, ptx_type)
    return decoder.make_elementwise_step(lambda a, b, c: product(a, b) + c, result, ptx_type, ptx_type, result)


def _decode_float(decoder: Decoder, ptx_type: str) -> Step:
    name = "fma" if decoder.name == "mad" else decoder.name
    # A second type makes it mixed precision: all sources but the last are narrow.
    narrow = decoder.take_option("f16", "bf16") or ptx_type
    sources = [*[narrow] * (len(decoder.operands) - 2), ptx_type]
    decoder.take_flag("approx", "full", "rn")
    if name in ("min", "max"):
        function = _make_min_max(name == "max", decoder.take_flag("NaN"))
        if decoder.take_flag("abs") and len(sources) == 3:
            function = _map_inputs(np.abs, function)
    else:
        function = _FLOAT[name]
    if direction := decoder.take_option("rz", "rm", "rp"):
        if name not in _EXACT or not ptx_type.startswith("f32"):
            raise Unsupported(f"the emulator does not model .{direction} on {name}.{ptx_type}")
        function = _map_output(lambda x: floats.round_towards(x, direction), _map_inputs(np.float64, _EXACT[name]))
        if direction == "rm" and name != "mul":
            function = _wrap_negative_zero(function, _FLOAT[name])
    elif name == "fma" and "16" in ptx_type:
        function = _map_inputs(np.float64, _EXACT[name])
    if decoder.take_flag("ftz"):
        min_normal = np.float32(2.0**-14) if ptx_type.startswith("f16") else floats.MIN_NORMAL
        function = _map_output(
            lambda x: floats.flush_subnormals(x, min_normal),
            _map_inputs(lambda x: floats.flush_subnormals(x, min_normal), function),
        )
    if decoder.take_flag("sat"):
        function = _map_output(clamp_to_unit, function)
    if decoder.take_flag("relu"):
        function = _map_output(apply_relu, function)
    return decoder.make_elementwise_step(function, ptx_type, *sources)


def _wrap_negative_zero(function: Function, nearest: Function) -> Function:
    """Rounding down, a sum that is exactly zero is -0 unless both terms are +0."""

    def compute_signed(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        result = function(first, *others)
        return np.where(result == 0, np.copysign(result, -nearest(-first, *others[:-1], -others[-1])), result)

    return compute_signed


def clamp_to_unit(values: np.ndarray) -> np.ndarray:
    return np.fmin(np.fmax(values, 0), 1)


def apply_relu(values: np.ndarray) -> np.ndarray:
    return np.where(values <= 0, 0, values)


def _map_inputs(prepare: Callable, function: Function) -> Function:
    return lambda *values: function(*map(prepare, values))


def _map_output(finish: Function, function: Function) -> Function:
    return lambda *values: finish(function(*values))
