"""The config of the sm80 GEMM."""

from dataclasses import dataclass

from dsv4.formats.weight_format import WEIGHT_BLOCK
from dsv4.kernels.common.config import SelfTestedConfig
from dsv4.kernels.gemm.config import GemmConfig

SMEM_BYTES = 99 * 1024
"""The per-CTA limit on Ada and RTX Blackwell, which is the lowest of any supported GPU."""
NUM_WARPS = 8
SLICE_N = 16
"""The weight rows of one MMA. In a packed block, each slice's values are contiguous, and so are its scales."""


@dataclass(frozen=True)
class GemmSm80Config(GemmConfig, SelfTestedConfig):
    warp_n: int
    """A warp computes `tile_m` x `warp_n` outputs. Warps with the same outputs split K, in units of half a block."""

    operation = "gemm"

    @property
    def k_warps(self) -> int:
        """The number of warps that split K, which alone determines the summation order."""
        return NUM_WARPS * self.warp_n // self.tile_n

    @property
    def stage_slices(self) -> int:
        return self.stage_k_blocks * self.tile_n // SLICE_N

    @property
    def slice_value_bytes(self) -> int:
        return self.weight_format.count_value_bytes(SLICE_N, WEIGHT_BLOCK)

    @property
    def slice_scale_bytes(self) -> int:
        return self.weight_format.count_scale_bytes(SLICE_N, WEIGHT_BLOCK)

    @property
    def values_offset(self) -> int:
        return self.stage_k_blocks * self.tile_shape.x_block_bytes

    @property
    def scales_offset(self) -> int:
        return self.values_offset + self.stage_slices * self.slice_value_bytes

    @property
    def stage_bytes(self) -> int:
        return self.values_offset + self.stage_weight_bytes

    @property
    def num_stages(self) -> int:
        return min(SMEM_BYTES // self.stage_bytes, 6)

    @property
    def ctas_per_sm(self) -> int:
        """The occupancy that the register file allows."""
        return 2 if self.tile_m * self.warp_n <= 1024 else 1
