"""Dense attention and merging in float64."""

from itertools import pairwise

import torch

from dsv4.validation.dense_attention import Parts, check_dense_options, check_dense_shapes, check_parts

_MAX_SCORES_PER_CHUNK = 1 << 24


def _sum_values(probs: torch.Tensor, values: torch.Tensor, unmasked: torch.Tensor) -> torch.Tensor:
    """`probs` [Q, G, R, K] times `values` [K, G, D]. A non-finite value reaches only the rows in `unmasked` [Q, K]."""
    out = torch.einsum("qgrk,kgd->qgrd", probs, values.nan_to_num(0, 0, 0))
    for special, matches in (
        (torch.nan, values.isnan()),
        (torch.inf, values.isposinf()),
        (-torch.inf, values.isneginf()),
    ):
        if matches.any():
            counts = torch.einsum("qk,kgd->qgd", unmasked.double(), matches.double())
            out += torch.where(counts > 0, special, 0)[:, :, None]
    return out


def _compute_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, scale: float | None, window: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention of one sequence, with `q`, `k` and `v` as [S, H, D]."""
    (seqlen_q, num_heads, head_dim), seqlen_k, num_kv_heads = q.shape, len(k), k.shape[1]
    out = q.new_zeros(seqlen_q, num_heads, v.shape[-1], dtype=torch.float64)
    lse = out.new_full((seqlen_q, num_heads), -torch.inf)
    chunk_size = max(1, _MAX_SCORES_PER_CHUNK // (1 + num_heads * seqlen_k))
    for chunk_start in range(0, seqlen_q, chunk_size):
        rows = slice(chunk_start, chunk_start + chunk_size)
        positions = torch.arange(seqlen_k - seqlen_q, seqlen_k, device=q.device)[rows]
        distance = positions[:, None] - torch.arange(seqlen_k, device=q.device)
        unmasked = (distance >= (0 if causal else -torch.inf)) & (distance.abs() < (window or torch.inf))
        used_keys = unmasked.any(0)
        scores = torch.einsum(
            "qgrd,kgd->qgrk", q[rows].double().unflatten(1, (num_kv_heads, -1)), k[used_keys].double()
        )
        mask = ~unmasked[:, None, None, used_keys]
        scores = (scores * (head_dim**-0.5 if scale is None else scale)).masked_fill(mask, -torch.inf)
        probs = scores.softmax(-1).masked_fill(mask, 0)
        out[rows] = _sum_values(probs, v[used_keys].double(), unmasked[:, used_keys]).flatten(1, 2)
        lse[rows] = scores.logsumexp(-1).flatten(1, 2)
    return out, lse


def _apply_sink_and_store(
    result: torch.Tensor, lse: torch.Tensor, sink: torch.Tensor | None, out: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if sink is not None:
        result = result * torch.sigmoid(lse - sink).masked_fill(lse == -torch.inf, 0)[..., None]
    return result if out is None else out.copy_(result), lse


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    sink: torch.Tensor | None = None,
    window: int | None = None,
    out: torch.Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`dsv4.attention` with float64 results, on any device and for any head_dim."""
    shape = check_dense_shapes(q, k, v, None, sink, None)
    check_dense_options(scale, window)
    result, lse = q.new_empty(shape, dtype=torch.float64), q.new_empty(shape[:-1], dtype=torch.float64)
    for i in range(len(q)):
        result[i], lse[i] = _compute_attention(q[i], k[i], v[i], causal, scale, window)
    return _apply_sink_and_store(result, lse, sink, out)


def attention_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_start: torch.Tensor,
    key_start: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    sink: torch.Tensor | None = None,
    window: int | None = None,
    out: torch.Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`dsv4.attention_varlen` with float64 results, on any device and for any head_dim."""
    shape = check_dense_shapes(q, k, v, (query_start, key_start), sink, None)
    check_dense_options(scale, window)
    result, lse = q.new_zeros(shape, dtype=torch.float64), q.new_full(shape[:-1], -torch.inf, dtype=torch.float64)
    ranges = ([slice(*pair) for pair in pairwise(starts.clamp(min=0).tolist())] for starts in (query_start, key_start))
    for rows, keys in zip(*ranges, strict=True):
        result[rows], lse[rows] = _compute_attention(q[rows], k[keys], v[keys], causal, scale, window)
    return _apply_sink_and_store(result, lse, sink, out)


def merge_attention(
    outs: Parts,
    lses: Parts,
    sink: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`dsv4.merge_attention` with float64 results, on any device and for any head_dim."""
    check_parts(outs, lses, sink, None)
    stacked = torch.stack([part.double() for part in lses])
    empty_mask = stacked.isinf()
    stacked = stacked.masked_fill(empty_mask, -torch.inf)
    result = torch.zeros_like(outs[0], dtype=torch.float64)
    for part, weight, is_empty in zip(outs, stacked.softmax(0), empty_mask, strict=True):
        result += (part.double() * weight[..., None]).masked_fill(is_empty[..., None], 0)
    return _apply_sink_and_store(result, stacked.logsumexp(0), sink, out)
