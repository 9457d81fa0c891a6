"""Selects the backend and the grid of MLA from shapes. The kernel distributes the work from `seq_lens`."""

from typing import NamedTuple

from dsv4.kernels.attention.mainloop_m64.config import GROUPS_PER_TILE, ROWS_PER_GROUP, TILE_ROWS
from dsv4.kernels.attention.mla.config import FlattenConfig, MlaConfig
from dsv4.kernels.common.config import ceil_div
from dsv4.kernels.kv_formats.config import BF16_LATENT
from dsv4.ops.sparse_attention import heuristics as sparse_heuristics
from dsv4.runtime.config import KernelConfig
from dsv4.runtime.target import BACKENDS_BY_ARCH, Target

FALLBACK_BACKEND = "sm80"
"""Runs through sparse attention, which also accepts page sizes that are not a multiple of `ROWS_PER_GROUP`."""
TIMEOUT_POLLS = 128
"""How often a CTA polls the arrival counter of the other splits: about 50 us."""
MAX_SPLIT_WAVES = 4
"""Bounds the workspace: the CTAs per SM of one launch with a forced `num_splits`, unless one work tile needs more."""


class Shape(NamedTuple):
    token_count: int
    head_count: int
    request_count: int
    max_seq_len: int
    num_splits: int | None = None


class Launch(NamedTuple):
    cta_set_count: int
    ctas_per_set: int
    """The CTAs that read the same keys, each for its own M block of a request's queries."""
    num_splits: int
    """The KV splits of every work tile, or 0 to let the kernel decide."""
    max_imbalance_x16: int
    """16 times the largest accepted ratio of the longest request-aligned work range to the stream-K work range."""
    timeout_polls: int
    cta_sets_per_launch: int
    """Less than `cta_set_count` if a forced `num_splits` needs several launches, which reuse one workspace."""


def list_configs(arch: str) -> list[KernelConfig]:
    """List the MLA kernel of `arch` if it has one, then the kernels of `FALLBACK_BACKEND`."""
    if arch not in BACKENDS_BY_ARCH:
        return []
    mla_configs = [MlaConfig(backend) for backend in BACKENDS_BY_ARCH[arch] if backend != FALLBACK_BACKEND]
    sparse_configs = [config for config in sparse_heuristics.list_configs(arch) if config.kv_format == BF16_LATENT]
    return [*mla_configs, *sparse_configs, FlattenConfig()]


def select_backend(arch: str, backend: str | None, page_size: int) -> str:
    supported = BACKENDS_BY_ARCH.get(arch, (FALLBACK_BACKEND,))
    if backend not in (None, *supported):
        raise ValueError(f"backend is {backend!r}, but on {arch} must be None or {' or '.join(map(repr, supported))}")
    if page_size % ROWS_PER_GROUP == 0:
        return backend or supported[0]
    if backend not in (None, FALLBACK_BACKEND):
        raise ValueError(
            f"latent_cache has blocks of {page_size}, but backend {backend!r} needs a multiple of {ROWS_PER_GROUP}"
        )
    return FALLBACK_BACKEND


def select_launch(target: Target, shape: Shape) -> Launch:
    groups_per_token = ceil_div(shape.head_count, ROWS_PER_GROUP)
    tokens_per_request, remainder = divmod(shape.token_count, shape.request_count)
    num_m_blocks = ceil_div(groups_per_token * (1 if remainder else tokens_per_request), GROUPS_PER_TILE)
    set_sizes = range(1, min(target.sm_count, 8) + 1)
    ctas_per_set = min(set_sizes, key=lambda size: _estimate_kv_tile_cost(target, num_m_blocks, size))
    # A partial work tile can end each request, and the token ranges before the first request and after the last.
    partial_tile_count = min(shape.request_count + 2, shape.token_count)
    work_tile_count = shape.token_count * groups_per_token // (ctas_per_set * GROUPS_PER_TILE) + partial_tile_count
    if shape.num_splits:
        cta_set_count = work_tile_count * shape.num_splits
    else:
        cta_set_count = min(target.sm_count // ctas_per_set, work_tile_count * ceil_div(shape.max_seq_len, TILE_ROWS))
    # With one CTA per set the kernel is memory-bound, and CTAs that exit early free bandwidth for the others.
    max_imbalance_x16 = 20 if ctas_per_set == 1 else 16
    timeout_polls = TIMEOUT_POLLS if cta_set_count * ctas_per_set <= target.sm_count else TIMEOUT_POLLS // 16
    cta_sets_per_launch = cta_set_count
    if (num_splits := shape.num_splits or 0) > 1:
        work_tiles_per_launch = max(MAX_SPLIT_WAVES * target.sm_count // (ctas_per_set * num_splits), 1)
        cta_sets_per_launch = min(cta_set_count, work_tiles_per_launch * num_splits)
    return Launch(cta_set_count, ctas_per_set, num_splits, max_imbalance_x16, timeout_polls, cta_sets_per_launch)


def _estimate_kv_tile_cost(target: Target, num_m_blocks: int, ctas_per_set: int) -> float:
    """Estimate the time for one KV tile of a request. An M block's MMAs cost 1, and each load of the tile 2.4."""
    return ceil_div(num_m_blocks, ctas_per_set) * max(1 / (target.sm_count // ctas_per_set), 2.4 / target.sm_count)
