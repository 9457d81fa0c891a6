"""The steps between the projections and attention, in float64."""

import torch

from dsv4.formats.kv_cache import V4Cache
from dsv4.formats.rope import apply_rope
from dsv4.validation.aliasing import check_overlap
from dsv4.validation.kv_insert import check_epsilon, check_insert_shapes


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], None if weight is None else weight.double(), eps)


def gather_cos_sin(positions: torch.Tensor, cos_sin: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Cosines and sines [T, 1, 32], which are NaN for a position outside the table."""
    is_in_range = (positions >= 0) & (positions < len(cos_sin))
    rows = cos_sin.new_full((len(positions), cos_sin.shape[1]), torch.nan)
    rows[is_in_range] = cos_sin[positions[is_in_range]]
    return rows.double()[:, None].chunk(2, -1)


def rope_and_insert(
    q: torch.Tensor | None,
    kv: torch.Tensor,
    cache: V4Cache,
    slots: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    eps: float = 1e-6,
    kv_weight: torch.Tensor | None = None,
    q_norm: bool = True,
    out: torch.Tensor | None = None,
) -> torch.Tensor | None:
    """Writes the cache as the kernel does, and returns float64 queries."""
    check_insert_shapes(q, kv, cache, slots, positions, cos_sin, kv_weight, out, None)
    eps = check_epsilon(eps)
    check_overlap({"out": out, "cache.pages": cache.pages}, outputs=["out"])
    cos, sin = gather_cos_sin(positions, cos_sin)
    rows = kv if kv_weight is None else rms_norm(kv, kv_weight, eps).bfloat16()
    result = None if q is None else apply_rope(rms_norm(q, None, eps) if q_norm else q, cos, sin)
    cache.write(slots.where(slots < len(cache), -1), apply_rope(rows[:, None], cos, sin)[:, 0])
    return result if out is None or result is None else out.copy_(result)
