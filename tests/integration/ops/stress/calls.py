"""A random call of each operation, and how to check it without waiting for the GPU."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch

import dsv4
from dsv4 import reference
from dsv4.formats import nvfp4
from dsv4.formats.rope import apply_rope
from dsv4.numerics.blocks import BLOCK_ERROR_LIMIT, BlockSizes, make_block_weights
from dsv4.numerics.errors import ROW_ERROR_LIMIT, compute_lse_error_to_tolerance, compute_row_errors
from dsv4.reference.cache import gather_cos_sin, rms_norm
from dsv4.reference.inputs import Generator
from tests.integration.ops.stress.sampler import (
    POISONED,
    POSITIONS,
    SLOTS,
    Sampler,
    fill_allocations_with_nan,
    get_cache,
)

HALF_DTYPES = [torch.bfloat16, torch.float16]
LAYER_COUNT = 24
"""The number of distinct linears. They are cached, since building one takes far longer than calling it."""


class Call(NamedTuple):
    name: str
    launch: Callable
    """Returns a tuple of tensors."""
    check_result: Callable
    """Takes those, and returns the ratio of their worst error to its limit."""
    lengths: list
    inputs: list

    def run_poisoned(self):
        with fill_allocations_with_nan():
            return self.launch()


def _compute_error_ratio(out, expected, limit=ROW_ERROR_LIMIT):
    return compute_row_errors(out, expected).max() / limit


def _make_attention_call(sampler, name, arguments, options, out):
    def check_result(out, lse):
        expected, expected_lse = getattr(reference, name)(*arguments, **options)
        return torch.maximum(
            _compute_error_ratio(out, expected), compute_lse_error_to_tolerance(lse, expected_lse).max()
        )

    return partial(getattr(dsv4, name), *arguments, **options, out=sampler.choose_optional(out)), check_result


def _make_sink(sampler, heads, dtype=torch.bfloat16):
    """A large sink would push FP16 results below their normal range."""
    sink = sampler.register_input(sampler.sample_normal(heads, dtype=torch.float32, spread=4).clone())
    return sampler.choose_optional(sink, 0.5 * (dtype is torch.bfloat16))


@cache
def _get_cos_sin(device):
    return dsv4.Rope.v4(compressed=True).table(POSITIONS, device)


def make_sparse_call(sampler):
    tokens, heads = sampler.sample_size(300), sampler.choice([8, 16, 32, 64, 128, sampler.sample_size(128)])
    kv_formats = sampler.choice(
        [["v4"], ["v4", "v4"], ["v4", "v4"], ["v4", "split"], ["split"], ["bf16"], ["latent"], ["v32"]]
    )
    caches = [get_cache(sampler.device, kv_format, sampler.choice([1, 2, 3, 64])) for kv_format in kv_formats]
    keys = [sampler.make_keys(cache, tokens, min(3000, 40_000 // tokens)) for cache in caches]
    q = sampler.make_input(tokens, min(heads, 8192 // tokens), caches[0].key_dim, spread=3)
    options = {
        "num_splits": sampler.choose_optional(sampler.randint(1, 8), 0.25),
        "batch_invariant": sampler.random() < 0.1,
        "backend": sampler.choose_optional("sm80", 0.2),
        "inverse_rope": sampler.choose_optional(
            (sampler.to_device(sampler.sample_integers(POSITIONS, tokens), torch.int64), _get_cos_sin(sampler.device)),
            0.3,
        ),
    }
    return _make_attention_call(
        sampler,
        "sparse_attention",
        (q, keys, _make_sink(sampler, q.shape[1])),
        options,
        sampler.make_nan_tensor(*q.shape[:2], 512),
    )


def make_dense_call(sampler, packed):
    dtype = sampler.choice(HALF_DTYPES)
    head_dim, head_dim_v = sampler.choice([(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)])
    batch = sampler.sample_size(3)
    queries = sampler.sample_size(400)
    keys = sampler.sample_size(1200, 70)
    key_heads = sampler.sample_size(2)
    heads, batch_shape = key_heads * sampler.sample_size(8), () if packed else (batch,)
    q = sampler.make_input(*batch_shape, queries, heads, head_dim, dtype=dtype, spread=3)
    k, v = (sampler.make_input(*batch_shape, keys, key_heads, size, dtype=dtype) for size in (head_dim, head_dim_v))
    starts = [sampler.make_lengths(sampler.sample_starts(batch, total)) for total in (queries, keys) if packed]
    options = {
        "causal": sampler.random() < 0.5,
        "sink": _make_sink(sampler, heads, dtype),
        "window": sampler.choose_optional(sampler.sample_size(500), 0.25),
        "num_splits": sampler.choose_optional(sampler.randint(1, 16), 0.25),
    }
    out = sampler.make_nan_tensor(*q.shape[:-1], head_dim_v, dtype=dtype)
    return _make_attention_call(
        sampler, "attention_varlen" if packed else "attention", (q, k, v, *starts), options, out
    )


def make_mla_call(sampler):
    requests = sampler.sample_size(6, 2)
    query_count = sampler.sample_size(20, 2)
    page_size = sampler.choice([1, 3, 16, 64, 128])
    tokens = requests * query_count
    heads = sampler.choice([16, 128, sampler.sample_size(128)])
    pages = -(-sampler.sample_size(4000, 70) // page_size)
    cache = get_cache(sampler.device, "latent", page_size)
    lengths = sampler.sample_integers(pages * page_size + 1, requests)
    sampler.register_cache(cache)
    table = sampler.add_invalid_indices(sampler.sample_integers(SLOTS // 2 // page_size, requests, pages))
    table = table.where(torch.arange(pages) * page_size < lengths[:, None], POISONED // page_size)
    q = [sampler.make_input(tokens, heads, size, spread=3) for size in (512, 64)]
    lists = (
        sampler.to_device(table),
        sampler.make_lengths(lengths),
        sampler.choose_optional(sampler.make_lengths(sampler.sample_starts(requests, tokens))),
    )
    backend = sampler.choose_optional("sm80", 0.15)
    options = {
        "scale": 1 / 24,
        "causal": sampler.random() < 0.7,
        "num_splits": sampler.choose_optional(sampler.sample_size(128), 0.25),
        "backend": backend,
    }
    return _make_attention_call(
        sampler, "mla_attention", (*q, cache.pages, cache.rope, *lists), options, sampler.make_nan_tensor(*q[0].shape)
    )


def make_merge_call(sampler):
    dtype = sampler.choice([*HALF_DTYPES, torch.float32])
    shape = (sampler.sample_size(40), sampler.sample_size(16), 8 * sampler.sample_size(64))
    count = sampler.sample_size(40)
    outs = sampler.make_input(count, *shape, dtype=dtype)
    lses = sampler.make_input(count, *shape[:2], dtype=torch.float32, spread=4)
    empty = lses < -5
    outs.masked_fill_(empty[..., None], math.nan), lses.masked_fill_(empty, sampler.choice([math.inf, -math.inf]))
    return _make_attention_call(
        sampler,
        "merge_attention",
        (outs, lses, _make_sink(sampler, shape[1], dtype)),
        {},
        sampler.make_nan_tensor(*shape, dtype=dtype),
    )


def _make_poisoned_cache(sampler, slots):
    cache = dsv4.V4Cache.empty(slots, sampler.choice([1, 2, 3, 64]), sampler.device)
    cache.pages.fill_(0xFF)
    return cache


def make_insert_call(sampler):
    tokens, heads, table = sampler.sample_size(300), sampler.sample_size(40), _get_cos_sin(sampler.device)
    q = sampler.make_input(tokens, heads, 512, spread=3)
    kv = sampler.make_input(tokens, 512)
    cache = _make_poisoned_cache(sampler, 2 * tokens)
    slots = sampler.add_invalid_indices(torch.randperm(len(cache), generator=sampler.integers)[:tokens])
    (stored,) = ((slots >= 0) & (slots < len(cache))).nonzero().T
    slots, stored = (sampler.to_device(values, torch.int64) for values in (slots, stored))
    positions = sampler.make_lengths(sampler.sample_integers(POSITIONS, tokens), torch.int64)
    weight = sampler.choose_optional(sampler.sample_normal(512, dtype=torch.float32))
    out = sampler.choose_optional(sampler.make_nan_tensor(*q.shape))

    def launch_insert():
        return dsv4.rope_and_insert(q, kv, cache, slots, positions, table, kv_weight=weight, out=out), cache.pages

    def check_result(out, pages):
        angles = gather_cos_sin(positions, table)
        rows = apply_rope((kv if weight is None else rms_norm(kv, weight, 1e-6))[:, None], *angles)[stored, 0]
        # E4M3 rounds to 1 part in 16, and BF16 adds its own. Unwritten rows read as NaN.
        is_accurate = ((cache.read(slots[stored]) - rows).abs() <= rows.abs() * 0.07 + 0.04).all()
        is_row_count_correct = cache.split_regions()[1].ne(0xFF).any(-1).sum() == len(stored)
        return _compute_error_ratio(out, apply_rope(rms_norm(q, None, 1e-6), *angles)).where(
            is_accurate & is_row_count_correct, math.inf
        )

    return launch_insert, check_result


@cache
def _get_linears(device, seed):
    sampler = Sampler(seed, device)
    n, k = 7 + sampler.sample_size(3000, 130), 16 * sampler.sample_size(300, 9)
    arguments = (
        *nvfp4.quantize(sampler.sample_normal(n, k)),
        sampler.choose_optional(sampler.sample_normal(n)),
        sampler.choice(["bf16", "bf16", "nvfp4"]),
    )
    options = {"batch_invariant": sampler.random() < 0.2, "backend": sampler.choose_optional("sm80", 0.25)}
    return dsv4.Nvfp4Linear(*arguments, **options), reference.Nvfp4Linear(*arguments)


def make_linear_call(sampler):
    layer, reference_layer = _get_linears(sampler.device, sampler.randrange(LAYER_COUNT))
    x = sampler.make_input(sampler.sample_size(1500), layer.in_features, dtype=sampler.choice(HALF_DTYPES))
    return lambda: (layer(x),), lambda out: _compute_error_ratio(out, reference_layer(x))


def make_quantize_call(sampler):
    arguments = (
        sampler.make_input(sampler.sample_size(300), 16 * sampler.sample_size(500), dtype=sampler.choice(HALF_DTYPES)),
        sampler.choose_optional(1e-3),
    )

    def check_result(*parts):
        expected = reference.quantize_activation_nvfp4(*arguments)
        return torch.where(has_different_bits(parts, expected), math.inf, 0.0)

    return partial(dsv4.quantize_activation_nvfp4, *arguments), check_result


@cache
def _get_blocks(device, groups):
    parts = make_block_weights(Generator(device), BlockSizes(64 * groups + 48, 64 * groups, 8 * groups, groups, 32))
    return [
        parts.build_block(block_class, POSITIONS) for block_class in (dsv4.AttentionBlock, reference.AttentionBlock)
    ]


def make_block_call(sampler):
    (block, reference_block), tokens = _get_blocks(sampler.device, sampler.sample_size(4, 1)), sampler.sample_size(100)
    x = sampler.make_input(tokens, block.o_b.out_features)
    cache = _make_poisoned_cache(sampler, tokens)
    first = sampler.randrange(2048)
    slots = torch.arange(tokens)
    indices = sampler.to_device(slots[:, None] - torch.arange(sampler.sample_size(128, 8)))
    window = dsv4.Window(
        sampler.make_lengths(first + slots, torch.int64), sampler.to_device(slots, torch.int64), indices
    )
    compressed = sampler.choose_optional(sampler.make_keys(get_cache(sampler.device, "v4", 2), tokens, 300))

    def check_result(out, pages):
        """The reference reads the rows that the block wrote."""
        unwritten = window._replace(slots=torch.full_like(window.slots, -1))
        return _compute_error_ratio(out, reference_block(x, unwritten, cache, compressed), BLOCK_ERROR_LIMIT)

    return lambda: (block(x, window, cache, compressed), cache.pages), check_result


FACTORIES = {
    "sparse_attention": make_sparse_call,
    "attention": partial(make_dense_call, packed=False),
    "attention_varlen": partial(make_dense_call, packed=True),
    "mla_attention": make_mla_call,
    "merge_attention": make_merge_call,
    "rope_and_insert": make_insert_call,
    "Nvfp4Linear": make_linear_call,
    "quantize_activation_nvfp4": make_quantize_call,
    "AttentionBlock": make_block_call,
}
OPERATION_CYCLE = [*FACTORIES, "sparse_attention", "Nvfp4Linear"]


def make_random_call(seed, device):
    """The same seed gives the same call, so a failure can be reproduced in isolation."""
    name, sampler = OPERATION_CYCLE[seed % len(OPERATION_CYCLE)], Sampler(seed, device)
    return Call(f"{name} of seed {seed}", *FACTORIES[name](sampler), sampler.lengths, sampler.inputs)


def has_different_bits(results, others):
    """Return a boolean tensor on the device, without synchronizing."""
    as_bytes = [
        [part.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8) for part in side]
        for side in (results, others)
    ]
    return torch.stack([a.ne(b).any() for a, b in zip(*as_bytes, strict=True)]).any()
