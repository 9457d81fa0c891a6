"""For each weight format, the module that turns packed weights into MMA operands."""

from collections.abc import Callable
from typing import Any, Protocol

from cutlass import Int32, Uint64

from dsv4.formats.weight_format import NVFP4, WeightFormat
from dsv4.kernels.gemm.operands import nvfp4


class WeightOperand(Protocol):
    """What the mainloops call. `words` are a thread's registers of packed weights, opaque to the mainloops."""

    def get_block_offsets(self, thread_idx: Int32) -> tuple[Int32, Int32]:
        """sm90: return the byte offsets of a warpgroup thread's values and scales in a packed block."""

    def load_block(self, block_address: Int32, offsets: tuple[Int32, Int32]) -> list[Int32]:
        """sm90: load the words for a block's four k-steps from shared memory."""

    def get_half_value_offset(self, slice_offset: Int32, lane_idx: Int32, half_idx: Int32) -> Int32:
        """sm80: return the offset of a lane's values in a block's 16-row slice, for the first or last two k-steps."""

    def get_half_scale_offset(self, slice_offset: Int32, lane_idx: Int32, half_idx: Int32) -> Int32:
        """sm80: return the offset of the scales of those values."""

    def load_half_block(self, addresses: tuple[Int32, Int32], value_offset: int, scale_offset: int) -> list[Int32]:
        """sm80: load the words for two k-steps from shared memory."""

    def dequantize_fragment(
        self, words: list[Int32], k_step: int, dtype: str, multiply: Callable[..., Int32]
    ) -> list[Int32]:
        """Return the A fragment of one k-step, divided by `dequant_scale`. `multiply` multiplies pairs of `dtype`."""

    def issue_block_scaled_mma(
        self, acc: Int32, a: Uint64, b: Uint64, scales: tuple[Int32, Int32], n: int, accumulate: Any, cta_group: int
    ) -> None:
        """sm100: issue the tcgen05 MMA of one k-step. `acc` and `scales` are TMEM addresses."""


WEIGHT_OPERANDS: dict[WeightFormat, WeightOperand] = {NVFP4: nvfp4}
