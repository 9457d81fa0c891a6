"""Small inputs with closed-form results. With q = 0, the output is the mean of the listed rows."""

import itertools
import math

import pytest
import torch

import dsv4
from dsv4 import Keys
from dsv4.numerics.errors import measure
from dsv4.ops.sparse_attention.self_test import CASES
from dsv4.reference.inputs import Generator, make_constant_cache
from tests.assertions import assert_constant_rows, assert_equal
from tests.integration.ops.sparse_attention.helpers import (
    INF,
    NAN,
    make_int32,
    make_zero_queries,
    run_and_check,
    run_attention,
)
from tests.integration.ops.sparse_attention.platforms import SM80, SM90, SM90_M64, SM100, run_on_platforms
from tests.platforms import GPU_ARCH, mark_slow, slow_if_emulated

parametrize_num_splits = pytest.mark.parametrize("num_splits", [1, 2])


@pytest.mark.quick_case(name=next(iter(CASES)))
@pytest.mark.parametrize("name", CASES)
def test_installation_check(device, name):
    errors = measure(*CASES[name](torch.device(device)))
    assert errors.passed, errors


def test_no_rope_is_applied(device):
    rows = torch.zeros(4, 512, device=device)
    rows[:, :448], rows[:, 448] = torch.tensor([[1.0], [2], [3], [6]]), 1
    slots = make_int32([70, 3, 127, 20], device)
    cache = dsv4.V4Cache.empty(128, device=device)
    cache.write(slots, rows)
    indices = slots[torch.tensor(list(itertools.permutations(range(4)))[::5])]
    q = make_zero_queries(len(indices), 8, device)
    q[..., 448] = 8
    out, lse = run_attention(q, [Keys(cache, indices)], scale=1.0)
    assert_constant_rows((out[..., :448], lse), 3, 9.386294)


@pytest.mark.quick_case(num_splits=2)
@parametrize_num_splits
def test_unlisted_nan_row_is_ignored(device, num_splits):
    keys = Keys(make_constant_cache([NAN, 1, 2, 6], device), make_int32([[1, 2, 3]], device))
    assert_constant_rows(run_attention(make_zero_queries(1, 16, device), [keys], num_splits=num_splits), 3, 1.098612)


@pytest.mark.quick_case(token_count=1)
@pytest.mark.parametrize("token_count", [1, 64, 65])
def test_indices_past_the_length_are_ignored(device, token_count):
    cache = make_constant_cache([NAN] * 5 + [2, NAN, 4, NAN, NAN], device)
    keys = Keys(cache, make_int32([[5, 7, 9]] * token_count, device), make_int32([2] * token_count, device))
    assert_constant_rows(run_attention(make_zero_queries(token_count, 8, device), [keys]), 3, math.log(2))


@pytest.mark.quick_case(num_splits=1)
@pytest.mark.quick_case(num_splits=2, platform=SM90)
@run_on_platforms(quick=[SM90, SM90_M64, SM80, SM100])
@parametrize_num_splits
def test_out_of_range_indices_and_lengths(device, num_splits):
    cache = make_constant_cache([NAN] * 5 + [2, NAN, 4], device)
    indices = make_int32([[5, -1, 64, 2**31 - 1, -(2**31), 7]] * 5, device)
    keys = Keys(cache, indices, make_int32([6, -1, 0, 10**6, -(2**31)], device))
    result = run_attention(make_zero_queries(5, 8, device), [keys], num_splits=num_splits)
    assert_constant_rows(result, [3, 0, 0, 3, 0], [math.log(2), -INF, -INF, math.log(2), -INF])


@pytest.mark.quick_case(head_count=8, num_splits=2)
@run_on_platforms(slow=[SM90_M64, SM100])
@parametrize_num_splits
@pytest.mark.parametrize("head_count", [8, 64])
def test_empty_rows(device, head_count, num_splits):
    keys = Keys(
        make_constant_cache([4], device), make_int32([[0, 0], [-1, -1], [-1, 0]], device), make_int32([0, 2, 2], device)
    )
    q = make_zero_queries(3, head_count, device)
    q[:2] = NAN  # as in a CUDA graph's padding tokens
    assert_constant_rows(run_attention(q, [keys], num_splits=num_splits), [0, 0, 4], [-INF, -INF, 0])


def test_empty_batch_index_list_and_cache(device):
    cache, empty_indices = make_constant_cache([4], device), torch.zeros(2, 0, dtype=torch.int32, device=device)
    out, lse = run_attention(make_zero_queries(0, 8, device), [Keys(cache, empty_indices.T)])
    assert out.shape == (0, 8, 512) and lse.shape == (0, 8)
    q, single_index = make_zero_queries(2, 8, device), make_int32([[0], [0]], device)
    assert_constant_rows(run_attention(q, [Keys(cache, empty_indices)]), 0, -INF)
    assert_constant_rows(run_attention(q, [Keys(cache, empty_indices), Keys(cache, single_index)]), 4, 0)
    assert_constant_rows(
        run_attention(q, [Keys(cache, single_index), Keys(dsv4.V4Cache.empty(0, device=device), single_index)]), 4, 0
    )


