"""The self-test of `mla_attention`."""

import math
from functools import partial
from typing import Any

import torch

from dsv4 import reference
from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.formats.latent_cache import LATENT_DIM
from dsv4.kernels.attention.mla.config import WORKSPACE_BYTES_PER_CTA, MlaConfig
from dsv4.kernels.common.config import LOG2_E, ceil_div
from dsv4.ops.mla.api import mla_attention
from dsv4.ops.mla.heuristics import Shape, select_launch
from dsv4.ops.sparse_attention.self_test import matches_reference
from dsv4.reference.inputs import Generator
from dsv4.runtime.executor import Kernel
from dsv4.runtime.self_test import CaseResult, SelfTestCase
from dsv4.runtime.target import Target

TOKEN_COUNT, HEAD_COUNT, PAGE_SIZE, CTA_COUNT = 5, 20, 16, 3
SEQ_LENS, QUERY_START = (1003, 70), (0, 3, 4)


def run_self_test(config: MlaConfig, kernel: Kernel, device: torch.device) -> bool:
    """Run a request of two M blocks split over three CTAs, a short one with a skipped page, and a token in neither."""
    generator, scale = torch.Generator("cpu").manual_seed(0), LATENT_DIM**-0.5
    page_count = ceil_div(max(SEQ_LENS), PAGE_SIZE)
    max_seq_len = page_count * PAGE_SIZE

    def sample_nope_and_rope(*shape: int, std: int = 1) -> list[torch.Tensor]:
        values = torch.randn(*shape, LATENT_DIM, generator=generator, dtype=torch.float32, device="cpu") * std
        return list(values.to(device, torch.bfloat16).split(HEAD_DIM, -1))

    q_nope, q_rope = sample_nope_and_rope(TOKEN_COUNT, HEAD_COUNT, std=4)
    latent_cache, rope_cache = sample_nope_and_rope(page_count, PAGE_SIZE)
    inputs = q_nope, q_rope, latent_cache, rope_cache
    block_table = torch.arange(2 * page_count, dtype=torch.int32, device=device).view(2, page_count) * 5 % page_count
    block_table[1, 1] = -1
    metadata = block_table, block_table.new_tensor(SEQ_LENS), block_table.new_tensor(QUERY_START)
    out = torch.full_like(q_nope, math.nan)
    lse = out.new_full((TOKEN_COUNT, HEAD_COUNT), math.nan, dtype=torch.float32)
    launch = select_launch(Target("", CTA_COUNT), Shape(TOKEN_COUNT, HEAD_COUNT, len(SEQ_LENS), max_seq_len))
    workspace = out.new_empty(CTA_COUNT * WORKSPACE_BYTES_PER_CTA, dtype=torch.uint8)
    kernel(*inputs, out, *metadata, lse, workspace, scale * LOG2_E, -math.inf, 1, 0, max_seq_len, *launch)
    return matches_reference(out, lse, *reference.mla_attention(*inputs, *metadata, scale=scale))


def _run_random_case(head_count: int, device: torch.device) -> CaseResult:
    """Run one request with one query token and another with two."""
    generator, seq_len = Generator(device), 3000 if device.type == "cuda" else 70
    q = (2 * generator.sample_normal(3, head_count, LATENT_DIM)).bfloat16()
    cache = generator.sample_normal(16, 64, LATENT_DIM).bfloat16()
    block_table = generator.sample_integers(16, 2, 50)
    metadata = block_table, block_table.new_tensor([seq_len, 33]), block_table.new_tensor([0, 1, 3])
    arguments: list[Any] = [*q.split(HEAD_DIM, -1), *cache.split(HEAD_DIM, -1), *metadata]
    return CaseResult.from_pairs(mla_attention(*arguments, scale=0.07), reference.mla_attention(*arguments, scale=0.07))


CASES: dict[str, SelfTestCase] = {
    f"latent attention, random, {head_count} heads": partial(_run_random_case, head_count) for head_count in (16, 128)
}
