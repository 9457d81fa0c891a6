"""BF16 and V3.2 caches, which the sm80 kernel reads on every GPU, and BF16 caches on Hopper's m64 kernel."""

import pytest
import torch

import dsv4
from dsv4 import Bf16Cache, Keys, V32Cache
from dsv4.reference.inputs import Generator
from tests.assertions import assert_equal
from tests.integration.ops.sparse_attention.helpers import NAN, make_int32, run_and_check, run_attention
from tests.platforms import GPU_ARCH, Platform

pytestmark = pytest.mark.parametrize("platform", [Platform(sm_count=1)])

CACHE_FACTORIES = {
    "bf16": lambda rows: Bf16Cache(rows[:, :512]),
    "latent": lambda rows: Bf16Cache(*rows.view(-1, 16, 1, 576).split(512, dim=-1)),
    "v32": lambda rows: V32Cache.from_rows(rows, 16),
}
parametrize_kv_formats = pytest.mark.parametrize("kv_format", CACHE_FACTORIES)


def test_v32_row_stores_values_then_scales_then_rope():
    row = torch.zeros(1, 1, 656, dtype=torch.uint8)
    row[..., :512] = 0x40  # 2.0
    row[..., 512:528].view(torch.float32)[:] = torch.tensor([1, 0.75, -3, 0])
    row[..., 528:].view(torch.bfloat16)[:] = 5
    expected = torch.tensor([2, 1.5, -6, 0]).repeat_interleave(128).tolist() + [5] * 64
    assert V32Cache(row).read(torch.tensor(0)).tolist() == expected


