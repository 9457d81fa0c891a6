"""Selects a GEMM's backend, config and launch arguments, by a cost model for each backend.

Only the ranking of the estimates matters. The sm80 and sm90 constants were fitted to H100 timings, and the sm100 ones
come from a cycle budget and no timing; docs/linear.md describes both.
"""

import math
from functools import cache

from dsv4.formats.weight_format import WEIGHT_BLOCK
from dsv4.kernels.common.config import DTYPE_NAMES, MAX_SMEM_BYTES, REFERENCE_FALLBACK_HINT, ceil_div
from dsv4.kernels.gemm.config import HEADER_BYTES, MAX_STAGES, GemmConfig, GemmLaunch, TileShape
from dsv4.kernels.gemm.sm80.config import GemmSm80Config
from dsv4.kernels.gemm.sm90.config import GemmSm90Config
from dsv4.kernels.gemm.sm100.config import GemmSm100Config, TileQuantizeConfig
from dsv4.ops.quantize import heuristics as quantize
from dsv4.runtime.config import KernelConfig
from dsv4.runtime.target import BACKENDS_BY_ARCH, UnsupportedGpuError, check_backend_name

SMEM_BYTES_BY_OCCUPANCY = {1: MAX_SMEM_BYTES, 2: 115712}
"""The per-CTA limit, by `ctas_per_sm`."""
MAX_CLUSTERS = 65535
SM_COVERAGE_BY_CLUSTER_SIZE = {1: 1.0, 2: 1.0, 4: 0.91, 6: 0.73, 8: 0.91}
"""The fraction of SMs that clusters of each size can occupy, since a cluster must fit in one GPC."""
BATCH_INVARIANT_K_WARPS = 4
SM100_L2_BYTES_PER_SM_CYCLE, SM100_DRAM_BYTES_PER_CYCLE = 64, 4000

# tile_m, tile_n, stage_k_blocks, warp_n
_SM80_TILES = [
    (8, 16, 8, 16),
    (8, 32, 8, 32),
    (8, 64, 4, 64),
    (16, 16, 8, 16),
    (16, 32, 8, 32),
    (16, 64, 4, 32),
    (32, 32, 4, 32),
    (32, 64, 4, 32),
    (64, 64, 2, 32),
    (64, 128, 2, 64),
    (64, 256, 1, 64),
]
# tile_m, tile_n, stage_k_blocks, k_steps_per_group, ctas_per_sm. Stages and groups are as large as registers allow.
_SM90_TILES = [
    *((tile_m, 64, 4, 4, 2) for tile_m in (8, 16, 24, 32)),
    *((tile_m, 64, 2, 2, 2) for tile_m in (48, 64)),
    *((tile_m, 128, 4, 4, 2) for tile_m in (8, 16)),
    *((tile_m, 128, 2, 4, 2) for tile_m in (24, 32, 48, 64)),
    *((tile_m, 128, 2, 4, 1) for tile_m in (80, 96, 112, 128)),
    *((tile_m, 128, 1, 2, 1) for tile_m in (160, 176, 192, 208, 256)),
    *((tile_m, 256, 1, 2, 1) for tile_m in (112, 128)),
]
_SM100_TILE_MS = (8, 16, 32, 64, 128, 192, 256)


def check_backend(backend: str | None, quantizes_activations: bool) -> None:
    check_backend_name(backend)
    if backend == "sm100" and not quantizes_activations:
        raise ValueError("backend='sm100' multiplies FP4 by FP4, so it needs activations='nvfp4'; 'sm80' does not")


def select_backend(arch: str, backend: str | None, quantizes_activations: bool) -> str:
    """Return `backend`, or the fastest one if it is None. Raise if it does not run on `arch`."""
    supported = [name for name in BACKENDS_BY_ARCH.get(arch, ()) if quantizes_activations or name != "sm100"]
    if not supported:
        archs = ", ".join(BACKENDS_BY_ARCH)
        raise UnsupportedGpuError(
            f"Nvfp4Linear has kernels for {archs}, but this GPU is {arch}. {REFERENCE_FALLBACK_HINT}"
        )
    if backend not in (None, *supported):
        raise UnsupportedGpuError(f"backend is {backend!r}, but on {arch} it must be one of {[None, *supported]}")
    return backend or supported[0]


@cache
def list_sm80_configs() -> list[GemmSm80Config]:
    return [GemmSm80Config(dtype, *tile) for dtype in DTYPE_NAMES.values() for tile in _SM80_TILES]


@cache
def list_sm90_configs() -> list[GemmSm90Config]:
    return [GemmSm90Config(dtype, *tile) for dtype in DTYPE_NAMES.values() for tile in _SM90_TILES]


@cache
def list_sm100_configs() -> list[GemmSm100Config]:
    return [
        GemmSm100Config(dtype, tile_m, ctas_per_sm=2 if tile_m <= 32 else 1, cta_group=2 if tile_m == 256 else 1)
        for dtype in DTYPE_NAMES.values()
        for tile_m in _SM100_TILE_MS
    ]


