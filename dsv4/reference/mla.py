"""Latent attention over paged caches in float64."""

import math

import torch

from dsv4.formats.latent_cache import Bf16Cache
from dsv4.validation.mla import PagedBatch

_MAX_SCORES_PER_CHUNK = 1 << 24


def mla_attention(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    latent_cache: torch.Tensor,
    rope_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor | None = None,
    *,
    scale: float,
    causal: bool = True,
    out: torch.Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    empty_lse: float = -math.inf,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`dsv4.mla_attention` with float64 results, on any device. Kernel selection options are ignored."""
    PagedBatch(q_nope, q_rope, latent_cache, rope_cache, block_table, seq_lens, query_start).check(scale, None)
    q, cache = torch.cat([q_nope, q_rope], -1).double(), Bf16Cache(latent_cache, rope_cache)
    result, lse = q.new_zeros(q_nope.shape), q.new_full(q.shape[:2], -math.inf)
    request_count, blocks_per_request = block_table.shape
    starts = [i * len(q) // max(request_count, 1) for i in range(request_count + 1)]
    if query_start is not None:
        starts = query_start.clamp(0, len(q)).tolist()
    for request, length in enumerate(seq_lens.long().clamp(0, blocks_per_request * cache.page_size).tolist()):
        begin, end = starts[request : request + 2]
        positions = torch.arange(length, device=q.device)
        slots = block_table[request, positions // cache.page_size].long() * cache.page_size
        is_valid = (slots >= 0) & (slots < len(cache))
        positions, keys = positions[is_valid], cache.read((slots + positions % cache.page_size)[is_valid])
        # A non-finite key makes its scores NaN. Its values must not reach, as 0 x NaN, the tokens that mask it.
        keys = keys.where(keys.isfinite(), math.nan)
        values = keys[:, : q_nope.shape[-1]].nan_to_num(0)
        chunk_size = max(1, _MAX_SCORES_PER_CHUNK // (1 + len(keys) * q.shape[1]))
        for start in range(begin, end, chunk_size):
            chunk = torch.arange(start, min(start + chunk_size, end), device=q.device)
            mask = (positions >= (length - (end - 1 - chunk))[:, None, None]) & bool(causal)
            scores = (q[chunk] @ keys.T * scale).masked_fill(mask, -math.inf)
            result[chunk] = scores.softmax(-1).masked_fill(mask, 0) @ values
            lse[chunk] = scores.logsumexp(-1)
    return result if out is None else out.copy_(result), lse.masked_fill(lse == -math.inf, empty_lse)
