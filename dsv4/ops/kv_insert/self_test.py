"""The self-test of `rope_and_insert`."""

from typing import Any

import torch

from dsv4 import reference
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM, V4Cache
from dsv4.formats.rope import Rope
from dsv4.kernels.elementwise.config import InsertConfig
from dsv4.ops.kv_insert.api import rope_and_insert
from dsv4.reference.inputs import Generator, make_constant_cache
from dsv4.runtime.executor import Kernel
from dsv4.runtime.self_test import CaseResult, SelfTestCase

TOKEN_COUNT = 9


def run_self_test(config: InsertConfig, kernel: Kernel, device: torch.device) -> bool:
    """Compare the cache bit for bit: `cos_sin` holds small integers, so the rotation is exact."""
    with torch.device("cpu"):
        generator, head_count = torch.Generator().manual_seed(0), 2
        q_kv = torch.randn(TOKEN_COUNT, head_count + 1, HEAD_DIM, generator=generator, dtype=torch.float32).bfloat16()
        cos_sin = torch.randint(-2, 3, (TOKEN_COUNT, ROPE_DIM), generator=generator).float()
        slots, positions = torch.arange(TOKEN_COUNT) - 1, torch.randperm(TOKEN_COUNT, generator=generator)
        expected_cache, cache = V4Cache.empty(TOKEN_COUNT, 2), V4Cache.empty(TOKEN_COUNT, 2, device)
        expected = reference.rope_and_insert(q_kv[:, :-1], q_kv[:, -1], expected_cache, slots, positions, cos_sin)
        assert expected is not None
        kv_weight_placeholder = cos_sin.new_empty(0)
        q_kv, *inputs = (tensor.to(device) for tensor in (q_kv, slots, positions, cos_sin, kv_weight_placeholder))
        q, kv = q_kv[:, :-1], q_kv[:, -1]
        kernel(q, q, kv, cache.pages, *inputs, head_count, 1, 1e-6)
        q_matches = torch.allclose(q.cpu().double(), expected, rtol=2**-7, atol=1e-6)
        return q_matches and torch.equal(cache.pages.cpu(), expected_cache.pages)


def _run_random_case(device: torch.device) -> CaseResult:
    """Return each token's queries, followed by its cache row."""
    generator, slots, results = Generator(device), torch.arange(TOKEN_COUNT, device=device), []
    q, kv = generator.make_queries(TOKEN_COUNT, 8), generator.make_rows(TOKEN_COUNT)
    cos_sin = Rope.v4(compressed=True).table(1000, device)
    for function in (rope_and_insert, reference.rope_and_insert):
        cache = make_constant_cache([torch.nan] * TOKEN_COUNT, device, page_size=2)
        out: Any = function(q, kv, cache, slots, slots * 111, cos_sin)
        results.append(torch.cat([out, cache.read(slots[:, None])], 1))
    return CaseResult(*results)


CASES: dict[str, SelfTestCase] = {"norm, RoPE and insert, random": _run_random_case}
