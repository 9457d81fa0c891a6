"""The batched GEMM of the attention block's output projection."""

import torch

from dsv4.numerics.errors import measure
from dsv4.ops.batched_gemm.api import project_groups
from dsv4.reference.inputs import Generator
from tests.assertions import assert_matches_reference
from tests.platforms import all_archs


@all_archs
def test_batch_invariance(device):
    generator = Generator(device)
    x, weight = generator.sample_normal(19, 2, 4096).bfloat16(), generator.sample_normal(2, 32, 4096).bfloat16()
    expected, batched = torch.einsum("tgk,gnk->tgn", x.double(), weight.double()), project_groups(x, weight, True)
    assert measure(batched, expected).worst_row < 3e-3
    assert_matches_reference(project_groups(x, weight), expected)
    for tokens in (1, 8):
        assert torch.equal(project_groups(x[-tokens:], weight), batched[-tokens:])
