"""The config of the sm90 GEMM."""

from dataclasses import dataclass

from dsv4.kernels.common.config import ceil_div
from dsv4.kernels.gemm.config import GemmConfig


@dataclass(frozen=True)
class GemmSm90Config(GemmConfig):
    k_steps_per_group: int
    """How many of a K block's four k-steps are dequantized together and issued as one wgmma group."""
    ctas_per_sm: int
    """With two, the dependent launch prefetches its weights while this one computes."""

    @property
    def dequantizes_early(self) -> bool:
        """Whether the first stage is dequantized while its activations are in flight. Larger tiles gain nothing."""
        return self.tile_m <= 32

    @property
    def stage_x_bytes(self) -> int:
        return self.stage_k_blocks * self.tile_shape.x_block_bytes

    @property
    def stage_bytes(self) -> int:
        return ceil_div(self.stage_x_bytes + self.stage_weight_bytes, 1024) * 1024

    @property
    def staging_bytes(self) -> int:
        """Large tiles are stored through shared memory and TMA, which overlaps the next tile's mainloop."""
        return self.tile_n * self.tile_m * 2 if self.ctas_per_sm == 1 else 0
