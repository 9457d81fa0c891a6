"""The self-test of the batched GEMM."""

from functools import partial

import torch

from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.kernels.gemm.config import BATCHED_TILE_M, BATCHED_TILE_N, GROUP_HEADS, BatchedGemmConfig
from dsv4.ops.batched_gemm.api import project_groups
from dsv4.reference.inputs import Generator
from dsv4.runtime.executor import Kernel
from dsv4.runtime.self_test import CaseResult, SelfTestCase

K = GROUP_HEADS * HEAD_DIM


def _compute_expected(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.einsum("tgk,gnk->tgn", x.double(), weight.double()).contiguous()


def run_self_test(config: BatchedGemmConfig, kernel: Kernel, device: torch.device) -> bool:
    """Multiply small integers: two groups, each with two tiles in N, and a full and a partial tile in M."""
    randint = partial(torch.randint, -4, 5, generator=torch.Generator().manual_seed(0), device="cpu")
    x, weight = randint((BATCHED_TILE_M + 3, 2, K)).bfloat16(), randint((2, 2 * BATCHED_TILE_N, K)).bfloat16()
    expected = _compute_expected(x, weight)
    # The kernel loads `weight` before its PDL wait. Copying `out` last makes sure that `weight` is written by then.
    x, weight, out = (tensor.to(device) for tensor in (x, weight, torch.full_like(expected, torch.nan).bfloat16()))
    kernel(x, weight, out)
    return torch.allclose(out.cpu().double(), expected, rtol=2**-7, atol=0)


def _run_random_case(device: torch.device) -> CaseResult:
    generator = Generator(device)
    x, weight = generator.sample_normal(5, 2, K).bfloat16(), generator.sample_normal(2, 32, K).bfloat16()
    return CaseResult(project_groups(x, weight), _compute_expected(x, weight))


CASES: dict[str, SelfTestCase] = {"block's grouped projection, random": _run_random_case}