@pytest.mark.quick_case(kv_format="v32")
@pytest.mark.quick_case(kv_format="bf16", backend="sm80")
@pytest.mark.parametrize(
    ("kv_format", "backend"),
    [*((kv_format, "sm80") for kv_format in CACHE_FACTORIES), ("bf16", "sm90"), ("latent", "sm90")],
)
def test_unlisted_rows_change_no_bits(device, kv_format, backend):
    if backend == "sm90" and GPU_ARCH not in (None, "sm_90a"):
        pytest.skip(f"needs sm_90a, but the GPU is {GPU_ARCH}")
    generator = Generator(device)
    rows = generator.make_rows(96, 576)
    cache = CACHE_FACTORIES[kv_format](rows)
    q = generator.make_queries(2, 5, cache.key_dim)
    table = generator.sample_integers(len(cache) // cache.page_size // 2, 2, 90)
    expected = run_and_check(q, [Keys(cache, None, make_int32([70, 0], device), table)], backend=backend)
    rows[48:], q[1], table[:, -(-70 // cache.page_size) :] = NAN, NAN, len(cache) // cache.page_size - 1
    keys = [Keys(CACHE_FACTORIES[kv_format](rows), None, make_int32([70, 0], device), table)]
    assert_equal(run_attention(q, keys, backend=backend), expected)


@pytest.mark.quick_case(magnitude=2.0**60)
@parametrize_kv_formats
@pytest.mark.parametrize("magnitude", [2.0**-60, 2.0**60])
def test_values_beyond_fp16(device, kv_format, magnitude):
    generator = Generator(device)
    cache = CACHE_FACTORIES[kv_format](generator.make_rows(96, 576) * magnitude)
    run_and_check(generator.make_queries(1, 16, cache.key_dim) / magnitude, [generator.make_keys(cache, 1, 90)])


def test_v32_scales_may_be_negative_or_zero(device):
    generator = Generator(device)
    cache = V32Cache.from_rows(generator.make_rows(64, 576))
    cache.pages[..., 512:528].view(torch.float32).mul_(generator.sample_integers(3, 1, 64, 4) - 1)
    run_and_check(generator.make_queries(1, 16, 576), [generator.make_keys(cache, 1, 64)])


@pytest.mark.quick_case(kv_format="latent")
@parametrize_kv_formats
def test_inverse_rope_and_splits_in_several_launches(device, kv_format):
    """16 splits of 3 tokens need more CTAs than the workspace limit of one SM allows in one launch."""
    generator = Generator(device)
    cache, token_count = CACHE_FACTORIES[kv_format](generator.make_rows(96, 576)), 3 if device == "cpu" else 300
    q = generator.make_queries(token_count, 3, cache.key_dim)
    keys = [generator.make_keys(cache, token_count, 200, ragged=True)]
    inverse_rope = generator.sample_integers(9, token_count).long(), dsv4.Rope.v4(False).table(9, device)
    run_and_check(q, keys, generator.sample_normal(3), num_splits=16, inverse_rope=inverse_rope)


@pytest.mark.quick_case(kv_format="latent")
@parametrize_kv_formats
def test_torch_op_accepts_every_argument(device, kv_format):
    generator = Generator(device)
    cache = CACHE_FACTORIES[kv_format](generator.make_rows(96, 576))
    keys = [
        Keys(cache, None, make_int32([9, 20], device), generator.sample_integers(5, 3, 20), make_int32([2, 0], device))
    ]
    q = generator.make_queries(2, 3, cache.key_dim)
    inverse_rope = (make_int32([1, 4], device).long(), generator.sample_normal(5, 64))

    def run_model(q):
        max_logits = q.new_empty(2, 3, dtype=torch.float32)
        return *dsv4.sparse_attention(q, keys, inverse_rope=inverse_rope, max_logits=max_logits), max_logits

    assert_equal(torch.compile(run_model, fullgraph=True, backend="aot_eager")(q), run_model(q))


def test_invalid_arguments_raise(device):
    generator = Generator(device)
    rows, slots, q = generator.make_rows(16, 576), make_int32([[0]], device), generator.make_queries(1, 8)
    bf16_keys, v4_keys = Keys(CACHE_FACTORIES["bf16"](rows), slots), Keys(generator.make_cache(16), slots)
    cases = [
        (r"q has shape \[1, 8, 512\], but must be \[T, H, 576\]", [Keys(CACHE_FACTORIES["v32"](rows), slots)], {}),
        ("only a V4Cache and a SplitFp8Cache can be mixed", [v4_keys, bf16_keys], {}),
        ("with KV format BF16 must be None, 'sm90' or 'sm80'", [bf16_keys], {"backend": "sm100"}),
        (r"keys\[0\].cache.rows .* multiple of 16 bytes", [Keys(Bf16Cache(rows[:, 4:516]), slots)], {}),
        (r"keys\[0\].requests .*block_table is None", [Keys(v4_keys.cache, slots, requests=slots[0])], {}),
        (r"keys\[0\].block_table .* must not be empty", [Keys(v4_keys.cache, slots, None, slots[:, :0])], {}),
        (r"keys\[0\].block_table has shape \[2, 1\]", [Keys(v4_keys.cache, slots, None, slots.expand(2, 1))], {}),
        (r"keys\[0\].block_table has dtype torch.int64", [Keys(v4_keys.cache, slots, None, slots.long())], {}),
        (
            r"inverse_rope\[0\] has dtype torch.int32",
            [v4_keys],
            {"inverse_rope": (slots[0], generator.sample_normal(1, 64))},
        ),
        (
            r"inverse_rope\[1\] has shape \[1, 32\]",
            [v4_keys],
            {"inverse_rope": (slots[0].long(), generator.sample_normal(1, 32))},
        ),
        (r"max_logits has shape \[8, 1\]", [v4_keys], {"max_logits": generator.sample_normal(8, 1)}),
    ]
    # The cached plan of this valid call must not bypass the validation of the others.
    run_attention(q, [v4_keys], inverse_rope=(slots[0].long(), generator.sample_normal(1, 64)))
    for message, keys, options in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            dsv4.sparse_attention(q, keys, **options)
