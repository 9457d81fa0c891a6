"""Argument checks of `rope_and_insert`, shared by the kernel and the reference."""

import math
from collections.abc import Sequence

import torch

from dsv4.formats.checks import check_tensor, convert_scalar
from dsv4.formats.keys import check_cache_tensors
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM, V4Cache


def check_epsilon(eps: float) -> float:
    eps = convert_scalar(eps)
    if not isinstance(eps, int | float) or not 2.0**-126 <= eps < math.inf:
        raise ValueError(f"eps is {eps!r}, but must be a positive number that float32 can hold")
    return eps


def check_insert_shapes(
    q: torch.Tensor | None,
    kv: torch.Tensor,
    cache: V4Cache,
    slots: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    kv_weight: torch.Tensor | None,
    out: torch.Tensor | None,
    dtypes: Sequence[torch.dtype] | None,
) -> None:
    token_count, _ = check_tensor("kv", kv, dtypes, ("T", HEAD_DIM))
    if q is not None:
        check_tensor("q", q, dtypes, (token_count, "H", HEAD_DIM))
    if out is not None:
        if q is None:
            raise ValueError("out is given, but q is None, so there is nothing to write there")
        check_tensor("out", out, dtypes, q.shape)
    if not isinstance(cache, V4Cache):
        raise TypeError(f"cache is a {type(cache).__name__}, but must be a dsv4.V4Cache")
    check_cache_tensors("cache", cache)
    check_tensor("slots", slots, (torch.int64,), (token_count,))
    check_tensor("positions", positions, (torch.int64,), (token_count,))
    check_tensor("cos_sin", cos_sin, (torch.float32,), ("N", ROPE_DIM))
    if kv_weight is not None:
        check_tensor("kv_weight", kv_weight, (torch.float32,), (HEAD_DIM,))
