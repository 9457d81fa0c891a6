"""Online softmax and masking for the rows whose scores a thread holds.

Most KV tiles take a speculative fast path: they use the current `row_max`, with no max reduction and no rescaling.
Their sum of probabilities, which is needed anyway, shows whether one grew too large, and only then is the tile redone
with an updated `row_max`. `row_max` is always one of the row's scores, so no significant probability can underflow.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from dsv4.kernels.attention.dense.config import DenseConfig
from dsv4.kernels.attention.dense.params import DenseParams
from dsv4.kernels.attention.dense.smem_layout import WorkTileExtent, read_extent, read_kv_coords, read_output_location
from dsv4.kernels.attention.softmax import INITIAL_ROW_MAX, SoftmaxState
from dsv4.kernels.common.config import LOG2_E
from dsv4.kernels.common.control_flow import Register, RegisterArray, if_then, select
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import abs_f32, exp2_approx, fma_f32, max_f32, min_s32
from dsv4.kernels.common.ptx.asm import fence_registers
from dsv4.kernels.common.ptx.convert import pack_16x2
from dsv4.kernels.common.ptx.warp import vote_any
from dsv4.kernels.common.reduce import reduce_warp

_MAX_SPECULATIVE_SUM = {"bf16": 2.0**24, "f16": 2.0**15}
_MAX_SPECULATIVE_ROW_MAX = 2048.0
"""The fast path scales and shifts a score with one rounding, and the other path with two. While |`row_max`| is below
this limit, their probabilities agree within 1e-4."""


class ScoreFragment(NamedTuple):
    """The elements of a score tile that a thread holds. Rows are relative to the work tile."""

    first_warp_row: Int32
    num_warp_rows: int
    row_indices: list[Int32]
    first_column: Any
    coords: list[tuple[int, int]]
    """For each score, an index into `row_indices` and an offset from `first_column`."""
    row_lane_masks: tuple[int, ...]
    """The shuffle XOR masks that connect the lanes of one row."""


class RowOutput(NamedTuple):
    """What the epilogue needs to store a row of the output accumulator."""

    scale: Float32
    address: Int64
    is_valid: Boolean


def _reduce_interleaved(combine: Callable[[Any, Any], Any], values: Sequence[Any], num_chains: int = 2) -> Any:
    """Reduce in `num_chains` independent dependency chains, for instruction-level parallelism."""
    return reduce(combine, (reduce(combine, values[i::num_chains]) for i in range(num_chains)))


class DenseOnlineSoftmax:
    def __init__(
        self,
        config: DenseConfig,
        params: DenseParams,
        fragment: ScoreFragment,
        rescale_output: Callable[[list[Float32]], None],
    ) -> None:
        """`rescale_output` multiplies each row of the output accumulator by its factor."""
        self.config, self.params, self.fragment, self._rescale_output = config, params, fragment, rescale_output
        self.probs = RegisterArray([Int32(0)] * (len(fragment.coords) // 2))
        """The latest tile's unnormalized probabilities, as packed 16-bit pairs."""
        self._row_max, self._row_sum = (RegisterArray([Float32(0)] * len(fragment.row_indices)) for _ in range(2))
        self._disable_speculation = Register(Boolean(True))

    def process_first_tile(self, scores: list[Float32], extent: WorkTileExtent, key_offset: Int32) -> None:
        """Start a work tile. `key_offset` is the KV tile's first key, relative to the work tile's."""
        self._update_with_row_max(scores, extent, key_offset, is_first=True)

    def process_next_tile(self, scores: list[Float32], extent: WorkTileExtent, key_offset: Int32) -> None:
        if not self.config.normalize:  # The unnormalized output is defined by the exact `row_max`.
            self._update_with_row_max(scores, extent, key_offset)
            return
        masks_left, masks_right = self._get_mask_sides(extent, key_offset)
        needs_row_max = Register(self._disable_speculation.value | masks_left | masks_right)
        with if_then(~needs_row_max.value):
            row_max, pairs = self._row_max.get(), zip(scores, self.fragment.coords, strict=True)
            probs = [exp2_approx(fma_f32(score, self.params.scale_log2, -row_max[row])) for score, (row, _) in pairs]
            tile_sums = self._store_and_sum_probs(probs)
            overflows = vote_any(reduce(max_f32, tile_sums) > _MAX_SPECULATIVE_SUM[self.config.dtype])
            sums = zip(self._row_sum.get(), tile_sums, strict=True)
            self._row_sum.set([select(overflows, row_sum, row_sum + tile_sum) for row_sum, tile_sum in sums])
            needs_row_max.value = overflows
        with if_then(needs_row_max.value):
            self._update_with_row_max(scores, extent, key_offset)

    def finalize_rows(self, work_tile_address: Int32) -> list[RowOutput]:
        """Store the rows' LSEs, and compute their output scales and addresses."""
        params, fragment, row_outputs = self.params, self.fragment, []
        extent, output = read_extent(work_tile_address, warp_uniform=False), read_output_location(work_tile_address)
        # `output.out` includes 2 bytes for each channel before `first_v_channel`; FP32 partial results have 4.
        out = output.out + Int64(select(params.is_split_kv(), 2 * read_kv_coords(work_tile_address).first_v_channel, 0))
        for row_idx, row_max, row_sum in zip(
            fragment.row_indices, self._row_max.get(), self._row_sum.get(), strict=True
        ):
            token_idx, head_idx = extent.split_row_idx(row_idx)
            is_valid = (token_idx < extent.num_tokens) & (head_idx < output.num_heads)
            sink_address = params.sink + Int64(output.head_idx + head_idx) * 4
            (sink,) = memory.load_global_or(sink_address, [Float32(-math.inf)], is_valid & (params.sink != 0))
            state = SoftmaxState(row_max, reduce_warp(operator.add, row_sum, fragment.row_lane_masks))
            writes_lse = is_valid & (output.lse != 0) & (fragment.first_column == 0)
            lse_address = output.lse + params.lse.compute_offset(0, token_idx, head_idx) * 4
            memory.store_global(lse_address, [state.compute_lse()], predicate=writes_lse)
            scale = state.compute_output_scale(sink * LOG2_E) if self.config.normalize else Float32(1)
            row_outputs.append(RowOutput(scale, out + params.out.compute_offset(0, token_idx, head_idx) * 2, is_valid))
        return row_outputs

    def get_row_max(self) -> list[Float32]:
        """One value for each entry of `fragment.row_indices`."""
        return self._row_max.get()

    def get_key_range(self, extent: WorkTileExtent, row_idx: Int32) -> tuple[Int32, Int32]:
        """The half-open range of keys that a row attends to, relative to the work tile's first key."""
        position = extent.diagonal + extent.split_row_idx(row_idx)[0]
        return position - self.params.window_left, min_s32(position + self.params.window_right + 1, extent.num_keys)

    def _split_by_row(self, values: Sequence[Float32]) -> list[list[Float32]]:
        pairs = list(zip(values, self.fragment.coords, strict=True))
        return [[value for value, (row, _) in pairs if row == i] for i in range(len(self.fragment.row_indices))]

    def _store_and_sum_probs(self, probs: list[Float32]) -> list[Float32]:
        """Round `probs` into the PV MMA's operand, and return this thread's sum of each row before rounding."""
        self.probs.set(pack_16x2(probs, self.config.dtype))
        return [_reduce_interleaved(operator.add, row) for row in self._split_by_row(probs)]

    def _get_mask_sides(self, extent: WorkTileExtent, key_offset: Int32) -> tuple[Boolean, Boolean]:
        """Whether any row of this warp masks the KV tile's first keys, and whether any masks its last keys."""
        first_row = self.fragment.first_warp_row
        last_row = first_row + (self.fragment.num_warp_rows - 1)
        masks_left = key_offset < self.get_key_range(extent, last_row)[0]
        return masks_left, key_offset + self.config.tile_n > self.get_key_range(extent, first_row)[1]

    def _apply_mask(self, scores: list[Float32], extent: WorkTileExtent, key_offset: Int32) -> list[Float32]:
        masked, fragment = RegisterArray(scores), self.fragment
        sides = zip(self._get_mask_sides(extent, key_offset), (operator.le, operator.gt), strict=True)
        for side, (needs_mask, is_visible) in enumerate(sides):
            with if_then(needs_mask):
                bounds = fence_registers(
                    [
                        self.get_key_range(extent, row_idx)[side] - key_offset - fragment.first_column
                        for row_idx in fragment.row_indices
                    ]
                )
                pairs = zip(masked.get(), fragment.coords, strict=True)
                masked.set(
                    [select(is_visible(bounds[row], column), score, -math.inf) for score, (row, column) in pairs]
                )
        return masked.get()

    def _update_with_row_max(
        self, scores: list[Float32], extent: WorkTileExtent, key_offset: Int32, is_first: bool = False
    ) -> None:
        """The standard online-softmax step: mask, update `row_max`, rescale and exponentiate."""
        scores = self._apply_mask([score * self.params.scale_log2 for score in scores], extent, key_offset)
        old_row_max = [Float32(INITIAL_ROW_MAX)] * len(self._row_max) if is_first else self._row_max.get()
        row_max = [
            reduce_warp(max_f32, max_f32(old, _reduce_interleaved(max_f32, row)), self.fragment.row_lane_masks)
            for old, row in zip(old_row_max, self._split_by_row(scores), strict=True)
        ]
        if not is_first:
            rescale_factors = [exp2_approx(old - new) for old, new in zip(old_row_max, row_max, strict=True)]
            self._rescale_output(rescale_factors)
        pairs = zip(scores, self.fragment.coords, strict=True)
        row_sum = self._store_and_sum_probs([exp2_approx(score - row_max[row]) for score, (row, _) in pairs])
        if not is_first:
            row_sum = list(map(fma_f32, self._row_sum.get(), rescale_factors, row_sum))
        self._row_sum.set(row_sum)
        self._row_max.set(row_max)
        self._disable_speculation.value = vote_any(reduce(max_f32, map(abs_f32, row_max)) > _MAX_SPECULATIVE_ROW_MAX)
