"""In dense and latent attention, a NaN or infinity in V reaches only the rows whose mask includes its key."""

import math

import pytest
import torch

import dsv4
from tests.assertions import assert_matches_reference
from tests.integration.ops.dense_attention.helpers import make_offsets, make_random_qkv
from tests.integration.ops.mla import helpers as mla
from tests.platforms import SM90, SM100

PLATFORMS = [SM90, SM100]


def assert_finite_values_match(result, expected):
    is_finite = expected[0].isfinite()
    assert is_finite.any() and not is_finite.all()
    assert torch.equal(result[0].isfinite(), is_finite)
    assert_matches_reference(*((out.where(is_finite, 0), lse) for out, lse in (result, expected)))


def test_reference_excludes_masked_values():
    q, k, v = make_random_qkv("cpu", 4, 4, head_count=1)
    v[0, 2, 0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    out = dsv4.reference.attention(q, k, v, causal=True)[0][0, :, 0]
    assert out[:2].isfinite().all() and out[:, 3:].isfinite().all()
    torch.testing.assert_close(out[2:, :3], v[0, 2, :, :3].double().expand(2, 3), equal_nan=True)


@pytest.mark.quick_case(key=17)
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("shape", "options", "key", "value"),
    [
        pytest.param({"query_count": 12, "key_count": 20}, {"causal": True}, 17, math.nan, id="causal"),
        pytest.param({"query_count": 20, "key_count": 140}, {"window": 9, "num_splits": 2}, 130, math.inf, id="window"),
        pytest.param(
            {"query_count": 9, "key_count": 5, "head_count": 8},
            {"causal": True},
            2,
            math.nan,
            id="empty rows",
            marks=pytest.mark.full,
        ),
        pytest.param(
            {"query_count": 200, "key_count": 230, "head_count": 1},
            {"window": 4},
            226,
            -math.inf,
            id="tile",
            marks=pytest.mark.full,
        ),
        pytest.param(
            {"query_count": 4, "key_count": 40, "head_dim": 512},
            {"causal": True, "num_splits": 2},
            38,
            math.nan,
            id="512",
            marks=pytest.mark.full,
        ),
    ],
)
def test_masked_value(device, shape, options, key, value):
    q, k, v = make_random_qkv(device, **shape)
    v[0, key, 0, -7] = value
    options = options | {"sink": q.new_ones(q.shape[2], dtype=torch.float32)}
    assert_finite_values_match(dsv4.attention(q, k, v, **options), dsv4.reference.attention(q, k, v, **options))


@pytest.mark.quick_case(platform=SM90)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_causal_mask_hides_uninitialized_padding(device):
    q, k, v = make_random_qkv(device, 12, 12, head_count=2, kv_head_count=2, batch_size=2)
    expected = dsv4.reference.attention(q[1:, :9], k[1:, :9], v[1:, :9], causal=True)
    for tensor in (q, k, v):
        tensor[1, 9:] = math.nan
    out, lse = dsv4.attention(q, k, v, causal=True)
    assert_matches_reference((out[1:, :9], lse[1:, :9]), expected)
    assert out[0].isfinite().all() and out[1, 9:].isnan().all()


@pytest.mark.quick_case(platform=SM90)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_masked_value_in_packed_sequence(device):
    q, k, v = (tensor[0] for tensor in make_random_qkv(device, 11, 20))
    v[18, 0, 0] = math.nan
    arguments = q, k, v, make_offsets(device, 0, 5, 11), make_offsets(device, 0, 8, 20)
    expected = dsv4.reference.attention_varlen(*arguments, causal=True)
    assert_finite_values_match(dsv4.attention_varlen(*arguments, causal=True), expected)


@pytest.mark.quick_case(platform=SM90)
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("value", "channel", "num_splits"), [(math.nan, 3, 1), pytest.param(-math.inf, 500, 2, marks=pytest.mark.full)]
)
def test_causal_mask_in_latent_attention(device, value, channel, num_splits):
    """Key 98 of 100 belongs to the third of the request's four tokens."""
    batch = mla.make_random_batch(device, 8, [100], [4])
    clean = mla.run_attention(batch, causal=True, num_splits=num_splits)
    batch.latent_cache[batch.block_table[0, 98 // 16], 98 % 16, channel] = value
    for actual, expected in zip(mla.run_attention(batch, causal=True, num_splits=num_splits), clean, strict=True):
        assert torch.equal(actual[:2], expected[:2])
        assert actual[2:].isnan().all()
    expected_out, _ = mla.reference_attention(*batch, scale=mla.SCALE)
    assert expected_out.isnan().flatten(1).any(1).tolist() == [False, False, True, True]
