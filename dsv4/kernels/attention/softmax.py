"""The scalar arithmetic of online softmax, attention sinks and split-KV. Scores are in base 2."""

import math
from typing import NamedTuple

from cutlass import Float32

from dsv4.kernels.common.control_flow import select
from dsv4.kernels.common.ptx.arith import exp2_approx, log2_approx, max_f32, rcp_approx

INITIAL_ROW_MAX = -3.4028234663852886e38
"""The `row_max` before any key. It is finite, so that a masked score minus it is -inf and not NaN."""
RESCALE_THRESHOLD_LOG2 = 3.0
"""Where rescaling is expensive, `row_max` is updated only when a score exceeds it by this much, so a flat distribution
needs no rescaling. A higher threshold would also help a sharp one, but its largest probability would not be exactly 1.
"""


class SoftmaxState(NamedTuple):
    """The online-softmax state of a row: `row_sum` is the sum of 2^(score - `row_max`) over its keys so far."""

    row_max: Float32
    row_sum: Float32

    def compute_rescale_factor(self, new_row_max: Float32) -> Float32:
        """The factor that converts sums relative to `row_max` into sums relative to `new_row_max`."""
        return exp2_approx(self.row_max - new_row_max)

    def combine_with(self, other: "SoftmaxState") -> "SoftmaxState":
        """Combine the states of two KV splits."""
        row_max = max_f32(self.row_max, other.row_max)
        own_sum, other_sum = (state.row_sum * state.compute_rescale_factor(row_max) for state in (self, other))
        return SoftmaxState(row_max, own_sum + other_sum)

    def compute_lse(self) -> Float32:
        """The log-sum-exp in natural log, which is -inf for a row without keys."""
        return (self.row_max + log2_approx(self.row_sum)) * math.log(2)

    def compute_output_scale(self, sink: Float32) -> Float32:
        """The factor that normalizes the PV accumulator. `sink` is in base 2."""
        return select(self.row_sum == 0, 0.0, rcp_approx(self.row_sum + exp2_approx(sink - self.row_max)))
