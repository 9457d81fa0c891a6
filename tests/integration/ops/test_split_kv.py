"""Split-KV adds at most 20% to the row error, even where the splits' partial results cancel.

Zero queries make every probability exactly 1, which isolates the error of the reduction: BF16 probabilities round
differently under each split's row maximum, and that moves a row's error up or down at random. So the tests with
zero queries compare the worst row, and those with nonzero queries compare the RMS over at least 64 rows.
"""

from functools import partial

import pytest
import torch

import dsv4
from dsv4.kernels.attention.sparse.config import Launch
from dsv4.kernels.attention.sparse.swap_ab.config import NUM_CONSUMER_WARPS, SwapAbConfig
from dsv4.numerics.errors import ROW_ERROR_LIMIT, compute_row_errors
from dsv4.ops.mla import api as mla_api
from dsv4.ops.mla import heuristics as mla_heuristics
from dsv4.reference.inputs import Generator
from dsv4.runtime.plan_cache import PlanCache
from dsv4.runtime.target import Target
from tests.integration.ops.mla import helpers as mla
from tests.integration.ops.sparse_attention import platforms as sparse
from tests.platforms import SM90, SM100, mark_slow

CLUSTER_SM90, CLUSTER_SM100 = (platform._replace(sm_count=16) for platform in (sparse.SM90, sparse.SM100))


