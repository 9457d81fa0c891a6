"""Selects the kernel (swap-AB, m64 or sm80), the config and the grid of sparse attention from shapes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations_with_replacement

from dsv4.formats.kv_cache import ENTRY_BYTES, HEAD_DIM
from dsv4.kernels.attention.sparse.config import MAX_SPLITS, TILE_N, Launch, Shape, SparseConfig
from dsv4.kernels.attention.sparse.m64.config import SparseM64Config
from dsv4.kernels.attention.sparse.sm80.config import MAX_HEADS_PER_CTA, Sm80SmemLayout, SparseSm80Config
from dsv4.kernels.attention.sparse.swap_ab.config import COMBINE_COST_BLOCKS, MIN_SPLIT_SAVING_BLOCKS, SwapAbConfig
from dsv4.kernels.common.config import REFERENCE_FALLBACK_HINT, ceil_div
from dsv4.kernels.kv_formats.config import (
    BF16,
    BF16_LATENT,
    KV_FORMATS,
    V4_FP8,
    V4_OR_SPLIT_FP8,
    V4_OR_SPLIT_FP8_UNALIGNED,
    KvFormat,
)
from dsv4.runtime.target import BACKENDS_BY_ARCH, PRE_HOPPER_ARCHS, Target, UnsupportedGpuError

SWAP_AB_HEAD_TILES = {
    "sm90": {V4_FP8: (8, 16, 32, 64), V4_OR_SPLIT_FP8: (8, 16, 32), V4_OR_SPLIT_FP8_UNALIGNED: (16,)},
    "sm100": {V4_FP8: (16, 32, 64), V4_OR_SPLIT_FP8: (16, 32), V4_OR_SPLIT_FP8_UNALIGNED: (16,)},
}
"""The heads per CTA for which the swap-AB kernel is compiled, by backend and KV format."""
M64_KV_FORMATS = {"sm90": (V4_FP8, BF16, BF16_LATENT), "sm100": (BF16, BF16_LATENT)}
"""The m64 kernel dequantizes to BF16, which is exact only for power-of-two scales. On sm100, Q occupies the shared
memory that would stage quantized rows."""
KV_FORMATS_BY_BACKEND = {
    **{backend: {*SWAP_AB_HEAD_TILES[backend], *M64_KV_FORMATS[backend]} for backend in SWAP_AB_HEAD_TILES},
    "sm80": {*KV_FORMATS},
}
MIN_PREFILL_TOKENS = 1024
MAX_PORTABLE_CLUSTER_SIZE = 8
"""CUDA's portable cluster size, which every GPU with clusters can launch."""
MAX_STREAM_K_TOKENS = 4096
"""For stream-K, each CTA reads every token's lengths. With more tokens, assigning whole tokens balances well enough."""
SMEM_KIB_PER_SM = {"sm_80": 164, "sm_90a": 228, "sm_100a": 228, "sm_103a": 228}
"""Other architectures have 100 KiB. The driver reserves 1 KiB for each CTA."""
MAX_SPLIT_WAVES = 4
"""Bounds the sm80 kernel's workspace: the waves of CTAs in one split-KV launch."""


def list_configs(arch: str) -> list[SparseConfig]:
    """List every config that `select_config` can return."""
    if arch not in BACKENDS_BY_ARCH:
        return []
    swap_ab_configs = [
        SwapAbConfig(head_tile, clustered, (kv_format, kv_format), backend)
        for backend in BACKENDS_BY_ARCH[arch]
        for kv_format, head_tiles in SWAP_AB_HEAD_TILES.get(backend, {}).items()
        for head_tile in head_tiles
        for clustered in (False, True)
    ]
    m64_configs = [
        SparseM64Config(kv_formats=(kv_format, kv_format), backend=backend)
        for backend in BACKENDS_BY_ARCH[arch]
        for kv_format in M64_KV_FORMATS.get(backend, ())
    ]
    return [*swap_ab_configs, *m64_configs, *list_sm80_configs(arch)]


