"""Selects the config, the GQA packing, the split-KV count and the tile order of dense attention from shapes."""

from dataclasses import replace
from typing import NamedTuple

from dsv4.kernels.attention.dense.config import MAX_SPLITS, PACK_GQA_ROWS, DenseConfig
from dsv4.kernels.common.config import DTYPE_NAMES, REFERENCE_FALLBACK_HINT, ceil_div
from dsv4.runtime.target import Target, UnsupportedGpuError, get_native_backend, list_archs

HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256), (512, 512))
"""The supported pairs of `head_dim` (Q and K) and `head_dim_v`."""

_TILE_CONFIGS = [
    DenseConfig("sm90", "", 64, 64, num_warpgroups=3, tile_n=128, kv_stages=4, q_stages=2),
    DenseConfig("sm90", "", 128, 128, num_warpgroups=2, tile_n=128, kv_stages=3, q_channels_in_regs=128),
    DenseConfig("sm90", "", 192, 128, num_warpgroups=2, tile_n=128, kv_stages=2, q_channels_in_regs=128),
    DenseConfig("sm90", "", 256, 256, num_warpgroups=2, tile_n=80, kv_stages=2),
    DenseConfig("sm90", "", 512, 256, num_warpgroups=2, tile_n=32, kv_stages=2, q_channels_in_regs=192),
    DenseConfig("sm100", "", 64, 64, num_warpgroups=2, tile_n=128, kv_stages=4, q_stages=2),
    DenseConfig("sm100", "", 128, 128, num_warpgroups=2, tile_n=128, kv_stages=2),
    DenseConfig("sm100", "", 192, 128, num_warpgroups=2, tile_n=96, kv_stages=2),
    DenseConfig("sm100", "", 256, 256, num_warpgroups=1, tile_n=64, kv_stages=2),
    DenseConfig("sm100", "", 512, 256, num_warpgroups=1, tile_n=32, kv_stages=2),
]
"""`list_configs` fills in `dtype`."""


class Shape(NamedTuple):
    dtype: str
    head_dim: int
    head_dim_v: int
    num_batch_kv_heads: int
    """The batch size times the number of KV heads."""
    gqa_ratio: int
    """The query heads for each KV head."""
    query_count: int
    key_count: int
    window_left: int
    """The number of keys before a query's position that it attends to."""
    is_masked: bool
    sequence_count: int | None
    """The number of packed sequences of a variable-length call, or None for a batched call."""
    num_splits: int | None


class Launch(NamedTuple):
    """The integer fields are the parameters of the kernel's tile scheduler, in order."""

    config: DenseConfig
    cta_count: int
    work_tile_count: int
    num_batch_heads: int
    """The work tiles for each M block: batch x packed query heads x tiles of `head_dim_v` x splits."""
    num_m_blocks: int
    l2_swizzle_size: int
    num_splits: int
    pack_gqa_log2: int
    use_dynamic_scheduler: bool
    """Whether CTAs fetch work tile indices from an atomic counter."""


def list_configs(arch: str) -> list[DenseConfig]:
    configs = [config for config in _TILE_CONFIGS if config.backend == get_native_backend(arch)]
    return [replace(config, dtype=dtype) for config in configs for dtype in DTYPE_NAMES.values()]


def select_config(arch: str, dtype: str, head_dim: int) -> DenseConfig:
    if not (configs := list_configs(arch)):
        supported = ", ".join(list_archs("sm90", "sm100"))
        raise UnsupportedGpuError(
            f"dense attention has kernels for {supported}, but this GPU is {arch}. {REFERENCE_FALLBACK_HINT}"
        )
    return next(config for config in configs if (config.dtype, config.head_dim) == (dtype, head_dim))


def _count_packed_heads(shape: Shape, pack_gqa_log2: int) -> int:
    """Count the groups of 2 ** `pack_gqa_log2` query heads that cover one KV head."""
    return ceil_div(shape.gqa_ratio, 1 << pack_gqa_log2)


def _count_nonempty_m_blocks(config: DenseConfig, shape: Shape, pack_gqa_log2: int) -> int:
    """Count the M blocks that hold a token, assuming that packed sequences have equal lengths."""
    sequence_count = max(1, min(shape.sequence_count or 1, shape.query_count))
    return sequence_count * ceil_div(shape.query_count, sequence_count * (config.tile_m >> pack_gqa_log2))


