import pytest
import torch

import dsv4
from dsv4.numerics.blocks import BlockSizes, make_block_weights
from dsv4.reference.inputs import Generator
from tests.platforms import mark_slow

TINY = BlockSizes(hidden=128, q_rank=64, heads=1, groups=1, o_rank=32)
SMALL = TINY._replace(heads=8)
"""The fewest heads for which o_a runs in dsv4's batched GEMM. Emulating it takes three times as long as `TINY`."""

both_sizes = pytest.mark.parametrize("sizes", [TINY, mark_slow(SMALL)], ids=["tiny", "small"])


def build_block(device, block_class=dsv4.AttentionBlock, sizes=TINY, **options):
    return make_block_weights(Generator(device), sizes).build_block(block_class, 4096, **options)


def replace_linears(block):
    """Give `block` BF16 `torch.nn.Linear`s with the same weights."""
    reference = build_block(block.o_a.device.type, dsv4.reference.AttentionBlock)
    for name in ("q_a_kv", "q_b", "o_b"):
        weight = getattr(reference, name).weight
        setattr(block, name, linear := torch.nn.Linear(*weight.shape[::-1], bias=False))
        linear.weight = torch.nn.Parameter(weight.bfloat16())
    return block


def make_arguments(device, tokens, sizes=TINY, seed=1):
    """Each token is a separate request, with up to 8 window rows and up to 20 compressed entries."""
    generator = Generator(device, seed)
    table = torch.arange(tokens, dtype=torch.int32, device=device)[:, None].expand(-1, 512)
    window = dsv4.Window.of(generator.sample_integers(4096, tokens).long(), table, page_size=8, size=8)
    caches = [dsv4.V4Cache.from_rows(generator.sample_normal(rows, 512), 8) for rows in (8 * tokens + 8, 64)]
    return (
        generator.sample_normal(tokens, sizes.hidden).bfloat16(),
        window,
        caches[0],
        generator.make_keys(caches[1], tokens, 20, ragged=True),
    )
