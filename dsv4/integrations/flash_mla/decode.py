"""Decode, sparse over FP8 pages or dense over BF16 ones."""

import math
from functools import partial
from typing import Any

import torch

from dsv4.formats.keys import Keys
from dsv4.formats.kv_cache import ENTRY_BYTES, HEAD_DIM, ROPE_DIM, V4Cache
from dsv4.formats.latent_cache import LATENT_DIM, V32Cache
from dsv4.integrations.flash_mla.checks import check_dense_decode, check_sparse_decode, check_value_width
from dsv4.ops.mla.api import mla_attention
from dsv4.ops.sparse_attention.api import sparse_attention
from dsv4.runtime.plan_cache import raise_validation_error

Result = tuple[torch.Tensor, torch.Tensor]

_SPARSE_ONLY = "attn_sink", "topk_length", "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"


class FlashMLASchedMeta:
    """A placeholder for FlashMLA's split-KV metadata. dsv4 schedules in the kernel, so instances are reusable."""

    have_initialized = False
    config = tile_scheduler_metadata = num_splits = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Ignores its arguments, as FlashMLA's does."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    block_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: torch.Tensor | None = None,
    attn_sink: torch.Tensor | None = None,
    extra_k_cache: torch.Tensor | None = None,
    extra_indices_in_kvcache: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    extra_topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> Result:
    """Attention of `q`, BF16 [b, s_q, h_q, d], over the slots in `indices`, or without them over whole sequences.

    Returns the output [b, s_q, h_q, 512] and the LSE, FP32 [b, h_q, s_q], in natural log and without the sink. A token
    with no keys gets zeros and +inf. `tile_scheduler_metadata` and `num_splits` are not read.
    """
    check_value_width("head_dim_v", head_dim_v)
    primary, extra = (k_cache, indices, topk_length), (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    if indices is None:
        for name, value in zip(_SPARSE_ONLY, (attn_sink, topk_length, *extra), strict=True):
            if value is not None:
                raise ValueError(f"{name} is for sparse attention, so it needs indices")
        try:
            if not q.numel():
                check_dense_decode(q, k_cache, block_table, cache_seqlens, out)
                return _make_empty_result(q, out)
            return _run_dense_decode(
                q, k_cache, block_table, cache_seqlens, softmax_scale, causal, out, enable_batch_invariant
            )
        except Exception as failure:
            raise_validation_error(failure, partial(check_dense_decode, q, k_cache, block_table, cache_seqlens, out))
    if causal:
        raise ValueError("causal is True, but must be False with indices, which select the keys of each token")
    if not is_fp8_kvcache:
        raise ValueError("is_fp8_kvcache is False, but must be True with indices; flash_mla_sparse_fwd takes BF16 rows")
    try:
        if not q.numel():
            check_sparse_decode(q, primary, extra, attn_sink, out)
            return _make_empty_result(q, out)
        index_lists = (
            [primary] if extra_k_cache is extra_indices_in_kvcache is extra_topk_length is None else [primary, extra]
        )
        return _run_sparse_decode(q, index_lists, attn_sink, softmax_scale, out, enable_batch_invariant)
    except Exception as failure:
        raise_validation_error(failure, partial(check_sparse_decode, q, primary, extra, attn_sink, out))


def _make_empty_result(q: torch.Tensor, out: torch.Tensor | None) -> Result:
    """For a call with no request, no token or no head."""
    batch_size, seqlen_q, num_heads, _ = q.shape
    out = q.new_empty(batch_size, seqlen_q, num_heads, HEAD_DIM) if out is None else out
    return out, q.new_empty(batch_size, num_heads, seqlen_q, dtype=torch.float32)


def _run_dense_decode(
    q: torch.Tensor,
    pages: torch.Tensor,
    block_table: Any,
    lengths: Any,
    scale: float | None,
    causal: bool,
    out: torch.Tensor | None,
    batch_invariant: bool,
) -> Result:
    if lengths.shape[0] != q.shape[0]:
        raise ValueError(f"cache_seqlens has {lengths.shape[0]} entries, but q has batch size {q.shape[0]}")
    q_nope, q_rope = q.flatten(0, 1).split_with_sizes((HEAD_DIM, ROPE_DIM), 2)
    latent, rope = pages.split_with_sizes((HEAD_DIM, ROPE_DIM), 3)
    result = mla_attention(
        q_nope,
        q_rope,
        latent,
        rope,
        block_table,
        lengths,
        scale=LATENT_DIM**-0.5 if scale is None else scale,
        causal=causal,
        out=_flatten_out(out, q),
        batch_invariant=batch_invariant,
        empty_lse=math.inf,
    )
    return _unflatten_result(q, out, *result)


def _run_sparse_decode(
    q: torch.Tensor,
    index_lists: list[Any],
    sink: torch.Tensor | None,
    scale: float | None,
    out: torch.Tensor | None,
    batch_invariant: bool,
) -> Result:
    batch_size, seqlen_q, _, _ = q.shape
    lengths = [index_list[2] for index_list in index_lists]
    if seqlen_q > 1:
        lengths = _repeat_lengths_per_token(lengths, seqlen_q)
    keys = []
    for (pages, indices, _), length in zip(index_lists, lengths, strict=True):
        if indices.shape[:-1] != (batch_size, seqlen_q) or pages.ndim != 4:
            raise ValueError("indices must be [b, s_q, topk], and k_cache must have 4 dimensions")
        cache = V4Cache(pages.squeeze(2)) if pages.shape[3] == ENTRY_BYTES else V32Cache(pages)
        keys.append(Keys(cache, indices.flatten(0, 1), length))
    flat_q = q.flatten(0, 1)
    result = sparse_attention(
        flat_q, keys, sink, scale, _flatten_out(out, q), None, batch_invariant, empty_lse=math.inf
    )
    return _unflatten_result(q, out, *result)


def _repeat_lengths_per_token(lengths: list[torch.Tensor | None], seqlen_q: int) -> list[torch.Tensor | None]:
    """Expand FlashMLA's per-request `lengths` to per-token lengths, for both index lists in one launch."""
    expanded = [length.unsqueeze(1).expand(-1, seqlen_q) for length in lengths if length is not None]
    if any(length.dtype != torch.int32 for length in expanded):
        raise TypeError("lengths must be int32")
    repeated = list(torch.stack(expanded).flatten(1).unbind()) if expanded else []
    return [None if length is None else repeated.pop(0) for length in lengths]


def _flatten_out(out: torch.Tensor | None, q: torch.Tensor) -> torch.Tensor | None:
    if out is None:
        return None
    batch_size, seqlen_q, num_heads, head_dim_v = out.shape
    if seqlen_q != q.shape[1]:
        raise ValueError(f"out has s_q={seqlen_q}, but q has s_q={q.shape[1]}")
    return out.view(batch_size * seqlen_q, num_heads, head_dim_v)


def _unflatten_result(q: torch.Tensor, out: torch.Tensor | None, flat_out: torch.Tensor, lse: torch.Tensor) -> Result:
    batch_size, seqlen_q, num_heads, _ = q.shape
    out = flat_out.view(batch_size, seqlen_q, num_heads, HEAD_DIM) if out is None else out
    return out, lse.as_strided((batch_size, num_heads, seqlen_q), (seqlen_q * num_heads, 1, num_heads))
