"""`MlaLayer` compared with SDPA on a serving backend's batch specs, and decode accuracy on a user's inputs."""

import math
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from dsv4.layers import mla
from dsv4.layers.mla import MlaBatch, MlaLayer
from dsv4.numerics.errors import measure
from tests.integration.ops.mla.helpers import make_random_batch, run_and_check
from tests.platforms import mark_full, slow_if_emulated

BATCH_SPECS = {
    "small_decode": ([32, 40], [1, 1]),
    "small_prefill": ([32, 40], [8, 8]),
    "mixed_small": ([32, 40, 48, 56], [1, 1, 5, 5]),
    "medium_decode": ([128, 256, 512, 1024] * 2, [1] * 8),
    "medium_prefill": ([256, 512, 1024, 2048], [16] * 4),
    "mixed_medium": ([512, 1024, 2048] * 2, [1, 1, 1, 7, 7, 7]),
    "large_decode": ([2048] * 32, [1] * 32),
    "large_prefill": ([4096] * 8, [32] * 8),
    "mixed_large": ([1024, 2048, 4096] * 2, [1, 1, 1, 32, 32, 32]),
    "single_decode": ([1024], [1]),
    "single_prefill": ([1024], [64]),
    "small_encoder_prefill": ([32, 64, 128, 256], [32, 64, 128, 256]),
    "medium_encoder_prefill": ([256, 512, 1024, 2048], [256, 512, 1024, 2048]),
    "mtp_1_plus_3": ([256, 512, 1024, 1536], [4] * 4),
}
QUICK_BATCH_SPECS = {"small_decode", "small_prefill", "mixed_small"}
BLOCK_SIZE, HIDDEN_SIZE = 128, 512


def make_layer(device, head_count, scale, cos_sin=None):
    def make_linear(in_features, out_features):
        layer = torch.nn.Linear(in_features, out_features, bias=False, device=device, dtype=torch.bfloat16)
        torch.nn.init.normal_(layer.weight, std=in_features**-0.5)
        return layer

    torch.manual_seed(42)
    norm = torch.nn.RMSNorm(512, 1e-6, device=device, dtype=torch.bfloat16)
    projections = (
        make_linear(HIDDEN_SIZE, head_count * 192),
        make_linear(HIDDEN_SIZE, 576),
        norm,
        make_linear(512, head_count * 256).weight,
    )
    return MlaLayer(*projections, make_linear(head_count * 128, HIDDEN_SIZE), scale, cos_sin)


def apply_rope(layer, x, first_position):
    """Rotate adjacent channels as complex numbers, and return all real parts followed by all imaginary parts."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (32, 2)).contiguous())
    if layer.cos_sin is not None:
        pairs = pairs * torch.complex(*layer.cos_sin[first_position : first_position + len(x), None].chunk(2, -1))
    return torch.cat([pairs.real, pairs.imag], -1)


def compute_with_sdpa(layer, hidden, context, causal):
    """Compute one request in FP32, with every head's keys and values materialized."""
    q, kv = layer.q_proj(hidden).unflatten(1, (-1, 192)), layer.kv_a_proj(hidden)
    q = torch.cat([q[..., :128], apply_rope(layer, q[..., 128:], len(context))], -1)
    new_tokens = torch.cat([layer.kv_norm(kv[:, :512]), apply_rope(layer, kv[:, None, 512:], len(context))[:, 0]], -1)
    latent, rope = torch.cat([context, new_tokens]).split(512, -1)
    k, v = (latent @ layer.kv_b_weight.float().T).unflatten(1, (-1, 256)).split(128, -1)
    k = torch.cat([k, rope[:, None].expand(-1, layer.heads, -1)], -1)
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(context) if causal else len(k))
    out = scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask, scale=layer.scale)
    return layer.o_proj(out.transpose(0, 1).flatten(1).bfloat16())


