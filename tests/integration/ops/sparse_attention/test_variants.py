"""Every compiled config and every tile schedule, compared with the reference on random inputs."""

import random

import pytest
import torch

import dsv4
from dsv4 import Keys, V4Cache
from dsv4.formats.latent_cache import Bf16Cache, V32Cache
from dsv4.kernels.attention.sparse.m64.config import SparseM64Config
from dsv4.kernels.attention.sparse.swap_ab.config import NUM_CONSUMER_WARPS, SwapAbConfig
from dsv4.kernels.kv_formats.config import (
    BF16,
    BF16_LATENT,
    V4_FP8,
    V4_OR_SPLIT_FP8,
    V4_OR_SPLIT_FP8_UNALIGNED,
    V32_FP8,
)
from dsv4.numerics.errors import measure
from dsv4.ops.sparse_attention.heuristics import SWAP_AB_HEAD_TILES, Launch
from dsv4.reference.inputs import Generator
from tests.assertions import assert_equal
from tests.integration.ops.sparse_attention.helpers import NAN, make_int32, run_and_check, run_attention
from tests.integration.ops.sparse_attention.platforms import (
    SM80,
    SM90,
    SM90_M64,
    SM100,
    run_on_configs,
    run_on_platforms,
)
from tests.platforms import slow_if_emulated