def list_backends(arch: str, backend: str | None, kv_format: KvFormat) -> list[str]:
    """List the backends that a call may use, fastest first, or raise if there is none."""
    if arch not in BACKENDS_BY_ARCH:
        raise UnsupportedGpuError(
            f"sparse attention has kernels for {', '.join(BACKENDS_BY_ARCH)}, but this GPU is {arch}. "
            + REFERENCE_FALLBACK_HINT
        )
    supported = [name for name in BACKENDS_BY_ARCH[arch] if kv_format in KV_FORMATS_BY_BACKEND[name]]
    if backend not in (None, *supported):
        names = " or ".join(map(repr, supported))
        raise ValueError(f"backend is {backend!r}, but on {arch} with KV format {kv_format.name} must be None, {names}")
    return [backend] if backend else supported


def select_config(target: Target, shape: Shape) -> Launch:
    """Select the config and the grid with the lowest expected latency."""
    backends = list_backends(target.arch, shape.backend, shape.kv_format)
    if backends[0] == "sm80" or ("sm80" in backends and _prefers_sm80(target, shape)):
        return _select_sm80_launch(target, shape)
    if not shape.kv_format.is_quantized or (_is_hopper_prefill(target, shape) and shape.heads > 32):
        return select_m64_launch(target, shape)
    num_splits = shape.num_splits or 1
    if num_splits > MAX_PORTABLE_CLUSTER_SIZE and not count_resident_clusters(target.sm_count, num_splits):
        raise ValueError(
            f"num_splits is {num_splits}, but this GPU only guarantees clusters of up to {MAX_PORTABLE_CLUSTER_SIZE}"
        )
    launches = _generate_swap_ab_launches(target, shape, backends[0])
    return min(launches, key=lambda launch: estimate_latency_us(target, shape, launch))


def _is_hopper_prefill(target: Target, shape: Shape) -> bool:
    """In prefill, KV rows hit L2 and adjacent tokens have similar lengths, so stream-K and prefetching gain little."""
    is_unconstrained = target.arch == "sm_90a" and shape.num_splits is None and not shape.batch_invariant
    return is_unconstrained and shape.kv_format == V4_FP8 and shape.tokens >= MIN_PREFILL_TOKENS and shape.tiles > 2


def _prefers_sm80(target: Target, shape: Shape) -> bool:
    """Whether the sm80 kernel is faster on an H100: it dequantizes more cheaply, and unlike m64 it has split-KV."""
    if shape.kv_format.is_quantized:
        return _is_hopper_prefill(target, shape) and shape.heads <= 16
    is_small = not shape.batch_invariant and shape.tokens * ceil_div(shape.heads, 16) < 0.75 * target.sm_count
    return shape.heads <= 16 or shape.num_splits is not None or is_small


# The swap-AB kernel


def _generate_swap_ab_launches(target: Target, shape: Shape, backend: str) -> Iterator[Launch]:
    head_tiles = SWAP_AB_HEAD_TILES[backend][shape.kv_format]
    max_head_tile = next((head_tile for head_tile in head_tiles if head_tile >= shape.heads), head_tiles[-1])
    # The result's bits depend on the head tile and on the KV splits, so `batch_invariant` fixes both.
    forced_splits = shape.num_splits or (1 if shape.batch_invariant else None)
    split_counts = (forced_splits,) if forced_splits else range(1, min(max(shape.tiles, 1), MAX_SPLITS) + 1)
    for head_tile in (max_head_tile,) if shape.batch_invariant else head_tiles[: head_tiles.index(max_head_tile) + 1]:
        cluster_count = shape.tokens * ceil_div(shape.heads, head_tile)
        for num_splits in split_counts:
            config = SwapAbConfig(head_tile, num_splits > 1, (shape.kv_format, shape.kv_format), backend)
            if num_splits == 1:
                yield _make_persistent_launch(target, shape, config, allow_stream_k=not forced_splits)
            elif forced_splits or cluster_count <= count_resident_clusters(target.sm_count, num_splits):
                yield Launch(config, 0, shape.tokens, num_splits, 1)