@parametrize_num_splits
def test_lists_are_weighted_by_their_key_counts(device, num_splits):
    cache = make_constant_cache([1, 6], device)
    keys = [Keys(cache, make_int32([[0]], device)), Keys(cache, make_int32([[1] * 4], device))]
    assert_constant_rows(run_attention(make_zero_queries(1, 8, device), keys, num_splits=num_splits), 5, 1.609438)


@pytest.mark.quick_case(logit=2**40, num_splits=2)
@parametrize_num_splits
@pytest.mark.parametrize("logit", [1000, -1000, 2**40, -(2**100)])
def test_splits_merge_at_extreme_logits(device, logit, num_splits):
    rows = torch.tensor([[2.0], [4]], device=device).repeat(1, 512)
    rows[:, 448] = 1
    cache, q = dsv4.V4Cache.from_rows(rows), make_zero_queries(1, 8, device)
    q[..., 448] = float(logit)
    keys = [Keys(cache, make_int32([[slot]], device)) for slot in range(2)]
    out, lse = run_attention(q, keys, scale=1.0, num_splits=num_splits)
    assert_constant_rows((out[..., :448], lse), 3, logit + math.log(2))


@pytest.mark.quick_case(num_splits=2)
@parametrize_num_splits
def test_sink_range(device, num_splits):
    keys = Keys(make_constant_cache([4], device), make_int32([[0], [-1]], device))
    sink = torch.tensor([-INF, 0, 100, INF, -200], device=device)
    out, lse = run_attention(make_zero_queries(2, 5, device), [keys], sink, num_splits=num_splits)
    assert_constant_rows((out[0], lse[0]), [4, 2, 0, 0, 4], 0)
    assert_constant_rows((out[1], lse[1]), 0, -INF)


@pytest.mark.quick_case(num_splits=2)
@pytest.mark.parametrize("num_splits", [1, 2, 7])
def test_sink_is_counted_once_across_splits(device, num_splits):
    keys = Keys(make_constant_cache([1], device), make_int32([[0] * 128], device))
    sink = torch.full((16,), math.log(128), device=device)
    assert_constant_rows(
        run_attention(make_zero_queries(1, 16, device), [keys], sink, num_splits=num_splits), 0.5, math.log(128)
    )


def test_split_cache_scale_is_not_truncated_to_a_power_of_two(device):
    nope = torch.full((1, 448), 4.0, device=device).to(torch.float8_e4m3fn)
    rope = torch.full((1, 64), 5, dtype=torch.bfloat16, device=device)
    keys = Keys(dsv4.SplitFp8Cache(nope, torch.tensor([0.75], device=device), rope), make_int32([[0]], device))
    out, lse = run_attention(make_zero_queries(1, 8, device), [keys])
    assert_constant_rows((out[..., :448], lse), 3, 0)
    assert_constant_rows((out[..., 448:], lse), 5, 0)


@pytest.mark.quick_case(head_count=4)
@parametrize_num_splits
@pytest.mark.parametrize("head_count", [1, 4, 8, 16, 24, 33, 64, 96, 128])
def test_head_counts_write_nothing_beyond_out(device, head_count, num_splits):
    keys = Keys(make_constant_cache([2, 4], device), make_int32([[0, 1]], device))
    buffer = torch.full((3, head_count, 512), 7, dtype=torch.bfloat16, device=device)
    result = dsv4.sparse_attention(
        make_zero_queries(1, head_count, device), [keys], out=buffer[1:2], num_splits=num_splits
    )
    assert_constant_rows(result, 3, math.log(2))
    assert (buffer[::2] == 7).all()


@run_on_platforms(slow=[SM90_M64, SM80, SM100])
@pytest.mark.parametrize("exponent_step", [1] if GPU_ARCH else [127, mark_slow(23)])
def test_every_fp8_value_and_scale_dequantizes_exactly(device, exponent_step):
    """Each token has one key, so its output is the dequantized row. Each row mixes large and small scales."""
    exponents = torch.arange(0, 255, exponent_step, device=device)
    cache = dsv4.V4Cache.empty(len(exponents), 1024, device)
    values, scales = (region[0, : len(exponents)] for region in cache.split_regions())
    fp8_bytes = torch.arange(448, device=device) % 256
    slots = torch.arange(len(exponents), device=device)
    scales[:, :7] = (exponents[:, None] + torch.arange(7, device=device) * 37) % 255
    for shift in range(0, 256, 64):
        values[:, :448] = (fp8_bytes + shift) % 256
        values[:, :448] *= cache.read(slots)[:, :448].bfloat16().isfinite()
        expected = cache.read(slots)
        out, _ = run_attention(make_zero_queries(len(slots), 1, device), [Keys(cache, slots.int()[:, None])])
        is_normal = (expected.abs() >= 2.0**-126) | (expected == 0)
        assert torch.equal(out[:, 0].double()[is_normal], expected[is_normal])


