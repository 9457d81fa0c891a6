"""The compiled variants of the sm80 sparse attention kernel, and their shared-memory layout."""

from dataclasses import dataclass

from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.kernels.attention.sparse.config import SparseConfig
from dsv4.kernels.common.config import REFERENCE_FALLBACK_HINT
from dsv4.kernels.common.smem_allocator import SmemAllocator
from dsv4.kernels.kv_formats.config import V4_FP8, KvFormat

MAX_HEADS_PER_CTA = 16
WARPS_PER_ROLE = 4
THREADS_PER_ROLE = 32 * WARPS_PER_ROLE
"""The threads of the consumer role, and also of the producer role."""
KEYS_PER_STEP = 32
"""The keys of one mainloop iteration."""
STEPS_PER_BATCH = THREADS_PER_ROLE // KEYS_PER_STEP
"""A batch is the steps whose rows are located together, with one thread for each key."""
TABLE_ENTRIES = 2 * THREADS_PER_ROLE
"""The per-key tables are double-buffered: they hold two batches."""
PARTIAL_SCORES_BYTES = MAX_HEADS_PER_CTA * KEYS_PER_STEP * 4
"""One consumer warp's partial scores of a step."""
FP16_PROBS_OFFSET = 2 * KEYS_PER_STEP
RESCALE_OFFSET = 2 * FP16_PROBS_OFFSET
PROBS_STRIDE_BYTES = RESCALE_OFFSET + 16
"""A head's row holds its probabilities in BF16, then in FP16, then its accumulator's rescale factor."""
SCORE_BUFFER_BYTES = MAX_HEADS_PER_CTA * PROBS_STRIDE_BYTES + WARPS_PER_ROLE * PARTIAL_SCORES_BYTES


@dataclass(frozen=True)
class SparseSm80Config(SparseConfig):
    heads: int = MAX_HEADS_PER_CTA
    """May also be 8 with `has_deep_pipeline`."""
    kv_formats: tuple[KvFormat, KvFormat] = (V4_FP8, V4_FP8)
    backend: str = "sm80"
    is_pre_hopper: bool = False
    """Whether the GPU lacks Hopper's FP8 conversions and PDL."""
    has_deep_pipeline: bool = False
    """Whether the pipeline has four stages instead of two."""
    two_ctas_per_sm: bool = False
    """Whether two CTAs share an SM."""

    num_consumer_warps = WARPS_PER_ROLE

    module_name = "kernel"
    fallback_hint = REFERENCE_FALLBACK_HINT

    @property
    def num_stages(self) -> int:
        return 4 if self.has_deep_pipeline else 2

    @property
    def has_split_grid(self) -> bool:
        return True

    @property
    def rope_is_value(self) -> bool:
        """Whether the last of the eight groups of values is RoPE in BF16, after seven in FP8."""
        return self.kv_format.rope_is_value

    @property
    def scales_per_warp(self) -> int:
        """The number of a row's scales in one consumer warp's two channel groups."""
        return 1 if self.kv_format.scale_block == HEAD_DIM // WARPS_PER_ROLE else 2

    @property
    def rope_offset(self) -> int:
        """The byte offset of the RoPE channels in a staged row."""
        return self.kv_format.nope_bytes


class Sm80SmemLayout:
    """Byte offsets in shared memory."""

    def __init__(self, config: SparseSm80Config) -> None:
        rope_bytes = 2 * (config.kv_format.key_dim - HEAD_DIM)
        self.row_stride_bytes = (
            config.kv_format.value_bytes if config.rope_is_value else config.rope_offset + rope_bytes
        )
        self.swizzled_bits = 0x30 if self.row_stride_bytes % 128 else 0x70
        """The bits of an offset within a row that the swizzle changes."""
        self.stage_bytes = KEYS_PER_STEP * self.row_stride_bytes
        scaled_groups = (WARPS_PER_ROLE * config.scales_per_warp - config.rope_is_value) * config.kv_format.is_quantized
        self.scale_bytes = config.kv_format.scale_bytes
        smem = SmemAllocator()
        smem.allocate_bytes(config.num_stages * self.stage_bytes)
        self.probs = smem.allocate_bytes(SCORE_BUFFER_BYTES * (1 + config.has_deep_pipeline))
        self.partial_scores = self.probs + MAX_HEADS_PER_CTA * PROBS_STRIDE_BYTES
        self.score_bounds = smem.allocate_bytes(TABLE_ENTRIES * 4)
        self.scales = smem.allocate_bytes(scaled_groups * TABLE_ENTRIES * 4)
        self.fp16_scales = smem.allocate_bytes(scaled_groups * TABLE_ENTRIES * 2)
        self.raw_scales = smem.allocate_bytes(THREADS_PER_ROLE * self.scale_bytes)
        self.addresses = smem.allocate_bytes(TABLE_ENTRIES * 8 * (1 + config.kv_format.has_separate_rope))
        self.indices = smem.allocate_bytes(THREADS_PER_ROLE * 4)
        self.softmax_states = smem.allocate_bytes(config.heads * 8)
        self.size = smem.size