def make_cancelling_rows(device, row_count, width, mean_std=8):
    """Return normal rows whose two halves have opposite means, sampled with standard deviation `mean_std`."""
    generator = Generator(device)
    rows, mean = generator.sample_normal(row_count, width), generator.sample_normal(width) * mean_std
    return torch.cat([rows[: row_count // 2] + mean, rows[row_count // 2 :] - mean]).bfloat16()


def make_sparse_inputs(device, head_count, key_count):
    cache = dsv4.V4Cache.from_rows(make_cancelling_rows(device, key_count, 512))
    indices = torch.arange(key_count, dtype=torch.int32, device=device)[None]
    return torch.zeros(1, head_count, 512, dtype=torch.bfloat16, device=device), [dsv4.Keys(cache, indices)]


def assert_split_error_is_bounded(split, unsplit, expected):
    split_error, unsplit_error = (
        compute_row_errors(result[0], expected[0]).max().item() for result in (split, unsplit)
    )
    assert split_error <= 1.2 * unsplit_error < 3e-3


def make_small_queries(device, *shape):
    """Return queries whose probabilities are close to 1, but not exact in BF16."""
    return (Generator(device, seed=1).sample_normal(*shape) * 0.01).bfloat16()


def assert_split_rms_error_is_bounded(split, unsplit, expected):
    split_errors, unsplit_errors = (compute_row_errors(result[0], expected[0]) for result in (split, unsplit))
    assert split_errors.numel() >= 64
    split_rms, unsplit_rms = (errors.square().mean().sqrt().item() for errors in (split_errors, unsplit_errors))
    assert split_rms <= 1.2 * unsplit_rms
    assert unsplit_rms <= ROW_ERROR_LIMIT


def assert_flash_mla_tolerances(result, expected):
    """FlashMLA's decode test: an absolute or a relative limit on each element, and a cosine limit on the output."""
    out, expected_out = result[0].double(), expected[0].bfloat16().double()
    for actual, target, absolute, relative in (
        (out, expected_out, 1e-3, 2.01 / 128),
        (result[1].double(), expected[1], 1e-6, 8.01 / 65536),
    ):
        error = (actual - target).abs()
        assert ((error < absolute) | (error < relative * target.abs())).all()
    assert 1 - 2 * (out * expected_out).sum() / (out.square() + expected_out.square()).sum() < 5e-6


@pytest.mark.quick_case(head_count=8)
@pytest.mark.parametrize(
    ("platform", "head_count", "num_splits"),
    [
        (CLUSTER_SM90, 8, 2),
        (CLUSTER_SM90, 64, 2),
        (CLUSTER_SM100, 16, 3),
        pytest.param(CLUSTER_SM90, 16, 16, marks=pytest.mark.full),
        pytest.param(CLUSTER_SM90, 32, 15, marks=pytest.mark.full),
        pytest.param(CLUSTER_SM90, 64, 13, marks=pytest.mark.full),
        pytest.param(CLUSTER_SM100, 32, 15, marks=pytest.mark.full),
        pytest.param(CLUSTER_SM100, 64, 11, marks=pytest.mark.full),
    ],
)
def test_cluster_reduction(device, force_launch, platform, head_count, num_splits):
    """11, 13 and 15 splits use the most shared memory for partial results."""
    q, keys = make_sparse_inputs(device, head_count, 64 * num_splits)
    results = []
    for split_count in (num_splits, 1):
        force_launch(Launch(SwapAbConfig(head_count, split_count > 1, backend=platform.backend), 0, 1, split_count, 1))
        results.append(dsv4.sparse_attention(q, keys))
    assert_split_error_is_bounded(*results, dsv4.reference.sparse_attention(q, keys))


@pytest.mark.parametrize("platform", [sparse.SM90, pytest.param(sparse.SM100, marks=pytest.mark.full)])
def test_workspace_reduction(device, force_launch, platform):
    q, keys = make_sparse_inputs(device, 16, 768)
    config, results = SwapAbConfig(16, False, backend=platform.backend), []
    for workspace_bytes, cta_count in ((3 * NUM_CONSUMER_WARPS * config.workspace_slot_bytes, 3), (0, 1)):
        force_launch(Launch(config, workspace_bytes, cta_count, 1, 1))
        results.append(dsv4.sparse_attention(q, keys))
    assert_split_error_is_bounded(*results, dsv4.reference.sparse_attention(q, keys))


@pytest.mark.parametrize("platform", [sparse.SM80])
def test_sm80_reduction(device):
    q, keys = make_sparse_inputs(device, 8, 256)
    results = (dsv4.sparse_attention(q, keys, num_splits=num_splits, backend="sm80") for num_splits in (2, 1))
    assert_split_error_is_bounded(*results, dsv4.reference.sparse_attention(q, keys))


@pytest.mark.quick_case(platform=SM100)
@pytest.mark.parametrize("platform", [SM90, SM100])
@pytest.mark.parametrize(("head_count", "num_splits"), [(64, 2), pytest.param(20, 6, marks=pytest.mark.full)])
def test_latent_reduction(device, head_count, num_splits):
    batch = mla.make_random_batch(device, head_count, [64 * num_splits], page_size=64, logit_std=0)
    batch.latent_cache[batch.block_table[0]] = make_cancelling_rows(device, 64 * num_splits, 512).view(-1, 64, 512)
    results = (mla.run_attention(batch, num_splits=split_count) for split_count in (num_splits, 1))
    assert_split_error_is_bounded(*results, mla.reference_attention(*batch, scale=mla.SCALE))


@pytest.mark.parametrize("platform", [SM90, SM100])
@pytest.mark.parametrize(
    ("head_dim", "dtype"),
    [
        (64, torch.bfloat16),
        pytest.param(128, torch.float16, marks=pytest.mark.full),
        pytest.param(512, torch.bfloat16, marks=pytest.mark.full),
    ],
)
def test_dense_reduction(device, head_dim, dtype):
    v = make_cancelling_rows(device, 256, head_dim).to(dtype).view(1, -1, 1, head_dim)
    q = v.new_zeros(1, 3, 2, head_dim)
    results = (dsv4.attention(q, v, v, num_splits=num_splits) for num_splits in (2, 1))
    assert_split_error_is_bounded(*results, dsv4.reference.attention(q, v, v))


@pytest.mark.parametrize("platform", [sparse.SM90, mark_slow(sparse.SM100), mark_slow(sparse.SM80)])
def test_sparse_reduction_with_nonzero_queries(device, platform):
    cache = dsv4.V4Cache.from_rows(make_cancelling_rows(device, 256, 512, mean_std=2))
    q = make_small_queries(device, 1, 64, 512)
    keys = [dsv4.Keys(cache, torch.arange(256, dtype=torch.int32, device=device)[None])]
    results = (dsv4.sparse_attention(q, keys, num_splits=count, backend=platform.backend) for count in (2, 1))
    assert_split_rms_error_is_bounded(*results, dsv4.reference.sparse_attention(q, keys))


@pytest.mark.parametrize("platform", [SM90, mark_slow(SM100)])
def test_latent_reduction_with_nonzero_queries(device):
    batch = mla.make_random_batch(device, 64, [256], page_size=64)
    batch.latent_cache[batch.block_table[0]] = make_cancelling_rows(device, 256, 512, mean_std=2).view(-1, 64, 512)
    q_nope, q_rope = make_small_queries(device, 1, 64, 576).split(512, -1)
    batch = batch._replace(q_nope=q_nope, q_rope=q_rope)
    results = (mla.run_attention(batch, num_splits=num_splits) for num_splits in (2, 1))
    assert_split_rms_error_is_bounded(*results, mla.reference_attention(*batch, scale=mla.SCALE))


@pytest.mark.parametrize("platform", [SM90, mark_slow(SM100)])
def test_dense_reduction_with_nonzero_queries(device):
    v = make_cancelling_rows(device, 256, 64, mean_std=2).view(1, -1, 1, 64)
    q = make_small_queries(device, 1, 64, 1, 64)
    results = (dsv4.attention(q, v, v, num_splits=num_splits) for num_splits in (2, 1))
    assert_split_rms_error_is_bounded(*results, dsv4.reference.attention(q, v, v))


@pytest.mark.parametrize(
    "platform", [sparse.SM90, mark_slow(sparse.SM80), pytest.param(sparse.SM100, marks=pytest.mark.full)]
)
@pytest.mark.parametrize("num_splits", [3, pytest.param(1, marks=pytest.mark.full)])
def test_sparse_attention_meets_flash_mla_tolerances(device, platform, num_splits):
    """The inputs have FlashMLA's magnitudes: normal queries clamped to 1, and normal keys divided by 10."""
    generator = Generator(device)
    cache = dsv4.V4Cache.from_rows(generator.sample_normal(320, 512) / 10)
    q, keys = generator.sample_normal(1, 16, 512).clamp(-1, 1).bfloat16(), [generator.make_keys(cache, 1, 320)]
    run_attention = partial(dsv4.sparse_attention, num_splits=num_splits, backend=platform.backend)
    assert_flash_mla_tolerances(run_attention(q, keys), dsv4.reference.sparse_attention(q, keys))


@pytest.mark.parametrize("platform", [SM90, pytest.param(SM100, marks=pytest.mark.full)])
def test_latent_attention_meets_flash_mla_tolerances(device):
    batch = mla.make_random_batch(device, 16, [200], logit_std=1)
    batch.latent_cache.div_(10)
    assert_flash_mla_tolerances(
        mla.run_attention(batch, num_splits=3), mla.reference_attention(*batch, scale=mla.SCALE)
    )


@pytest.mark.parametrize("num_splits", [2, 7, 128])
def test_forced_latent_splits_have_bounded_workspace(num_splits):
    launch = mla_heuristics.select_launch(
        Target("sm_90a", 132), mla_heuristics.Shape(4096, 128, 4096, 8192, num_splits)
    )
    assert launch.cta_sets_per_launch * launch.ctas_per_set <= 4 * 132
    assert launch.cta_sets_per_launch % num_splits == 0


@pytest.mark.parametrize("platform", [SM90])
def test_forced_latent_splits_in_several_launches(device, monkeypatch):
    monkeypatch.setattr(mla_api, "_plans", PlanCache())
    monkeypatch.setattr(mla_heuristics, "MAX_SPLIT_WAVES", 0)  # One work tile in each launch.
    mla.run_and_check(mla.make_random_batch(device, 8, [130, 70, 5]), num_splits=2)
