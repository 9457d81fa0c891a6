"""The configs of the sm100 GEMM and of the quantizer that produces its activations."""

from dataclasses import dataclass, replace
from functools import cached_property

from dsv4.formats.weight_format import WEIGHT_BLOCK
from dsv4.formats.weight_packing_sm100 import TILE_K, TILE_N
from dsv4.kernels.common.config import SelfTestedConfig, ceil_div
from dsv4.kernels.elementwise.config import QuantizeConfig
from dsv4.kernels.gemm.config import GemmConfig, TileShape

FALLBACK_HINT = 'Build the layer with backend="sm80", which runs on every supported GPU.'


@dataclass(frozen=True)
class GemmSm100Config(GemmConfig, SelfTestedConfig):
    """The activations are quantized to `weight_format` too. `dtype` is the output's."""

    tile_n: int = TILE_N
    stage_k_blocks: int = TILE_K // WEIGHT_BLOCK
    ctas_per_sm: int = 1
    cta_group: int = 1
    """With 2, a CTA pair computes `2 * tile_n` columns without split-K, and each CTA loads half of the x values."""

    operation = "gemm"
    fallback_hint = FALLBACK_HINT

    @cached_property
    def cluster_tile_shape(self) -> TileShape:
        """The tile that the scheduler assigns, which covers both CTAs of a pair."""
        return replace(self.tile_shape, n=self.tile_n * self.cta_group)

    @property
    def x_scale_groups(self) -> int:
        """The MMA reads scales in groups of 128 rows."""
        return ceil_div(self.tile_m, 128)

    @property
    def x_value_bytes(self) -> int:
        return self.weight_format.count_value_bytes(self.tile_m, self.stage_k)

    @property
    def x_scale_bytes(self) -> int:
        return self.weight_format.count_scale_bytes(128 * self.x_scale_groups, self.stage_k)

    @property
    def stage_x_value_bytes(self) -> int:
        return self.x_value_bytes // self.cta_group

    @property
    def stage_x_bytes(self) -> int:
        return self.stage_x_value_bytes + self.x_scale_bytes

    @property
    def stage_bytes(self) -> int:
        return ceil_div(self.stage_x_bytes + self.stage_weight_bytes, 1024) * 1024

    @property
    def staging_bytes(self) -> int:
        """Direct stores already overlap the next tile's MMAs, so all shared memory goes to pipeline stages."""
        return 0


@dataclass(frozen=True)
class TileQuantizeConfig(QuantizeConfig):
    writes_dequantized: bool = False
    use_pdl: bool = True

    module_name = "quantize"
    fallback_hint = FALLBACK_HINT
