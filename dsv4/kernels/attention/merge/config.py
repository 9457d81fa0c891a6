"""The configs of the merge kernel, and the constants that its host and device code share."""

from dataclasses import dataclass

from dsv4.kernels.common.config import SelfTestedConfig

VECTOR_BYTES = 16
MAX_PARTS = 16
"""The limit of one launch. Each further launch reads the previous launch's FP32 result as one more part."""
PART_FIELDS = 8
"""The scalar arguments of a part: the address and three byte strides of its output, then those of its LSE."""


@dataclass(frozen=True)
class MergeConfig(SelfTestedConfig):
    dtype: str
    """One of bf16, f16 and f32."""
    max_parts: int
    """Either 2 or `MAX_PARTS`. The kernel for 2 needs few enough registers to reach full occupancy."""

    operation = "merge"
