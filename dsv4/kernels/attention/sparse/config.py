"""The base config, the tile sizes and the launch parameters that all sparse attention kernels share."""

from typing import ClassVar, NamedTuple

from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.kernels.common.config import SelfTestedConfig
from dsv4.kernels.kv_formats.config import V4_FP8, KvFormat

TILE_N = 64
"""The keys in a tile, which belongs to one index list."""
BLOCK_N = 2 * TILE_N
"""The keys in a block of two tiles."""
MAX_SPLITS = 16
"""The largest cluster that Hopper launches."""
NUM_GROUPS = 8
"""A value row is eight groups of 64 channels."""
ROPE_GROUP = NUM_GROUPS - 1
"""The group that is BF16 RoPE in formats with `rope_is_value`."""
SWIZZLE_BYTES = 128
"""The span of the MMA's shared-memory swizzle: 64 values of 16 bits."""


class SparseConfig(SelfTestedConfig):
    """The base of each kernel's frozen config."""

    heads: int
    """The query heads that one CTA computes."""
    kv_formats: tuple[KvFormat, KvFormat]
    """The format of each index list."""
    backend: str
    """One of `dsv4.runtime.target.BACKENDS`."""
    clustered: bool = False
    """Whether the CTAs of a token's KV splits are launched as a cluster."""

    num_consumer_warps: ClassVar[int] = 8
    """The warps that hold the output accumulator."""
    operation = "sparse_attention"
    fallback_hint = "Pass backend='sm80' to sparse attention: that kernel has been tested on an H100."

    @property
    def kv_format(self) -> KvFormat:
        """The format of both index lists, for code that is not specialized for each list."""
        first, second = self.kv_formats
        if first != second:
            raise NotImplementedError(f"kv_formats is {self.kv_formats}, but {self.module} needs them to be equal")
        return first

    @property
    def use_tcgen05(self) -> bool:
        return self.backend == "sm100"

    @property
    def has_split_grid(self) -> bool:
        """Whether the grid has `num_splits` CTAs for each token and head block."""
        return self.clustered

    @property
    def has_row_scales(self) -> bool:
        return any(kv_format.has_row_scales for kv_format in self.kv_formats)

    @property
    def workspace_slot_bytes(self) -> int:
        """One consumer warp's split-KV partial result: a flag, the softmax states and the FP32 accumulator."""
        return 128 + 512 + self.heads * HEAD_DIM * 4 // self.num_consumer_warps


class Shape(NamedTuple):
    tokens: int
    heads: int
    tiles: int
    """Of one token, if its index lists are full."""
    kv_format: KvFormat = V4_FP8
    num_splits: int | None = None
    batch_invariant: bool = False
    backend: str | None = None


class Launch(NamedTuple):
    config: SparseConfig
    workspace_bytes: int
    """A nonzero size enables split-KV across CTAs that are not a cluster."""
    num_cta_sets: int
    splits: int
    prefetch: int
    """Whether CTA set i is likely to start on token i."""