def _select_pack_gqa_log2(config: DenseConfig, shape: Shape) -> int:
    """Pack the query heads of a KV head into the rows of a work tile if that saves at least 10% of the work tiles."""
    pack_gqa_log2 = (min(max(shape.gqa_ratio, PACK_GQA_ROWS), config.tile_m & -config.tile_m) - 1).bit_length()
    if shape.sequence_count is not None and shape.num_splits is not None:
        # The result must be batch-invariant, so the choice cannot depend on the sequence lengths.
        return pack_gqa_log2 if shape.gqa_ratio % (1 << pack_gqa_log2) == 0 else 0
    packed_tile_count, unpacked_tile_count = (
        _count_packed_heads(shape, log2) * _count_nonempty_m_blocks(config, shape, log2) for log2 in (pack_gqa_log2, 0)
    )
    return pack_gqa_log2 if packed_tile_count <= 0.9 * unpacked_tile_count else 0


def _select_num_splits(config: DenseConfig, shape: Shape, work_tile_count: int, sm_count: int) -> int:
    """Minimize a cost in KV tiles, assuming that the longest packed sequence has twice the mean length."""
    sequence_count = shape.sequence_count or 1
    max_visible_keys = min(shape.key_count, shape.window_left + ceil_div(shape.query_count, sequence_count))
    mean_kv_tiles, max_kv_tiles = (
        ceil_div(min(key_count, max_visible_keys), config.tile_n)
        for key_count in (shape.key_count // sequence_count, 2 * shape.key_count // sequence_count)
    )
    output_elements = shape.num_batch_kv_heads * shape.gqa_ratio * shape.query_count * shape.head_dim_v
    combine_cost_per_split = output_elements / (config.tile_m * config.tile_head_dim_v * sm_count)

    def estimate_cost(num_splits: int) -> float:
        wave_count = ceil_div(work_tile_count * num_splits, sm_count)
        mainloop_cost = max(
            wave_count * (ceil_div(mean_kv_tiles, num_splits) + 1.5), ceil_div(max_kv_tiles, num_splits) + 1.5
        )
        if num_splits == 1:
            return mainloop_cost
        return 1.1 * mainloop_cost + 1.5 + (combine_cost_per_split + 0.02) * num_splits

    return min(range(1, MAX_SPLITS + 1), key=estimate_cost)


def select_launch(target: Target, shape: Shape) -> Launch:
    config = select_config(target.arch, shape.dtype, shape.head_dim)
    pack_gqa_log2 = _select_pack_gqa_log2(config, shape)
    v_tile_count = shape.head_dim_v // config.tile_head_dim_v
    num_batch_heads = shape.num_batch_kv_heads * _count_packed_heads(shape, pack_gqa_log2) * v_tile_count
    num_m_blocks = num_nonempty_m_blocks = _count_nonempty_m_blocks(config, shape, pack_gqa_log2)
    if shape.sequence_count is not None:
        num_m_blocks = shape.query_count // (config.tile_m >> pack_gqa_log2) + shape.sequence_count + 2
    is_uniform = shape.sequence_count is None and (not shape.is_masked or num_m_blocks == 1)
    num_splits = shape.num_splits or 1
    if shape.num_splits is None and (is_uniform or shape.key_count >= 4 * shape.query_count):
        num_splits = _select_num_splits(config, shape, num_batch_heads * num_nonempty_m_blocks, target.sm_count)
    num_batch_heads *= num_splits
    work_tile_count = num_batch_heads * num_m_blocks
    cta_count = min(target.sm_count, work_tile_count)
    # A swizzle group needs more than two work tiles for each CTA, so that short tiles can balance long ones.
    swizzle_group_count = max(1, num_batch_heads // ceil_div(5 * cta_count, 2 * num_m_blocks))
    return Launch(
        config,
        cta_count,
        work_tile_count,
        num_batch_heads,
        num_m_blocks,
        l2_swizzle_size=1 if is_uniform else ceil_div(num_batch_heads, swizzle_group_count),
        num_splits=num_splits,
        pack_gqa_log2=pack_gqa_log2,
        use_dynamic_scheduler=not is_uniform and work_tile_count > cta_count,
    )
