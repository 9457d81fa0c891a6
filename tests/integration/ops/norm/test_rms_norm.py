"""The RMSNorm kernel."""

import math

import pytest
import torch

from dsv4.numerics.errors import measure
from dsv4.ops.norm.api import rms_norm
from dsv4.reference import cache as reference
from dsv4.reference.inputs import Generator
from tests.platforms import all_archs


@all_archs
@pytest.mark.parametrize(("tokens", "width"), [(1, 8), (3, 1536), (2, 1288), (1, 8192)])
def test_rms_norm(device, tokens, width):
    generator = Generator(device)
    x, weight = (
        torch.full((tokens, width + 8), math.nan, dtype=torch.bfloat16, device=device),
        generator.sample_normal(width),
    )
    x[:, :width] = generator.sample_normal(tokens, width)
    assert (
        measure(rms_norm(x[:, :width], weight, 0.25), reference.rms_norm(x[:, :width], weight, 0.25)).worst_row < 3e-3
    )
