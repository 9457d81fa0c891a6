"""Attention over a whole split cache, with the tensors passed one by one."""

import torch

from dsv4.formats.checks import check_tensor
from dsv4.formats.keys import Keys
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM, SplitFp8Cache
from dsv4.ops.sparse_attention.api import sparse_attention


def fmha_mixed_fp8_decode_raw(
    q: torch.Tensor,
    k_nope_fp8: torch.Tensor,
    k_nope_scale: torch.Tensor,
    k_rope_bf16: torch.Tensor,
    scale: float | None = None,
    rope_dim: int = ROPE_DIM,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Every query attends to all N rows, which are both keys and values. There is no mask, and no RoPE is applied.

    Args:
        q: BF16 [B, H, T, 512].
        k_nope_fp8: E4M3 or uint8 [N, 448].
        k_nope_scale: FP32 [N], which multiplies each row of `k_nope_fp8`.
        k_rope_bf16: BF16 [N, 64].
        scale: multiplies the scores; 512 ** -0.5 by default.
        rope_dim: must be 64.

    Returns:
        The output, BF16 [B, H, T, 512], and the LSE, FP32 [B, H, T], in natural log.
    """
    shape = check_tensor("q", q, (torch.bfloat16,), ("B", "H", "T", HEAD_DIM))
    if rope_dim != ROPE_DIM:
        raise ValueError(f"rope_dim is {rope_dim!r}, but must be {ROPE_DIM}")
    cache = SplitFp8Cache(k_nope_fp8, k_nope_scale, k_rope_bf16)
    # All queries read the same rows, which makes them the heads of a single token.
    count = shape[0] * shape[1] * shape[2]
    out, lse = sparse_attention(q.reshape(min(count, 1), count, HEAD_DIM), [Keys(cache, None)], scale=scale)
    return out.view(shape), lse.view(shape[:3])
