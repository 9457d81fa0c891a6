import torch

import dsv4
from dsv4.reference.inputs import Generator
from tests.assertions import assert_matches_reference
from tests.platforms import Platform, emulate_on, list_reseeded_platforms

# With 3 SMs, each CTA processes several work tiles.
SM90, SM100 = (Platform(arch, sm_count=3, strict=True) for arch in ("sm_90a", "sm_100a"))
quick_on_all_backends = emulate_on(SM90, SM100, *list_reseeded_platforms(SM100))


def make_random_qkv(
    device, query_count, key_count, head_count=2, kv_head_count=1, head_dim=64, batch_size=1, dtype=torch.bfloat16
):
    """Return q, k and v whose logits have a standard deviation near 4. k has an outlier channel."""
    generator = Generator(device)
    q = generator.sample_normal(batch_size, query_count, head_count, head_dim) * 3
    k = generator.sample_normal(batch_size, key_count, kv_head_count, head_dim)
    k[..., 3] *= 6
    v = generator.sample_normal(batch_size, key_count, kv_head_count, 128 if head_dim == 192 else head_dim)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def make_offsets(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def run_and_check(q, k, v, *offsets, **options):
    """Run the kernel with an `out` that is filled with NaN, compare it with the reference, and return its result."""
    name = "attention_varlen" if offsets else "attention"
    out = q.new_full((*q.shape[:-1], v.shape[-1]), torch.nan)
    result = getattr(dsv4, name)(q, k, v, *offsets, out=out, **options)
    assert result[0] is out
    assert_matches_reference(result, getattr(dsv4.reference, name)(q, k, v, *offsets, **options))
    return result