def make_stream_k_launch(config, head_count, cta_set_count):
    cta_count = cta_set_count * -(-head_count // config.heads)
    return Launch(config, cta_count * NUM_CONSUMER_WARPS * config.workspace_slot_bytes, cta_set_count, 1, 1)


def make_caches(generator, kv_format):
    if kv_format == V32_FP8:
        return V32Cache.from_rows(generator.make_rows(300, 576)), V32Cache.from_rows(generator.make_rows(600, 576), 2)
    if not kv_format.is_quantized:
        cache_rows = (
            generator.make_rows(300, kv_format.key_dim),
            generator.make_rows(600, kv_format.key_dim).view(-1, 3, kv_format.key_dim),
        )
        return [Bf16Cache(*rows.split(512, dim=-1)) for rows in cache_rows]
    compressed_cache = generator.make_cache(600, None if kv_format == V4_OR_SPLIT_FP8 else 2)
    window_cache = (
        V4Cache(generator.make_cache(300, 3).pages.contiguous())
        if kv_format == V4_OR_SPLIT_FP8_UNALIGNED
        else generator.make_cache(300)
    )
    return window_cache, compressed_cache


@slow_if_emulated
@run_on_configs([SM90, SM90_M64, SM80, SM100], reseeded=[SM90_M64, SM100])
def test_config(device, force_launch, config):
    """Each CTA cycles twice through both pipeline stages, and the last head tile is partial."""
    generator, head_count = Generator(device), config.heads + 3
    token_count, top_k = (1, 1100) if config.has_split_grid else (3, 200)
    if config.backend != "sm80":
        force_launch(Launch(config, 0, token_count, 2, 1) if config.clustered else Launch(config, 0, 1, 1, 1))
    q, keys, sink = generator.make_decode_inputs(
        token_count, head_count, top_k, *make_caches(generator, config.kv_format)
    )
    keys[1].indices[:, ::7] = -1
    run_and_check(q, keys, sink, num_splits=2)


@slow_if_emulated
@run_on_platforms(slow=[SM90_M64, SM100])
@pytest.mark.parametrize("tile_idx", [0, -2, -1], ids=["small", "medium", "large"])
@pytest.mark.parametrize("lengths", [[1500, 0, 70], [0, 0, 1100], [700, 700, 0]], ids=str)
def test_stream_k_splits_tokens_across_ctas(device, platform, force_launch, tile_idx, lengths):
    generator = Generator(device)
    head_count = SWAP_AB_HEAD_TILES.get(platform.backend, SWAP_AB_HEAD_TILES["sm90"])[V4_FP8][tile_idx]
    if platform.backend != "sm80" and platform.variant != "m64":
        force_launch(
            make_stream_k_launch(SwapAbConfig(head_count, False, backend=platform.backend), head_count, cta_set_count=6)
        )
    q, keys, sink = generator.make_decode_inputs(3, head_count, 1500, *make_caches(generator, V4_FP8))
    keys[1].lengths.copy_(make_int32(lengths, device))
    assert_equal(run_and_check(q, keys, sink), run_attention(q, keys, sink))


@pytest.mark.quick_case(head_count=16, page_size=64, scale=None)
@run_on_platforms(slow=[SM90_M64, SM80, SM100])
@pytest.mark.parametrize("page_size", [64, None])
@pytest.mark.parametrize(
    ("key_magnitude", "query_magnitude", "scale"),
    [(2.0**40, 2.0**-40, None), (2.0**-40, 2.0**40, None), (1, 2.0**10, 2.0**-14.5), (1, 2.0**-30, 2.0**25.5)],
    ids=["large keys", "small keys", "large queries", "large scale"],
)
@pytest.mark.parametrize("head_count", [16, 64])
def test_values_beyond_fp16(device, head_count, key_magnitude, query_magnitude, scale, page_size):
    """The logits have a typical magnitude, but their factors are outside the FP16 range."""
    generator = Generator(device)
    cache = generator.make_cache(200, page_size)
    if page_size:
        values, scales = cache.split_regions()
        scales[..., :7] += int(torch.tensor(key_magnitude).log2()) % 256
        values[..., 448:].view(torch.bfloat16).mul_(key_magnitude)
    else:
        cache.scale.mul_(key_magnitude)
        cache.rope.mul_(key_magnitude)
    q = generator.make_queries(1, head_count) * query_magnitude
    run_and_check(q, [generator.make_keys(cache, 1, 200)], scale=scale, batch_invariant=True)


@pytest.mark.quick_case(shift=-22)
@pytest.mark.quick_case(shift=7)
@pytest.mark.quick_case(shift=8)
@pytest.mark.parametrize("shift", [-22, -20, -19, 2, 3, 7, 8])
def test_one_scale_block_at_the_limit_of_the_fp16_range(device, shift):
    """One scale block has scales of 2^shift. The queries compensate for it, up to the FP16 limit."""
    generator = Generator(device)
    cache, q = generator.make_cache(64), generator.make_queries(1, 8)
    cache.split_regions()[1][..., 3] = 127 + shift
    q[..., 192:256] *= 2.0 ** min(-7 - shift, 6)
    run_and_check(q, [generator.make_keys(cache, 1, 64)])


@pytest.mark.quick_case(kv_format=BF16_LATENT)
@run_on_platforms(slow=[SM90_M64, SM100])
@pytest.mark.parametrize("kv_format", [BF16, BF16_LATENT], ids=lambda kv_format: kv_format.name)
def test_bf16_rows_with_every_option(device, platform, force_launch, kv_format):
    """One CTA of an m64 kernel takes three tokens: without keys, with invalid indices, and with increasing logits."""
    if platform.backend != "sm80":
        force_launch(Launch(SparseM64Config(kv_formats=(kv_format, kv_format), backend=platform.backend), 0, 1, 1, 0))
    generator, head_count = Generator(device), 3 if platform.backend == "sm80" else 41
    _, cache = make_caches(generator, kv_format)
    cache.pages[..., 0] = torch.linspace(-1, 1, 600, device=device).view(-1, 3)
    cache.pages[0] = NAN
    q = generator.make_queries(3, head_count, kv_format.key_dim)
    indices = torch.arange(3, 600, 3, device=device).int().repeat(3, 1)
    q[0], q[2, :, 0], indices[1, ::3], indices[1, 1::5] = NAN, 3000, -1, 2**31 - 1
    keys = [Keys(cache, indices, make_int32([0, 70, 10**6], device))]
    max_logits = torch.zeros(3, head_count, device=device)
    rope = make_int32([0, 4, 2], device).long(), dsv4.Rope.v4(False).table(5, device)
    run_and_check(q, keys, generator.sample_normal(head_count), inverse_rope=rope)
    run_attention(q, keys, max_logits=max_logits)
    dsv4.reference.sparse_attention(q, keys, max_logits=(expected := torch.empty_like(max_logits)))
    torch.testing.assert_close(max_logits, expected, rtol=1e-5, atol=1e-4)


def test_strided_views(device):
    generator = Generator(device)
    q = generator.make_queries(9, 6).transpose(0, 1)[::2, 1:8]
    out = torch.zeros(3, 9, 2, 512, dtype=torch.bfloat16, device=device)
    pool = torch.zeros(5, 3, 37440, dtype=torch.uint8, device=device)
    cache = V4Cache(pool[:, 1, : 64 * 584].unflatten(1, (64, 1, 584)).view(torch.float8_e4m3fn))
    cache.write(torch.arange(320, device=device), generator.make_rows(320))
    keys = [Keys(cache, generator.sample_integers(320, 3, 1, 200)[..., 3:100], generator.sample_integers(98, 5)[1:4])]
    sink = generator.sample_normal(9)[1:8]
    result = dsv4.sparse_attention(q, keys, sink, out=out[:, 2:, 1])
    assert_equal(result, run_and_check(q.contiguous(), keys, sink))
    assert not out[:, :2].any() and not out[:, :, 0].any()


def make_random_case(device, seed):
    rng, generator, is_gpu = random.Random(seed), Generator(device, seed), device == "cuda"
    token_count = int(2 ** rng.uniform(0, 9 if is_gpu else 2))
    head_count = rng.choice([rng.randint(1, 128), 2 ** rng.randint(0, 7)]) if is_gpu else rng.randint(1, 40)
    keys = []
    for _ in range(rng.randint(1, 2)):
        cache = generator.make_cache(rng.randint(1, 3000 if is_gpu else 300), rng.choice([None, 1, 2, 3, 64, 64, 256]))
        if isinstance(cache, V4Cache) and rng.random() < 0.2:
            cache = V4Cache(cache.pages.contiguous())
        width = int(2 ** rng.uniform(0, 12 if is_gpu else 8.5))
        indices = generator.sample_integers(len(cache) + len(cache) // 8, token_count, width)
        indices -= rng.choice([0, len(cache) // 8])
        keys.append(Keys(cache, indices, rng.choice([None, generator.sample_integers(width + 3, token_count) - 1])))
    sink = rng.choice([None, generator.sample_normal(head_count) * 6])
    return (
        generator.make_queries(token_count, head_count),
        keys,
        sink,
        rng.choice([None, None, None, rng.randint(1, 16 if is_gpu else 3)]),
    )


@pytest.mark.quick_case(seed=8)
@pytest.mark.parametrize("seed", range(150 if torch.cuda.is_available() else 10))
def test_random_shapes(device, seed):
    q, keys, sink, num_splits = make_random_case(device, seed)
    run_and_check(q, keys, sink, num_splits=num_splits)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 16, 1024), (8, 128, 1024), (40, 16, 0), (100, 32, 512)])
def test_indices_that_change_during_the_speculative_load(shape):
    """The indices and lengths are the previous launch's output viewed as int32, and PDL overlaps the launches."""
    token_count, head_count, top_k = shape
    generator = Generator("cuda")
    producer_inputs = generator.make_decode_inputs(
        token_count, 8, 4096, generator.make_cache(4096), generator.make_cache(65536)
    )
    q = generator.make_queries(token_count, head_count)
    cache = generator.make_cache(2**15)
    producer_out = torch.empty_like(producer_inputs.q)
    # A BF16 pair whose upper half is zero reads as an index below 2^15.
    for source in producer_inputs.keys:
        values, _ = source.cache.split_regions()
        values[..., 1:448:2], values[..., 448:].view(torch.bfloat16)[..., 1::2] = 0, 0
        values[..., :448] &= 0x7F
        values[..., 448:].view(torch.bfloat16).abs_()
    int32_view = producer_out.view(torch.int32).view(token_count, -1)
    keys = [Keys(cache, int32_view[:, : 128 + top_k], int32_view[:, -1] if token_count == 1 else None)]

    def run_both_launches():
        producer_out.view(torch.int32).fill_(3)
        dsv4.sparse_attention(*producer_inputs, out=producer_out, num_splits=1)
        return dsv4.sparse_attention(q, keys)

    run_both_launches()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run_both_launches()
    graph.replay()
    assert int32_view.unique().numel() > 20 and int32_view.min() >= 0 and int32_view.max() < 2**15
    assert_equal(result, run_and_check(q, keys))


@pytest.mark.gpu
@pytest.mark.parametrize("head_count", [8, 64, 128])
def test_matches_flash_mla_on_the_same_cache(head_count):
    flash_mla = pytest.importorskip("flash_mla")
    generator = Generator("cuda")
    q, keys, sink = generator.make_decode_inputs(
        37, max(head_count, 64), 1024, generator.make_cache(4096), generator.make_cache(8192, 2), ragged=True
    )
    keys[1].indices[:, ::5] = -1
    (cache, indices), (extra_cache, extra_indices) = ((k.cache.pages[:, :, None], k.indices[:, None]) for k in keys)
    flash_mla_out, flash_mla_lse = flash_mla.flash_mla_with_kvcache(
        *(q[:, None], cache, None, None, 512, flash_mla.get_mla_metadata()[0]),
        is_fp8_kvcache=True,
        indices=indices,
        attn_sink=sink,
        extra_k_cache=extra_cache,
        extra_indices_in_kvcache=extra_indices,
        topk_length=keys[0].lengths,
        extra_topk_length=keys[1].lengths,
    )
    out, lse = run_attention(q[:, :head_count], keys, sink[:head_count])
    errors = measure(out, flash_mla_out[:, 0, :head_count], lse, flash_mla_lse[:, :head_count, 0])
    assert errors.passed, errors
