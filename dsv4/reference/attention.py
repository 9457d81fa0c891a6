"""Attention in float64, on the exactly dequantized cache."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dsv4.formats.keys import Angles, Keys
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM, SplitFp8Cache
from dsv4.formats.rope import apply_rope
from dsv4.reference.cache import gather_cos_sin
from dsv4.validation.aliasing import check_overlap
from dsv4.validation.sparse_attention import check_attention_shapes, check_rope

_MAX_ROWS_PER_CHUNK = 1 << 16


def _compute_attention(
    q: torch.Tensor, rows: torch.Tensor, valid: torch.Tensor, sink: torch.Tensor | None, scale: float | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Attend `q` [..., H, D] to `rows` [..., N, D] where `valid` [..., N]. Return the output, LSE and row maximum."""
    scores = q.double() @ rows.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores.masked_fill(~valid[..., None, :], -torch.inf)
    lse = scores.logsumexp(-1)
    lse_with_sink = lse if sink is None else torch.logaddexp(lse, sink.double())
    probs = (scores - lse_with_sink[..., None]).exp().masked_fill(~valid[..., None, :], 0)
    return probs @ rows[..., :HEAD_DIM], lse, scores.amax(-1) if scores.shape[-1] else lse


def _gather_rows(key_list: Keys, tokens: range) -> tuple[torch.Tensor, torch.Tensor]:
    slots = key_list.resolve_slots(tokens)
    valid = slots >= 0
    if key_list.lengths is not None:
        valid &= torch.arange(slots.shape[1], device=slots.device) < key_list.lengths[tokens.start : tokens.stop, None]
    rows = torch.zeros(*slots.shape, key_list.cache.key_dim, dtype=torch.float64, device=slots.device)
    rows[valid] = key_list.cache.read(slots[valid])
    return rows, valid


def sparse_attention(
    q: torch.Tensor,
    keys: Sequence[Keys],
    sink: torch.Tensor | None = None,
    scale: float | None = None,
    out: torch.Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    inverse_rope: Angles | None = None,
    max_logits: torch.Tensor | None = None,
    empty_lse: float = -math.inf,
    return_lse: bool = True,
) -> tuple[torch.Tensor, Any]:
    """`dsv4.sparse_attention` with float64 results, on any device. Kernel selection options are ignored."""
    token_count, num_heads, _ = check_attention_shapes(q, keys, sink, None)
    if max_logits is not None:
        check_overlap({"out": out, "max_logits": max_logits}, outputs=["max_logits"])
    result = q.new_empty(token_count, num_heads, HEAD_DIM, dtype=torch.float64)
    lse, row_max = result.new_empty(2, token_count, num_heads)
    chunk_size = max(1, _MAX_ROWS_PER_CHUNK // (1 + num_heads + sum(key_list.width for key_list in keys)))
    for start in range(0, token_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        gathered = (_gather_rows(key_list, range(token_count)[chunk]) for key_list in keys)
        rows, valid = (torch.cat(parts, dim=1) for parts in zip(*gathered, strict=True))
        result[chunk], lse[chunk], row_max[chunk] = _compute_attention(q[chunk], rows, valid, sink, scale)
    if inverse_rope is not None:
        check_rope("inverse_rope", inverse_rope, token_count)
        cos, sin = gather_cos_sin(*inverse_rope)
        result = apply_rope(result, cos, -sin)
    if max_logits is not None:
        max_logits.copy_(row_max)
    lse = lse.masked_fill(lse.isneginf(), float(empty_lse))
    return result if out is None else out.copy_(result), lse if return_lse else None


def fmha_mixed_fp8_decode_raw(
    q: torch.Tensor,
    k_nope_fp8: torch.Tensor,
    k_nope_scale: torch.Tensor,
    k_rope_bf16: torch.Tensor,
    scale: float | None = None,
    rope_dim: int = ROPE_DIM,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`dsv4.fmha_mixed_fp8_decode_raw` with float64 results, on any device."""
    cache = SplitFp8Cache(k_nope_fp8, k_nope_scale, k_rope_bf16)
    slots = torch.arange(len(cache), device=q.device)
    return _compute_attention(q, cache.read(slots), slots >= 0, None, scale)[:2]
