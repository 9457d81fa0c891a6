"""The self-test of `sparse_attention`."""

import math
from collections.abc import Callable
from functools import partial

import torch

from dsv4 import reference
from dsv4.formats.keys import Cache, Keys
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM, SplitFp8Cache, V4Cache
from dsv4.formats.latent_cache import Bf16Cache, V32Cache
from dsv4.formats.rope import Rope
from dsv4.kernels.attention.sparse.config import SparseConfig
from dsv4.kernels.kv_formats.config import V4_FP8, V32_FP8, KvFormat
from dsv4.ops.sparse_attention.api import sparse_attention
from dsv4.ops.sparse_attention.heuristics import count_workspace_bytes
from dsv4.ops.sparse_attention.plan import Call, insert_workspace, make_launch_plan
from dsv4.reference.inputs import Generator, make_constant_cache
from dsv4.runtime.executor import Kernel
from dsv4.runtime.self_test import CaseResult, SelfTestCase

TOKEN_COUNT, SLOT_COUNT, LIST_LENGTH = 2, 128, 330
ROW_TOLERANCE, LSE_TOLERANCE = 8e-3, 2e-3


def _make_caches(kv_format: KvFormat, rows: torch.Tensor) -> tuple[Cache, Cache]:
    """Return a cache that holds `rows` for each of the two index lists."""
    if kv_format.has_page_scales:
        paged = V4Cache.from_rows(rows)
        return paged, paged if kv_format == V4_FP8 else SplitFp8Cache.from_rows(rows)
    cache = V32Cache.from_rows(rows) if kv_format == V32_FP8 else Bf16Cache(*rows.bfloat16().split(HEAD_DIM, dim=1))
    return cache, cache


def run_self_test(config: SparseConfig, kernel: Kernel, device: torch.device) -> bool:
    """Run two tokens of several KV blocks each, with invalid indices and a sink. The second needs the BF16 path."""
    generator, key_dim = torch.Generator("cpu").manual_seed(0), config.kv_format.key_dim

    def sample_normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

    rows, sink = sample_normal(SLOT_COUNT, key_dim), sample_normal(config.heads) * 4
    q = sample_normal(TOKEN_COUNT, config.heads, key_dim) * 3
    rows[:, 0], q[1, :, 0] = 0, 2.0**12
    # Only the second list has the last row. It raises `row_max` of the even heads enough to rescale the accumulator.
    rows[:, -1], rows[-1, -1], q[:, 0::2, -1], q[:, 1::2, -1] = 0, 1, 1000, 0
    slots = torch.arange(TOKEN_COUNT * LIST_LENGTH, dtype=torch.int32, device=device).view(TOKEN_COUNT, -1) * 37
    keys = list(map(Keys, _make_caches(config.kv_format, rows), (slots % SLOT_COUNT - 1, slots % SLOT_COUNT)))
    q = q.bfloat16()

    out = q.new_full((TOKEN_COUNT, config.heads, HEAD_DIM), math.nan)
    num_cta_sets, num_splits = (TOKEN_COUNT, 2) if config.has_split_grid else (1, 1)
    needs_workspace = config.has_split_grid and not config.clustered
    workspace_bytes = count_workspace_bytes(config, num_cta_sets * num_splits) if needs_workspace else 0
    call = Call(q, keys, sink, None, out, None, False, None, None, None, -math.inf, True)
    plan = make_launch_plan(call, config.kv_format, kernel, workspace_bytes, (num_cta_sets, num_splits, 1))
    lse, ordered = out[..., 0].float().contiguous(), plan.order_arguments(tuple(call.tensors.values()))
    kernel(q, out, lse, *insert_workspace(plan, ordered, q, cache_workspace=False))
    return matches_reference(out, lse, *reference.sparse_attention(q, keys, sink))


def matches_reference(out: torch.Tensor, lse: torch.Tensor, expected: torch.Tensor, expected_lse: torch.Tensor) -> bool:
    rows_match = (out - expected).norm(dim=-1) <= ROW_TOLERANCE * expected.norm(dim=-1)
    return bool(rows_match.all()) and torch.allclose(lse.double(), expected_lse, rtol=1e-5, atol=LSE_TOLERANCE)


