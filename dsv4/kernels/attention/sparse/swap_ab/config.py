"""The compiled variants of the swap-AB kernel, and the costs that its scheduler and the host heuristics share."""

from dataclasses import dataclass
from typing import NamedTuple

from dsv4.kernels.attention.sparse.config import SparseConfig
from dsv4.kernels.kv_formats.config import V4_FP8, KvFormat

NUM_CONSUMER_WARPS = SparseConfig.num_consumer_warps
COMBINE_COST_BLOCKS = 0.35
"""The time to reduce one other CTA's partial result, in KV blocks."""
MIN_SPLIT_SAVING_BLOCKS = 3
"""The stream-K scheduler splits tokens only if that saves this many KV blocks."""


class RegisterBudget(NamedTuple):
    """The registers per thread of each role."""

    consumer: int
    producer: int


@dataclass(frozen=True)
class SwapAbConfig(SparseConfig):
    heads: int
    """8, 16, 32 or 64."""
    clustered: bool = False
    """Otherwise the CTAs are persistent."""
    kv_formats: tuple[KvFormat, KvFormat] = (V4_FP8, V4_FP8)
    backend: str = "sm90"

    @property
    def module_name(self) -> str:
        return f"mainloop_{self.backend}"

    @property
    def is_wide(self) -> bool:
        """Whether the accumulators take half of the SM's registers, and shared memory is full."""
        return self.heads == 64

    @property
    def register_budget(self) -> RegisterBudget | None:
        """Hopper's `setmaxnreg` values after the prologue, if an equal division is not enough."""
        return RegisterBudget(232, 40) if self.is_wide and not self.use_tcgen05 else None

    @property
    def use_smem_epilogue(self) -> bool:
        """Whether the output is stored through shared memory as whole rows, rather than directly from registers."""
        return self.heads >= 32 and not self.clustered