@pytest.mark.quick_case(head_count=8, order="increasing")
@run_on_platforms(slow=[SM90_M64, SM100])
@pytest.mark.parametrize("head_count", [8, 32, 64])
@pytest.mark.parametrize("order", ["increasing", "decreasing"])
def test_monotonic_logits_are_rescaled(device, head_count, order):
    generator = Generator(device)
    rows = generator.make_rows(320)
    rows[:, 448] = torch.linspace(-1, 1, 320) * (1 if order == "increasing" else -1)
    q = generator.make_queries(1, head_count)
    q[..., 448] = torch.logspace(1, 5, head_count)
    keys = Keys(dsv4.V4Cache.from_rows(rows), make_int32([range(320)], device))
    run_and_check(q, [keys], num_splits=1)


@pytest.mark.quick_case(head_count=16)
@pytest.mark.parametrize("head_count", [16, 64])
def test_nans_in_unused_inputs_change_no_bits(device, head_count):
    generator = Generator(device)
    cache = generator.make_cache(256)
    q = generator.make_queries(3, head_count)
    keys = [Keys(cache, generator.sample_integers(128, 3, 150), make_int32([150, 70, 0], device))]
    expected = run_attention(q, keys)
    cache.pages[2:] = 0xFF
    keys[0].indices[1, 70:] = 200
    keys[0].indices[2] = 200
    q[2] = NAN
    assert_equal(run_attention(q, keys), expected)


@slow_if_emulated
@pytest.mark.parametrize("num_splits", [None, 3])
def test_batch_invariance(device, num_splits):
    generator = Generator(device)
    batch_sizes = [2, 33, 257] if device == "cuda" else [2]
    q, keys, sink = generator.make_decode_inputs(
        batch_sizes[-1], 64, 512, generator.make_cache(512), generator.make_cache(2048), ragged=True
    )
    keys[1].lengths[0] = 512

    def run_first_token(token_count):
        batch_keys = [Keys(k.cache, k.indices[:token_count], k.lengths[:token_count]) for k in keys]
        return [
            x[0] for x in run_attention(q[:token_count], batch_keys, sink, batch_invariant=True, num_splits=num_splits)
        ]

    single_token_result = run_first_token(1)
    for token_count in batch_sizes:
        assert_equal(run_first_token(token_count), single_token_result)


def test_cache_offsets_past_32_bits(device):
    pages = torch.empty(114718, 37440, dtype=torch.uint8, device=device)
    cache = dsv4.V4Cache(pages[:, : 64 * 584].unflatten(1, (64, 584)))
    slots = make_int32([57359 * 64 + 1, 114717 * 64 + 63], device)
    cache.write(slots, torch.tensor([[2.0], [4]], device=device).expand(2, 512))
    assert_constant_rows(run_attention(make_zero_queries(1, 8, device), [Keys(cache, slots[None])]), 3, math.log(2))


@parametrize_num_splits
def test_query_and_output_offsets_past_32_bits(device, num_splits):
    q, out = (torch.empty(2, 2**31 + 4096, dtype=torch.bfloat16, device=device)[:, :4096].view(2, 8, 512) for _ in "qo")
    q.zero_()
    keys = Keys(make_constant_cache([2, 4], device), make_int32([[0], [1]], device))
    assert_constant_rows(dsv4.sparse_attention(q, [keys], out=out, num_splits=num_splits), [2, 4], 0)


@pytest.mark.gpu
@parametrize_num_splits
def test_32769_tokens_of_128_heads(num_splits):
    indices = make_int32([[0]] * 32768 + [[1]], "cuda")
    keys = Keys(make_constant_cache([2, 4], "cuda"), indices)
    out, _ = run_attention(make_zero_queries(32769, 128, "cuda"), [keys], num_splits=num_splits)
    assert (out[:-1] == 2).all() and (out[-1] == 4).all()


@pytest.mark.gpu
@parametrize_num_splits
@pytest.mark.parametrize("token_count", [65535, 65536, 65537])
def test_token_count_above_the_grid_dimension_limit(token_count, num_splits):
    keys = Keys(make_constant_cache([4], "cuda"), make_int32([[0]] * token_count, "cuda"))
    assert_constant_rows(run_attention(make_zero_queries(token_count, 4, "cuda"), [keys], num_splits=num_splits), 4, 0)
