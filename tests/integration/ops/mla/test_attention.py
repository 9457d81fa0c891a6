"""Latent attention on each backend."""

import math

import pytest
import torch

import dsv4
from dsv4.ops.mla import heuristics, self_test
from dsv4.runtime.executor import executor_for
from tests.assertions import assert_constant_rows, assert_equal
from tests.integration.ops.mla.helpers import make_random_batch, reference_attention, run_and_check, run_attention
from tests.platforms import (
    SM90,
    SM100,
    Platform,
    emulate_on,
    list_reseeded_platforms,
    mark_full,
    mark_slow,
    slow_if_emulated,
)

all_backends = emulate_on(SM90, SM100, *list_reseeded_platforms(SM100))


@pytest.mark.quick_case(head_count=16)
@all_backends
@pytest.mark.parametrize(
    ("head_count", "seq_lens", "query_lens", "options"),
    [
        pytest.param(12, [700], [1], {}, id="one request on every CTA"),
        pytest.param(128, [200, 67], [1, 1], {}, id="two CTAs per set"),
        pytest.param(16, [300, 5, 0, 131, 2], [1, 2, 1, 7, 3], {}, id="mixed, with fewer keys than tokens"),
        pytest.param(1, [100, 900, 30, 64, 20, 10, 333], None, {}, id="stream-K across requests"),
        mark_full(20, [70, 129, 64], [4, 0, 3], {"causal": False}, id="not causal"),
        mark_full(40, [200, 90, 600], [2, 2, 2], {"num_splits": 5}, id="forced splits"),
        mark_full(8, [9] * 70, None, {}, id="several requests for each lane and CTA"),
        mark_full(100, [130, 75], [5, 9], {}, id="several work tiles in a request"),
        mark_full(8, [2500], None, {"num_splits": 40}, id="more splits than lanes"),
    ],
)
def test_batches(device, head_count, seq_lens, query_lens, options):
    run_and_check(make_random_batch(device, head_count, seq_lens, query_lens, padding_token_count=1), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(40))
