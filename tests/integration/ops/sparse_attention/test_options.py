"""Block tables, inverse RoPE and row maxima."""

import pytest
import torch

import dsv4
from dsv4 import Keys
from dsv4.reference.inputs import Generator
from tests.assertions import assert_equal
from tests.integration.ops.sparse_attention.helpers import INF, make_int32, run_and_check, run_attention
from tests.integration.ops.sparse_attention.platforms import SM80, SM86, SM90_M64, SM100, run_on_platforms


@pytest.mark.quick_case(page_size=64)
@pytest.mark.parametrize("page_size", [2, 64, None])
def test_block_table_matches_physical_indices_bitwise(device, page_size):
    generator = Generator(device)
    cache, q = generator.make_cache(384, page_size), generator.make_queries(3, 8)
    rows_per_page = cache.page_size
    table = generator.sample_integers(len(cache) // rows_per_page, 2, 256 // rows_per_page + 3)[:, :-3]
    requests, logical_indices = make_int32([1, 0, 1], device), generator.sample_integers(256, 3, 150)
    physical_indices = (
        table[requests[:, None], logical_indices // rows_per_page] * rows_per_page + logical_indices % rows_per_page
    )
    result = run_and_check(q, [Keys(cache, logical_indices, None, table, requests)])
    assert_equal(result, run_attention(q, [Keys(cache, physical_indices)]))


def test_omitted_indices_select_the_entries_of_a_request_in_order(device):
    generator = Generator(device)
    cache, q, lengths = generator.make_cache(512), generator.make_queries(2, 8), make_int32([70, 1000], device)
    table = make_int32([[5, 2, -1], [7, 0, 3]], device)
    physical_indices = (table[:, :, None] * 64 + torch.arange(64, device=device)).flatten(1).int()
    result = run_and_check(q, [Keys(cache, None, lengths, table)])
    assert_equal(result, run_attention(q, [Keys(cache, physical_indices, lengths)]))


def test_out_of_range_blocks_and_requests_are_skipped(device):
    generator, int32_max = Generator(device), 2**31 - 1
    cache, q = generator.make_cache(128), generator.make_queries(4, 8)
    table = make_int32([[1, -1, 2, int32_max, -int32_max, 2**26]], device)
    indices = make_int32([[3, 64, 128, 192, 256, 320, 384, int32_max, -1, -int32_max]] * 4, device)
    out, lse = run_and_check(q, [Keys(cache, indices, None, table, make_int32([0, 1, -1, int32_max], device))])
    assert torch.equal(out[0].double(), cache.read(make_int32([67], device)).expand(8, -1))
    assert not out[1:].any() and lse[1:].isneginf().all()


@pytest.mark.quick_case(head_count=8)
@run_on_platforms(slow=[SM90_M64, SM80, SM86, SM100])
@pytest.mark.parametrize(("head_count", "num_splits"), [(8, 1), (16, 3), (64, 1), (64, 2)])
def test_inverse_rope(device, head_count, num_splits):
    """The inverse of a 90-degree rotation maps (a, b) to (b, -a) exactly."""
    generator, cache = Generator(device), Generator(device).make_cache(256)
    q, keys, sink = generator.make_decode_inputs(2, head_count, 100, cache, cache)
    angles = generator.sample_normal(5, 32)
    table = torch.cat([angles.cos(), angles.sin(), angles], 1)[:, :64]
    table[4, :32], table[4, 32:] = 0, 1
    options = {"num_splits": num_splits, "batch_invariant": True}
    out, _ = run_and_check(q, keys, sink, inverse_rope=(make_int32([4, 2], device).long(), table), **options)
    unrotated, _ = run_attention(q, keys, sink, **options)
    assert torch.equal(out[..., :448], unrotated[..., :448])
    assert torch.equal(out[0, :, 448::2], unrotated[0, :, 449::2])
    assert torch.equal(out[0, :, 449::2], -unrotated[0, :, 448::2])


def test_position_outside_the_table_gives_nan_only_in_rope_channels(device):
    generator = Generator(device)
    q, keys = generator.make_queries(4, 8), [generator.make_keys(generator.make_cache(64), 4, 20)]
    rope = torch.tensor([-1, 3, 2**32, 2], device=device), generator.sample_normal(3, 64)
    for attention in (dsv4.sparse_attention, dsv4.reference.sparse_attention):
        out, _ = attention(q, keys, inverse_rope=rope)
        assert out[:3, :, 448:].isnan().all() and out[3].isfinite().all() and out[..., :448].isfinite().all()


@pytest.mark.quick_case(head_count=8)
@pytest.mark.parametrize(("head_count", "num_splits"), [(8, 2), (32, 1)])
def test_max_logits_and_empty_lse(device, head_count, num_splits):
    """The logits are nearly uniform, so conditional rescaling would leave `row_max` stale without `max_logits`."""
    generator = Generator(device)
    cache, q = generator.make_cache(400), generator.make_queries(2, head_count) / 8
    keys = [Keys(cache, generator.sample_integers(400, 2, 400), make_int32([400, 0], device))]
    expected = (q[0].double() @ cache.read(keys[0].indices[0]).T).amax(1) / 512**0.5
    for attention in (dsv4.sparse_attention, dsv4.reference.sparse_attention):
        max_logits = torch.zeros(2, head_count + 1, device=device)
        options = {"num_splits": num_splits, "batch_invariant": True, "max_logits": max_logits[:, 1:], "empty_lse": INF}
        out, lse = attention(q, keys, **options)
        torch.testing.assert_close(max_logits[0, 1:].double(), expected, rtol=0, atol=1e-4)
        assert max_logits[1, 1:].isneginf().all() and not max_logits[:, 0].any()
        assert lse[0].isfinite().all() and lse[1].isposinf().all() and not out[1].any()