@cache
def count_resident_clusters(sm_count: int, cluster_size: int) -> int:
    """Count the clusters that can be co-resident on any GPU with `sm_count` SMs.

    A cluster must lie within one of eight GPCs, and GPC sizes differ between GPUs of one model.
    """
    layouts = combinations_with_replacement(range(0, 21 if sm_count > 144 else 19, 2), 8)
    counts = (sum(gpc // cluster_size for gpc in gpc_sizes) for gpc_sizes in layouts if sum(gpc_sizes) == sm_count & -2)
    return min(counts, default=0)


def _make_persistent_launch(target: Target, shape: Shape, config: SparseConfig, allow_stream_k: bool) -> Launch:
    head_block_count, blocks_per_token = ceil_div(shape.heads, config.heads), ceil_div(shape.tiles, 2)
    num_cta_sets = max(1, target.sm_count // head_block_count)
    if (
        not allow_stream_k
        or num_cta_sets == 1
        or blocks_per_token <= 2
        or shape.tokens > MAX_STREAM_K_TOKENS
        or shape.tokens * blocks_per_token >= 2**30
    ):
        return Launch(config, 0, min(num_cta_sets, shape.tokens), 1, 1)
    workspace_bytes = count_workspace_bytes(config, num_cta_sets * head_block_count)
    return Launch(config, workspace_bytes, num_cta_sets, 1, int(_compute_blocks_per_set(shape, num_cta_sets) is None))


def count_workspace_bytes(config: SparseConfig, cta_count: int) -> int:
    """Count the bytes in which `cta_count` CTAs store their split-KV partial results."""
    return cta_count * config.num_consumer_warps * config.workspace_slot_bytes


def _compute_blocks_per_set(shape: Shape, num_cta_sets: int) -> int | None:
    """Return the KV blocks that stream-K gives each CTA set if the index lists are full, or None if it splits none."""
    blocks_per_token = ceil_div(shape.tiles, 2)
    min_blocks_per_set = int(math.sqrt(blocks_per_token * COMBINE_COST_BLOCKS)) + 1
    blocks_per_set = max(ceil_div(shape.tokens * blocks_per_token, num_cta_sets), min_blocks_per_set)
    unsplit_blocks_per_set = ceil_div(shape.tokens, num_cta_sets) * blocks_per_token
    return blocks_per_set if unsplit_blocks_per_set >= blocks_per_set + MIN_SPLIT_SAVING_BLOCKS else None


def estimate_latency_us(target: Target, shape: Shape, launch: Launch) -> float:
    """Estimate the latency of a swap-AB launch.

    This is a least-squares fit to about 400 launches on an H100. Its minimum is on average within 1% of the fastest.
    """
    head_tile, head_block_count = launch.config.heads, ceil_div(shape.heads, launch.config.heads)
    block_us, work_tile_us, bytes_per_us = 2.45 + 0.03 * head_tile, 1.2 + 0.016 * head_tile, 2.3e6
    if launch.config.use_tcgen05:  # Not fitted: instruction counts at 80% of a B200's rates.
        block_us, work_tile_us, bytes_per_us = 2.0 + 0.0065 * head_tile, 0.45 + 0.018 * head_tile, 6.4e6
    tile_count = ceil_div(shape.tiles, launch.splits)
    cta_count = min(launch.num_cta_sets, shape.tokens) * head_block_count * launch.splits
    work_tile_count = max(ceil_div(shape.tokens, launch.num_cta_sets), ceil_div(cta_count, target.sm_count))
    block_count = work_tile_count * (tile_count // 2 + 0.76 * (tile_count % 2))
    combine_us = (0.2 + 0.01 * head_tile) * (launch.splits > 1)
    if launch.workspace_bytes and (blocks_per_set := _compute_blocks_per_set(shape, launch.num_cta_sets)):
        splits_per_token = ceil_div(ceil_div(tile_count, 2), blocks_per_set)
        block_count, work_tile_count = blocks_per_set, 1 + 2 * blocks_per_set // tile_count
        cta_count = min(target.sm_count, shape.tokens * head_block_count * splits_per_token)
        combine_us = (1.07 + 0.017 * head_tile) * (1 + splits_per_token)
    elif not launch.workspace_bytes and tile_count > 12:
        block_count *= 1.15  # Long index lists usually have unequal lengths, which only stream-K balances.
    first_block_bytes, q_bytes = min(tile_count, 2) * TILE_N * ENTRY_BYTES, head_tile * 2 * HEAD_DIM
    prologue_bytes = cta_count * (first_block_bytes * (0.4 + 0.6 / head_block_count) + q_bytes)
    prologue_us = max((first_block_bytes + q_bytes) / 81e3, prologue_bytes / bytes_per_us)
    prologue_us += 0.15 * (2 * cta_count > target.sm_count)  # Too many CTAs to overlap the previous launch with PDL.
    compute_us = prologue_us + block_count * block_us + work_tile_count * work_tile_us
    total_bytes = shape.tokens * (shape.tiles * TILE_N * ENTRY_BYTES + shape.heads * 4 * HEAD_DIM)
    memory_us = total_bytes / bytes_per_us + block_us
    return combine_us + max(compute_us, memory_us) + 0.15 * min(compute_us, memory_us)


# The m64 kernel


def select_m64_launch(target: Target, shape: Shape) -> Launch:
    config = SparseM64Config(kv_formats=(shape.kv_format, shape.kv_format), backend=BACKENDS_BY_ARCH[target.arch][0])
    num_cta_sets = max(target.sm_count // ceil_div(shape.heads, config.heads), 1)
    return Launch(config, 0, min(num_cta_sets, shape.tokens), 1, 0)


# The sm80 kernel


def list_sm80_configs(arch: str) -> list[SparseSm80Config]:
    """List a config for each KV format, and then an 8-head config for `V4_FP8` if the deep pipeline fits."""

    def count_ctas_per_sm(config: SparseSm80Config) -> int:
        return SMEM_KIB_PER_SM.get(arch, 100) * 1024 // (Sm80SmemLayout(config).size + 1024)

    configs = {}
    for kv_format in KV_FORMATS:
        config = SparseSm80Config(kv_formats=(kv_format, kv_format), is_pre_hopper=arch in PRE_HOPPER_ARCHS)
        if kv_format.is_quantized and count_ctas_per_sm(deep_config := replace(config, has_deep_pipeline=True)):
            config = deep_config
        # Two CTAs per SM need `setmaxnreg`, which only the architectures with the suffix "a" have.
        configs[kv_format] = replace(config, two_ctas_per_sm=count_ctas_per_sm(config) > 1 and arch.endswith("a"))
    narrow_configs = [replace(configs[V4_FP8], heads=8)] if configs[V4_FP8].has_deep_pipeline else []
    return [*configs.values(), *narrow_configs]


def _select_sm80_launch(target: Target, shape: Shape) -> Launch:
    config = next(
        config
        for config in reversed(list_sm80_configs(target.arch))
        if config.kv_format == shape.kv_format and config.heads >= min(shape.heads, MAX_HEADS_PER_CTA)
    )
    tile_count, head_block_count = max(shape.tiles, 1), ceil_div(shape.heads, config.heads)
    work_tile_count, ctas_per_wave = shape.tokens * head_block_count, target.sm_count * (1 + config.two_ctas_per_sm)

    def estimate_split_latency_us(num_splits: int) -> float:
        """Fitted on an H100. The last term is the tail that long index lists of unequal lengths cause."""
        tiles_per_split = max(ceil_div(tile_count, num_splits), round(math.sqrt(tile_count)))
        active_splits = ceil_div(tile_count, tiles_per_split)
        mainloop_us = tiles_per_split * (1.5 if work_tile_count * active_splits <= target.sm_count else 2.4)
        wave_count = ceil_div(work_tile_count * active_splits, ctas_per_wave)
        return wave_count * (mainloop_us + 2 + 1.3 * active_splits) + 0.3 * mainloop_us * (tile_count > 20)

    max_cta_count = MAX_SPLIT_WAVES * ctas_per_wave
    max_splits = 1 if shape.batch_invariant else min(max(max_cta_count // work_tile_count, 1), MAX_SPLITS)
    num_splits = shape.num_splits or min(range(1, max_splits + 1), key=estimate_split_latency_us)
    if num_splits == 1:
        return Launch(config, 0, shape.tokens, 1, 0)
    ctas_per_token = head_block_count * num_splits
    num_cta_sets = min(max(max_cta_count // ctas_per_token, 1), shape.tokens)
    return Launch(config, count_workspace_bytes(config, num_cta_sets * ctas_per_token), num_cta_sets, num_splits, 0)
