"""The self-test of `merge_attention`."""

import math
from functools import partial

import torch

from dsv4 import reference
from dsv4.kernels.attention.merge.config import MergeConfig
from dsv4.ops.merge.api import merge_attention
from dsv4.ops.merge.heuristics import MERGE_DTYPE_NAMES
from dsv4.ops.merge.plan import launch_merge, make_plan
from dsv4.reference.inputs import Generator
from dsv4.runtime.executor import Kernel
from dsv4.runtime.self_test import CaseResult, SelfTestCase


def run_self_test(config: MergeConfig, kernel: Kernel, device: torch.device) -> bool:
    """Merge `config.max_parts` parts with a sink. One token of the first part is empty."""
    generator = torch.Generator("cpu").manual_seed(0)
    dtype = next(dtype for dtype, name in MERGE_DTYPE_NAMES.items() if name == config.dtype)
    samples = torch.randn(config.max_parts, 5, 3, 65, generator=generator, dtype=torch.float32, device="cpu").to(device)
    outs, lses, sink = samples[..., 1:].to(dtype).contiguous(), samples[..., 0] * 4, samples[0, 0, :, 1]
    outs[0, 0], lses[0, 0] = math.nan, -math.inf
    out, lse = torch.full_like(outs[0], math.nan), torch.full_like(lses[0], math.nan)
    out_addresses, lse_addresses = ([part.data_ptr() for part in parts] for parts in (outs, lses))
    launch_merge(make_plan(lambda _: kernel, outs, lses, None), out_addresses, lse_addresses, sink, out, lse)
    expected, expected_lse = reference.merge_attention(outs, lses, sink)
    out_matches = torch.allclose(out.double(), expected, rtol=2**-7, atol=1e-4)
    return out_matches and torch.allclose(lse.double(), expected_lse, rtol=0, atol=1e-4)


def _run_random_case(part_count: int, device: torch.device) -> CaseResult:
    generator = Generator(device)
    outs, lses = generator.sample_normal(part_count, 5, 3, 64).bfloat16(), generator.sample_normal(part_count, 5, 3) * 4
    arguments = outs, lses, generator.sample_normal(3)
    return CaseResult.from_pairs(merge_attention(*arguments), reference.merge_attention(*arguments))


CASES: dict[str, SelfTestCase] = {
    f"merge, random, {part_count} parts": partial(_run_random_case, part_count) for part_count in (2, 20)
}
