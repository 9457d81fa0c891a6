"""The compiled variants of MLA, and the sizes that host and device code share."""

from dataclasses import dataclass

from dsv4.kernels.attention.mainloop_m64.config import TILE_ROWS
from dsv4.kernels.common.config import BaseConfig, SelfTestedConfig

MAX_SPLITS = 128
PROLOGUE_COST_TILES = 1
"""The cost of loading a block of queries, in key tiles."""
ACCUMULATOR_BYTES = TILE_ROWS * 512 * 4
PARTIAL_BYTES = ACCUMULATOR_BYTES + TILE_ROWS * 8
"""A partial result: the unnormalized FP32 accumulator, then each row's `SoftmaxState`."""
WORKSPACE_BYTES_PER_CTA = 128 + 2 * PARTIAL_BYTES
"""An arrival counter, then the partial results of the CTA's first and last work tiles."""


@dataclass(frozen=True)
class MlaConfig(SelfTestedConfig):
    backend: str
    """Either sm90 or sm100."""

    @property
    def module_name(self) -> str:
        return self.backend

    operation = "mla"
    fallback_hint = "Pass backend='sm80' to mla_attention: that kernel has been tested on an H100."

    @property
    def num_half_buffers(self) -> int:
        """How many half tiles shared memory holds."""
        return 5 if self.backend == "sm90" else 4

    @property
    def q_chunks_in_regs(self) -> int:
        """How many of the queries' nine chunks of 64 channels stay in registers."""
        return 6 if self.backend == "sm90" else 0


@dataclass(frozen=True)
class FlattenConfig(BaseConfig):
    """The kernel that converts MLA's arguments for the sm80 sparse attention kernel."""

    module_name = "flatten"
