"""A NaN in a cache row reaches every output row that selects it, and changes no bit of any other."""

import math

import pytest
import torch

import dsv4
from dsv4.formats import nvfp4
from dsv4.formats.kv_cache import SplitFp8Cache
from dsv4.formats.latent_cache import Bf16Cache, V32Cache
from dsv4.kernels.attention.sparse.config import Launch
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
from dsv4.ops.sparse_attention.heuristics import list_sm80_configs
from dsv4.reference.inputs import Generator
from tests.integration.ops.mla import helpers as mla
from tests.integration.ops.sparse_attention import platforms as sparse
from tests.platforms import SM90, SM100, Platform

NAN = math.nan
CLEAN_ROWS = 128
"""The slots below this hold no NaN, and slot 0 is all zeros, whose scale forces the BF16 path."""


def make_cache(rows, kv_format):
    if kv_format == V4_FP8:
        return dsv4.V4Cache.from_rows(rows, page_size=len(rows))
    if kv_format == V4_OR_SPLIT_FP8:
        return SplitFp8Cache.from_rows(rows)
    if kv_format == V32_FP8:
        return V32Cache.from_rows(rows, page_size=len(rows))
    return Bf16Cache(*rows.bfloat16().split(512, dim=-1))


def write_nans(cache, kv_format):
    """Write one NaN encoding into each slot from `CLEAN_ROWS` on, and return the number of slots written."""
    if kv_format == V4_FP8:
        values, scales = (region[0] for region in cache.split_regions())
        writes = [(scales, 5, 0xFF), (values[:, 448:].view(torch.bfloat16), 9, NAN)]
    elif kv_format == V4_OR_SPLIT_FP8:
        values, writes = cache.nope, [(cache.scale[:, None], 0, NAN), (cache.rope, 9, NAN)]
    elif kv_format == V32_FP8:
        values = cache.pages[0]
        writes = [(values[:, 512:528].view(torch.float32), 2, NAN), (values[:, 528:].view(torch.bfloat16), 9, NAN)]
    else:
        writes = [(part[:, 0], 9, NAN) for part in cache.parts.values()]
    if kv_format.is_quantized:
        writes += [(values, 3, 0x7F), (values, 436, 0xFF)]
    for slot, (tensor, column, value) in enumerate(writes, CLEAN_ROWS):
        tensor[slot, column] = value
    return len(writes)


def list_cases():
    """Yield the architecture, config and split count of each kernel with each cache format."""
    for arch, backend in (("sm_90a", "sm90"), ("sm_100a", "sm100")):
        for kv_format in (V4_FP8, V4_OR_SPLIT_FP8):
            for num_splits in (1, 2):
                yield arch, SwapAbConfig(16, num_splits > 1, (kv_format, kv_format), backend), num_splits
        yield arch, SwapAbConfig(64, False, backend=backend), 1
        yield from (
            (arch, SparseM64Config(kv_formats=(rows, rows), backend=backend), 1) for rows in (BF16, BF16_LATENT)
        )
    yield "sm_90a", SparseM64Config(), 1
    for arch in ("sm_90a", "sm_80"):
        configs = (x for x in list_sm80_configs(arch) if x.heads == 16 and x.kv_format != V4_OR_SPLIT_FP8_UNALIGNED)
        yield from ((arch, config, 1 + (config.kv_format != V4_FP8)) for config in configs)


def make_param(arch, config, num_splits):
    is_quick = config.kv_format == V4_FP8 and num_splits == 1 and (arch, config.backend) != ("sm_90a", "sm80")
    is_quick &= type(config) is not SwapAbConfig or (arch, config.heads) == ("sm_90a", 16)
    platform = sparse.SM80 if arch == "sm_80" else Platform(arch)
    name = f"{arch}-{type(config).__name__}-{config.heads}-{config.kv_format.name}-{num_splits}"
    return pytest.param(platform, config, num_splits, id=name, marks=[] if is_quick else [pytest.mark.full])


