"""The dense reference against PyTorch's own attention, and the LSE conventions."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import dsv4
from dsv4.reference.inputs import Generator


@pytest.mark.parametrize(
    ("options", "mask"),
    [
        ({}, [[1, 1, 1, 1, 1], [1, 1, 1, 1, 1], [1, 1, 1, 1, 1]]),
        ({"causal": True}, [[1, 1, 1, 0, 0], [1, 1, 1, 1, 0], [1, 1, 1, 1, 1]]),
        ({"causal": True, "window": 2}, [[0, 1, 1, 0, 0], [0, 0, 1, 1, 0], [0, 0, 0, 1, 1]]),
        ({"window": 2}, [[0, 1, 1, 1, 0], [0, 0, 1, 1, 1], [0, 0, 0, 1, 1]]),
    ],
)
def test_masks_and_gqa(options, mask):
    generator = Generator("cpu")
    q, k, v = (generator.sample_normal(2, *shape).double() for shape in ((3, 4, 8), (5, 2, 8), (5, 2, 6)))
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = scaled_dot_product_attention(*heads_first, attn_mask=torch.tensor(mask).bool(), enable_gqa=True)
    torch.testing.assert_close(dsv4.reference.attention(q, k, v, **options)[0], expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("convention", "converted_lse"),
    [
        (dsv4.LseConvention(base=2), [2, -math.inf]),
        (dsv4.LseConvention(empty=math.inf), [math.log(4), math.inf]),
        (dsv4.LseConvention(includes_sink=True), [math.log(7), math.log(3)]),
        (dsv4.LseConvention(base=2, includes_sink=True), [math.log2(7), math.log2(3)]),
    ],
)
def test_lse_conversion_of_a_four_key_row_and_an_empty_row(convention, converted_lse):
    lse, sink = torch.tensor([math.log(4), -math.inf]), torch.full((2,), math.log(3))
    torch.testing.assert_close(convention.from_dsv4(lse, sink), torch.tensor(converted_lse))
    torch.testing.assert_close(convention.to_dsv4(torch.tensor(converted_lse), sink), lse)


def test_includes_sink_requires_the_sink():
    with pytest.raises(ValueError, match="sink is None"):
        dsv4.LseConvention(includes_sink=True).to_dsv4(torch.zeros(2))


def test_remove_sink():
    out, lse = torch.tensor([[4.0], [0]]), torch.tensor([math.log(4), -math.inf])
    torch.testing.assert_close(dsv4.remove_sink(out, lse, torch.full((2,), math.log(3))), torch.tensor([[7.0], [0]]))
