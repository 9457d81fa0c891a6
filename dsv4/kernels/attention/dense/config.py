"""The configs of dense attention, and the constants that its host and device code share."""

from dataclasses import dataclass

from dsv4.kernels.common.config import SelfTestedConfig

UNBOUNDED = 1 << 29
"""A `window_left` or `window_right` that exceeds every sequence length."""
MAX_LENGTH = 1 << 28
MAX_SPLITS = 64
PACK_GQA_ROWS = 8
"""With packed GQA, one TMA load covers this many query heads of a token."""
COUNTER_BYTES = 16
"""The workspace holds the tile counter, then each split's FP32 partial output, then each split's LSE."""


@dataclass(frozen=True)
class DenseConfig(SelfTestedConfig):
    backend: str
    """Either sm90 or sm100."""
    dtype: str
    """Either bf16 or f16."""
    head_dim: int
    """The channels of Q and K."""
    tile_head_dim_v: int
    """The channels of V in a work tile. A wider V takes several work tiles, each of which recomputes the scores."""
    num_warpgroups: int
    """The consumer warpgroups. Each has its own query rows, and they use the tensor cores in ping-pong order."""
    tile_n: int
    """The keys in a KV tile."""
    kv_stages: int
    """The stages of the K pipeline and of the V pipeline."""
    q_stages: int = 1
    q_channels_in_regs: int = 0
    """The channels of Q that the sm90 backend keeps in registers."""
    normalize: bool = True
    """If False, the output is the sum of exp(score - row_max) x V, not divided by `row_sum`."""

    operation = "dense_attention"

    @property
    def module_name(self) -> str:
        return self.backend

    @property
    def warpgroup_m(self) -> int:
        """The query rows of one consumer warpgroup."""
        return 64 if self.backend == "sm90" else 128

    @property
    def tile_m(self) -> int:
        """The query rows of a work tile."""
        return self.num_warpgroups * self.warpgroup_m


@dataclass(frozen=True)
class FmhaConfig:
    """`FmhaKernel` built ahead of time, as a function of torch tensors (q, k, v, out, lse) on the current stream."""

    head_dim: int
    s_k: int
    normalize: bool = True
    dtype: str = "bf16"

    module = "dsv4.kernels.attention.fmha"
