import math
from itertools import accumulate

import torch

import dsv4
from dsv4.reference.mla import mla_attention as reference_attention
from dsv4.validation.mla import PagedBatch
from tests.assertions import assert_matches_reference

SCALE = 192**-0.5


def make_random_batch(
    device, head_count, seq_lens, query_lens=None, page_size=16, padding_token_count=0, logit_std=4, seed=0
):
    """Return a batch with shuffled pages of one cache. Unused cache rows and padding tokens are NaN."""
    generator = torch.Generator(device).manual_seed(seed)
    query_lens, block_count = query_lens or [1] * len(seq_lens), max(1, math.ceil(max(seq_lens) / page_size))
    table = torch.randperm(len(seq_lens) * block_count, generator=generator, device=device).view(-1, block_count)
    cache = torch.full((table.numel(), page_size, 576), math.nan, dtype=torch.bfloat16, device=device)
    for pages, length in zip(table, seq_lens, strict=True):
        positions = torch.arange(length, device=device)
        rows = torch.randn(length, 576, generator=generator, device=device)
        cache[pages[positions // page_size], positions % page_size] = rows.bfloat16()
    q = torch.randn(sum(query_lens) + padding_token_count, head_count, 576, generator=generator, device=device)
    q *= logit_std / 3**0.5
    q[sum(query_lens) :] = math.nan
    lengths_and_offsets = (table.new_tensor(x).int() for x in (seq_lens, [0, *accumulate(query_lens)]))
    return PagedBatch(*q.bfloat16().split(512, -1), *cache.split(512, -1), table.int(), *lengths_and_offsets)


def run_attention(batch, scale=SCALE, **options):
    """Run the kernel with an `out` that is filled with NaN, so that an unwritten element is detected."""
    options.setdefault("out", torch.full(batch.q_nope.shape, math.nan, dtype=torch.bfloat16, device=batch[0].device))
    return dsv4.mla_attention(*batch, scale=scale, **options)


def run_and_check(batch, scale=SCALE, **options):
    """Return the result of `run_attention`, after comparing it with the reference."""
    result = run_attention(batch, scale, **options)
    assert_matches_reference(result, reference_attention(*batch, scale=scale, **(options | {"out": None})))
    return result
