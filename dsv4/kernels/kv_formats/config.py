"""The descriptors of the KV cache formats. Kernels read their fields, and never compare formats."""

from dataclasses import dataclass, replace

from dsv4.formats.kv_cache import HEAD_DIM, KV_SCALE_BLOCK, NOPE_DIM, ROPE_DIM, SCALE_BYTES
from dsv4.formats.latent_cache import V32_SCALE_BLOCK


@dataclass(frozen=True, repr=False)
class KvFormat:
    """How a kernel reads the cache rows of one index list."""

    name: str
    dtype: str
    """Of the channels other than RoPE, which is always BF16: "e4m3" or "bf16"."""
    scale_dtype: str | None = None
    """Either "ue8m0" or "f32", if the format is quantized."""
    scale_block: int = 0
    """The channels that share a scale."""
    scale_bytes: int = 0
    """Of one row's scales, with padding."""
    nope_dim: int = HEAD_DIM
    """The channels of `dtype`."""
    rope_dim: int = 0
    """The BF16 channels after them. Those among the first `HEAD_DIM` channels are also values."""
    has_page_scales: bool = False
    """Whether a page holds all of its rows' values and then all of their scales, rather than whole rows."""
    has_separate_rope: bool = False
    """Whether RoPE may be in a tensor of its own, outside the pages."""
    has_row_scales: bool = False
    """Whether the list may also be a `SplitFp8Cache`, with one FP32 scale per row, which is detected at run time."""
    alignment: int = 16
    """Of the pages, in bytes."""

    def __repr__(self) -> str:
        return f"KvFormat({self.name})"

    @property
    def is_quantized(self) -> bool:
        return self.scale_dtype is not None

    @property
    def key_dim(self) -> int:
        return self.nope_dim + self.rope_dim

    @property
    def nope_bytes(self) -> int:
        return self.nope_dim * (2 if self.dtype == "bf16" else 1)

    @property
    def value_bytes(self) -> int:
        """Of one row, without its scales."""
        return self.nope_bytes + 2 * self.rope_dim

    @property
    def rope_is_value(self) -> bool:
        return self.nope_dim < HEAD_DIM

    @property
    def has_contiguous_values(self) -> bool:
        """Whether RoPE always follows the other channels directly, so that a row is one run of bytes."""
        return self.has_page_scales and not self.has_separate_rope


V4_FP8 = KvFormat("V4_FP8", "e4m3", "ue8m0", KV_SCALE_BLOCK, SCALE_BYTES, NOPE_DIM, ROPE_DIM, has_page_scales=True)
V4_OR_SPLIT_FP8 = replace(V4_FP8, name="V4_OR_SPLIT_FP8", has_separate_rope=True, has_row_scales=True)
V4_OR_SPLIT_FP8_UNALIGNED = replace(V4_OR_SPLIT_FP8, name="V4_OR_SPLIT_FP8_UNALIGNED", alignment=8)
BF16 = KvFormat("BF16", "bf16")
BF16_LATENT = replace(BF16, name="BF16_LATENT", rope_dim=ROPE_DIM, has_separate_rope=True)
V32_FP8 = KvFormat("V32_FP8", "e4m3", "f32", V32_SCALE_BLOCK, 4 * HEAD_DIM // V32_SCALE_BLOCK, rope_dim=ROPE_DIM)

KV_FORMATS = (V4_FP8, V4_OR_SPLIT_FP8, V4_OR_SPLIT_FP8_UNALIGNED, BF16, BF16_LATENT, V32_FP8)
"""The second and the third can also read the caches of the formats before them, more slowly."""
