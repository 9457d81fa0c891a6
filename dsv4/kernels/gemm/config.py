"""The tile shape, base config and launch arguments of the quantized GEMMs, and the config of the batched GEMM."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from dsv4.formats.weight_format import NVFP4, WEIGHT_BLOCK, WeightFormat
from dsv4.kernels.common.config import BaseConfig, SelfTestedConfig, ceil_div

HEADER_BYTES = 1024
"""The start of shared memory, which holds the mbarriers."""
MAX_STAGES = 16
ACC_FRAGMENT_BYTES = 512
"""An accumulator fragment is 16 (N) x 8 (M) FP32 values: four in each lane of a warp."""


@dataclass(frozen=True)
class TileShape:
    """An output tile, and its partition among two consumer warpgroups."""

    m: int
    n: int
    stage_k_blocks: int
    """The K extent of a pipeline stage, in blocks of 64."""

    @property
    def n_blocks(self) -> int:
        return self.n // WEIGHT_BLOCK

    @property
    def k_warpgroups(self) -> int:
        """At `n=64` the two warpgroups split each stage along K. Otherwise they split the tile along N."""
        return 2 if self.n == WEIGHT_BLOCK else 1

    @property
    def warpgroup_n_blocks(self) -> int:
        return ceil_div(self.n, 2 * WEIGHT_BLOCK)

    @property
    def m_fragments(self) -> int:
        """The accumulator fragments that a warp holds for each N block."""
        return self.m // 8

    @property
    def x_block_bytes(self) -> int:
        """The size of `m` x 64 16-bit values: one K block of activations, or one N block of the output."""
        return self.m * WEIGHT_BLOCK * 2

    @property
    def chunk_fragments(self) -> int:
        """Split-K exchanges partial accumulators in chunks of this many fragments."""
        return max(count for count in (1, 2, 3, 4) if self.m_fragments % count == 0)

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_fragments * ACC_FRAGMENT_BYTES

    @property
    def num_chunks(self) -> int:
        return self.n // 16 * self.m_fragments // self.chunk_fragments


@dataclass(frozen=True)
class GemmConfig(BaseConfig):
    """The fields that the configs of all mainloops have."""

    dtype: str
    """Of the input and the output: "bf16" or "f16"."""
    tile_m: int
    tile_n: int
    stage_k_blocks: int
    weight_format: WeightFormat = field(default=NVFP4, kw_only=True)

    @cached_property
    def tile_shape(self) -> TileShape:
        return TileShape(self.tile_m, self.tile_n, self.stage_k_blocks)

    @property
    def stage_k(self) -> int:
        return self.stage_k_blocks * WEIGHT_BLOCK

    @property
    def stage_weight_bytes(self) -> int:
        return self.weight_format.count_bytes(self.tile_n, self.stage_k)


class GemmLaunch(NamedTuple):
    """The run-time launch arguments of the sm90 and sm100 GEMMs."""

    num_splits: int
    """The split-K factor, which is the number of CTAs in a cluster."""
    num_clusters: int
    num_stages: int
    stages_offset: int
    """Of the pipeline stages in shared memory. At `HEADER_BYTES`, the split-K partials alias them."""
    smem_bytes: int
    early_pdl_trigger: int
    """1 triggers the dependent launch at kernel entry, and 0 after the PDL wait."""
    evict_first: int
    """1 if no other tile reads the same weights, which then get L2's evict-first policy."""


GROUP_HEADS = 8
"""The heads in a group of the output projection, in every V4 model."""
BATCHED_TILE_N, BATCHED_TILE_M = 16, 8
"""The tile of the batched GEMM. Every CTA reads all of K for its tokens, so cuBLAS is faster beyond one M tile."""


@dataclass(frozen=True)
class BatchedGemmConfig(SelfTestedConfig):
    use_pdl: bool

    module_name = "batched_gemm"
    operation = "norm"
