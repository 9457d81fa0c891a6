"""The self-test of the RMS norm."""

from functools import partial

import torch

from dsv4.kernels.elementwise.config import NormConfig
from dsv4.ops.norm.api import rms_norm
from dsv4.reference.cache import rms_norm as reference_rms_norm
from dsv4.reference.inputs import Generator
from dsv4.runtime.executor import Kernel
from dsv4.runtime.self_test import CaseResult, SelfTestCase

EPS = 1e-6


def run_self_test(config: NormConfig, kernel: Kernel, device: torch.device) -> bool:
    """Normalize three rows of small integers."""
    randint = partial(torch.randint, -4, 5, generator=torch.Generator().manual_seed(0), device="cpu")
    x, weight = randint((3, 520)).bfloat16(), randint((520,)).float()
    expected = reference_rms_norm(x, weight, EPS)
    x, weight, out = (tensor.to(device) for tensor in (x, weight, torch.full_like(x, torch.nan)))
    kernel(x, weight, out, EPS)
    return torch.allclose(out.cpu().double(), expected, rtol=2**-7, atol=0)


def _run_random_case(device: torch.device) -> CaseResult:
    generator = Generator(device)
    arguments = generator.sample_normal(3, 1536).bfloat16(), generator.sample_normal(1536), EPS
    return CaseResult(rms_norm(*arguments), reference_rms_norm(*arguments))


CASES: dict[str, SelfTestCase] = {"block's norm, random": _run_random_case}
