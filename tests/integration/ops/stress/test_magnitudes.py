"""Attention on the magnitudes of real activations, which take the kernels off their fast paths."""

import pytest
import torch

import dsv4
from dsv4.reference.inputs import Generator
from tests.assertions import assert_matches_reference
from tests.platforms import SLOW_IF_EMULATED

HAS_GPU = torch.cuda.is_available()
pytestmark = SLOW_IF_EMULATED

SPARSE_EDITS = {
    "large keys": lambda q, rows: (q.div_(2048), rows.mul_(2048)),
    "small keys": lambda q, rows: (q.mul_(4096), rows.div_(4096)),
    "some zero rows": lambda q, rows: rows[::37].zero_(),
    "a massive channel": lambda q, rows: (q[..., 11].div_(4096), rows[::29, 11].fill_(4096)),
    "a massive query value": lambda q, rows: (q[:, -1, 20].fill_(1536), rows[:, 20].div_(256)),
}
DENSE_EDITS = {
    "sharp softmax": lambda q, k, v: q.mul_(12),
    "growing logits": lambda q, k, v: (q[..., 1].fill_(8), k[..., 1].copy_(torch.arange(k.shape[1])[:, None] / 4)),
    "a dominant first key": lambda q, k, v: (q[..., 1].fill_(10), k[:, 0, :, 1].fill_(16)),
    "values near the FP16 maximum": lambda q, k, v: v.mul_(8192),
}
SPARSE_SHAPES = [(5, 16, None), (90, 64, None), (30, 32, "sm80"), (1100, 16, None), (1100, 64, None)]
"""Tokens, heads and backend: each picks another kernel."""


def check_operation(operation, *arguments, **options):
    out, lse = getattr(dsv4, operation)(*arguments, **options)
    expected, expected_lse = getattr(dsv4.reference, operation)(*arguments, **options)
    assert_matches_reference((out, lse), (expected, expected_lse))


@pytest.mark.parametrize(("token_count", "head_count", "backend"), SPARSE_SHAPES if HAS_GPU else [(1, 16, None)])
@pytest.mark.parametrize("edit", SPARSE_EDITS)
def test_sparse_attention(device, edit, token_count, head_count, backend):
    generator = Generator(device)
    q, rows = generator.make_queries(token_count, head_count), generator.make_rows(4096 if HAS_GPU else 256)
    SPARSE_EDITS[edit](q, rows)
    keys = generator.make_keys(dsv4.V4Cache.from_rows(rows), token_count, 640 if HAS_GPU else 256)
    check_operation("sparse_attention", q, [keys], backend=backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("edit", DENSE_EDITS)
def test_dense_attention(device, edit, dtype):
    generator, (query_count, key_count, head_count) = Generator(device), (1500, 1500, 4) if HAS_GPU else (8, 400, 1)
    q, k, v = (
        generator.sample_normal(1, count, head_count, 128).to(dtype) for count in (query_count, key_count, key_count)
    )
    DENSE_EDITS[edit](q, k, v)
    check_operation("attention", q, k, v, causal=True)
