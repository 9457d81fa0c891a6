import math

import torch

import dsv4
from tests.assertions import assert_matches_reference

NAN, INF = math.nan, math.inf


def make_int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def make_zero_queries(token_count, head_count, device):
    return torch.zeros(token_count, head_count, 512, dtype=torch.bfloat16, device=device)


def run_attention(q, keys, *args, **kwargs):
    """Run the kernel with an `out` that is filled with NaN, so that an unwritten element is detected."""
    return dsv4.sparse_attention(q, keys, *args, out=q.new_full((*q.shape[:2], 512), NAN), **kwargs)


def run_and_check(q, keys, sink=None, **kwargs):
    """Return the result of `run_attention`, after comparing it with the reference."""
    result = run_attention(q, keys, sink, **kwargs)
    assert_matches_reference(result, dsv4.reference.sparse_attention(q, keys, sink, **kwargs))
    return result