@torch.no_grad()
def run_layer_and_sdpa(layer, seq_lens, query_lens, causal=True, **options):
    device, blocks_per_request = layer.kv_b_weight.device, math.ceil(max(seq_lens) / BLOCK_SIZE)
    table = torch.randperm(len(seq_lens) * blocks_per_request, device=device).int().view(-1, blocks_per_request)
    caches = [layer.kv_b_weight.new_full((table.numel(), BLOCK_SIZE, 1, width), math.nan) for width in (512, 64)]
    hidden, expected = torch.randn(sum(query_lens), HIDDEN_SIZE, device=device).bfloat16(), []
    request_hiddens = hidden.tensor_split(list(accumulate(query_lens)))
    for row, length, new_tokens in zip(table, seq_lens, request_hiddens, strict=False):
        context = torch.randn(length - len(new_tokens), 576, device=device).bfloat16()
        context_positions = torch.arange(length - len(new_tokens))
        for cache, part in zip(caches, context.split(512, -1), strict=True):
            cache[row[context_positions // BLOCK_SIZE], context_positions % BLOCK_SIZE, 0] = part
        expected.append(compute_with_sdpa(layer, new_tokens, context, causal))
    batch = MlaBatch(table, BLOCK_SIZE, seq_lens, query_lens, **options)
    return layer(hidden, *caches, batch, causal), torch.cat(expected)


@pytest.mark.quick_case(name="mixed_small")
@pytest.mark.parametrize("most_absorbed", [1, mla.MAX_ABSORBED_TOKENS])
@pytest.mark.parametrize("name", [name if name in QUICK_BATCH_SPECS else mark_full(name) for name in BATCH_SPECS])
def test_batch_specs(device, name, most_absorbed):
    layer = make_layer(device, 128 if device == "cuda" else 1, 576**-0.5)
    out, expected = run_layer_and_sdpa(layer, *BATCH_SPECS[name], "encoder" not in name, most_absorbed=most_absorbed)
    torch.testing.assert_close(out, expected, rtol=1e-2, atol=1e-2)
    assert measure(out, expected).worst_row < 1.2e-2


def test_rope_and_requests_in_any_order(device, monkeypatch):
    monkeypatch.setattr(mla, "_MAX_EXPANDED_ROWS", 1)
    angles = torch.arange(200, device=device)[:, None] * 1e4 ** -(torch.arange(32, device=device) / 32)
    layer = make_layer(device, 2, 192**-0.5, torch.cat([angles.cos(), angles.sin()], -1))
    out, expected = run_layer_and_sdpa(layer, [50, 140, 9, 70], [9, 1, 9, 3], most_absorbed=4)
    assert measure(out, expected).worst_row < 1.2e-2


def test_inconsistent_lengths_are_rejected():
    for seq_lens, query_lens in [([129], [1]), ([3], [4])]:
        with pytest.raises(ValueError, match="request 0 has"):
            MlaBatch(torch.zeros(1, 1, dtype=torch.int32), BLOCK_SIZE, seq_lens, query_lens)


@slow_if_emulated
@pytest.mark.parametrize("num_splits", [None, 1])
@pytest.mark.parametrize("query_source", ["random", "projected"])
def test_decode_accuracy_with_random_and_projected_queries(device, query_source, num_splits):
    """Another library gave cosine 0.977 and wMAPE 0.198 on random queries. Projected: logit std of 440."""
    batch, generator = make_random_batch(device, 16, [300, 300], logit_std=3**0.5), torch.Generator().manual_seed(0)
    if query_source == "projected":
        shapes = (2, 5120), (5120, 1536), (1536, 16, 64), (1536, 16, 128), (512, 16, 128)
        hidden, down, to_rope, to_nope, to_keys = (torch.randn(shape, generator=generator) for shape in shapes)
        q_latent = rms_norm(hidden @ down, (1536,), eps=1e-6)
        batch.q_rope.copy_(torch.einsum("bq,qnd->bnd", q_latent, to_rope))
        batch.q_nope.copy_(torch.einsum("bnd,lnd->bnl", torch.einsum("bq,qnd->bnd", q_latent, to_nope), to_keys))
    keys = torch.cat(batch[2:4], -1)[batch.block_table].flatten(1, 2)[:, :300].float()
    expected = scaled_dot_product_attention(torch.cat(batch[:2], -1).float(), keys, keys[..., :512], scale=192**-0.5)
    errors = measure(run_and_check(batch, num_splits=num_splits)[0], expected)
    assert errors.cosine >= 0.9999 and errors.wmape < 0.01, errors
