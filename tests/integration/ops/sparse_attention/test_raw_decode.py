"""`fmha_mixed_fp8_decode_raw`, checked on the noPE channels, the RoPE channels and all channels."""

import pytest
import torch

from dsv4 import SplitFp8Cache, reference
from dsv4.kernels.attention.fmha_mixed_fp8_op import fmha_mixed_fp8_decode_raw
from dsv4.numerics.errors import measure
from dsv4.reference.inputs import Generator
from tests.assertions import assert_matches_reference
from tests.integration.ops.sparse_attention.platforms import SM90_M64, SM100, run_on_platforms

CHANNELS = {"noPE": slice(0, 448), "RoPE": slice(448, 512), "both": slice(0, 512)}


@pytest.mark.quick_case(magnitude=2.0)
@run_on_platforms(slow=[SM90_M64, SM100])
@pytest.mark.parametrize("magnitude", [0.5, 2.0])
@pytest.mark.parametrize("nonzero_channels", CHANNELS)
def test_each_path_against_sdpa(device, nonzero_channels, magnitude):
    generator = Generator(device, seed=42)
    q, rows = (generator.sample_normal(1, 4, 1, 512) * magnitude).bfloat16(), torch.zeros(128, 512, device=device)
    rows[:, CHANNELS[nonzero_channels]] = (generator.sample_normal(128, 512) * magnitude)[:, CHANNELS[nonzero_channels]]
    cache, scale = SplitFp8Cache.from_rows(rows), 512**-0.5

    out, lse = fmha_mixed_fp8_decode_raw(q, cache.nope, cache.scale, cache.rope, scale, rope_dim=64)

    k = torch.cat([cache.nope.view(torch.float8_e4m3fn).double() * cache.scale[:, None], cache.rope.double()], dim=1)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k[None, None], k[None, None], scale=scale)
    for channels in CHANNELS.values():
        errors = measure(out[..., channels], expected[..., channels], lse, (q.double() @ k.T * scale).logsumexp(-1))
        assert errors.passed and errors.cosine > 0.99999, errors


@pytest.mark.quick_case(shape=(2, 3, 2, 1))
@pytest.mark.quick_case(shape=(2, 2, 1, 0))
@pytest.mark.quick_case(shape=(0, 4, 1, 8))
@pytest.mark.parametrize(
    "shape",
    [
        (2, 3, 2, 1),
        (1, 33, 2, 65),
        (1, 1, 1, 333),
        (2, 2, 1, 0),
        (0, 4, 1, 8),
        pytest.param((7, 128, 5, 1000), marks=pytest.mark.gpu),
        pytest.param((1, 16, 1, 100_001), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_any_batch_heads_queries_and_keys(device, shape):
    batch_size, head_count, query_count, key_count = shape
    generator = Generator(device)
    q = generator.make_queries(batch_size * query_count, head_count)
    q = q.view(batch_size, query_count, head_count, 512).transpose(1, 2)
    cache = generator.make_cache(key_count, None)
    arguments = q, cache.nope.view(torch.float8_e4m3fn), cache.scale, cache.rope, 0.05
    out, lse = fmha_mixed_fp8_decode_raw(*arguments)
    assert lse.shape == (batch_size, head_count, query_count)
    assert_matches_reference((out, lse), reference.fmha_mixed_fp8_decode_raw(*arguments))


def test_unsupported_rope_dim_is_rejected(device):
    cache = Generator(device).make_cache(4, None)
    q = torch.zeros(1, 1, 1, 512, dtype=torch.bfloat16, device=device)
    with pytest.raises(ValueError, match="rope_dim is 32"):
        fmha_mixed_fp8_decode_raw(q, cache.nope, cache.scale, cache.rope, 1.0, rope_dim=32)
