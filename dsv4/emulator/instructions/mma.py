"""A warp's mma.sync, and the register layouts that wgmma shares with it.

Lane 4g + t holds fragments of rows g and g + 8. Products are summed in float32, in NumPy's order, not the hardware's.
"""

import numpy as np

from dsv4.emulator import floats
from dsv4.emulator.decoder import Decoder, Step, register_decoder
from dsv4.emulator.floats import F32
from dsv4.emulator.warp import Warp

INPUT_TYPES = ("f16", "bf16", "tf32", "e4m3", "e5m2")


def assemble_matrix(fragments: np.ndarray, rows: int, ptx_type: str) -> np.ndarray:
    """The [rows, K] operand whose registers each hold 8 rows of 16 bytes, in column-major order of those blocks."""
    return (
        floats.decode_floats(fragments, ptx_type)
        .reshape(len(fragments) * 8 // rows, rows, -1)
        .transpose(1, 0, 2)
        .reshape(rows, -1)
    )


def split_into_fragments(product: np.ndarray) -> np.ndarray:
    """The accumulator registers for a [16, N] matrix."""
    return product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)


@register_decoder("mma")
def decode_mma(decoder: Decoder) -> Step:
    decoder.mark_warp_aligned()
    decoder.take_flag("row", "col")
    decoder.take_choice("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32")
    _, a_type, b_type, _ = (
        decoder.take_choice("f32"),
        decoder.take_choice(*INPUT_TYPES),
        decoder.take_choice(*INPUT_TYPES),
        decoder.take_choice("f32"),
    )
    scatter = decoder.make_vector_writer(decoder.operands[0])
    a, b, c = map(decoder.make_vector_reader, decoder.operands[1:])

    def execute_mma(warp: Warp) -> None:
        registers = warp.registers
        product = assemble_matrix(a(registers), 16, a_type) @ assemble_matrix(b(registers), 8, b_type).T
        scatter(registers, split_into_fragments(product) + c(registers).view(F32))

    return execute_mma
