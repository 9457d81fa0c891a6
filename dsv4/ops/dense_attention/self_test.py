"""The self-test of dense attention."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from dsv4 import reference
from dsv4.kernels.attention.dense.config import DenseConfig
from dsv4.kernels.common.config import DTYPE_NAMES, TORCH_DTYPES
from dsv4.ops.dense_attention.api import attention
from dsv4.ops.dense_attention.heuristics import HEAD_SIZES
from dsv4.ops.dense_attention.plan import Call, make_plan
from dsv4.reference.inputs import Generator
from dsv4.runtime.executor import Kernel
from dsv4.runtime.self_test import CaseResult, SelfTestCase
from dsv4.runtime.target import Target, list_archs

QUERY_START, KEY_START, HEAD_COUNT = (0, 3, 203), (0, 70, 340), 2
OUT_TOLERANCE = 2.0**-6
"""|V| is at most 1, and the probabilities, the partial outputs and the output each round by at most 2^-8."""


def run_self_test(config: DenseConfig, kernel: Kernel, device: torch.device) -> bool:
    """Run two causal sequences with a sink on two CTAs, without and then with split-KV."""
    dtype, head_dim_v = TORCH_DTYPES[config.dtype], dict(HEAD_SIZES)[config.head_dim]
    randn = partial(torch.randn, generator=torch.Generator("cpu").manual_seed(0), dtype=torch.float32, device="cpu")
    q, k = 4 * randn(QUERY_START[-1], HEAD_COUNT, config.head_dim), randn(KEY_START[-1], 1, config.head_dim)
    q, k, v = (x.to(device, dtype) for x in (q, k, randn(len(k), 1, head_dim_v).clamp(-1, 1)))
    starts = q.new_tensor(QUERY_START, dtype=torch.int32), q.new_tensor(KEY_START, dtype=torch.int32)
    sink = (randn(HEAD_COUNT) + 8).to(device)
    expected, expected_lse = reference.attention_varlen(q, k, v, *starts, causal=True, sink=sink)
    executor: Any = SimpleNamespace(target=Target(list_archs(config.backend)[0], sm_count=2), kernel=lambda _: kernel)

    def matches_reference(num_splits: int) -> bool:
        call = Call(q, k, v, starts, True, None, sink, None, q.new_full(expected.shape, torch.nan), num_splits)
        out, lse = make_plan(executor, call, expected.shape).launch_kernel(call, cache_workspace=False)
        out_matches = torch.allclose(out.double(), expected, rtol=0, atol=OUT_TOLERANCE)
        return out_matches and torch.allclose(lse.double(), expected_lse, rtol=1e-5, atol=2e-3)

    return matches_reference(1) and matches_reference(2)


def _run_random_case(head_dim: int, head_dim_v: int, dtype: torch.dtype, device: torch.device) -> CaseResult:
    """Run causal GQA with a sink."""
    generator, (query_count, key_count) = Generator(device), (300, 700) if device.type == "cuda" else (5, 70)
    shapes = (query_count, 4), (key_count, 2), (key_count, 2)
    q, k, v = (generator.sample_normal(1, *shape, head_dim).to(dtype) for shape in shapes)
    arguments = q * 4, k, v[..., :head_dim_v], True, None, generator.sample_normal(4)
    return CaseResult.from_pairs(attention(*arguments), reference.attention(*arguments))


CASES: dict[str, SelfTestCase] = {
    f"dense attention, random, head_dim {head_dim}, {dtype_name}": partial(
        _run_random_case, head_dim, head_dim_v, dtype
    )
    for head_dim, head_dim_v in HEAD_SIZES
    for dtype, dtype_name in DTYPE_NAMES.items()
}
