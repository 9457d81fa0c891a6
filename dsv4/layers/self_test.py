"""The self-test cases of `Nvfp4Linear`. Its kernels' first-use checks are in `ops/gemm/self_test.py`."""

from functools import partial

import torch

from dsv4 import reference
from dsv4.formats import nvfp4
from dsv4.layers.linear import Nvfp4Linear
from dsv4.reference.inputs import Generator
from dsv4.runtime.self_test import CaseResult, SelfTestCase


def _run_linear_case(activations: str, token_count: int, device: torch.device) -> CaseResult:
    m, n, k = (token_count, 4096, 2048) if device.type == "cuda" else (min(token_count, 8), 136, 272)
    generator = Generator(device)
    arguments = *nvfp4.quantize(generator.sample_normal(n, k)), generator.sample_normal(n), activations
    x = generator.sample_normal(m, k).bfloat16()
    return CaseResult(Nvfp4Linear(*arguments)(x), reference.Nvfp4Linear(*arguments)(x))


LINEAR_CASES: dict[str, SelfTestCase] = {
    f"linear, random, {activations} activations, {batch_name}": partial(_run_linear_case, activations, token_count)
    for activations in ("bf16", "nvfp4")
    for batch_name, token_count in (("one token", 1), ("a batch", 2000))
}