@pytest.mark.quick_case(config=SwapAbConfig(16, False))
@pytest.mark.parametrize(("platform", "config", "num_splits"), [make_param(*case) for case in list_cases()])
def test_sparse_attention(device, force_launch, config, num_splits):
    """Tokens 2i and 2i + 1 select NaN slot i, without and with slot 0. The last two tokens select no NaN."""
    generator, key_count = Generator(device), 64 if num_splits == 1 else 192
    rows = generator.sample_normal(CLEAN_ROWS + 8, config.kv_format.key_dim)
    rows[0] = 0
    clean_cache, cache = (make_cache(rows.clone(), config.kv_format) for _ in range(2))
    nan_count = write_nans(cache, config.kv_format)
    token_count = 2 * nan_count + 2
    indices = (1 + torch.arange(key_count, device=device) % (CLEAN_ROWS - 1)).int().repeat(token_count, 1)
    indices[1::2, -1] = 0
    for token in range(2 * nan_count):
        indices[token, -2 - 7 * token] = CLEAN_ROWS + token // 2
    q = generator.sample_normal(token_count, 3, config.kv_format.key_dim).bfloat16()
    q[:, 0] = 0  # 0 x NaN is NaN too.

    def run_attention(q, cache, indices):
        workspace_bytes = (
            len(q)
            * num_splits
            * NUM_CONSUMER_WARPS
            * config.workspace_slot_bytes
            * (config.backend == "sm80" and num_splits > 1)
        )
        force_launch(Launch(config, workspace_bytes, len(q), num_splits, 0))
        max_logits = q.new_empty(q.shape[:2], dtype=torch.float32)
        return *dsv4.sparse_attention(q, [dsv4.Keys(cache, indices)], max_logits=max_logits), max_logits

    clean_result = run_attention(q[-2:], clean_cache, indices[-2:])
    for actual, clean in zip(run_attention(q, cache, indices), clean_result, strict=True):
        assert actual[:-2].isnan().all()
        assert torch.equal(actual[-2:], clean)
    assert dsv4.reference.sparse_attention(q, [dsv4.Keys(cache, indices)])[0][:-2].isnan().all()


@pytest.mark.quick_case(num_splits=1)
@pytest.mark.parametrize("platform", [SM90, pytest.param(SM100, marks=pytest.mark.full)])
@pytest.mark.parametrize("num_splits", [1, 2])
def test_latent_attention(device, num_splits):
    batch = mla.make_random_batch(device, 3, [100] * 3)
    clean = mla.run_attention(batch, num_splits=num_splits)
    batch.latent_cache[batch.block_table[0, 5], 2, 300] = NAN
    batch.rope_cache[batch.block_table[1, 0], 2, 7] = NAN
    for actual, expected in zip(mla.run_attention(batch, num_splits=num_splits), clean, strict=True):
        assert actual[:2].isnan().all()
        assert torch.equal(actual[2], expected[2])


@pytest.mark.quick_case(num_splits=2)
@pytest.mark.parametrize("platform", [SM90, pytest.param(SM100, marks=pytest.mark.full)])
@pytest.mark.parametrize("num_splits", [1, 2])
def test_dense_attention(device, num_splits):
    generator = Generator(device)
    q, k, v = (generator.sample_normal(1, length, 2, 64).bfloat16() for length in (2, 200, 200))
    k[0, 150, 0, 5] = v[0, 20, 1, 9] = NAN
    for actual, expected in zip(
        dsv4.attention(q, k, v, num_splits=num_splits), dsv4.reference.attention(q, k, v), strict=True
    ):
        assert torch.equal(actual.isnan(), expected.isnan())


@pytest.mark.parametrize("kv_format", [V4_FP8, V4_OR_SPLIT_FP8, V32_FP8], ids=lambda kv_format: kv_format.name)
@pytest.mark.parametrize("channel", [70, -1])
def test_cache_quantization_keeps_nan(kv_format, channel):
    rows = Generator("cpu").sample_normal(2, kv_format.key_dim)
    rows[0, channel] = NAN
    is_nan = make_cache(rows, kv_format).read(torch.arange(2)).isnan()
    assert is_nan[0, channel] and not is_nan[1].any()


@pytest.mark.parametrize("global_scale", [None, 0.01])
def test_nvfp4_quantization_keeps_nan(global_scale):
    x = Generator("cpu").sample_normal(2, 32)
    x[0, 3] = NAN
    assert nvfp4.dequantize(*nvfp4.quantize(x, global_scale))[0, 3].isnan()