def _run_closed_form_case(head_count: int, num_splits: int, device: torch.device) -> CaseResult:
    """With q = 0, 96 keys of value 2 and 96 of value 4 average to 3, and a sink of log(192) halves that."""
    indices = torch.tensor([[1, -1, 2, 2**31 - 1] * 96 + [0] * 9], dtype=torch.int32, device=device)
    keys = Keys(make_constant_cache([math.nan, 2, 4], device), indices, indices.new_tensor([4 * 96]))
    q = torch.zeros(1, head_count, HEAD_DIM, dtype=torch.bfloat16, device=device)
    sink = torch.full((head_count,), math.log(192), device=device)
    out, lse = sparse_attention(q, [keys], sink, num_splits=num_splits)
    return CaseResult(out, torch.full_like(out, 1.5), lse, sink.double()[None])


def _run_random_case(head_count: int, page_size: int | None, token_count: int, device: torch.device) -> CaseResult:
    token_count, top_k = (token_count, 1024) if device.type == "cuda" else (min(token_count, 2), 100)
    generator = Generator(device)
    caches = generator.make_cache(512), generator.make_cache(4096, page_size)
    inputs = generator.make_decode_inputs(token_count, head_count, top_k, *caches, ragged=True)
    return CaseResult.from_pairs(sparse_attention(*inputs), reference.sparse_attention(*inputs))


_PAGED_CACHE_FACTORIES: dict[str, Callable[[torch.Tensor, torch.Tensor], Cache]] = {
    "V4": lambda rows, _: V4Cache.from_rows(rows, 16),
    "BF16": lambda rows, _: Bf16Cache(rows.unflatten(0, (-1, 16))),
    "BF16 latent": lambda rows, rope: Bf16Cache(rows.unflatten(0, (-1, 16)), rope.unflatten(0, (-1, 16))),
    "V3.2": lambda rows, rope: V32Cache.from_rows(torch.cat([rows, rope], 1), 16),
}


def _run_paged_case(cache_name: str, backend: str | None, device: torch.device) -> CaseResult:
    """Read the keys through a block table, and apply inverse RoPE."""
    generator, (token_count, key_count) = Generator(device), (20, 500) if device.type == "cuda" else (2, 70)
    rows, rope = generator.make_rows(512), generator.sample_normal(512, ROPE_DIM).bfloat16()
    keys = Keys(
        _PAGED_CACHE_FACTORIES[cache_name](rows, rope),
        generator.sample_integers(640, token_count, key_count),
        block_table=generator.sample_integers(32, token_count, 40),
    )
    q = (3 * generator.sample_normal(token_count, 16, keys.cache.key_dim)).bfloat16()
    arguments = q, [keys], generator.sample_normal(16)
    angles = generator.sample_integers(1000, token_count).long(), Rope.v4(compressed=True).table(1000, device)
    actual = sparse_attention(*arguments, backend=backend, inverse_rope=angles)
    return CaseResult.from_pairs(actual, reference.sparse_attention(*arguments, inverse_rope=angles))


CASES: dict[str, SelfTestCase] = {
    **{
        f"attention, closed form, {head_count} heads, {num_splits} splits": partial(
            _run_closed_form_case, head_count, num_splits
        )
        for head_count in (8, 16, 32, 64)
        for num_splits in (1, 3)
    },
    "attention, random, 8 heads, one token": partial(_run_random_case, 8, 64, 1),
    "attention, random, 16 heads, pages of 2": partial(_run_random_case, 16, 2, 150),
    "attention, random, 33 heads, split cache": partial(_run_random_case, 33, None, 20),
    "attention, random, 128 heads": partial(_run_random_case, 128, 64, 150),
    "attention, paged, sm80 backend": partial(_run_paged_case, "V4", "sm80"),
    **{f"attention, paged, {name} cache": partial(_run_paged_case, name, None) for name in _PAGED_CACHE_FACTORIES},
}