def test_random_batches(seed):
    generator = torch.Generator().manual_seed(seed)

    def choose_randomly(*choices):
        return choices[torch.randint(len(choices), (), generator=generator)]

    request_count, head_count = choose_randomly(1, 2, 5, 31, 67, 140, 300), choose_randomly(1, 7, 16, 24, 64, 72, 128)
    seq_lens = torch.randint(
        choose_randomly(100, 3000, 300_000 // request_count), (request_count,), generator=generator
    ).tolist()
    query_lens = choose_randomly(
        [choose_randomly(1, 2, 4)] * request_count, [choose_randomly(0, 1, 1, 3, 20) for _ in range(request_count)]
    )
    batch = make_random_batch(
        "cuda",
        head_count,
        seq_lens,
        query_lens,
        choose_randomly(8, 16, 40, 64, 256),
        choose_randomly(0, 0, 3),
        seed=seed,
    )
    options = {"causal": choose_randomly(True, False), "num_splits": choose_randomly(None, None, None, 1, 3)}
    assert_equal(run_and_check(batch, **options), run_attention(batch, **options))


@pytest.mark.quick_case(page_size=24)
@pytest.mark.parametrize("page_size", [24, 256, 5, *(mark_full(page_size) for page_size in (1, 8, 64))])
def test_page_sizes(device, page_size):
    run_and_check(make_random_batch(device, 8, [141, 7], [2, 1], page_size))


@pytest.mark.quick_case(causal=True)
@pytest.mark.parametrize("causal", [True, False])
def test_sm80_backend(device, causal):
    run_and_check(
        make_random_batch(device, 5, [70, 0, 2, 33], [2, 1, 3, 0], padding_token_count=1),
        causal=causal,
        num_splits=40,
        backend="sm80",
    )


@pytest.mark.full
def test_ampere_with_many_requests():
    pytest.importorskip("cutlass", reason="emulating another GPU needs the compiler")
    with dsv4.emulator.emulate("sm_80", sm_count=6, strict=True):
        batch = make_random_batch("cpu", 3, [5, 40] * 17, [2] * 34)
        assert_equal(run_and_check(batch._replace(query_start=None)), run_attention(batch))


@pytest.mark.parametrize("min_seq_len", [61, mark_full(57), mark_full(69)])
def test_every_sequence_length_around_a_tile_boundary(device, min_seq_len):
    run_and_check(make_random_batch(device, 8, list(range(min_seq_len, min_seq_len + 8)), [3] * 8))


def test_reference_matches_sdpa():
    batch = make_random_batch("cpu", 4, [37], [5])
    keys = torch.cat(batch[2:4], -1)[batch.block_table[0]].flatten(0, 1)[:37].double()
    q, mask = torch.cat(batch[:2], -1).double().transpose(0, 1), torch.ones(5, 37, dtype=torch.bool).tril(32)
    expected = torch.nn.functional.scaled_dot_product_attention(q, keys, keys[:, :512], mask, scale=0.1)
    torch.testing.assert_close(reference_attention(*batch, scale=0.1)[0], expected.transpose(0, 1))


@pytest.mark.quick_case(backend=None)
@pytest.mark.parametrize("backend", [None, "sm80"])
def test_out_of_range_blocks_lengths_and_offsets(device, backend):
    batch = make_random_batch(device, 8, [96] * 4, [1, 1, 2, 2])
    batch.block_table[0, 1], batch.block_table[0, 4], batch.block_table[2] = -1, 2**31 - 1, batch.block_table.numel()
    batch.seq_lens[1], batch.seq_lens[3] = -(2**31), 2**31 - 1
    batch.query_start[0], batch.query_start[-1] = -7, 2**31 - 1
    out, lse = run_and_check(batch, backend=backend)
    assert_constant_rows((out[1:4], lse[1:4]), 0, -math.inf)
    batch.query_start[1:4] = batch.query_start.new_tensor([5, -(2**31), 3])
    assert run_attention(batch, backend=backend)[0].isfinite().all()


@pytest.mark.quick_case(backend=None)
@pytest.mark.parametrize("backend", [None, "sm80"])
def test_tokens_without_keys(device, backend):
    batch = make_random_batch(device, 8, [0, 20, 1], [2, 1, 2], padding_token_count=2)
    batch.query_start[0] = 1
    out, lse = run_and_check(batch, empty_lse=math.inf, backend=backend)
    assert_constant_rows((out[[0, 1, 3, 5, 6]], lse[[0, 1, 3, 5, 6]]), 0, math.inf)


@pytest.mark.parametrize("empty", ["tokens", "requests", "blocks", "cache"])
def test_empty_arguments(device, empty):
    batch = make_random_batch(device, 8, [20])
    truncated_sizes = {
        "tokens": {"q_nope": 0, "q_rope": 0},
        "requests": {"block_table": 0, "seq_lens": 0, "query_start": 1},
        "cache": {"latent_cache": 0, "rope_cache": 0},
    }
    batch = batch._replace(
        **{name: getattr(batch, name)[:size] for name, size in truncated_sizes.get(empty, {}).items()}
    )
    run_and_check(batch._replace(block_table=batch.block_table[:, :0]) if empty == "blocks" else batch)


@pytest.mark.quick_case(logit=3e30)
@all_backends
@pytest.mark.parametrize("logit", [3e30, -3e30])
def test_splits_are_weighted_by_key_count_at_extreme_logits(device, logit):
    batch = make_random_batch(device, 8, [65], page_size=64)
    for tensor in batch[:4]:
        tensor.zero_()
    batch.q_rope[..., 0], batch.rope_cache[..., 0], batch.latent_cache[batch.block_table[0, 1]] = logit, 1, 65
    assert_constant_rows(run_attention(batch, num_splits=2), 1)


@pytest.mark.quick_case(scale=-0.1)
@pytest.mark.parametrize("scale", [0, -0.1, 30.0])
def test_scales(device, scale):
    run_and_check(make_random_batch(device, 8, [100]), scale)


@all_backends
def test_increasing_logits_are_rescaled(device):
    batch = make_random_batch(device, 24, [256], [2], page_size=256)
    batch.q_rope[:, ::2, 0], batch.rope_cache[0, :, 0] = 8, torch.arange(256, device=device) / 16
    run_and_check(batch, num_splits=1)


@pytest.mark.quick_case(platform=SM90)
@all_backends
def test_strided_views(device):
    batch = make_random_batch(device, 16, [40, 90], [2, 2])
    expected = run_attention(batch)
    views = batch._replace(
        q_nope=batch.q_nope.transpose(0, 1).contiguous().transpose(0, 1),
        latent_cache=batch.latent_cache.contiguous()[:, :, None],
        rope_cache=batch.rope_cache.transpose(0, 1).contiguous().transpose(0, 1)[:, :, None],
        block_table=batch.block_table.repeat(1, 2)[:, : batch.block_table.shape[1]],
        query_start=None,
    )
    padded = batch.q_nope.new_zeros(17, 4, 520)
    assert_equal(run_attention(views, out=padded[:16, :, :512].transpose(0, 1)), expected)
    assert not padded[16].any() and not padded[..., 512:].any()


@pytest.mark.parametrize("options", [{"batch_invariant": True}, mark_full({"num_splits": 3})], ids=str)
def test_batch_invariance(device, options):
    batch = make_random_batch(device, 16, [70, 200, 9], [5, 1, 2])
    single_request = batch._replace(q_nope=batch.q_nope[5:6], q_rope=batch.q_rope[5:6], query_start=None)
    single_request = single_request._replace(block_table=batch.block_table[1:2], seq_lens=batch.seq_lens[1:2])
    assert_equal(run_attention(single_request, **options), [x[5:6] for x in run_attention(batch, **options)])


def test_single_row_pages_with_many_heads(device):
    run_and_check(
        make_random_batch(device, 40, [70, 9] * (1 if device == "cpu" else 30), page_size=1, padding_token_count=1)
    )


@emulate_on(Platform(sm_count=1), mark_slow(Platform(sm_count=6)))
def test_stale_shared_memory_changes_no_bits(device, platform):
    """Half of a warp's rows have no query, so their shared memory still holds the keys of earlier requests."""
    request_count = 2 * platform.sm_count if device == "cpu" else 600
    batch = make_random_batch(device, 8, [320] * request_count, page_size=64)
    results = []
    for factor in (64, 0):
        batch.latent_cache[batch.block_table[:-1].flatten()] *= factor
        results.append([x[-1] for x in run_attention(batch)])
    assert_equal(*results)


@pytest.mark.quick_case(platform=SM100)
@all_backends
def test_split_timeout_changes_no_bits(device, monkeypatch):
    batch = make_random_batch(device, 16, [330, 30])
    expected = run_and_check(batch)
    monkeypatch.setattr(heuristics, "TIMEOUT_POLLS", 0)
    assert_equal(run_attention(batch, backend=get_default_config(device).backend), expected)


def get_default_config(device):
    return heuristics.list_configs(executor_for(torch.empty(0, device=device).device, "device").target.arch)[0]


@slow_if_emulated
@all_backends
def test_self_test_detects_a_faulty_kernel(device):
    config, torch_device = get_default_config(device), torch.empty(0, device=device).device
    kernel = executor_for(torch_device, "device").kernel(config)
    assert self_test.run_self_test(config, kernel, torch_device)
    assert not self_test.run_self_test(config, lambda *_: None, torch_device)