def list_configs(arch: str) -> list[KernelConfig]:
    """Return every kernel that `Nvfp4Linear` can use on `arch`."""
    backends = BACKENDS_BY_ARCH.get(arch, ())
    configs: list[KernelConfig] = [*list_sm90_configs()] if "sm90" in backends else []
    configs += quantize.list_configs(arch, writes_dequantized=True)
    if "sm80" in backends:
        configs += list_sm80_configs()
    if "sm100" in backends:
        configs += [*list_sm100_configs(), *map(TileQuantizeConfig, DTYPE_NAMES.values())]
    return configs


def _count_tiles(tile: TileShape, m: int, n: int) -> int:
    return ceil_div(m, tile.m) * ceil_div(n, tile.n)


def _count_k_tiles(config: GemmConfig, k: int, num_splits: int = 1) -> int:
    return ceil_div(k, config.stage_k * num_splits)


def plan_launch(
    config: GemmSm90Config | GemmSm100Config, m: int, n: int, k: int, num_splits: int, sm_count: int
) -> GemmLaunch:
    """Return the launch arguments for a split-K factor `num_splits`, which is at most the number of K tiles."""
    tile, smem_bytes = config.tile_shape, SMEM_BYTES_BY_OCCUPANCY[config.ctas_per_sm]
    num_tiles, num_iterations = _count_tiles(tile, m, n), _count_k_tiles(config, k, num_splits)

    def count_max_stages(reserved_bytes: int) -> int:
        return (smem_bytes - HEADER_BYTES - reserved_bytes) // config.stage_bytes

    if num_splits * tile.k_warpgroups > 1:
        num_chunks = ceil_div(tile.num_chunks, num_splits) * num_splits * tile.k_warpgroups
        num_clusters, epilogue_bytes = num_tiles, ceil_div(num_chunks * tile.chunk_bytes, 1024) * 1024
        # A separate buffer for the partials saves a barrier, but is not worth stages that the mainloop would use.
        useful_stages = num_iterations if config.ctas_per_sm == 2 else min(num_iterations, 4)
        if count_max_stages(epilogue_bytes) < max(2, useful_stages):
            epilogue_bytes = 0
    else:
        num_clusters, epilogue_bytes = min(num_tiles, sm_count * config.ctas_per_sm), config.staging_bytes
        num_iterations *= ceil_div(num_tiles, num_clusters)
    early_pdl_trigger = False
    if isinstance(config, GemmSm100Config):
        # No CTA is idle, and an SM's second CTA slot is left to the dependent launch.
        num_clusters = _count_tiles(config.cluster_tile_shape, m, n)
        if num_splits == 1:
            num_clusters = min(num_clusters, max(sm_count // config.cta_group, 1))
    elif config.ctas_per_sm == 2 and num_splits <= 2 and num_clusters * num_splits <= sm_count:
        # Idle CTAs pad a small grid to one CTA per SM. The dependent launch then finds one free slot on every SM, and
        # does not schedule two active CTAs on the same one. Larger clusters cannot cover every SM.
        early_pdl_trigger, num_clusters = True, sm_count // num_splits
    return GemmLaunch(
        num_splits,
        num_clusters,
        num_stages=min(max(num_iterations, 2), count_max_stages(epilogue_bytes), MAX_STAGES),
        stages_offset=HEADER_BYTES + epilogue_bytes,
        smem_bytes=smem_bytes,
        early_pdl_trigger=int(early_pdl_trigger),
        evict_first=int(m <= tile.m),
    )


def _estimate_sm80_us(config: GemmSm80Config, m: int, n: int, k: int, sm_count: int) -> float:
    k_block_us = (0.87 * config.tile_n + 0.038 * min(config.tile_m, m) + 0.02 * config.tile_n * config.tile_m) / 1000
    mainloop_us = _count_k_tiles(config, k) * (0.083 + k_block_us * config.stage_k_blocks)
    tile_us = 1.1 + 0.5 * config.tile_m * config.warp_n / 1024 + mainloop_us
    num_waves = ceil_div(_count_tiles(config.tile_shape, m, n), sm_count)
    return tile_us * (1 + (num_waves - 1) * (0.91 if config.ctas_per_sm == 2 else 1))


def select_sm80_config(m: int, n: int, k: int, dtype: str, sm_count: int, batch_invariant: bool) -> GemmSm80Config:
    candidates = [config for config in list_sm80_configs() if config.dtype == dtype]
    if batch_invariant:
        candidates = [config for config in candidates if config.k_warps == BATCH_INVARIANT_K_WARPS]
    return min(candidates, key=lambda config: _estimate_sm80_us(config, m, n, k, sm_count))


def _estimate_sm90_us(config: GemmSm90Config, m: int, n: int, k: int, num_splits: int, sm_count: int) -> float:
    tile_m, tile_n, num_tiles = config.tile_m, config.tile_n, _count_tiles(config.tile_shape, m, n)
    tile_kilo_outputs, bytes_per_weight = tile_n * tile_m / 1024, config.weight_format.block_bytes / WEIGHT_BLOCK**2
    # A weight block's time is bound by dequantization at a small `tile_m`, and by the MMAs at a large one.
    block_us = max(0.045 + 0.00063 * tile_m, 0.00091 * tile_m) + 0.0091 * tile_m / tile_n
    stage_us = 0.081 + block_us * config.stage_k_blocks * tile_n / WEIGHT_BLOCK
    mainloop_us = _count_k_tiles(config, k, num_splits) * stage_us
    num_waves = math.ceil(num_tiles * num_splits / (sm_count * SM_COVERAGE_BY_CLUSTER_SIZE[num_splits]))
    overlap_factor = 0.9 if num_waves > 1 and config.ctas_per_sm == 2 else 1.0
    compute_us = num_waves * (mainloop_us * overlap_factor + 0.62 + 0.021 * tile_kilo_outputs / num_splits)
    dram_us = (n * k * bytes_per_weight + 2 * m * (n + k)) / 4.9e6
    l2_us = num_tiles * k * (2 * tile_m + tile_n * bytes_per_weight) / 21e6
    reduction_us = 0.1 * tile_kilo_outputs + 0.044 * num_splits if num_splits > 1 else 0.0
    prologue_us = 0.99 if config.ctas_per_sm == 2 else 1.31
    return prologue_us + math.hypot(compute_us, dram_us, l2_us) + reduction_us


def list_sm90_candidates(m: int, n: int, k: int, dtype: str, sm_count: int) -> list[tuple[GemmSm90Config, int]]:
    """Return each config with each split-K factor at which all CTAs are resident at the same time."""
    candidates = []
    for config in list_sm90_configs():
        num_tiles = _count_tiles(config.tile_shape, m, n)
        if config.dtype == dtype and (config.tile_shape.k_warpgroups == 1 or num_tiles <= MAX_CLUSTERS):
            max_splits = max(min(_count_k_tiles(config, k), sm_count * config.ctas_per_sm // num_tiles), 1)
            candidates += [(config, size) for size in SM_COVERAGE_BY_CLUSTER_SIZE if size <= max_splits]
    return candidates


def select_sm90_config(
    m: int, n: int, k: int, dtype: str, sm_count: int, batch_invariant: bool
) -> tuple[GemmSm90Config, GemmLaunch]:
    """With `batch_invariant`, K is never split, so all configs have the same summation order."""
    candidates = list_sm90_candidates(m, n, k, dtype, sm_count)
    if batch_invariant:
        candidates = [(config, size) for config, size in candidates if size * config.tile_shape.k_warpgroups == 1]
    config, num_splits = min(candidates, key=lambda pair: _estimate_sm90_us(pair[0], m, n, k, pair[1], sm_count))
    return config, plan_launch(config, m, n, k, num_splits, sm_count)


def _estimate_sm100_cycles(config: GemmSm100Config, m: int, n: int, k: int, num_splits: int, sm_count: int) -> float:
    """With every tile shape, loading a stage takes longer than its MMAs."""
    num_ctas = _count_tiles(config.cluster_tile_shape, m, n) * config.cta_group * num_splits
    num_waves = math.ceil(num_ctas / (sm_count * SM_COVERAGE_BY_CLUSTER_SIZE[num_splits]))
    stage_cycles = (config.stage_x_bytes + config.stage_weight_bytes) / SM100_L2_BYTES_PER_SM_CYCLE
    mainloop_cycles = num_waves * _count_k_tiles(config, k, num_splits) * stage_cycles
    weight_bytes = ceil_div(n, config.tile_n) * _count_k_tiles(config, k) * config.stage_weight_bytes
    # The cost of the same reduction on an H100.
    reduction_cycles = 25 * config.tile_m + 125 * num_splits if num_splits > 1 else 0
    dram_cycles = weight_bytes / SM100_DRAM_BYTES_PER_CYCLE
    return math.hypot(mainloop_cycles, dram_cycles) + reduction_cycles + 10 * config.tile_m


def select_sm100_config(
    m: int, n: int, k: int, dtype: str, sm_count: int, batch_invariant: bool
) -> tuple[GemmSm100Config, GemmLaunch]:
    def get_max_splits(config: GemmSm100Config) -> int:
        if batch_invariant or config.cta_group == 2:
            return 1
        return max(min(_count_k_tiles(config, k), sm_count // _count_tiles(config.tile_shape, m, n)), 1)

    limits = {config: get_max_splits(config) for config in list_sm100_configs() if config.dtype == dtype}
    candidates = [(config, size) for config in limits for size in SM_COVERAGE_BY_CLUSTER_SIZE if size <= limits[config]]
    config, num_splits = min(candidates, key=lambda pair: _estimate_sm100_cycles(pair[0], m, n, k, pair[1], sm_count))
    return config, plan_launch(config, m, n, k, num_splits, sm_count)
