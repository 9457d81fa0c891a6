"""Sparse prefill over BF16 rows."""

import math
from functools import partial

import torch

from dsv4.formats.keys import Keys
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM
from dsv4.formats.latent_cache import Bf16Cache
from dsv4.integrations.flash_mla.checks import check_prefill, check_value_width
from dsv4.ops.sparse_attention.api import sparse_attention
from dsv4.runtime.plan_cache import raise_validation_error


def flash_mla_sparse_fwd(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    sm_scale: float,
    d_v: int = HEAD_DIM,
    attn_sink: torch.Tensor | None = None,
    topk_length: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Attention of `q`, BF16 [s_q, h_q, 512 or 576], over the rows of `kv` [s_kv, 1, d_qk] that `indices` lists.

    Returns the output [s_q, h_q, 512], the maximum scaled scores and the LSE, both FP32 [s_q, h_q] and without the
    sink. A token with no keys gets zeros, -inf and +inf.
    """
    check_value_width("d_v", d_v)
    try:
        if kv.shape[1] != 1 or kv.ndim != 3:
            raise ValueError("kv must have one head")
        cache = Bf16Cache(kv) if kv.shape[2] == HEAD_DIM else Bf16Cache(*kv.split_with_sizes((HEAD_DIM, ROPE_DIM), 2))
        max_logits = q.new_empty(q.shape[:2], dtype=torch.float32)
        if not q.numel():
            check_prefill(q, kv, indices, attn_sink, topk_length, out)
            return q.new_empty(*q.shape[:2], HEAD_DIM) if out is None else out, max_logits, torch.empty_like(max_logits)
        keys = [Keys(cache, indices.squeeze(1), topk_length)]
        out, lse = sparse_attention(q, keys, attn_sink, sm_scale, out, max_logits=max_logits, empty_lse=math.inf)
        return out, max_logits, lse
    except Exception as failure:
        raise_validation_error(failure, partial(check_prefill, q, kv, indices, attn_sink, topk_length, out))
