"""Shape and option checks of dense attention and `merge_attention`, shared by the kernels and the reference."""

import math
from collections.abc import Sequence

import torch

from dsv4.formats.checks import check_tensor, convert_scalar

Starts = tuple[torch.Tensor, torch.Tensor]
"""The query and key offsets of packed sequences."""
Parts = Sequence[torch.Tensor] | torch.Tensor
"""Partial results, as a sequence or a stacked tensor."""


def check_dense_shapes(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    starts: Starts | None,
    sink: torch.Tensor | None,
    dtypes: Sequence[torch.dtype] | None,
) -> tuple[int, ...]:
    """Validate the shapes, and return the output's."""
    leading_dims = ("batch", "queries") if starts is None else ("tokens",)
    *batch, seqlen_q, num_heads, head_dim = check_tensor("q", q, dtypes, (*leading_dims, "heads", "head_dim"))
    seqlen_k, num_kv_heads = check_tensor("k", k, dtypes and (q.dtype,), (*batch, "keys", "key heads", head_dim))[-3:-1]
    head_dim_v = check_tensor("v", v, dtypes and (q.dtype,), (*batch, seqlen_k, num_kv_heads, "value head_dim"))[-1]
    if num_kv_heads == 0 or num_heads % num_kv_heads:
        raise ValueError(f"k has {num_kv_heads} heads, but that must divide the {num_heads} heads of q")
    if sink is not None:
        check_tensor("sink", sink, dtypes and (torch.float32,), (num_heads,))
    if starts is not None:
        shape = check_tensor("query_start", starts[0], (torch.int32,), ("sequences + 1",))
        check_tensor("key_start", starts[1], (torch.int32,), shape)
        if shape[0] == 0:
            raise ValueError("query_start is empty, but must have one entry more than there are sequences")
    return *batch, seqlen_q, num_heads, head_dim_v


def check_dense_options(scale: float | None, window: int | None) -> None:
    scale, window = convert_scalar(scale), convert_scalar(window)
    if scale is not None and not isinstance(scale, float | int):
        raise TypeError(f"scale is a {type(scale).__name__}, but must be a number or None")
    if scale is not None and not -math.inf < scale < math.inf:
        raise ValueError(f"scale is {scale}, but must be finite")
    if window is not None and (isinstance(window, bool) or not isinstance(window, int) or window < 1):
        raise ValueError(f"window is {window!r}, but must be None or an integer of at least 1")


def check_empty_lse(empty_lse: float) -> None:
    if not isinstance(convert_scalar(empty_lse), float | int):
        raise TypeError(f"empty_lse is a {type(empty_lse).__name__}, but must be a number")


def check_parts(
    outs: Parts,
    lses: Parts,
    sink: torch.Tensor | None,
    dtypes: Sequence[torch.dtype] | None,
) -> torch.Size:
    """Validate the partial results, and return the common shape of `outs`."""
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"outs has {len(outs)} parts and lses {len(lses)}, but the counts must be equal and nonzero")
    first, lse_dtypes = outs[0], dtypes and (torch.float32,)
    shape = check_tensor("outs[0]", first, dtypes, ("rows",) * (max(getattr(first, "ndim", 0), 2) - 1) + ("head_dim",))
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check_tensor(f"outs[{i}]", out, dtypes and (first.dtype,), shape)
        check_tensor(f"lses[{i}]", lse, lse_dtypes, shape[:-1])
    if sink is not None:
        check_tensor("sink", sink, lse_dtypes, shape[-2:-1])
    return shape
